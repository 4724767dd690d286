"""Where a class or function was written, for findings that point at code."""

import inspect
from pathlib import Path
from typing import Any

from torch import nn


def is_stock(module: nn.Module) -> bool:
    """Whether its `forward` is torch's own."""
    author = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return author.__module__.startswith("torch.")


def library_of(code: Any) -> str | None:
    """The installed package that defines a class or function, or None for the user's own."""
    path = getattr(inspect.getmodule(code), "__file__", None) or ""
    installed = {"site-packages", "dist-packages"} & set(Path(path).parts)
    return code.__module__.partition(".")[0] if installed else None


def location(function: Any) -> str:
    """Such as "Block.forward, model.py:41", or "Block.forward, in the library timm"."""
    function = inspect.unwrap(function)
    name = getattr(function, "__qualname__", "").rpartition("<locals>.")[2]
    if library := library_of(function):
        return f"{name}, in the library {library}"
    try:
        return (
            f"{name}, {Path(inspect.getfile(function)).name}:{inspect.getsourcelines(function)[1]}"
        )
    except (OSError, TypeError):  # typed at a prompt, or compiled
        return name
