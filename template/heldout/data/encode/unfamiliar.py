"""How a column of new rows is unlike the training rows', judged from that column alone.

A table's encoder keeps a profile of each column. `predict` warns of every change that is found
here, and `evaluate` calls a column broken only for these same reasons.
"""

import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import bdtrc

from heldout.data.read.names import Spellings, spelling
from heldout_callbacks import Finding

MOST_ROWS = 20_000  # larger columns are sampled down to about this size
MOST_VALUES = 4096  # the most categories that a profile lists
LEVELS = np.linspace(0, 1, 101)  # the quantiles that a profile keeps
LONGEST_EXAMPLE = 40
FEWEST_VALUES = 10  # the fewest from which to judge a column's scale or spelling

CHANCE = 0.01  # the p-value below which a share counts as having risen
RISE = 0.1  # the rise in a share, or the overshoot of a range, that is worth a warning
RARE = 0.02  # a kind of cell that had at most this share does not become common by a choice of rows
UNIT_FACTOR = 8  # inflation or another population seldom gives this; cents, grams and months do
LEAST_FACTOR = 1.5  # miles to kilometres is the smallest usual change of unit

Profile = dict[str, Any]
# "certain": no selection of rows explains it. "suspect": only one that also shifts other columns.
Damage = Literal["certain", "suspect", "none"]

FIXES = {
    "empty-column": "fill it in, or train without it",
    "constant-column": "check whether that value stands for a missing one",
    "out-of-range": "check its units, and its code for a missing value",
    "unseen-categories": "write them as in training, or train again with such rows",
}


@dataclass(frozen=True)
class ColumnChange:
    check: str
    column: str
    fact: str  # what was measured, as a predicate: "is empty in 60% of the rows, ..."
    damage: Damage

    @property
    def finding(self) -> Finding:
        message, fix = f"it {self.fact}.", FIXES[self.check]
        return Finding(self.check, "data", "warning", self.column, message, fix)


def profiles(table: pa.Table, train: np.ndarray, time: str | None = None) -> dict[str, Profile]:
    """What to remember of each column's `train` rows, in plain containers.

    The values of dates and of the column `time` are not kept, since later ones are expected.
    """
    chosen = np.zeros(len(table), bool)
    chosen[train] = True
    found = {}
    for name in table.column_names:
        column = table[name].filter(chosen)
        found[name] = {"rows": len(column), "empty": column.null_count / len(column)}
        if name != time:
            found[name] |= _values(column.drop_null())
    return found


def findings(known: dict[str, Profile], table: pa.Table) -> list[Finding]:
    """A warning for each column that has changed."""
    return [change.finding for change in changes(known, table)]


def changes(known: dict[str, Profile], table: pa.Table) -> Iterator[ColumnChange]:
    """At most one change for each column that has a profile."""
    if len(table) > MOST_ROWS:
        table = table.filter(np.random.default_rng(0).random(len(table)) < MOST_ROWS / len(table))
    for name, profile in known.items():
        column = table[name]
        change = _emptied(name, profile, column)
        if not change and profile.get("quantiles"):
            values = column.to_numpy()
            values = values[~np.isnan(values)]
            change = _stuck(name, profile, values) or _out_of_range(name, profile, values)
        if not change and profile.get("shares"):
            change = _unseen(name, profile, column)
        if change:
            yield change


def _values(filled: pa.ChunkedArray) -> Profile:
    """The profile's "shares" for categories, or its "quantiles" and "nonzero" for numbers."""
    if pa.types.is_string(filled.type):
        # Good-Turing: leave out the values seen once, whose share estimates that of unseen ones.
        repeated = [item for item in _shares(filled).items() if item[1] * len(filled) > 1.5]
        return {"shares": dict(repeated[:MOST_VALUES])}
    if not pa.types.is_floating(filled.type):
        return {}
    values = filled.to_numpy()
    values = values[np.isfinite(values)]
    # Zeros are the same in every unit, so the other values are kept apart too.
    parts = {"quantiles": values, "nonzero": values[values != 0]}
    return {key: _quantiles(part) for key, part in parts.items() if len(part) >= FEWEST_VALUES}


def _quantiles(values: np.ndarray) -> list[float]:
    quantiles = np.quantile(values[:: 1 + len(values) // MOST_ROWS], LEVELS, method="nearest")
    quantiles[[0, -1]] = values.min(), values.max()
    return quantiles.tolist()


def _emptied(name: str, profile: Profile, column: pa.ChunkedArray) -> ColumnChange | None:
    was, now = profile["empty"], column.null_count / len(column)
    if not _has_risen(column.null_count, len(column), was, profile):
        return None
    fact = f"is empty in {now:.0%} of the rows, against {was:.0%} in training"
    is_certain = now == 1 or (was <= RARE and now > 2 * RISE)
    return ColumnChange("empty-column", name, fact, "certain" if is_certain else "suspect")


def _stuck(name: str, profile: Profile, values: np.ndarray) -> ColumnChange | None:
    """One number, such as 0 or -999, in many rows of a column that had many different numbers."""
    quantiles = np.array(profile["quantiles"])
    variety = len(np.unique(quantiles))
    if min(len(values), variety) < FEWEST_VALUES or _continues(quantiles, values):
        return None
    distinct, counts = np.unique(values, return_counts=True)
    value, share = distinct[counts.argmax()], counts.max() / len(values)
    is_outside = (values < quantiles[0]) | (values > quantiles[-1])
    # A code for a missing value lies apart from the rest, and not among others that have moved.
    is_code = is_outside[values == value].all() and is_outside.sum() < (1 + RISE) * counts.max()
    was = np.mean(quantiles == value)
    if not (share == 1 or (is_code and share > RISE) or (share > 0.5 and was <= RARE)):
        return None
    fact = f"holds {value:.6g} in {share:.0%} of the rows, and was {_span(quantiles)} in training"
    # A column of few values may describe a whole month or site, and be constant in its file.
    is_certain = value <= 0 < quantiles[0] or variety > (1 - RISE) * len(quantiles)
    return ColumnChange("constant-column", name, fact, "certain" if is_certain else "suspect")


def _out_of_range(name: str, profile: Profile, values: np.ndarray) -> ColumnChange | None:
    quantiles = np.array(profile["quantiles"])
    low, high = quantiles[0], quantiles[-1]
    if low == high or not len(values):  # the model ignores a column that was constant
        return None
    before, after = np.array(profile.get("nonzero", [])), values[(values != 0) & ~np.isinf(values)]
    factor = _factor(before[1:-1], after)
    if factor >= LEAST_FACTOR and not _continues(quantiles, values):
        fact = f"is on another scale: {_span(after)}, against {_span(before)} in training"
        damage: Damage = "certain" if factor >= UNIT_FACTOR else "suspect"
        return ColumnChange("out-of-range", name, fact, damage)
    beyond = np.maximum(low - values, values - high) / (high - low)  # in widths of the range
    count = int((beyond > RISE).sum())
    if not _has_risen(count, len(values), 0, profile) and beyond.max() < UNIT_FACTOR:
        return None
    fact = (
        f"lies outside the training range, {low:.6g} to {high:.6g}, in {count:,} of "
        f"{len(values):,} rows, such as {values[beyond.argmax()]:.6g}"
    )
    return ColumnChange("out-of-range", name, fact, "none")


def _factor(before: np.ndarray, after: np.ndarray) -> float:
    """By how much the values have grown or shrunk, both in size and in spread.

    It is 1 unless most of them are unlike the earlier ones: larger or smaller than any, or
    fractions where those were whole numbers.
    """
    if min(len(before), len(after)) < FEWEST_VALUES:
        return 1.0
    sizes, known = np.abs(after), np.abs(before)
    is_unlike = (sizes < known.min()) | (sizes > known.max())
    if _are_whole(before):
        is_unlike |= after != after.round()
    if is_unlike.mean() <= 0.5:
        return 1.0
    spreads = [np.ptp(np.quantile(each, [0.1, 0.9])) for each in (after, before)]
    ratios = [np.median(sizes) / np.median(known)]
    if all(spreads):
        ratios.append(spreads[0] / spreads[1])
    return float(max(min(ratios), 1 / max(ratios), 1))


def _continues(quantiles: np.ndarray, values: np.ndarray) -> bool:
    """Whether the values go on from where training's ended. A counter may skip a stretch."""
    width, gap = quantiles[-1] - quantiles[0], values.min() - quantiles[-1]
    is_counter = _are_whole(quantiles) and _are_whole(values)
    return bool(0 <= gap <= (width if is_counter else RISE * width))


def _are_whole(values: np.ndarray) -> bool:
    return bool((values == values.round()).all())


def _unseen(name: str, profile: Profile, column: pa.ChunkedArray) -> ColumnChange | None:
    """Categories that the model does not know. It does know those that differ only in case."""
    filled, before = column.drop_null(), profile["shares"]
    after, usual = _shares(filled), 1 - sum(before.values())

    def are_many(values: dict[str, float]) -> bool:
        return _has_risen(round(sum(values.values()) * len(filled)), len(filled), usual, profile)

    if not are_many({value: share for value, share in after.items() if value not in before}):
        return None
    find = Spellings(list(before)).find
    places = {value: find(value) for value in after}
    present = set(places.values())
    new = {value: share for value, share in after.items() if places[value] is None}
    gone = dict(item for place, item in enumerate(before.items()) if place not in present)
    if not are_many(new):
        return None
    fact = (
        f"has a category that the model does not know in {sum(new.values()):.0%} of the rows, "
        f"such as {_first(new)}"
    )
    damage: Damage = "none"
    if gone and len(before) > 1 and len(filled) >= FEWEST_VALUES:
        damage = _renaming(gone, new)
    if damage != "none":
        fact += f", while {_first(gone)} is gone"
    return ColumnChange("unseen-categories", name, fact, damage)


def _renaming(gone: dict[str, float], new: dict[str, float]) -> Damage:
    """Whether the `new` categories are those that are `gone`, under other names.

    Both have their commonest first. Renaming keeps the categories' number and their shares.
    """
    old_names = [spelling(value) for value in list(gone)[:FEWEST_VALUES]]
    new_names = [spelling(value) for value in list(new)[:FEWEST_VALUES]]
    respelt = [old for old in old_names if any(_is_part(old, name) for name in new_names)]
    if len(respelt) >= max(2, 0.75 * len(old_names)):  # one may be chance: Niger and Nigeria
        return "certain"
    before, after = np.array([*gone.values()]), np.array([*new.values()])
    common = min(len(before), len(after))
    kept = np.minimum(before[:common], after[:common]).sum() / max(before.sum(), after.sum())
    stems = {name.rstrip(string.digits) for name in (*old_names, *new_names)}
    is_one_series = len(stems) == 1  # such as store 1 to store 9
    return "suspect" if kept > 1 - 2 * RISE and not is_one_series else "none"


def _is_part(first: str, second: str) -> bool:
    """Whether one spelling starts or ends the other, as with `m`, `male` and `sex: male`."""
    short, long = sorted((first, second), key=len)
    if not short or short[-1].isdigit():  # store 1 is not store 12
        return False
    return long.startswith(short) or (len(short) > 1 and long.endswith(short))


def _has_risen(count: int, total: int, before: float, profile: Profile) -> bool:
    """Whether `count` of `total` cells is a clearly larger share than `before`."""
    before = max(before, 1 / profile["rows"])
    if count < (before + RISE) * total or not count:
        return False
    return bool(bdtrc(count - 1, total, before) < CHANCE)


def _shares(filled: pa.ChunkedArray) -> dict[str, float]:
    """The share of each of the commonest values, commonest first."""
    counts = pa.Table.from_struct_array(pc.value_counts(filled))
    counts = counts.sort_by([("counts", "descending"), ("values", "ascending")])[:MOST_ROWS]
    shares = counts["counts"].to_numpy() / len(filled)
    return dict(zip(counts["values"].to_pylist(), shares.tolist(), strict=True))


def _first(shares: dict[str, float]) -> str:
    return repr(next(iter(shares))[:LONGEST_EXAMPLE])


def _span(values: np.ndarray) -> str:
    low, high = np.quantile(values, [0.1, 0.9], method="nearest")
    return f"mostly {low:.6g} to {high:.6g}"
