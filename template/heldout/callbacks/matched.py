"""The fixed sample of training rows that is scored exactly as validation rows are."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

MATCHED_ROWS = 4096


def sample(rows: int) -> torch.Tensor:
    """Positions that depend on the number of rows alone, not on the seed."""
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    return order[:MATCHED_ROWS].sort().values


def matched_batches(datamodule: Any, train_loader: Any) -> Iterable[Any]:
    """The data module's `matched_dataloader()`, else rows from behind the training loader."""
    if hasattr(datamodule, "matched_dataloader"):
        return datamodule.matched_dataloader()
    with torch.random.fork_rng(devices=[]):
        loader = _sampled(train_loader)
        if loader is None:
            problem = "the training loader has no rows to sample"
        elif not _same(next(iter(loader)), next(iter(loader))):
            problem = "the training rows change between reads, as augmented rows do"
        else:
            return loader
    warnings.warn(
        f"No train/* scores, because {problem}. Give the data module a matched_dataloader() "
        "over fixed training rows, without augmentation.",
        stacklevel=2,
    )
    return []


def _sampled(loader: Any) -> DataLoader | None:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    if loader.batch_size is None:
        return None
    if type(loader.sampler) in (RandomSampler, SequentialSampler, DistributedSampler):
        rows: Any = range(len(loader.dataset))  # type: ignore[arg-type]
    else:
        rows = sorted({int(row) for row in loader.sampler})  # it may draw from a part only
    return DataLoader(
        loader.dataset,
        loader.batch_size,
        sampler=[rows[position] for position in sample(len(rows))],
        collate_fn=loader.collate_fn,
        generator=torch.Generator(),  # starting a loader otherwise advances the global state
    )


def _same(first: Any, second: Any) -> bool:
    pairs = zip(pytree.tree_leaves(first), pytree.tree_leaves(second), strict=True)
    return all(
        a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)
        for a, b in pairs
        if isinstance(a, torch.Tensor)
    )
