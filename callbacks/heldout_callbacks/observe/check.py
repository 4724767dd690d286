"""The base of every check: a callback that works alone or inside `Guards`."""

import contextlib
import functools
import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from lightning.pytorch import Callback
from lightning_utilities.core import rank_zero

from heldout_callbacks.findings import Finding, Reporter

OlderCallback: Any = object
with contextlib.suppress(ImportError):
    # The same code under its older name, whose Trainer accepts only its own Callback class.
    OlderCallback = importlib.import_module("pytorch_lightning").Callback

# Importing either package sends the messages of both to its own logger. Give them back to the
# one that the program imported first, which is the one whose logger it has configured.
_first = next(n for n in list(sys.modules) if n in ("lightning.pytorch", "pytorch_lightning"))
rank_zero.log = logging.getLogger(f"{_first}.utilities.rank_zero")

HOOKS = ("setup", "teardown", *(name for name in vars(Callback) if name.startswith("on_")))
# How a program is wired shows in its first passes over the data. Later ones get cheap checks.
EARLY_PASSES = 4


class Check(Callback, OlderCallback):
    """Public attributes are settings and results. Private ones are set up by `_reset`."""

    # A failure in an observer's hook is listed under `not_checked`, and the run goes on.
    # A callback that acts on the run sets this to False: its failures must be heard.
    observer: ClassVar[bool] = True
    # The ids that it can report in any fit, and those that need a validation loop.
    fit_checks: ClassVar[tuple[str, ...]] = ()
    validation_checks: ClassVar[tuple[str, ...]] = ()

    # Set as a batch starts by a check that needs its end. `Guards` skips that hook otherwise.
    _awaits_batch_end = False

    def __init__(self, allow: Iterable[str] = ()) -> None:
        self.reporter = Reporter(allow)
        self._reset()

    def _reset(self) -> None:
        """Forget what was seen of any run."""

    def __init_subclass__(cls, tests_too: bool = False) -> None:
        """With `tests_too`, each validation hook also serves as the matching test hook."""
        for name, hook in list(vars(cls).items()) if tests_too else ():
            if name.startswith("on_validation_"):
                setattr(cls, name.replace("validation", "test"), hook)
        if cls.observer:
            for name in vars(cls).keys() & HOOKS:
                setattr(cls, name, _shielded(vars(cls)[name]))

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, and no data or model: libraries save callbacks and load them safely."""
        state = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in vars(self).items()
            if not name.startswith("_") and name not in (*HOOKS, "log", "log_dict")
        }
        return state | {"reporter": self.reporter.state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, reporter=Reporter.from_state(state["reporter"]))
        self._reset()

    @property
    def findings(self) -> list[Finding]:
        """Every finding so far that was not waived, those of this object's copies included."""
        return self.reporter.findings

    @property
    def not_checked(self) -> dict[str, str]:
        """The checks that could not run, each with the reason."""
        return self.reporter.not_checked


def _shielded(hook: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(hook)
    def shielded(self: Check, *args: Any, **kwargs: Any) -> None:
        try:
            hook(self, *args, **kwargs)
        except Exception:
            # Entered only on failure: a context manager costs too much at every step.
            covers = self.fit_checks + self.validation_checks
            with self.reporter.attempt(type(self).__name__, covers):
                raise

    return shielded
