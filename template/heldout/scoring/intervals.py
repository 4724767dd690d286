"""The 95% interval of each held-out score."""

from dataclasses import replace

import numpy as np
import pandas as pd

from heldout.scoring import stats
from heldout.scoring.results import RowResults

LIMITS = {
    **dict.fromkeys(("accuracy", "f1", "auroc", "average_precision"), (0.0, 1.0)),
    **dict.fromkeys(("loss", "rmse", "mae"), (0.0, np.inf)),
    "r2": (-np.inf, 1.0),
}
# However well a few rows were scored, each row of the rarer class tells as much as this many
# independent trials at most. benchmarks/coverage.py checks the intervals that result.
TRIALS = {"f1": 2, "average_precision": 2, "auroc": 4}
ENOUGH_ROWS, ENOUGH_RARE = 20_000, 300  # to measure a score's variance on


def subset(results: RowResults, rows: np.ndarray) -> RowResults:
    """The results of these rows alone."""
    parts = {name: getattr(results, name) for name in ("groups", "outputs", "target", "weights")}
    kept = {name: part[rows] for name, part in parts.items() if part is not None}
    return replace(results, **kept, logged={k: v[rows] for k, v in results.logged.items()})


def whole_groups(groups: np.ndarray, most: float) -> np.ndarray:
    """About `most` rows, drawn by group. Where the groups are few, rows from each of them."""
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
        sample = subset(results, whole_groups(results.groups, enough))
        if (groups := len(np.unique(sample.groups))) < (every := len(np.unique(results.groups))):
            part, fraction = sample, groups / every
    found = {}
    for name in results.names:
        estimate = part.estimate(name)
        value = estimate.value if part is results else results.scores[name]
        found[name] = stats.Estimate(value, estimate.error * fraction**0.5, estimate.dof)
    return found


def intervals(
    results: RowResults, found: dict[str, stats.Estimate] | None = None
) -> dict[str, list[float]]:
    """Of the scores that have one: a single group, say, shows nothing of how groups vary."""
    bounds, rarer = {}, max(_rarer(results), 1)
    independent = results.weights is None and pd.Index(results.groups).is_unique
    for name, estimate in (found or estimates(results)).items():
        if name == "accuracy" and estimate.dof and independent:
            estimate = replace(estimate, dof=np.inf)  # a binomial interval allows for few mistakes
        low, high = LIMITS.get(name, (-np.inf, np.inf))
        # An own score may bear a usual name and have another range.
        limits = (low, high) if low <= estimate.value <= high else (-np.inf, np.inf)
        most_n = min(len(results), TRIALS.get(name, np.inf) * rarer)
        if np.isfinite([estimate.value, *(ends := estimate.interval(limits, most_n))]).all():
            bounds[name] = list(ends)
    return bounds


def class_counts(results: RowResults) -> dict[str, int]:
    """The rows of each class, or with each label. Empty where there are none to count."""
    targets = results.targets
    if targets is None or not (labels := results.module.task.labels) or targets.ndim > 2:
        return {}
    counts = (
        np.bincount(targets[targets >= 0], minlength=len(labels))
        if targets.ndim == 1
        else targets.sum(0)
    )
    return dict(zip(labels, counts.tolist(), strict=False))


def _rarer(results: RowResults) -> int:
    """How many rows are not of the commonest class."""
    counts = class_counts(results)
    single = counts and results.targets.ndim == 1
    return len(results) - max(counts.values()) if single else len(results)
