"""Dividing any set of rows as the settings say: at random, by group, by time or by both."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from heldout.data.schema import Loaded
from heldout.data.split import partition
from heldout.data.split.partition import LEFT_OUT
from heldout.errors import UserError

BLOCKS = 20  # blocks of time per split: enough to resample, long enough to be nearly independent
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
    """Divides rows of one source. Its arrays cover all rows, and `index` picks those to divide."""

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

    def cuts_after(
        self, index: np.ndarray, fractions: Sequence[float], periods: np.ndarray, known: np.ndarray
    ) -> np.ndarray | None:
        """The times at which the parts begin, given the `periods` that some rows lay in before.

        The cuts stay where they were until rows arrive that are later than all the `known` ones.
        They then move forward to where the fractions put them, and never back. None without time.
        """
        if self.times is None:
            return None
        times = self.times[index]
        fresh = partition.time_cuts(times, fractions)
        has_grown = known.any() and times.max() > times[known].max()
        cuts = fresh.copy()
        for part in range(1, len(fractions)):
            before, after = times[(periods != LEFT_OUT) & (periods < part)], times[periods >= part]
            if len(before) and len(after) and not has_grown:
                cuts[part - 1] = after.min()
            elif len(before):
                first_open = times[times > before.max()].min(initial=np.inf)
                cuts[part - 1] = max(cuts[part - 1], first_open)
            elif len(after) and not has_grown:
                cuts[part - 1] = min(cuts[part - 1], after.min())
        # A file that ends before the old cuts has no way to keep them.
        filled = np.unique(partition.by_time(times, np.sort(cuts), 0))
        return cuts if len(filled) == len(fractions) and (np.diff(cuts) > 0).all() else fresh

    def divide(
        self,
        index: np.ndarray,
        fractions: Sequence[float],
        salt: int = 0,
        cuts: np.ndarray | None = None,
        earlier: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's assigned part, and the same with LEFT_OUT for unusable rows, as in a gap.

        Args:
            index: The rows to divide.
            fractions: The share of the rows that each part should get.
            salt: Another salt gives an independent draw.
            cuts: The times at which the parts begin, if not where the fractions put them.
            earlier: The part that each row already has, or LEFT_OUT. Its group follows it.
        """
        groups = self.groups[index]
        if earlier is not None:
            earlier = partition.latest_in_group(groups, earlier)
        if self.times is None:
            parts = partition.at_random(groups, self.strata(index), fractions, salt, earlier)
            return parts, parts
        times = self.times[index]
        cuts = partition.time_cuts(times, fractions) if cuts is None else cuts
        periods = partition.by_time(times, cuts, self.gap)
        if not self.loaded.settings.group:
            return partition.by_time(times, cuts, 0), periods
        parts = partition.by_period(groups, periods, fractions)
        if earlier is not None:
            # A group keeps its part, unless the cuts have moved past all of its rows.
            last = partition.latest_in_group(groups, partition.by_time(times, cuts, 0))
            parts = np.where(earlier == LEFT_OUT, parts, np.minimum(earlier, last))
        return parts, np.where(parts == periods, parts, LEFT_OUT)

    def fold(self, index: np.ndarray, folds: int, fold: int, salt: int) -> tuple[np.ndarray, ...]:
        """The rows to train on and to score. Under a split by time, only earlier rows train."""
        count = folds if self.times is None else folds + 1
        _, parts = self.divide(index, [1 / count] * count, salt)
        self.require(index, parts, [f"rows for each of {folds} folds"] * count)
        if self.times is None:
            return index[parts != fold], index[parts == fold]
        return index[(parts != LEFT_OUT) & (parts <= fold)], index[parts == fold + 1]

    def resampled_together(self, index: np.ndarray) -> np.ndarray:
        """For each row, the number of its group or its block of time."""
        if self.times is None or self.loaded.settings.group or not len(index):
            return np.unique(self.groups[index], return_inverse=True)[1]
        edges = np.quantile(self.times[index], np.arange(1, BLOCKS) / BLOCKS, method="higher")
        return np.unique(np.searchsorted(edges, self.times[index], "right"), return_inverse=True)[1]

    def require(
        self, index: np.ndarray, parts: np.ndarray, names: Sequence[str], inherited: bool = False
    ) -> None:
        """Stop if one of the named parts is empty. `inherited` says that rows kept old splits."""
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
        if inherited:
            counted += ", which keep the splits that they had in earlier files"
            fix += ", or start a new test set with --data.test_set=NAME"
        raise UserError(f"the split leaves no {empty[0]}: there are only {counted}.\n  {fix}.")
