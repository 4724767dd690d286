"""Splits a batch of any structure into fields: arrays that have an entry for each row."""

import copy
import dataclasses
import itertools
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

Fields = dict[str, np.ndarray]  # by place in the batch, such as "batch[0]"; rows come first
TEXT = np.dtype(np.uint32)  # marks the fields that were strings
WORD = re.compile(rb"\S{1,16}")
MOST_WORDS = 128


class Flattened(Fields):
    """Fields whose rows were laid end to end and padded, so that a column means nothing."""


def fields_of(batch: Any, widest: int | None = None) -> Fields:
    """The parts of a batch that have an entry for each row.

    Rows of more than `widest` values are subsampled, before they leave their device.
    """
    parts = {name: part for name, part in leaves(batch) if part.ndim and all(part.shape)}
    graphs = _graphs(parts, widest)
    if graphs:
        return graphs
    found = {name: _thinned(part, widest) for name, part in parts.items()}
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


def fields_of_items(items: list[Any], widest: int) -> Fields:
    """A row for each item of a dataset, for when its batches cannot be taken apart."""
    rows = [
        {name: _plain(part).ravel()[:widest] for name, part in leaves(item, "item")}
        for item in items
    ]
    names = [name for name in rows[0] if all(name in row for row in rows)]
    if all(rows[0][name].size < 2 for name in names):
        return {}  # only a position, which the collate function looks up
    return Flattened({name: padded([row[name] for row in rows]) for name in names})


def batch_rows(batch: Any) -> int:
    """The length of a batch's first tensor."""
    return next((len(part) for part in tensors_of(batch) if part.ndim), 0)


def tensors_of(batch: Any) -> list[torch.Tensor]:
    return [part for _, part in leaves(batch, tensors_only=True)]


def map_tensors(function: Callable[..., Any], batch: Any, *others: Any) -> Any:
    """A copy of nested lists, dicts and dataclasses, with `function` applied to each tensor.

    It is also given the tensor at the same place in each of `others`.
    """
    if isinstance(batch, torch.Tensor):
        return function(batch, *others)
    if isinstance(batch, list | tuple):
        items = [map_tensors(function, *parts) for parts in zip(batch, *others, strict=True)]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    if isinstance(batch, MutableMapping):
        mapped = copy.copy(batch)
        for key, part in batch.items():
            mapped[key] = map_tensors(function, part, *(other[key] for other in others))
        return mapped
    if dataclasses.is_dataclass(batch) and hasattr(batch, "__dict__"):
        twin = copy.copy(batch)
        vars(twin).update(map_tensors(function, vars(batch), *map(vars, others)))
        return twin
    return batch


def _graphs(parts: dict[str, Any], widest: int | None) -> Fields:
    """A row for each graph, if a vector in the batch gives each node's graph, as in PyG, or {}."""
    lengths = {len(part) for part in parts.values()}
    nodes = {len(part) for part in parts.values() if part.ndim > 1}
    for name, part in parts.items() if len(lengths) > 1 else ():
        if part.ndim > 1 or len(part) not in nodes or "int" not in str(part.dtype):
            continue
        owner = _plain(part).astype(np.int64)
        count = int(owner[-1]) + 1
        ordered = owner[0] == 0 and np.isin(np.diff(owner), (0, 1)).all()
        if ordered and count + 1 < len(owner) and lengths & {count, count + 1}:
            others = {key: _plain(value) for key, value in parts.items() if key != name}
            return Flattened(_by_graph(others, owner, count, widest))
    return {}


def _by_graph(
    parts: Fields, owner: np.ndarray, count: int, widest: int | None
) -> Iterator[tuple[str, np.ndarray]]:
    starts = owner.searchsorted(np.arange(count))
    for name, part in parts.items():
        is_edges = part.ndim == 2 and len(part) == 2 and part.dtype.kind == "i"
        if is_edges and 0 <= part.min() <= part.max() < len(owner):
            graph = owner[part[0]]  # node numbers start anew in each graph
            part, cuts = (part - starts[graph] + 1).T, graph.searchsorted(np.arange(1, count))
        elif len(part) == len(owner):
            cuts = starts[1:]
        else:
            if len(part) == count:
                yield name, part
            continue
        yield name, padded([rows.ravel()[:widest] for rows in np.split(part, cuts)])


def _plain(part: torch.Tensor | np.ndarray) -> np.ndarray:
    return as_array(part.to_dense()) if isinstance(part, torch.Tensor) else part


def _thinned(part: torch.Tensor | np.ndarray, widest: int | None) -> np.ndarray:
    if isinstance(part, torch.Tensor):
        part = part.detach().to_dense()
    width = math.prod(part.shape[1:])
    if widest and width > widest:
        step = next(n for n in itertools.count(width // widest + 1) if math.gcd(n, width) == 1)
        part = part.reshape(len(part), -1)[:, ::step]
    return as_array(part) if isinstance(part, torch.Tensor) else part


def leaves(
    part: Any, name: str = "batch", tensors_only: bool = False, depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """Yield (place, tensor) for a batch. Unless `tensors_only`, texts and lists come as arrays."""
    if isinstance(part, torch.Tensor):
        if not part.is_nested and not part.is_meta:
            yield name, part
    elif isinstance(part, np.ndarray):
        if part.dtype.kind in "biuf" and not tensors_only:
            yield name, part
        elif part.ndim == 1 and not tensors_only:
            yield from leaves(part.tolist(), name)
    elif not tensors_only and _holds_rows(part):
        yield name, _as_rows(part)
    elif isinstance(part, Mapping):
        for key, value in part.items():
            yield from leaves(value, f"{name}[{key!r}]", tensors_only, depth)
    elif isinstance(part, list | tuple):
        for position, item in enumerate(part[:1024]):
            yield from leaves(item, f"{name}[{position}]", tensors_only, depth)
    elif dataclasses.is_dataclass(part) and not isinstance(part, type):
        for field in dataclasses.fields(part):
            value = getattr(part, field.name, None)
            yield from leaves(value, f"{name}.{field.name}", tensors_only, depth)
    elif depth < 3 and not isinstance(part, type | torch.nn.Module | Dataset):
        for key, value in _attributes(part).items():
            yield from leaves(value, f"{name}.{key}", True, depth + 1)


def _attributes(part: Any) -> dict[str, Any]:
    if hasattr(part, "to") and hasattr(type(part), "to_dict"):  # a graph, without its bookkeeping
        return part.to_dict()
    slots = {name: getattr(part, name, None) for name in getattr(type(part), "__slots__", ())}
    return slots | getattr(part, "__dict__", {})


def _holds_rows(part: Any) -> bool:
    """Whether it is a list with a string, a number or a tensor of its own length for each row."""
    if not isinstance(part, list | tuple) or not part:
        return False
    texts = all(isinstance(item, str | bytes) for item in part)
    return texts or all(isinstance(item, int | float) for item in part) or _is_ragged(part)


def _as_rows(part: list | tuple) -> np.ndarray:
    if isinstance(part[0], str | bytes):
        return words_of(part)
    if isinstance(part[0], torch.Tensor):
        return padded([as_array(row).ravel() for row in part])
    return np.asarray(part, dtype=np.float64)


def _is_ragged(part: list | tuple) -> bool:
    """Whether this is one tensor for each row, left unstacked as their lengths differ."""
    if (
        len(part) < 3
        or hasattr(part, "_fields")
        or not all(isinstance(row, torch.Tensor) and row.ndim for row in part)
    ):
        return False
    alike = len({(row.dtype, row.ndim) for row in part}) == 1
    return alike and len({len(row) for row in part}) > 1


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """Copy to an array, with floats as float32. Shared memory would stop the tensor resizing."""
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
    return padded(rows)


def padded(rows: list[np.ndarray]) -> np.ndarray:
    """The rows as a matrix. All end in padding, so no row's hash depends on its batch."""
    matrix = np.zeros((len(rows), 1 + max(map(len, rows))), rows[0].dtype)
    for target, row in zip(matrix, rows, strict=True):
        target[: len(row)] = row
    return matrix
