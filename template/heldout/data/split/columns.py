"""Comparing the columns of two tables: which correspond, and what has happened to each."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.columns import is_text
from heldout.data.read.names import match, plain
from heldout.data.read.numbers import matches
from heldout.data.split.hashing import hash_cells, hash_numbers, hash_rows, mix

MOST_COLUMNS = 48  # a wider table's other columns are hashed together and compared as one
SAMPLE = 2048  # rows, which give a share to within about two points
HEAD = 16  # cells that are tried first, since a test of a whole column mostly fails on those
PATTERN_SIZE = 0.7  # a column whose steps compress to this share of shuffled ones has a pattern
CONVINCING_STEPS = 20  # rises and falls that must agree; by chance, about one in a million
# The Kolmogorov-Smirnov distance beyond which a column is in other units. Filtering out a quarter
# of the rows, or ordinary drift, stays below it.
OTHER_UNITS = 0.3
KOLMOGOROV = 1.95  # the critical value of that distance at the level 0.001, for small tables
COMMON = 5  # if a value is expected in this many cells, it is absent by chance under 1% of the time
MOSTLY = 0.9  # the share of rows or cells that counts as nearly all
_SHORT_NUMBER = r"-?\d{1,15}(\.\d+)?"


class Cells:
    """One column of one table, as numbers if it holds any, and else as hashes."""

    def __init__(self, name: str, column: pa.ChunkedArray) -> None:
        self.name, self.column = name, column
        self.is_date = pa.types.is_timestamp(column.type)

    def __len__(self) -> int:
        return len(self.column)

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """The cells as floats, NaN where missing, or None. Text such as "7" counts as a number."""
        column, kind = self.column, self.column.type
        if is_text(kind):
            column = column.cast(pa.string())
            parts = (column.drop_null()[:HEAD], column.drop_null())
            if any(matches(part.combine_chunks(), _SHORT_NUMBER).false_count for part in parts):
                return None
        elif self.is_date:
            column = column.cast(pa.int64())
        elif kind == pa.uint64() or not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
            return None
        values = column.cast(pa.float64(), safe=False).to_numpy()
        return np.where(np.isfinite(values), values, np.nan)

    @property
    def present(self) -> np.ndarray:
        """The numbers that are not missing. Text has none."""
        return np.empty(0) if self.numbers is None else self.numbers[~np.isnan(self.numbers)]

    @cached_property
    def hashes(self) -> np.ndarray:
        """Equal for equal cells. The case and padding of a text make no difference."""
        if self.numbers is not None:
            return hash_numbers(self.numbers)
        column = self.column
        if is_text(column.type):
            column = pc.utf8_lower(pc.utf8_trim_whitespace(column.cast(pa.string())))
        return hash_cells(column, exact=True)

    @cached_property
    def decimals(self) -> int | None:
        """The decimal places that the numbers are rounded to (-2 for hundreds), or None."""
        if self.numbers is None or self.is_date:
            return None
        present = self.present
        for places in range(-6, 9):
            parts = (present[:HEAD], present)
            if all((np.round(part, places) == part).all() for part in parts):
                return places
        return None

    @cached_property
    def is_counter(self) -> bool:
        """Whether it holds the row numbers, which many programs write anew each time they save."""
        if self.numbers is None or not len(self) or self.numbers[0] not in (0, 1):
            return False
        return bool((np.diff(self.numbers) == 1).all())

    @cached_property
    def has_pattern(self) -> bool:
        """Whether it counts, is sorted or runs in cycles, as it would in any file of its layout."""
        if self.numbers is not None:
            ranks = np.unique(self.numbers[:SAMPLE], return_inverse=True)[1]
        elif is_text(self.column.type):
            head = self.column[:SAMPLE].cast(pa.string()).combine_chunks()
            ranks = pc.rank(head, tiebreaker="dense").to_numpy()
        else:
            ranks = np.unique(self.hashes[:SAMPLE], return_inverse=True)[1]
        shuffled = ranks[np.argsort(mix(np.arange(len(ranks))))]
        as_is, by_chance = (
            len(zlib.compress(np.diff(each).astype(np.int16).tobytes(), 1))
            for each in (ranks, shuffled)
        )
        return as_is < PATTERN_SIZE * by_chance

    @cached_property
    def tally(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct hashes in order, and how often each occurs."""
        return np.unique(self.hashes, return_counts=True)


@dataclass(frozen=True, eq=False)
class ColumnPair:
    """A column of the old table, and the column of the new one that corresponds to it."""

    old: Cells
    new: Cells

    @cached_property
    def hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """The old and the new cells' hashes. Summed over several columns, they are a join key."""
        old, new = self._ranks() or self.rounded_hashes()
        salt = zlib.crc32(self.old.name.encode(errors="replace"))
        return mix(old, salt), mix(new, salt)

    def rounded_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each side's hashes, with the old numbers rounded as the new ones are."""
        old, new = self.old, self.new
        rounded = new.decimals is not None and (old.decimals is None or new.decimals < old.decimals)
        # A column of zeros is rounded to any number of places, which says nothing.
        if rounded and old.numbers is not None and not old.is_date and len(new.tally[0]) > 1:
            return hash_numbers(np.round(old.numbers, new.decimals or 0)), new.hashes
        return old.hashes, new.hashes

    def _ranks(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Each cell's rank, if the new column holds just the old numbers in other units."""
        old, new = self.old.numbers, self.new.numbers
        if old is None or new is None or len(old) != len(new):
            return None
        before, after = np.sort(self.old.present), np.sort(self.new.present)
        if len(before) != len(after) or len(before) < CONVINCING_STEPS:
            return None
        # Evenly spaced values, such as ids or two classes, fit any others of their kind.
        if len(np.unique(np.diff(before[:: 1 + len(before) // SAMPLE]))) < 4 or not np.ptp(after):
            return None
        scaled = [(each - each[0]) / np.ptp(each) for each in (before, after)]
        if np.array_equal(before, after) or np.abs(scaled[0] - scaled[1]).max() > 1e-6:
            return None
        return np.searchsorted(before, old), np.searchsorted(after, new)

    def follows(self, old_rows: np.ndarray, new_rows: np.ndarray) -> bool:
        """Whether one column is the other in other units, rounded, binned or under other codes."""
        old, new = self._steps(old_rows, new_rows)
        is_function = not ((old == 0) & (new != 0)).any() or not ((new == 0) & (old != 0)).any()
        return is_function and len({-1, 1} & set(np.unique(old * new))) == 1

    def confirms(self, old_rows: np.ndarray, new_rows: np.ndarray) -> bool:
        """Whether both rise and fall together so often, and never apart, that the rows match.

        One column may also run opposite to the other throughout.
        """
        old, new = self._steps(old_rows, new_rows)
        together = old * new
        if (together > 0).any() and (together < 0).any():
            return False
        rises, falls = (((old == way) & (np.abs(together) == 1)).sum() for way in (1, -1))
        return min(rises, falls) >= CONVINCING_STEPS / 2 and not self.has_pattern

    def _steps(self, old_rows: np.ndarray, new_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From each of these rows to the next, 1 where a column rises and -1 where it falls."""
        if self.old.numbers is not None and self.new.numbers is not None:
            old, new = self.old.numbers[old_rows], self.new.numbers[new_rows]
        else:
            old, new = _codes(self.old.hashes[old_rows]), _codes(self.new.hashes[new_rows])
        old, new = np.sign(np.diff(old)), np.sign(np.diff(new))
        present = ~np.isnan(old * new)
        return old[present], new[present]

    def is_recoded(self, old_rows: np.ndarray, new_rows: np.ndarray) -> bool:
        """Whether on these pairs of rows, each old value has become one new value of its own."""
        return np.array_equal(_codes(self.old.hashes[old_rows]), _codes(self.new.hashes[new_rows]))

    @cached_property
    def kept(self) -> float:
        """The share of the shorter column's cells that the longer one holds."""
        return contained(*self.hashes)

    @property
    def is_renamed(self) -> bool:
        return plain(self.old.name) != plain(self.new.name)

    @property
    def is_counter(self) -> bool:
        return self.old.is_counter and self.new.is_counter

    @property
    def has_pattern(self) -> bool:
        return self.old.has_pattern or self.new.has_pattern

    @cached_property
    def has_moved_on(self) -> bool:
        """Whether the new dates or serial numbers carry on where the old ones ended."""
        old, new = self.old.present, self.new.present
        if not (len(old) and len(new)) or self.old.is_date != self.new.is_date:
            return False
        gap = new.min() - old.max()
        if gap <= 0 or self.new.is_date:
            return bool(gap > 0)
        return bool(gap <= max(1, np.ptp(old)) and not (old % 1).any() and not (new % 1).any())

    @property
    def has_merged_values(self) -> bool:
        """Whether most cells are there but a common value has gone, as when gaps are filled in."""
        values, counts = self.old.tally
        common = values[counts * len(self.new) >= COMMON * len(self.old)]
        return self.kept > 0.5 and not np.isin(common, self.new.tally[0]).all()

    @cached_property
    def is_rewritten(self) -> bool:
        """Whether the new cells are in other units or codes, so that equal rows would not show."""
        if self.kept > MOSTLY:
            return False
        if (self.old.numbers is None) != (self.new.numbers is None):
            return True
        if self.has_moved_on or self.old.is_date or self.new.is_date:
            return self.old.is_date != self.new.is_date
        if self.old.numbers is None:
            # Good-Turing: another sample has a known value about as often as this one repeats one.
            values, counts = self.old.tally
            expected = 1 - (counts == 1).sum() / len(self.old)
            return bool(expected > 0.5 and np.isin(self.new.hashes, values).mean() < expected / 2)
        old, new = np.sort(_some(self.old.present)), np.sort(_some(self.new.present))
        if not (len(old) and len(new)):
            return len(old) != len(new)
        places = self.old.decimals
        if places is not None and (np.round(new, max(places, 0)) != new).mean() > 0.5:
            return True  # arithmetic has left more decimals than the old numbers had
        points = np.concatenate([old, new])
        shares = [np.searchsorted(each, points, "right") / len(each) for each in (old, new)]
        by_chance = KOLMOGOROV * np.sqrt(1 / len(old) + 1 / len(new))
        return bool(np.abs(shares[0] - shares[1]).max() > max(OTHER_UNITS, by_chance))


def pair_columns(
    old: Mapping[str, Cells], new: Mapping[str, Cells], roles: Mapping[str, str]
) -> list[ColumnPair]:
    """The columns of two tables that correspond: by name, then by role, and then by their values.

    `roles` gives the new name of each old column that has a role, such as the target.
    """
    named = match(list(old), list(new))
    for before, after in roles.items():
        if before not in named and after in new and after not in named.values():
            named[before] = after
    pairs = [ColumnPair(old[before], new[after]) for before, after in named.items()]
    if len(pairs) > MOST_COLUMNS:
        pairs.sort(key=lambda pair: (pair.old.name not in roles, -_variety(pair.old.column)))
        pairs, rest = pairs[:MOST_COLUMNS], pairs[MOST_COLUMNS:]
        pairs.append(ColumnPair(_as_one([p.old for p in rest]), _as_one([p.new for p in rest])))
    taken = set(named.values())
    gone = [cells for name, cells in old.items() if name not in named]
    added = [cells for name, cells in new.items() if name not in taken]
    return pairs + _renamed(gone, added[:MOST_COLUMNS])


def _as_one(columns: list[Cells]) -> Cells:
    table = pa.table({str(place): cells.column for place, cells in enumerate(columns)})
    return Cells("", pa.chunked_array([hash_rows(table, table.column_names)]))


def contained(old: np.ndarray, new: np.ndarray) -> float:
    """The share of the shorter array that the longer one holds, counting repeats, or else 0."""
    if not (len(old) and len(new)):
        return 0.0
    (before, was), (after, now) = (np.unique(each, return_counts=True) for each in (old, new))
    places = np.searchsorted(before, after).clip(max=len(before) - 1)
    shared = np.minimum(was[places], now)[before[places] == after]
    return float(shared.sum() / min(len(old), len(new)))


def _renamed(gone: list[Cells], added: list[Cells]) -> list[ColumnPair]:
    """Pair columns by the overlap of their histograms. Ties go to the closest positions."""
    candidates = [
        (-_likeness(old, new), abs(old_place - new_place), old_place, new_place)
        for old_place, old in enumerate(gone)
        for new_place, new in enumerate(added)
    ]
    partners: dict[int, int] = {}
    for unlikeness, _, old_place, new_place in sorted(candidates):
        if unlikeness < 0 and old_place not in partners and new_place not in partners.values():
            partners[old_place] = new_place
    return [ColumnPair(gone[old], added[new]) for old, new in partners.items()]


def _likeness(old: Cells, new: Cells) -> float:
    """How far two histograms overlap, judged on some of the new column's values."""
    (before, was), (after, now) = old.tally, new.tally
    step = 1 + len(after) // SAMPLE
    after, now = after[::step], now[::step] / len(new)
    places = np.searchsorted(before, after).clip(max=len(before) - 1)
    shared = np.minimum(was[places] / len(old), now)[before[places] == after]
    # A value or two in common, such as 0 or the missing cell, say nothing of varied columns.
    is_chance = len(shared) < min(len(before), len(after)) / 10
    return 0.0 if is_chance else float(shared.sum() / now.sum())


def _some(values: np.ndarray) -> np.ndarray:
    """Up to SAMPLE of the values, at random but always the same."""
    if len(values) <= SAMPLE:
        return values
    return values[mix(np.arange(SAMPLE)) % np.uint64(len(values))]


def _variety(column: pa.ChunkedArray) -> float:
    """The share of the first cells that differ from the commonest."""
    counts = np.unique(hash_cells(column[:SAMPLE]), return_counts=True)[1]
    return float(1 - counts.max() / counts.sum())


def _codes(hashes: np.ndarray) -> np.ndarray:
    """Numbers for the values in order of first appearance, which no recoding changes."""
    return pa.array(hashes).dictionary_encode().indices.to_numpy()
