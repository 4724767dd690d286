"""Finding the rows of a new table in an old one, by exact joins.

A row is the same row if it has the same `data.id`, the same cells in the columns that were left
unchanged, or the same place in a file whose order was kept. Which columns were left unchanged is
measured: on those, the two tables have many more equal rows than chance would give them.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from heldout.data.read.names import match
from heldout.data.split.columns import MOSTLY, Cells, ColumnPair, contained, pair_columns
from heldout.data.split.hashing import count_distinct, hash_rows, occurrence
from heldout.data.split.key_search import (
    CONVINCING,
    LATER_EVIDENCE,
    Key,
    beats_chance,
    candidate_keys,
    key_hashes,
)
from heldout.data.split.near_duplicates import same_inputs
from heldout.data.split.record import TRAIN

MOST_KEYS = 12  # the most joins to try in turn. Edits scattered over many columns need several.


@dataclass(frozen=True)
class Version:
    """One version of some data, as it is compared."""

    cells: pa.Table
    checksums: np.ndarray
    roles: dict[str, str] = field(default_factory=dict)  # the column of "target", "id" and so on
    signatures: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.checksums)

    @cached_property
    def columns(self) -> dict[str, Cells]:
        """The columns by name. They cache their statistics, for use against many snapshots."""
        named = zip(self.cells.column_names, self.cells.columns, strict=True)
        return {name: Cells(name, column) for name, column in named}

    def take(self, rows: np.ndarray) -> "Version":
        if len(rows) == len(self):
            return self
        signatures = None if self.signatures is None else self.signatures[rows]
        return Version(self.cells.take(rows), self.checksums[rows], self.roles, signatures)


class RowMatch:
    """Pairs the rows of two versions, in time that is near linear in their number.

    Args:
        old: The earlier version.
        new: The present one.
        splits: Each old row's split. A new row that could be any of several old ones is paired with
            the one in the latest split (train, val, test), so that no test row is trained on.
        groups: Equal for old images or texts that are near copies of each other.
        single_cells: Whether to pair rows that differ in any one cell, as some do by chance.

    Attributes:
        found: For each new row its place among the old ones, or -1.
        guessed: The new rows that could have been any of several, in different splits.
        by_id: Whether `data.id` settled the pairs, so that the other rows are certainly new.
        by_position: Whether the rows were paired by their places in the file.
    """

    def __init__(
        self,
        old: Version,
        new: Version,
        splits: np.ndarray,
        groups: np.ndarray,
        single_cells: bool = True,
    ) -> None:
        self.old, self.new, self.splits = old, new, splits
        self._single_cells = single_cells
        self.found = np.full(len(new), -1)
        self.guessed = np.zeros(len(new), bool)
        self.by_id = False
        self.by_position = False
        shared_roles = old.roles.keys() & new.roles.keys()
        roles = {old.roles[role]: new.roles[role] for role in sorted(shared_roles)}
        self.columns = pair_columns(old.columns, new.columns, roles)

        self._join(old.checksums, new.checksums)
        if self.is_complete:
            return
        self._join_on_unchanged_columns()
        if not self.is_complete and old.signatures is not None and new.signatures is not None:
            nearest = same_inputs(old.signatures, new.signatures, groups)
            self.found = np.where(self.found >= 0, self.found, nearest)
        if not self.is_complete or self.guessed.any():
            self._join_by_position()
        self._join_on_id()
        self._unpair_later_rows()

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The places of the old and the new rows that are surely the same."""
        rows = np.flatnonzero((self.found >= 0) & ~self.guessed)
        return self.found[rows], rows

    def unpaired(self) -> tuple[np.ndarray, np.ndarray]:
        """The old rows that are gone, and the new rows that were not found."""
        gone = np.ones(len(self.old), bool)
        gone[self.found[self.found >= 0]] = False
        return np.flatnonzero(gone), np.flatnonzero(self.found < 0)

    @property
    def is_complete(self) -> bool:
        return not all(map(len, self.unpaired()))

    @property
    def is_related(self) -> bool:
        """Whether more than a few stray rows of the shorter version are surely in the other."""
        return len(self.pairs()[0]) > (1 - MOSTLY) * min(len(self.old), len(self.new))

    @property
    def is_mostly_guessed(self) -> bool:
        """Whether over a tenth of the rows were `guessed`, too many to hold them all out."""
        return bool(self.guessed.sum() > (1 - MOSTLY) * min(len(self.old), len(self.new)))

    def agreement(self, pair: ColumnPair) -> float:
        """The share of the sure pairs of rows that have the same cell in a column, or else 0."""
        old_rows, new_rows = self.pairs()
        equal = pair.hashes[0][old_rows] == pair.hashes[1][new_rows]
        return float(equal.mean()) if len(equal) else 0.0

    def is_remeasured(self) -> bool:
        """Whether the pairs have other targets and mostly other cells, as a later visit would."""
        rows = self.pairs()

        def is_kept(pair: ColumnPair) -> bool:
            return self.agreement(pair) > MOSTLY or pair.follows(*rows)

        target = self.column("target")
        if target is None or not len(rows[0]) or is_kept(target):
            return False
        return sum(map(is_kept, self.columns)) <= len(self.columns) / 2

    def column(self, role: str) -> ColumnPair | None:
        """The column that has this role now, or else had it, if both versions have that column."""
        now = [pair for pair in self.columns if pair.new.name == self.new.roles.get(role)]
        then = [pair for pair in self.columns if pair.old.name == self.old.roles.get(role)]
        return next(iter(now + then), None)

    def _join(self, old_keys: np.ndarray, new_keys: np.ndarray) -> None:
        """Pair the unpaired rows that have equal keys: the first with the first, and so on."""
        gone, fresh = self.unpaired()
        if not contained(old_keys[gone], new_keys[fresh]):
            return
        coded = pa.array(np.concatenate([old_keys, new_keys])).dictionary_encode()
        old, new = np.split(coded.indices.to_numpy(), [len(old_keys)])
        count = len(coded.dictionary)
        had, has = np.bincount(old[gone], minlength=count), np.bincount(new[fresh], minlength=count)
        gone, concerned = gone[has[old[gone]] > 0], fresh[had[new[fresh]] > 0]
        # Where fewer equal rows are left than there were, those in the latest splits are kept.
        gone = gone[np.argsort(-self.splits[gone], kind="stable")]
        gone = np.sort(gone[occurrence(old[gone]) < has[old[gone]]])
        fresh = concerned[occurrence(new[concerned]) < had[new[concerned]]]
        old_order, new_order = (np.argsort(keys, kind="stable") for keys in (old[gone], new[fresh]))
        self.found[fresh[new_order]] = gone[old_order]
        self._guess_safely(old, new, concerned)

    def _guess_safely(self, old: np.ndarray, new: np.ndarray, rows: np.ndarray) -> None:
        """Where these new rows may have traded places with others, take the latest split.

        `old` and `new` number the keys that were joined on. Rows with the same key cannot have
        traded places if the file's order was kept, and it makes no difference if they are equal.
        """
        count = max(old.max(), new.max()) + 1
        had, has = np.bincount(old, minlength=count), np.bincount(new, minlength=count)
        rows = rows[np.maximum(had, has)[new[rows]] > 1]
        if not len(rows):
            return
        all_kept = (had == has)[new]
        if (np.diff(self.found[all_kept & (self.found >= 0)]) > 0).all():
            rows = rows[~all_kept[rows]]
        one_of_them = np.zeros(count, np.uint64)
        one_of_them[new] = self._new_contents
        rows = rows[np.isin(new[rows], new[one_of_them[new] != self._new_contents])]

        latest, by_split = np.zeros(count, int), np.argsort(self.splits, kind="stable")
        latest[old[by_split]] = by_split
        present = np.where(self.found[rows] >= 0, self.splits[self.found[rows]], TRAIN)
        rows = rows[present < self.splits[latest[new[rows]]]]
        self.found[rows], self.guessed[rows] = latest[new[rows]], True

    @cached_property
    def _new_contents(self) -> np.ndarray:
        """A hash of each new row's cells, without its row number."""
        cells = self.new.cells
        names = [name for name, column in self.new.columns.items() if not column.is_counter]
        return self.new.checksums if len(names) == cells.num_columns else hash_rows(cells, names)

    def _join_on_unchanged_columns(self) -> None:
        """Whole rows first, and then the rest on fewer and fewer columns."""
        columns = [pair for pair in self.columns if not pair.is_counter]
        if columns and self._are_whole_rows(columns):
            self._join(*key_hashes(columns))
        if self.is_complete:
            return
        columns = [pair for pair in columns if not pair.is_rewritten]
        last: Key = columns if (self.found >= 0).any() else []
        for _ in range(MOST_KEYS):
            least = LATER_EVIDENCE if self.is_related else CONVINCING
            gone, fresh = self.unpaired()
            keys = candidate_keys(columns, gone, fresh, last)
            key = next((k for k in keys if beats_chance(k, self.columns, gone, fresh, least)), None)
            if key is None:
                break
            self._join(*key_hashes(key))
            if self.is_complete:
                return
            last = key
        if self._single_cells:
            self._join_corrected_rows(columns)

    def _are_whole_rows(self, columns: Key) -> bool:
        """Whether rows that are equal in these columns are copies, even if they are few."""
        old, new = self.old.cells.column_names, self.new.cells.column_names
        named = len(match(old, new))
        if named == len(new) or len(self.columns) == len(old) == len(new):
            return True  # the new rows have no other cell in which to differ
        old_keys, new_keys = key_hashes(columns)
        if named == len(old) and contained(old_keys, new_keys) > MOSTLY:
            return True  # columns were added
        # Two tables with little in common have a column or two that agree by chance.
        most = len(columns) > max(2, min(len(old), len(new)) / 2)
        return most and count_distinct(old_keys) > MOSTLY * len(old_keys)

    def _join_corrected_rows(self, columns: Key) -> None:
        """In related tables, pair rows that differ in one cell, if the others identify them."""
        if not self.is_related:
            return
        unchanged = [pair for pair in columns if self.agreement(pair) > 0.5]
        if len(unchanged) < 3:
            return
        old_keys, new_keys = key_hashes(unchanged)
        distinct = count_distinct(old_keys)
        if distinct < MOSTLY * len(self.old):
            return
        for pair in unchanged:
            old, new = old_keys - pair.hashes[0], new_keys - pair.hashes[1]
            if count_distinct(old) == distinct:
                self._join(old, new)

    def _join_by_position(self) -> None:
        """Pair rows by their places, if a column rises and falls at just the same rows."""
        rows = np.arange(min(len(self.old), len(self.new)))
        if any(pair.confirms(rows, rows) for pair in self.columns):
            self.found[:], self.guessed[:] = -1, False
            self.found[rows] = rows
            self.by_position = True

    def _join_on_id(self) -> None:
        """Pair rows by `data.id` and `data.time`, unless their cells show that the ids are new."""
        named, time = self.column("id"), self.column("time")
        if named is None:
            return
        if len(self.pairs()[0]) and self.agreement(named) < MOSTLY:
            return
        old_keys, new_keys = key_hashes(
            [named, time] if time and not time.is_rewritten else [named]
        )
        if count_distinct(old_keys) < MOSTLY * len(old_keys):
            return  # ids that recur name a group of rows, and no single one
        self.found[self.guessed], self.guessed[:] = -1, False
        self._join(old_keys, new_keys)
        self.by_id = bool((self.found >= 0).any())

    def _unpair_later_rows(self) -> None:
        """Under a split by time, a row after the end of the old data is a new observation."""
        time = self.column("time")
        if time is None or time.old.numbers is None or time.new.numbers is None:
            return
        if time.has_moved_on or (not time.is_rewritten and self.agreement(time) > 0.5):
            later = time.new.numbers > np.nanmax(time.old.numbers)
            self.found[later], self.guessed[later] = -1, False
