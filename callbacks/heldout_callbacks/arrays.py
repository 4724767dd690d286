"""Sampling and counting the rows of an array."""

import numpy as np


def evenly(count: int, most: int) -> np.ndarray:
    """Up to `most` evenly spaced indices into a sequence of length `count`."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.intp)


def among(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """As `np.isin`, but several times faster on hashes. `known` must not be empty."""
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
    """The fraction of rows that are not unusually close to the row before them.

    Close means under half the median distance between random rows, of one class if `labels` is
    given. It is near 1 for independent rows, and low for a smooth series or rows sorted by group.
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
    """Whether the values are quantities: floats, or uint8 pixels. Other integers count as codes."""
    return values.dtype.kind == "f" or values.dtype == np.uint8


def is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool((values == values.round()).all())
