"""A hash of each row of an array."""

import functools

import numpy as np


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's last step: spreads uint64 values evenly, one to one."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@functools.lru_cache(maxsize=8)
def _multipliers(width: int) -> np.ndarray:
    return mix(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)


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


def hash_fields(fields: dict[str, np.ndarray]) -> np.ndarray:
    """A uint64 for each row, from all of its fields."""
    return combined(list(map(hash_rows, fields.values()))) if fields else np.zeros(0, np.uint64)


def combined(hashes: list[np.ndarray]) -> np.ndarray:
    """A uint64 for each row, from each field's row hashes. The order of the fields is ignored."""
    return mix(np.stack(hashes).sum(0))
