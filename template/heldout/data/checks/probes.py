"""Rows of any modality as a small matrix, and a quick forest that asks what they can predict."""

from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.metrics import r2_score, roc_auc_score

from heldout.data.prepare import Prepared

MOST_CLASSES = 32  # a forest's memory grows with them; the rarer ones are merged


def describe(prepared: Prepared, index: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Columns that a forest can learn from, and their names."""
    return prepared.encoder.describe(prepared.rows, index)


@dataclass(frozen=True)
class Score:
    name: str
    value: float
    error: float  # standard error, over the units that were scored
    trivial: float

    @property
    def skill(self) -> float:
        """0 for guessing and 1 for no mistakes."""
        return (self.value - self.trivial) / max(1 - self.trivial, 1e-9)

    def clearly_above(self, other: "Score") -> bool:
        return self.value - other.value > max(0.03, 2 * np.hypot(self.error, other.error))


class Probe:
    """Targets, and how to score a prediction of them. `kind` is a task's kind."""

    def __init__(self, y: np.ndarray, kind: str) -> None:
        if kind in ("binary", "multiclass"):
            _, y, counts = np.unique(y, return_inverse=True, return_counts=True)
            if len(counts) > 2:
                rank = np.argsort(np.argsort(-counts, kind="stable"))
                y = np.eye(min(len(counts), MOST_CLASSES))[rank.clip(max=MOST_CLASSES - 1)[y]]
            self.name = "accuracy" if len(counts) > 2 else "AUROC"
        else:
            self.name = "R²"
        self.y = y[:, :MOST_CLASSES].astype(float) if y.ndim == 2 else y.astype(float)

    def score(
        self, x: np.ndarray, held_out: list[np.ndarray], units: np.ndarray, leaf: int = 1
    ) -> Score:
        """Each mask in `held_out` is predicted by a forest grown on the other rows."""
        predicted = np.zeros_like(self.y)
        for held in held_out:
            tried = min(32, max(1, round(x.shape[1] / 2)))
            forest = ExtraTreesRegressor(
                40, max_features=tried, min_samples_leaf=leaf, max_depth=32, random_state=0
            )
            predicted[held] = forest.fit(x[~held], self.y[~held]).predict(x[held])
        scored = np.any(held_out, axis=0)
        y, predicted = self.y[scored], predicted[scored]
        unit = np.unique(units[scored], return_inverse=True)[1]
        draws = np.random.default_rng(0).poisson(1, (24, unit.max() + 1))
        again = [self._measure(y, predicted, weights[unit] + 1e-9) for weights in draws]
        trivial = {"AUROC": 0.5, "R²": 0.0, "accuracy": y.mean(0).max()}[self.name]
        value = self._measure(y, predicted, np.ones(len(y)))
        return Score(self.name, value, float(np.std(again)), float(trivial))

    def _measure(self, y: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> float:
        if self.name == "accuracy":
            return float(np.average(y.argmax(1) == predicted.argmax(1), weights=weights))
        if self.name == "AUROC":
            both = y.min() < y.max()
            return float(roc_auc_score(y, predicted, sample_weight=weights)) if both else 0.5
        return float(r2_score(y, predicted, sample_weight=weights))


def folds(units: np.ndarray) -> list[np.ndarray]:
    """Fifths of the rows that keep units whole: as many as it takes to score 1,500 rows."""
    distinct, unit = np.unique(units, return_inverse=True)
    part = np.random.default_rng(0).permutation(len(distinct))[unit] % 5
    count = min(5, len(distinct), -(-5 * 1500 // len(units)))
    return [part == fold for fold in range(count)] if len(distinct) > 1 else []
