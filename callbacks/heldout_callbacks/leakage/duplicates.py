"""Whether held-out rows are exact copies of other rows, more often than chance explains."""

import math

import numpy as np

from heldout_callbacks.arrays import among, evenly, value_counts
from heldout_callbacks.findings import Finding
from heldout_callbacks.hashing import hash_rows
from heldout_callbacks.leakage.rows import Rows, split_name

TOLERATED = 0.01  # published data sets have a few copies across their own splits
FEWEST_ROWS = 8  # a smaller split is not judged
FEWEST_COPIES = 5  # needed for a finding, if only a part of the other split was seen
# Rows from fewer distinct ones, or that each repeat more often, are categories and not individuals.
FEWEST_DISTINCT, LARGEST_GROUP = 14, 32
RARE = 0.01  # a row is expected to recur less often than this, were its columns independent
CONFIDENCE = 1e-4  # the chance that so many rare rows recur by accident
SURELY = 1e-6  # the same, where no values are at hand to model the chance
# A held-out set without a new row is no accident if over UNIQUE of the distinct training rows occur
# once, and EXPECTED_NEW held-out rows should therefore be new. The chance of none is e^-24.
UNIQUE, EXPECTED_NEW = 0.3, 24


def find_duplicates(held: Rows, other: Rows) -> Finding | None:
    """Rows of `held` that are in `other` too: an error, or a note if few or due to chance."""
    if not len(held.hashes) or not len(other.hashes):
        return None
    fraction = duplicate_fraction(held, other)
    if fraction:
        return overlap_finding(held.name, other.name, fraction)
    shared = among(held.hashes, other.hashes)
    if not shared.any():
        return None
    message = (
        f"{shared.sum():,} of {len(shared):,} {split_name(held.name)} rows ({shared.mean():.1%}) "
        f"equal one of the {split_name(other.name)} rows."
    )
    check = _overlap_check(held.name, other.name)
    if shared.mean() <= TOLERATED:
        return Finding(check, "leakage", "note", held.name, message, "")
    message += " With so few likely rows, new data will repeat them too."
    return Finding(check, "data", "note", held.name, message, "")


def _overlap_check(held: str, other: str) -> str:
    return f"{'test' if split_name(held) == 'test' else 'validation'}-in-{split_name(other)}"


def overlap_finding(held: str, other: str, fraction: float) -> Finding:
    """The error for an overlap between two splits, however it was measured."""
    message = (
        f"{fraction:.0%} of the {split_name(held)} rows are also {split_name(other)} rows, "
        f"so the {split_name(held)} score is inflated."
    )
    fix = "remove copies before splitting, and oversample only after it"
    if split_name(held) == "test":
        fix = "keep the splits apart, and seed the split: setup() runs again before testing"
    return Finding(_overlap_check(held, other), "leakage", "error", held, message, fix)


def duplicate_fraction(held: Rows, other: Rows) -> float:
    """The fraction of `held` that is in `other`, or 0 if it is slight or chance explains it."""
    if min(len(held.hashes), len(other.hashes)) < FEWEST_ROWS:
        return 0.0
    shared = among(held.hashes, other.hashes)
    # Having seen only part of the other split, we find only that part of the copies.
    seen = len(other.hashes) / other.total
    if shared.mean() <= TOLERATED * seen or (seen < 1 and shared.sum() < FEWEST_COPIES):
        return 0.0
    if _wholly_contained(held.hashes, other.hashes):
        return 1.0
    unlikely = _beyond_chance(held, shared, other, len(other.hashes))
    return float(shared.mean()) if unlikely > TOLERATED * seen else 0.0


def find_repeats(held: Rows, other: Rows | None = None) -> Finding | None:
    """Rows that repeat within `held`, beyond chance. `other` sharpens the estimate of chance."""
    if len(held.hashes) < FEWEST_ROWS or held.repeats_naturally:
        return None
    _, which, counts = np.unique(held.hashes, return_inverse=True, return_counts=True)
    fraction = 1 - len(counts) / len(which)
    if fraction <= 2 * TOLERATED:
        return None
    all_alike = len(counts) >= 2 * FEWEST_ROWS and counts.min() == counts.max()
    repeated = counts[which] > 1
    if not all_alike and _beyond_chance(held, repeated, other, len(which)) <= 2 * TOLERATED:
        return None
    message = f"{fraction:.0%} of the rows repeat an earlier one, and so count twice."
    fix = "oversample training rows only, and give each worker and rank its own part of a stream"
    return Finding("rows-counted-twice", "test_set", "warning", held.name, message, fix)


def _beyond_chance(held: Rows, marked: np.ndarray, other: Rows | None, draws: int) -> float:
    """The fraction of the rows that are `marked` as copies, and are no accident."""
    if held.repeats_naturally:
        return 0.0
    if held.values is None:
        return float(marked.mean())
    tried = evenly(len(held.values), 2048)
    known = held.values[:0] if other is None or other.values is None else other.values
    copies = _unlikely_copies(held.values[tried], marked[held.sampled[tried]], known, draws)
    return float(copies.mean())


def _unlikely_copies(
    held: np.ndarray, shared: np.ndarray, known: np.ndarray, draws: int
) -> np.ndarray:
    """Mask the held-out rows that are `shared` with a set of `draws` rows, and not by chance.

    `known` is a further sample of rows, to estimate chance from. Chance is likely where the row's
    values are common, or where other rows nearly equal it, as happens when columns are correlated.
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
    chances = np.where(counts > 1, counts / len(rows), np.minimum(1 / len(rows), 2 * coincide))
    expected = draws * np.exp(np.where(usual, 0, np.log(chances)).sum(1))
    rare = expected < RARE
    if repeats.max() > 2:
        rare[repeats.argmax()] = False  # a blank or default row
    rare &= rows.min(1) < rows.max(1)

    matched = np.unique(which[shared])
    tried = matched[evenly(len(matched), 64)]
    weights = np.where((counts == 1).mean(0) > 0.5, 3, 1).astype(np.float32)  # 3 if continuous
    misses = np.stack([(rows != rows[row]) @ weights for row in tried])
    misses[np.arange(len(tried)), tried] = np.inf
    alone = misses.min(1) >= np.maximum(3, 0.2 * (~usual[tried]).sum(1))
    suspect = (alone & rare[tried]).mean()
    chance = 10 * expected[which][rare[which]].sum()
    if 2 * suspect < 1 or _poisson_tail(suspect * len(matched), chance) > CONFIDENCE:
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
    return bool(len(rows) < FEWEST_DISTINCT or repeats.mean() > LARGEST_GROUP or one_attribute)


def _poisson_tail(count: float, mean: float) -> float:
    """Chernoff's bound on the chance of `count` or more."""
    if count <= mean:
        return 1.0
    return math.exp(count - mean + count * math.log(max(mean, 1e-300) / count))


def shared_beyond_repeats(held: np.ndarray, train: np.ndarray) -> bool:
    """Whether held-out rows occur in training far more often than training rows repeat there."""
    counts = np.unique(train, return_counts=True)[1]
    expected = len(held) * (counts[counts > 1].sum() + 3) / len(train)
    shared = among(np.unique(held), train).sum()
    return shared > 3 * expected and _poisson_tail(shared, expected) < SURELY


def _wholly_contained(held: np.ndarray, train: np.ndarray) -> bool:
    """Whether every held-out row is in training, and rows repeat too seldom to explain that."""
    distinct, repeats = np.unique(train, return_counts=True)
    if not among(held, distinct).all():
        return False
    if len(distinct) >= FEWEST_ROWS and np.array_equal(np.sort(held), np.sort(train)):
        return True
    # Good-Turing estimate: new rows are unseen about as often as training rows occur only once.
    unique = repeats == 1
    return unique.mean() > UNIQUE and unique.sum() / len(train) * len(held) > EXPECTED_NEW
