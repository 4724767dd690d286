"""Start a run, or continue one."""

import copy
import dataclasses
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from lightning.pytorch import Callback

from heldout.config.schema import Recipe
from heldout.data.datamodule import Data
from heldout.data.prepare import DataCache, Prepared
from heldout.errors import UserError
from heldout.files import Place
from heldout.probes.checks import cheap_checks
from heldout.reports import terminal
from heldout.runs import parts
from heldout.runs.fit import keys
from heldout.runs.fit.fitting import Fit, FitOptions
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.parts import starting_point
from heldout.runs.store import ancestry, checkpoints
from heldout.runs.store.folder import Run, require_empty
from heldout_callbacks import Finding
from heldout_callbacks.findings import Reporter
from heldout_callbacks.ledger import project_root

PATH_KEYS = "dir|path|(?<!pro)file|^name$|^version$"  # of loggers, profilers and checkpoints


def train(
    recipe: Recipe,
    out: Place | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    guards: bool = True,
    cache: DataCache | None = None,
    on_created: Callable[[Run], None] | None = None,
) -> Run:
    """Train into the folder `out`, or into a new one under the project's runs/.

    `cache` holds data that was read and checked for another run. For the rest, see `FitOptions`.
    """
    root, cache = project_root(), cache or DataCache()
    if out is not None:
        require_empty(Path(out))
    with no_chatter():
        keys.refuse_idle(recipe)
        weights, fitted = starting_point(recipe)
        data = parts.new_data(recipe, root, fitted, cache)
        findings = []
        if isinstance(data, Data):
            keys.refuse_idle(recipe, data.prepared)
            recipe = copy.copy(recipe)
            recipe.data = data.prepared.settings
            findings = _checked(recipe, data.prepared, cache)
        fit = Fit(recipe, root, data, findings, FitOptions(callbacks, quiet, guards, on_created))
        parts.load_start(fit.module, recipe, weights)
        return fit.start(None if out is None else Path(out))


def resume(
    path: Place,
    overrides: Mapping[str, Any] | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    guards: bool = True,
) -> Run:
    """Continue an unfinished run in its folder. `overrides` may move it to other devices."""
    run = Run.open(path, begun=False)
    summary = run.summary if run.has_begun else {}
    if summary.get("status") == "finished":
        if not quiet:
            terminal.say(f"{run} has finished: there is nothing to resume.")
        return run
    recipe = to_train_again(run, overrides or {})
    findings = [Finding(**f) for f in summary.get("findings", ()) if f["severity"] != "error"]
    with no_chatter():
        shape = weights = None
        if run.last.exists():
            shape = checkpoints.read(run.last)["heldout"]["shape"]
            data = parts.data_of(run, recipe)
        else:  # it stopped before it had saved anything to continue from
            weights, fitted = starting_point(recipe)
            data = parts.new_data(recipe, run.root, fitted)
            if isinstance(data, Data) and not run.has_begun:
                findings = _checked(recipe, data.prepared, DataCache())
            elif isinstance(data, Data) and not _same_rows(data.prepared.splits, run.splits):
                raise UserError(f"the data has changed since {run} began.\n  Train a new run.")
        fit = Fit(recipe, run.root, data, findings, FitOptions(callbacks, quiet, guards), shape)
        parts.load_start(fit.module, recipe, weights)
        return fit.resume(run)


def _checked(recipe: Recipe, prepared: Prepared, cache: DataCache) -> list[Finding]:
    """Check the data, and return the warnings and notes. Raises GuardError at the first error."""
    reporter = Reporter(recipe.allow)
    reporter.report_each([*prepared.findings, *ancestry.check(recipe, prepared)])
    if cache.checks is None:  # they fit probe models, which a study pays for once
        cache.checks = cheap_checks(prepared)
    reporter.report_each(cache.checks)
    return reporter.findings


def to_train_again(run: Run, overrides: Mapping[str, Any]) -> Recipe:
    """The run's recipe, with any log or file outside the project sent to the run folder instead."""
    recipe = run.relocated(overrides)
    return dataclasses.replace(recipe, trainer=_contained(recipe.trainer, run))


def _contained(value: Any, run: Run, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _contained(part, run, name) for name, part in value.items()}
    if isinstance(value, list):
        return [_contained(part, run, key) for part in value]
    if not (isinstance(value, str) and re.search(PATH_KEYS, key)) or key == "class_path":
        return value
    path = Path(value).expanduser()
    inside = any(path.resolve().is_relative_to(home) for home in (run.root, run.path.resolve()))
    if inside and ".." not in path.parts and "://" not in value:
        return value
    name = path.name.strip(".") or "logs"
    moved = str(run.path / name) if re.search("dir|path", key) else name
    warnings.warn(f"{key}={value} lies outside this project, so {moved} is used.", stacklevel=1)
    return moved


def _same_rows(now: pa.Table, then: pa.Table) -> bool:
    return all(now[column].equals(then[column]) for column in ("checksum", "split"))
