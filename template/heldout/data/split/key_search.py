"""Finding a key: columns that an edit left unchanged, on which rows are equal far beyond chance."""

from collections.abc import Sequence

import numpy as np

from heldout.data.split.columns import SAMPLE, ColumnPair, contained
from heldout.data.split.hashing import look_up, numbered, sample

# A log-likelihood ratio that chance reaches about once in 100,000 tries. Dozens of keys are tried
# on each of a project's snapshots.
CONVINCING = 10.0
LATER_EVIDENCE = 6.0  # for a key that only picks up stragglers in tables known to be related
LEAST_ODDS = 5  # the odds ratio over chance that a key needs, so that its pairs are mostly true
MOST_CHANCE = 0.5  # a key is useless if a larger share of rows have an equal by chance
Key = Sequence[ColumnPair]


def key_hashes(key: Key) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each old and each new row's cells in the key's columns. It needs at least one."""
    old, new = key[0].hashes[0].copy(), key[0].hashes[1].copy()
    for pair in key[1:]:
        old += pair.hashes[0]
        new += pair.hashes[1]
    return old, new


def candidate_keys(columns: Key, gone: np.ndarray, fresh: np.ndarray, last: Key) -> list[Key]:
    """The sets of columns that kept the most values, and the `last` key less one. Largest first.

    `gone` and `fresh` are the old and the new rows that are still unpaired.
    """
    kept = [pair.kept for pair in columns]
    if last:
        kept = [contained(pair.hashes[0][gone], pair.hashes[1][fresh]) for pair in columns]
    variety = [len(pair.old.tally[0]) for pair in columns]
    possible = [place for place, share in enumerate(kept) if share > 0]
    # A changed column may still hold the old values, so no one order always puts it last.
    orders = [
        sorted(possible, key=lambda place: (-kept[place], variety[place])),
        sorted(possible, key=lambda place: -kept[place] * variety[place]),
    ]
    keys = {frozenset(order[:size]) for order in orders for size in range(1, len(order) + 1)}
    used = frozenset(place for place in possible if columns[place] in last)
    keys |= {used - {place} for place in used if len(used) > 1}
    largest_first = sorted(map(sorted, keys), key=lambda places: (-len(places), places))
    return [[columns[place] for place in places] for places in largest_first]


def beats_chance(key: Key, columns: Key, gone: np.ndarray, fresh: np.ndarray, least: float) -> bool:
    """Whether the unpaired rows have equals in a key's columns far more often than by chance.

    The side with fewer unpaired rows looks for them among the other side's. Chance is how often
    that other table's own rows have an equal there.

    Args:
        key: The columns to join on.
        columns: All the column pairs of the two tables.
        gone: The unpaired old rows.
        fresh: The unpaired new rows.
        least: The `evidence` that the key needs.
    """
    sides = list(zip(key_hashes(key), (gone, fresh), strict=True))
    asking = int(len(fresh) <= len(gone))
    (hashes, rows), (other, other_rows) = sides[asking], sides[1 - asking]
    known = np.sort(other[other_rows])

    def count_equals(wanted: np.ndarray) -> np.ndarray:
        return np.searchsorted(known, wanted, "right") - np.searchsorted(known, wanted)

    hits = count_equals(hashes[sample(rows, SAMPLE)]) > 0
    if not hits.any():
        return False
    among_unpaired = count_equals(other[sample(other_rows, SAMPLE)]) > 1
    if among_unpaired.mean() > MOST_CHANCE or not _exceeds(hits, among_unpaired, 0):
        return False
    some = sample(np.arange(len(other)), SAMPLE)
    is_itself = np.isin(some, other_rows)
    if not _exceeds(hits, count_equals(other[some]) > is_itself, least):
        return False
    if not any(pair.has_pattern for pair in key):
        return True

    # Any file of this layout has the same serial numbers and dates. So the other columns
    # must fit their own row better than its neighbour, or one outside the key must confirm.
    free = [pair for pair in key if not pair.has_pattern]
    if free:
        own = key_hashes(free)[asking]
        with_neighbours = (hashes - own + np.roll(own, 1))[:: 1 + len(own) // SAMPLE]
        if _exceeds(hits, count_equals(with_neighbours) > 0, least):
            return True
    found = look_up(*map(numbered, key_hashes(key)))
    pairs = found[found >= 0], np.flatnonzero(found >= 0)
    return any(pair.confirms(*pairs) for pair in columns if pair not in key)


def evidence(hits: np.ndarray, by_chance: np.ndarray) -> float:
    """The log-likelihood ratio of a G-test that the first trials succeed more often, or else 0."""
    if hits.mean() <= by_chance.mean():
        return 0.0
    together = np.concatenate([hits, by_chance])
    return _log_likelihood(hits) + _log_likelihood(by_chance) - _log_likelihood(together)


def _exceeds(hits: np.ndarray, by_chance: np.ndarray, least: float) -> bool:
    """Whether the first trials succeed at far better odds, with `least` evidence."""
    seen, expected = hits.mean(), by_chance.mean()
    better_odds = seen * (1 - expected) > LEAST_ODDS * expected * (1 - seen)
    return bool(better_odds) and evidence(hits, by_chance) >= least


def _log_likelihood(trials: np.ndarray) -> float:
    counts = np.bincount(trials)
    counts = counts[counts > 0]
    return float(counts @ np.log(counts / len(trials)))
