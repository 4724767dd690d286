"""A run as `compare` sees it, whether it comes from a folder or from W&B."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heldout import recipe as recipes
from heldout.errors import UserError
from heldout.files import Place
from heldout.runs.store.folder import Run
from heldout_callbacks import ledger


@dataclass
class RunRecord:
    name: str
    place: str  # its folder, or its address in W&B
    config: dict[str, Any]  # by dotted key, such as "model.width"
    summary: dict[str, Any]  # as in summary.json, though any key may be missing
    history: Callable[[], list[dict[str, float]]]  # read only for the runs that are drawn

    def scores(self, split: str) -> dict[str, Any]:
        return self.summary.get(split) or {}


def from_folders(paths: Iterable[Place]) -> list[RunRecord]:
    """Read these runs. A folder that is not a run, such as runs/, stands for all the runs in it."""
    runs: dict[Path, Run] = {}
    for path in paths:
        within = [] if Run(Path(path)).has_begun or not os.fspath(path) else _within(Path(path))
        for run in within or [Run.open(path)]:
            runs.setdefault(run.path.resolve(), run)
    if not runs:
        raise UserError("there are no runs to compare.\n  Name their folders, or use --wandb.")
    # Each is named by as few of its last folders as tell all the runs apart.
    depth = 1
    while len({path.parts[-depth:] for path in runs}) < len(runs):
        depth += 1
    return [_record(run, str(Path(*path.parts[-depth:]))) for path, run in runs.items()]


def _within(folder: Path) -> list[Run]:
    """The runs in `folder`: a baseline first, then those with the commonest validation rows.

    A search's trials come last, since they are scored on other rows.
    """
    runs = [Run(file.parent) for file in sorted(folder.rglob("recipe.yaml"))]
    rows = {run: run.summary.get("val_fingerprint") for run in runs if run.has_begun}
    counts = Counter(rows.values())

    def order(run: Run) -> tuple[bool, bool, int]:
        is_trial = run.path.parent.parent.name == "trials"
        return is_trial, run.path.parent != folder / "baseline", -counts[rows[run]]

    return sorted(rows, key=order)


def _record(run: Run, name: str) -> RunRecord:
    summary = run.summary
    if summary.get("test_set"):
        try:  # other runs may have scored this test set since this summary was written
            looks = ledger.count_looks(summary["test_set"], ledger.ledger_path(run.root))
        except ledger.LedgerError as error:
            raise UserError(str(error)) from None
        summary["looks"] = max(looks, summary["looks"])
    return RunRecord(name, str(run), _config(run), summary, lambda: run.history)


def _config(run: Run) -> dict[str, Any]:
    """The run's settings by dotted key, less those that its own module or data module replaces."""
    recipe, used = run.recipe, run.keys
    replaceable = ("optimizer.", "data.") if recipe.datamodule else ("optimizer.",)
    flat = recipes.flat(recipe)
    return {k: value for k, value in flat.items() if k in used or not k.startswith(replaceable)}
