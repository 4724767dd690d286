"""One scan over slices of a table, such as `age ≤ 30` or `plan = 'gold'`.

Every column is cut into bins, and a slice is a set of one column's bins. Three questions are
then the same comparison of two means:

- drift: is the slice's share of the rows different in the new rows?
- a weak subgroup: is the error higher inside the slice than outside it?
- a changed outcome: inside the slice, is the error different in the new rows?

Standard errors keep groups whole, and significance allows for the number of slices tried.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, stdtr

from heldout.probes.bins import Binned
from heldout.scoring import stats

# The chance of a false alarm in one scan. A command makes two or three scans.
ALPHA = 0.02
# Cohen's "small" effect for two shares: from 50% to 60%, or from 2% to 6%.
SMALL_EFFECT = 0.2
LEAST_CHANGE = 0.03  # in a share; h alone would call a rise from 0% to 1% an effect
FEWEST_ROWS = 15  # on each side of a comparison, for its mean to be roughly normal
REFINED = 3  # the best slices, to each of which a second condition is added
TINY = 1e-300


@dataclass(frozen=True)
class Drift:
    """The slice of one column whose share of the rows has moved the most."""

    column: str
    condition: str
    before: float
    after: float
    size: float  # Cohen's h, which is 0 for equal shares and π for 0% against 100%
    significant: bool  # beyond chance, and by LEAST_CHANGE of the rows or more

    @property
    def material(self) -> bool:
        """Whether the move is both beyond chance and at least a small effect."""
        return self.significant and self.size >= SMALL_EFFECT

    def __str__(self) -> str:
        return f"{self.condition} in {self.after:.0%} of the rows, against {self.before:.0%} before"


@dataclass(frozen=True)
class Slice:
    """Some rows, and how their mean value differs from that of the rows they were compared with."""

    conditions: tuple[str, ...]  # none for the whole table
    columns: tuple[str, ...]
    rows: np.ndarray  # a mask over all the scan's rows
    mean: float
    baseline: float  # the mean outside the slice, or of its earlier rows
    difference: stats.Estimate  # mean - baseline
    p_value: float  # multiplied by the number of slices tried (Bonferroni)

    @property
    def significant(self) -> bool:
        return self.p_value < ALPHA

    @property
    def z(self) -> float:
        """The difference in standard errors, without its sign."""
        return abs(self.difference.value) / self.difference.error

    def __str__(self) -> str:
        return " and ".join(self.conditions)


@dataclass(frozen=True)
class _Means:
    """One side of a comparison. Each array has an entry for each slice of a column."""

    mean: np.ndarray
    variance: np.ndarray  # the variance of the mean, from how blocks of whole groups differ
    spread: np.ndarray  # the variance of single rows
    rows: np.ndarray  # the effective number, given the weights
    blocks: np.ndarray  # the number of blocks that have a row in the slice
    weight: np.ndarray


class Scan:
    """Compares slices of the same rows in several ways.

    Args:
        columns: From `bins.bin_table`.
        groups: An id for each row. Rows that share one are not taken as independent.
        weights: How much each row counts. A row of weight 0 is left out.

    Example:
        scan = Scan(bin_table(table), groups)
        moved = [drift for drift in scan.drift(is_new) if drift.material]
        worst = scan.weak(losses)[0]
    """

    def __init__(
        self, columns: Sequence[Binned], groups: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        self.columns = columns
        self.weights = np.ones(len(groups)) if weights is None else weights
        self._blocks = stats.blocks(groups)
        self._block_count = int(self._blocks.max()) + 1
        self._tests = max(1, sum(len(column.conditions) for column in columns))

    def drift(self, is_new: np.ndarray) -> list[Drift]:
        """For each column, how the `is_new` rows differ from the rest. Significant ones lead."""
        sides = self.weights * ~is_new, self.weights * is_new
        found = [self._drift(column, *sides) for column in self.columns]
        return sorted(found, key=lambda drift: (not drift.significant, -drift.size))

    def weak(self, errors: np.ndarray) -> list[Slice]:
        """For each column, the slice whose mean error most surely exceeds that of the other rows.

        The surest comes first.
        """

        def sides(column: Binned, within: np.ndarray) -> tuple[_Means, _Means]:
            inside = self._sums(column, errors, self.weights * within)
            return _means(inside), _means(everything - inside)

        everything = self._sums(Binned.whole(len(errors)), errors, self.weights)
        return self._best_of_each(None, sides, lambda share, difference: difference > 0)

    def changed(
        self,
        values: np.ndarray,
        is_new: np.ndarray,
        matters: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> list[Slice]:
        """The slices in which the new rows' mean value differs from the earlier rows'.

        The whole table and slices of two conditions are tried too, and the surest comes first.

        Args:
            values: One for each row, such as its residual.
            is_new: Which rows are new. The others should be weighted to be like them.
            matters: Takes slices' shares of the new rows and their differences, and says which
                are large enough to report.
        """

        def sides(column: Binned, within: np.ndarray) -> tuple[_Means, _Means]:
            weights = self.weights * within / self.weights[is_new].sum()
            new, old = (self._sums(column, values, weights * side) for side in (is_new, ~is_new))
            return _means(new), _means(old)

        found = self._best_of_each(None, sides, matters)
        for parent in found[:REFINED]:
            found += self._best_of_each(parent, sides, matters)[:1]
        whole = self._best(Binned.whole(len(values)), None, sides, matters, tests=1)
        return sorted([*found, whole] if whole else found, key=lambda each: -each.z)

    def _best_of_each(
        self, parent: Slice | None, sides: Callable, matters: Callable
    ) -> list[Slice]:
        tests = self._tests**2 if parent else self._tests
        found = (self._best(column, parent, sides, matters, tests) for column in self.columns)
        return sorted(filter(None, found), key=lambda each: -each.z)

    def _best(
        self, column: Binned, parent: Slice | None, sides: Callable, matters: Callable, tests: int
    ) -> Slice | None:
        """The column's surest slice among the `parent`'s rows, of those that matter."""
        within = parent.rows if parent else np.ones(len(self.weights), bool)
        ours, theirs = sides(column, within)
        difference, error = ours.mean - theirs.mean, _standard_error(ours, theirs)
        dof = np.minimum(ours.blocks, theirs.blocks) - 1
        eligible = (np.minimum(ours.rows, theirs.rows) >= FEWEST_ROWS) & (dof > 0)
        z = np.where(eligible & matters(ours.weight, difference), np.abs(difference) / error, 0)
        best = int(z.argmax())
        if z[best] <= (parent.z if parent else 0):
            return None
        conditions, columns = (parent.conditions, parent.columns) if parent else ((), ())
        if column.name:
            conditions, columns = (*conditions, column.conditions[best]), (*columns, column.name)
        return Slice(
            conditions,
            columns,
            within & column.rows(best),
            float(ours.mean[best]),
            float(theirs.mean[best]),
            stats.Estimate(float(difference[best]), float(error[best]), float(dof[best])),
            min(1.0, float(2 * stdtr(dof[best], -z[best])) * tests),
        )

    def _drift(self, column: Binned, old_weights: np.ndarray, new_weights: np.ndarray) -> Drift:
        old, new = self._shares(column, old_weights), self._shares(column, new_weights)
        change = new.mean - old.mean
        dof = np.maximum(np.minimum(old.blocks, new.blocks) - 1, 1)
        p_values = 2 * stdtr(dof, -np.abs(change) / _standard_error(old, new))
        beyond_chance = p_values * self._tests / 2 < ALPHA  # each slice has an opposite
        beyond_chance &= np.abs(change) >= LEAST_CHANGE
        sizes = 2 * np.abs(np.arcsin(new.mean**0.5) - np.arcsin(old.mean**0.5))
        # Of a slice and its opposite, the one that grew is named.
        best = np.lexsort((change <= 0, -sizes.round(6), ~beyond_chance))[0]
        size, significant = float(sizes[best]), bool(beyond_chance[best])
        if not column.ordered:
            # Many categories may each move a little. Pearson's test sees them together.
            joint_size, p_value = _pearson(old, new, len(column.labels))
            if p_value * len(self.columns) < ALPHA / 2:
                size, significant = max(size * significant, joint_size), True
        before, after = float(old.mean[best]), float(new.mean[best])
        return Drift(column.name, column.conditions[best], before, after, size, significant)

    def _shares(self, column: Binned, weights: np.ndarray) -> _Means:
        """Each slice's share of the weighted rows."""
        by_bin = self._by_block_and_bin(column, weights)
        totals = by_bin.sum(1, keepdims=True)
        share, variance, blocks = _ratio(by_bin @ column.members, totals)
        share = share.clip(0, 1)
        spread, rows = share * (1 - share), stats.effective_n(weights)
        if variance.sum() > 1e-12:  # groups make rows count for less (Rao and Scott)
            rows = min(rows, spread.sum() / variance.sum())
        return _Means(share, variance, spread, np.array(rows), blocks, totals.sum(0))

    def _sums(self, column: Binned, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The sums of w, wx, wx² and w², shaped (4, blocks, slices)."""
        weighted = weights * values
        terms = weights, weighted, weighted * values, weights**2
        return np.stack([self._by_block_and_bin(column, term) for term in terms]) @ column.members

    def _by_block_and_bin(self, column: Binned, values: np.ndarray) -> np.ndarray:
        bins = len(column.labels)
        sums = np.bincount(self._blocks * bins + column.codes, values, self._block_count * bins)
        return sums.reshape(-1, bins)


def _means(sums: np.ndarray) -> _Means:
    weights, weighted, squares, squared_weights = sums
    mean, variance, blocks = _ratio(weighted, weights)
    total = np.maximum(weights.sum(0), TINY)
    spread = np.maximum(squares.sum(0) / total - mean**2, 0)
    rows = total**2 / np.maximum(squared_weights.sum(0), TINY)
    return _Means(mean, variance, spread, np.where(blocks > 0, rows, 0), blocks, total)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From sums by block: the ratio of their totals, its variance, and the blocks that count."""
    blocks = (bottom > 1e-12 * bottom.max()).sum(0)  # less is the rounding of a subtraction
    total = np.where(blocks > 0, bottom.sum(0), np.inf)
    ratio = top.sum(0) / total
    variance = (((top - ratio * bottom) / total) ** 2).sum(0) * blocks / np.maximum(blocks - 1, 1)
    return ratio, variance, blocks


def _standard_error(first: _Means, second: _Means) -> np.ndarray:
    """The standard error of the difference of two means.

    A side that has none of the rare large values, by luck, seems not to vary. So each side is
    taken to vary at least as much as the rows of both sides do together.
    """
    counts = [np.maximum(side.rows, 1) for side in (first, second)]
    share = counts[0] / (counts[0] + counts[1])
    pooled = share * first.spread + (1 - share) * second.spread
    pooled = pooled + share * (1 - share) * (first.mean - second.mean) ** 2
    variance = np.maximum(first.variance, pooled / counts[0])
    variance = variance + np.maximum(second.variance, pooled / counts[1])
    return np.sqrt(np.maximum(variance, TINY))


def _pearson(old: _Means, new: _Means, bins: int) -> tuple[float, float]:
    """The size, comparable with Cohen's h, and the p-value of a change in the bins' shares."""
    before, after = old.mean[:bins], new.mean[:bins]
    pooled = (before * old.rows + after * new.rows) / (old.rows + new.rows)
    present = pooled > 0
    dof, chance = int(present.sum()) - 1, float(1 / old.rows + 1 / new.rows)
    if dof < 2:
        return 0.0, 1.0
    statistic = float(((after - before)[present] ** 2 / pooled[present]).sum()) / chance
    return (max(statistic - dof, 0) * chance) ** 0.5, float(chdtrc(dof, statistic))
