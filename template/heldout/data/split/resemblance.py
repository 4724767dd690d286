"""Whether two tables may hold the same rows, though no row of one was recognized in the other."""

import numpy as np

from heldout.data.read.names import plain
from heldout.data.split.correspondence import CATEGORIES, by_name, by_shape, is_recoded
from heldout.data.split.exact import row_keys
from heldout.data.split.hashing import look_up, numbered, sample
from heldout.data.split.linkage import SURE, Field, score
from heldout.data.split.sketch import Sketch


def resembles(old: Sketch, new: Sketch, targets: list[str], suspect: bool) -> bool:
    """Where they are `suspect` anyway, equal counts of the old `targets` are enough."""
    too_alike = len(old) == len(new) and _coincidence(old, new, targets, suspect) > 1.5 * SURE
    return too_alike or _may_be_rewritten(old, new)


def are_other_rows(old: Sketch, new: Sketch) -> bool:
    """Whether the columns that are plainly unchanged rule most of the rows out."""
    named = [field for field in by_name(old, new) if field.columns[0].shape]
    return _contained([field for field in named if is_recoded(*field.columns) is False]) < 0.5


def _contained(fields: list[Field]) -> float:
    """The share of the smaller table's rows that have an equal in the larger, in these fields."""
    if not fields:
        return 1.0
    fewer, more = sorted(map(numbered, row_keys(fields)), key=len)
    return float((look_up(more, fewer) >= 0).mean())


def _coincidence(old: Sketch, new: Sketch, targets: list[str], suspect: bool) -> float:
    """How unlikely two samples are to agree so closely in their distributions, in nats."""
    tallies = {tuple(np.sort(np.bincount(column.ranks)[1:])) for column in new.columns}
    shapes = np.array([column.shape for column in new.columns if column.shape] or [[np.inf]])
    total = 0.0
    for column in (column for column in old.columns if column.shape):
        counts, is_target = np.sort(np.bincount(column.ranks)[1:]), plain(column.name) in targets
        if len(counts) > CATEGORIES:
            designed = column.is_patterned and not is_target
            apart = np.abs(shapes - column.shape).mean(1).min() * np.sqrt(len(old))
            is_even = designed or np.std(np.diff(column.shape)) < 0.01
            total += 2 * SURE * (apart < 0.05 and not is_even)
        elif tuple(counts) in tallies and counts[-1] - counts[0] > 1:  # even counts are by design
            total += (len(set(counts)) - 1) * np.log(len(old) / len(counts)) / 2
            total += 2 * SURE * (suspect and is_target)
    return total


def _may_be_rewritten(old: Sketch, new: Sketch) -> bool:
    """Some columns are in other units or codes, and neither they nor the rest rule the rows out.

    Finding no match means something only where a row's ranks would have singled it out.
    """
    named = [field for field in by_name(old, new) if field.columns[0].shape]
    kept = [field for field in named if not is_recoded(*field.columns)]
    rewritten = any(is_recoded(*field.columns) and not field.is_patterned for field in named)
    if not rewritten or len(named) <= min(len(old.names), len(new.names)) / 2:
        return False
    if _contained(kept) < 0.9:
        return False
    free = [field.with_itself() for field in by_shape(old, new) if not field.is_patterned]
    rows = np.tile(sample(np.arange(len(old)), 1000), (2, 1))
    return bool(np.median(score(free, rows)[0]) < np.log(len(old)) + SURE / 2)
