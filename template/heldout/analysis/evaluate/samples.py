"""Sets of rows with a model's outputs for them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from heldout.data.read.rows import Rows
from heldout.errors import UserError
from heldout.runs.predict import Predictor, in_batches
from heldout.scoring.metrics import default_metrics
from heldout.scoring.results import RowResults, Supervised
from heldout.steps import full_precision
from heldout.task import Task

# A change matters if it costs this share of the model's squared error, or of the error that the
# model removes if that is less. For a nearly perfect or nearly useless model one of those is near
# 0, so it counts as at least LEAST_STAKE of the trivial model's error.
MATERIAL_HARM, LEAST_STAKE = 0.1, 0.05

Scores = dict[str, float]


def scoring_module(predictor: Predictor) -> Any:
    """The run's module, which computes the outputs for rows and scores them."""
    module = predictor.module if predictor.net is None else _BuiltIn(predictor.net, predictor.task)
    if not isinstance(module, Supervised):
        raise UserError(
            f"{type(module).__name__} does not say how to score its outputs.\n"
            "  To evaluate a run, derive its module from heldout.Module."
        )
    return module


@dataclass(frozen=True)
class Sample:
    """Some rows, with the columns that are compared, their targets and a model's outputs."""

    module: Any
    encoder: Any
    table: pa.Table  # a table's features, or the numbers that describe pictures or texts
    groups: np.ndarray  # equal for rows that are not independent
    in_time: bool  # whether the groups are successive periods
    weights: np.ndarray
    targets: Any  # None without labels
    outputs: Any = None  # shaped (rows, outputs)

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def task(self) -> Task:
        return self.module.task

    @cached_property
    def results(self) -> RowResults:
        weights = None if (self.weights == 1).all() else self.weights
        results = RowResults(self.groups, self.in_time, module=self.module, weights=weights)
        if self.outputs is None or (self.targets is None and self.task.generative):
            return results
        device = next(self.module.parameters(), torch.zeros(())).device
        outputs = torch.tensor(self.outputs, device=device)
        if self.targets is None:
            return replace(results, outputs=outputs)
        target = torch.tensor(self.targets)
        if not self.task.labels:
            target = (target - self.task.mean) / self.task.scale
        target = (target.float() if target.ndim > 1 else target).to(device)
        step = self.task.row_results(outputs, target)
        if "losses" not in step:
            return replace(results, outputs=outputs, target=target)
        losses, sizes = (step[key].cpu().double().numpy() for key in ("losses", "weights"))
        return replace(results, row_scores={"loss": losses}, weights=self.weights * sizes)

    @property
    def predictions(self) -> Any:
        """Probabilities or values. None for a model that gives only each row's loss."""
        return self.results.predictions

    @property
    def scores(self) -> Scores:
        return self.results.scores

    @cached_property
    def residuals(self) -> np.ndarray:
        """Target less prediction, with a column for each class or label."""
        targets, predictions = self.targets, self.predictions
        if targets.ndim < predictions.ndim:
            targets = targets[:, None] == np.arange(predictions.shape[1])
        return (targets - predictions).reshape(len(self), -1)

    @cached_property
    def error(self) -> float:
        """The mean squared error. For classes, that is the Brier score."""
        return float(np.average(np.square(self.residuals).sum(1), weights=self.weights))

    @cached_property
    def trivial_error(self) -> float:
        """The mean squared error of always predicting these rows' mean."""
        truth = self.residuals + self.predictions.reshape(self.residuals.shape)
        deviations = truth - np.average(truth, 0, self.weights)
        return float(np.average(np.square(deviations).sum(1), weights=self.weights))

    @property
    def least_harm(self) -> float:
        """The least rise in the squared error that is worth reporting."""
        stake = min(self.error, self.trivial_error - self.error)
        return MATERIAL_HARM * max(stake, LEAST_STAKE * self.trivial_error, 1e-300)

    def take(self, index: np.ndarray) -> Self:
        arrays = {name: getattr(self, name) for name in ("groups", "weights", "outputs", "targets")}
        taken = {name: array[index] for name, array in arrays.items() if array is not None}
        table = self.table.take(index) if self.table.num_columns else self.table
        return replace(self, table=table, **taken)

    def weighted(self, weights: np.ndarray) -> Self:
        return replace(self, weights=weights)

    def without_labels(self) -> Self:
        """A copy without targets. Outputs that are losses go too, since they depend on them."""
        outputs = None if self.predictions is None else self.outputs
        return replace(self, outputs=outputs, targets=None)

    def answered(self, rows: Rows, index: np.ndarray) -> Self:
        """A copy with the model's outputs. `index` gives this sample's positions in `rows`."""
        outputs = in_batches(self.module.evaluate, self.module, self.encoder, rows, index)
        return replace(self, outputs=outputs.reshape(len(index), -1).cpu().float().numpy())

    def edited(self, columns: dict[str, Any]) -> Self:
        """A copy with these columns replaced, and with the model's outputs computed again."""
        table = self.table
        for name, column in columns.items():
            table = table.set_column(table.schema.get_field_index(name), name, column)
        rows = Rows(table, table.column_names, pa.table({"row": np.arange(len(self))}))
        return replace(self, table=table).answered(rows, np.arange(len(self)))


class _BuiltIn(nn.Module):
    """Scores as `heldout.Module` does, without the seconds that importing Lightning takes."""

    def __init__(self, net: nn.Module, task: Task) -> None:
        super().__init__()
        self.net, self.task = net, task
        self.loss, self.prediction = task.loss, task.prediction

    def evaluate(self, inputs: Tensor) -> Tensor:
        with full_precision(inputs.device):
            return self.net(inputs)

    def metrics(self) -> dict[str, Any]:
        return default_metrics(self.task)
