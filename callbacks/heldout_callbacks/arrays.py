"""Sampling and counting the rows of an array."""

import numpy as np


def evenly(count: int, most: int) -> np.ndarray:
    """Up to `most` positions, spread over `count`."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.intp)


def among(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`np.isin`, which is several times slower on hashes."""
    known = np.sort(known)
    return known[known.searchsorted(values).clip(max=len(known) - 1)] == values


def value_counts(rows: np.ndarray) -> np.ndarray:
    """For each cell, how many rows hold the same value in that column."""
    order = np.argsort(rows.T, axis=1)
    ranked = np.take_along_axis(rows.T, order, axis=1)
    starts = np.ones(ranked.shape, bool)
    starts[:, 1:] = ranked[:, 1:] != ranked[:, :-1]
    runs = starts.cumsum().reshape(ranked.shape)
    counts = np.empty(ranked.shape, np.int64)
    np.put_along_axis(counts, order, np.bincount(runs.ravel())[runs], axis=1)
    return counts.T


def independent_fraction(x: np.ndarray, labels: np.ndarray | None = None) -> float:
    """The fraction of rows that are unlike the row before, beside other rows of their class.

    It is near 1 for independent rows, and low for a smooth series or for a few groups in a row.
    """
    if len(x) < 2:
        return 1.0
    x = x.reshape(len(x), -1)
    x = x[:, evenly(x.shape[1], 64)].astype(np.float64)
    x /= x.std(0) + 1e-12
    first = evenly(len(x) - 1, 512)
    order = np.random.default_rng(0).permutation(len(x))
    if labels is not None:
        order = order[np.argsort(labels[order], kind="stable")]
    typical = np.median(np.linalg.norm(x[order[first]] - x[order[first + 1]], axis=1))
    return float((np.linalg.norm(x[first] - x[first + 1], axis=1) >= typical / 2).mean())


def is_measured(values: np.ndarray) -> bool:
    """Whether they are real numbers or pixels' bytes. Other whole numbers are codes."""
    return values.dtype.kind == "f" or values.dtype == np.uint8


def is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool((values == values.round()).all())
