"""The near copies of a table's rows: a few close neighbours, with a gap around them.

Those of images and texts are found when they are split: see `data/split/near_duplicates.py`.
"""

import numpy as np
from sklearn.metrics import euclidean_distances
from sklearn.neighbors import NearestNeighbors

from heldout_callbacks.arrays import evenly, value_counts

NEIGHBOURS = 64  # so many nearest neighbours are looked up for each row
MOST_COPIES = NEIGHBOURS // 2  # a larger cluster is a kind of row, not copies of one individual
FEWEST_CLUSTERS = 22  # fewer clusters than this are kinds of row too
FEWEST_COLUMNS = 3  # in a plane, gaps arise by chance
SAMPLED_ROWS = 256  # to tell a column's kind and rounding, and the usual distance between rows
FEWEST_VALUES = 16  # among those rows, for a column to be a measurement
# How many rows must have near copies, as a count and as a share: if the gaps around them are only
# wide, and if they are unmistakable. Fewer occur in clustered tables without any leak.
MANY, A_FEW = (6, 0.15), (3, 0.02)
UNMISTAKABLE = 8  # times as far to the first row beyond the gap as to the last before it
RARE_GAP = 1 / 300  # the chance of a gap so wide, were the rows independent


def near_copies(
    rows: np.ndarray, pool: np.ndarray, classes: np.ndarray | None, sampled: float
) -> list[np.ndarray]:
    """For each of `rows`, the indices of its near copies in `pool`. All are empty if few have any.

    Args:
        rows: A matrix of rows, of which none is an exact copy of one in `pool`.
        pool: Training rows with the same columns.
        classes: The class of each row of `pool`. A cluster that makes up its class is no leak.
        sampled: The share of the training rows that `pool` holds.
    """
    none = [np.empty(0, int)] * len(rows)
    if not len(rows) or len(pool) < 2 * FEWEST_CLUSTERS:
        return none
    columns = _measurements(pool)
    if columns.sum() < FEWEST_COLUMNS:
        return none
    nearest, gaps = _gaps(rows[:, columns], pool[:, columns])
    has_gap = gaps.any(1)
    if not has_gap.any():
        return none
    counts = (gaps > 0).argmax(1) + 1  # of the neighbours before the first gap
    usual = counts[has_gap].mean()
    if usual > len(pool) / FEWEST_CLUSTERS or (usual - 1) / sampled > MOST_COPIES:
        return none
    if classes is not None:
        has_gap &= np.bincount(classes)[classes[nearest[:, 0]]] > 2 * counts + 2
    unmistakable = has_gap & (gaps.max(1) > UNMISTAKABLE)
    for found, (fewest, share) in ((has_gap, MANY), (unmistakable, A_FEW)):
        if found.sum() >= max(fewest, share * len(rows)):
            return [places[:count] for places, count in zip(nearest, counts * found, strict=True)]
    return none


def _measurements(pool: np.ndarray) -> np.ndarray:
    """The columns in which a small difference means something: many values, and no usual one."""
    counts = value_counts(pool[evenly(len(pool), SAMPLED_ROWS)])
    return ((1 / counts).sum(0) > FEWEST_VALUES) & (counts.max(0) < len(counts) / 2)


def _gaps(rows: np.ndarray, pool: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each row's nearest neighbours in `pool`, and the gap after each.

    A gap is the next neighbour's distance divided by this one's, or 0 if that is unremarkable.
    """
    mean, deviation = pool.mean(0), pool.std(0)
    rows, pool = (rows - mean) / deviation, (pool - mean) / deviation
    count = min(NEIGHBOURS, len(pool))
    distances, nearest = NearestNeighbors(algorithm="brute").fit(pool).kneighbors(rows, count)
    some = pool[evenly(len(pool), SAMPLED_ROWS)]
    typical = np.median(euclidean_distances(rows, some), axis=1, keepdims=True)
    # Distances below one step of the rounded values are not known.
    steps = np.diff(np.sort(some, axis=0), axis=0)
    resolution = np.linalg.norm(np.where(steps > 0, steps, np.inf).min(0)) + 1e-3 * typical
    near = np.maximum(distances, resolution)

    # In D dimensions, the ratio after the j-th neighbour exceeds r with probability r^(−jD). The
    # farther neighbours, which are no copies, give D.
    ratios = near[:, 1:] / near[:, :-1]
    surprise = np.arange(1, count) * np.log(ratios)
    dimensions = min(1 / max(np.median(surprise[:, 7:].mean(1)), 1e-9), pool.shape[1], 20)
    is_rare = dimensions * surprise > -np.log(RARE_GAP)
    is_wide = (ratios > (1.5 if dimensions > 10 else 2)) & (near[:, 1:] > typical / 4)
    return nearest, np.where(is_rare & is_wide, ratios, 0)
