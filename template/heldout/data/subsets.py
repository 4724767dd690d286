"""Subsets: these rows of that split, with their groups, of built-in data or of a user's own."""

import copy
import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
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

from heldout.config.data import DataSettings
from heldout.data.contents import digest
from heldout.errors import UserError
from heldout_callbacks.observe.loaders import each_loader

MATCHED_ROWS = 4096  # on which an accuracy has a standard error under 0.01
MOST_DRAWS = 10  # for each row, from a sampler that may never end
# The `data.*` keys that act on a user's data module too.
KEYS = ("task", "fraction", "reserve", "folds", "fold", "validation", "val_share")
_OVER_ALL_ROWS = (RandomSampler, SequentialSampler, DistributedSampler, WeightedRandomSampler)
_SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}


class NoSubsets(UserError):
    """The rows behind a loader cannot be chosen one by one."""


def sample(rows: int, most: int = MATCHED_ROWS) -> np.ndarray:
    """Up to `most` positions, in order. They depend on the two numbers alone."""
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    return order[:most].sort().values.numpy()


class Subsets(ABC):
    """The rows of "train", "val", "reserved" (held back by a reserve or a fold) and "test".

    Only `heldout final` asks for the last.
    """

    @abstractmethod
    def size(self, split: str) -> int: ...

    @abstractmethod
    def groups(self, split: str) -> np.ndarray:
        """For each row, a number that it shares with the rows that are not independent of it."""

    @abstractmethod
    def loader(self, split: str, positions: np.ndarray | None = None) -> Iterable[Any]:
        """Batches of these rows in this order, as they are scored."""

    def in_time(self, split: str) -> bool:
        """Whether the groups are successive periods."""
        return False

    def loader_count(self, split: str) -> int:
        """How many loaders Lightning is given for this split. The rows are those of the first."""
        return 1

    def matched(self, rows: int = MATCHED_ROWS) -> Iterable[Any]:
        """Batches of a fixed sample of up to so many training rows, without augmentation."""
        return self.loader("train", sample(self.size("train"), rows))

    def training_targets(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The targets of a sample of training rows, and their weights.

        The batches must be `(inputs, target)`.
        """
        batches = self.loader("train", sample(self.size("train")))
        target = torch.cat([batch[1] for batch in batches])
        return target, torch.ones(len(target))


def subsets_of(datamodule: Any, settings: DataSettings | None = None) -> Subsets:
    """With `settings`, a user's data module gives only the rows that those leave it from now on."""
    if isinstance(datamodule, Subsets):
        return datamodule
    if "heldout_subsets" not in vars(datamodule):
        hooks = {split: getattr(datamodule, f"{split}_dataloader") for split in _SPLIT_WORDS}
        matched = getattr(datamodule, "matched_dataloader", None)
        datamodule.heldout_subsets = subsets = DatasetSubsets(hooks, matched, settings)
        if subsets.is_restricted:
            datamodule.train_dataloader = subsets.train_dataloader
        if subsets.settings.validation == "unused":
            datamodule.val_dataloader = subsets.val_dataloader
    return datamodule.heldout_subsets


def subsets_in(trainer: Any) -> Subsets:
    """Of a running fit, whether it was given a data module or loaders."""
    if trainer.datamodule is not None:
        return subsets_of(trainer.datamodule)
    return DatasetSubsets(
        {"train": lambda: trainer.train_dataloader, "val": lambda: trainer.val_dataloaders}
    )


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
    items: np.ndarray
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
        """Numbered from 0. Without listed groups, each row is its own."""
        listed = listed_groups(self.loader.dataset)
        ids = self.items if listed is None else listed[self.items]
        return np.unique(ids, return_inverse=True)[1]

    def batches(self) -> list[np.ndarray]:
        """The positions of each batch that the batch sampler made."""
        return np.split(np.arange(len(self.items)), np.flatnonzero(np.diff(self.batch_of)) + 1)  # type: ignore[arg-type]

    def new_loader(self, **options: Any) -> DataLoader:
        """A loader of these items, in this order unless the `options` say otherwise."""
        if self.batch_of is None:
            options["batch_size"] = self.loader.batch_sampler.batch_size  # type: ignore[union-attr]
        else:
            options.setdefault("batch_sampler", [batch.tolist() for batch in self.batches()])
        dataset = Subset(self.loader.dataset, self.items.tolist())
        return DataLoader(dataset, collate_fn=self.loader.collate_fn, **options)


class DatasetSubsets(Subsets):
    """The items of the datasets behind a user's loaders. A dataset may list their `groups`.

    Args:
        hooks: By split, the function that makes its loaders.
        matched: The data module's `matched_dataloader`, if it has one.
        settings: The keys that hold some training rows back.
    """

    def __init__(
        self,
        hooks: dict[str, Callable[[], Any]],
        matched: Callable[[], Any] | None = None,
        settings: DataSettings | None = None,
    ) -> None:
        self._hooks, self._matched = hooks, matched
        self._loaders: dict[str, list[Any]] = {}
        self._opened: dict[str, LoaderRows] = {}
        self.settings = settings = settings or DataSettings()
        holds_back = settings.reserve or settings.folds or settings.validation == "unused"
        self.is_restricted = bool(holds_back or settings.fraction < 1)

    def size(self, split: str) -> int:
        return len(self.rows(split).items)

    def groups(self, split: str) -> np.ndarray:
        return self.rows(split).groups()

    def loader(self, split: str, positions: np.ndarray | None = None) -> DataLoader:
        rows = self.rows(split)
        rows = rows if positions is None else rows.take(positions)
        # A loader without a generator of its own advances the global one when it starts.
        return rows.new_loader(generator=torch.Generator())

    def loader_count(self, split: str) -> int:
        if split == "val" and self.settings.validation == "unused":
            return 1
        return len(self._each_loader(split))

    def matched(self, rows: int = MATCHED_ROWS) -> Iterable[Any]:
        if self._matched and not self.is_restricted:
            with isolate_rng(include_cuda=False):
                own = self._matched()
            try:
                fixed = LoaderRows.of(own, "train")
            except NoSubsets:
                return own
            return fixed.take(sample(len(fixed.items), rows)).new_loader()
        loader = super().matched(rows)
        with isolate_rng(include_cuda=False):
            first, again = (digest(next(iter(loader))) for _ in range(2))
        if first != again:
            raise NoSubsets(
                "the training rows change between reads, as augmented rows do.\n  Give the data "
                "module a matched_dataloader() over fixed training rows, without augmentation."
            )
        return loader

    def rows(self, split: str) -> LoaderRows:
        is_taken_from_training = split == "val" and self.settings.validation == "unused"
        if split in ("train", "reserved") or is_taken_from_training:
            return self._divided[split]
        return self._open(split)

    def train_dataloader(self) -> DataLoader:
        """Of the rows that are not held back. Under `data.fraction`, an epoch keeps its length."""
        rows = self.rows("train")
        loader, count = rows.loader, round(len(rows.items) / self.settings.fraction)
        options: dict[str, Any] = {
            "num_workers": loader.num_workers,
            "worker_init_fn": loader.worker_init_fn,
        }
        if rows.batch_of is not None:
            length = len(self._open("train").batches())
            return rows.new_loader(batch_sampler=ShuffledBatches(rows.batches(), length), **options)
        batches: Any = loader.batch_sampler
        if isinstance(batches.sampler, WeightedRandomSampler):
            weights = batches.sampler.weights[rows.items].tolist()
            options["sampler"] = WeightedRandomSampler(weights, count)
        elif isinstance(batches.sampler, SequentialSampler):
            rows = rows.take(np.arange(count) % len(rows.items))
        else:
            options["sampler"] = RandomSampler(range(len(rows.items)), num_samples=count)
        options["drop_last"] = batches.drop_last or count % batches.batch_size == 1  # for BatchNorm
        return rows.new_loader(**options)

    def val_dataloader(self) -> DataLoader:
        return self.loader("val")

    def _each_loader(self, split: str) -> list[Any]:
        if split not in self._loaders:
            with isolate_rng(include_cuda=False):
                self._loaders[split] = each_loader(self._hooks[split]())
        return self._loaders[split]

    def _open(self, split: str) -> LoaderRows:
        if split not in self._opened:
            self._opened[split] = LoaderRows.of(next(iter(self._each_loader(split)), None), split)
        return self._opened[split]

    @cached_property
    def _divided(self) -> dict[str, LoaderRows]:
        """The training loader's rows, by group: reserved, for stopping, and for training."""
        settings, rows = self.settings, self._open("train")
        group = rows.groups()
        count = group.max() + 1
        rank = np.random.default_rng(0).permutation(count)[group]
        place = rank / count  # of each row's group, from 0 to below 1
        reserved = place < settings.reserve
        if settings.folds:
            reserved = rank * settings.folds // count == settings.fold
        masks, rest = {"reserved": reserved}, ~reserved
        if settings.validation == "unused":
            masks["val"] = rest & (place >= np.quantile(place[rest], 1 - settings.val_share))
            rest = rest & ~masks["val"]
        masks["train"] = rest & (place <= np.quantile(place[rest], settings.fraction))
        return {split: rows.take(np.flatnonzero(mask)) for split, mask in masks.items()}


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
    """One epoch of a copy of the sampler, the same in every process. The sampler is not moved."""
    with isolate_rng(include_cuda=False):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        own = copy.deepcopy(sampler, {id(dataset): dataset})
        return list(itertools.islice(own, MOST_DRAWS * len(dataset)))
