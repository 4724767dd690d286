"""The base of every check: a callback that works alone or inside `Guards`."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from lightning.pytorch import Callback

from heldout_callbacks.findings import Finding, Reporter

HOOKS = ("setup", "teardown", *(name for name in vars(Callback) if name.startswith("on_")))
# How a program is wired shows in its first passes over the data. Later ones get cheap checks.
EARLY_PASSES = 4


class Check(Callback):
    # A failure in an observer's hook is listed under `not_checked`, and the run goes on.
    # A callback that acts on the run sets this to False: its failures must be heard.
    observer: ClassVar[bool] = True

    def __init__(self, allow: Iterable[str] = ()) -> None:
        self.reporter = Reporter(allow)
        # `pytorch_lightning` is the same code under its older name, and its Trainer accepts
        # only subclasses of its own Callback. It is not imported for those who don't use it.
        older = getattr(sys.modules.get("pytorch_lightning"), "Callback", Callback)
        if not isinstance(self, older):
            Check.__bases__ += (older,)

    def __init_subclass__(cls, tests_too: bool = False) -> None:
        """With `tests_too`, each validation hook also serves as the matching test hook."""
        for name, hook in list(vars(cls).items()) if tests_too else ():
            if name.startswith("on_validation_"):
                setattr(cls, name.replace("validation", "test"), hook)
        if cls.observer:
            for name in vars(cls).keys() & HOOKS:
                setattr(cls, name, _shielded(vars(cls)[name]))

    @property
    def findings(self) -> list[Finding]:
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
            with self.reporter.attempt(type(self).__name__):
                raise

    return shielded
