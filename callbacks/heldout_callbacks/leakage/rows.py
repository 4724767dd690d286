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
        values: A sample of the rows as a matrix, with the same columns for every split. It is used
            to estimate how often rows are equal by chance. Without it, rows are taken to be too
            detailed for that, as photographs are.
        sampled: For each row of `values`, its index in `hashes`. By default these are 0, 1, 2, ...
        total: The size of the whole split, if `hashes` covers only a part.
        repeats_naturally: Whether the caller knows that independent rows are often equal in this
            data. If so, equal rows are put down to chance without an estimate.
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
    """Return the word for a split in a message, such as "validation" for "val" or "val.1".

    Any name other than train, val and test gives "evaluation".
    """
    return SPLIT_NAMES.get(name.partition(".")[0], "evaluation")
