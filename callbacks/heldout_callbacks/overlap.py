"""Whether held-out rows are copies, near copies, blends or continuations of training rows.

Plain functions on arrays with one row for each example. Each compares what it finds with what
chance would give, and marks no row unless chance is ruled out.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch

from heldout_callbacks.rows import hash_rows, mix

NEIGHBOURS = 64
FEWEST_GROUPS = 22  # fewer clusters than this are taken for kinds of row, not for individuals
LARGEST_GROUP = 32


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


def near_copies(
    held: np.ndarray,
    train: np.ndarray,
    labels: np.ndarray | None = None,
    sampled: float = 1.0,
    most: int = 4096,
    words: bool = False,
) -> np.ndarray:
    """For each held-out row, how many training rows lie close by, with a void around them.

    `labels` are the training rows' classes: a cluster that makes up its class is no leak.
    `sampled` is the share of the training set that `train` holds, of which `most` rows are used.
    `words` says that the rows are texts, in which a word counts wherever it stands.
    """
    if len(train) < 2 * FEWEST_GROUPS:
        return np.zeros(len(held), int)
    kept = evenly(len(train), most)
    sampled *= len(kept) / len(train)
    train = train[kept]
    if not words:
        varying = np.flatnonzero((train != train[0]).any(0))
        varying = varying[evenly(len(varying), 512)]
        held, train = held[:, varying], train[:, varying]
    sizes = (
        np.full(len(train), np.inf) if labels is None else value_counts(labels[kept, None])[:, 0]
    )
    smooth = _continuous(train)
    discrete = _word_voids if words else _token_voids
    for measure, columns in ((_voids, smooth), (discrete, np.ones_like(smooth))):
        if columns.sum() < 3:
            continue
        close, plain, nearest = measure(held[:, columns], train[:, columns])
        inside = close.argmax(1) + 1  # how many training rows lie before the first void
        mask = close.any(1)
        if not mask.any():
            continue
        group = inside[mask].mean()
        if group > len(train) / FEWEST_GROUPS or (group - 1) / sampled > LARGEST_GROUP:
            continue
        mask &= sizes[nearest] > 2 * inside + 2
        if mask.sum() >= max(6, 0.15 * len(held)):
            return inside * mask
        if (mask & plain).sum() >= max(3, 0.02 * len(held)):
            return inside * (mask & plain)
    return blends(held[:, smooth], train[:, smooth]).astype(int)


def _continuous(rows: np.ndarray) -> np.ndarray:
    """The columns in which a small difference means something."""
    if rows.dtype.kind != "f" or not rows.shape[1]:
        return np.zeros(rows.shape[1], bool)
    counts = value_counts(rows[evenly(len(rows), 256)])
    return ((1 / counts).sum(0) > 16) & (counts.max(0) < len(counts) / 2)


def _standardized(held: np.ndarray, train: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    mean, spread = train.mean(0, dtype=np.float64), train.std(0, dtype=np.float64)
    return torch.from_numpy((held - mean) / spread), torch.from_numpy((train - mean) / spread)


def _voids(held: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, ...]:
    """Where a void follows a row's j-th neighbour; whether it is unmistakable; the nearest row."""
    rows, pool = _standardized(held, train)
    distances = torch.cdist(rows, pool)
    steps = np.diff(np.sort(pool[evenly(len(pool), 256)].numpy(), axis=0), axis=0)
    grid = np.linalg.norm(np.where(steps > 0, steps, np.inf).min(0))  # of rounded values
    typical = distances[:, evenly(len(train), 128)].median(1).values.numpy()[:, None]
    found, order = distances.topk(min(NEIGHBOURS, len(train)), largest=False)
    near = np.maximum(found.numpy(), 1e-3 * typical + grid)
    ratio = near[:, 1:] / near[:, :-1]
    # In D dimensions, the ratio after the j-th neighbour exceeds r with probability r^(−jD).
    rank = np.arange(1, near.shape[1])
    surprise = rank * np.log(ratio)
    dimensions = min(1 / max(np.median(surprise[:, 7:].mean(1)), 1e-9), train.shape[1], 20)
    wide = ratio > (1.5 if dimensions > 10 else 2)
    close = wide & (dimensions * surprise > math.log(300)) & (near[:, 1:] > typical / 4)
    # Two individuals differ all over. Two drawn shapes differ in a few places, and noise.
    beyond = order[np.arange(len(order)), close.argmax(1) + 1]
    inner, outer = ((rows - pool[row]).abs().median(1).values for row in (order[:, 0], beyond))
    if close.any() and not (outer / inner)[close.any(1)].nanmedian() > 1.45:
        close[:] = False
    return close, (close & (ratio > 8)).any(1), order[:, 0].numpy()


def _token_voids(held: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, ...]:
    """As `_voids`, by the number of columns that differ. Exact copies are not its business."""
    differing = np.zeros((len(held), len(train)), np.uint8)
    for column in evenly(train.shape[1], 128):
        differing += held[:, column, None] != np.ascontiguousarray(train[:, column])
    return _count_voids(differing)


def _word_voids(held: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, ...]:
    """As `_token_voids`, by the words that one text has beyond the other."""
    rows, pool = (
        torch.zeros(len(part), 1024).scatter_(1, torch.from_numpy(part).long() % 1024, 1.0)
        for part in (held, train)
    )
    longer = torch.maximum(rows.sum(1)[:, None], pool.sum(1))
    return _count_voids((longer - rows @ pool.T).clamp(max=255).byte().numpy())


def _count_voids(differing: np.ndarray) -> tuple[np.ndarray, ...]:
    ordered = np.sort(differing, axis=1, kind="stable").astype(np.int16)
    near, typical = ordered[:, :NEIGHBOURS], ordered[:, ordered.shape[1] // 2, None]
    before, after = near[:, :-1], near[:, 1:]
    close = (before > 0) & (after >= np.maximum(3 * before + 2, typical / 2))
    return close, np.asarray((close & (after > 8 * before + 2)).any(1)), differing.argmin(1)


def rearranged(held: np.ndarray, train: np.ndarray) -> np.ndarray:
    """The held-out images with the very pixels of a training image, as when it is mirrored."""
    ordered = [np.sort(rows.reshape(len(rows), -1), axis=1) for rows in (held, train)]
    known, counts = np.unique(hash_rows(ordered[1]), return_counts=True)
    detailed = (np.diff(ordered[0], axis=1) != 0).sum(1) >= 16
    found = detailed & np.isin(hash_rows(ordered[0]), known[counts <= 8])
    return found & (found.sum() >= max(3, 0.02 * len(held)))


def blends(held: np.ndarray, train: np.ndarray) -> np.ndarray:
    """The held-out rows on a straight line with two training rows, as SMOTE makes them."""
    none = np.zeros(len(held), bool)
    if held.shape[1] < 4:
        return none
    rows, pool = _standardized(held[:, :32], train[:, :32])
    steps = pool[torch.cdist(rows, pool).topk(12, largest=False).indices] - rows[:, None]
    moved = (steps.abs() > 1e-4).sum(2) >= 4
    directions = torch.nn.functional.normalize(steps, dim=2) * moved[..., None]
    left, right = torch.triu_indices(12, 12, 1)
    cosines = (directions @ directions.mT)[:, left, right].abs()
    apart = torch.cdist(steps, steps)[:, left, right] > 0.02 * steps.norm(dim=2)[:, right]
    # On a smooth curve all neighbours line up; here two do, and the rest do not.
    found = ((cosines > 1 - 1e-8) & apart).any(1) & (cosines.median(1).values < 0.9)
    return found.numpy() if found.sum() >= max(4, 0.03 * len(held)) else none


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
