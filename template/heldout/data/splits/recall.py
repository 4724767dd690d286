"""What a project's records say of some data's rows: their ids, and the splits that they are in."""

from pathlib import Path
from typing import Any

import numpy as np

from heldout.data.io.names import plain
from heldout.data.splits.correspondence import corresponds
from heldout.data.splits.hashing import count_distinct, look_up, mix
from heldout.data.splits.matching import Match, match, resembles, sample
from heldout.data.splits.partition import LEFT_OUT
from heldout.data.splits.record import FOLDER, TEST, Header, Record
from heldout.data.splits.sketch import Sketch
from heldout.errors import UserError
from heldout_callbacks import Finding, fingerprints

UNRECOGNIZED = 0.2  # of the test rows, and of the present rows: beyond that, heldout may stop
AMBIGUOUS = 0.1  # of the rows
ROLES = ("target", "group", "time")
# Under other values of these, a row is still the same row. The rest start a new test set.
MILD = {"id", "gap", "split", "val_share", "test_share"}


class Recall:
    """Goes through records, the nearest first. The first that knows a row decides for it.

    Args:
        header: The present source and settings.
        sketch: The present rows.
        ids: Their ids, if no record knows them.
        keys: The hashes of their `data.id` or `data.group`, or zeros.
    """

    def __init__(self, header: Header, sketch: Sketch, ids: np.ndarray, keys: np.ndarray) -> None:
        self.header, self.sketch, self.ids, self.keys = header, sketch, ids.copy(), keys
        self.known = np.zeros(len(ids), bool)  # to any record
        self.named = np.zeros(len(ids), bool)  # to one with this target, which has given its id
        self.assigned, self.splits = np.full((2, len(ids)), LEFT_OUT, np.int8)
        self.test_sets: list[np.ndarray] = []  # of the records that know some of the rows
        self.nearest: tuple[set[str], np.ndarray] | None = None  # what changed, and its test rows
        self.undecided = ""  # a record whose rows repeat too much to be told from these
        self.doubts: list[tuple[Path, Record, np.ndarray, bool]] = []

    def consult(self, path: Path, record: Record) -> None:
        scheme, then = self.header.scheme, record.header.scheme
        covered = self.named.sum() >= len(record.ids) and scheme == then
        if covered and (look_up(self.ids[self.named], record.ids) >= 0).all():
            return  # an older version of rows that are all known
        matched = match(record.sketch, self.sketch)
        found = self._with_keys(record, self._without_twins(path, record, matched))
        rows = found >= 0
        changed = {key for key in scheme if not self._is_same(key, record, found)}
        own = record.header.source == self.header.source
        gone = np.bincount(found[rows], minlength=len(record.ids)) == 0
        replaced = len(record.sketch.names & self.sketch.names) <= len(record.sketch.names) / 2
        if rows.mean() < 0.05 and gone.mean() > 0.95:
            suspect = replaced or not matched.certain
            plainly = own and replaced
            plainly |= resembles(record.sketch, self.sketch, then["target"], suspect)
        else:
            plainly = gone.sum() == (~rows).sum() or (own and not scheme["time"])
        if not (matched.certain or rows.any()) and not replaced:
            self.undecided = self.undecided or ("target" not in changed and path.name) or ""
        if plainly or own or rows.any():
            self.doubts.append((path, record, gone, plainly and "target" not in changed))
            self.test_sets.append(record.ids[record.splits == TEST])
            if self.nearest is None and (own or rows.mean() > 0.5 or gone.mean() < 0.5):
                self.nearest = changed, rows & (record.splits[found] == TEST)
        self.known |= rows
        if "target" in changed:
            return
        fresh = rows & ~self.named
        self.ids[fresh] = record.ids[found[fresh]]
        self.named |= rows
        if changed - MILD or scheme["test_share"] < then["test_share"]:
            return
        if scheme["group"] and not scheme["id"] and not then["id"]:  # new rows of an old group
            found = np.where(rows, found, self._by_key(record, found))
        open_ = (found >= 0) & (self.assigned == LEFT_OUT)
        if changed - {"id", "gap"}:
            open_ &= record.assigned[found] == TEST
        self.assigned[open_] = record.assigned[found[open_]]
        self.splits[open_ & rows] = record.splits[found[open_ & rows]]

    def _is_same(self, key: str, record: Record, found: np.ndarray) -> bool:
        """A column in a role is the same under a new name, or in other units."""
        now, then = self.header.scheme[key], record.header.scheme.get(key)
        if key == "split" or now == then:
            return bool(now) == bool(then)
        if key not in ROLES or len(now) != len(then) or not (found >= 0).any():
            return False
        pairs = np.stack([found, np.arange(len(found))])[:, found >= 0]
        pairs = pairs[:, sample(pairs.shape[1])]
        old, new = ({plain(c.name): c for c in s.columns} for s in (record.sketch, self.sketch))
        return all(
            any(a in old and b in new and corresponds(old[a], new[b], pairs) for a in then)
            for b in now
        )

    def _by_key(self, record: Record, found: np.ndarray) -> np.ndarray:
        """Rows with the same id or group, unless those were numbered anew."""
        rows = found >= 0
        if rows.any() and (record.keys[found[rows]] == self.keys[rows]).mean() > 0.9:
            return look_up(record.keys, self.keys)
        return np.full(len(found), -1)

    def _with_keys(self, record: Record, found: np.ndarray) -> np.ndarray:
        """A row with a `data.id` is known however much it was edited."""
        if not (self.header.scheme["id"] and record.header.scheme["id"]):
            return found
        by_id = self._by_key(record, found)
        return np.where(by_id >= 0, by_id, found)

    def _without_twins(self, path: Path, record: Record, matched: Match) -> np.ndarray:
        """Where an edit has made other rows equal to a test row, all are taken for that one."""
        found = matched.found.copy()
        if matched.twins is None:
            return found
        test = np.flatnonzero(record.assigned == TEST)
        twin = np.append(test, -1)[look_up(matched.twins[test], matched.twins)]
        unsure = np.flatnonzero(
            (found >= 0) & (twin[found] >= 0) & (record.assigned[found] != TEST)
        )
        old, new = record.sketch.checksums[found[unsure]], self.sketch.checksums[unsure]
        # Rows that were and are equal in every cell may trade places.
        were_equal = (old == record.sketch.checksums[twin[found[unsure]]]).all()
        if were_equal and count_distinct(old + new) == count_distinct(old):
            return found
        if len(unsure) > AMBIGUOUS * (found >= 0).sum():
            raise unmatched(path, f"{len(unsure):,} rows could each be several of those recorded")
        found[unsure] = twin[found[unsure]]
        return found

    def check(self) -> list[Finding]:
        """Rows that went while others came may be the same rows, edited, and about to move."""
        new = int((~self.known).sum())
        for path, record, gone, plainly in self.doubts if new else []:
            test = record.splits == TEST
            lost = int((test & gone).sum())
            facts = (
                f"{lost:,} of the {test.sum():,} recorded test rows cannot be recognized, "
                f"and {new:,} of the present rows look new"
            )
            rows = min(len(gone), len(self.known))
            if plainly and lost > UNRECOGNIZED * test.sum() and new > UNRECOGNIZED * rows:
                raise unmatched(path, facts)
            if gone.mean() < 0.95:  # the records after it are older versions
                return [_doubt(f"{facts}. If those are the same rows")] * bool(lost)
        if self.undecided and not self.known.any():
            facts = f"these rows repeat too much to be told from those of {FOLDER}/{self.undecided}"
            return [_doubt(f"{facts}. If they are the same rows")]
        return []

    def news(self, path: Path, splits: np.ndarray) -> list[Finding]:
        """Whether these splits start a new test set, as the ledger will see it."""
        if self.nearest is None or TEST not in splits:
            return []
        changed, was_test = self.nearest
        moved = int((was_test & (splits != TEST) & (splits != LEFT_OUT)).sum())
        ours, *theirs = (
            fingerprints.Sketch().add(mix(ids))
            for ids in [self.ids[splits == TEST], *self.test_sets]
        )
        reason = " and ".join(f"data.{key}" for key in sorted(changed - {"id"})) or "the data"
        if not any(map(ours.is_same_set, theirs)):
            message = f"{reason} changed, so a new test set was started, in {FOLDER}/{path.name}."
            if was_test.any():
                message += " Earlier runs have other test rows, and may have trained on these."
            return [Finding("new-test-set", "data", "note", "", message, "")]
        message = f"{reason} changed, and {moved:,} earlier test rows are now in other splits."
        fix = "undo the change if it was not meant; to the ledger, this is still the same test set"
        return [Finding("test-rows-changed", "data", "warning", "", message, fix)] * bool(moved)


def _doubt(facts: str) -> Finding:
    message = f"{facts}, edited, earlier test rows are now trained on."
    fix = "name a column of ids with --data.id, so that rows are known after any edit"
    return Finding("test-rows-changed", "data", "warning", "", message, fix)


def nearness(now: Header, then: dict[str, Any]) -> tuple[bool, bool, int]:
    """Sorts records: the same settings first, then the same file, then the latest."""
    return then["scheme"] != now.scheme, then["source"] != now.source, -then["number"]


def unmatched(path: Path, facts: str) -> UserError:
    return UserError(
        f"this data is related to that of {path}, but its rows cannot be matched: {facts}. "
        "Test rows might be trained on.\n"
        "  Save it again with the rows in their earlier order, or with more of the earlier columns "
        "(data.drop leaves them out). If it is other data, delete that file."
    )
