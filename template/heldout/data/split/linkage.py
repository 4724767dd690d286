"""Comparing the rows of two tables, given which of their columns correspond."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from heldout.data.split.hashing import count_distinct, look_up, mix, occurrence
from heldout.data.split.sketch import Column

PASSES = 8
CANDIDATES = 6  # tried for each row in each pass
SURE = 8.0  # nats of evidence beyond what the best of all rows reaches by chance


class Scale(NamedTuple):
    """A column's codes, and for each code the range of quantiles that it stands for."""

    codes: np.ndarray
    middle: np.ndarray  # NaN for a missing cell
    half_width: np.ndarray

    @classmethod
    def of(cls, codes: np.ndarray, among: np.ndarray, extra: float = 0.0) -> Self:
        counts = np.bincount(among, minlength=max(256, int(codes.max()) + 1)) + extra
        counts[0] = 0
        shares = (counts / max(1, counts.sum())).astype(np.float32)
        middle = np.cumsum(shares, dtype=np.float64).astype(np.float32) - shares / 2
        middle[0] = np.nan
        return cls(codes, middle, shares / 2)

    def coarsened(self, other: "Scale") -> Self:
        """With each range widened to the one of `other` that holds it, as if by rounding."""
        ends = other.middle[1:] + other.half_width[1:]
        holder = np.searchsorted(ends, self.middle).clip(max=len(ends) - 1) + 1
        wider = other.half_width[holder] > self.half_width
        wider[0] = False
        middle = np.where(wider, other.middle[holder], self.middle)
        return type(self)(self.codes, middle, np.where(wider, other.half_width[holder], self[2]))


@dataclass(frozen=True)
class Field:
    """A column of the table that is searched, and the one that it became in the other table."""

    columns: tuple[Column, Column]
    known: Scale
    asked: Scale
    tolerance: float  # in quantiles; 0 for codes that are either equal or unrelated

    @classmethod
    def by_equality(cls, a: Column, b: Column, known: np.ndarray, asked: np.ndarray) -> Self:
        scale = Scale.of(known, known, extra=0.25)
        return cls((a, b), scale, scale._replace(codes=asked), 0.0)

    @classmethod
    def by_order(cls, a: Column, b: Column, asked: np.ndarray, pairs: np.ndarray | None) -> Self:
        """Among rows that both tables have, a cell has the same quantile in each, in any units."""
        known = a.ranks
        if pairs is None:
            noise = 1.5 / np.sqrt(min(len(known), len(asked)))
            return cls((a, b), Scale.of(known, known), Scale.of(asked, asked), noise)
        kept = pairs = pairs[:, (known[pairs[0]] > 0) & (asked[pairs[1]] > 0)]
        for _ in range(2):  # the second time without wrong pairs and edited cells
            scales = Scale.of(known, known[kept[0]]), Scale.of(asked, asked[kept[1]])
            gaps = cls((a, b), *scales, 1.0).compare(*pairs)[0]
            usual = np.sort(np.append(gaps, 0))[len(gaps) * 3 // 4]
            step = min(1 / 255, 1 / max(1, min(known.max(), asked.max())))  # of coarse ranks
            tolerance = min(0.1, 3 * usual + step + 1.5 / (1 + kept.shape[1]))
            kept = pairs[:, gaps <= tolerance]
        return cls((a, b), *scales, float(tolerance))

    @property
    def is_patterned(self) -> bool:
        return self.columns[0].is_patterned or self.columns[1].is_patterned

    @property
    def compares_hashes(self) -> bool:
        return bool(self.columns[0].shape) and self.known.codes is self.columns[0].hashes

    def with_itself(self) -> Self:
        """The searched table in both roles, known no more finely than the other table knows it."""
        asked = self.known.coarsened(self.asked) if self.tolerance else self.known
        return type(self)(self.columns, self.known, asked, self.tolerance)

    def compare(self, known: np.ndarray, asked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far apart these rows' cells are, and how unlikely so small a gap is, in nats."""
        a, b = self.known.codes[known], self.asked.codes[asked]
        half_width = np.maximum(self.known.half_width[a], self.asked.half_width[b])
        gap = np.maximum(np.abs(self.known.middle[a] - self.asked.middle[b]) - half_width, 0)
        chance = 2 * (half_width + gap) + np.float32(self.tolerance / 2)
        if not self.tolerance:
            chance = np.where(a == b, chance, 1)
        evidence = -np.log(np.clip(chance, 1e-9, 1)) - (gap > self.tolerance)
        present = (a > 0) & (b > 0)
        return np.where(present, gap, 0), np.where(present, evidence, 0)


def score(fields: list[Field], pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of rows, the evidence that they are one row, and how many fields differ."""
    total, differing = np.zeros(pairs.shape[1], np.float32), np.zeros(pairs.shape[1], np.int16)
    for field in fields:
        gap, evidence = field.compare(*pairs)
        total += evidence
        differing += gap > field.tolerance
    return total, differing


class Blocking:
    """Finds pairs that are worth comparing: those that are alike in a random few of the fields."""

    def __init__(self, fields: list[Field]) -> None:
        self.fields = fields
        self.scales = [(f.known, f.asked) for f in fields]
        for place, (known, asked) in enumerate(self.scales):
            if fields[place].tolerance:
                self.scales[place] = known.coarsened(asked), asked.coarsened(known)

    def keys(self, number: int, known: np.ndarray, asked: np.ndarray) -> list[np.ndarray]:
        """A key for each of these rows. Pass 0 uses all fields, and later ones just enough."""
        random = np.random.default_rng(number)
        keys = [np.zeros(len(rows), np.uint64) for rows in (known, asked)]
        # Enough is when a key is seldom found by chance, judged by the repeats among some rows.
        tried = random.choice(len(known), count := min(len(known), 20_000), replace=False)
        repeats = count * count / len(known) / 8
        order = random.permutation(len(self.fields))
        for place in order[number % 2 if len(order) > 1 else 0 :]:
            width = self.fields[place].tolerance * (random.uniform(2, 8) if number else 8) or 1e-9
            offset = random.random()
            for key, rows, scale in zip(keys, (known, asked), self.scales[place], strict=True):
                cells = np.nan_to_num(scale.middle.astype(float) / width + offset + 1)
                key += mix(cells.astype(np.uint64), int(place))[scale.codes[rows]]
            if number and count_distinct(keys[0][tried]) > count - repeats:
                break
        return keys

    def twins(self, table: int) -> np.ndarray:
        """A key that is equal for those rows of table 0 or 1 which the other cannot tell apart."""
        scales = [each[table] for each in self.scales]
        keys = [mix(s.middle.view(np.uint32), n)[s.codes] for n, s in enumerate(scales)]
        return functools.reduce(np.add, keys)

    def pairs(self, number: int, known: np.ndarray, asked: np.ndarray) -> Iterator[np.ndarray]:
        """Pairs with equal keys. The first array pairs equal rows in their order."""
        known_keys, asked_keys = self.keys(number, known, asked)
        wanted = np.zeros(2**20, bool)  # sorting only the keys that may be wanted is faster
        wanted[asked_keys >> 44] = True
        order = np.flatnonzero(wanted[known_keys >> 44])
        order = order[np.argsort(known_keys[order], kind="stable")]
        by_key = np.argsort(asked_keys, kind="stable")
        ordered, asked_keys, asked = known_keys[order], asked_keys[by_key], asked[by_key]
        start = np.searchsorted(ordered, asked_keys)
        count = np.searchsorted(ordered, asked_keys, "right") - start
        turn = occurrence(asked_keys).astype(int)
        for step in range(CANDIDATES):
            has = count > (step - 1 if step else turn)
            place = start[has] + (turn[has] + step) % count[has]
            yield np.stack([known[order[place]], asked[has]])


def nearest(
    fields: list[Field], families: np.ndarray, rows: np.ndarray, itself: bool = False
) -> tuple[np.ndarray, ...]:
    """For each of `rows` its best pair, that pair's `score`, and its lead over the next best.

    `families` are those of the searched table. With `itself`, the rows are from that table too.
    """
    blocking, count = Blocking(fields), len(families)
    pairs = np.hstack([p for n in range(PASSES) for p in blocking.pairs(n, np.arange(count), rows)])
    pairs = np.stack(np.divmod(np.unique(pairs[1] * count + pairs[0]), count)[::-1])
    evidence, differing = score(fields, pairs)
    order = np.lexsort((-evidence, differing > 0, pairs[1]))
    if itself:  # a row's own copies are no matter of chance
        copies = np.equal(*families[pairs]) & (evidence > np.log(count) + SURE / 2)
        order = order[((pairs[0] != pairs[1]) & ~copies)[order]]
    pairs, evidence, differing = pairs[:, order], evidence[order], differing[order]
    first = np.diff(pairs[1], prepend=-1) != 0
    owner = np.cumsum(first) - 1
    rival = families[pairs[0]] != families[pairs[0, first]][owner]
    second = np.full(first.sum(), np.log(count) - 3, np.float32)
    np.maximum.at(second, owner[rival], evidence[rival])
    return pairs[:, first], evidence[first], differing[first], evidence[first] - second


def pair_all(
    fields: list[Field],
    known: int,
    asked: int,
    most_differing: int,
    passes: int = 4 * PASSES,
    given: np.ndarray | None = None,
) -> np.ndarray:
    """Pairs tables of these lengths one to one: the `given` pairs, the sure ones, then the rest."""
    partner, taken = np.full(asked, -1), np.zeros(known, bool)
    if given is not None:
        partner[given[1]], taken[given[0]] = given[0], True

    def still_open(pairs: np.ndarray) -> np.ndarray:
        return pairs[:, ~taken[pairs[0]] & (partner[pairs[1]] < 0)]

    def take(pairs: np.ndarray) -> None:
        while (pairs := still_open(pairs)).size:
            first = [look_up(rows, rows) == np.arange(len(rows)) for rows in pairs]
            i, j = pairs[:, first[0] & first[1]]
            partner[j], taken[i] = i, True

    blocking, doubtful = Blocking(fields), [np.zeros((2, 0), int)]
    for number in range(passes if fields else 0):
        free = np.flatnonzero(~taken), np.flatnonzero(partner < 0)
        if not all(map(len, free)):
            break
        for step, pairs in enumerate(map(still_open, blocking.pairs(number, *free))):
            evidence, differing = score(fields, pairs)
            sure = evidence > (np.log(known) + SURE if number or step else -np.inf)
            take(pairs[:, sure & (differing == 0)])
            plausible = (differing <= most_differing) & (evidence > np.log(len(free[0])))
            doubtful.append(still_open(pairs[:, plausible | (differing == 0)]))
    pairs = still_open(np.hstack(doubtful))
    evidence, differing = score(fields, pairs)
    take(pairs[:, np.lexsort((mix(pairs[0] + asked * pairs[1]), -evidence, differing > 0))])
    return np.stack([partner, np.arange(asked)])[:, partner >= 0]
