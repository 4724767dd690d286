"""A finished binary run's threshold: choose it, store it, and score by it."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from heldout.files import writing
from heldout.runs.reloaded import ReloadedRun
from heldout.runs.store import checkpoints
from heldout.scoring import stats, threshold
from heldout.scoring.loop import run_pass
from heldout.scoring.metrics import Score, default_metrics
from heldout.scoring.results import RowResults

DECIDED_SCORES = ("accuracy", "f1")  # the built-in scores that depend on the threshold


def set_threshold(summary: dict[str, Any], trained: ReloadedRun, val: RowResults) -> RowResults:
    """Choose the threshold on `val`, and bring the summary's scores and findings up to date.

    Returns the validation results to report. An aim such as `f1` or `recall=0.9` can overfit the
    labels, so each row is then scored with a threshold that was chosen on the other folds.
    """
    if val.targets is None or val.predictions.shape != val.targets.shape:
        return val
    aim: Any = trained.recipe.threshold
    rows = val.predictions, val.targets, np.ones(len(val)) if val.weights is None else val.weights
    value = threshold.choose(aim, *rows) if isinstance(aim, str) else aim
    store_threshold(summary, trained, value)
    by_row = value
    if isinstance(aim, str) and aim != "auto":
        by_row = threshold.cross_fitted(aim, *rows, stats.blocks(val.groups))
        finding = threshold.support(aim, value, *rows)
        if finding and not finding.waived_by(trained.recipe.allow):
            summary["findings"].append(asdict(finding))
    return _score_again(summary, trained, val, by_row)


def store_threshold(summary: dict[str, Any], trained: ReloadedRun, value: float) -> None:
    """Put it in the summary, and in best.ckpt so that every way of loading the model gets it."""
    summary["threshold"] = {"value": value, "aim": trained.recipe.threshold}
    module: Any = trained.module
    module.task = replace(module.task, threshold=value)
    checkpoint = checkpoints.read(trained.run.best)
    checkpoint["heldout"]["shape"]["task"]["threshold"] = value
    with writing(trained.run.best) as file:
        torch.save(checkpoint, file)


def _score_again(
    summary: dict[str, Any], trained: ReloadedRun, val: RowResults, by_row: Any
) -> RowResults:
    """Recompute the built-in `DECIDED_SCORES` at the threshold `by_row`. The fit used 0.5."""
    module: Any = trained.module
    for cached in ("metrics", "scores"):
        vars(val).pop(cached, None)
    names = [
        name
        for name in DECIDED_SCORES
        if isinstance(val.metrics.get(name), Score) and name not in val.row_scores
    ]
    reported, metrics = replace(val), default_metrics(replace(module.task, threshold=by_row))
    for name in names:
        reported.metrics[name] = metrics[name]
        summary["val"][name] = reported.value(name)
    matched = [name for name in names if name in summary["train"]]
    if matched:
        train: Any = run_pass(module, trained.matched())[0]
        for name in matched:
            summary["train"][name] = train.value(name)
            summary["gap"][name] = summary["val"][name] - summary["train"][name]
    return reported
