"""Validation ("old") rows and new rows side by side, and the weights that make them alike."""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.analysis.evaluate.samples import Sample
from heldout.probes.bins import Binned, as_numbers, binned, is_ordered
from heldout.probes.slices import Drift, Scan
from heldout.scoring import stats

MOST_DRIVERS = 6  # matching on more columns leaves too few rows with any weight
MOST_CLASSES = 200
USUAL_UNSEEN = 0.05  # so many of the rows may lie beyond a small sample's range by chance
RAKING_PASSES = 4  # over the columns, after which their shares hardly change


class Pair:
    """Both samples as one table, the old rows first, with the columns `names` cut into bins.

    Every array of weights that is taken or returned here has an entry for each row of both.
    `is_later` says that the model is given a later time, which may move all its predictions.
    """

    def __init__(
        self, old: Sample, new: Sample, names: Sequence[str], is_later: bool = False
    ) -> None:
        self.old, self.new, self.is_later = old, new, is_later
        self.is_new = np.arange(len(old) + len(new)) >= len(old)
        self.weights = np.concatenate([old.weights, new.weights])
        self._blocks = np.concatenate([stats.blocks(s.groups, s.in_time) for s in (old, new)])
        self.table = pa.concat_tables([old.table, new.table]).select(names)
        if not old.encoder.columnar:
            self.table = pa.table({name: _in_words(self.table[name]) for name in names})
        self.columns = {name: binned(name, self.table[name], ~self.is_new) for name in names}

    @cached_property
    def predictions(self) -> list[Binned]:
        """The model's answers as columns. They sum up small moves in many inputs."""
        if self.new.predictions is None:
            return []
        both = np.concatenate([self.old.predictions, self.new.predictions])
        if both.ndim == 1:
            return [binned("the prediction", both, ~self.is_new)]
        likeliest = np.array(self.old.task.labels)[both.argmax(1)]
        return [
            binned("the likeliest class", likeliest, most=MOST_CLASSES),
            binned("the confidence", both.max(1), ~self.is_new),
        ]

    @cached_property
    def target(self) -> Binned:
        """The targets as a column. Both samples must have one label or value in each row."""
        both = np.concatenate([self.old.targets, self.new.targets])
        return binned("the target", both, ~self.is_new, most=MOST_CLASSES)

    def scan(self, columns: Collection[Binned], weights: np.ndarray | None = None) -> Scan:
        return Scan(list(columns), self._blocks, self.weights if weights is None else weights)

    def drift(self, columns: Collection[Binned], weights: np.ndarray | None = None) -> list[Drift]:
        return self.scan(columns, weights).drift(self.is_new)

    def raked(self, columns: Sequence[Binned], weights: np.ndarray | None = None) -> np.ndarray:
        """Weights that give the old rows the new rows' shares in every bin of these columns.

        This is iterative proportional fitting. The new rows keep their `weights`.
        """
        weights = self.weights if weights is None else weights
        for column in list(columns) * RAKING_PASSES:
            before, after = (column.shares(weights * side) for side in (~self.is_new, self.is_new))
            ratios = after / np.maximum(before, 1e-12) + 1e-6  # so that some weight always remains
            weights = np.where(self.is_new, weights, weights * ratios[column.codes])
        return np.where(self.is_new, weights, weights / weights[~self.is_new].mean())

    @cached_property
    def moved(self) -> list[Drift]:
        """The columns that have moved beyond chance, the most first."""
        return [drift for drift in self.drift(self.columns.values()) if drift.significant]

    @cached_property
    def drivers(self) -> list[Drift]:
        """The few moved columns from which the others' moves follow, found by stepwise raking."""
        left = {drift.column: drift for drift in self.moved}
        chosen: list[Drift] = []
        remaining = self.moved
        while remaining and remaining[0].significant and len(chosen) < MOST_DRIVERS:
            chosen.append(left.pop(remaining[0].column))
            weights = self.raked([self.columns[drift.column] for drift in chosen])
            remaining = self.drift([self.columns[name] for name in left], weights)
        return chosen

    @cached_property
    def unseen(self) -> dict[str, np.ndarray]:
        """For each column that has moved, the new rows with a value that no old row comes near."""
        names = [drift.column for drift in self.moved if drift.material]
        found = {name: _is_unseen(self.old.table[name], self.new.table[name]) for name in names}
        return {name: rows for name, rows in found.items() if rows.mean() > USUAL_UNSEEN}

    @cached_property
    def has_like(self) -> np.ndarray:
        """A mask of the new rows that resemble some old rows in every column that has moved."""
        return ~np.any([np.zeros(len(self.new), bool), *self.unseen.values()], axis=0)

    @property
    def unlike(self) -> float:
        """The share of the new rows that resemble no old row."""
        return float(np.average(~self.has_like, weights=self.new.weights))

    @cached_property
    def matched(self) -> np.ndarray:
        """Weights that make the old rows like the new ones in `has_like`. Other new rows get 0."""
        weights = np.concatenate([self.old.weights, self.new.weights * self.has_like])
        columns = [self.columns[drift.column] for drift in self.drivers]
        return self.raked(columns if self.is_later else columns + self.predictions, weights)


def _in_words(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A description that is always 0 or 1, such as whether a text has a word, as two categories."""
    if not pc.all(pc.is_in(column, pa.array([0.0, 1.0]))).as_py():
        return column
    return pc.if_else(pc.equal(column, 1), "present", "absent")


def _is_unseen(old: pa.ChunkedArray, new: pa.ChunkedArray) -> np.ndarray:
    if is_ordered(old):
        before, after = as_numbers(old.drop_null()), as_numbers(new)
        outside = (after < before.min(initial=np.inf)) | (after > before.max(initial=-np.inf))
        return outside | (np.isnan(after) & (old.null_count == 0))
    counts = pc.value_counts(old).field("counts").to_numpy()
    unseen = ~pc.is_in(new, pc.unique(old)).to_numpy()
    # Where many values occur once, as names do, new ones are usual (Good and Turing).
    return unseen & (unseen.mean() > 2 * (counts == 1).sum() / len(old))
