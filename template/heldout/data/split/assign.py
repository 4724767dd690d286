"""Train, validation and test: as the source gives them, as the project recorded them, or anew."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from heldout.data.read.names import target_columns
from heldout.data.read.split_names import SPLITS
from heldout.data.schema import Loaded
from heldout.data.split import notices
from heldout.data.split.hashing import hash_rows, look_up, mix, numbered
from heldout.data.split.history import SplitHistory
from heldout.data.split.identity import content_ids, find_groups, require_groups
from heldout.data.split.matching import Version
from heldout.data.split.partition import LEFT_OUT
from heldout.data.split.record import TEST, TRAIN, SplitRecord, read_records
from heldout.data.split.related_rows import RelatedRows
from heldout.data.split.snapshot import Snapshot, find_snapshots, has_snapshot, read_snapshot
from heldout.data.split.source import Source
from heldout.data.split.splitter import Splitter
from heldout.errors import UserError
from heldout_callbacks import Finding, ledger

# Test rows kept from a split with other settings pull their whole groups into the test set. If that
# would make it more than this many times larger, the rows are divided anew.
MOST_GROWTH = 1.5


@dataclass(frozen=True)
class FirstSplit:
    """The split before folds, fractions and reserved rows. The arrays are in the source's order."""

    splitter: Splitter
    splits: np.ndarray  # each row's place in SPLITS, or LEFT_OUT
    ids: np.ndarray
    findings: list[Finding]  # reported by every run on this split
    news: list[Finding]  # reported only once, when the split is first recorded
    snapshot: Snapshot | None = None
    places: np.ndarray | None = None  # each row's place in the snapshot


def first_split(source: Source, root: Path, earlier: Sequence[Snapshot] = ()) -> FirstSplit:
    """The split of a source in a project, which is recorded there if it is new.

    Args:
        source: The rows.
        root: The project's folder.
        earlier: Extra snapshots, converted from the records of earlier releases.
    """
    require_groups(source.loaded)
    for other in _under_earlier_settings(source, root):
        with suppress(UserError):  # the present split says what is missing, if it matters
            _Assignment(other, root, earlier).run()
    return _Assignment(source, root, earlier).run()


def _under_earlier_settings(source: Source, root: Path) -> Iterator[Source]:
    """The source under each recorded scheme that differs only in shares or id, oldest first.

    The present split may depend on those. Splitting again saves fetching a teammate's snapshots.
    """
    ours, loaded = source.record(root), source.loaded
    if has_snapshot(ours, root):
        return
    for theirs in sorted(read_records(root).values(), key=lambda record: len(record.compared)):
        changed, then = theirs.scheme.differences(ours.scheme), theirs.scheme
        if theirs.data_digest != ours.data_digest or has_snapshot(theirs, root):
            continue
        if changed and changed <= {"id", "val_share", "test_share"}:
            named_by = then.roles_in(loaded.contents.column_names).get("id")
            settings = replace(
                loaded.settings, id=named_by, val_share=then.val_share, test_share=then.test_share
            )
            yield replace(source, loaded=replace(loaded, settings=settings))


class _Assignment:
    """Finds one source's split: reads its snapshot, reproduces its record, or splits it anew."""

    def __init__(self, source: Source, root: Path, earlier: Sequence[Snapshot]) -> None:
        self.source, self.root, self.record = source, root, source.record(root)
        self.committed, self.stored = read_records(root), find_snapshots(root)
        self.loaded = {
            each.record.key: each for each in earlier if each.record.key not in self.stored
        }
        self.local = {key: record for key, (record, _) in self.stored.items()}
        self.local |= {key: each.record for key, each in self.loaded.items()}

    def run(self) -> FirstSplit:
        key, news = self.record.key, list[Finding]()
        committed = self.committed.get(key)
        compared = set(self.local[key].compared) if key in self.stored else None
        if compared is not None and (not committed or compared >= set(committed.compared)):
            snapshot = self._snapshot(key)
            if snapshot.record != committed:
                snapshot.record.write(self.root)
        elif committed and key not in self.loaded:
            snapshot = self._reproduce(committed)
        else:
            snapshot, news = self._split_anew()
        if any(map(snapshot.record.is_unaware_of, self.local.values())):
            snapshot = self._reconcile(snapshot)

        unknown = [each for each in self._missing() if each.is_unaware_of(snapshot.record)]
        places = np.arange(len(snapshot.ids))
        if not np.array_equal(snapshot.checksums, self.source.checksums):  # in another order
            places = look_up(numbered(snapshot.checksums), numbered(self.source.checksums))
        splitter = Splitter.of(self.source.loaded, snapshot.groups[places])
        findings = snapshot.findings + notices.not_compared(unknown)
        splits, ids = snapshot.splits[places], snapshot.ids[places]
        return FirstSplit(splitter, splits, ids, findings, news, snapshot, places)

    def _split_anew(self) -> tuple[Snapshot, list[Finding]]:
        """Split data that no record describes. Also returns the findings to report only once."""
        history = self._history(self.record, list(self.local))
        may_ask = TEST not in self.source.given and self.record.scheme.test_share > 0
        missing = self._missing() if (~history.known & (self.source.given == TRAIN)).any() else []
        if missing and may_ask:
            raise notices.missing_snapshot(missing, same_data=False)
        doubts = notices.check_unmatched(history, self.root, may_ask)
        # Records whose snapshots are missing stay out of `compared`, until those are fetched.
        compared = sorted(
            {*self.local, *self.committed} - {each.key for each in [self.record, *missing]}
        )
        snapshot = self._divide(replace(self.record, compared=compared), history)
        lasting, news = notices.changes(history, snapshot.splits)
        snapshot.findings += doubts + lasting
        self._save(snapshot, history)
        return snapshot, news

    def _reproduce(self, record: SplitRecord) -> Snapshot:
        """Rebuild the snapshot of a teammate's record. Raises unless the split is the same."""
        keys = [key for key in self.local if key in record.compared or key == record.key]
        history = self._history(record, keys)
        snapshot = self._divide(record, history)
        if snapshot.record.split_digest != record.split_digest:
            raise notices.missing_snapshot([record], same_data=True)
        snapshot.findings += notices.changes(history, snapshot.splits)[0]
        self._save(snapshot, history)
        return snapshot

    def _reconcile(self, own: Snapshot) -> Snapshot:
        """Bring a split into line with snapshots that were made without knowing of it."""
        rivals = [key for key, record in self.local.items() if record.is_unaware_of(own.record)]
        self.loaded[own.record.key] = own
        record = replace(own.record, compared=sorted({*own.record.compared, *rivals}))
        history = self._history(record, [own.record.key, *rivals])
        snapshot = replace(own, record=record)
        if history.conflicts:
            snapshot = self._divide(record, history)
        said = [each for each in own.findings if each not in snapshot.findings]
        snapshot.findings = said + snapshot.findings + notices.changes(history, snapshot.splits)[0]
        self._save(snapshot, history)
        return snapshot

    def _missing(self) -> list[SplitRecord]:
        """The committed records that may share test rows with this data, and have no snapshot."""
        ours = self.record
        missing = []
        for key, theirs in self.committed.items():
            changed = ours.scheme.differences(theirs.scheme)
            if key in self.local or key == ours.key or changed & {"test_set", "modality"}:
                continue
            if theirs.data_digest == ours.data_digest and changed & {"target", "group", "time"}:
                continue  # the same columns in other roles, which starts a new test set anyway
            same_file = theirs.source == ours.source or theirs.rows == ours.rows
            if same_file or theirs.shares_columns_with(ours):
                missing.append(theirs)
        return missing

    def _snapshot(self, key: str) -> Snapshot:
        if key not in self.loaded:
            self.loaded[key] = read_snapshot(self.stored[key][1])
        return self.loaded[key]

    @cached_property
    def _related(self) -> RelatedRows:
        return RelatedRows.find(self.source)

    def _history(self, record: SplitRecord, keys: list[str]) -> SplitHistory:
        ids = content_ids(self.source.loaded, natural=self._related.copies is None)
        cells = self.source.loaded.contents
        roles = record.scheme.roles_in(cells.column_names)
        present = Version(cells, self.source.checksums, roles, self._related.signatures)
        return SplitHistory(record, present, ids, map(self._snapshot, keys))

    def _divide(self, record: SplitRecord, history: SplitHistory) -> Snapshot:
        """The snapshot in which each row keeps the split that it had, and the others get one."""
        source, related = self.source, self._related
        record = _with_own_ids(record, history, source.loaded)
        groups = find_groups(source, history.ids, related.copies, related.likely, history.assigned)
        splitter = Splitter.of(source.loaded, groups)
        assigned, splits, findings = _divide_rows(splitter, source.given, history)
        findings += related.findings(source.loaded, splits)
        snapshot = source.snapshot(
            record, history.ids, groups, assigned, splits, related.signatures
        )
        snapshot.findings = findings
        return snapshot

    def _save(self, snapshot: Snapshot, history: SplitHistory) -> None:
        snapshot.save(self.root)
        self.local[snapshot.record.key] = snapshot.record
        related = [link.snapshot for link in history.links if (link.found >= 0).any()]
        # The ledger names a teammate's test set by digest. Stored row hashes make it comparable.
        with suppress(OSError):  # `final` says what is wrong with the ledger's folder
            for each in (snapshot, *related):
                if TEST in each.splits:
                    test_set = notices.sketch_of(each.ids, each.splits).fingerprint()
                    ledger.remember(test_set, ledger.ledger_path(self.root))


def _with_own_ids(record: SplitRecord, history: SplitHistory, loaded: Loaded) -> SplitRecord:
    """Change the ids in `history` of new rows that would have an old row's id.

    An id does not cover the target. So the same features with another label get new ids here, as
    do the same rows under another target column, which the ledger must count as another test set.
    """
    ids, fresh = history.ids, ~history.has_old_id
    others = [link.snapshot.ids for link in history.links if "target" in link.changed]
    if record.id_salt or any(np.isin(ids[fresh], theirs).any() for theirs in others):
        record = replace(record, id_salt=",".join(record.scheme.target))
        ids[fresh] = mix(ids[fresh], zlib.crc32(record.id_salt.encode()))
    if history.links and fresh.any():
        old_ids = np.concatenate([link.snapshot.ids for link in history.links])
        old_rows = np.concatenate([link.snapshot.checksums for link in history.links])
        clash = np.flatnonzero(fresh & (look_up(old_ids, ids) >= 0))
        clash = clash[~np.isin(history.present.checksums[clash], old_rows)]
        ids[clash] += hash_rows(loaded.contents, target_columns(loaded.settings))[clash]
    return record


def _divide_rows(
    splitter: Splitter, given: np.ndarray, history: SplitHistory
) -> tuple[np.ndarray, np.ndarray, list[Finding]]:
    """Each row's assigned split, the same with LEFT_OUT for unusable rows, and any notes."""
    settings = splitter.loaded.settings
    # A row that has no target for now keeps its place.
    assigned, splits = np.where(given == LEFT_OUT, history.assigned, given), given.copy()
    wanted = enumerate((settings.val_share, settings.test_share), 1)
    taken = {split: share for split, share in wanted if share and split not in given}
    if not taken:
        return assigned, splits, []
    index, fractions = np.flatnonzero(given == TRAIN), [1 - sum(taken.values()), *taken.values()]
    # The splitter numbers its parts from 0, whichever splits they are.
    places = np.array([TRAIN, *taken, LEFT_OUT], np.int8)
    earlier, periods = (
        look_up(places[:-1], old[index]) for old in (history.assigned, history.periods)
    )
    groups, kept = splitter.groups[index], earlier != LEFT_OUT
    if TRAIN not in earlier and history.kept_only_tests:
        kept &= np.isin(groups, groups[kept]).sum() <= MOST_GROWTH * kept.sum()
    cuts = splitter.cuts_after(index, fractions, periods, history.known[index])
    salt = zlib.crc32((settings.test_set or "").encode())
    belongs, parts = splitter.divide(index, fractions, salt, cuts, earlier if kept.any() else None)
    splitter.require(index, parts, [f"{SPLITS[split]} rows" for split in places[:-1]], kept.any())
    assigned[index], splits[index] = places[belongs], places[parts]

    findings = []
    unused = int((parts == LEFT_OUT).sum())
    if unused:
        reason = "lie outside their group's period" if settings.group else "lie in a gap"
        message = f"{unused:,} rows are left unused, since they {reason}."
        findings.append(Finding("rows-left-out", "data", "note", "", message, ""))
    if splitter.loaded.rows.given is not None and TEST in taken:
        message = "the source has no labelled test rows, so some were taken from its training rows."
        fix = "to have no test set, pass --data.test_share=0"
        findings.append(Finding("no-test-split", "data", "note", "", message, fix))
    return assigned, splits, findings
