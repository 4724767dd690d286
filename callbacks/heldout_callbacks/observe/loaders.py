"""Looking into a user's data loaders without changing what they will yield."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset


def each_loader(loaders: Any) -> list[Any]:
    """The loaders within whatever a `*_dataloader` hook returned, in Lightning's order."""
    if loaders is None:
        return []
    if type(loaders).__name__ == "CombinedLoader":
        return list(loaders.flattened)
    if isinstance(loaders, Mapping | list | tuple):
        parts = loaders.values() if isinstance(loaders, Mapping) else loaders
        return [loader for part in parts for loader in each_loader(part)]
    return [loaders]


@contextmanager
def same_randomness() -> Iterator[None]:
    """Put the random states of Python, NumPy and torch back when the block ends."""
    python, numpy = random.getstate(), np.random.get_state()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    mps = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None
    cpu = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(cuda)
        if mps is not None:
            torch.mps.set_rng_state(mps)


def samplers_of(loader: Any) -> list[Any]:
    """A loader's samplers, from the outermost inward."""
    found: list[Any] = []
    sampler = getattr(loader, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    while sampler is not None and not any(sampler is outer for outer in found):
        found.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return found


def can_reread(loader: Any) -> bool:
    """Whether an extra pass is harmless. It could use up a stream or a custom sampler."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    makers = ("torch.utils.data", "lightning.", "pytorch_lightning.")
    return all(
        isinstance(sampler, list | tuple | range) or type(sampler).__module__.startswith(makers)
        for sampler in samplers_of(loader)
    )


@contextmanager
def rereading(
    loader: DataLoader, batches: Iterable[Any] | None = None, collate: Any = None
) -> Iterator[DataLoader]:
    """A loader of the same batches, or of the given indices, that alters no random state.

    It has workers of its own where the user's has any: a dataset that opens its files on first
    use must not do so in the process that the real workers are forked from.
    """
    samplers = samplers_of(loader)
    generators = [s.generator for s in samplers if getattr(s, "generator", None) is not None]
    states = [generator.get_state() for generator in generators]
    order: dict[str, Any] = {"batch_sampler": batches or samplers[0]}
    if loader.batch_sampler is None:
        order = {"sampler": batches or samplers[0], "batch_size": None}
    try:
        with same_randomness():
            yield DataLoader(
                loader.dataset,
                collate_fn=collate or loader.collate_fn,
                num_workers=min(loader.num_workers, 1) if batches else loader.num_workers,
                worker_init_fn=loader.worker_init_fn,
                multiprocessing_context=loader.multiprocessing_context,
                **order,
            )
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def from_all_ranks(value: Any) -> list[Any]:
    """Each rank's value, in the order of the ranks. Every rank must call this."""
    if not dist.is_available() or not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    with torch.inference_mode(False):
        dist.all_gather_object(values, value)
    return values
