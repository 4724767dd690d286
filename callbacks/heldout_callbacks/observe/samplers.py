"""What a loader's construction shows: which rows it draws, and in what order."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils import data

from heldout_callbacks.observe.loaders import can_reread, samplers_of

MOST_INDICES = 2**21  # 16 MB of row numbers; a larger dataset is compared by content alone


@dataclass(frozen=True)
class Selection:
    """Rows of a dataset, by index."""

    dataset: Any
    rows: np.ndarray


def selections(loader: Any) -> list[Selection]:
    """The rows that a loader draws from, traced through subsets and wrappers."""
    rows = _drawn_rows(loader)
    return [] if rows is None else list(_traced(loader.dataset, rows))


def readable_rows(loader: Any) -> np.ndarray:
    """The indices from which `rereading` can make batches of the loader's rows, if any."""
    rows = _drawn_rows(loader) if can_reread(loader) and loader.batch_size else None
    return np.zeros(0, np.int64) if rows is None else rows


def _drawn_rows(loader: Any) -> np.ndarray | None:
    """The indices into its dataset that a loader draws from, if its samplers show them."""
    size = dataset_size(loader)
    if size is None or size > MOST_INDICES:
        return None
    rows = np.arange(size)
    for sampler in samplers_of(loader):
        if isinstance(sampler, data.SubsetRandomSampler):
            rows = np.asarray(sampler.indices)
        elif isinstance(sampler, data.WeightedRandomSampler):
            rows = np.flatnonzero(sampler.weights.cpu().numpy())
        elif isinstance(sampler, list | range) and loader.batch_size:
            rows = np.asarray(sampler)
        elif not _covers_dataset(sampler, size):
            return None
    return rows


def dataset_size(loader: Any) -> int | None:
    """The length of a loader's dataset, or None for a stream."""
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return None
    return len(loader.dataset) if isinstance(loader.dataset, Sized) else None


def _covers_dataset(sampler: Any, size: int) -> bool:
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return len(sampler.data_source) == size
    return type(sampler) in (data.BatchSampler, data.DistributedSampler)


def _traced(dataset: Any, rows: np.ndarray) -> Iterator[Selection]:
    if isinstance(dataset, data.Subset) and len(dataset.indices) <= MOST_INDICES:
        yield from _traced(dataset.dataset, np.asarray(dataset.indices, dtype=np.int64)[rows])
    elif type(dataset) is data.ConcatDataset:
        starts = [0, *dataset.cumulative_sizes]
        for part, start, end in zip(dataset.datasets, starts, starts[1:], strict=False):
            yield from _traced(part, rows[(start <= rows) & (rows < end)] - start)
    elif _wrapped(dataset) is not None:
        yield from _traced(_wrapped(dataset), rows)
    elif len(rows):
        yield Selection(dataset, rows)


def _wrapped(dataset: Any) -> Any:
    """The one dataset of the same length inside this one, as where a transform is applied."""
    inside = [v for v in getattr(dataset, "__dict__", {}).values() if isinstance(v, data.Dataset)]
    alike = len(inside) == 1 and isinstance(inside[0], Sized) and len(inside[0]) == len(dataset)
    return inside[0] if alike else None


def shared_rows(held: list[Selection], other: list[Selection]) -> int:
    """How many of the rows of `held` are also rows of `other`.

    If both are the whole of one dataset, the result is 0: that dataset may switch splits itself.
    """
    count = 0
    for mine in held:
        theirs = [part.rows for part in other if part.dataset is mine.dataset]
        sizes = {len(rows) for rows in (mine.rows, *theirs)}
        if theirs and (sizes != {len(mine.dataset)} or len(held) + len(other) > 2):
            count += int(np.isin(mine.rows, np.concatenate(theirs)).sum())
    return count


def same_rows(ours: list[Selection], theirs: list[Selection]) -> bool:
    """Whether two loaders draw the very same rows of the very same datasets."""
    return len(ours) == len(theirs) > 0 and all(
        a.dataset is b.dataset and np.array_equal(np.unique(a.rows), np.unique(b.rows))
        for a, b in zip(ours, theirs, strict=True)
    )


def batch_size_of(loader: Any) -> int:
    """The number of rows that the loader's sampler puts in a batch, or 0 if it does not say."""
    sizes = (getattr(part, "batch_size", None) for part in (loader, *samplers_of(loader)))
    return next((size for size in sizes if isinstance(size, int)), 0)


def rows_in(loader: Any) -> int:
    """How many rows a pass over the loader gives, or 0 if it cannot tell."""
    try:
        return len(loader.sampler) if loader.batch_size and dataset_size(loader) else 0
    except (AttributeError, TypeError):
        return 0


def is_shuffled(loader: Any) -> bool:
    return any(
        isinstance(
            sampler, data.RandomSampler | data.SubsetRandomSampler | data.WeightedRandomSampler
        )
        or getattr(sampler, "shuffle", False) is True
        for sampler in samplers_of(loader)
    )


def is_resampled(loader: Any) -> bool:
    """Whether a sampler draws some rows more often than others, or may."""
    plain = (data.BatchSampler, data.SequentialSampler, data.SubsetRandomSampler, list, range)
    return not all(
        type(sampler) in (*plain, data.DistributedSampler)
        or (type(sampler) is data.RandomSampler and not sampler.replacement)
        for sampler in samplers_of(loader)
    )


def in_fixed_order(loader: Any) -> bool:
    return all(
        type(sampler) in (data.BatchSampler, data.SequentialSampler, list, range)
        or (type(sampler) is data.DistributedSampler and not sampler.shuffle)
        for sampler in samplers_of(loader)
    )


def is_sharded(loader: Any) -> bool:
    return any(isinstance(sampler, data.DistributedSampler) for sampler in samplers_of(loader))
