"""How sure a score is, or a difference of scores. Every interval in heldout comes from here.

Rows are gathered into blocks that keep groups and stretches of time whole, and a jackknife over
the blocks gives the standard error. A score is any function of row weights::

    hits = prediction == target
    accuracy = estimate(lambda weights: weights @ hits / weights.sum(1), groups)
    accuracy.interval(limits=(0, 1))

For a paired difference, estimate `first(weights) - second(weights)`. For scores on different
rows, subtract their estimates. To compare arms that were trained with several seeds, see
`interval`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

BLOCKS = 64
# For a 5% chance of any false verdict in a study: with few seeds the approximations add a little.
ALPHA = 0.045
MOST_WEIGHTS = 4_000_000  # in one call of a score, which bounds the memory

Verdict = Literal["better", "worse", "unclear", "failed"]
Interval = tuple[float, float]
Score = Callable[[np.ndarray], np.ndarray]  # weights (draws, rows) to (draws,) or (draws, scores)


@dataclass(frozen=True)
class Estimate:
    """A value, its standard error, and that error's degrees of freedom.

    Example: `(Estimate(0.9, 0.01, 60) - Estimate(0.8, 0.02, 60)).positive()` is true.
    """

    value: float
    error: float
    dof: float

    def half_width(self, tests: int = 1) -> float:
        """Half the symmetric 95% interval, widened for so many `tests` (Bonferroni)."""
        if self.dof < 1:
            return np.inf
        return float(stdtrit(self.dof, 1 - 0.025 / tests)) * self.error

    def positive(self, tests: int = 1) -> bool:
        """Whether the whole interval lies above 0."""
        return self.value > self.half_width(tests)

    def interval(self, limits: Interval = (-np.inf, np.inf), most_n: float = np.inf) -> Interval:
        """The 95% interval, which leans away from the `limits` that the score cannot pass.

        Between two limits it is a binomial interval for the effective number of rows (Korn and
        Graubard). A few rows may all be right by luck, and then seem not to vary, so that number
        is at most `most_n`. With one limit, it is symmetric in the log of the distance to it.
        """
        (low, high), value, half_width = limits, self.value, self.half_width()
        if not np.isfinite(value + half_width):
            return limits
        if np.isfinite(high - low):
            p = float(np.clip((value - low) / (high - low), 0, 1))
            n = p * (1 - p) * (ndtri(0.975) * (high - low) / half_width) ** 2 if half_width else 0
            if not np.isfinite(n := min(n or most_n, most_n)):
                return value, value
            # Between Jeffreys' interval (1/2), which can cover too little, and the exact one (1).
            lower = betaincinv(n * p + 0.25, n * (1 - p) + 0.75, 0.025) if p > 0 else 0
            upper = betaincinv(n * p + 0.75, n * (1 - p) + 0.25, 0.975) if p < 1 else 1
            ends = low + (high - low) * np.array([min(lower, p), max(upper, p)])
            return float(ends[0]), float(ends[1])
        for limit in limits:
            if np.isfinite(limit) and value != limit:
                factor = np.exp(min(half_width / abs(value - limit), 50))
                ends = np.sort(limit + (value - limit) * np.array([1 / factor, factor]))
                return float(ends[0]), float(ends[1])
        return value - half_width, value + half_width

    def __sub__(self, other: "Estimate") -> "Estimate":
        """For estimates from different rows (Welch)."""
        if min(self.dof, other.dof) < 1:
            return Estimate(self.value - other.value, np.inf, 0)
        terms = [(each.error**2, each.dof) for each in (self, other)]
        return Estimate(self.value - other.value, *_summed(terms))

    def __str__(self) -> str:
        return f"{self.value:z.2f} ± {self.half_width():z.2f}"


def estimate(score: Score, groups: np.ndarray, in_time: bool = False) -> Estimate:
    """A score with its uncertainty, for new groups like these.

    Args:
        score: takes row weights shaped (draws, rows) and returns one value for each draw.
        groups: an id for each row. For independent rows, `np.arange(rows)`.
        in_time: the ids rise with time, so that neighbours may be alike.
    """
    values = jackknife(score, blocks(groups, in_time))
    if not np.isfinite(values).all():  # as when one block holds all the positives
        values = score(np.ones((1, len(groups))))
    return from_pseudo_values(values, in_time)


def ratio(top: np.ndarray, bottom: np.ndarray | float, groups: np.ndarray) -> Estimate:
    """Of two means over the same rows, in closed form. `ratio(x, 1, groups)` is a plain mean."""
    bottom = np.broadcast_to(bottom, top.shape)
    total = max(float(bottom.sum()), 1e-12)
    value = float(top.sum()) / total
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], top - value * bottom)
    count = len(sums)
    variance = float(sums @ sums) * count / max(count - 1, 1)
    return Estimate(value, variance**0.5 / total, count - 1)


def effective_n(weights: np.ndarray) -> float:
    """Kish's count of the equally weighted rows, or equally large groups, that tell as much."""
    return float(weights.sum() ** 2 / max(weights @ weights, 1e-300))


def blocks(groups: np.ndarray, in_time: bool = False) -> np.ndarray:
    """A block for each row's group id. Groups stay whole, and `in_time` keep their order."""
    distinct, group = np.unique(groups, return_inverse=True)
    if len(distinct) <= BLOCKS:
        return group
    if in_time:
        return group * BLOCKS // len(distinct)
    return np.random.default_rng(0).permutation(len(distinct))[group] % BLOCKS


def second_half(block: np.ndarray) -> np.ndarray:
    """Whole blocks. In time they are the later ones, so that neighbours seldom face each other."""
    return block > block.max() // 2


def jackknife(score: Score, block: np.ndarray) -> np.ndarray:
    """A pseudo-value for each block. Their mean is the score, and their standard error is its own.

    A `score` that returns several values for each draw gives a column for each.
    """
    count = block.max() + 1
    left_out = np.arange(-1, count if count > 1 else 0)  # the first draw keeps every row
    calls = min(len(left_out), -(-len(left_out) * len(block) // MOST_WEIGHTS))
    draws = ((block != some[:, None]).astype(float) for some in np.array_split(left_out, calls))
    whole, without = np.split(np.concatenate([score(weights) for weights in draws]), [1])
    return whole if count == 1 else whole + (count - 1) * (without.mean(0) - without)


def from_pseudo_values(values: np.ndarray, in_time: bool = False) -> Estimate:
    """The estimate from one score's pseudo-values."""
    mean = float(values.mean())
    squares = (values - mean) ** 2
    if len(values) < 2 or not np.isfinite(mean):
        return Estimate(mean, np.inf, 0)
    count = _effective_periods(values) if in_time else len(values)
    dof = count - 1
    if squares.var() > 0:
        # A variance that a few blocks make, as with rare positives, is known less well.
        dof = min(dof, 2 * len(values) * squares.mean() ** 2 / squares.var())
    return Estimate(mean, float(squares.mean() / (count - 1)) ** 0.5, max(float(dof), 1))


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The pseudo-values of the mean of several scores, from those of each on rows of its own."""
    mean, count = np.mean([part.mean() for part in parts]), sum(map(len, parts))
    return mean + np.concatenate([(part - mean) / len(part) for part in parts]) * count / len(parts)


def interval(
    arm: np.ndarray, baseline: np.ndarray, comparisons: int = 1, in_time: bool = False
) -> Interval | None:
    """For the mean of `arm - baseline`, beyond the luck of both the seeds and the rows.

    The variance follows from the two-way layout, as in the multi-reader, multi-case studies of
    medical imaging.

    Args:
        arm: pseudo-values, seeds by blocks. With one block, only the seeds' luck counts.
        baseline: likewise.
        comparisons: how many arms face this baseline.
        in_time: the blocks follow one another, and neighbours may be alike.
    """
    difference = arm - baseline
    seeds, count = difference.shape
    if seeds < 2 or not np.isfinite(difference).all():
        return None
    terms = _seed_terms(arm, baseline)
    if count > 1:
        by_block = difference.mean(0)
        periods = _effective_periods(by_block) if in_time else count
        terms.append((by_block.var() / (periods - 1), periods - 1))
    middle, (error, dof) = float(difference.mean()), _summed(terms)
    confidence = (1 - ALPHA) ** (1 / comparisons)  # Šidák
    half_width = float(stdtrit(dof, (1 + confidence) / 2) * error)
    return middle - half_width, middle + half_width


def verdict(bounds: Interval | None, higher_is_better: bool) -> Verdict:
    """What the interval of a difference says."""
    if bounds is None or bounds[0] <= 0 <= bounds[1]:
        return "unclear"
    return "better" if (bounds[0] > 0) == higher_is_better else "worse"


def _summed(terms: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The standard error and dof of a sum, from its terms' variances and dof (Satterthwaite)."""
    variance = sum(term for term, _ in terms)
    scatter = sum(term**2 / dof for term, dof in terms)
    return variance**0.5, variance**2 / scatter if scatter else np.inf


def _effective_periods(series: np.ndarray) -> float:
    """How many independent blocks tell as much, for a first-order autoregressive series."""
    count, centred = len(series), series - series.mean()
    if not centred.any():
        return count
    correlation = centred[1:] @ centred[:-1] / (centred @ centred)
    correlation = max(0, correlation + (1 + 4 * correlation) / count)  # short series understate it
    return max(2, count * (1 - correlation) / (1 + correlation))


def _seed_terms(arm: np.ndarray, baseline: np.ndarray) -> list[tuple[float, float]]:
    """What the seeds add to the variance, with degrees of freedom."""
    seeds = len(arm)
    first, second = arm.mean(1), baseline.mean(1)
    # Pairing halves the degrees of freedom, so it is used where a seed clearly moves both arms.
    # Without it the interval is only wider than it need be.
    paired = seeds > 2 and _correlated(first, second)
    tables = [arm - baseline] if paired else [arm, baseline]
    variance = sum(_seed_variance(table) for table in tables)
    if variance <= 0:
        return []
    totals = np.array([table.mean(1).var(ddof=1) for table in tables])
    # Welch's count, lowered as far as the variance is a small remainder of the totals.
    return [(variance / seeds, (seeds - 1) * variance * totals.sum() / (totals**2).sum())]


def _seed_variance(table: np.ndarray) -> float:
    """Less the part due to seeds erring on different rows, which the blocks' variance holds too."""
    seeds, count = table.shape
    means = table.mean(1, keepdims=True)
    rest = table - means - table.mean(0) + table.mean()
    return means.var(ddof=1) - (rest**2).sum() / ((seeds - 1) * max(count - 1, 1) * count)


def _correlated(first: np.ndarray, second: np.ndarray) -> bool:
    if not (first.var() and second.var()):
        return False
    t = stdtrit(len(first) - 2, 1 - ALPHA)
    return np.corrcoef(first, second)[0, 1] > t / np.sqrt(t**2 + len(first) - 2)
