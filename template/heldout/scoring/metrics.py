"""The built-in scores, as functions of predictions, targets and row weights.

Weights are shaped (draws, rows) and give a score for each draw, so a jackknife is one call.
A score that is undefined is NaN.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from heldout.task import Task

Array = np.ndarray
ScoreFunction = Callable[[Array, Array, Array], Array]


def rmse(prediction: Array, target: Array, weights: Array) -> Array:
    return np.sqrt(mean((prediction - target) ** 2, weights))


def mae(prediction: Array, target: Array, weights: Array) -> Array:
    return mean(np.abs(prediction - target), weights)


def r2(prediction: Array, target: Array, weights: Array) -> Array:
    centred = target - target.mean()  # or a large offset would swallow the variance
    variance = mean(centred**2, weights) - mean(centred, weights) ** 2
    return 1 - _ratio(mean((prediction - target) ** 2, weights), variance)


def accuracy(prediction: Array, target: Array, weights: Array, threshold: float = 0.5) -> Array:
    """The share that is right. With several labels to a row, each label of each row counts."""
    right = decide(prediction, target, threshold) == target
    return mean(right.reshape(len(right), -1).mean(1), weights)


def f1(prediction: Array, target: Array, weights: Array, threshold: float = 0.5) -> Array:
    """The mean over labels, or over the classes that are present or predicted."""
    decided = decide(prediction, target, threshold)
    if prediction.ndim == target.ndim:
        decided, target = (part.reshape(len(part), -1) for part in (decided, target))
        each = _ratio(2 * weights @ (decided * target), weights @ (decided + target))
        return np.nan_to_num(each).mean(1)

    def count(classes: Array, weights: Array) -> Array:
        return np.array([np.bincount(classes, draw, prediction.shape[1]) for draw in weights])

    hits = count(target, weights * (decided == target))
    return _mean_of_defined(_ratio(2 * hits, count(target, weights) + count(decided, weights)).T)


def auroc(prediction: Array, target: Array, weights: Array) -> Array:
    """The mean over the labels that have both positive and negative rows."""
    areas = []
    for values, positive in _each_label(prediction, target):
        below, tied, total = _below(values[positive], values[~positive], weights[:, ~positive])
        wins = (weights[:, positive] * (below + tied / 2)).sum(1)
        areas.append(_ratio(wins, weights[:, positive].sum(1) * total[:, 0]))
    return _mean_of_defined(np.reshape(areas, (-1, len(weights))))


def average_precision(prediction: Array, target: Array, weights: Array) -> Array:
    """The mean precision at each positive row's score, averaged over labels."""
    areas = []
    for values, positive in _each_label(prediction, target):
        own = weights[:, positive]
        hits_below, _, hits = _below(values[positive], values[positive], own)
        rows_below, _, rows = _below(values[positive], values, weights)
        precision = np.nan_to_num(_ratio(hits - hits_below, rows - rows_below))
        areas.append(_ratio((own * precision).sum(1), hits[:, 0]))
    return _mean_of_defined(np.reshape(areas, (-1, len(weights))))


def decide(prediction: Array, target: Array, threshold: float) -> Array:
    """The likeliest class, or each label that passes the threshold."""
    is_classes = prediction.ndim > target.ndim
    return prediction.argmax(1) if is_classes else (prediction > threshold).astype(np.int64)


def mean(values: Array, weights: Array) -> Array:
    return _ratio(weights @ values, weights.sum(1))


def _each_label(prediction: Array, target: Array) -> Iterator[tuple[Array, Array]]:
    """Each label that has positive rows: its probabilities, and which rows those are."""
    if prediction.ndim > target.ndim:
        return ((prediction[:, label], target == label) for label in np.unique(target))
    columns = (part.reshape(len(part), -1).T for part in (prediction, target > 0))
    return (pair for pair in zip(*columns, strict=True) if pair[1].any())


def _below(points: Array, values: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The weight of the `values` below each point, of those equal to it, and of all."""
    order = np.argsort(values)
    reached = np.zeros((len(weights), len(values) + 1))
    np.cumsum(weights[:, order], axis=1, out=reached[:, 1:])
    low, high = (reached[:, values[order].searchsorted(points, end)] for end in ("left", "right"))
    return low, high - low, reached[:, -1:]


def _ratio(top: Array, bottom: Array) -> Array:
    return top / np.where(bottom > 0, bottom, np.nan)


def _mean_of_defined(by_label: Array) -> Array:
    return _ratio(np.nansum(by_label, 0), np.isfinite(by_label).sum(0))


@dataclass(frozen=True)
class Score:
    """One of the functions above. `Module.metrics` may hold these and torchmetrics objects."""

    function: ScoreFunction
    higher_is_better: bool


def default_metrics(task: Task) -> dict[str, Any]:
    """The task's built-in scores, each as a `Score`."""
    scores = {
        "rmse": Score(rmse, higher_is_better=False),
        "mae": Score(mae, higher_is_better=False),
        "r2": Score(r2, higher_is_better=True),
        "auroc": Score(auroc, higher_is_better=True),
        "average_precision": Score(average_precision, higher_is_better=True),
        "accuracy": Score(partial(accuracy, threshold=task.threshold), higher_is_better=True),
        "f1": Score(partial(f1, threshold=task.threshold), higher_is_better=True),
    }
    return {name: scores[name] for name in task.score_names}
