"""Whether held-out rows are noisy versions of training rows."""

import math

import numpy as np
import torch

from heldout_callbacks.arrays import evenly, value_counts
from heldout_callbacks.findings import Finding
from heldout_callbacks.leakage.duplicates import LARGEST_GROUP
from heldout_callbacks.leakage.rows import split_name

NEIGHBOURS = 64  # twice the largest group that counts as one individual
FEWEST_COLUMNS, MOST_COLUMNS = 3, 512  # in a plane, gaps arise by chance
# How many held-out rows must be near copies, as a count and as a share: if the gaps around them
# are only wide, and if they are unmistakable. Fewer occur in clustered tables without any leak.
MANY, A_FEW = (6, 0.15), (3, 0.02)
FEWEST_GROUPS = 22  # fewer clusters than this are taken for kinds of row, not for individuals


def find_near_duplicates(
    held: np.ndarray,
    train: np.ndarray,
    where: str = "val",
    labels: np.ndarray | None = None,
    sampled: float = 1.0,
    most: int = 4096,
) -> Finding | None:
    """Held-out rows that are no exact copies of training rows, but not independent of them either.

    Args:
        held: Some held-out rows, as a matrix.
        train: Training rows of the same shape.
        where: The name of the held-out split.
        labels: The training rows' classes. A cluster that makes up its class is no leak.
        sampled: The fraction of the training set that `train` holds.
        most: How many rows of `train` to search.
    """
    found = near_copies(held[evenly(len(held), 512)], train, labels, sampled, most)
    if not found.any():
        return None
    message = (
        f"about {(found > 0).mean():.0%} of the {split_name(where)} rows are near copies "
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
) -> np.ndarray:
    """For each held-out row, how many training rows lie close by, with a gap around them."""
    if len(train) < 2 * FEWEST_GROUPS:
        return np.zeros(len(held), int)
    kept = evenly(len(train), most)
    sampled *= len(kept) / len(train)
    train = train[kept]
    varying = np.flatnonzero((train != train[0]).any(0))
    columns = varying[evenly(len(varying), MOST_COLUMNS)]
    columns = columns[_continuous(train[:, columns])]
    none = np.zeros(len(held), int)
    if len(columns) < FEWEST_COLUMNS:
        return none
    close, plain, nearest = _neighbour_gaps(held[:, columns], train[:, columns])
    inside = close.argmax(1) + 1  # how many training rows lie before the first gap
    mask = close.any(1)
    if not mask.any():
        return none
    group = inside[mask].mean()
    if group > len(train) / FEWEST_GROUPS or (group - 1) / sampled > LARGEST_GROUP:
        return none
    if labels is not None:  # a cluster that makes up its class is no leak
        mask &= value_counts(labels[kept, None])[nearest, 0] > 2 * inside + 2
    for found, (rows, share) in ((mask, MANY), (mask & plain, A_FEW)):
        if found.sum() >= max(rows, share * len(held)):
            return inside * found
    return none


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
