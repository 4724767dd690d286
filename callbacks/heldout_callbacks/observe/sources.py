"""Who wrote a class or function, and where, for findings that point at code."""

import functools
import sys
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

_NEVER_BLAMED = ("torch", "heldout_callbacks")
# These count as libraries even where they run from their source.
_ALWAYS_LIBRARIES = (*_NEVER_BLAMED, "lightning", "pytorch_lightning")


class Line(NamedTuple):
    """A line of a function, printed as in "Block.forward, model.py:41"."""

    code: CodeType
    number: int

    def __str__(self) -> str:
        function = self.code.co_qualname.rpartition("<locals>.")[2]
        return f"{function}, {Path(self.code.co_filename).name}:{self.number}"


def calling_line() -> Line | None:
    """The innermost running line that is neither torch's nor the guards' own."""
    frame: Any = sys._getframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _NEVER_BLAMED:
            return Line(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return None


def is_stock(module: nn.Module) -> bool:
    """Whether its `forward` is torch's own."""
    author = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return author.__module__.startswith("torch.")


def library_of(code: Any) -> str | None:
    """The installed or standard package of a class or function, or None for the user's own."""
    return library_named(code.__module__ or "")


@functools.cache
def library_named(module_name: str) -> str | None:
    """As `library_of`, from the name of a Python module."""
    package = module_name.partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    installed = {"site-packages", "dist-packages"} & set(Path(path).parts)
    if installed or package in sys.stdlib_module_names or package in _ALWAYS_LIBRARIES:
        return package
    return None
