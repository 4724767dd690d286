"""Dividing any set of rows as the settings say: at random, by group, by time or by both."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from heldout.data.loading import Loaded
from heldout.data.split import partition
from heldout.data.split.partition import LEFT_OUT
from heldout.errors import UserError

BLOCKS = 20  # of time in a split, for resampling
DRIFT = 2  # time is cut anew once a split is this many times too large or too small
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION = r"(\d+\.?\d*) ?(s(?:ec(?:ond)?s?)?|min(?:ute)?s?|h(?:ours?)?|d(?:ays?)?|w(?:eeks?)?)?"


def time_gap(loaded: Loaded) -> float:
    """`data.gap` in the time column's units. For dates, a bare number is days."""
    gap, time = loaded.settings.gap, loaded.settings.time
    dated = time and pa.types.is_timestamp(loaded.rows.table[time].type)
    parts = re.fullmatch(_DURATION, gap.strip().lower() if isinstance(gap, str) else f"{gap:f}")
    if not parts or (parts[2] and not dated) or (float(parts[1]) and not time):
        raise UserError(
            f"data.gap={gap} does not suit data.time={time}.\n"
            "  Give a number in that column's units or, for dates, a span such as 7d or 12h."
        )
    unit = next(name for name in _SECONDS if (parts[2] or "d").startswith(name))
    return float(parts[1]) * (_SECONDS[unit] * 1e6 if dated else 1)


@dataclass(frozen=True)
class Splitter:
    """Arrays cover all rows; `index` picks those to divide."""

    loaded: Loaded
    groups: np.ndarray  # equal for rows that stay together
    times: np.ndarray | None  # dates as microseconds
    gap: float

    @classmethod
    def of(cls, loaded: Loaded, groups: np.ndarray) -> Self:
        times = None
        if loaded.settings.time:
            column = loaded.rows.table[loaded.settings.time]
            column = column.cast(pa.int64()) if pa.types.is_timestamp(column.type) else column
            times = column.cast(pa.float64(), safe=False).to_numpy()
        return cls(loaded, groups, times, time_gap(loaded))

    def strata(self, index: np.ndarray) -> np.ndarray:
        return partition.stratify(self.loaded.targets[index], self.loaded.task.kind)

    def cuts(self, index: np.ndarray, fractions: Sequence[float]) -> np.ndarray:
        return (
            np.empty(0) if self.times is None else partition.time_cuts(self.times[index], fractions)
        )

    def recorded_cuts(
        self, index: np.ndarray, fractions: Sequence[float], periods: np.ndarray
    ) -> np.ndarray | None:
        """The cuts between the `periods` that rows had, in the time column's present units.

        None if they now give some part far too many rows, or far too few.
        """
        fresh = self.cuts(index, fractions)
        if self.times is None:
            return fresh
        known = periods != LEFT_OUT
        before = np.cumsum(np.bincount(periods[known], minlength=len(fractions)))[:-1]
        recorded = np.append(np.sort(self.times[index][known]), np.inf)[before]
        old, new = (
            np.bincount(partition.by_time(self.times[index], cuts, 0), minlength=len(fractions))
            for cuts in (recorded, fresh)
        )
        return None if ((old > DRIFT * new) | (new > DRIFT * old)).any() else recorded

    def divide(
        self,
        index: np.ndarray,
        fractions: Sequence[float],
        salt: int = 0,
        cuts: np.ndarray | None = None,
        fixed: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The part that each row belongs to, and the part that it can be used in, if any."""
        groups = self.groups[index]
        torn = np.zeros(len(index), bool)
        if fixed is not None:
            fixed, torn = _follow(groups, fixed)
        if self.times is None:
            parts = partition.at_random(groups, self.strata(index), fractions, salt, fixed)
            return parts, parts
        cuts = self.cuts(index, fractions) if cuts is None else cuts
        periods = partition.by_time(self.times[index], cuts, self.gap)
        if not self.loaded.settings.group:
            return partition.by_time(self.times[index], cuts, 0), periods
        parts = partition.by_period(groups, periods, fractions)
        if fixed is not None:
            parts = np.where(torn | (fixed != LEFT_OUT), fixed, parts)
        return parts, np.where(parts == periods, parts, LEFT_OUT)

    def fold(self, index: np.ndarray, folds: int, fold: int, salt: int) -> tuple[np.ndarray, ...]:
        """The rows to learn from and those to score. In time, only earlier rows are learnt from."""
        count = folds + (self.times is not None)
        _, parts = self.divide(index, [1 / count] * count, salt)
        self.require(index, parts, [f"rows for each of {folds} folds"] * count)
        if self.times is None:
            return index[parts != fold], index[parts == fold]
        return index[(parts != LEFT_OUT) & (parts <= fold)], index[parts == fold + 1]

    def resampled_together(self, index: np.ndarray) -> np.ndarray:
        if self.times is None or self.loaded.settings.group or not len(index):
            return np.unique(self.groups[index], return_inverse=True)[1]
        edges = np.quantile(self.times[index], np.arange(1, BLOCKS) / BLOCKS, method="higher")
        return np.unique(np.searchsorted(edges, self.times[index], "right"), return_inverse=True)[1]

    def require(self, index: np.ndarray, parts: np.ndarray, names: Sequence[str]) -> None:
        empty = [name for part, name in enumerate(names) if part not in parts]
        if not empty:
            return
        settings = self.loaded.settings
        counted = f"{len(np.unique(self.groups[index])):,} distinct rows"
        if settings.group:
            counted = f"{len(np.unique(self.groups[index])):,} groups in {settings.group!r}"
        if self.times is not None:
            times = f"{len(np.unique(self.times[index])):,} distinct times in {settings.time!r}"
            counted = f"{counted} and {times}" if settings.group else times
        fix = "Shorten data.gap" if self.gap else "Add data, or split by a finer column"
        raise UserError(f"the split leaves no {empty[0]}: there are only {counted}.\n  {fix}.")


def _follow(groups: np.ndarray, fixed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """New rows take their group's part. If that lies in two parts they are torn, and get none."""
    ranks, group = np.unique(groups, return_inverse=True)
    known = fixed != LEFT_OUT
    low, high = np.full(len(ranks), np.iinfo(np.int8).max), np.full(len(ranks), LEFT_OUT)
    np.minimum.at(low, group[known], fixed[known])
    np.maximum.at(high, group[known], fixed[known])
    torn = ~known & (low < high)[group]
    return np.where(known | torn, fixed, high[group]), torn
