"""A probe refits a quick reference model without some columns, or on other folds, and compares.

Scores are compared as *skill*, which is 0 for a model that ignores its inputs and 1 for one that
never errs. It is R², twice the AUROC less 1, or the accuracy beyond that of the commonest class.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from heldout.data.prepare import Prepared
from heldout.data.read.columns import is_text
from heldout.data.split.hashing import sample
from heldout.probes.reference_model import FOLDS, ReferenceModel, folds, standardized
from heldout.scoring import metrics, stats
from heldout_callbacks import Finding

# The probe's sample: at most ROWS rows, and of a wide table fewer, for about CELLS cells.
ROWS, WIDE_ROWS, CELLS = 1800, 500, 2**15
FEWEST_ROWS = 32  # on fewer, no two scores can be told apart
MOST_CLASSES = 32  # the trees' time grows with them, so the rarer ones are merged
# A difference in skill is material if it is LARGE. A smaller one is too, down to SMALLEST, if it
# is a quarter of the error or half of the skill.
LARGE, SMALLEST = 0.1, 0.03
METRIC_NAMES = {"accuracy": "accuracy", "auroc": "AUROC", "f1": "F1", "r2": "R²"}


@dataclass(frozen=True)
class Leak:
    """A finding, the change to the recipe that may mend it, and the skill that is due to it."""

    finding: Finding
    remedy: dict[str, Any] = field(default_factory=dict)
    size: stats.Estimate | None = None

    def as_note(self) -> "Leak":
        return replace(self, finding=replace(self.finding, severity="note"))


def flags(remedy: dict[str, Any]) -> str:
    """A change to the recipe as it is typed, such as `--data.drop=a,b`."""
    values = {k: ",".join(v) if isinstance(v, list) else v for k, v in remedy.items()}
    return " ".join(f"--{key}={shlex.quote(value)}" for key, value in values.items())


def material(better: float, worse: float) -> bool:
    """Whether two skills differ by enough to act on. A negative skill counts as 0."""
    worse = max(worse, 0)
    return bool(better - worse >= np.clip(min((1 - worse) / 4, better / 2), SMALLEST, LARGE))


def development_rows(prepared: Prepared) -> tuple[np.ndarray, np.ndarray]:
    """All the rows in use but the test rows, in the source's order, and their group ids."""
    splits = ("train", "val", "reserved")
    index = np.concatenate([prepared.index(split) for split in splits])
    groups = np.concatenate([3 * prepared.group_ids(s) + n for n, s in enumerate(splits)])
    # Each group is named after its first row, so that no test row has a say in the folds.
    _, first, group = np.unique(groups[np.argsort(index)], return_index=True, return_inverse=True)
    return np.sort(index), first[group]


def described(prepared: Prepared, index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some rows as a matrix, the name of each column, and which of them hold category codes."""
    x, names = prepared.encoder.describe(prepared.rows, index)
    categorical = np.zeros(len(names), bool)
    if prepared.encoder.columnar:
        schema = prepared.rows.table.schema
        categorical[:] = [is_text(schema.field(name).type) for name in names]
    return x, np.array(names), categorical


class Probe:
    """The reference model on some rows, as their encoder describes them.

    Args:
        prepared: The data.
        index: The rows to use.
        groups: An id for each. Rows that share one are held out together.

    Example:
        probe = Probe.of(prepared)
        fall = probe.skill(probe.predict(), less=probe.predict(without=["price"]))
    """

    def __init__(self, prepared: Prepared, index: np.ndarray, groups: np.ndarray) -> None:
        self.prepared, self.index, self.groups = prepared, index, groups
        y = prepared.targets[index]
        self.metric, self.trivial = "r2", 0.0
        if prepared.task.kind == "binary":
            self.metric, self.trivial = "auroc", 0.5
        elif prepared.task.kind == "multiclass":
            _, y, counts = np.unique(y, return_inverse=True, return_counts=True)
            rank = np.argsort(np.argsort(-counts, kind="stable")).clip(max=MOST_CLASSES - 1)
            y = np.eye(rank.max() + 1)[rank[y]]
            self.metric, self.trivial = "accuracy", y.mean(0).max()
        y = y.reshape(len(y), -1)[:, :MOST_CLASSES].astype(float)
        self.y = standardized(y) if self.metric == "r2" else y
        self._fits: dict[frozenset[str], tuple[np.ndarray, ReferenceModel]] = {}

    @classmethod
    def of(cls, prepared: Prepared) -> "Probe":
        """Make a probe on a sample of the rows outside the test set."""
        index, groups = development_rows(prepared)
        most = int(np.clip(CELLS // len(prepared.rows.features), WIDE_ROWS, ROWS))
        chosen = sample(np.arange(len(index)), most)
        if prepared.task.kind == "binary":
            # AUROC does not depend on the classes' shares, so a rare class may keep more rows.
            rare, common = sorted(
                (np.flatnonzero(prepared.targets[index] == c) for c in (0, 1)), key=len
            )
            rare = sample(rare, most // 2)
            chosen = np.union1d(rare, sample(common, most - len(rare)))
        return cls(prepared, index[chosen], groups[chosen])

    @property
    def has_enough_rows(self) -> bool:
        return len(self.index) >= FEWEST_ROWS and len(np.unique(self.groups)) >= FOLDS

    @cached_property
    def described(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return described(self.prepared, self.index)

    @property
    def names(self) -> list[str]:
        """The columns that the model may use."""
        return list(dict.fromkeys(self.described[1].tolist()))

    def predict(
        self, without: Sequence[str] = (), held_out: list[np.ndarray] | None = None
    ) -> np.ndarray:
        """Predict each mask in `held_out` from the other rows. By default they are random folds."""
        if held_out is not None:
            return self._fit(without, held_out)[0]
        return self._at_random(without)[0]

    def reliance(self, without: Sequence[str] = ()) -> dict[str, float]:
        """Each column's permutation importance, the strongest first."""
        x, names, _ = self.described
        used = ~np.isin(names, without)
        each = self._at_random(without)[1].reliance(x[:, used])
        found = dict.fromkeys(names[used].tolist(), 0.0)
        for name, value in zip(names[used].tolist(), each, strict=True):
            found[name] += value
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    def value(self, predicted: np.ndarray, rows: np.ndarray | slice = slice(None)) -> float:
        """The skill of some predictions on `rows`."""
        return float(self._skills(predicted, rows, np.ones((1, len(self.y[rows]))))[0])

    def skill(
        self,
        predicted: np.ndarray,
        less: np.ndarray | None = None,
        rows: np.ndarray | slice = slice(None),
        groups: np.ndarray | None = None,
    ) -> stats.Estimate:
        """The skill of `predicted` with its standard error, minus that of `less` if given."""

        def scores(weights: np.ndarray) -> np.ndarray:
            other = 0 if less is None else self._skills(less, rows, weights)
            return self._skills(predicted, rows, weights) - other

        return stats.estimate(scores, (self.groups if groups is None else groups)[rows])

    def shown(self, skill: float) -> str:
        """A skill as the score that it stands for, such as `AUROC 0.912`."""
        return f"{METRIC_NAMES[self.metric]} {self.number(skill)}"

    def number(self, skill: float) -> str:
        return f"{self.trivial + skill * (1 - self.trivial):z.3f}"

    def _at_random(self, without: Sequence[str]) -> tuple[np.ndarray, ReferenceModel]:
        key = frozenset(without).intersection(self.names)
        if key not in self._fits:
            self._fits[key] = self._fit(without, folds(self.groups))
        return self._fits[key]

    def _fit(
        self, without: Sequence[str], held_out: list[np.ndarray]
    ) -> tuple[np.ndarray, ReferenceModel]:
        """The predictions, and the last of the models that made them."""
        x, names, categorical = self.described
        used = ~np.isin(names, without)
        x, predicted = x[:, used], np.zeros_like(self.y)
        for held in held_out:
            model = ReferenceModel(categorical[used]).fit(x[~held], self.y[~held])
            predicted[held] = model.predict(x[held])
        return predicted, model

    def _skills(
        self, predicted: np.ndarray, rows: np.ndarray | slice, weights: np.ndarray
    ) -> np.ndarray:
        predicted, y = predicted[rows], self.y[rows]
        if self.metric == "accuracy":
            scores = metrics.accuracy(predicted, y.argmax(1), weights)
        else:
            score = getattr(metrics, self.metric)
            each = [score(p, t, weights) for p, t in zip(predicted.T, y.T, strict=True)]
            scores = np.nan_to_num(each, nan=self.trivial).mean(0)
        return (scores - self.trivial) / max(1 - self.trivial, 1e-9)
