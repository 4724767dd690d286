"""Whole batches taken from encoded rows: no per-row work, no workers, no global random state."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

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
    """Batches of the `shard`'s rows in order, for scoring. `size` is the rows in one batch."""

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
    """Shuffled batches, whose rows and augmentation depend only on seed, epoch and batch number.

    So a run can resume at any batch, and N processes divide the batches that one process would get.
    """

    inputs: Inputs
    targets: Tensor
    size: int  # the rows in one batch, over all processes
    epoch_rows: int  # above len(inputs) with data.fraction, which keeps the number of updates
    seed: int
    epoch: Callable[[], int] = lambda: 0
    augment: Callable[[Tensor, torch.Generator], Tensor] | None = None
    rank: int = 0
    world: int = 1  # the number of processes
    resume_at: tuple[int, int] = (0, 0)  # an epoch, and how many of its batches are already done
    weights: Tensor | None = None

    least_rows: ClassVar[int] = 2  # for one process in one step: BatchNorm cannot train on one

    def __post_init__(self) -> None:
        whole, rest = divmod(self.epoch_rows, self.size)
        self.sizes = [self.size] * whole
        if rest >= self.least_rows or not whole:
            self.sizes.append(rest)
        elif rest:
            self.sizes[-1] += rest

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Batch]:
        epoch, rows = self.epoch(), len(self.inputs)
        random = np.random.default_rng([self.seed, epoch])
        passes = [random.permutation(rows) for _ in range(math.ceil(self.epoch_rows / rows))]
        order = torch.from_numpy(np.concatenate(passes)[: self.epoch_rows])
        seeds = random.integers(2**31, size=len(self)).tolist()
        order, weights = self._plan(order)
        # Indexed once an epoch, so that each step's targets and weights are slices.
        columns = [order, self.targets[order]]
        if weights is not None:
            columns.append(weights)
        batches = list(zip(seeds, *(column.split(self.sizes) for column in columns), strict=True))
        generator = torch.Generator()
        done = self.resume_at[1] if epoch == self.resume_at[0] else 0
        for seed, positions, *rest in batches[done:]:
            if self._is_shared_out(len(positions)):
                mine = slice(self.rank, None, self.world)
                positions, rest = positions[mine], [column[mine] for column in rest]
            inputs = self.inputs.take(positions)
            if self.augment:
                inputs = self.augment(inputs, generator.manual_seed(seed + self.rank))
            yield inputs, *rest

    def _plan(self, order: Tensor) -> tuple[Tensor, Tensor | None]:
        """An epoch's rows in the order that they are trained on, and their weights if any."""
        return order, None if self.weights is None else self.weights[order]

    def weight(self, batch: int) -> float:
        """The factor on this process's mean loss that makes the average over processes exact."""
        rows = self.sizes[batch]
        if not self._is_shared_out(rows):
            return 1.0
        return len(range(self.rank, rows, self.world)) * self.world / rows

    def _is_shared_out(self, rows: int) -> bool:
        # Each process takes all of a batch that is too small to share. The mean is the same.
        return self.world > 1 and rows >= self.least_rows * self.world


@dataclass
class TokenBatches(TrainingBatches):
    """Training batches for a loss per token. Each row's target is its number of scored tokens.

    A batch is `(inputs, target, weights)`. With these weights, the mean of `weights * row_losses`
    gives an update the gradient of the mean over all its tokens, however its rows are divided
    among processes and accumulated batches.
    """

    accumulate: int = 1  # batches to an update

    least_rows: ClassVar[int] = 1

    def _plan(self, order: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.targets.cpu().double()
        if self.weights is not None:
            tokens = tokens * self.weights.cpu()
        lengths: Tensor = self.inputs.lengths  # type: ignore[attr-defined]
        rows, shares = [], []
        for update in order.split(self.size * self.accumulate):
            # Sorted by length, an update's batches need less padding, and its gradient is the same.
            rows.append(update[lengths[update].argsort(descending=True, stable=True)])
            shares.append(tokens[rows[-1]] / (tokens[update].sum() or 1))
        # A step takes the mean over its batch, and Lightning divides that by `accumulate`.
        sizes = torch.tensor(self.sizes)
        weights = torch.cat(shares) * sizes.repeat_interleave(sizes) * self.accumulate
        return torch.cat(rows), weights.float() if self.targets.is_mps else weights
