"""The rows of a batch of any shape, and a hash of each."""

import dataclasses
import functools
import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

Fields = dict[str, np.ndarray]  # by place in the batch, such as "batch[0]"; rows come first


def fields_of(batch: Any) -> Fields:
    """The parts of a batch that have an entry for each row. They may share its memory."""
    found = {name: array for name, array in _leaves(batch, "batch") if array.ndim and array.size}
    if not found:
        return {}
    lengths = Counter(len(array) for array in found.values())
    rows = lengths.most_common(1)[0][0]
    # Sequences that come time first, as recurrent layers take them, beside a label for each.
    flat = {len(array) for array in found.values() if array.ndim == 1}
    if len(flat) == 1 and all(flat & set(array.shape[:2]) for array in found.values()):
        rows = flat.pop()
        return {k: v if len(v) == rows else v.swapaxes(0, 1) for k, v in found.items()}
    return {name: array for name, array in found.items() if len(array) == rows}


def _leaves(part: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(part, torch.Tensor):
        if not part.is_nested and not part.is_meta:
            yield name, as_array(part)
    elif isinstance(part, np.ndarray):
        if part.dtype.kind in "biuf":
            yield name, part
        elif part.ndim == 1:
            yield from _leaves(part.tolist(), name)
    elif isinstance(part, Mapping):
        for key, value in part.items():
            yield from _leaves(value, f"{name}[{key!r}]")
    elif isinstance(part, list | tuple):
        if part and all(isinstance(item, str | bytes) for item in part):
            yield name, hash_texts(part)
        elif part and all(isinstance(item, int | float) for item in part):
            yield name, np.asarray(part, dtype=np.float64)
        elif _is_ragged(part):
            yield name, np.concatenate([hash_rows(as_array(row).reshape(1, -1)) for row in part])
        else:
            for position, item in enumerate(part):
                yield from _leaves(item, f"{name}[{position}]")
    elif dataclasses.is_dataclass(part) and not isinstance(part, type):
        for field in dataclasses.fields(part):
            yield from _leaves(getattr(part, field.name), f"{name}.{field.name}")
    elif hasattr(part, "to") and hasattr(part, "__dict__"):  # how Lightning knows a custom batch
        for key, value in vars(part).items():
            if isinstance(value, torch.Tensor):
                yield f"{name}.{key}", as_array(value)


def _is_ragged(part: list | tuple) -> bool:
    """Whether this is one tensor for each row, left unstacked as their lengths differ."""
    if len(part) < 3 or not all(isinstance(row, torch.Tensor) and row.ndim for row in part):
        return False
    alike = len({(row.dtype, row.ndim) for row in part}) == 1
    return alike and len({len(row) for row in part}) > 1


def as_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point():
        tensor = tensor.float()
    return tensor.numpy(force=True)


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's last step: spreads uint64 values evenly, one to one."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@functools.lru_cache(maxsize=8)
def _multipliers(width: int) -> np.ndarray:
    return mix(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)


def hash_texts(texts: list | tuple) -> np.ndarray:
    encoded = (t.encode(errors="replace") if isinstance(t, str) else t for t in texts)
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in encoded)
    return np.frombuffer(digests, dtype="<u8")


def hash_rows(array: np.ndarray) -> np.ndarray:
    """A uint64 for each row, whatever the length of the padding at its end.

    Ledgers store these, so they must stay the same in every release.
    """
    flat = array.reshape(len(array), -1)
    if flat.dtype.kind == "f":
        flat = flat.astype(np.float32, copy=False).view(np.uint32)
    if not flat.shape[1]:
        return np.zeros(len(flat), np.uint64)
    # Summing weight × (value − last value) makes the padding count for nothing.
    weights = _multipliers(flat.shape[1])
    total = np.einsum("ij,j->i", flat, weights, dtype=np.uint64, casting="unsafe")
    last = flat[:, -1].astype(np.uint64)
    return mix(total - last * weights.sum() + mix(mix(~last) + np.uint64(1)))


def hash_fields(fields: Fields) -> np.ndarray:
    """A uint64 for each row, from all of its fields."""
    if not fields:
        return np.zeros(0, np.uint64)
    return mix(np.sum([hash_rows(array) for array in fields.values()], axis=0, dtype=np.uint64))
