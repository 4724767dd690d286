"""The rows of one split, in the form that the leakage functions take."""

from dataclasses import dataclass, field

import numpy as np

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


@dataclass
class Rows:
    """A hash of each row of a split, and the values of some of those rows.

    Args:
        name: "train", "val" or "test", or "val.1" for a second loader.
        hashes: One for each row, equal where the rows are equal.
        values: A matrix of some rows, in the same columns for every split. Without it, rows are
            taken to be too detailed to be equal by chance, as photographs are.
        sampled: Each of those rows' position in `hashes`, if not simply the first ones.
        total: The size of the whole split, if `hashes` covers only a part.
        repeats_naturally: Whether independent rows are already known to coincide.
    """

    name: str
    hashes: np.ndarray
    values: np.ndarray | None = None
    sampled: np.ndarray = field(default_factory=lambda: np.zeros(0, np.intp))
    total: int = 0
    repeats_naturally: bool = False

    def __post_init__(self) -> None:
        self.total = max(self.total, len(self.hashes))
        if self.values is not None and not len(self.sampled):
            self.sampled = np.arange(len(self.values))


def split_name(name: str) -> str:
    """The word for a split in a message: validation, for "val" or "val.1"."""
    return SPLIT_NAMES.get(name.partition(".")[0], "evaluation")
