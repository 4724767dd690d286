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
