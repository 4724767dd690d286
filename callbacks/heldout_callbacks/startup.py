"""How the guards get into the processes of a script that `heldout check` runs.

The command adds a folder to the PYTHONPATH of the script alone, so that the script's child
processes get the guards and no other program does. Lightning finds an entry point in it, and
Python finds a `sitecustomize` that waits for torch to be imported.
"""

import atexit
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from multiprocessing import util
from pathlib import Path
from typing import Any

from heldout_callbacks import journal
from heldout_callbacks.findings import Reporter

_SITECUSTOMIZE = """\
import importlib.machinery, importlib.util, os, sys
here = os.path.dirname(__file__)
theirs = importlib.machinery.PathFinder.find_spec(__name__, [p for p in sys.path if p != here])
if theirs:  # the one that this file hides
    theirs.loader.exec_module(importlib.util.module_from_spec(theirs))
if importlib.util.find_spec("heldout_callbacks"):  # a child process may be another Python
    from heldout_callbacks import startup
    sys.meta_path.insert(0, startup.AfterTorch())
"""
_made: list[Any] = []


def write_folder(folder: Path) -> None:
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    metadata = folder / "heldout_check-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: heldout-check\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "".join(
            f"[{package}.callbacks_factory]\nguards = {__name__}:guards_for_trainer\n"
            for package in ("lightning.pytorch", "pytorch_lightning")
        )
    )


def guards_for_trainer() -> list[Any]:
    """Lightning's entry point. Trainers share a `Guards`, as one may test what another fitted."""
    from heldout_callbacks.guards import Guards

    if not journal.is_open():
        return []
    if all(guards.is_running for guards in _made):  # none yet, or a Trainer within another's hook
        _made.append(Guards(unlock_test=True, allow=json.loads(os.environ[journal.ALLOW])))
    return [next(guards for guards in _made if not guards.is_running)]


def watch_loops() -> Any:
    """Watch the process's training loops outside Lightning, until the result is closed."""
    from heldout_callbacks.checks import checks_of_any_loop
    from heldout_callbacks.observe import patches
    from heldout_callbacks.observe.loop import LoopObserver

    reporter = Reporter(json.loads(os.environ[journal.ALLOW]))
    return patches.install(LoopObserver(checks_of_any_loop, reporter))


class AfterTorch:
    """An import finder that finds nothing itself, and calls `watch_loops` once torch has loaded."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self not in sys.meta_path or not journal.is_open():
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # a library may only be asking whether torch is there
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_watch(module: Any) -> None:
            load(module)
            sys.meta_path.remove(self)
            watching = watch_loops()
            atexit.register(watching.close)
            # A forked child skips atexit, and runs multiprocessing's finalizers instead.
            util.register_after_fork(watching, _close_at_childs_exit)

        spec.loader.exec_module = load_and_watch
        return spec


def _close_at_childs_exit(watching: Any) -> None:
    util.Finalize(None, watching.close, exitpriority=0)
