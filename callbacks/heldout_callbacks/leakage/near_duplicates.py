"""Whether held-out rows are noisy, mirrored or blended versions of training rows."""

import math

import numpy as np
import torch

from heldout_callbacks.arrays import evenly, value_counts
from heldout_callbacks.findings import Finding
from heldout_callbacks.hashing import hash_rows
from heldout_callbacks.leakage.duplicates import LARGEST_GROUP
from heldout_callbacks.leakage.rows import split_name

NEIGHBOURS = 64
FEWEST_GROUPS = 22  # fewer clusters than this are taken for kinds of row, not for individuals


def find_near_duplicates(
    held: np.ndarray,
    train: np.ndarray,
    where: str = "val",
    labels: np.ndarray | None = None,
    sampled: float = 1.0,
    most: int = 4096,
    words: bool = False,
) -> Finding | None:
    """Held-out rows that are no exact copies of training rows, but not independent of them either.

    Args:
        held: Some held-out rows, as a matrix or as images.
        train: Training rows of the same shape.
        where: The name of the held-out split.
        labels: The training rows' classes. A cluster that makes up its class is no leak.
        sampled: The fraction of the training set that `train` holds.
        most: How many rows of `train` to search.
        words: Whether rows are texts as word codes, in which a word counts wherever it stands.

    Example:
        >>> train = np.random.default_rng(0).normal(size=(200, 8))
        >>> find_near_duplicates(train[:50] + 0.01, train).check
        'near-copies'
    """
    flat = [rows.reshape(len(rows), -1) for rows in (held, train)]
    found = near_copies(flat[0][evenly(len(held), 512)], flat[1], labels, sampled, most, words)
    if not found.any() and held.ndim > 2:
        found = rearranged(held, train)
    if not found.any():
        return None
    message = (
        f"about {(found > 0).mean():.0%} of the {split_name(where)} rows are near copies or blends "
        "of a few training rows, so the score rewards remembering them."
    )
    fix = "split by what the rows have in common (patient, user, source), and augment only then"
    return Finding("near-copies", "leakage", "warning", where, message, fix)


def near_copies(
    held: np.ndarray,
    train: np.ndarray,
    labels: np.ndarray | None = None,
    sampled: float = 1.0,
    most: int = 4096,
    words: bool = False,
) -> np.ndarray:
    """For each held-out row, how many training rows lie close by, with a gap around them."""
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
    discrete = _word_gaps if words else _token_gaps
    for measure, columns in ((_neighbour_gaps, smooth), (discrete, np.ones_like(smooth))):
        if columns.sum() < 3:
            continue
        close, plain, nearest = measure(held[:, columns], train[:, columns])
        inside = close.argmax(1) + 1  # how many training rows lie before the first gap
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
    mean, std = train.mean(0, dtype=np.float64), train.std(0, dtype=np.float64)
    return torch.from_numpy((held - mean) / std), torch.from_numpy((train - mean) / std)


def _neighbour_gaps(held: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, ...]:
    """Where a gap follows a row's j-th neighbour; whether it is unmistakable; the nearest row."""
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


def _token_gaps(held: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, ...]:
    """As `_neighbour_gaps`, by the number of columns that differ, exact copies aside."""
    differing = np.zeros((len(held), len(train)), np.uint8)
    for column in evenly(train.shape[1], 128):
        differing += held[:, column, None] != np.ascontiguousarray(train[:, column])
    return _count_gaps(differing)


def _word_gaps(held: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, ...]:
    """As `_token_gaps`, by the words that one text has beyond the other."""
    rows, pool = (
        torch.zeros(len(part), 1024).scatter_(1, torch.from_numpy(part).long() % 1024, 1.0)
        for part in (held, train)
    )
    longer = torch.maximum(rows.sum(1)[:, None], pool.sum(1))
    return _count_gaps((longer - rows @ pool.T).clamp(max=255).byte().numpy())


def _count_gaps(differing: np.ndarray) -> tuple[np.ndarray, ...]:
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
