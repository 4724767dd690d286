"""Is an arm better than the baseline, beyond the luck of the seeds and of the validation rows?

Each run is reduced to jackknife pseudo-values, one for each block of rows. An arm is then a table
of seeds by blocks, and the variance of its mean follows from the table's two-way layout, as in
the multi-reader, multi-case studies of medical imaging.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from scipy.special import stdtrit

BLOCKS = 64
# For a 5% chance of any false verdict in a study: with few seeds the approximations add a little.
ALPHA = 0.045

Verdict = Literal["better", "worse", "unclear", "failed"]
Interval = tuple[float, float]


def blocks(units: np.ndarray) -> np.ndarray:
    """A block for each row. Units stay whole, and a few keep their order, which may be time's."""
    distinct, unit = np.unique(units, return_inverse=True)
    if len(distinct) <= BLOCKS:
        return unit
    return np.random.default_rng(0).permutation(len(distinct))[unit] % BLOCKS


def second_half(block: np.ndarray) -> np.ndarray:
    """Whole blocks. In time they are the later ones, so that neighbours seldom face each other."""
    return block > block.max() // 2


def pseudo_values(score: Callable[[np.ndarray], float], block: np.ndarray) -> np.ndarray:
    """One for each block. Their mean is the score, and their standard error is that of the score.

    `score` takes a mask of the rows to keep.
    """
    count, whole = block.max() + 1, score(np.ones(len(block), bool))
    if count == 1:
        return np.array([whole])
    without = np.array([score(block != left_out) for left_out in range(count)])
    return whole + (count - 1) * (without.mean() - without)


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The pseudo-values of the mean of several scores, from those of each on rows of its own."""
    mean, count = np.mean([part.mean() for part in parts]), sum(map(len, parts))
    return mean + np.concatenate([(part - mean) / len(part) for part in parts]) * count / len(parts)


def interval(
    arm: np.ndarray, baseline: np.ndarray, comparisons: int = 1, in_time: bool = False
) -> Interval | None:
    """For the mean of `arm - baseline`, both seeds by blocks. One block leaves the rows out.

    Blocks `in_time` follow one another, and neighbours may be alike.
    """
    difference = arm - baseline
    seeds, count = difference.shape
    if seeds < 2 or not np.isfinite(difference).all():
        return None
    terms = _seed_terms(arm, baseline)
    if count > 1:
        by_block = difference.mean(0)
        worth = _worth(by_block) if in_time else count
        terms.append((by_block.var() / (worth - 1), worth - 1))
    middle, variance = float(difference.mean()), sum(term for term, _ in terms)
    if variance <= 0:
        return middle, middle
    freedom = variance**2 / sum(term**2 / degrees for term, degrees in terms)  # Satterthwaite
    confidence = (1 - ALPHA) ** (1 / comparisons)  # Šidák
    reach = float(stdtrit(freedom, (1 + confidence) / 2) * variance**0.5)
    return middle - reach, middle + reach


def verdict(bounds: Interval | None, higher_is_better: bool) -> Verdict:
    if bounds is None or bounds[0] <= 0 <= bounds[1]:
        return "unclear"
    return "better" if (bounds[0] > 0) == higher_is_better else "worse"


def _worth(series: np.ndarray) -> float:
    """How many independent blocks tell as much, if each is like the last by a steady factor."""
    count, centred = len(series), series - series.mean()
    if not centred.any():
        return count
    likeness = centred[1:] @ centred[:-1] / (centred @ centred)
    likeness = max(0, likeness + (1 + 4 * likeness) / count)  # a short series understates it
    return max(2, count * (1 - likeness) / (1 + likeness))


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
    spreads = np.array([table.mean(1).var(ddof=1) for table in tables])
    # Welch's count, lowered as far as the variance is a small remainder of the spreads.
    return [(variance / seeds, (seeds - 1) * variance * spreads.sum() / (spreads**2).sum())]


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
