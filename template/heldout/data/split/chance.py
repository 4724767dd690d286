"""Whether two tables have more equal rows than chance would give them."""

import numpy as np

# A log-likelihood ratio that chance reaches about once in 100,000 tries. Dozens of keys are tried
# on each of a project's snapshots.
CONVINCING = 10.0


def evidence(hits: np.ndarray, by_chance: np.ndarray) -> float:
    """The log-likelihood ratio of a G-test that the first trials succeed more often, or else 0."""
    if hits.mean() <= by_chance.mean():
        return 0.0
    together = np.concatenate([hits, by_chance])
    return _log_likelihood(hits) + _log_likelihood(by_chance) - _log_likelihood(together)


def count_in(ordered: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """How often each wanted value occurs among the ordered ones."""
    return np.searchsorted(ordered, wanted, "right") - np.searchsorted(ordered, wanted)


def _log_likelihood(trials: np.ndarray) -> float:
    counts = np.bincount(trials)
    counts = counts[counts > 0]
    return float(counts @ np.log(counts / len(trials)))
