"""Score a run on rows that did not choose its epoch, and say how much that depends on the rows.

The best of many noisy epochs looks better than it is on the rows that chose it. So each half of
validation chooses an epoch, and is scored at the other half's.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from heldout.callbacks.evaluation import Evaluation
from heldout.scoring import stats
from heldout.scoring.loop import score_name
from heldout.scoring.results import RowResults
from heldout_callbacks import ValidationEarlyStopping

RANKING = ("auroc", "average_precision")  # scores that compare rows with one another


class CrossFit(Callback):
    """Keeps each validation row's result at the epoch that the other half of the rows prefers."""

    state_key = "Halves"  # as in the checkpoints of every release

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        try:
            results = Evaluation.of(trainer).results(trainer)
        except Exception:  # a stream, or hooks that run only in a fit. The study notes it.
            return
        self.state = self.state or _opening(results)
        if not self._are_same_rows(results):
            return  # the loader shuffles. The count of validations then falls short.
        self.state["validations"] += 1
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        stopper = [each for each in callbacks if isinstance(each, ValidationEarlyStopping)][-1]
        second = stats.second_half(self.state["blocks"].numpy())
        halves = np.stack([~second, second])
        monitored, losses = score_name(str(stopper.monitor)), np.full(2, np.nan)
        if second.any() and monitored in results.names:
            sign = -1 if stopper.mode == "max" else 1  # so that lower is better
            losses = sign * results.score(monitored, halves.astype(float))
        for half, loss in enumerate(losses):
            # A half that cannot be scored, having one class or no rows, follows the whole.
            is_best = stopper.improved if np.isnan(loss) else loss < self.state["best"][half]
            if is_best:
                self.state["best"][half] = float(np.fmin(loss, self.state["best"][half]))
                self._keep(results, torch.from_numpy(~halves[half]))

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict

    def _are_same_rows(self, results: RowResults) -> bool:
        """Whether the targets and weights come in the order of the first validation."""
        now = {"target": _copied(results.target), "weights": _copied(results.weights)}
        pairs = ((values, self.state.get(key)) for key, values in now.items())
        return all(a is None or b is None or torch.equal(a, b) for a, b in pairs)

    def _keep(self, results: RowResults, rows: torch.Tensor) -> None:
        if results.outputs is not None:
            self.state["outputs"][rows] = results.outputs.cpu()[rows]
        for name, kept in self.state.get("logged", {}).items():
            kept[rows] = torch.from_numpy(results.row_scores[name])[rows]


def cross_fitted(state: dict[str, Any], module: Any) -> RowResults:
    """Each row's result at the other half's epoch, from the `state` that `CrossFit` saved."""
    logged = {name: values.numpy() for name, values in state.get("logged", {}).items()}
    weights = None if state.get("weights") is None else state["weights"].numpy()
    groups, in_time = state["blocks"].numpy(), state.get("in_time", False)
    return RowResults(groups, in_time, logged, module, state["outputs"], state["target"], weights)


def _opening(results: RowResults) -> dict[str, Any]:
    """The callback's state at the first validation, in types that a checkpoint can hold."""
    return {
        **{key: _copied(getattr(results, key)) for key in ("outputs", "target", "weights")},
        "logged": {name: _copied(values) for name, values in results.row_scores.items()},
        "blocks": _copied(stats.blocks(results.groups, results.in_time).astype(np.int16)),
        "in_time": results.in_time,
        "best": [float("inf")] * 2,
        "validations": 0,
    }


def _copied(values: Any) -> torch.Tensor | None:
    return None if values is None else torch.as_tensor(values).to("cpu", copy=True)


def pseudo_values(results: RowResults, metric: str, halved: bool = False) -> np.ndarray:
    """The jackknife's pseudo-value of `metric` for each block of rows. Their mean is the score.

    `halved` says that the results are cross-fitted, so that the two halves come from two epochs.
    """
    blocks = stats.blocks(results.groups, results.in_time)
    second = stats.second_half(blocks)

    def within(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(weights), len(rows)))
        padded[:, rows] = weights
        return results.score(metric, padded)

    if halved and metric in RANKING and second.any():
        # Ranking one epoch's outputs against another's would count their shift as error.
        parts = ((rows, blocks[rows] - blocks[rows].min()) for rows in (~second, second))
        values = stats.joined([stats.jackknife(partial(within, rows), own) for rows, own in parts])
        if np.isfinite(values).all():
            return values
    return stats.jackknife(partial(results.score, metric), blocks)
