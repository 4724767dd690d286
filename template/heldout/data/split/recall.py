"""What a project's records say of some data's rows: their ids, and the splits that they are in."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from heldout.data.read.names import plain
from heldout.data.split.correspondence import corresponds
from heldout.data.split.hashing import count_distinct, look_up, mix
from heldout.data.split.matching import FEW, Match, match, pairs_of
from heldout.data.split.partition import LEFT_OUT
from heldout.data.split.record import FOLDER, TEST, Header, Record
from heldout.data.split.resemblance import resembles
from heldout.data.split.sketch import Sketch
from heldout.errors import UserError
from heldout_callbacks import Finding, fingerprints

UNRECOGNIZED = 0.2  # of the test rows, and of the present rows: beyond that, heldout may stop
AMBIGUOUS = 0.1  # of the rows
ROLES = {"target", "group", "time"}  # another column in one of these starts a new test set


@dataclass(frozen=True)
class Link:
    """How the present data stands to one record."""

    path: Path
    record: Record
    found: np.ndarray  # each present row's place in the record, or -1
    certain: bool  # as in `Match`
    own: bool  # whether the record is of the same file
    changed: set[str]  # the settings that differ
    replaced: bool  # whether most of its columns' names are gone

    @classmethod
    def of(cls, path: Path, record: Record, now: "Recall") -> Self:
        scheme, then = now.header.scheme, record.header.scheme
        matched, own = match(record.sketch, now.sketch), record.header.source == now.header.source
        found = _without_twins(path, record, now.sketch, matched)

        def is_same(key: str, found: np.ndarray) -> bool:
            """A column is the same under a new name, or in other units."""
            old, new = ({plain(c.name): c for c in s.columns} for s in (record.sketch, now.sketch))
            pairs = pairs_of(found)
            candidates = [old[name] for name in then[key] if name in old] * bool(pairs.size)
            return len(scheme[key]) == len(then[key]) and all(
                name in new and any(corresponds(a, new[name], pairs) for a in candidates)
                for name in scheme[key]
            )

        if scheme["id"] and then["id"]:  # a row is then known however much it was edited
            trusted = own and is_same("target", look_up(record.keys, now.keys))
            by_id = _by_key(record, now.keys, found, trusted)
            found = np.where(by_id >= 0, by_id, found)
        changed = {key for key in scheme if scheme[key] != then[key]} - {"id"}
        changed -= {key for key in changed & ROLES if is_same(key, found)}
        replaced = len(record.sketch.names & now.sketch.names) <= len(record.sketch.names) / 2
        return cls(path, record, found, matched.certain, own, changed, replaced)

    @property
    def gone(self) -> np.ndarray:
        return np.bincount(self.found[self.found >= 0], minlength=len(self.record.ids)) == 0

    @property
    def is_slight(self) -> bool:
        return bool((self.found >= 0).sum() < FEW * min(len(self.found), len(self.record.ids)))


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
        self.links: list[Link] = []

    def consult(self, path: Path, record: Record) -> None:
        scheme, then = self.header.scheme, record.header.scheme
        covered = self.named.sum() >= len(record.ids) and scheme == then
        if covered and (look_up(self.ids[self.named], record.ids) >= 0).all():
            return  # an older version of rows that are all known
        self.links.append(link := Link.of(path, record, self))
        found, rows = link.found, link.found >= 0
        self.known |= rows
        if "target" in link.changed:
            return
        self.ids[rows & ~self.named] = record.ids[found[rows & ~self.named]]
        self.named |= rows
        if link.changed & ROLES or scheme["test_share"] < then["test_share"]:
            return
        if scheme["group"] and not (scheme["id"] or then["id"]):  # new rows of an old group
            found = np.where(rows, found, _by_key(record, self.keys, found, link.own))
        decided = (found >= 0) & (self.assigned == LEFT_OUT)
        if link.changed - {"gap"}:  # the other rows are divided anew
            decided &= record.assigned[found] == TEST
        self.assigned[decided] = record.assigned[found[decided]]
        self.splits[decided & rows] = record.splits[found[decided & rows]]

    def check(self) -> list[Finding]:
        """Rows that went while others came may be the same rows, edited, and about to move."""
        new, doubt = int((~self.known).sum()), ""
        for link in self.links if new else []:
            old, targets, gone = link.record.sketch, link.record.header.scheme["target"], link.gone
            test = link.record.splits == TEST
            lost = int((test & gone).sum())
            facts = (
                f"{lost:,} of the {test.sum():,} recorded test rows cannot be recognized, "
                f"and {new:,} of the present rows look new"
            )
            if link.is_slight:
                suspect = link.replaced or not link.certain
                related = resembles(old, self.sketch, targets, suspect)
                related |= link.own and link.replaced
                if not (link.certain or link.replaced or self.known.any()):
                    doubt = f"these rows repeat too much to be told from those of {link.path.name}"
            else:  # under a split by time, old rows are often replaced by later ones
                related = gone.sum() == new or (link.own and not self.header.scheme["time"])
                doubt = facts if lost else ""
            many = lost > UNRECOGNIZED * test.sum() and new > UNRECOGNIZED * min(
                len(old), len(self.ids)
            )
            if related and many:
                raise unmatched(link.path, facts)
            if not link.is_slight:
                break  # the rest are older versions
        message = f"{doubt}. If they are the same rows, edited, some test rows are now trained on."
        fix = "name a column of ids with --data.id, so that rows are known after any edit"
        return [Finding("test-rows-changed", "data", "warning", "", message, fix)] if doubt else []

    def news(self, path: Path, splits: np.ndarray) -> list[Finding]:
        """Whether these splits start a new test set, as the ledger will see it."""
        links = [link for link in self.links if link.own or not (link.is_slight and link.replaced)]
        if not links or TEST not in splits:
            return []
        nearest = min(links, key=lambda link: (link.is_slight, len(link.changed)))
        was_test = (nearest.found >= 0) & (nearest.record.splits[nearest.found] == TEST)
        moved = int((was_test & (splits != TEST) & (splits != LEFT_OUT)).sum())
        earlier = [link.record.ids[link.record.splits == TEST] for link in links]
        ours, *theirs = (
            fingerprints.Sketch().add(mix(ids)) for ids in [self.ids[splits == TEST], *earlier]
        )
        reason = " and ".join(f"data.{key}" for key in sorted(nearest.changed)) or "the data"
        if not any(map(ours.is_same_set, theirs)):
            started = f"a new test set was started, in {FOLDER}/{path.name}"
            message = f"{reason} changed, so {started}. Earlier runs may have trained on its rows."
            if nearest.is_slight:
                message = f"these rows do not match those of {nearest.path.name}, so {started}."
            return [Finding("new-test-set", "data", "note", "", message, "")]
        message = f"{reason} changed, and {moved:,} earlier test rows are now in other splits."
        fix = "undo the change if it was not meant; to the ledger, this is still the same test set"
        return [Finding("test-rows-changed", "data", "warning", "", message, fix)] if moved else []


def _by_key(record: Record, keys: np.ndarray, found: np.ndarray, trusted: bool) -> np.ndarray:
    """Rows with the same id or group, unless the rows that were `found` show new numbers."""
    rows = found >= 0
    if rows.any():
        trusted = (record.keys[found[rows]] == keys[rows]).mean() > 0.9
    return look_up(record.keys, keys) if trusted else np.full(len(found), -1)


def _without_twins(path: Path, record: Record, sketch: Sketch, matched: Match) -> np.ndarray:
    """Where an edit has made other rows equal to a test row, all are taken for that one."""
    found = matched.found.copy()
    if matched.twins is None:
        return found
    is_test, checksums = record.assigned == TEST, record.sketch.checksums
    twin = np.append(np.flatnonzero(is_test), -1)[look_up(matched.twins[is_test], matched.twins)]
    unsure = np.flatnonzero((found >= 0) & (twin[found] >= 0) & ~is_test[found])
    old, new = checksums[found[unsure]], sketch.checksums[unsure]
    were_equal = (old == checksums[twin[found[unsure]]]).all()
    if were_equal and count_distinct(old + new) == count_distinct(old):
        return found  # rows that were and are equal in every cell may trade places
    if len(unsure) > AMBIGUOUS * (found >= 0).sum():
        raise unmatched(path, f"{len(unsure):,} rows could each be several of those recorded")
    found[unsure] = twin[found[unsure]]
    return found


def nearness(now: Header, then: dict[str, Any]) -> tuple[bool, bool, int]:
    """Sorts records: the same settings first, then the same file, then the latest."""
    return then["scheme"] != now.scheme, then["source"] != now.source, -then["number"]


def unmatched(path: Path, facts: str) -> UserError:
    return UserError(
        f"this data is related to that of {path}, but its rows cannot be matched: {facts}. "
        "Test rows might be trained on.\n"
        "  Save it with the rows in their earlier order, or with more of the earlier columns "
        "(data.drop leaves them out).\n  To start a new test set instead, delete that file."
    )
