"""What identifies a test set, in a form that a ledger can keep."""

import base64
from typing import Self, TypedDict

import numpy as np

KEPT = 1024


class Fingerprint(TypedDict):
    rows: int
    smallest: str  # the KEPT smallest row hashes, little-endian uint64, in base64
    repeats: list[list[int]]  # [position, count] for those of them that occur more than once


class Sketch:
    """The smallest hashes of a set of rows.

    They are a random sample, and every set samples alike, so two sketches show what two sets share.
    """

    def __init__(self, size: int = KEPT) -> None:
        self.size = size
        self.rows = 0
        self.hashes = np.zeros(0, np.uint64)
        self.counts = np.zeros(0, np.int64)

    def add(self, hashes: np.ndarray) -> Self:
        self.rows += len(hashes)
        return self._keep(*np.unique(hashes[hashes <= self.limit], return_counts=True))

    def merge(self, other: "Sketch") -> Self:
        self.rows += other.rows
        return self._keep(other.hashes, other.counts)

    def _keep(self, hashes: np.ndarray, counts: np.ndarray) -> Self:
        distinct, place = np.unique(np.concatenate([self.hashes, hashes]), return_inverse=True)
        totals = np.bincount(place, np.concatenate([self.counts, counts])).astype(np.int64)
        self.hashes, self.counts = distinct[: self.size], totals[: self.size]
        return self

    @property
    def limit(self) -> np.uint64:
        """Every hash up to this one is known."""
        return self.hashes[-1] if len(self.hashes) == self.size else np.uint64(2**64 - 1)

    def is_same_set(self, other: "Sketch") -> bool:
        """Whether over half of the smaller set is in the larger."""
        limit = min(self.limit, other.limit)
        seen = [sketch.counts[sketch.hashes <= limit] for sketch in (self, other)]
        smaller = min(counts.sum() for counts in seen)
        if not smaller:
            return False
        _, mine, theirs = np.intersect1d(self.hashes, other.hashes, True, return_indices=True)
        shared = np.minimum(self.counts[mine], other.counts[theirs]).sum() / smaller
        # Where rows repeat within each set, unrelated sets share about as many by chance.
        chance = min(1 - len(counts) / counts.sum() for counts in seen)
        return bool(shared > chance + (1 - chance) / 2)

    def fingerprint(self) -> Fingerprint:
        return {
            "rows": self.rows,
            "repeats": [[int(i), int(self.counts[i])] for i in np.flatnonzero(self.counts > 1)],
            "smallest": base64.b64encode(self.hashes.astype("<u8").tobytes()).decode(),
        }

    @classmethod
    def from_fingerprint(cls, fingerprint: Fingerprint) -> Self:
        sketch = cls()
        sketch.rows = fingerprint["rows"]
        sketch.hashes = np.frombuffer(base64.b64decode(fingerprint["smallest"]), dtype="<u8")
        sketch.counts = np.ones(len(sketch.hashes), np.int64)
        for position, count in fingerprint["repeats"]:
            sketch.counts[position] = count
        known = sketch.counts.sum()
        complete = known == sketch.rows or (known < sketch.rows and len(sketch.hashes) == KEPT)
        if not complete or (sketch.hashes[1:] <= sketch.hashes[:-1]).any():
            raise ValueError("the fingerprint is damaged")
        return sketch
