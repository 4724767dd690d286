"""A model's results on each row, in one form for `heldout.Module` and any other LightningModule."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from heldout.scoring import stats
from heldout.scoring.metrics import Score, mean
from heldout.steps import row_losses, widened
from heldout.task import Task

RESAMPLED_ROWS = 20_000  # at least, where repeated rows stand in for fractional weights


@runtime_checkable
class Supervised(Protocol):
    """A module whose outputs heldout can score itself, such as a `heldout.Module`."""

    task: Task

    def evaluate(self, inputs: Any) -> Tensor: ...

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor: ...

    def prediction(self, outputs: Tensor) -> Tensor: ...

    def metrics(self) -> dict[str, Any]: ...


@dataclass
class RowResults:
    """The results of some rows, from which a score is computed under any weighting of them.

    A `Supervised` module gives `outputs`. Any module can give `row_scores`: for each score, a value
    for each row, whose weighted mean is that score. They are the losses and scores that its step
    returned or, for a score that it only logs, the value of the row's block.
    """

    groups: np.ndarray  # equal for rows that are resampled together
    in_time: bool = False  # whether the groups are successive periods
    row_scores: dict[str, np.ndarray] = field(default_factory=dict)
    module: Any = field(default=None, repr=False)  # in eval mode, whenever a score is asked for
    outputs: Any = None  # these two are tensors as in a batch, and on the module's device
    target: Any = None
    weights: np.ndarray | None = None  # data.weight, times the tokens or pixels of each row

    def __len__(self) -> int:
        return len(self.groups)

    def take(self, rows: np.ndarray) -> "RowResults":
        """The results of these rows alone, in this order."""
        parts = {name: getattr(self, name) for name in ("groups", "outputs", "target", "weights")}
        kept = {name: part[rows] for name, part in parts.items() if part is not None}
        row_scores = {name: values[rows] for name, values in self.row_scores.items()}
        return replace(self, **kept, row_scores=row_scores)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return {} if self.outputs is None else self.module.metrics()

    @property
    def names(self) -> list[str]:
        own = [] if self.outputs is None else ["loss", *self.metrics]
        return list(dict.fromkeys([*own, *self.row_scores]))

    @cached_property
    def scores(self) -> dict[str, float]:
        return {name: self.value(name) for name in self.names}

    @cached_property
    @torch.no_grad()
    def predictions(self) -> Any:
        """Probabilities, or values in the target's units, in float64. None without outputs."""
        outputs = self.outputs
        if outputs is None:
            return None
        wide = widened(outputs)
        is_one_answer = outputs.stride(0) == 0  # as the trivial model's
        if wide.shape[1:] == (1,) or is_one_answer:
            # torch's sigmoid rounds by a row's position, and equal outputs must tie.
            _, first, place = np.unique(wide.flatten(1)[:, 0].cpu().numpy(), True, True)
            return self.module.prediction(wide[torch.from_numpy(first)]).cpu().numpy()[place]
        return self.module.prediction(wide).cpu().numpy()

    @cached_property
    def targets(self) -> Any:
        """Class indices, rows of 0 and 1, or values in the target's units."""
        return None if self.target is None else self.module.task.truth(self.target.cpu()).numpy()

    @cached_property
    @torch.no_grad()
    def losses(self) -> Any:
        """Each row's loss. None for a module that neither returns nor logs one."""
        if "loss" in self.row_scores or self.outputs is None or self.target is None:
            return self.row_scores.get("loss")
        return row_losses(self.module.loss, self.outputs, self.target).cpu().double().numpy()

    def value(self, name: str) -> float:
        """One score over all the rows at once, so that batch sizes cannot matter."""
        if name == "loss" and name not in self.row_scores and self.weights is None:
            return self._on_rows(name, slice(None))
        return float(self.score(name, np.ones((1, len(self))))[0])

    def score(self, name: str, weights: np.ndarray) -> np.ndarray:
        """One score for each draw of `weights`, which is shaped (draws, rows) or is one mask."""
        weights = np.atleast_2d(weights) * (1.0 if self.weights is None else self.weights)
        if name in self.row_scores:
            return mean(self.row_scores[name], weights)
        metric = self.metrics.get(name)
        if isinstance(metric, Score):
            return metric.function(self.predictions, self.targets, weights)
        if name == "loss" and (self.weights is not None or self._loss_is_a_mean):
            return mean(self.losses, weights)
        return np.array([self._on_rows(name, _repeated(draw)) for draw in weights])

    def estimate(self, name: str) -> stats.Estimate:
        """A score with its standard error."""
        return stats.estimate(lambda weights: self.score(name, weights), self.groups, self.in_time)

    @cached_property
    def _loss_is_a_mean(self) -> bool:
        """Whether the loss is the mean of the rows' own. Under class weights it is not."""
        return bool(np.isclose(np.mean(self.losses), self.value("loss"), rtol=1e-3))

    @torch.no_grad()
    def _on_rows(self, name: str, rows: Any) -> float:
        if name == "loss":
            return float(self.module.loss(self.outputs[rows], self.target[rows]))
        prediction, truth = (torch.from_numpy(x[rows]) for x in (self.predictions, self.targets))
        metric = self.metrics[name].cpu().set_dtype(torch.float64)
        metric.distributed_available_fn = lambda: False  # every process holds all the rows
        metric.reset()
        metric.update(prediction, truth)
        return float(metric.compute())


def _repeated(weights: np.ndarray) -> np.ndarray:
    """Each row as often as its weight says, for a score that takes no weights."""
    if (weights % 1).any():
        weights = weights * max(len(weights), RESAMPLED_ROWS) / weights.sum()
    counts = np.diff(np.rint(np.cumsum(weights)), prepend=0).astype(np.int64)
    return np.repeat(np.arange(len(weights)), counts)
