"""What identifies a test set: a sample of its row hashes, and a digest that is safe to commit."""

import base64
import hashlib
import json
import re
import secrets
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np

from heldout_callbacks.local_files import LOCAL_FOLDER, local_folder, replace_file

KEPT = 1024  # row hashes in a sketch, which estimate an overlap to about 3 percentage points
GUESSABLE_ROWS = 8  # a digest of fewer distinct rows could confirm a guess at all of them


class Digest(TypedDict):
    """A test set as the ledger names it. Only someone who has all its rows can compute this."""

    rows: int
    digest: str


class Fingerprint(TypedDict):
    """A stored sketch. It stays out of version control, since it can confirm a guessed row."""

    rows: int
    smallest: str  # the KEPT smallest row hashes, little-endian uint64, in base64
    repeats: list[list[int]]  # [position, count] for those of them that occur more than once


class Sketch:
    """The smallest hashes of a set of rows.

    This is a bottom-k sketch: every set keeps the same random rows, so overlaps can be estimated.
    """

    def __init__(self) -> None:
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
        self.hashes, self.counts = distinct[:KEPT], totals[:KEPT]
        return self

    @property
    def limit(self) -> np.uint64:
        """The sketch holds every hash of the set that is no larger than this."""
        return self.hashes[-1] if len(self.hashes) == KEPT else np.uint64(2**64 - 1)

    def is_same_set(self, other: "Sketch") -> bool:
        """Whether over half of the smaller set is in the larger, beyond chance."""
        shared, chance = self._overlap(other)
        return shared > chance + (1 - chance) / 2

    def overlaps(self, other: "Sketch") -> bool:
        """Whether the sets share rows, and over twice as many as chance would give them."""
        shared, chance = self._overlap(other)
        return shared > 2 * chance

    def share_in(self, other: "Sketch") -> float:
        """The share of these rows that the other set holds too."""
        return self._shared_rows(other) / max(1, int(self._counts_beside(other).sum()))

    def _overlap(self, other: "Sketch") -> tuple[float, float]:
        """The share of the smaller set that is in the larger, and that share for unrelated sets."""
        seen = [self._counts_beside(other), other._counts_beside(self)]
        smaller = min(int(counts.sum()) for counts in seen)
        if not smaller:
            return 0.0, 0.0
        # Where rows repeat within each set, unrelated sets share about as many by chance.
        chance = min(1 - len(counts) / int(counts.sum()) for counts in seen)
        return self._shared_rows(other) / smaller, chance

    def _counts_beside(self, other: "Sketch") -> np.ndarray:
        """The counts of the hashes in the range that both sketches cover."""
        return self.counts[self.hashes <= other.limit]

    def _shared_rows(self, other: "Sketch") -> int:
        _, mine, theirs = np.intersect1d(self.hashes, other.hashes, True, return_indices=True)
        return int(np.minimum(self.counts[mine], other.counts[theirs]).sum())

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


class SketchStore:
    """The sketches of the test sets that are known on this machine, each under its digest.

    Args:
        root: The folder of the ledger.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / LOCAL_FOLDER / "test-sets"

    def add(self, fingerprint: Fingerprint) -> Digest:
        digest = self.digest_of(fingerprint)
        if len(Sketch.from_fingerprint(fingerprint).hashes) < GUESSABLE_ROWS:
            digest = self._random_name(fingerprint)
        named = Digest(rows=fingerprint["rows"], digest=digest)
        if not self.find(named):
            folder = local_folder(self.root, self.folder.name)
            replace_file(folder / f"{digest}.json", _text(fingerprint))
        return named

    def find(self, test_set: Any) -> Sketch | None:
        """The sketch of a `Fingerprint` or a `Digest`. None if it is not here, or is damaged."""
        if "digest" not in test_set:
            return Sketch.from_fingerprint(test_set)
        try:
            stored = (self.folder / f"{self.digest_of(test_set)}.json").read_bytes()
            return Sketch.from_fingerprint(json.loads(stored))
        except (OSError, ValueError, LookupError, TypeError):
            return None

    @staticmethod
    def digest_of(test_set: Any) -> str:
        """The digest of a `Fingerprint` or a `Digest`. Raises ValueError if that is damaged."""
        if "digest" not in test_set:
            return hashlib.sha256(_text(test_set).encode()).hexdigest()[:32]
        if not re.fullmatch("[0-9a-f]{32}", test_set["digest"]):
            raise ValueError("the digest is damaged")
        return str(test_set["digest"])

    @classmethod
    def validate(cls, test_set: Any) -> None:
        """Raises ValueError, LookupError or TypeError unless it is a `Fingerprint` or `Digest`."""
        if "digest" not in test_set:
            Sketch.from_fingerprint(test_set)
        cls.digest_of(test_set)

    def _random_name(self, fingerprint: Fingerprint) -> str:
        """Return a random stand-in for the digest, or the one that this fingerprint already has."""
        for path in sorted(self.folder.glob("*.json")):
            if path.read_bytes() == _text(fingerprint).encode():
                return path.stem
        return secrets.token_hex(16)


def _text(fingerprint: Fingerprint) -> str:
    return json.dumps(fingerprint, sort_keys=True)
