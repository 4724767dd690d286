"""From ranks that are close to ranks that are equal, given which old rows the new table has kept.

Among the same rows, a cell has the very same rank before and after a change of units. So a right
guess at those rows tells near twins apart, and pairs rows that say too little to be paired loosely.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from heldout.data.split.correspondence import CATEGORIES, agreement, by_order
from heldout.data.split.hashing import look_up, mix, numbered, sample
from heldout.data.split.linkage import Field
from heldout.data.split.sketch import Sketch


def refined(fields: list[Field], pairs: np.ndarray) -> list[Field]:
    """Exact fields, taking the `pairs` for the rows that were kept, however they are paired."""
    some = pairs[:, sample(np.arange(pairs.shape[1]), 2000)]
    fields = [field for field in fields if agreement([field], some) > 0.25]
    # A byte of a hash is shared by many cells, which their ranks tell apart.
    fields += filter(None, [by_order(field, some) for field in fields if field.compares_hashes])
    return [_exact(field, *pairs)[0] if field.tolerance else field for field in fields]


def after_filter(fields: list[Field], known: Sketch, asked: Sketch) -> list[Field]:
    """Exact fields, if one filter leaves those old rows that have the new table's very ranks."""
    best: list[Field] = []
    most, every = 0.9 * len(asked), np.arange(len(asked))
    for kept in _filters(known, len(asked)):
        tried = (_exact(field, kept, every) for field in fields)
        exact = [field for field, fits in tried if fits]
        if len(exact) > max(1, 2 / 3 * len(fields), len(best) - 1):
            old, new = row_keys(exact)
            count = (look_up(numbered(old[kept]), numbered(new)) >= 0).sum()
            if count > (0.9 * len(asked) if len(exact) > len(best) else most):
                best, most = exact, count
    return best


def _filters(known: Sketch, count: int) -> Iterator[np.ndarray]:
    """The rows left by each condition on one column that leaves `count`, or by having no gap."""
    ranks = [column.ranks for column in known.columns if column.shape]
    for kept in (np.ones(len(known), bool), np.all(ranks, axis=0)):
        if kept.sum() == count:
            yield np.flatnonzero(kept)
            return
    for column in ranks:
        missing, *sizes = np.bincount(column)
        below, present = np.cumsum(sizes), len(column) - missing
        rules = {np.less_equal: below, np.greater: present - below}
        if len(sizes) <= CATEGORIES:
            rules |= {np.equal: np.array(sizes), np.not_equal: present - np.array(sizes)}
        for rule, left in rules.items():
            for gaps in {0, missing}:
                for place in np.flatnonzero(left + gaps == count):
                    yield np.flatnonzero(np.where(column, rule(column, place + 1), gaps))


def _exact(field: Field, known: np.ndarray, asked: np.ndarray) -> tuple[Field, bool]:
    """Each old rank as the new one at its place among these rows, and whether all cells then fit.

    Several old ranks may become one, as by rounding. One that these rows lack equals nothing.
    """
    old, new = field.known.codes, field.asked.codes
    before, after = old[known], new[asked]
    if (before == 0).sum() != (after == 0).sum():  # filled in
        before, after = (codes[(before > 0) & (after > 0)] for codes in (before, after))
    before, after = np.sort(before), np.sort(after)
    ranks, first, sizes = np.unique(before, return_index=True, return_counts=True)
    becomes = np.arange(int(old.max()) + 1) + int(new.max()) + 1
    becomes[0], becomes[ranks] = 0, after[first + sizes // 2]
    fits = bool((becomes[before] == after).all())
    return Field.by_equality(*field.columns, becomes[old], new), fits


def row_keys(fields: list[Field]) -> list[np.ndarray]:
    """For each table, a hash of each row's codes in these fields."""
    tables = zip(*((field.known.codes, field.asked.codes) for field in fields), strict=True)
    return [reduce(np.add, map(mix, table, range(len(table)))) for table in tables]


def equal_rows(fields: list[Field], preferred: Any = ()) -> np.ndarray:
    """Pairs that agree in all fields, in their order. The `preferred` old rows are taken first."""
    if not fields:
        return np.zeros((2, 0), int)
    old, new = row_keys(fields)
    order = np.argsort(~np.isin(np.arange(len(old)), preferred), kind="stable")
    found = look_up(numbered(old[order]), numbered(new))
    return np.stack([order[found[found >= 0]], np.flatnonzero(found >= 0)])
