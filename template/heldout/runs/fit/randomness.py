"""The global random generators: seeded for a run, and saved so that a resume draws the same."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RANK_STRIDE = 0x9E3779B9  # 2³² over the golden ratio, so that rank 1 does not repeat the next seed


def seed(value: int, rank: int = 0, devices: bool = True) -> None:
    """Seed Python, NumPy and torch, differently for each `rank`. `devices` includes the GPUs."""
    # Unlike seed_everything, this leaves nothing in the environment to reseed a later Trainer.
    value = (value + rank * RANK_STRIDE) % 2**32
    random.seed(value)
    np.random.seed(value)
    (torch if devices else torch.default_generator).manual_seed(value)


def state(device: torch.device) -> dict[str, Any]:
    """The generators' states as tensors and plain values, which a checkpoint can hold."""
    numpy: Any = np.random.get_state()
    return {
        "python": torch.tensor(random.getstate()[1]),
        "numpy": (numpy[0], torch.from_numpy(numpy[1].astype(np.int64)), *numpy[2:]),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def restore(saved: dict[str, Any], device: torch.device) -> None:
    random.setstate((random.getstate()[0], tuple(saved["python"].tolist()), None))
    name, keys, *rest = saved["numpy"]
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(saved["torch"])
    if device.type == "cuda" and saved["cuda"] is not None:
        torch.cuda.set_rng_state(saved["cuda"], device)


@contextmanager
def kept() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch's CPU on exit."""
    cpu = torch.device("cpu")
    before = state(cpu)
    try:
        yield
    finally:
        restore(before, cpu)
