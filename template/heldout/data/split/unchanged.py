"""Finding the columns that an edit left unchanged: on those, rows are equal far beyond chance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from heldout.data.split.columns import SAMPLE, ColumnPair, contained
from heldout.data.split.hashing import look_up, numbered, sample

# A log-likelihood ratio that chance reaches about once in 100,000 tries. Dozens of keys are tried
# on each of a project's snapshots.
CONVINCING = 10.0
LATER_EVIDENCE = 6.0  # for a key that only picks up stragglers in tables known to be related
LEAST_ODDS = 5  # times the odds by chance, so that a key's pairs are mostly true ones
MOST_CHANCE = 0.5  # of a row having an equal by chance, beyond which a key says too little
Key = Sequence[ColumnPair]


def key_hashes(key: Key) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each old and each new row's cells in these columns, of which there must be one."""
    old, new = key[0].hashes[0].copy(), key[0].hashes[1].copy()
    for pair in key[1:]:
        old += pair.hashes[0]
        new += pair.hashes[1]
    return old, new


@dataclass(frozen=True)
class KeySearch:
    """Looks for columns on which to join the rows that are still unpaired."""

    columns: Key  # all that correspond
    gone: np.ndarray  # the unpaired old rows
    fresh: np.ndarray  # the unpaired new rows
    least: float  # the evidence that a key needs

    def best(self, allowed: Key, last: Key) -> Key | None:
        """The largest set of `allowed` columns that beats chance. `last` is the previous key."""
        return next(filter(self._beats_chance, self._candidates(allowed, last)), None)

    def _candidates(self, columns: Key, last: Key) -> Iterator[Key]:
        """The columns that kept the most values, and the last key less one column."""
        kept = [pair.kept for pair in columns]
        if last:
            kept = [contained(p.hashes[0][self.gone], p.hashes[1][self.fresh]) for p in columns]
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
        for places in sorted(map(sorted, keys), key=lambda places: (-len(places), places)):
            yield [columns[place] for place in places]

    def _beats_chance(self, key: Key) -> bool:
        """Whether the unpaired rows have equals in these columns far more often than by chance.

        The side with fewer unpaired rows looks for them among the other side's. Chance is how often
        that other table's own rows have an equal there.
        """
        sides = list(zip(key_hashes(key), (self.gone, self.fresh), strict=True))
        asking = int(len(self.fresh) <= len(self.gone))
        (hashes, rows), (other, other_rows) = sides[asking], sides[1 - asking]
        known = np.sort(other[other_rows])
        hits = occur_in(known, hashes[sample(rows, SAMPLE)])
        if not hits.any():
            return False
        is_repeat = known[1:] == known[:-1]
        has_equal = np.append(is_repeat, False) | np.append(False, is_repeat)
        among_unpaired = has_equal[sample(np.arange(len(known)), SAMPLE)]
        if among_unpaired.mean() > MOST_CHANCE or not _exceeds(hits, among_unpaired, 0):
            return False
        some = sample(np.arange(len(other)), SAMPLE)
        is_itself = np.isin(some, other_rows)
        counts = np.searchsorted(known, other[some], "right") - np.searchsorted(known, other[some])
        if not _exceeds(hits, counts > is_itself, self.least):
            return False
        if not any(pair.has_pattern for pair in key):
            return True

        # Any file of this layout has the same serial numbers and dates. So the other columns
        # must fit their own row better than its neighbour, or one outside the key must confirm.
        free = [pair for pair in key if not pair.has_pattern]
        if free:
            own = key_hashes(free)[asking]
            by_layout = occur_in(known, (hashes - own + np.roll(own, 1))[:: 1 + len(own) // SAMPLE])
            if _exceeds(hits, by_layout, self.least):
                return True
        found = look_up(*map(numbered, key_hashes(key)))
        pairs = found[found >= 0], np.flatnonzero(found >= 0)
        return any(pair.confirms(*pairs) for pair in self.columns if pair not in key)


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


def occur_in(ordered: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Whether each wanted value, in sorted order, is among the ordered ones."""
    wanted = np.sort(wanted)
    return np.asarray(
        ordered[np.searchsorted(ordered, wanted).clip(max=len(ordered) - 1)] == wanted
    )


def _log_likelihood(trials: np.ndarray) -> float:
    counts = np.bincount(trials)
    counts = counts[counts > 0]
    return float(counts @ np.log(counts / len(trials)))
