"""What a project's snapshots say of some data's rows: their ids, and the splits that they have."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from heldout.data.read.names import plain
from heldout.data.split.columns import MOSTLY, ColumnPair
from heldout.data.split.doubts import Doubt, doubt_as_a_whole, doubt_of_single_rows
from heldout.data.split.hashing import hash_column, look_up, numbered
from heldout.data.split.matching import RowMatch, Version
from heldout.data.split.partition import LEFT_OUT
from heldout.data.split.record import TEST, SplitRecord
from heldout.data.split.snapshot import ROW_COLUMN, Snapshot

# Another column in one of these roles, or another name for the test set, starts a new test set.
STARTS_ANEW = {"target", "group", "time", "test_set"}


def match_with(
    snapshot: Snapshot, present: Version, splits: np.ndarray, old_rows: np.ndarray
) -> RowMatch:
    """Match the present rows with a snapshot's `old_rows`. `splits` covers all of its rows."""
    cells = snapshot.cells
    if ROW_COLUMN in present.cells.column_names and ROW_COLUMN not in cells.column_names:
        cells = cells.append_column(ROW_COLUMN, snapshot.row_names())  # the user edited its export
    roles = snapshot.record.scheme.roles_in(cells.column_names)
    old = Version(cells, snapshot.checksums, roles, snapshot.signatures).take(old_rows)
    if not snapshot.has_cells:
        # Short hashes hide the pattern by which dates or serial numbers agree in any two files.
        hidden = [
            name
            for name, column in present.columns.items()
            if column.has_pattern or plain(name) in snapshot.patterned
        ]
        kept = present.cells.drop_columns(hidden if len(hidden) < len(present.columns) else [])
        present = replace(present, cells=snapshot.comparable(kept))
    match = RowMatch(old, present, splits[old_rows], snapshot.groups[old_rows])
    if not (snapshot.has_cells or match.is_related):  # a few short hashes agree by chance
        match.found[:], match.guessed[:] = -1, False
    return match


@dataclass(frozen=True)
class Link:
    """The result of matching the present rows with one snapshot."""

    snapshot: Snapshot
    match: RowMatch  # pairs the snapshot's `old_rows` with the present `new_rows`
    old_rows: np.ndarray
    new_rows: np.ndarray
    found: np.ndarray  # for each present row its place in the snapshot, or -1
    changed: set[str]  # the settings that differ

    @property
    def was_test(self) -> np.ndarray:
        """Which of the present rows were test rows."""
        return (self.found >= 0) & (self.snapshot.splits[self.found] == TEST)


class SplitHistory:
    """Looks the present rows up in snapshots: those with the same settings first, newest first.

    The first snapshot that has a row decides its split. Rivals are snapshots made without each
    other, as on two branches. Between them, test wins over validation, and that over training.

    Args:
        record: The present source and settings.
        present: The present rows.
        ids: Their ids, where no snapshot has one for them.
        snapshots: The snapshots to consult.

    Attributes:
        ids: Each row's id, by which the ledger of test evaluations recognizes a test set.
        has_old_id: Whether it came from a snapshot.
        known: Whether any snapshot has the row, or its group.
        assigned: The split that the row belongs to, or LEFT_OUT if it has none yet.
        periods: Under a split by time, the period that the row lay in, or LEFT_OUT.
        kept_only_tests: Whether test rows were kept from a split with other settings.
        conflicts: For each snapshot that disagrees with another, on how many rows.
    """

    def __init__(
        self, record: SplitRecord, present: Version, ids: np.ndarray, snapshots: Iterable[Snapshot]
    ) -> None:
        self.record, self.present, self.ids = record, present, ids.copy()
        self.has_old_id, self.known = np.zeros((2, len(ids)), bool)
        self.assigned, self.periods = np.full((2, len(ids)), LEFT_OUT, np.int8)
        self.links: list[Link] = []
        self.conflicts: dict[str, int] = {}
        self.kept_only_tests = False
        self._settled = np.zeros(len(ids), bool)  # by a snapshot with the same settings
        self._remeasured: list[tuple[Link, bool]] = []
        for snapshot in sorted(snapshots, key=self._nearness):
            self._consult(snapshot)
        for link, is_rival in self._remeasured:  # the very same rows, if there are any, come first
            self._take_splits(link, is_rival)

    def doubt(self, link: Link) -> Doubt:
        """How likely it is that the snapshot's unmatched test rows are still here, edited."""
        snapshot, same_file = link.snapshot, link.snapshot.record.source == self.record.source
        unpaired, fresh = link.match.unpaired()
        if not len(unpaired) or snapshot.record.scheme.modality != self.record.scheme.modality:
            return Doubt.NONE
        # Other snapshots may have found some of them.
        found_ids, unpaired_ids = self.ids[self.has_old_id], snapshot.ids[link.old_rows[unpaired]]
        gone = unpaired[look_up(found_ids, unpaired_ids) < 0]
        fresh = fresh[~self.known[link.new_rows[fresh]]]
        has_lost_tests = TEST in snapshot.splits[link.old_rows[gone]]
        if not snapshot.has_cells:  # short hashes do not show how a column has changed
            if not (has_lost_tests and len(fresh)):
                return Doubt.NONE
            few = len(link.match.pairs()[0]) < min(len(link.old_rows), len(link.new_rows)) / 2
            return Doubt.STRONG if few and same_file else Doubt.FAINT
        doubt = doubt_as_a_whole(link.match, gone, fresh, same_file)
        if doubt and has_lost_tests:
            return doubt
        # Equal rows share an id, so some of those may be gone though others were found.
        now_fewer = snapshot.ids[look_up(numbered(found_ids), numbered(snapshot.ids)) < 0]
        gone = unpaired[look_up(now_fewer, unpaired_ids) >= 0]
        return doubt_of_single_rows(link.match, gone, fresh)

    def _nearness(self, snapshot: Snapshot) -> tuple[int, int, str]:
        record, now = snapshot.record, self.record.scheme
        # Another name in a role may be the same column, which only its cells can show.
        changed = record.scheme.differences(now) - {"id", "target"}
        changed -= {"group"} if record.scheme.group and now.group else set()
        changed -= {"time"} if record.scheme.time and now.time else set()
        return len(changed), -len(record.compared), record.key

    def _consult(self, snapshot: Snapshot) -> None:
        is_rival = any(link.snapshot.record.is_unaware_of(snapshot.record) for link in self.links)
        old_rows, new_rows = np.arange(len(snapshot.ids)), np.arange(len(self.ids))
        if self._settled.any() and not is_rival:  # a later snapshot has the last word on its rows
            old_rows = old_rows[~np.isin(snapshot.ids, self.ids[self._settled])]
            new_rows = new_rows[~self._settled]
        if not (len(old_rows) and len(new_rows)):
            return
        match = match_with(snapshot, self.present.take(new_rows), snapshot.assigned, old_rows)
        found = np.full(len(self.ids), -1)
        found[new_rows] = np.where(match.found >= 0, old_rows[match.found], -1)
        link = Link(snapshot, match, old_rows, new_rows, found, self._changes(snapshot, match))
        self.links.append(link)
        self.known |= found >= 0
        if "target" in link.changed:
            return
        is_remeasured = match.is_remeasured()  # new observations, which keep their new ids
        if not is_remeasured:
            self._take_ids(snapshot, found, (found >= 0) & ~self.has_old_id)
        lowered = self.record.scheme.test_share < snapshot.record.scheme.test_share
        if link.changed & STARTS_ANEW or lowered:
            return
        if is_remeasured:
            self._remeasured.append((link, is_rival))
        else:
            self._take_splits(link, is_rival)

    def _take_ids(self, snapshot: Snapshot, found: np.ndarray, rows: np.ndarray) -> None:
        self.ids[rows] = snapshot.ids[found[rows]]
        self.has_old_id |= rows

    def _take_splits(self, link: Link, is_rival: bool) -> None:
        snapshot, found, scheme = link.snapshot, link.found, self.record.scheme
        rows = found >= 0
        splits = np.where(rows, snapshot.assigned[found], self._splits_by_value(link))
        # Without groups, a row in a gap also belongs to its period.
        periods = np.where(
            rows, (snapshot.splits if scheme.group else snapshot.assigned)[found], -1
        )
        self.known |= splits != LEFT_OUT
        if link.changed - {"gap"}:  # only the test rows stay, and the others are divided anew
            splits, periods = (np.where(each == TEST, TEST, LEFT_OUT) for each in (splits, periods))
            self.kept_only_tests |= TEST in splits
        else:
            self._settled |= rows
        if is_rival and not scheme.time:
            differ = (splits != LEFT_OUT) & (self.assigned != LEFT_OUT) & (splits != self.assigned)
            later = differ & (splits > self.assigned)
            if differ.any():
                self.conflicts[snapshot.record.name] = int(differ.sum())
            self.assigned[later] = splits[later]
            self._take_ids(snapshot, found, later & rows)  # so that both test evaluations count
        self.assigned = np.where(self.assigned == LEFT_OUT, splits, self.assigned).astype(np.int8)
        self.periods = np.where(self.periods == LEFT_OUT, periods, self.periods).astype(np.int8)

    def _splits_by_value(self, link: Link) -> np.ndarray:
        """The split that each present row's group had, or else its id. LEFT_OUT for a new one."""
        snapshot, scheme = link.snapshot, self.record.scheme
        role = "group" if scheme.group else "id"
        pair = link.match.column(role)
        unknown = np.full(len(self.ids), LEFT_OUT, np.int8)
        if pair is None or not snapshot.has_cells or not self._names_the_same_things(link, pair):
            return unknown
        if role == "id" and (scheme.time or not scheme.id):
            return unknown
        before, after = snapshot.cells[pair.old.name], self.present.cells[pair.new.name]
        latest_first = np.argsort(-snapshot.assigned, kind="stable")
        places = look_up(hash_column(before)[latest_first], hash_column(after))
        known = (places >= 0) & after.is_valid().to_numpy()
        return np.where(known, snapshot.assigned[latest_first][places], unknown)

    def _names_the_same_things(self, link: Link, pair: ColumnPair) -> bool:
        """Whether equal values in a column of groups or ids mean the same in both files."""
        if pair.old.name not in link.snapshot.cells.column_names:
            return False
        if link.match.is_related:  # they may have been numbered anew
            return link.match.agreement(pair) > MOSTLY
        return not pair.is_renamed or link.snapshot.record.shares_columns_with(self.record)

    def _changes(self, snapshot: Snapshot, match: RowMatch) -> set[str]:
        """The settings that differ. A column is the same under a new name, or in other units."""
        then, now = snapshot.record.scheme, self.record.scheme
        changed = now.differences(then) - {"id", "modality"}
        old_rows, new_rows = match.pairs()
        for role in changed & {"target", "group", "time"}:
            if role not in match.old.roles or match.new.roles.get(role) not in match.new.columns:
                continue
            pair = ColumnPair(*(each.columns[each.roles[role]] for each in (match.old, match.new)))
            if len(old_rows):
                same = (pair.is_recoded if role == "group" else pair.follows)(old_rows, new_rows)
            else:  # other rows, so all that shows is that one name has taken the other's place
                replaced = pair.old.name not in match.new.cells.column_names
                same = replaced and role != "target"
            if same:
                changed.remove(role)
        return changed
