"""Subsets: these rows of that split, with their groups, of built-in data or of a user's own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils import _pytree as pytree
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
)

from heldout.config.data import DataSettings
from heldout.errors import UserError
from heldout_callbacks._internal.loaders import each_loader

MATCHED_ROWS = 4096
# The `data.*` keys that act on a user's data module too.
KEYS = ("task", "fraction", "reserve", "folds", "fold", "validation", "val_share")
_OVER_ALL_ROWS = (RandomSampler, SequentialSampler, DistributedSampler, WeightedRandomSampler)


class NoSubsets(UserError):
    """The rows behind a loader cannot be chosen one by one."""


def sample(rows: int) -> np.ndarray:
    """The positions that are scored as `train`. They depend on the number of rows alone."""
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    return order[:MATCHED_ROWS].sort().values.numpy()


class Subsets(ABC):
    """A split is "train", "val" or "reserved": training rows held back by a reserve or a fold."""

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

    def matched(self) -> Iterable[Any]:
        return self.loader("train", sample(self.size("train")))

    def training_targets(self) -> tuple[torch.Tensor, torch.Tensor]:
        """And their weights, where batches are `(inputs, target)`."""
        batches = self.loader("train", sample(self.size("train")))
        target = torch.cat([batch[1] for batch in batches])
        return target, torch.ones(len(target))


def subsets_of(datamodule: Any, settings: DataSettings | None = None) -> Subsets:
    """With `settings`, a user's data module gives only the rows that those leave it from now on."""
    if isinstance(datamodule, Subsets):
        return datamodule
    if "heldout_subsets" not in vars(datamodule):
        own = getattr(datamodule, "matched_dataloader", None)
        loaders = datamodule.train_dataloader, datamodule.val_dataloader
        datamodule.heldout_subsets = subsets = DatasetSubsets(*loaders, own, settings)
        if subsets.is_restricted:
            datamodule.train_dataloader = subsets.train_dataloader
        if subsets.settings.validation == "unused":
            datamodule.val_dataloader = subsets.val_dataloader
    return datamodule.heldout_subsets


def subsets_in(trainer: Any) -> Subsets:
    """Of a running fit, whether it was given a data module or loaders."""
    if trainer.datamodule is not None:
        return subsets_of(trainer.datamodule)
    return DatasetSubsets(lambda: trainer.train_dataloader, lambda: trainer.val_dataloaders)


class DatasetSubsets(Subsets):
    """The items of the datasets behind a user's loaders. A dataset may list their `groups`."""

    def __init__(
        self,
        train: Callable[[], Any],
        val: Callable[[], Any],
        matched: Callable[[], Any] | None = None,
        settings: DataSettings | None = None,
    ) -> None:
        self._train, self._val, self._matched = train, val, matched
        self.settings = settings = settings or DataSettings()
        holds_back = settings.reserve or settings.folds or settings.validation == "unused"
        self.is_restricted = bool(holds_back or settings.fraction < 1)

    def size(self, split: str) -> int:
        return len(self._source(split)[1])

    def groups(self, split: str) -> np.ndarray:
        loader, rows = self._source(split)
        return np.unique(_groups(loader.dataset)[rows], return_inverse=True)[1]

    def loader(self, split: str, positions: np.ndarray | None = None) -> DataLoader:
        loader, rows = self._source(split)
        chosen = (rows if positions is None else rows[positions]).tolist()
        # A loader without a generator of its own advances the global one when it starts.
        return _like(loader, Subset(loader.dataset, chosen), generator=torch.Generator())

    def matched(self) -> Iterable[Any]:
        if self._matched and not self.is_restricted:
            return self._matched()
        loader = super().matched()
        with isolate_rng(include_cuda=False):
            first, again = (pytree.tree_leaves(next(iter(loader))) for _ in range(2))
        if not all(map(_same, first, again)):
            raise NoSubsets(
                "the training rows change between reads, as augmented rows do.\n  Give the data "
                "module a matched_dataloader() over fixed training rows, without augmentation."
            )
        return loader

    def train_dataloader(self) -> DataLoader:
        """Under `data.fraction`, with as many updates in an epoch as before."""
        loader, rows = self._source("train")
        count = round(len(rows) / self.settings.fraction)
        sampler: Any = loader.sampler
        if isinstance(sampler, WeightedRandomSampler):
            sampler = WeightedRandomSampler(sampler.weights[rows].tolist(), count)
        elif isinstance(sampler, SequentialSampler):
            rows, sampler = np.resize(rows, count), None
        else:
            sampler = RandomSampler(range(len(rows)), num_samples=count)
        drop_last = loader.drop_last or count % (loader.batch_size or 1) == 1  # for BatchNorm
        options = {"num_workers": loader.num_workers, "worker_init_fn": loader.worker_init_fn}
        dataset = Subset(loader.dataset, rows.tolist())
        return _like(loader, dataset, sampler=sampler, drop_last=drop_last, **options)

    def val_dataloader(self) -> DataLoader:
        return self.loader("val")

    def _source(self, split: str) -> tuple[DataLoader, np.ndarray]:
        loader, rows = self._training
        return (loader, rows[split]) if split in rows else self._validation

    @cached_property
    def _validation(self) -> tuple[DataLoader, np.ndarray]:
        return _opened(self._val, "validation")

    @cached_property
    def _training(self) -> tuple[DataLoader, dict[str, np.ndarray]]:
        settings, (loader, rows) = self.settings, _opened(self._train, "training")
        distinct, group = np.unique(_groups(loader.dataset)[rows], return_inverse=True)
        place = np.random.default_rng(0).permutation(len(distinct))[group] / len(distinct)
        held = place < settings.reserve
        if settings.folds:
            held = (place * settings.folds + 1e-9).astype(int) == settings.fold
        splits, rest = {"reserved": rows[held]}, ~held
        if settings.validation == "unused":
            stopping = rest & (place >= np.quantile(place[rest], 1 - settings.val_share))
            splits["val"], rest = rows[stopping], rest & ~stopping
        kept = rest & (place <= np.quantile(place[rest], settings.fraction))
        return loader, splits | {"train": rows[kept]}


def _opened(make: Callable[[], Any], name: str) -> tuple[DataLoader, np.ndarray]:
    """A split's first loader, and the items of its dataset that it draws from."""
    with isolate_rng(include_cuda=False):
        loader = next(iter(each_loader(make())), None)
        if (
            not isinstance(loader, DataLoader)
            or isinstance(loader.dataset, IterableDataset)
            or loader.batch_size is None
        ):
            raise NoSubsets(
                f"the {name} loader has no rows to choose from.\n"
                "  Make it a DataLoader with a batch_size, over a dataset that can be indexed."
            )
        if type(loader.sampler) in _OVER_ALL_ROWS:
            return loader, np.arange(len(loader.dataset))  # type: ignore[arg-type]
        return loader, np.unique([int(row) for row in loader.sampler])


def _groups(dataset: Any) -> np.ndarray:
    if isinstance(dataset, Subset):
        return _groups(dataset.dataset)[np.asarray(dataset.indices)]
    groups: Any = getattr(dataset, "groups", None)
    return np.asarray(groups) if np.shape(groups) == (len(dataset),) else np.arange(len(dataset))


def _like(loader: DataLoader, dataset: Subset, **options: Any) -> DataLoader:
    return DataLoader(dataset, loader.batch_size, collate_fn=loader.collate_fn, **options)


def _same(first: Any, second: Any) -> bool:
    if not isinstance(first, torch.Tensor):
        return True
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)
