"""The 95% interval of each held-out score."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from heldout.scoring import stats
from heldout.scoring.results import RowResults

SHARE, PERCENT, POSITIVE, ANY = (0.0, 1.0), (0.0, 100.0), (0.0, np.inf), (-np.inf, np.inf)
LIMITS = {
    **dict.fromkeys(("accuracy", "f1", "auroc", "average_precision"), SHARE),
    **dict.fromkeys(("loss", "rmse", "mae"), POSITIVE),
    "r2": (-np.inf, 1.0),
}
# In the name of a user's score, these words say that it is a share, or an error with no maximum.
SHARE_WORDS = {"acc", "accuracy", "f1", "auc", "auroc", "ap", "map", "precision", "recall"}
SHARE_WORDS |= {"iou", "miou", "jaccard", "dice", "em", "match", "bleu", "rouge"}
ERROR_WORDS = {"loss", "nll", "mse", "rmse", "mae"}
# However well a few rows were scored, each row of the rarer class tells as much as this many
# independent trials at most. benchmarks/coverage.py checks the intervals that result.
TRIALS = {"f1": 2, "average_precision": 2, "auroc": 4}
ENOUGH_ROWS, ENOUGH_RARE = 20_000, 300  # rows, and rows of rarer classes, to measure a variance on
ENDS = ("plot_lower_bound", "plot_upper_bound")  # where a torchmetrics object declares its range
ROUNDING = 1e-6  # the rounding error of a score that was logged in float32


def whole_groups(groups: np.ndarray, most: float) -> np.ndarray:
    """The positions of about `most` rows, drawn as whole groups.

    If that would leave too few groups for an interval, rows are drawn from all of them instead.
    """
    if len(groups) <= most:
        return np.arange(len(groups))
    random, group = np.random.default_rng(0), np.unique(groups, return_inverse=True)[1]
    many = group.max() * most / len(groups) > stats.BLOCKS
    draws = random.random(group.max() + 1)[group] if many else random.random(len(groups))
    return np.flatnonzero(draws < most / len(groups))


def estimates(results: RowResults) -> dict[str, stats.Estimate]:
    """Each score with its standard error."""
    part, fraction = results, 1.0
    if len(results) > 2 * ENOUGH_ROWS and not results.in_time:
        enough = max(ENOUGH_ROWS, ENOUGH_RARE * len(results) / max(_rarer(results), 1))
        sample = results.take(whole_groups(results.groups, enough))
        kept, every = len(np.unique(sample.groups)), len(np.unique(results.groups))
        if kept < every:
            part, fraction = sample, kept / every
    found = {}
    for name in results.names:
        estimate = part.estimate(name)
        value = estimate.value if part is results else results.scores[name]
        found[name] = stats.Estimate(value, estimate.error * fraction**0.5, estimate.dof)
    return found


def intervals(
    results: RowResults, found: dict[str, stats.Estimate] | None = None
) -> dict[str, list[float]]:
    """The interval of each score that has one. A single group, say, shows no variation."""
    bounds = {}
    for name, estimate in (found or estimates(results)).items():
        if name in results.row_scores:
            ends = _of_row_scores(results, name, estimate)
        else:
            ends = _of_computed(results, name, estimate)
        if ends and np.isfinite([estimate.value, *ends]).all():
            bounds[name] = list(ends)
    return bounds


def _of_computed(results: RowResults, name: str, estimate: stats.Estimate) -> stats.Interval:
    independent = results.weights is None and pd.Index(results.groups).is_unique
    if name == "accuracy" and estimate.dof and independent:
        estimate = replace(estimate, dof=np.inf)  # a binomial interval allows for few mistakes
    limits = _limits(name, estimate.value, np.array([estimate.value]))
    declared: Any = [getattr(results.metrics.get(name), end, None) for end in ENDS]
    if None not in declared and declared[0] <= estimate.value <= declared[1]:
        limits = declared[0], declared[1]
    telling_rows = _rarer(results)
    if name == "f1" and results.module.task.kind == "binary":  # it needs no negative row
        telling_rows = int(results.targets.sum())
    trials = min(len(results), TRIALS.get(name, np.inf) * max(telling_rows, 1))
    return estimate.interval(limits, trials)


def _of_row_scores(
    results: RowResults, name: str, estimate: stats.Estimate
) -> stats.Interval | None:
    values = results.row_scores[name]
    limits = _limits(name, estimate.value, values)
    if not np.isfinite(estimate.value):
        return None
    if np.ptp(values) > ROUNDING * np.abs(values).max():
        return estimate.interval(limits)
    # All the rows score the same. If they are all right or all wrong, a binomial interval applies.
    for end in limits if np.isfinite(limits).all() else ():
        if abs(estimate.value - end) <= ROUNDING:
            return stats.Estimate(end, 0.0, estimate.dof).interval(limits, len(results))
    return None


def _limits(name: str, score: float, values: np.ndarray) -> stats.Interval:
    """The range of a score: the one that its name implies, else the narrowest that holds `values`.

    A user's score may have a usual name but another range, so a range must also hold `score`.
    """
    words = set(re.split(r"[^a-z0-9]+", name.lower()))
    implied = [LIMITS[name]] if name in LIMITS else []
    if words & ERROR_WORDS:
        implied += [POSITIVE, ANY]
    elif words & SHARE_WORDS:
        implied += [SHARE, PERCENT]
    for low, high in implied:
        if low - ROUNDING <= score <= high + ROUNDING:
            return low, high
    for low, high in (SHARE, POSITIVE) if len(values) > 1 else ():
        if low - ROUNDING <= values.min() and values.max() <= high + ROUNDING:
            return low, high
    return ANY


def class_counts(results: RowResults) -> dict[str, int]:
    """The rows of each class, or with each label. Empty where there are none to count."""
    targets = results.targets
    if targets is None or targets.ndim > 2 or not results.module.task.labels:
        return {}
    labels = results.module.task.labels
    if targets.ndim == 1:
        counts = np.bincount(targets[targets >= 0], minlength=len(labels))
    else:
        counts = targets.sum(0)
    return dict(zip(labels, counts.tolist(), strict=False))


def _rarer(results: RowResults) -> int:
    """How many rows are not of the commonest class."""
    counts = class_counts(results)
    single = counts and results.targets.ndim == 1
    return len(results) - max(counts.values()) if single else len(results)
