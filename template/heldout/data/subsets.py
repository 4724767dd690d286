"""One interface for loading chosen rows of a split, from heldout's or a user's data module."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import (
    DataLoader,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from heldout.config.data import DataSettings
from heldout.data.contents import digest
from heldout.data.loader_rows import LoaderRows, ShuffledBatches
from heldout.data.loader_rows import NoSubsets as NoSubsets
from heldout.data.loader_rows import listed_groups as listed_groups
from heldout_callbacks.observe.loaders import each_loader

# The "matched" rows are a fixed sample of training rows, scored just as validation rows are.
MATCHED_ROWS = 4096  # enough for an accuracy to have a standard error under 0.01
HOOKED = ("train", "val", "test")  # the splits for which a data module has a hook
# The `data.*` keys that act on a user's data module too.
KEYS = ("task", "fraction", "reserve", "folds", "fold", "validation", "val_share")


def sample(rows: int, most: int = MATCHED_ROWS) -> np.ndarray:
    """Up to `most` random positions below `rows`, sorted, and the same on every call."""
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    return order[:most].sort().values.numpy()


class Subsets(ABC):
    """The rows of "train", "val", "reserved" (held back by a reserve or a fold) and "test".

    Only `heldout final` asks for the last. Where a split has several loaders, its name stands for
    the first, and "val:1" for the second.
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
    """The subsets of any data module.

    If `settings` hold training rows back, the loader hooks of a user's data module are replaced
    with ones that leave those rows out. Only the first call's `settings` count.
    """
    if isinstance(datamodule, Subsets):
        return datamodule
    if "heldout_subsets" not in vars(datamodule):
        hooks = {split: getattr(datamodule, f"{split}_dataloader") for split in HOOKED}
        matched = getattr(datamodule, "matched_dataloader", None)
        datamodule.heldout_subsets = subsets = DatasetSubsets(hooks, matched, settings)
        if subsets.is_restricted:
            datamodule.train_dataloader = subsets.train_dataloader
        if subsets.settings.validation == "unused":
            datamodule.val_dataloader = subsets.val_dataloader
    return datamodule.heldout_subsets


def subsets_in(trainer: Any) -> Subsets:
    """The subsets of a running fit, whether it was given a data module or loaders."""
    if trainer.datamodule is not None:
        return subsets_of(trainer.datamodule)
    return DatasetSubsets(
        {"train": lambda: trainer.train_dataloader, "val": lambda: trainer.val_dataloaders}
    )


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
        """A loader of the rows not held back. Under `data.fraction`, an epoch keeps its length."""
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
        if isinstance(batches.sampler, WeightedRandomSampler | RandomSampler):
            # Such a sampler may draw more or fewer rows in an epoch than there are.
            count = round(count * batches.sampler.num_samples / len(self._open("train").items))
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
            name, _, number = split.partition(":")
            loaders = self._each_loader(name) or [None]
            self._opened[split] = LoaderRows.of(loaders[int(number or 0)], name)
        return self._opened[split]

    @cached_property
    def _divided(self) -> dict[str, LoaderRows]:
        """Divide the training loader's groups into "reserved", "train" and, if needed, "val"."""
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
