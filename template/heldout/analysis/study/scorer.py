"""The score by which a study judges its runs, taken in the worker that trained each."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from heldout.analysis.executors.jobs import Outcome
from heldout.analysis.study.crossfit import CrossFit, cross_fitted, pseudo_values
from heldout.config.schema import Recipe, StoppingSettings
from heldout.data.prepare import DataCache
from heldout.data.subsets import NoSubsets, Subsets, subsets_of
from heldout.errors import UserError, unknown
from heldout.runs import parts
from heldout.runs.fit import hardware
from heldout.runs.fit.devices import gpus_for
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.reloaded import ReloadedRun
from heldout.runs.store import checkpoints
from heldout.runs.store.folder import Run
from heldout.scoring.loop import score_name
from heldout.scoring.results import RowResults
from heldout_callbacks.selection.metric_names import direction


@dataclass
class RunScore:
    """One run's score, with a jackknife pseudo-value for each block of rows if those are known."""

    metric: str
    score: float
    gpus: int = 0
    pseudo_values: np.ndarray | None = None
    rows: str | None = None  # equal for runs that were scored on the same rows
    in_time: bool = False
    weights: str | None = None  # equal for runs that weigh those rows alike, as by their tokens


@dataclass
class Scorer:
    """Scores a run on its fold if it has one, else on its validation rows.

    A user's own module names its scores only as it runs, so `settle` fills in what is None.
    """

    metric: str | None
    higher_is_better: bool | None
    stopping: StoppingSettings

    def __call__(self, run: Run, cache: DataCache) -> RunScore:
        recipe, summary = run.relocated({}), run.summary
        metric = self.metric or self._usual_metric(summary)
        if metric not in summary["val"]:
            raise unknown("validation score", metric, summary["val"])
        with no_chatter():
            gpus = hardware.processes(recipe) if gpus_for(recipe) else 0
            results, rows = (_fold if recipe.data.folds else _validation)(run, recipe, cache)
        if results is None or metric not in results.names:
            score = summary["val"][metric]
            return RunScore(metric, np.nan if score is None else score, gpus)
        values = pseudo_values(results, metric, halved=not recipe.data.folds)
        score = values.mean() if np.isfinite(values).all() else results.value(metric)
        weights = None if results.weights is None else _digest(results.weights)
        rows = f"{rows} {len(values)}"
        return RunScore(metric, float(score), gpus, values, rows, results.in_time, weights)

    def _usual_metric(self, summary: dict[str, Any]) -> str:
        """The score for a user's module: the monitored one, else the first of known direction.

        A loss comes last, as the arms may not share one.
        """
        monitored = score_name(self.stopping.monitor or "")
        scores = [name for name in summary["val"] if "loss" not in name]
        if monitored in scores:
            return monitored
        return next((name for name in scores if direction(name)), summary["metric"])

    def settle(self, outcomes: Sequence[Outcome]) -> None:
        """Take the metric and its direction from the first runs, if they are not yet known."""
        scored = [each.measured.metric for each in outcomes if not each.error]
        self.metric = self.metric or next(iter(scored), None)
        if self.metric and scored and self.higher_is_better is None:
            monitored = score_name(self.stopping.monitor or "") == self.metric
            way = (self.stopping.mode if monitored else None) or direction(self.metric)
            if way is None:
                raise UserError(
                    f"it is not clear whether a higher {self.metric} is better.\n"
                    "  Choose another --metric, or monitor this one and set stopping.mode."
                )
            self.higher_is_better = way == "max"


def targets_hash(subsets: Subsets) -> str | None:
    """A hash of the last tensor of each validation batch, or None for a stream.

    That is usually the target. The inputs are left out, since an arm may change them.
    """
    digest = hashlib.sha256()
    try:
        for batch in subsets.loader("val"):
            tensors = [leaf for leaf in pytree.tree_leaves(batch) if torch.is_tensor(leaf)]
            if tensors:
                digest.update(tensors[-1].double().cpu().numpy().tobytes())
    except NoSubsets:
        return None
    return digest.hexdigest()


def _digest(weights: np.ndarray) -> str:
    """A hash of the weights that ignores their scale, which an arm's training rows may change."""
    return hashlib.sha256((weights / weights.max()).round(4).tobytes()).hexdigest()


def _fold(run: Run, recipe: Recipe, cache: DataCache) -> tuple[RowResults | None, str | None]:
    """The results on the run's fold, and what identifies those rows."""
    data = parts.set_up(recipe, parts.new_data(recipe, run.root, cache=cache))
    fitted = checkpoints.read(run.best)["heldout"]["fitted"]
    # The run may have other preprocessing than a new one would get. Then its data is read again.
    same = not fitted or repr(fitted) == repr(data.prepared.fitted)  # type: ignore[attr-defined]
    results = ReloadedRun(run, recipe, data if same else None).results("reserved")
    return results, targets_hash(subsets_of(data)) if recipe.datamodule else ""


def _validation(run: Run, recipe: Recipe, cache: DataCache) -> tuple[RowResults | None, str | None]:
    """The cross-fitted validation results, if there are any, and what identifies their rows."""
    state = checkpoints.read(run.last)["callbacks"].get(CrossFit.state_key)
    if not state or state["validations"] != len(run.history):
        return None, None
    results = cross_fitted(state, None if state["outputs"] is None else parts.load(run))
    if not recipe.datamodule:  # these rows were checked beforehand
        return results, ""
    # A user's data module may draw them from the seed.
    return results, targets_hash(subsets_of(parts.set_up(recipe, parts.new_data(recipe, run.root))))
