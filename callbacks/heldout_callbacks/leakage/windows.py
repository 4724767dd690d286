"""Whether held-out windows of a series overlap training windows."""

from collections.abc import Iterator

import numpy as np

from heldout_callbacks._internal.arrays import among, evenly
from heldout_callbacks._internal.hashing import hash_rows, mix


def continued(held: np.ndarray, train: np.ndarray, sampled: float = 1.0) -> np.ndarray:
    """The held-out windows whose end lies inside a training window, which so holds their future."""
    for inside, by_chance in _recurrences(held, train):
        if inside.sum() >= max(8, 0.25 * sampled * len(held)) + 5 * by_chance:
            return inside
    return np.zeros(len(held), bool)


def slides(rows: np.ndarray, sampled: float = 1.0) -> bool:
    """Whether the rows are overlapping windows over a series of real numbers."""
    if rows.dtype.kind != "f" or len(np.unique(rows.reshape(len(rows), -1)[:, -1])) < 8:
        return False
    ends = rows[evenly(len(rows), 512)]
    _, which, counts = np.unique(hash_rows(ends.reshape(len(ends), -1)[:, -2:]), False, True, True)
    ends = ends[counts[which] <= len(ends) / 6]  # a blank margin recurs anywhere
    least = max(8, 0.4 * sampled * len(ends))
    return len(ends) >= least and any(hit.sum() >= least for hit, _ in _recurrences(ends, rows))


def _recurrences(held: np.ndarray, train: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """For each axis that may be time: the rows whose end recurs at the likeliest earlier place in
    a training row, and how many recur at the very end of one, which sliding does not cause.
    """
    for axis in range(1, min(held.ndim, 3)):
        length = held.shape[axis]
        if length < 4:
            continue
        ends, steps = _steps(held, axis), _steps(train, axis)
        varied = held.dtype.kind == "f" and len(np.unique(steps[:, -1])) > len(steps) / 2
        span = 2 if varied else min(length // 2, 16)
        ends = _stretches(ends[:, -span:], span)[:, 0]
        hits = np.stack([among(ends, place) for place in _stretches(steps, span).T])
        yield hits[hits[:-1].sum(1).argmax()], int(hits[-1].sum())


def _steps(windows: np.ndarray, axis: int) -> np.ndarray:
    """A hash for each of the last 128 moments of each window."""
    moved = np.moveaxis(windows, axis, 1)[:, -128:]
    return hash_rows(moved.reshape(len(moved) * moved.shape[1], -1)).reshape(len(moved), -1)


def _stretches(steps: np.ndarray, span: int) -> np.ndarray:
    """A hash for each run of `span` moments."""
    weights = mix(np.arange(1, span + 1, dtype=np.uint64))
    return np.lib.stride_tricks.sliding_window_view(steps, span, axis=1) @ weights
