"""The default scores of each task."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Accuracy, F1Score, MeanAbsoluteError, MeanSquaredError, Metric, R2Score
from torchmetrics.functional.classification import binary_auroc
from torchmetrics.utilities import dim_zero_cat

from heldout.task import Task


class AUROC(Metric):
    """The mean over the labels that have both positive and negative rows.

    torchmetrics counts the others as 0, so one rare class missing from a split lowers the score.
    """

    higher_is_better = True

    probabilities: list[Tensor]
    targets: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("probabilities", [], "cat")
        self.add_state("targets", [], "cat")

    def update(self, probabilities: Tensor, target: Tensor) -> None:
        if target.ndim < probabilities.ndim:  # each class against the rest
            target = F.one_hot(target, probabilities.shape[1])
        self.probabilities.append(probabilities.reshape(len(target), -1))
        self.targets.append(target.reshape(len(target), -1))

    def compute(self) -> Tensor:
        probabilities, targets = dim_zero_cat(self.probabilities).T, dim_zero_cat(self.targets).T
        mixed = (targets.amin(1) < targets.amax(1)).nonzero().flatten().tolist()
        each = [binary_auroc(probabilities[i], targets[i], validate_args=False) for i in mixed]
        return torch.stack(each).mean() if each else probabilities.new_tensor(torch.nan)


def default_metrics(task: Task) -> dict[str, Metric]:
    n = task.outputs
    if task.kind == "regression":
        return {
            "rmse": MeanSquaredError(squared=False),
            "mae": MeanAbsoluteError(),
            "r2": R2Score(),
        }
    labels: dict[str, Any] = {"num_classes": n, "num_labels": n, "validate_args": False}
    return {
        "accuracy": Accuracy(task.kind, average="micro", **labels),
        "f1": F1Score(task.kind, average="macro", **labels),
        "auroc": AUROC(),
    }


def compute(metrics: Mapping[str, Metric], prediction: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Each metric over exactly these rows."""
    scores = {}
    for name, metric in metrics.items():
        # Every process already holds all the rows.
        metric.distributed_available_fn = lambda: False
        metric.to(prediction.device).set_dtype(prediction.dtype).reset()
        metric.update(prediction, truth)
        scores[name] = metric.compute()
    return scores
