"""The dataset items behind a user's DataLoader, and new loaders over some of them."""

import copy
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
)

from heldout.errors import UserError

MOST_DRAWS = 10  # a sampler may never end, so it is cut off at this many draws per dataset item
_OVER_ALL_ROWS = (RandomSampler, SequentialSampler, DistributedSampler, WeightedRandomSampler)
_SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}


class NoSubsets(UserError):
    """The rows behind a loader cannot be chosen one by one."""


def listed_groups(dataset: Any) -> np.ndarray | None:
    """The group of each item, if the dataset, or the one behind a `Subset`, lists `groups`."""
    if isinstance(dataset, Subset):
        groups = listed_groups(dataset.dataset)
        return None if groups is None else groups[np.asarray(dataset.indices)]
    listed: Any = getattr(dataset, "groups", None)
    return np.asarray(listed) if np.shape(listed) == (len(dataset),) else None


@dataclass
class LoaderRows:
    """Items of the dataset behind a user's loader."""

    loader: DataLoader
    items: np.ndarray  # indices into the dataset; a "position" is an index into this array
    # Under a batch sampler, the batch in which it put each item. Only such items are known to
    # fit together, in shape and in memory, so only they are ever batched together.
    batch_of: np.ndarray | None = None

    @classmethod
    def of(cls, loader: Any, split: str) -> "LoaderRows":
        """All the items that the loader draws from. Raises NoSubsets for a stream."""
        if (
            not isinstance(loader, DataLoader)
            or isinstance(loader.dataset, IterableDataset)
            or loader.batch_sampler is None
        ):
            raise NoSubsets(
                f"the {_SPLIT_WORDS[split]} loader has no rows to choose from.\n  Make it a "
                "DataLoader with a batch_size or a batch_sampler, over an indexable dataset."
            )
        if type(loader.batch_sampler) is BatchSampler:
            sampler = loader.batch_sampler.sampler
            if type(sampler) in _OVER_ALL_ROWS:
                return cls(loader, np.arange(len(loader.dataset)))  # type: ignore[arg-type]
            return cls(loader, np.unique([int(item) for item in _drawn(sampler, loader.dataset)]))
        batch_of: dict[int, int] = {}
        for number, batch in enumerate(_drawn(loader.batch_sampler, loader.dataset)):
            for item in batch:
                batch_of.setdefault(int(item), number)
        return cls(loader, np.array(list(batch_of)), np.array(list(batch_of.values())))

    def take(self, positions: np.ndarray) -> "LoaderRows":
        batch_of = None if self.batch_of is None else self.batch_of[positions]
        return LoaderRows(self.loader, self.items[positions], batch_of)

    def groups(self) -> np.ndarray:
        """Each item's group, numbered from 0. If the dataset lists none, each item is a group."""
        listed = listed_groups(self.loader.dataset)
        ids = self.items if listed is None else listed[self.items]
        return np.unique(ids, return_inverse=True)[1]

    def batches(self) -> list[np.ndarray]:
        """The positions of each batch that the batch sampler made."""
        assert self.batch_of is not None
        starts = np.flatnonzero(np.diff(self.batch_of)) + 1
        return np.split(np.arange(len(self.items)), starts)

    def new_loader(self, **options: Any) -> DataLoader:
        """A loader of these items, in this order unless the `options` say otherwise."""
        if self.batch_of is None:
            options["batch_size"] = self.loader.batch_sampler.batch_size  # type: ignore[union-attr]
        else:
            options.setdefault("batch_sampler", [batch.tolist() for batch in self.batches()])
        dataset = Subset(self.loader.dataset, self.items.tolist())
        return DataLoader(dataset, collate_fn=self.loader.collate_fn, **options)


@dataclass
class ShuffledBatches:
    """Yields `length` of these batches in each epoch, in a new order."""

    batches: list[np.ndarray]
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[list[int]]:
        for number in RandomSampler(range(len(self.batches)), num_samples=self.length):
            batch = self.batches[number]
            yield np.resize(batch, max(len(batch), 2)).tolist()  # BatchNorm needs two rows


def _drawn(sampler: Any, dataset: Any) -> list[Any]:
    """One epoch of a copy of the sampler, the same in every process. The original is untouched."""
    with isolate_rng(include_cuda=False):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        own = copy.deepcopy(sampler, {id(dataset): dataset})
        return list(itertools.islice(own, MOST_DRAWS * len(dataset)))
