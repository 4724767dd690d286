"""Find the columns to set aside before `evaluate` compares new rows with the validation rows.

Two kinds of column can differ without any shift in the population. A broken column was damaged on
its way to the model, for example emptied or given in another unit. A moving column, such as a date
or an id, is expected to have new values.

In these tables, all numbers are float64 and all dates are timestamps.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.analysis.evaluate.pairs import Pair
from heldout.analysis.evaluate.samples import Sample
from heldout.data.encode import unfamiliar
from heldout.data.read.names import Spellings, spelling
from heldout.probes.bins import MOST_CATEGORIES, as_numbers
from heldout_callbacks import Finding

DAMAGE_CHECKS = ("unfamiliar-images", "empty-texts")


@dataclass(frozen=True)
class BrokenColumn:
    """How a column of the new rows is damaged.

    Attributes:
        fact: What was measured, worded to follow the column's name in a sentence.
        alike: The validation rows' column with the same damage simulated, from which the score on
            the new rows is estimated. None if the damage is harmless or cannot be simulated.
    """

    fact: str
    alike: Any


def broken_columns(
    known: pa.Table, val: Sample, new: Sample, time: str | None, moving: list[str]
) -> dict[str, BrokenColumn]:
    """Return, by name, the columns that are emptied, constant, rescaled or have renamed categories.

    If a shift in the population could also explain the change, the column counts as broken only
    if no other column has drifted materially.

    Args:
        known: The features of the run's training and validation rows.
        val: The validation rows.
        new: The new rows.
        time: The run's `data.time`.
        moving: The columns whose values are bound to be new.
    """
    profiles = unfamiliar.profiles(known, np.arange(len(known)), time)
    damaged = [each for each in unfamiliar.changes(profiles, new.table) if each.damage != "none"]
    set_aside = {*moving, *(change.column for change in damaged)}
    pair = Pair(val, new, [name for name in known.column_names if name not in set_aside])
    are_same_rows = not any(drift.material for drift in pair.moved)
    found = {
        change.column: BrokenColumn(change.fact, _damaged_alike(change, val, new))
        for change in damaged
        if change.damage == "certain" or are_same_rows
    }
    return found | stuck_column(pair)


def stuck_column(pair: Pair, outcomes_changed: bool = False) -> dict[str, BrokenColumn]:
    """Return the column that is stuck at one value in the new rows, by name, or an empty dict.

    A column may also be constant because only the rows with that value were selected, but that
    would shift the columns that are correlated with it. So it counts as stuck only if it alone has
    drifted, and the new rows differ from the validation rows that have that value.

    `outcomes_changed` says that the caller has already found such a difference in the target.
    """
    others = dict(pair.columns)
    if outcomes_changed and pair.new.targets.ndim == 1:
        others[pair.target.name] = pair.target
    moved = [drift.column for drift in pair.drift(others.values()) if drift.significant]
    if len(moved) != 1 or moved[0] not in pair.columns or moved[0] in pair.unseen:
        return {}
    name = moved[0]
    values = pair.new.table[name].unique()
    if len(values) > 1 or values.null_count:
        return {}
    # These weights keep, of the validation rows, only those that have the same value.
    weights = pair.raked([others.pop(name)])
    unlike = [drift.column for drift in pair.drift(others.values(), weights) if drift.significant]
    if outcomes_changed:
        unlike.append("the target")
    if not unlike:
        return {}
    was = pc.equal(pair.old.table[name], values[0]).fill_null(False).to_numpy().mean()
    fact = (
        f"holds {values[0].as_py()!r} in every row, against {was:.0%} before, although "
        f"{unlike[0]} has not moved as it would in such rows"
    )
    return {name: BrokenColumn(fact, pa.repeat(values[0], len(pair.old)))}


def damaged_inputs(warnings: list[Finding]) -> dict[str, BrokenColumn]:
    """Those of an encoder's warnings on new rows that mean damaged pictures or texts."""
    return {
        finding.where: BrokenColumn(f"has changed: {finding.message.rstrip('.')}", None)
        for finding in warnings
        if finding.check in DAMAGE_CHECKS
    }


def with_known_spellings(known: pa.Table, new: Sample) -> tuple[Sample, dict[str, BrokenColumn]]:
    """Respell the new rows' categories as in `known`, as the model does: `OSLO` becomes `Oslo`.

    Returns the rewritten rows, and the columns to report as broken. A column is reported only if
    an earlier spelling no longer occurs in it. Synonyms such as `True` for `yes` are rewritten, but
    not reported.
    """
    table, found = new.table, dict[str, BrokenColumn]()
    for place, field in enumerate(table.schema):
        if not pa.types.is_string(field.type):
            continue
        before = set(pc.unique(known[field.name].drop_null()).to_pylist())
        after = pc.unique(table[place].drop_null()).to_pylist()
        if before.issuperset(after) or len(before) > unfamiliar.MOST_VALUES:
            continue
        usual = sorted(before)
        places = map(Spellings(usual).find, after)
        read = [typed if at is None else usual[at] for typed, at in zip(after, places, strict=True)]
        column = pa.array(read, field.type).take(pc.index_in(table[place], pa.array(after)))
        table = table.set_column(place, field, column)
        gone = before.difference(after)
        for typed, value in zip(after, read, strict=True):
            if value in gone and spelling(value) == spelling(typed):
                fact = f"has {typed!r} where it had {value!r}, though the model reads both alike"
                found.setdefault(field.name, BrokenColumn(fact, None))
    return replace(new, table=table), found


def moving_columns(known: pa.Table, new: pa.Table, time: str | None) -> list[str]:
    """Return the names of the columns whose values are expected to be new.

    These are the column `time`, dates, counters that have gone on counting, and names or codes that
    are mostly new.
    """
    return [name for name in new.column_names if name == time or _moves_on(known[name], new[name])]


def matters(name: str, val: Sample, new: Sample) -> bool:
    """Whether the new rows' predictions change materially if the column gets validation values."""
    earlier = val.table[name].take(_draws(len(val), len(new)))
    change = new.edited({name: earlier}).predictions - new.predictions
    return bool(np.square(change).sum() / len(new) > val.least_harm)


def _moves_on(known: pa.ChunkedArray, new: pa.ChunkedArray) -> bool:
    known, new = known.drop_null(), new.drop_null()
    if not (len(known) and len(new)):
        return False
    if pa.types.is_timestamp(known.type):
        return True
    if pa.types.is_floating(known.type):
        before, after = as_numbers(known), as_numbers(new)
        are_whole = (before == before.round()).all() and (after == after.round()).all()
        return bool(are_whole and after.min() >= before.max() and after.max() > before.max())
    if not pa.types.is_string(known.type):
        return False
    values = pc.unique(known)
    return len(values) > 2 * MOST_CATEGORIES and pc.mean(pc.is_in(new, values)).as_py() < 0.5


def _damaged_alike(change: unfamiliar.ColumnChange, val: Sample, new: Sample) -> Any:
    """Return the validation rows' column, damaged in the same way as the new rows' column."""
    before, after = val.table[change.column], new.table[change.column]
    drawn = after.take(_draws(len(new), len(val)))
    if change.check == "empty-column":
        return pc.if_else(drawn.is_null(), drawn, before)
    if change.check == "constant-column":
        is_stuck = pc.equal(drawn, pc.mode(after)[0]["mode"])
        return pc.if_else(is_stuck.fill_null(False), drawn, before)
    if change.check == "unseen-categories":
        unseen = after.filter(pc.invert(pc.is_in(after, pc.unique(before)))).drop_null()
        is_kept = pc.or_(pc.is_in(before, pc.unique(after)), before.is_null())
        return pc.if_else(is_kept, before, unseen[0]) if len(unseen) else before
    # On another scale, each value becomes the new value of the same rank.
    ranks = before.to_pandas().rank(pct=True).to_numpy() - 0.5 / len(before)
    values = np.nanquantile(as_numbers(after), np.nan_to_num(ranks), method="nearest")
    return pa.array(values, mask=np.isnan(ranks))


def _draws(among: int, count: int) -> np.ndarray:
    """Return `count` random indices below `among`, with replacement and the same on every call."""
    return np.random.default_rng(0).integers(among, size=count)
