"""A run as `compare` sees it, whether it comes from a folder or from W&B."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from heldout import recipe as recipes
from heldout.errors import UserError
from heldout.files import Place
from heldout.runs.store.folder import Run
from heldout_callbacks import ledger


@dataclass
class Record:
    name: str
    place: str  # its folder, or its address in W&B
    config: dict[str, Any]  # flat
    summary: dict[str, Any]  # as in summary.json, though any key may be missing
    history: Callable[[], list[dict[str, float]]]  # read only for the runs that are drawn

    def scores(self, split: str) -> dict[str, Any]:
        return self.summary.get(split) or {}


def from_folders(paths: Iterable[Place]) -> list[Record]:
    """A folder that is no run, such as runs/ or a study's, stands for all the runs within it."""
    runs: dict[Path, Run] = {}
    for path in paths:
        is_run = Run(Path(path)).has_begun or not os.fspath(path)
        for run in (not is_run and _within(Path(path))) or [Run.open(path)]:
            runs.setdefault(run.path.resolve(), run)
    if not runs:
        raise UserError("there are no runs to compare.\n  Name their folders, or use --wandb.")
    # Each is named by as few of its last folders as tell all the runs apart.
    depth = next(n for n in count(1) if len({path.parts[-n:] for path in runs}) == len(runs))
    return [_record(run, str(Path(*path.parts[-depth:]))) for path, run in runs.items()]


def _within(folder: Path) -> list[Run]:
    """The others are set against the first, so that is a baseline, or has the commonest rows."""
    runs = [Run(file.parent) for file in sorted(folder.rglob("recipe.yaml"))]
    rows = {r: r.summary.get("val_fingerprint") for r in runs if r.has_begun}
    counts = Counter(rows.values())
    return sorted(
        rows, key=lambda run: (run.path.parent != folder / "baseline", -counts[rows[run]])
    )


def _record(run: Run, name: str) -> Record:
    summary = run.summary
    if summary.get("test_set"):
        try:  # other runs may have looked since this one's summary was written
            looks = ledger.count_looks(summary["test_set"], ledger.ledger_path(run.root))
        except ledger.LedgerError as error:
            raise UserError(str(error)) from None
        summary["looks"] = max(looks, summary["looks"])
    config = recipes.flat(run.recipe)  # an older run's has today's keys too
    return Record(name, str(run), config, summary, lambda: run.history)
