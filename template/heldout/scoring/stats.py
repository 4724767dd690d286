"""How sure a score is, or a difference of scores. Every interval in heldout comes from here.

Rows are gathered into blocks that keep groups and stretches of time whole, and a jackknife over
the blocks gives the standard error. A score is any function of row weights::

    hits = prediction == target
    accuracy = estimate(lambda weights: weights @ hits / weights.sum(1), groups)
    accuracy.interval(limits=(0, 1))

For a paired difference, estimate `first(weights) - second(weights)`. For scores on different
rows, subtract their estimates. To compare arms, which are variants of a recipe that were each
trained with several seeds, see `interval`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

BLOCKS = 64  # enough that Student's t is within 2% of the normal quantile
TAIL = 0.025  # on each side of a 95% interval
# For a 5% chance of any false verdict in a study: with few seeds the approximations add a little.
ALPHA = 0.045
MOST_WEIGHTS = 4_000_000  # in one call of a score, which bounds the memory
MOST_LOG = 50  # caps the half width of an interval on the log scale, so that it stays finite
MOST_SEEDS = 50  # `seeds_to_settle` advises no more seeds than this

Verdict = Literal["better", "worse", "unclear", "failed"]
Interval = tuple[float, float]
Term = tuple[float, float]  # a part of a variance, and its degrees of freedom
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
        return float(stdtrit(self.dof, 1 - TAIL / tests)) * self.error

    def positive(self, tests: int = 1) -> bool:
        """Whether the whole interval lies above 0."""
        return self.value > self.half_width(tests)

    def interval(self, limits: Interval = (-np.inf, np.inf), most_n: float = np.inf) -> Interval:
        """The 95% interval of a score that cannot pass these `limits`.

        Between two limits it is a binomial interval for the effective number of rows (Korn and
        Graubard). A few rows may all be right by luck, and then seem not to vary, so that number
        is at most `most_n`. With one limit, it is symmetric in the log of the distance to it.
        """
        (low, high), value, half_width = limits, self.value, self.half_width()
        if not np.isfinite(value + half_width):
            return limits
        if np.isfinite(high - low):
            share = float(np.clip((value - low) / (high - low), 0, 1))
            n = most_n
            if half_width and 0 < share < 1:
                z = ndtri(1 - TAIL)
                n = min(n, share * (1 - share) * (z * (high - low) / half_width) ** 2)
            if not np.isfinite(n):
                return value, value
            lower, upper = _binomial_interval(share, n)
            return low + (high - low) * lower, low + (high - low) * upper
        for limit in limits:
            if np.isfinite(limit) and value != limit:
                factor = np.exp(min(half_width / abs(value - limit), MOST_LOG))
                ends = np.sort(limit + (value - limit) * np.array([1 / factor, factor]))
                return float(ends[0]), float(ends[1])
        return value - half_width, value + half_width

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The difference of two estimates that come from different rows (Welch)."""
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
    """Estimate `top.mean() / bottom.mean()` in closed form. `ratio(x, 1, groups)` is a mean."""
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
    """A mask of the rows in the later half of the blocks, so neighbours in time stay together."""
    return block > block.max() // 2


def jackknife(score: Score, block: np.ndarray) -> np.ndarray:
    """A pseudo-value for each block. Their mean and its standard error are those of the score.

    A `score` that returns several values for each draw gives a column for each.
    """
    count = block.max() + 1
    left_out = np.arange(-1, count if count > 1 else 0)  # the first draw keeps every row
    calls = min(len(left_out), math.ceil(len(left_out) * len(block) / MOST_WEIGHTS))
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
    """The pseudo-values of the mean of several scores, each of which was taken on other rows."""
    mean, count = np.mean([part.mean() for part in parts]), sum(map(len, parts))
    return mean + np.concatenate([(part - mean) / len(part) for part in parts]) * count / len(parts)


def interval(
    arm: np.ndarray, baseline: np.ndarray, comparisons: int = 1, in_time: bool = False
) -> Interval | None:
    """The interval for the mean of `arm - baseline`, allowing for both the seeds and the rows.

    The variance follows from the two-way layout, as in the multi-reader, multi-case studies of
    medical imaging.

    Args:
        arm: `jackknife` values, shaped (seeds, blocks). With one block, only the seeds vary.
        baseline: likewise.
        comparisons: how many arms face this baseline.
        in_time: the blocks follow one another, and neighbours may be alike.
    """
    difference = arm - baseline
    if len(difference) < 2 or not np.isfinite(difference).all():
        return None
    alpha = _alpha_of_each(comparisons)
    blocks_term = _blocks_term(difference, in_time)
    seeds_term = _seeds_term(arm, baseline, paired=_correlated(arm.mean(1), baseline.mean(1)))
    half_width = _half_width([seeds_term, blocks_term], alpha)
    if len(difference) == 2:
        half_width = min(half_width, _two_paired_seeds(difference, blocks_term, alpha))
    middle = float(difference.mean())
    return middle - half_width, middle + half_width


def seeds_to_settle(
    arm: np.ndarray, baseline: np.ndarray, comparisons: int = 1, in_time: bool = False
) -> int | None:
    """How many seeds would give a verdict, if the difference and its variances stayed as they are.

    The arguments are those of `interval`, with three seeds or more. None if MOST_SEEDS would not.
    """
    difference = arm - baseline
    seeds, count = difference.shape
    paired = _correlated(arm.mean(1), baseline.mean(1))
    seed_variance, seed_dof = _seeds_term(arm, baseline, paired)
    block_variance, block_dof = _blocks_term(difference, in_time)
    # The part of the blocks' variance that comes from seeds erring on different rows also shrinks.
    shrinking = min(block_variance, _interaction(difference) / (seeds * count))
    for more in range(seeds + 1, MOST_SEEDS + 1):
        terms = [
            (seed_variance * seeds / more, seed_dof * (more - 1) / (seeds - 1)),
            (block_variance - shrinking * (1 - seeds / more), block_dof),
        ]
        if _half_width(terms, _alpha_of_each(comparisons)) < abs(difference.mean()):
            return more
    return None


def verdict(bounds: Interval | None, higher_is_better: bool) -> Verdict:
    """What the interval of a difference says."""
    if bounds is None or bounds[0] <= 0 <= bounds[1]:
        return "unclear"
    return "better" if (bounds[0] > 0) == higher_is_better else "worse"


def _binomial_interval(share: float, n: float) -> Interval:
    """A 95% interval midway between Jeffreys', which can cover too little, and Clopper-Pearson."""
    hits, misses = n * share, n * (1 - share)
    lower = betaincinv(hits + 0.25, misses + 0.75, TAIL) if share > 0 else 0
    upper = betaincinv(hits + 0.75, misses + 0.25, 1 - TAIL) if share < 1 else 1
    return float(min(lower, share)), float(max(upper, share))


def _alpha_of_each(comparisons: int) -> float:
    """The level of each comparison at which any false verdict has the chance ALPHA (Šidák)."""
    return 1 - (1 - ALPHA) ** (1 / comparisons)


def _half_width(terms: Sequence[Term], alpha: float) -> float:
    error, dof = _summed(terms)
    return float(stdtrit(dof, 1 - alpha / 2) * error)


def _two_paired_seeds(difference: np.ndarray, blocks_term: Term, alpha: float) -> float:
    """The half width where two seeds are paired, which helps if each moves both arms alike.

    Two seeds can agree by luck, so this is Banerjee's cautious interval, in which each term keeps
    its own degrees of freedom. It has half the `alpha`, since it is a second chance of a verdict.
    """
    terms = [(difference.mean(1).var(ddof=1) / 2, 1), blocks_term]
    return math.hypot(*(_half_width([term], alpha / 2) for term in terms))


def _summed(terms: Sequence[Term]) -> tuple[float, float]:
    """The standard error and dof of a sum, from its terms' variances and dof (Satterthwaite)."""
    variance = sum(term for term, _ in terms)
    scatter = sum(term**2 / dof for term, dof in terms if term)
    return variance**0.5, variance**2 / scatter if scatter else np.inf


def _effective_periods(series: np.ndarray) -> float:
    """How many independent blocks tell as much, for a first-order autoregressive series."""
    count, centred = len(series), series - series.mean()
    if not centred.any():
        return count
    correlation = centred[1:] @ centred[:-1] / (centred @ centred)
    correlation = max(0, correlation + (1 + 4 * correlation) / count)  # short series understate it
    return max(2, count * (1 - correlation) / (1 + correlation))


def _blocks_term(difference: np.ndarray, in_time: bool) -> Term:
    """What the choice of rows adds to the variance of the mean difference."""
    by_block = difference.mean(0)
    if len(by_block) == 1:
        return 0, 0
    dof = (_effective_periods(by_block) if in_time else len(by_block)) - 1
    return by_block.var() / dof, dof


def _seeds_term(arm: np.ndarray, baseline: np.ndarray, paired: bool) -> Term:
    """What the seeds add, less the part that the blocks' term holds too."""
    seeds, count = arm.shape
    tables = [arm - baseline] if paired else [arm, baseline]
    totals = np.array([table.mean(1).var(ddof=1) for table in tables])
    variance = totals.sum() - sum(map(_interaction, tables)) / count
    if variance <= 0:
        return 0, 0
    # Welch's count, lowered as far as the variance is a small remainder of the totals.
    return variance / seeds, (seeds - 1) * variance * totals.sum() / (totals**2).sum()


def _interaction(table: np.ndarray) -> float:
    """The variance that comes from seeds erring on different blocks."""
    seeds, count = table.shape
    rest = table - table.mean(1, keepdims=True) - table.mean(0) + table.mean()
    return (rest**2).sum() / ((seeds - 1) * max(count - 1, 1))


def _correlated(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether a seed clearly moves both arms. Only then is pairing worth half the seeds' dof."""
    if len(first) < 3 or not (first.var() and second.var()):
        return False
    t = stdtrit(len(first) - 2, 1 - ALPHA)
    return np.corrcoef(first, second)[0, 1] > t / np.sqrt(t**2 + len(first) - 2)
