"""Which columns have moved between two sets of rows, and the weights that make the sets alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc, stdtrit

from heldout.scoring import stats

ALPHA = 0.02  # for each family of tests; few of them fail together, and all must be material too
# The least change in a share of the rows that matters. Cohen's h is 0.2 from 50% to 60%, and
# from 2% to 6%.
MATERIAL_H, MATERIAL_SHARE = 0.2, 0.03
QUANTILES = (0.02, *np.arange(1, 10) / 10, 0.98)


@dataclass(frozen=True)
class Sample:
    """Rows as the analysis sees them. Columns hold floats or text, with NaN for a missing cell."""

    columns: pd.DataFrame
    groups: np.ndarray
    weights: np.ndarray
    targets: Any = None
    predictions: Any = None
    outputs: Any = None  # the network's, from which the predictions follow

    @cached_property
    def blocks(self) -> np.ndarray:
        return stats.blocks(self.groups)


@dataclass(frozen=True)
class Binned:
    """One column of both samples, cut into the same cells. The last cell is for missing values."""

    name: str
    old: np.ndarray
    new: np.ndarray
    rules: list[str]  # such as "age ≤ 30", and then the opposite of each
    holds: np.ndarray  # cells by rules
    ordered: bool = False

    @property
    def cells(self) -> int:
        return len(self.holds)


@dataclass(frozen=True)
class Shift:
    """The rule on a column whose share of the rows has moved the most."""

    column: Binned
    rule: str
    before: float
    after: float
    size: float  # Cohen's h; 0 unless it is beyond chance

    @property
    def material(self) -> bool:
        return self.size >= MATERIAL_H

    def __str__(self) -> str:
        return f"{self.rule} in {self.after:.0%} of the rows, against {self.before:.0%} before"


def binned(name: str, old: pd.Series, new: pd.Series, most: int = 24) -> Binned:
    """Numbers are cut at the old quantiles. Text keeps its `most` common values."""
    both = pd.concat([old, new], ignore_index=True)
    if ordered := pd.api.types.is_float_dtype(both):
        known = np.sort(old.dropna()) if old.notna().any() else np.zeros(1)
        # The quartiles of the distinct values still cut a column that is mostly zeros.
        edges = np.union1d(
            np.quantile(known, QUANTILES, method="lower"),
            np.quantile(np.unique(known), [0.25, 0.5, 0.75], method="lower"),
        )
        codes, signs = np.searchsorted(edges, both), ("≤", ">")
        values, holds = [f"{edge:.6g}" for edge in edges], np.tri(len(edges), len(edges) + 1).T
    else:
        common = both.value_counts().index[:most]
        codes, signs = common.get_indexer(both) % (len(common) + 1), ("=", "≠")
        values, holds = [repr(value) for value in common], np.eye(len(common) + 1, len(common))
    codes = np.where(both.isna(), len(holds), codes)
    rules = [f"{name} {sign} {value}" for sign in signs for value in values]
    missing = np.arange(len(holds) + 1) == len(holds)
    holds = np.column_stack([np.pad(np.hstack([holds, 1 - holds]), ((0, 1), (0, 0))), missing])
    rules.append(f"{name} is empty")
    return Binned(name, codes[: len(old)], codes[len(old) :], rules, holds, ordered)


def critical(tests: float, *samples: Sample) -> float:
    """The z that chance seldom passes in so many two-sided tests. Few blocks make it larger."""
    count = min(sample.blocks.max() + 1 for sample in samples)
    dof = max(count - 1, 1) if count < stats.BLOCKS else np.inf
    return float(stdtrit(dof, 1 - ALPHA / 2 / tests))


def shifts(columns: Sequence[Binned], old: Sample, new: Sample, weights: np.ndarray) -> list[Shift]:
    """A shift for each column, the largest first, with `weights` on the old rows."""
    limit = critical(max(1, sum(len(column.rules) for column in columns) / 2), old, new)
    found = []
    for column in columns:
        sides = (
            _shares(column, column.old, old, weights),
            _shares(column, column.new, new, new.weights),
        )
        (before, _, n_old), (after, _, n_new) = sides
        # A rule that no row of one sample meets would seem not to vary there.
        pooled = (before * n_old + after * n_new) / (n_old + n_new)
        variance = sum(np.maximum(own, pooled * (1 - pooled) / n) for _, own, n in sides)
        real = np.abs(after - before) > np.maximum(limit * np.sqrt(variance), MATERIAL_SHARE)
        sizes = 2 * (np.arcsin(after**0.5) - np.arcsin(before**0.5))
        best = np.argmax((np.abs(sizes) + 1e-6 * np.sign(sizes)) * (real + 1e-3))  # one that grew
        size = abs(sizes[best]) * real[best]
        if not column.ordered and (dof := len(column.rules) // 2 - 1) > 4:
            # Many categories may each move a little. Pearson's test sees them together.
            chance = 1 / n_old + 1 / n_new
            chi2 = ((after - before) ** 2 / pooled.clip(1e-12))[: dof + 1].sum() / chance
            if chdtrc(dof, chi2) < ALPHA / 2 / len(columns):
                size = max(size, ((chi2 - dof) * chance) ** 0.5)
        found.append(Shift(column, column.rules[best], before[best], after[best], size))
    return sorted(found, key=lambda shift: -shift.size)


def raked(columns: Sequence[Binned], weights: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Weights that give the old rows the shares that the new ones have under `wanted`."""
    for column in list(columns) * 4:
        before = np.bincount(column.old, weights, column.cells) / weights.sum()
        after = np.bincount(column.new, wanted, column.cells) / wanted.sum()
        weights = weights * (after / np.maximum(before, 1e-12) + 1e-6)[column.old]
    return weights / weights.mean()


def drivers(columns: Sequence[Binned], old: Sample, new: Sample) -> list[Shift]:
    """The few shifted columns from which the other columns' shifts follow, by stepwise raking."""
    plain = {shift.column.name: shift for shift in shifts(columns, old, new, old.weights)}
    chosen: list[Shift] = []
    remaining = list(plain.values())
    while remaining and remaining[0].size and len(chosen) < 6:
        chosen.append(plain.pop(remaining[0].column.name))
        weights = raked([shift.column for shift in chosen], old.weights, new.weights)
        remaining = shifts([shift.column for shift in plain.values()], old, new, weights)
    return chosen


def _shares(
    column: Binned, codes: np.ndarray, sample: Sample, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each rule's share of the rows, its variance between blocks, and the effective row count."""
    count = sample.blocks.max() + 1
    table = np.bincount(sample.blocks * column.cells + codes, weights, count * column.cells)
    table = table.reshape(count, -1) / weights.sum()
    met = table @ column.holds
    shares = met.sum(0).clip(0, 1)
    variance = ((met - table.sum(1)[:, None] * shares) ** 2).sum(0) * count / max(count - 1, 1)
    # Rao and Scott's design effect. A constant column may be constant within each group.
    binomial = float(shares @ (1 - shares))
    n = binomial / variance.sum() if variance.sum() > 1e-12 else len(np.unique(sample.groups))
    return shares, variance, min(n, stats.effective_n(weights))
