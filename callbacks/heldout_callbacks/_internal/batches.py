"""The rows of a batch of any shape, and a hash of each."""

import dataclasses
import itertools
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

Fields = dict[str, np.ndarray]  # by place in the batch, such as "batch[0]"; rows come first
TEXT = np.dtype(np.uint32)  # marks the fields that were strings
WORD = re.compile(rb"\S{1,16}")
MOST_WORDS = 128


def fields_of(batch: Any, widest: int | None = None) -> Fields:
    """The parts of a batch that have an entry for each row.

    Rows of more than `widest` values are thinned, before they leave their device.
    """
    leaves = _leaves(batch, "batch")
    found = {name: _thinned(part, widest) for name, part in leaves if part.ndim and all(part.shape)}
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


def _thinned(part: torch.Tensor | np.ndarray, widest: int | None) -> np.ndarray:
    if isinstance(part, torch.Tensor):
        part = part.detach().to_dense()
    width = math.prod(part.shape[1:])
    if widest and width > widest:
        step = next(n for n in itertools.count(width // widest + 1) if math.gcd(n, width) == 1)
        part = part.reshape(len(part), -1)[:, ::step]
    return as_array(part) if isinstance(part, torch.Tensor) else part


def _leaves(part: Any, name: str) -> Iterator[tuple[str, torch.Tensor | np.ndarray]]:
    if isinstance(part, torch.Tensor):
        if not part.is_nested and not part.is_meta:
            yield name, part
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
            yield name, words_of(part)
        elif part and all(isinstance(item, int | float) for item in part):
            yield name, np.asarray(part, dtype=np.float64)
        elif _is_ragged(part):
            yield name, _padded([as_array(row).ravel() for row in part])
        else:
            for position, item in enumerate(part):
                yield from _leaves(item, f"{name}[{position}]")
    elif dataclasses.is_dataclass(part) and not isinstance(part, type):
        for field in dataclasses.fields(part):
            yield from _leaves(getattr(part, field.name), f"{name}.{field.name}")
    elif hasattr(part, "to") and hasattr(part, "__dict__"):  # how Lightning knows a custom batch
        for key, value in vars(part).items():
            if isinstance(value, torch.Tensor):
                yield f"{name}.{key}", value


def _is_ragged(part: list | tuple) -> bool:
    """Whether this is one tensor for each row, left unstacked as their lengths differ."""
    if len(part) < 3 or not all(isinstance(row, torch.Tensor) and row.ndim for row in part):
        return False
    alike = len({(row.dtype, row.ndim) for row in part}) == 1
    return alike and len({len(row) for row in part}) > 1


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A copy: a tensor that has once shared its memory with an array can never be resized."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    kind = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", kind, copy=True).numpy()


def words_of(texts: Iterable[str | bytes]) -> np.ndarray:
    """Texts as padded rows of word codes. Long words are cut up, so DNA has words too."""
    encoded = (t.encode(errors="replace") if isinstance(t, str) else t for t in texts)
    rows = []
    for text in encoded:
        words = WORD.findall(text, 0, 1024)[:MOST_WORDS]
        rest = [text] if len(text) > 1024 or len(words) == MOST_WORDS else []
        rows.append(np.array([zlib.crc32(word) for word in words + rest], TEXT))
    return _padded(rows)


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """Every row ends in padding, so its hash does not depend on the rest of its batch."""
    padded = np.zeros((len(rows), 1 + max(map(len, rows))), rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
