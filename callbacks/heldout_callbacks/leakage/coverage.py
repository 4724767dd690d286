"""What a loader's construction shows: which rows it draws, and whether each exactly once."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

from heldout_callbacks.findings import Finding
from heldout_callbacks.observe.loaders import samplers_of

MOST_INDICES = 2**21


@dataclass(frozen=True)
class Selection:
    """Rows of a dataset, by number."""

    dataset: Any
    rows: np.ndarray


def selections(loader: Any) -> list[Selection]:
    """The rows that a loader draws from, traced through subsets and wrappers."""
    rows = sure_rows(loader)
    return [] if rows is None else list(_traced(loader.dataset, rows))


def sure_rows(loader: Any) -> np.ndarray | None:
    """The indices into its dataset that a loader draws from, if its samplers show them."""
    size = _size(loader)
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


def _size(loader: Any) -> int | None:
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
    elif (inner := _wrapped(dataset)) is not None:
        yield from _traced(inner, rows)
    elif len(rows):
        yield Selection(dataset, rows)


def _wrapped(dataset: Any) -> Any:
    """The one dataset of the same length inside this one, as where a transform is applied."""
    inside = [v for v in getattr(dataset, "__dict__", {}).values() if isinstance(v, data.Dataset)]
    alike = len(inside) == 1 and isinstance(inside[0], Sized) and len(inside[0]) == len(dataset)
    return inside[0] if alike else None


def shared_rows(held: list[Selection], other: list[Selection]) -> int:
    """How many of the rows of `held` are also rows of `other`.

    One whole dataset in both splits is left to the content: it may switch between splits itself.
    """
    count = 0
    for mine in held:
        theirs = [part.rows for part in other if part.dataset is mine.dataset]
        sizes = {len(rows) for rows in (mine.rows, *theirs)}
        if theirs and (sizes != {len(mine.dataset)} or len(held) + len(other) > 2):
            count += int(np.isin(mine.rows, np.concatenate(theirs)).sum())
    return count


def stored_inputs(parts: list[list[Selection]], most: int) -> list[np.ndarray]:
    """Each split's inputs, where its dataset keeps them in an array; then the rows left over."""
    if not all(len(part) == 1 for part in parts):
        return []
    chosen = [part[0] for part in parts]
    first = chosen[0].dataset
    left = np.ones(len(first), bool)
    for selection in chosen:
        if selection.dataset is first:
            left[selection.rows] = False
    if left.any():
        chosen.append(Selection(first, np.flatnonzero(left)))
    arrays = [_stored(selection.dataset) for selection in chosen]
    if any(array is None for array in arrays):
        return []
    rows = sum(len(selection.rows) for selection in chosen)
    if rows > most:
        return []
    return [
        np.nan_to_num(array[:, : most // rows][selection.rows], copy=False)  # type: ignore[index]
        for array, selection in zip(arrays, chosen, strict=True)
    ]


def _stored(dataset: Any) -> np.ndarray | None:
    parts = getattr(dataset, "__dict__", {})
    for part in parts["tensors"] if type(dataset) is data.TensorDataset else parts.values():
        if isinstance(part, torch.Tensor) and part.dtype in (torch.float32, torch.float64):
            part = part.detach().numpy() if part.is_cpu and not part.is_sparse else None
        if type(part) is np.ndarray and part.dtype.kind == "f" and part.ndim == 2:  # noqa: SIM102
            if len(part) == len(dataset):
                return part
    return None


def rows_in(loader: Any) -> int:
    """How many rows a pass over the loader gives, or 0 if it cannot tell."""
    try:
        return len(loader.sampler) if loader.batch_size and _size(loader) else 0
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


def miscounts(loader: Any, where: str, drops_padding: bool) -> Iterator[Finding]:
    """The ways in which an evaluation loader leaves rows out of a score, or counts them twice."""

    def finding(check: str, message: str, fix: str) -> Finding:
        return Finding(check, "test_set", "warning", where, message, fix)

    if _size(loader) is None:
        return
    for sampler in samplers_of(loader):
        if isinstance(sampler, data.BatchSampler):
            size = len(sampler.sampler) if isinstance(sampler.sampler, Sized) else 0
            if sampler.drop_last and (lost := size % sampler.batch_size):
                message = f"drop_last=True leaves {lost} of {size} rows out of the score."
                yield finding("rows-dropped", message, "set drop_last=False for evaluation")
        elif isinstance(sampler, data.DistributedSampler):
            size = len(sampler.dataset)  # type: ignore[arg-type]
            extra = len(sampler) * sampler.num_replicas - size if sampler.total_size != size else 0
            if extra < 0 and sampler.drop_last:
                message = f"the sampler leaves {-extra} of {size} rows out of the score."
                yield finding("rows-dropped", message, "set drop_last=False for evaluation")
            elif extra > 0 and not drops_padding and _pads(sampler):
                message = (
                    f"{size} rows do not divide among {sampler.num_replicas} processes, so the "
                    f"sampler repeats {extra}, and the score depends on the number of devices."
                )
                fix = (
                    "evaluate on one device, or skip a rank's k-th row where k * world_size + "
                    "rank >= len(dataset) and set drops_padding = True on the module"
                )
                yield finding("padded-evaluation", message, fix)
        elif getattr(sampler, "replacement", False) is True:
            message = "rows are drawn with replacement: some count twice and others not at all."
            yield finding("rows-counted-twice", message, "keep that sampler for training")
        elif isinstance(sampler, data.RandomSampler) and len(sampler) < len(sampler.data_source):
            message = f"each pass scores another {len(sampler)} of {len(sampler.data_source)} rows."
            yield finding("rows-dropped", message, "evaluate on a fixed Subset")


def shortfall(loader: Any, rows: int, batch: int, where: str) -> Iterator[Finding]:
    """A whole pass gave `rows`. Less than a batch short of the dataset is no subset, but a loss."""
    if getattr(loader, "batch_sampler", None) is None or loader.batch_size not in (None, batch):
        return
    size = len(loader.dataset) if isinstance(loader.dataset, Sized) else 0
    if 0 < size - rows < batch < size:
        message = f"only {rows} of {size} rows were scored."
        yield Finding("rows-dropped", "test_set", "warning", where, message, "keep the last batch")


def _pads(sampler: data.DistributedSampler) -> bool:
    """A subclass with its own way of assigning the rows may well not."""
    kind = type(sampler)
    return kind.__iter__ is data.DistributedSampler.__iter__ or "lightning" in kind.__module__
