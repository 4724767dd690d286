"""Whether held-out rows are copies, near copies, blends or continuations of training rows.

Plain functions on arrays with one row for each example. Each compares what it finds with what
chance would give, and marks no row unless chance is ruled out.
"""

import math

import numpy as np

from heldout_callbacks._internal.arrays import among, evenly, value_counts
from heldout_callbacks._internal.hashing import hash_rows

TOLERATED = 0.01  # published data sets have a few copies across their own splits
LARGEST_GROUP = 32


def unlikely_copies(
    held: np.ndarray, shared: np.ndarray, known: np.ndarray, draws: int
) -> np.ndarray:
    """Of the held-out rows marked `shared` with a set of `draws` rows, those that are no accident.

    `known` is any further sample of such rows. An accident is likely where the row's values are
    common, and also where other rows only just miss it, as happens when columns are correlated.
    """
    none = np.zeros(len(held), bool)
    if not shared.any():
        return none
    pool = np.concatenate([held, known[evenly(len(known), 4096)]])
    _, first, which, repeats = np.unique(hash_rows(pool), True, True, True)
    which, rows = which[: len(held)], pool[first]
    varying = np.flatnonzero((rows != rows[0]).any(0))
    if not len(varying):
        return none
    rows = rows[:, varying[evenly(len(varying), 192)]]
    counts = value_counts(rows)
    if _few_distinct(rows, counts, repeats):
        return none

    # A column's usual value counts as certain: that is exact for one-hot columns and padding.
    usual = (counts == counts.max(0)) & (counts > len(rows) / 4)
    # Where values seldom coincide at all, one that was seen once is rarer than one in len(rows).
    coincide = ((counts - 1).sum(0) + 10) / len(rows) ** 2
    shares = np.where(counts > 1, counts / len(rows), np.minimum(1 / len(rows), 2 * coincide))
    expected = draws * np.exp(np.where(usual, 0, np.log(shares)).sum(1))
    rare = expected < 0.01
    if repeats.max() > 2:
        rare[repeats.argmax()] = False  # a blank or default row
    rare &= rows.min(1) < rows.max(1)

    matched = np.unique(which[shared])
    tried = matched[evenly(len(matched), 64)]
    weights = np.where((counts == 1).mean(0) > 0.5, 3, 1).astype(np.float32)  # 3 if continuous
    misses = np.stack([(rows != rows[row]) @ weights for row in tried])
    misses[np.arange(len(tried)), tried] = np.inf
    alone = misses.min(1) >= np.maximum(3, 0.2 * (~usual[tried]).sum(1))
    share = (alone & rare[tried]).mean()
    chance = 10 * expected[which][rare[which]].sum()
    if share < 0.5 or _poisson_tail(share * len(matched), chance) > 1e-4:
        return none
    return shared & rare[which]


def _few_distinct(rows: np.ndarray, counts: np.ndarray, repeats: np.ndarray) -> bool:
    """Whether the rows come from so short a list that they must repeat."""
    values, deciding = len(np.unique(rows)), (counts == 1).all(0)
    if deciding.all() and values <= rows.size / 2 and (rows == rows.round()).all():
        return True  # any one token decides the rest, as in counting
    if repeats[repeats == 1].sum() > repeats.sum() / 2:
        return False
    one_attribute = deciding.any() and values <= 1.5 * len(rows)
    return bool(len(rows) < 14 or repeats.mean() > LARGEST_GROUP or one_attribute)


def _poisson_tail(count: float, mean: float) -> float:
    """Chernoff's bound on the chance of `count` or more."""
    if count <= mean:
        return 1.0
    return math.exp(count - mean + count * math.log(max(mean, 1e-300) / count))


def wholly_contained(held: np.ndarray, train: np.ndarray) -> bool:
    """Whether all held-out hashes are among the training ones, though rows repeat too seldom."""
    distinct, repeats = np.unique(train, return_counts=True)
    if not among(held, distinct).all():
        return False
    if len(distinct) >= 8 and np.array_equal(np.sort(held), np.sort(train)):
        return True
    # Good and Turing: a new row is unseen about as often as a training row is the only one.
    return (repeats == 1).mean() > 0.3 and (repeats == 1).sum() / len(train) * len(held) > 24
