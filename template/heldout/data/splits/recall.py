"""Finding the record that belongs to some data, and that data's rows in it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from heldout.data.io.names import match, target_columns
from heldout.data.loading import Loaded
from heldout.data.splits import record
from heldout.data.splits.hashing import hash_rows, look_up, numbered
from heldout.data.splits.identity import own_columns
from heldout.data.splits.partition import LEFT_OUT
from heldout.data.splits.record import Entries, Header
from heldout.errors import UserError
from heldout_callbacks import Finding

UNRECOGNIZED = 0.2  # stop when this share of the test rows has gone, and as many others have come


def hash_contents(loaded: Loaded, header: Header) -> tuple[np.ndarray, np.ndarray]:
    """Each row's hash, and the same as a record holds it: with natural repeats told apart."""
    ids = hash_rows(loaded.contents, list(match(header.columns, own_columns(loaded)).values()))
    if not header.numbered:
        return ids, ids
    return ids, numbered(ids + hash_rows(loaded.contents, target_columns(loaded.settings)))


def missing_columns(loaded: Loaded, header: Header) -> list[str]:
    present = match(header.columns, own_columns(loaded))
    return [name for name in header.columns if name not in present]


@dataclass(frozen=True)
class Earlier:
    path: Path
    header: Header
    entries: Entries

    @classmethod
    def find(
        cls, loaded: Loaded, own: Path, scheme: dict, headers: dict[Path, Header]
    ) -> Self | None:
        """The source's own record. Else that of a file which it was copied, cut or grown from."""
        if own in headers:
            return cls(own, headers[own], record.read_entries(own))
        best, most, hashed = None, 0, {}
        for path, header in headers.items():
            if header.scheme != scheme or missing_columns(loaded, header):
                continue
            if (method := (*header.columns, header.numbered)) not in hashed:
                hashed[method] = np.unique(hash_contents(loaded, header)[1])
            contents, entries = hashed[method], record.read_entries(path)
            shared = int((look_up(entries.contents, contents) >= 0).sum())
            if shared > max(most, min(len(entries.contents), len(contents)) / 2):
                best, most = cls(path, header, entries), shared
        return best

    def continued(self, header: Header, loaded: Loaded) -> Header:
        """The header that goes on hashing rows as this record did, where that can be done."""
        if missing_columns(loaded, self.header):
            return header
        return replace(header, columns=self.header.columns, numbered=self.header.numbered)

    def recall(self, header: Header, now: Entries) -> tuple[Entries, np.ndarray]:
        """`now` with the sides that its rows were given, and which recorded rows it lacks."""
        old = self.entries
        keyed = header.key is not None and header.key == self.header.key
        then, present = (old.key, now.key) if keyed else (old.contents, now.contents)
        found = look_up(then, present)
        sides = np.where(found >= 0, old.side[found], LEFT_OUT)
        return now._replace(side=sides), look_up(present, then) < 0

    def first_contents(self, now: Entries) -> np.ndarray:
        """For a row with an id, its hash before any edit: to the ledger it is the same row."""
        found = look_up(self.entries.key, now.key)
        edited = (found >= 0) & (look_up(self.entries.contents, now.contents) < 0)
        return np.where(edited, self.entries.contents[found], now.contents)

    def check_recognized(self, loaded: Loaded, now: Entries, gone: np.ndarray) -> list[Finding]:
        """Rows that went while others came may be the same rows, edited, and about to move."""
        old = self.entries
        test = (old.side == old.side.max()) & ~old.gone
        lost, new = int((test & gone).sum()), int((now.side == LEFT_OUT).sum())
        if not lost or not new:
            return []
        facts = (
            f"{lost:,} of the {test.sum():,} test rows recorded in {self.path} cannot be "
            f"recognized, and {new:,} rows are new. If those are the same rows, edited, "
        )
        if min(lost / test.sum(), new / min((~old.gone).sum(), len(now.side))) <= UNRECOGNIZED:
            fix = "name a column of ids with --data.id, so that rows are known after an edit"
            message = facts + "some have changed sides."
            return [Finding("test-rows-changed", "data", "warning", "", message, fix)]
        undo = "Undo the change"
        if missing := missing_columns(loaded, self.header):
            undo = f"Put back the column {missing[0]!r} (data.drop leaves it out)"
        raise UserError(
            f"the data has changed: {facts}they would be trained on.\n"
            f"  {undo}, or delete that file to start a new test set."
        )
