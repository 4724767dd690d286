"""A quick model that asks what some rows' inputs predict, under one split or another."""

import shlex
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from heldout.data.prepare import Prepared
from heldout.data.split.hashing import sample
from heldout.scoring import metrics, stats
from heldout_callbacks import Finding

ROWS, FEWEST_ROWS = 2500, 32
TREES, FOLDS = 12, 4
MOST_CLASSES = 32  # a forest's memory grows with them; the rarer ones are merged
# The least difference in skill that matters. Near 0 or 1 a smaller one does too, down to
# SMALLEST, if it is as large as half the skill or half the error.
MATERIAL, SMALLEST = 0.1, 0.04
METRIC_NAMES = {"accuracy": "accuracy", "auroc": "AUROC", "f1": "F1", "r2": "R²"}


@dataclass(frozen=True)
class Leak:
    """A finding, the change to the recipe that may mend it, and the skill that rests on it."""

    finding: Finding
    remedy: dict[str, Any] = field(default_factory=dict)
    size: float = 0.0


def flags(remedy: dict[str, Any]) -> str:
    """As it is typed, such as `--data.drop=a,b`."""
    values = {k: ",".join(v) if isinstance(v, list) else v for k, v in remedy.items()}
    return " ".join(f"--{key}={shlex.quote(value)}" for key, value in values.items())


def material(better: float, worse: float) -> bool:
    """Whether two skills differ by enough to act on. Skill is 0 for guessing and 1 for no error."""
    return bool(better - worse >= np.clip(min(better, 1 - worse) / 2, SMALLEST, MATERIAL))


def development_rows(prepared: Prepared) -> tuple[np.ndarray, np.ndarray]:
    """All the rows in use but the test rows, in the source's order, and their group ids."""
    splits = ("train", "val", "reserved")
    index = np.concatenate([prepared.index(split) for split in splits])
    groups = np.concatenate([3 * prepared.group_ids(s) + n for n, s in enumerate(splits)])
    return np.sort(index), groups[np.argsort(index)]


class Probe:
    """Ridge regression and a small forest, on the rows `index` as their encoder describes them.

    Args:
        prepared: the data.
        index: the rows to use.
        groups: an id for each. Rows that share one are held out together.
        labels: true or false for each row, to predict in place of the target.

    Example:
        probe = Probe.of(prepared)
        probe.skill(probe.predict(probe.without(["price"])))
    """

    def __init__(
        self,
        prepared: Prepared,
        index: np.ndarray,
        groups: np.ndarray,
        labels: np.ndarray | None = None,
    ) -> None:
        self.prepared, self.index, self.groups = prepared, index, groups
        y, self.metric = prepared.targets[index] if labels is None else labels, "r2"
        if labels is not None or prepared.task.kind in ("binary", "multiclass"):
            classes, y, counts = np.unique(y, return_inverse=True, return_counts=True)
            self._classes = (
                classes[np.argsort(-counts, kind="stable")] if counts[2:].any() else classes
            )
            self.metric = "accuracy" if len(counts) > 2 else "auroc"
            if len(counts) > 2:
                rank = np.argsort(np.argsort(-counts, kind="stable"))
                y = np.eye(min(len(counts), MOST_CLASSES))[rank.clip(max=MOST_CLASSES - 1)[y]]
        y = y.reshape(len(y), -1)[:, :MOST_CLASSES].astype(float)
        self.y = standardized(y) if self.metric == "r2" else y
        self.trivial = {"auroc": 0.5, "r2": 0.0, "accuracy": y.mean(0).max()}[self.metric]

    @classmethod
    def of(cls, prepared: Prepared) -> "Probe":
        """On a sample of the development rows, which is smaller for a wide table."""
        index, groups = development_rows(prepared)
        most = int(np.clip(2**20 // len(prepared.rows.features), 600, ROWS))
        chosen = sample(np.arange(len(index)), most)
        return cls(prepared, index[chosen], groups[chosen])

    @property
    def has_enough_rows(self) -> bool:
        return len(self.index) >= FEWEST_ROWS and len(np.unique(self.groups)) >= FOLDS

    @cached_property
    def described(self) -> tuple[np.ndarray, np.ndarray]:
        x, names = self.prepared.encoder.describe(self.prepared.rows, self.index)
        return standardized(x).astype(np.float32), np.array(names)

    @cached_property
    def at_random(self) -> np.ndarray:
        return self.predict()

    def without(self, names: list[str]) -> np.ndarray:
        return self.described[0][:, ~np.isin(self.described[1], names)]

    def predict(
        self, x: np.ndarray | None = None, held_out: list[np.ndarray] | None = None
    ) -> np.ndarray:
        """Each mask in `held_out` is predicted from the other rows: by default, random folds."""
        x = self.described[0] if x is None else x
        predicted = np.zeros_like(self.y)
        for held in folds(self.groups) if held_out is None else held_out:
            predicted[held] = fit_predict(x[~held], self.y[~held], x[held], self.metric == "r2")
        return predicted

    def skill(
        self,
        predicted: np.ndarray,
        less: np.ndarray | None = None,
        rows: np.ndarray | slice = slice(None),
        groups: np.ndarray | None = None,
    ) -> stats.Estimate:
        """Of these predictions on `rows`, or by how much it exceeds that of `less`."""
        y, score = self.y[rows], getattr(metrics, self.metric)

        def of(predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
            if self.metric == "accuracy":
                return score(predicted[rows], y.argmax(1), weights)
            each = [score(p, t, weights) for p, t in zip(predicted[rows].T, y.T, strict=True)]
            return np.nan_to_num(each, nan=self.trivial).mean(0)

        def scores(weights: np.ndarray) -> np.ndarray:
            other = self.trivial if less is None else of(less, weights)
            return (of(predicted, weights) - other) / max(1 - self.trivial, 1e-9)

        return stats.estimate(scores, (self.groups if groups is None else groups)[rows])

    def classes(self, predicted: np.ndarray) -> np.ndarray:
        """The likeliest class of each row."""
        binary = predicted.shape[1] == 1
        return self._classes[(predicted[:, 0] > 0.5) * 1 if binary else predicted.argmax(1)]

    def shown(self, skill: float) -> str:
        return f"{METRIC_NAMES[self.metric]} {self.trivial + skill * (1 - self.trivial):z.3f}"


def folds(groups: np.ndarray) -> list[np.ndarray]:
    distinct, group = np.unique(groups, return_inverse=True)
    part = np.random.default_rng(0).permutation(len(distinct))[group] % FOLDS
    return [part == fold for fold in range(FOLDS)]


def standardized(x: np.ndarray) -> np.ndarray:
    centred = x - x.mean(0, dtype=np.float64)
    spread = centred.std(0)
    return centred / np.where(spread > 0, spread, 1)


def fit_predict(x: np.ndarray, y: np.ndarray, new: np.ndarray, trend: bool) -> np.ndarray:
    """The trees see the linear prediction too. With `trend` they only correct it."""
    from sklearn.tree import ExtraTreeRegressor

    if not x.shape[1]:
        return np.broadcast_to(y.mean(0), (len(new), y.shape[1]))
    low, high = x.min(0), x.max(0)
    new = new.clip(1.5 * low - high / 2, 1.5 * high - low / 2)  # a wild cell is no trend
    x, new = (part - x.mean(0) for part in (x, new))
    slopes = np.linalg.solve(x.T @ x + x.shape[1] * np.eye(x.shape[1]), x.T @ (y - y.mean(0)))
    fitted, predicted = (part @ slopes for part in (x, new))
    x, new = np.hstack([x, fitted], dtype=np.float32), np.hstack([new, predicted], dtype=np.float32)
    rest, predicted = y - fitted * trend, predicted * trend
    tried, random = min(24, x.shape[1]), np.random.RandomState(0)
    for _ in range(TREES):
        tree = ExtraTreeRegressor(max_features=tried, min_samples_split=3, random_state=random)
        tree.fit(x, rest, check_input=False)
        predicted += tree.predict(new, check_input=False).reshape(predicted.shape) / TREES
    return predicted
