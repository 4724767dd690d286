"""The command to give next, for each cause."""

import json
import shlex
from pathlib import Path
from typing import Any

from heldout.analysis.evaluate.causes import Cause
from heldout.analysis.evaluate.new_rows import NewRows
from heldout.runs.store.folder import Run
from heldout_callbacks.findings import listed

HOLDS_THE_OLD = 0.9  # a file with this share of the run's training rows is the old file, extended


def next_step(cause: Cause, run: Run, source: str | None, new: NewRows, is_worse: bool) -> str:
    """A shell command, with a comment if something must be done first.

    `source` is None for a table in memory.
    """
    if source is None:
        command = next_step(cause, run, "INPUT", new, is_worse)
        return command + ("; " if "  # " in command else "  # ") + "INPUT is the table as a file"
    both = shlex.join([str(run), source])
    if cause.cause == "broken_input":
        return f"heldout evaluate {both}  # after mending {listed(cause.columns)} in that file"
    if new.labelled is None:
        return f"heldout evaluate {both}  # after labelling a few hundred of its rows"
    if not is_worse and cause.cause != "concept_shift":
        return f"heldout predict {both} --out predictions.csv  # no score is clearly worse"
    return _retraining(run, source, new)


def _retraining(run: Run, source: str, new: NewRows) -> str:
    """The command that trains on the old rows and the new, so that neither kind is forgotten."""
    settings = new.settings
    words = ["heldout", "train", str(run.path / "recipe.yaml")]
    if settings.validation == "train":  # a refit
        words.append("--data.validation=held_out")
    trained = run.summary["rows"].get("train", 0)
    if new.left_out.get("train", 0) >= HOLDS_THE_OLD * trained:
        return shlex.join([*words, f"--data.source={source}"])
    if isinstance(settings.source, dict) or settings.split or new.left_out:
        return shlex.join(words) + "  # after adding the new rows to its training data"
    earlier = settings.source if isinstance(settings.source, list) else [settings.source]
    sources = json.dumps([*map(_from_here, earlier), source], ensure_ascii=False)
    return shlex.join([*words, f"--data.source={sources}"])


def _from_here(source: Any) -> str:
    path = Path(source)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else source
