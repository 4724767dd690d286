"""Saves the Python state that is reachable from some objects, to restore it in place later."""

import argparse
import random
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from heldout_callbacks.observe.sources import library_of

# A larger array is data or a table, and is taken to stay as it is. So is anything deeper than
# DEPTH below a module, and what lies inside the later items of a long container.
LARGEST_ARRAY, DEPTH, MOST_ITEMS = 2**24, 4, 256
_TORCHS_OWN = vars(nn.Module()).keys() - {"_modules", "_buffers", "_parameters"}
_NOT_STATE = (type, types.ModuleType, types.FunctionType, types.MethodType, nn.Parameter)
_PLAIN = (bool, int, float, str, bytes, type(None))


class SavedState:
    """The attributes, containers, buffers and generators of a model, but not its parameters.

    `obstacle` names something in it that cannot be put back, such as an open file.
    """

    def __init__(self, model: nn.Module) -> None:
        self.obstacle: str | None = None
        self.libraries = {library_of(kind) for m in model.modules() for kind in type(m).__mro__}
        self._saved: dict[int, tuple[Any, Any]] = {}  # each mutable object, and what it held
        self._places: dict[str, tuple[dict[Any, Any], Any, Any]] = {}  # path: holder, key, value
        self.add(model)

    def add(self, value: Any, path: str = "", depth: int = DEPTH) -> None:
        """Save an object and what it holds. Paths with "[]" in them are left out of `changed`."""
        if type(value) in weakref.ProxyTypes:  # it owns nothing, and would pass for an iterator
            return
        if isinstance(value, _PLAIN + _NOT_STATE) or id(value) in self._saved:
            return
        if isinstance(value, Iterator) and not getattr(value, "closed", False):
            self.obstacle = path
        contents = _contents(value)
        if contents is not None:
            self._saved[id(value)] = value, contents
        if isinstance(value, nn.Module):
            self._add_attributes(value, path, DEPTH)
        elif depth == 0:
            return
        elif isinstance(value, dict):
            self._add_items(value, islice(value.items(), MOST_ITEMS), path, depth - 1)
        elif isinstance(value, list | tuple | deque):
            for item in islice(value, MOST_ITEMS):
                self.add(item, f"{path}[]", depth - 1)
        elif self._may_enter(value):
            self._add_attributes(value, path, depth - 1)

    def _may_enter(self, value: Any) -> bool:
        """Whether to save its attributes. Other libraries' objects may be shared with threads."""
        library = library_of(type(value))
        if library in ("torch", "lightning", "pytorch_lightning", "heldout_callbacks", "builtins"):
            return False
        own = library is None or library in self.libraries
        return hasattr(value, "__dict__") and (
            own or isinstance(value, types.SimpleNamespace | argparse.Namespace)
        )

    def _add_attributes(self, owner: Any, path: str, depth: int) -> None:
        holder = vars(owner)
        if id(holder) in self._saved:
            return
        self._saved[id(holder)] = holder, dict(holder)
        attributes: dict[str, Any] = {}
        for kind in reversed(type(owner).__mro__):
            if library_of(kind) is None:  # a counter or a list may begin as the class's
                attributes |= {k: v for k, v in vars(kind).items() if not k.startswith("__")}
        attributes |= holder
        for name in attributes.keys() & {"_modules", "_buffers", "_parameters"}:
            inner = attributes.pop(name)
            if isinstance(inner, dict):  # a scripted module has its own kind
                self._saved[id(inner)] = inner, dict(inner)
                self._add_items(inner, inner.items(), path, depth)
        own = [item for item in attributes.items() if item[0] not in _TORCHS_OWN]
        self._add_items(holder, own, path, depth)

    def _add_items(
        self, holder: dict[Any, Any], items: Iterable[tuple[Any, Any]], path: str, depth: int
    ) -> None:
        for key, value in items:
            inner = f"{path}.{key}" if path else str(key)
            if "[]" not in path:
                self._places[inner] = holder, key, value
            self.add(value, inner, depth)

    def restore(self) -> None:
        """Put everything back as it was. What has not changed is not written to."""
        for value, contents in self._saved.values():
            if not _holds(value, contents):
                _refill(value, contents)

    def changed(self) -> list[str]:
        """The paths, such as "tally.seen", of the numbers, arrays and containers that differ."""
        found = []
        for path, (holder, key, value) in self._places.items():
            now = holder.get(key, value)
            if isinstance(now, str | None):
                continue
            refilled = id(value) in self._saved and not _holds(*self._saved[id(value)])
            if refilled or now is not value:
                found.append(path)
        return found

    def take_from(self, earlier: "SavedState", paths: Iterable[str]) -> None:
        """Give the live objects at these paths the values that they had in an earlier snapshot."""
        for path in paths:
            if path in self._places and path in earlier._places:
                (holder, key, _), (_, _, value) = self._places[path], earlier._places[path]
                holder[key] = value
                if id(value) in earlier._saved:
                    _refill(*earlier._saved[id(value)])


def _contents(value: Any) -> Any:
    """A shallow copy of what a mutable object holds, or None if it is of no kind known here."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | set | deque):
        return list(value)
    if type(value) is Tensor and value.layout == torch.strided and not value.is_nested:
        small = value.numel() <= LARGEST_ARRAY and not value.is_meta
        return value.detach().clone() if small else None
    if type(value) is np.ndarray and value.flags.writeable and value.dtype.kind in "biufc":
        return value.copy() if value.size <= LARGEST_ARRAY else None
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if type(value) is random.Random else None


def _holds(value: Any, contents: Any) -> bool:
    """Whether an object still holds what `_contents` copied from it."""
    if isinstance(value, dict):
        return len(value) == len(contents) and all(
            key in value and value[key] is item for key, item in contents.items()
        )
    if isinstance(value, list | set | deque):
        return len(value) == len(contents) and all(
            ours is theirs for ours, theirs in zip(value, contents, strict=True)
        )
    if isinstance(value, Tensor):
        alike = value.shape == contents.shape and value.device == contents.device
        return alike and bool(((value == contents) | (value.isnan() & contents.isnan())).all())
    if isinstance(value, np.ndarray):
        return np.array_equal(value, contents, equal_nan=True)
    return False  # a generator, whose state costs no more to set than to compare


def _refill(value: Any, contents: Any) -> None:
    if isinstance(value, dict):
        for key in value.keys() - contents.keys():
            del value[key]
        for key, item in contents.items():
            value[key] = item
    elif isinstance(value, set):
        value.clear()
        value.update(contents)
    elif isinstance(value, list | deque):
        value.clear()
        value.extend(contents)
    elif isinstance(value, Tensor):
        with torch.inference_mode(value.is_inference()), torch.no_grad():
            if value.shape == contents.shape:
                value.copy_(contents)
            else:
                value.data = contents.clone()
    elif isinstance(value, np.ndarray):
        value[...] = contents
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = contents
    elif isinstance(value, random.Random):
        value.setstate(contents)
    else:
        value.set_state(contents)
