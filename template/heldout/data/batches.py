"""Whole batches taken from encoded rows: no per-row work, no workers, no global random state."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from heldout.data.encode.base import Inputs

Batch = tuple[Tensor, ...]  # inputs, target and, with data.weight, the rows' weights


@dataclass(frozen=True)
class Shard:
    """One process's share of some rows, padded as `DistributedSampler` pads it."""

    dataset: Tensor
    rank: int = 0
    num_replicas: int = 1

    def positions(self) -> Tensor:
        rows, world = len(self.dataset), self.num_replicas
        return self.dataset[torch.arange(self.rank, math.ceil(rows / world) * world, world) % rows]


class Batches:
    """Rows in order, for scoring."""

    def __init__(
        self,
        inputs: Inputs,
        targets: Tensor,
        size: int,
        shard: Shard,
        weights: Tensor | None = None,
    ) -> None:
        self.inputs, self.targets, self.size, self.shard = inputs, targets, size, shard
        self.positions, self.weights = shard.positions(), weights

    def __len__(self) -> int:
        return math.ceil(len(self.positions) / self.size)

    def __iter__(self) -> Iterator[Batch]:
        for positions in self.positions.split(self.size):
            batch = self.inputs.take(positions), self.targets[positions]
            yield batch if self.weights is None else (*batch, self.weights[positions])


@dataclass
class TrainingBatches:
    """The order and the augmentation depend on the seed, the epoch and the batch number alone.

    So a run can resume at any batch, and N processes share out the very batches that one sees.
    """

    inputs: Inputs
    targets: Tensor
    size: int  # over all processes
    epoch_rows: int  # above len(inputs) with data.fraction, which keeps the number of updates
    seed: int
    epoch: Callable[[], int] = lambda: 0
    augment: Callable[[Tensor, torch.Generator], Tensor] | None = None
    rank: int = 0
    world: int = 1
    resume_at: tuple[int, int] = (0, 0)  # in that epoch, that many batches are already done
    weights: Tensor | None = None

    def __post_init__(self) -> None:
        whole, rest = divmod(self.epoch_rows, self.size)
        self.sizes = [self.size] * whole + [rest] * (rest > 0)
        if rest == 1 and whole:  # BatchNorm cannot train on one row
            self.sizes[-2:] = [self.size + 1]

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Batch]:
        epoch, rows = self.epoch(), len(self.inputs)
        random = np.random.default_rng([self.seed, epoch])
        passes = [random.permutation(rows) for _ in range(math.ceil(self.epoch_rows / rows))]
        order = torch.from_numpy(np.concatenate(passes)[: self.epoch_rows])
        seeds = random.integers(2**31, size=len(self)).tolist()
        # Indexed once an epoch, so that each step's targets are a slice.
        targets = self.targets[order].split(self.sizes)
        batches = list(zip(order.split(self.sizes), targets, seeds, strict=True))
        generator = torch.Generator()
        done = self.resume_at[1] if epoch == self.resume_at[0] else 0
        for positions, target, seed in batches[done:]:
            if self._is_shared_out(len(positions)):
                mine = slice(self.rank, None, self.world)
                positions, target = positions[mine], target[mine]
            inputs = self.inputs.take(positions)
            if self.augment:
                inputs = self.augment(inputs, generator.manual_seed(seed + self.rank))
            weights = () if self.weights is None else (self.weights[positions],)
            yield inputs, target, *weights

    def weight(self, batch: int) -> float:
        """The factor on this process's mean loss that makes the average over processes exact."""
        rows = self.sizes[batch]
        if not self._is_shared_out(rows):
            return 1.0
        return len(range(self.rank, rows, self.world)) * self.world / rows

    def _is_shared_out(self, rows: int) -> bool:
        # Each process takes all of a batch too small to give each two rows. The mean is the same.
        return self.world > 1 and rows >= 2 * self.world
