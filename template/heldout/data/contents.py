"""A digest of what a user's batch or dataset item holds, whatever its containers."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch


def digest(value: Any) -> str:
    """Hash the tensors, arrays, numbers and texts in `value`, in order. Skip any other object."""
    hashed = hashlib.sha256()
    for part in _parts(value):
        hashed.update(part)
    return hashed.hexdigest()[:16]


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().cpu().flatten().contiguous()
        yield dense.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float | np.generic):
        yield repr(value).encode()
    elif isinstance(value, Mapping):
        yield from _parts(list(value.values()))
    elif isinstance(value, list | tuple | np.ndarray):
        for part in value:
            yield from _parts(part)
    elif is_dataclass(value):
        yield from _parts(getattr(value, "__dict__", None))
    elif hasattr(value, "to_dict"):  # such as a PyTorch Geometric graph
        yield from _parts(value.to_dict())
