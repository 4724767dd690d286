"""A linear model and boosted trees, which show what the data allows whatever the network does."""

import time
from functools import partial

import numpy as np

from heldout.analysis.diagnose.arms import LINEAR, TREES
from heldout.analysis.diagnose.evidence import Arm, BySplit, SkillScale
from heldout.analysis.diagnose.samples import HELD_OUT, as_table, every_tensor, positions
from heldout.data.prepare import Prepared
from heldout.data.subsets import Subsets
from heldout.probes.probe import ROWS, described
from heldout.probes.reference_model import (
    FOLDS,
    THOROUGH_ROUNDS,
    ReferenceModel,
    cross_predict,
    standardized,
)
from heldout.scoring import metrics, stats

# The training rows: at most TRAINING_ROWS, and fewer where the trees have many classes to fit.
TRAINING_ROWS, TRAINING_TARGETS = 8000, 80_000
MOST_CLASSES = 100
LEAST_PROBABILITY = 0.01  # the model's rough probabilities are kept this far from 0 for a log loss


class ReferenceArms:
    """Fits both models on a table's own columns, or else on the batches' first tensor.

    `usable` is false unless each row has one class or number that is certain to be its target.
    """

    def __init__(self, subsets: Subsets, prepared: Prepared | None) -> None:
        classes = len(prepared.task.labels) if prepared else 0
        most = min(TRAINING_ROWS, TRAINING_TARGETS // max(classes, 1))
        most = max(most, len(positions(subsets, "train")))
        rows = {"train": positions(subsets, "train", most)}
        rows |= {split: positions(subsets, split) for split in HELD_OUT}
        self.split = np.repeat(list(rows), [len(each) for each in rows.values()])
        self.groups = np.concatenate(
            [3 * subsets.groups(s)[rows[s]] + n for n, s in enumerate(rows)]
        )
        self.weights = np.ones(len(self.split))
        self.categorical: np.ndarray | None = None
        self.usable = self._read(subsets, prepared, rows)

    def arms(self, scale: SkillScale, blocks: BySplit) -> dict[str, Arm]:
        """Both models' results, or none if `scale.metric` cannot be computed from their outputs."""
        name = "accuracy" if scale.metric == "acc" else scale.metric
        known = ("accuracy", "auroc") if self.has_classes else ("r2", "mse", "mae", "rmse")
        if name not in ("loss", *known):
            return {}
        train, began = self.split == "train", time.process_time()
        model = ReferenceModel(self.categorical, THOROUGH_ROUNDS).fit(self.x[train], self.y[train])
        predicted = {LINEAR: model.predict_linear(self.x), TREES: model.predict(self.x)}
        seconds = {LINEAR: 0.0, TREES: time.process_time() - began}
        return {
            arm: Arm(None, self._skills(each, name, scale, blocks), int(train.sum()), seconds[arm])
            for arm, each in predicted.items()
        }

    def association(self) -> stats.Estimate | None:
        """The correlation of cross-validated predictions with the target, outside validation.

        It uses every such row, so it shows a weak signal that the held-out rows alone cannot.
        """
        rows = np.flatnonzero(self.split != "val")[: 4 * ROWS]
        groups, y = self.groups[rows], self.y[rows].reshape(len(rows), -1)
        if len(np.unique(groups)) < FOLDS:
            return None
        predicted = cross_predict(self.x[rows], y, groups, self.categorical)
        return stats.ratio((standardized(predicted) * standardized(y)).mean(1), 1, groups)

    def _read(self, subsets: Subsets, prepared: Prepared | None, rows: BySplit) -> bool:
        """Set `x`, `y` and `has_classes`. Returns False if the rows have no usable target."""
        if prepared and prepared.encoder.columnar:
            index = np.concatenate([prepared.index(split)[each] for split, each in rows.items()])
            self.x, _, self.categorical = described(prepared, index)
            y = prepared.targets[index]
            if prepared.loaded.weights is not None:
                self.weights = prepared.loaded.weights[index]
        else:
            first = next(iter(subsets.loader("train", rows["train"])))
            if prepared is None and len(every_tensor(first)) != 2:
                return False  # any of the other tensors may be the target
            read = [as_table(subsets.loader(split, each)) for split, each in rows.items()]
            tables = [table for table in read if table]
            if len(tables) < len(read) or len({x.shape[1] for x, _ in tables}) > 1:
                return False
            self.x, y = (np.concatenate(part) for part in zip(*tables, strict=True))
        distinct = np.unique(y)
        if prepared:
            self.has_classes = bool(prepared.task.labels)
        else:
            self.has_classes = bool((distinct % 1 == 0).all() and len(distinct) <= len(y) / 10)
        if y.ndim > 1 or len(distinct) < 2 or (self.has_classes and len(distinct) > MOST_CLASSES):
            return False
        self.y = (y[:, None] == distinct).astype(float) if self.has_classes else y
        return True

    def _skills(
        self, predicted: np.ndarray, name: str, scale: SkillScale, blocks: BySplit
    ) -> BySplit:
        """The skill's pseudo-values on each split's first rows, which also score the networks."""

        def skill(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
            weights = weights * self.weights[rows]
            if name not in ("accuracy", "auroc", "r2"):
                return metrics.mean(self._loss_removed(predicted)[rows], weights)
            truth = self.y[rows].argmax(1) if self.has_classes else self.y[rows]
            return scale.skill(getattr(metrics, name)(predicted[rows], truth, weights))

        rows = {s: np.flatnonzero(self.split == s)[: len(block)] for s, block in blocks.items()}
        return {s: stats.jackknife(partial(skill, rows[s]), block) for s, block in blocks.items()}

    def _loss_removed(self, predicted: np.ndarray) -> np.ndarray:
        """For each row, 1 less its loss over the trivial model's mean loss.

        The form of the module's loss is unknown. For a number, the absolute error stands in for
        it, which gives a lower skill than the squared error would.
        """
        train = self.split == "train"
        if not self.has_classes:
            trivial = np.abs(self.y[train] - np.median(self.y[train])).mean()
            return 1 - np.abs(predicted - self.y) / max(trivial, 1e-12)
        shares = self.y[train].mean(0)
        probabilities = predicted.clip(min=LEAST_PROBABILITY * shares + 1e-9)
        probabilities /= probabilities.sum(1, keepdims=True)
        trivial = -np.sum(shares * np.log(shares + 1e-12))
        return 1 + np.log((probabilities * self.y).sum(1)) / max(trivial, 1e-12)
