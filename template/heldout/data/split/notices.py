"""The errors and findings that say how a split relates to the project's earlier splits."""

from pathlib import Path

import numpy as np

from heldout.data.split.doubts import Doubt
from heldout.data.split.hashing import mix
from heldout.data.split.history import STARTS_ANEW, Link, SplitHistory
from heldout.data.split.partition import LEFT_OUT
from heldout.data.split.record import FOLDER, TEST, TRAIN, VAL, SplitRecord
from heldout.data.split.snapshot import FOLDER as SNAPSHOTS
from heldout.data.split.snapshot import ROW_COLUMN, SPLIT_COLUMN, Snapshot
from heldout.errors import UserError
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity
from heldout_callbacks.fingerprints import Sketch

_NEW_TEST_SET = "start a new test set, and accept that the old one may be trained on"


def sketch_of(ids: np.ndarray, splits: np.ndarray) -> Sketch:
    """A summary of the test rows' ids, by which the ledger of test evaluations knows the set."""
    return Sketch().add(mix(ids[splits == TEST]))


def missing_snapshot(records: list[SplitRecord], same_data: bool) -> UserError:
    """The error for data whose split depends on snapshots that are on another machine."""
    record = max(records, key=lambda each: len(each.compared))
    problem = f"this data may share rows with {record.source} as it was ({record.rows:,} rows)"
    other_way = "run `heldout audit` once on that version of the data, with the settings it had"
    if same_data:
        problem = "this data was split to agree with an earlier version of it"
        other_way = "run `heldout audit` once on each earlier version, the oldest first"
    which = f"{SNAPSHOTS}/{record.name}.parquet" if len(records) == 1 else f"{SNAPSHOTS}/"
    return UserError(
        f"{problem}, and the snapshot that says which rows are test rows is not on this machine. "
        "It holds data, so git ignores it. Do one of these:\n"
        f"  - fetch {which} from whoever made {FOLDER}/{record.name}.split\n"
        f"  - {other_way}\n"
        f"  - {_NEW_TEST_SET}: --data.test_set=NAME"
    )


def check_unmatched(history: SplitHistory, root: Path, may_ask: bool) -> list[Finding]:
    """Stop if test rows may be among the rows that look new. Weaker signs are a warning or a note.

    Without `may_ask`, as when the source names its own test rows, nothing stops.
    """
    findings = []
    for link in history.links:
        doubt, facts = history.doubt(link), _facts(link)
        if link.match.is_mostly_guessed:
            doubt = Doubt.STRONG
            facts = f"{link.match.guessed.sum():,} rows could each be one of several earlier ones"
        # Where the rows show another target, a new test set is due in any case.
        declared = link.changed & {"group", "time", "test_set"}
        other_target = "target" in link.changed and _has_both_targets(link)
        if doubt == Doubt.NONE or declared or other_target:
            continue
        if doubt == Doubt.FAINT and not (link.match.is_related and link.snapshot.has_cells):
            continue  # `changes` says that a new test set was started
        if doubt == Doubt.STRONG and may_ask:
            raise _unmatched_error(link.snapshot, facts, root)
        message = (
            f"it could not be checked whether these are the rows of {link.snapshot.record.source}, "
            f"edited: {facts}. If they are, some of its test rows may now be trained on."
        )
        fix = "keep a column of ids in both files, and name it with --data.id"
        severity: Severity = "note" if doubt == Doubt.FAINT else "warning"
        findings.append(Finding("test-rows-changed", "data", severity, "", message, fix))
    return sorted(findings, key=lambda finding: finding.severity == "note")[:1]


def _facts(link: Link) -> str:
    gone, fresh = link.match.unpaired()
    lost = (link.snapshot.splits[link.old_rows[gone]] == TEST).sum()
    if not lost:
        return "its rows repeat, so that an edited row can pass for another"
    others = f"{len(fresh):,} rows look new" if len(fresh) else "edited rows could be those"
    return f"{lost:,} of its test rows are not found, and {others}"


def _has_both_targets(link: Link) -> bool:
    """Whether the old target is still a column of its own, so that it was not just renamed."""
    return link.match.old.roles.get("target") in link.match.new.cells.column_names


def _unmatched_error(snapshot: Snapshot, facts: str, root: Path) -> UserError:
    ways = [
        "keep a column of ids through the edit, and name it: --data.id=COLUMN",
        "save the file with its rows in their earlier order",
    ]
    if snapshot.has_cells and snapshot.record.scheme.modality != "images":
        ways.append(
            f"repeat the edit on {snapshot.export(root).relative_to(root)}, which holds the "
            f"earlier rows and splits, and pass --data.split={SPLIT_COLUMN} --data.id={ROW_COLUMN}"
        )
    ways.append(f"{_NEW_TEST_SET}: --data.test_set=NAME")
    return UserError(
        f"this data is related to {snapshot.record.source} as it was split before, but its rows "
        f"cannot be matched: {facts}. Test rows might be trained on. Do one of these:\n"
        + "\n".join(f"  - {way}" for way in ways)
    )


def changes(history: SplitHistory, splits: np.ndarray) -> tuple[list[Finding], list[Finding]]:
    """How the test set differs from earlier ones: findings for each run, and some to say once."""
    lasting = [_conflict(name, count) for name, count in history.conflicts.items()]
    links = [link for link in history.links if "target" not in link.changed]
    ours = sketch_of(history.ids, splits)
    earlier = (sketch_of(link.snapshot.ids, link.snapshot.splits) for link in links)
    is_same_set = any(map(ours.is_same_set, earlier))

    used = (splits != TEST) & (splits != LEFT_OUT)
    left = {place: _were_held_out(history, link) & used for place, link in enumerate(links)}
    most = max(left, key=lambda place: left[place].sum(), default=None)
    if most is not None and left[most].any():
        return [*lasting, _moved(history, links[most], splits[left[most]], is_same_set)], []
    if is_same_set or TEST not in splits:
        return lasting, _guesses(links) + _newly_tested(links, splits)
    related = [link for link in history.links if _is_related(history, link)]
    if not related:
        return lasting, []
    nearest = max(related, key=lambda link: ((link.found >= 0).sum(), -len(link.changed)))
    message = f"these rows do not match those of {nearest.snapshot.record.source}"
    if (nearest.found >= 0).any():
        message = f"{_reason(nearest)} changed"
    message += ", so a new test set was started. Earlier runs may have trained on its rows."
    return lasting, [Finding("new-test-set", "data", "note", "", message, "")]


def _guesses(links: list[Link]) -> list[Finding]:
    count = sum(int(link.match.guessed.sum()) for link in links if not link.changed)
    message = (
        f"{count:,} rows could each be one of several earlier rows, so they are held out as the "
        "most protected of those was."
    )
    return [Finding("test-rows-changed", "data", "note", "", message, "")] if count else []


def _newly_tested(links: list[Link], splits: np.ndarray) -> list[Finding]:
    """A note if test rows were in another split in the nearest of the `links`."""
    if not links:
        return []
    link = links[0]
    before = link.snapshot.splits[link.found[(link.found >= 0) & (splits == TEST)]]
    trained, validated = int((before == TRAIN).sum()), int((before == VAL).sum())
    if not (trained or validated):
        return []
    message = (
        f"{_reason(link)} changed, and the test set now also holds {trained:,} rows that "
        f"earlier runs were trained on and {validated:,} that they were validated on."
    )
    return [Finding("test-rows-changed", "data", "note", "", message, "")]


def _were_held_out(history: SplitHistory, link: Link) -> np.ndarray:
    """The present rows that were test rows there, unless a snapshot since then has moved them."""
    rows, key = link.was_test, link.snapshot.record.key
    for later in history.links if rows.any() else []:
        if key in later.snapshot.record.compared and not later.changed:
            rows &= later.found < 0
    return rows


def _is_related(history: SplitHistory, link: Link) -> bool:
    theirs, ours = link.snapshot.record, history.record
    if (link.found >= 0).any() or theirs.source == ours.source:
        return True
    return theirs.shares_columns_with(ours) or history.doubt(link) > Doubt.NONE


def _reason(link: Link) -> str:
    return " and ".join(f"data.{key}" for key in sorted(link.changed)) or "the data"


def _moved(history: SplitHistory, link: Link, now: np.ndarray, is_same_set: bool) -> Finding:
    """The finding for earlier test rows, which are `now` in these splits."""
    trained = int((now == TRAIN).sum())
    counts = (
        f"Of the earlier test rows, {trained:,} are now trained on and {len(now) - trained:,} "
        "are validation rows."
    )
    if history.record.scheme.time and not link.changed:
        message = f"later rows were added, so the cuts in time have moved forward. {counts}"
        return Finding("time-split-moved", "data", "note", "", message, "")
    if link.changed & STARTS_ANEW and not is_same_set:
        message = f"{_reason(link)} changed, so a new test set was started. {counts}"
        return Finding("new-test-set", "data", "note", "", message, "")
    fix = "undo the change if it was not meant"
    if is_same_set:
        fix += "; to the ledger, this is still the same test set"
    message = f"{_reason(link)} changed. {counts}"
    return Finding("test-rows-changed", "data", "warning", "", message, fix)


def _conflict(name: str, count: int) -> Finding:
    message = (
        f"{FOLDER}/{name}.split and another record were made without each other, as on two "
        f"branches, and disagree on the splits of {count:,} rows. The test rows of both are now "
        "held out, so scores do not compare with those of earlier runs."
    )
    fix = f"commit {FOLDER}/, and share {SNAPSHOTS}/ with the team"
    return Finding("records-disagree", "data", "warning", "", message, fix)


def not_compared(records: list[SplitRecord]) -> list[Finding]:
    """The finding for related records that were made elsewhere, and lack their snapshots."""
    if not records:
        return []
    record = records[0]
    message = (
        f"{FOLDER}/{record.name}.split was made without knowing of this split, and may hold out "
        "rows that are trained on here. That was not checked, since its snapshot is not on this "
        "machine."
    )
    fix = f"fetch {SNAPSHOTS}/{record.name}.parquet, or run `heldout audit` on {record.source}"
    return [Finding("records-not-compared", "data", "warning", "", message, fix)]
