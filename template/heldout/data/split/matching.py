"""Recognizing rows after edits. The split, the ledger's row ids and `init_from` all rest on it.

This is record linkage. A guess at which columns correspond gives some pairs of rows; those pairs
show which columns really do, and how closely; and that gives more pairs. Matches count only where
they far outnumber those that a table finds within itself, which is the rate of chance.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from heldout.data.read.names import plain
from heldout.data.split import correspondence, exact
from heldout.data.split.correspondence import agreement, is_recoded, learn
from heldout.data.split.hashing import count_distinct, look_up, numbered, sample
from heldout.data.split.linkage import SURE, Blocking, Field, nearest, pair_all, score
from heldout.data.split.resemblance import are_other_rows
from heldout.data.split.sketch import Sketch

SAMPLE = 1500  # rows on which a guess is tried
ROUNDS = 5
FEW = 0.05  # of the smaller table: fewer matches than this may be look-alikes


@dataclass(frozen=True)
class Match:
    """`found` is each new row's place among the old ones, or -1."""

    found: np.ndarray
    twins: np.ndarray | None = None  # equal for old rows that nothing in the new table tells apart
    certain: bool = True  # False if rows repeat so much that fresh ones cannot be told from them


@dataclass(frozen=True)
class Trial:
    """How some fields did on a sample of rows."""

    fields: list[Field]
    clearest: np.ndarray  # pairs
    excess: float = 0  # the share of the sample that was matched beyond chance
    differing: int = 0  # the most fields in which a matched pair may differ
    chance: float = 0  # the share of rows that have an equal by chance


def match(old: Sketch, new: Sketch) -> Match:
    """Pairs rows one to one, in time that is near linear in their number.

    Example:
        match(Sketch.of(before), Sketch.of(after)).found
    """
    found = look_up(numbered(old.checksums), numbered(new.checksums))
    if (found >= 0).sum() == min(len(old), len(new)):
        certain = len(old) == len(new) or count_distinct(old.checksums) > len(old) / 2
        return _with_twins(found, old.checksums, certain)
    if not (old.columns and new.columns):
        return Match(np.full(len(new), -1))
    swap = len(new) > len(old)  # a sample of the smaller table holds more of the shared rows
    known, asked = (new, old) if swap else (old, new)
    in_place = np.tile(_sample(len(asked)), (2, 1))
    fields = learn(known, asked, in_place)
    unmoved = len(old) == len(new) and _speak_of_rows(fields, known, asked, in_place, unmoved=True)
    if unmoved and (score(fields, in_place)[1] == 0).mean() > 0.9:
        return Match(np.arange(len(new)))

    filtered = exact.after_filter(correspondence.by_shape(known, asked), known, asked)
    trial = _best_trial(known, asked, [fields, filtered], pairs_of(found)[:: -1 if swap else 1])
    if unmoved and trial.excess < 0.5:
        return Match(np.arange(len(new)))
    fields, pairs = _paired(trial, filtered, known, asked)
    certain = trial.excess > FEW
    # Where rows repeat by nature, all that can be seen is that one table holds all of the other.
    alike = len(old) == len(new) or old.names >= new.names or old.names <= new.names
    if not (certain or (alike and trial.chance > 0.5 and pairs.shape[1] == len(asked))):
        # A few rows may still have come over unchanged.
        fields = correspondence.by_name(known, asked)
        pairs = pair_all(fields, len(known), len(asked), 0, passes=1)
        free = [field for field in fields if not field.is_patterned]
        pairs = pairs[:, score(free, pairs)[0] > np.log(len(old) * len(new)) + SURE / 2]
        certain = bool(pairs.size) or trial.chance <= 0.5 or are_other_rows(known, asked)
    found = np.full(len(new), -1)
    found[pairs[int(not swap)]] = pairs[int(swap)]
    return _with_twins(found, Blocking(fields).twins(swap) if fields else found, certain)


def _paired(
    trial: Trial, filtered: list[Field], known: Sketch, asked: Sketch
) -> tuple[list[Field], np.ndarray]:
    """All the pairs, and the fields that tell their rows apart. Exact pairs come before loose."""
    sharp = loose = trial.fields
    limits = len(known), len(asked), trial.differing
    pairs = pair_all(loose, *limits, given=exact.equal_rows(filtered if loose else []))
    rounds = ROUNDS if trial.excess > FEW else 1  # rows that repeat by nature never settle
    for _ in range(rounds if pairs.shape[1] > FEW * len(asked) else 0):
        if trial.excess > 0.5:  # with fewer, wrong pairs would widen the tolerances
            loose = learn(known, asked, pairs[:, _sample(pairs.shape[1])]) or loose
        before, sharp = np.sort(pairs[0]), exact.refined(loose, pairs)
        pairs = pair_all(loose, *limits, given=exact.equal_rows(sharp, before))
        if np.array_equal(np.sort(pairs[0]), before):
            break
    return sharp, pairs


def _with_twins(found: np.ndarray, twins: np.ndarray, certain: bool) -> Match:
    steps = np.diff(found[found >= 0])
    in_order = (steps > 0).sum() >= 0.95 * len(steps)  # which tells equal rows apart
    return Match(found, None if in_order else twins, certain)


def pairs_of(found: np.ndarray) -> np.ndarray:
    """A sample of the pairs (old row, new row) that `found` stands for."""
    rows = sample(np.flatnonzero(found >= 0), SAMPLE)
    return np.stack([found[rows], rows])


def _sample(count: int, salt: int = 0) -> np.ndarray:
    return sample(np.arange(count), SAMPLE, salt)


def _best_trial(known: Sketch, asked: Sketch, first: list[list[Field]], equal: np.ndarray) -> Trial:
    """`first` are guesses to begin with, and `equal` pairs of rows that are unchanged."""

    def guesses() -> Iterator[list[Field]]:
        yield from (fields for fields in first if len(fields) > 1)
        yield learn(known, asked, equal) if equal.shape[1] >= 50 else []
        named = correspondence.by_name(known, asked)
        yield [field for field in named if not is_recoded(*field.columns)]
        yield (fields := correspondence.by_shape(known, asked))
        yield correspondence.by_cells(known, asked)
        yield [*fields, correspondence.by_position(known, asked)]

    best, most, tried = Trial([], equal), 0.0, set()
    for fields in filter(None, guesses()):
        last = -1.0
        for number in range(ROUNDS):
            guess = frozenset((*(c.name for c in f.columns), f.tolerance) for f in fields)
            if (guess, number > 0) in tried:
                break
            tried.add((guess, number > 0))
            trial = _try(fields, known, asked)
            # A guess may hold fields that are wrong, so one that was learned is better.
            merit = trial.excess * (1 if number else 0.9) if trial.excess > FEW else 0
            most_columns = len(fields) > len(asked.columns) / 2
            if not merit and most_columns and _are_exact(fields, len(asked)):
                merit = FEW * trial.chance  # they fit, but so they would in fresh rows
            if merit > most:
                best, most = trial, merit
            if number and trial.excess > max(0.5, 0.97 - trial.chance):
                return best
            if trial.clearest.shape[1] < 8 or (number > 1 and trial.excess <= last):
                break
            if not (fields := learn(known, asked, trial.clearest)):
                break
            last = trial.excess
    return best


def _try(fields: list[Field], known: Sketch, asked: Sketch) -> Trial:
    rows, decoys, floor = _sample(len(asked), 1), _sample(len(known), 2), np.log(len(known))

    def shares(evidence: np.ndarray, differing: np.ndarray, count: int) -> np.ndarray:
        """Of the rows, those matched with at most 0, 1, 2 ... fields that differ."""
        matched = differing[(evidence > floor) | (differing == 0)]
        return np.cumsum(np.bincount(matched, minlength=len(fields) + 1)) / count

    pairs, evidence, differing, lead = nearest(fields, known.families, rows)
    own = [field.with_itself() for field in fields]
    real = shares(evidence, differing, len(rows))
    within = nearest(own, known.families, decoys, itself=True)
    chance = shares(within[1], within[2], len(decoys))
    if len(free := [field for field in own if not field.is_patterned]) < len(own):
        # Fresh data has the same row numbers and dates. It would match as the next row does.
        beside = score(free, np.stack([known.next_stranger(decoys), decoys]))
        chance = np.maximum(chance, shares(beside[0] + floor, beside[1], len(decoys)))
    excess, matched, allowed = 0.0, 0.0, 0
    for level in np.flatnonzero(np.diff(real, prepend=0)):
        left = 1 - matched  # only rows that are still unmatched can be matched wrongly
        seen, expected = real[level] - matched, chance[level] * left
        noise = 3 * np.sqrt((expected + 1 / len(decoys)) / len(rows))
        if seen > min(3 * expected + noise, (3 * left + expected) / 4 + noise * left / 2):
            excess, matched, allowed = excess + seen - expected, real[level], int(level)
    clear = (lead > max(1, np.median(lead) if len(lead) else 0) / 1.5) & (evidence > floor - 2)
    if excess and (clear & (differing <= allowed)).sum() >= 8:
        clear &= differing <= allowed
    if not _speak_of_rows(fields, known, asked, pairs[:, differing <= allowed]):
        return Trial(fields, pairs[:, clear])
    if matched > 0.75:  # the few rows left on each side are most likely each other's
        allowed = max(allowed, len(fields) // 2)
    return Trial(fields, pairs[:, clear], excess, allowed, float(chance[0]))


def _are_exact(fields: list[Field], pairs: int) -> bool:
    return all(f.tolerance < 0.02 + 4 / (1 + pairs) for f in fields if len(f.columns[0].hashes))


def _speak_of_rows(
    fields: list[Field], known: Sketch, asked: Sketch, pairs: np.ndarray, unmoved: bool = False
) -> bool:
    """Whether these pairs agree in enough to be the same rows, and not only the same layout.

    Fresh data repeats row numbers, dates, sorted labels and the cycles of a design, so a column
    counts for little if it follows a pattern or, in `unmoved` rows, fits the next row as well.
    One that has kept its name and its kind of values, but not its cells, counts against.
    """
    wrong = np.stack([known.next_stranger(pairs[0]), pairs[1]]) if unmoved else None
    signature = [field for field in fields if not field.columns[0].shape]
    if agreement(signature, pairs, wrong) > max(0.1, 1 / np.sqrt(1 + pairs.shape[1])):
        return True
    cells = [field for field in fields if plain(field.columns[0].name) in known.names]
    agreeing = [field for field in cells if agreement([field], pairs) > 0.5]
    paired = {plain(column.name) for field in agreeing for column in field.columns}
    unpaired = (known.varied.keys() & asked.varied.keys()) - paired
    against = sum(not is_recoded(known.varied[name], asked.varied[name]) for name in unpaired)
    count = len({field.columns[0].name for field in agreeing})
    free = [f for f in agreeing if not f.is_patterned and agreement([f], pairs, wrong) > 0.5]
    votes = len({field.columns[0].name for field in free})
    most = count > max(1, 2 / 3 * max(len(known.varied), len(asked.varied)))
    alike = most and _are_exact(agreeing, pairs.shape[1])
    return (votes > 0 or alike) and votes + (count - votes) / 3 > against
