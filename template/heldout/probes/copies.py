"""Rows with the same inputs, as the guards' leakage functions judge them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from heldout.data.encode.ordinal import coded
from heldout.data.prepare import Prepared
from heldout.data.split.hashing import hash_rows, sample
from heldout.data.split.identity import find_copies, is_serial
from heldout_callbacks import Finding
from heldout_callbacks.leakage.duplicates import find_duplicates
from heldout_callbacks.leakage.rows import Rows

# The sample from which the chance of a repeat is estimated, and in which distances are measured.
SAMPLED_ROWS, SAMPLED_COLUMNS = 4096, 256


class Copies:
    """Which rows have the same inputs.

    Attributes:
        hashes: A hash of each row's inputs. A table's serial numbers do not count.
        compared: The columns of a table by which its rows are described.
    """

    def __init__(self, prepared: Prepared) -> None:
        self.prepared, contents = prepared, prepared.loaded.contents
        names, hashes = prepared.rows.features, None
        if prepared.encoder.columnar:
            names = [name for name in names if not is_serial(contents[name])] or names
        else:
            hashes = find_copies(prepared.loaded)
        self._natural = hashes is None and not prepared.encoder.columnar
        self.hashes = hash_rows(contents, names) if hashes is None else hashes
        self.compared = names[:: 1 + len(names) // SAMPLED_COLUMNS]

    def rows(self, *splits: str) -> list[Rows]:
        """The `Rows` of each of these splits, with the same category codes in all."""
        indices = [self.prepared.index(split) for split in splits]
        sampled = [sample(np.arange(len(index)), SAMPLED_ROWS) for index in indices]
        values: list[np.ndarray | None] = [None] * len(splits)
        if self.prepared.encoder.columnar:
            chosen = np.concatenate([i[some] for i, some in zip(indices, sampled, strict=True)])
            x = coded(self.prepared.rows.table, self.compared, chosen)
            values[:] = np.split(x, np.cumsum([len(some) for some in sampled])[:-1])
        return [
            Rows(split, self.hashes[index], x, some, repeats_naturally=self._natural)
            for split, index, x, some in zip(splits, indices, values, sampled, strict=True)
        ]


def copies_across_splits(prepared: Prepared) -> Iterator[Finding]:
    """Report a table's rows that are in two splits. Texts and images are checked when split."""
    settings, has_own_split = prepared.settings, prepared.rows.given is not None
    # A random split keeps copies together, unless it is only `data.drop` that makes them alike.
    may_overlap = has_own_split or settings.time or settings.drop or settings.group
    if not (may_overlap and prepared.encoder.columnar):
        return
    train, val, test = Copies(prepared).rows("train", "val", "test")
    for pair in ((val, train), (test, train), (test, val)):
        finding = find_duplicates(*pair)
        if finding is None:
            continue
        if finding.severity == "error":
            finding = replace(finding, fix="remove the copies from the source")
            if has_own_split:
                finding = replace(finding, fix=f"{finding.fix}, or let heldout split it")
            elif settings.time:  # the future may repeat the past
                finding = replace(finding, severity="warning")
        yield finding
