"""Models of other kinds, which tell what the data allows whatever is wrong with the network."""

import time
import warnings
from functools import partial
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from heldout.analysis.diagnose.evidence import HELD_OUT, LINEAR, TREES, Arm, BySplit, Fit
from heldout.analysis.diagnose.measure import Yardstick
from heldout.analysis.diagnose.samples import as_table, positions
from heldout.data.subsets import MATCHED_ROWS, Subsets
from heldout.probes.reference_model import standardized
from heldout.scoring import metrics, stats

MAX_TREE_CLASSES = 10  # boosting takes time in proportion to them
SHUFFLES, SHUFFLED_LABELS = 399, 5


class References:
    """They learn from the batches' first tensor, and a bounded sample of the training rows."""

    def __init__(self, subsets: Subsets) -> None:
        rows = {"train": positions(subsets, "train", MATCHED_ROWS)}
        rows |= {split: positions(subsets, split) for split in HELD_OUT}
        tables = [as_table(subsets.loader(split, chosen)) for split, chosen in rows.items()]
        self.usable = all(tables) and len({table[0].shape[1] for table in tables if table}) == 1
        if not self.usable:
            return
        x, y, is_table = zip(*tables, strict=True)
        x, self.y, self.is_table = np.concatenate(x), np.concatenate(y), is_table[0]
        self.split = np.repeat(list(rows), [len(each) for each in y])
        self.groups = np.concatenate(
            [3 * subsets.groups(s)[rows[s]] + n for n, s in enumerate(rows)]
        )
        self.by_group = not subsets.in_time("train")
        self.x = standardized(x[:, (x != x[0]).any(0) | (np.arange(x.shape[1]) == 0)])
        distinct = np.unique(self.y)
        self.is_classes = bool((distinct % 1 == 0).all() and len(distinct) <= len(self.y) / 10)
        self.classes = distinct

    def arms(self, yardstick: Yardstick) -> dict[str, Arm]:
        """None, if the module's score is one that their predictions cannot be given."""
        name, train = yardstick.metric, self.split == "train"
        name = "accuracy" if name in ("acc", "accuracy") else name
        classes = self.is_classes and name != "r2"
        known = ("loss", "accuracy", "auroc") if classes else ("loss", "r2", "mse", "mae", "rmse")
        counts = np.unique_counts(self.y[train]).counts
        if name not in known or len(counts) < 2 or not yardstick.has_targets:
            return {}
        penalty = max(10, self.x.shape[1] / 2)
        models = {LINEAR: LogisticRegression(C=1 / penalty) if classes else Ridge(penalty)}
        if self.is_table and (not classes or len(counts) <= MAX_TREE_CLASSES):
            boost = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
            # Without stopping early, they too would learn noise by heart.
            stops = bool(train.sum() >= 100 and (not classes or counts.min() > 1))
            models[TREES] = boost(
                learning_rate=0.15, early_stopping=stops, max_bins=64, random_state=0
            )
        return {key: self._fit(model, name, yardstick) for key, model in models.items()}

    def association(self) -> float:
        """The chance that shuffled targets would follow one input, or all, as closely as these."""
        random, rows = np.random.default_rng(0), np.arange(len(self.y))
        if self.by_group:  # a group's rows are not exchangeable, so one stands for them all
            rows = np.unique(self.groups, return_index=True)[1]
        rows = random.permutation(rows)[:MATCHED_ROWS]
        y = self.y[rows, None] == self.classes if self.is_classes else self.y[rows, None]
        y = y[:, np.argsort(-y.var(0))[:SHUFFLED_LABELS]]
        x, y = (standardized(each).astype(np.float32) for each in (self.x[rows], y))
        orders = [np.arange(len(y)), *(random.permutation(len(y)) for _ in range(SHUFFLES))]
        squares = (x.T @ y[np.array(orders).T].reshape(len(y), -1)) ** 2
        squares = squares.reshape(x.shape[1], len(orders), -1).sum(2)
        chances = [(each >= each[0]).mean() for each in (squares.max(0), squares.sum(0))]
        return min(1.0, 2 * float(min(chances)))

    def _fit(self, model: Any, name: str, yardstick: Yardstick) -> Arm:
        train, began = self.split == "train", time.process_time()
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(self.x[train], self.y[train])
        y, predicted = self.y, np.zeros((len(self.y), len(self.classes) * self.is_classes))
        if hasattr(model, "classes_"):
            predicted[:, self.classes.searchsorted(model.classes_)] = model.predict_proba(self.x)
            y = self.classes.searchsorted(y)
            usual = (np.bincount(y[train], minlength=len(self.classes)) + 0.5) / train.sum()
            ours, trivial = (-np.log(p + 1e-6) for p in (predicted[np.arange(len(y)), y], usual[y]))
        else:
            # A loss of unknown form is judged as an absolute error, which gives the lower skill.
            predicted = model.predict(self.x)
            ours, trivial = (np.abs(p - y) for p in (predicted, np.median(y[train])))
        skills: BySplit = {}
        for split, block in yardstick.blocks.items():
            rows = np.flatnonzero(self.split == split)[: len(block)]
            if name in ("accuracy", "auroc", "r2"):
                score = partial(getattr(metrics, name), predicted[rows], y[rows])
                skills[split] = yardstick.skill(score, block)
            else:
                removed = 1 - ours[rows] / max(trivial[train].mean(), 1e-12)
                skills[split] = stats.jackknife(partial(metrics.mean, removed), block).tolist()
        cost = {"steps": 0, "best_step": 0, "cpu_seconds": time.process_time() - began}
        fit = Fit(rows=int(train.sum()), kept=skills, last=skills, history=[], **cost)  # type: ignore[typeddict-item]
        return {"change": None, "fits": [fit], "error": None}
