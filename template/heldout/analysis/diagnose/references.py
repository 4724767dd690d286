"""Models of other kinds, which tell what the data allows whatever is wrong with the network."""

import time
import warnings
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge

from heldout.analysis.diagnose.evidence import SPLITS, Arm, Fit, Scored
from heldout.analysis.diagnose.measure import errors, fitted, sampled, truth
from heldout.data.checks.probes import describe
from heldout.data.encoders.text import WORDS, openings
from heldout.data.prepare import Prepared
from heldout.data.splits.hashing import hash_cells

MAX_TREE_CLASSES, MAX_TREE_COLUMNS = 10, 500  # boosting takes time in proportion to each
SHUFFLES, SHUFFLED_ROWS, SHUFFLED_LABELS = 499, 1000, 5


class References:
    """They learn from the sample of training rows that is scored, so their cost is bounded."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.task = prepared, prepared.task
        self.index = {split: sampled(prepared, split) for split in SPLITS}
        self.rows = np.concatenate(list(self.index.values()))
        self.flat: Any
        if prepared.settings.modality == "text":
            words, each = TfidfVectorizer(token_pattern=WORDS), openings(prepared.rows, self.rows)
            self.flat = words.fit(each[: len(self.index["train"])]).transform(each)
        elif prepared.settings.modality == "images":
            self.flat = prepared.encoder.thumbnails(prepared.rows, self.rows).flatten(1).numpy()
        else:
            inputs = prepared.encoder.inputs(prepared.rows, self.rows)
            self.flat = inputs.take(torch.arange(len(self.rows))).numpy()

    def arms(self) -> dict[str, Arm]:
        kind, settings = self.task.kind, self.prepared.settings
        targets = self.prepared.targets[self.index["train"]]
        classes = kind in ("binary", "multiclass")
        if classes and len(np.unique(targets)) < 2:
            return {}
        # TF-IDF rows have length 1, and standardized ones a far greater length.
        penalty = 0.1 if settings.modality == "text" else 10
        linear = LogisticRegression(C=1 / penalty) if classes else Ridge(penalty)
        found = {"a linear model": self._fit(linear, self.flat)}
        small = self.task.outputs <= MAX_TREE_CLASSES
        small &= len(self.prepared.rows.features) <= MAX_TREE_COLUMNS
        if settings.modality == "table" and kind != "multilabel" and small:
            boost = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
            # Without stopping early, they too would learn noise by heart.
            stops = len(targets) >= 100 and (not classes or np.unique_counts(targets)[1].min() > 1)
            trees = boost(early_stopping=bool(stops), max_bins=64, random_state=0)
            found["boosted trees"] = self._fit(trees, describe(self.prepared, self.rows)[0])
        return found

    def association(self) -> float:
        """The chance that shuffled targets would follow one input, or all, as closely as these."""
        random = np.random.default_rng(0)
        rows = np.arange(len(self.rows))
        if group := self.prepared.settings.group:
            # A group's rows are not exchangeable, so one stands for them all.
            names = hash_cells(self.prepared.rows.table[group].take(self.rows))
            rows = np.unique(names, return_index=True)[1]
        rows = random.permutation(rows)[:SHUFFLED_ROWS]
        x = self.flat[rows]
        x = x[:, np.argsort(-x.getnnz(0))[:2000]].toarray() if sparse.issparse(x) else x
        y = truth(self.task, self.prepared.targets[self.rows[rows]])
        x, y = _standard(x), _standard(y[:, np.argsort(-y.var(0))[:SHUFFLED_LABELS]])
        orders = [np.arange(len(y)), *(random.permutation(len(y)) for _ in range(SHUFFLES))]
        squares = (x.T @ y[np.array(orders).T].reshape(len(y), -1)) ** 2
        squares = squares.reshape(x.shape[1], len(orders), -1).sum(2)
        chances = [(each >= each[0]).mean() for each in (squares.max(0), squares.sum(0))]
        return min(1.0, 2 * float(min(chances)))

    def _fit(self, model: Any, matrix: Any) -> Arm:
        ends = np.cumsum([0, *map(len, self.index.values())])
        inputs = {split: matrix[ends[n] : ends[n + 1]] for n, split in enumerate(SPLITS)}
        task, began = self.task, time.process_time()
        targets = {split: self.prepared.targets[index] for split, index in self.index.items()}
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(inputs["train"], targets["train"])
        found = {}
        for split, x in inputs.items():
            if hasattr(model, "classes_"):
                prediction = np.zeros((x.shape[0], len(task.labels)))
                prediction[:, model.classes_] = model.predict_proba(x)
                prediction = prediction[:, -task.outputs :]
            else:
                prediction = model.predict(x)
                prediction = prediction.clip(0, 1) if task.kind == "multilabel" else prediction
            found[split] = errors(task, prediction, targets[split])
        skill = fitted(self.prepared, found["train"])
        scored = Scored(errors=found, scores={split: {} for split in SPLITS}, fitted=skill)
        cost = {"cpu_seconds": time.process_time() - began}
        rows = len(targets["train"])
        fit = Fit(rows=rows, kept=scored, last=scored, train_mode_loss=None, history=[], cost=cost)
        return {"change": None, "fits": [fit], "error": None}


def _standard(values: np.ndarray) -> np.ndarray:
    return ((values - values.mean(0)) / np.maximum(values.std(0), 1e-9)).astype(np.float32)
