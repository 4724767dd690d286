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

# The sample from which the chance of a repeat is estimated.
SAMPLED_ROWS, SAMPLED_COLUMNS = 4096, 256


class Copies:
    """A hash of each row's inputs, and the values from which chance repeats can be told."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared, contents = prepared, prepared.loaded.contents
        self.names, hashes = prepared.rows.features, None
        if prepared.encoder.columnar:
            self.names = [n for n in self.names if not is_serial(contents[n])] or self.names
        else:
            hashes = find_copies(prepared.loaded)
        self._natural = hashes is None and not prepared.encoder.columnar
        self.hashes = hash_rows(contents, self.names) if hashes is None else hashes

    def rows(self, *splits: str) -> list[Rows]:
        """These splits, with their values coded alike."""
        indices = [self.prepared.index(split) for split in splits]
        sampled = [sample(np.arange(len(index)), SAMPLED_ROWS) for index in indices]
        values: list[np.ndarray | None] = [None] * len(splits)
        if self.prepared.encoder.columnar:
            chosen = np.concatenate([i[some] for i, some in zip(indices, sampled, strict=True)])
            names = self.names[:: 1 + len(self.names) // SAMPLED_COLUMNS]
            x = coded(self.prepared.rows.table, names, chosen)
            values[:] = np.split(x, np.cumsum([len(some) for some in sampled])[:-1])
        return [
            Rows(split, self.hashes[index], x, some, repeats_naturally=self._natural)
            for split, index, x, some in zip(splits, indices, values, sampled, strict=True)
        ]

    def across_splits(self) -> Iterator[Finding]:
        """A finding for each pair of splits that share rows."""
        has_own_split = self.prepared.rows.given is not None
        train, val, test = self.rows("train", "val", "test")
        for pair in ((val, train), (test, train), (test, val)):
            finding = find_duplicates(*pair)
            if finding is None:
                continue
            if finding.severity == "error":
                finding = replace(finding, fix="remove the copies from the source")
                if has_own_split:
                    finding = replace(finding, fix=f"{finding.fix}, or let heldout split it")
                elif self.prepared.settings.time:  # the future may repeat the past
                    finding = replace(finding, severity="warning")
            yield finding
