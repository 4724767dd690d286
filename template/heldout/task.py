"""What is being predicted: one class for each task, with its loss, predictions and scores."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from heldout.config.data import TaskKind
from heldout.errors import UserError, unknown

UNSEEN_COUNT = 0.5  # rows credited to a label that training lacks, so that its logit is finite


@dataclass(frozen=True)
class Task:
    """`Task(kind, ...)` gives an instance of that kind's class.

    Args:
        kind: "binary", "multiclass", "multilabel", "regression" or "sft".
        labels: The names of the classes, by index. A binary task's positive label is the second.
        mean: With `scale`, how a regression's targets were standardized: `(y - mean) / scale`.
        scale: See `mean`.
        threshold: The probability above which a label is predicted, in binary and multilabel tasks.

    Example:
        >>> Task("multiclass", ("cat", "dog", "fish")).outputs
        3
    """

    kind: TaskKind
    labels: tuple[str, ...] = ()
    mean: float = 0.0
    scale: float = 1.0
    threshold: float = 0.5

    metric: ClassVar[str]  # the score that headlines a run
    score_names: ClassVar[tuple[str, ...]]  # functions in heldout.scoring.metrics
    # A generative task's answer is text. It has a loss for each row, but no prediction to score,
    # and the model to beat is the pretrained one.
    generative: ClassVar[bool] = False

    def __new__(cls, kind: str = "", *_: Any, **__: Any) -> "Task":
        if cls is Task and kind not in TASKS:
            raise unknown("task", kind, TASKS)
        return object.__new__(TASKS[kind] if cls is Task else cls)

    def __str__(self) -> str:
        return f"{self.kind} ({len(self.labels)} labels)"

    @property
    def outputs(self) -> int:
        """The width of the network's last layer."""
        return len(self.labels)

    def loss(self, outputs: Tensor, target: Tensor, smoothing: float = 0.0) -> Tensor:
        """A batch's mean loss. Raises UserError if the outputs have the wrong shape."""
        rows, width = len(target), self.outputs
        if outputs.shape != (rows, width) and not (width == 1 and outputs.numel() == rows):
            raise UserError(
                f"the network returned shape {tuple(outputs.shape)}, but this {self.kind} "
                f"task needs {(rows, width)}.\n  Size its last layer by an argument `outputs`."
            )
        return self._loss(outputs, target, smoothing)

    def _loss(self, outputs: Tensor, target: Tensor, smoothing: float) -> Tensor:
        raise NotImplementedError

    def row_results(self, outputs: Tensor, target: Tensor) -> dict[str, Tensor]:
        """What a validation or test step returns for a batch."""
        return {"outputs": outputs, "target": target}

    def prediction(self, outputs: Tensor) -> Tensor:
        """Probabilities, or values in the target's units."""
        raise NotImplementedError

    def truth(self, target: Tensor) -> Tensor:
        """A batch's target in the form that metrics take: integers, or values in its own units."""
        return target.flatten().long()

    def trivial(self, target: Tensor, weights: Tensor) -> Tensor:
        """The outputs of the best model that ignores its inputs. `weights` have a mean of 1."""
        raise NotImplementedError


class Multiclass(Task):
    """Targets are class indices."""

    metric, score_names = "accuracy", ("accuracy", "f1", "auroc")

    def _loss(self, outputs: Tensor, target: Tensor, smoothing: float) -> Tensor:
        return F.cross_entropy(outputs, target, label_smoothing=smoothing)

    def prediction(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def trivial(self, target: Tensor, weights: Tensor) -> Tensor:
        counts = target.flatten().long().bincount(weights, self.outputs)
        return (counts.clamp(min=UNSEEN_COUNT) / len(target)).log()


class Multilabel(Task):
    """Targets are rows of 0 and 1."""

    metric, score_names = "f1", ("accuracy", "f1", "auroc", "average_precision")

    def _loss(self, outputs: Tensor, target: Tensor, smoothing: float) -> Tensor:
        target = target.to(outputs.dtype).reshape(outputs.shape)
        if smoothing:
            target = target * (1 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(outputs, target)

    def prediction(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def truth(self, target: Tensor) -> Tensor:
        return target.long()

    def trivial(self, target: Tensor, weights: Tensor) -> Tensor:
        return _mean(target, weights).logit(eps=UNSEEN_COUNT / len(target))


class Binary(Multilabel):
    """Targets are 0 or 1, and there is one logit."""

    metric = "auroc"

    def __str__(self) -> str:
        if not self.labels:
            return "binary"
        return f"binary (positive {self.labels[1]!r}, against {self.labels[0]!r})"

    @property
    def outputs(self) -> int:
        return 1

    def prediction(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid().flatten()

    def truth(self, target: Tensor) -> Tensor:
        return target.flatten().long()


class Regression(Task):
    """Targets are standardized values."""

    metric, score_names = "r2", ("rmse", "mae", "r2")

    def __str__(self) -> str:
        return self.kind

    @property
    def outputs(self) -> int:
        return 1

    def _loss(self, outputs: Tensor, target: Tensor, smoothing: float) -> Tensor:
        return (outputs - target.to(outputs.dtype).reshape(outputs.shape)).square().mean() / 2

    def prediction(self, outputs: Tensor) -> Tensor:
        return outputs.flatten() * self.scale + self.mean

    def truth(self, target: Tensor) -> Tensor:
        return target.flatten().double() * self.scale + self.mean

    def trivial(self, target: Tensor, weights: Tensor) -> Tensor:
        return _mean(target, weights)


class SFT(Task):
    """Supervised fine-tuning of a language model.

    A row's output is the mean loss of its scored tokens, and its target is how many those are.
    """

    metric, score_names = "loss", ()
    generative = True

    def __str__(self) -> str:
        return "language model fine-tuning"

    @property
    def outputs(self) -> int:
        return 1

    def _loss(self, outputs: Tensor, target: Tensor, smoothing: float) -> Tensor:
        """The mean over tokens. A mean over rows would count a short response's tokens more."""
        tokens = target.flatten()
        return (outputs.flatten() * tokens).sum() / tokens.sum().clamp(min=1)

    def row_results(self, outputs: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"losses": outputs.flatten(), "weights": target.flatten()}


def _mean(target: Tensor, weights: Tensor) -> Tensor:
    return torch.mean(weights[:, None] * target.reshape(len(target), -1), 0)


TASKS = {kind.__name__.lower(): kind for kind in (Binary, Multiclass, Multilabel, Regression, SFT)}
