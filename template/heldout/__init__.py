"""A PyTorch Lightning template whose validation scores you can believe.

Each verb of the command line is a function here. Torch is imported when one is first called.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from heldout.api import (
    audit,
    compare,
    diagnose,
    evaluate,
    export,
    final,
    load,
    predict,
    refit,
    resume,
    study,
    train,
    tune,
)
from heldout.errors import UserError

if TYPE_CHECKING:
    from heldout.module import Module
    from heldout.runs.predict import Predictor
    from heldout.task import Task

__all__ = [
    "Module",
    "Predictor",
    "Task",
    "UserError",
    "audit",
    "compare",
    "diagnose",
    "evaluate",
    "export",
    "final",
    "load",
    "predict",
    "refit",
    "resume",
    "study",
    "train",
    "tune",
]


def __getattr__(name: str) -> Any:
    homes = {"Module": "module", "Task": "task", "Predictor": "runs.predict"}
    if name in homes:
        return getattr(import_module(f"heldout.{homes[name]}"), name)
    raise AttributeError(f"module 'heldout' has no attribute {name!r}")
