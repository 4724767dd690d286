"""The fixed rows on which a diagnosis scores every run, and helpers that take batches apart."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning_utilities import apply_to_collection
from torch import Tensor

from heldout.data.subsets import MATCHED_ROWS, Subsets

SPLITS = ("train", "reserved", "val")  # "reserved" rows are held out from among the training rows
HELD_OUT = ("reserved", "val")
FEWEST_TRAINING_ROWS = 512
HELD_OUT_ROWS = 10_000  # of each split: more would narrow no interval that matters
COLUMNS = 512  # wider inputs are pooled to this many for the reference model


def positions(subsets: Subsets, split: str, most: int | None = None) -> np.ndarray:
    """The positions of at most `most` of a split's rows, in a random order that is always the same.

    A smaller sample is the start of a larger one. By default, it is the rows that are scored.
    """
    if most is None and split == "train":
        most = int(np.clip(sum(map(subsets.size, HELD_OUT)), FEWEST_TRAINING_ROWS, MATCHED_ROWS))
    return np.random.default_rng(0).permutation(subsets.size(split))[: most or HELD_OUT_ROWS]


def tensors(batch: Any) -> list[Tensor]:
    """A batch's tensors that have an entry for each row. The first is taken for the inputs."""
    found = every_tensor(batch)
    return [each for each in found if len(each) == len(found[0])]


def every_tensor(batch: Any) -> list[Tensor]:
    """A batch's tensors in order, however they are nested. Scalars are left out."""
    found: list[Tensor] = []
    apply_to_collection(batch, Tensor, lambda each: found.append(each) or each)  # type: ignore[func-returns-value]
    return [each for each in found if each.ndim]


def rolled(batch: Any, first: int = 0) -> Any:
    """The batch with its rows rotated by one. Its `first` leading tensors are left as they are."""
    number, each_row = count(), {id(each) for each in tensors(batch)}
    return apply_to_collection(
        batch, Tensor, lambda x: x.roll(1, 0) if id(x) in each_row and next(number) >= first else x
    )


class Shuffled(Subsets):
    """The same rows, each input with the target of another row of its batch."""

    def __init__(self, subsets: Subsets) -> None:
        self.subsets = subsets

    def size(self, split: str) -> int:
        return self.subsets.size(split)

    def groups(self, split: str) -> np.ndarray:
        return self.subsets.groups(split)

    def in_time(self, split: str) -> bool:
        return self.subsets.in_time(split)

    def loader(self, split: str, positions: np.ndarray | None = None) -> Iterator[Any]:
        return (rolled(batch, 1) for batch in self.subsets.loader(split, positions))


def as_table(batches: Iterable[Any]) -> tuple[np.ndarray, np.ndarray] | None:
    """The inputs as a matrix, and the next tensor that has one value for each row, if any has.

    That is the target in heldout's batches and in an (x, y) pair. Elsewhere it may be a length.
    """
    inputs, targets = [], []
    for batch in batches:
        x, *others = tensors(batch) or [torch.empty(0)]
        y = next((each for each in others if each.numel() == len(x)), None)
        if y is None:
            return None
        inputs.append(_columns(x.cpu()))
        targets.append(y.cpu().flatten())
    if len({part.shape[1] for part in inputs}) != 1:
        return None
    return torch.cat(inputs).nan_to_num().numpy(), torch.cat(targets).double().numpy()


def _columns(x: Tensor) -> Tensor:
    if x.ndim == 2 and not x.is_floating_point():  # tokens, as a bag
        return torch.zeros(len(x), 4 * COLUMNS).scatter_(1, x.long() % (4 * COLUMNS), 1.0)
    x = F.adaptive_avg_pool2d(x.float(), 12) if x.ndim == 4 else x.float()
    x = x.reshape(len(x), -1)
    return F.adaptive_avg_pool1d(x, COLUMNS) if x.shape[1] > COLUMNS else x
