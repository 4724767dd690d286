"""Ways to divide rows into parts. None depends on a seed or on the order of the rows.

Rows with the same `groups` value stay together. That value is a hash, and replaces a random draw.
Parts are numbered from 0, and a row in no part is LEFT_OUT. A stratum is a class to be balanced.

A random split lines each stratum's groups up in the order of their hashes, and cuts each line by
the number of rows. Groups of 1, 3, 2 and 4 rows, cut at 60%, give parts of 6 rows and 4.
"""

from collections.abc import Sequence

import numpy as np

from heldout.config.data import TaskKind
from heldout.data.split.hashing import mix

LEFT_OUT = -1
DRAWS = 64  # a few uneven groups are assigned this often, and the best balanced draw is kept
FEW_GROUPS = 2000  # with more groups than this, a single draw is balanced enough
UNEVEN = 1.5  # the mean group size from which a draw can be out of balance
MOST_RARE = 0.1  # the largest share of rows that go straight to training for their tiny strata
ROWS_A_BIN, MOST_BINS = 20, 10  # for the quantile bins that stratify a numeric target
_GOLDEN = 0.6180339887  # its multiples spread evenly between 0 and 1


def stratify(targets: np.ndarray, kind: TaskKind) -> np.ndarray:
    """Each row's stratum: its class, its rarest label, or its target's quantile bin."""
    if kind == "regression":
        bins = int(np.clip(len(targets) // ROWS_A_BIN, 1, MOST_BINS))
        return np.searchsorted(np.quantile(targets, np.arange(1, bins) / bins), targets)
    if kind == "sft":
        return np.zeros(len(targets), int)
    if kind == "multilabel":
        rarest_first = targets[:, np.argsort(targets.sum(0), kind="stable")]
        return np.where(rarest_first.any(1), rarest_first.argmax(1), targets.shape[1])
    return targets


def at_random(
    groups: np.ndarray,
    strata: np.ndarray,
    fractions: Sequence[float],
    salt: int = 0,
    earlier: np.ndarray | None = None,
) -> np.ndarray:
    """A part for each row, such that each stratum is divided in these fractions.

    `earlier` is the part that each row had before, or LEFT_OUT. Such rows keep it, and the other
    groups are drawn to make up what each part then lacks.
    """
    is_first_draw = earlier is None
    parts = np.full(len(groups), LEFT_OUT) if earlier is None else earlier.astype(np.int64)
    hashes, group_of_row, sizes, stratum = _describe_groups(groups, strata)
    to_draw = np.ones(len(hashes), bool)
    to_draw[group_of_row[parts != LEFT_OUT]] = False
    # A stratum too small to reach every part goes to training, unless much of the data is so.
    rare = np.bincount(stratum)[stratum] < len(fractions)
    if fractions[0] > 0.5 and sizes[rare].sum() <= MOST_RARE * len(groups):
        parts[(rare & to_draw)[group_of_row]] = 0
        to_draw &= ~rare
    if not to_draw.any():
        return parts
    stratum = np.where(rare, stratum.max() + 1, stratum)
    wanted = np.outer(np.bincount(stratum, sizes), fractions)
    lacking = np.maximum(0, wanted - _tally(stratum[group_of_row], parts, wanted.shape))
    ideal = np.outer(np.bincount(strata), fractions)

    def draw(number: int) -> np.ndarray:
        drawn = np.full(len(hashes), LEFT_OUT)
        chance = mix(mix(hashes[to_draw], salt), number)
        drawn[to_draw] = _cut_lines(
            chance, sizes[to_draw], stratum[to_draw], lacking, leave_none_empty=is_first_draw
        )
        return np.where(to_draw[group_of_row], drawn[group_of_row], parts)

    def imbalance(drawn: np.ndarray) -> float:
        return float(((_tally(strata, drawn, ideal.shape) - ideal) ** 2 / (ideal + 1)).sum())

    uneven = len(hashes) <= FEW_GROUPS and len(groups) >= UNEVEN * len(hashes)
    best = min(map(draw, range(DRAWS)), key=imbalance) if uneven else draw(0)
    if is_first_draw and strata.any() and len(np.unique(best)) < len(fractions):
        return at_random(groups, np.zeros_like(strata), fractions, salt)  # without balancing
    return best


def nested(groups: np.ndarray, strata: np.ndarray, fraction: float, salt: int) -> np.ndarray:
    """A mask of the rows to keep. A larger fraction keeps them too. Every stratum keeps some."""
    hashes, group_of_row, sizes, stratum = _describe_groups(groups, strata)
    order, position, first = _line_up(mix(hashes, salt), sizes, stratum)
    totals = np.bincount(stratum, sizes)
    before = np.cumsum(totals) - totals
    kept = np.zeros(len(hashes), bool)
    kept[order] = position < (before + fraction * totals)[stratum[order]]
    kept[order[first[totals > 0]]] = True
    return kept[group_of_row]


def time_cuts(times: np.ndarray, fractions: Sequence[float]) -> np.ndarray:
    """The time at which each part but the first begins. Equal times are never parted."""
    distinct, counts = np.unique(times, return_counts=True)
    places = np.searchsorted(np.cumsum(counts) - counts / 2, np.cumsum(fractions)[:-1] * len(times))
    places = _separate(places[None], np.array([len(distinct)]))[0]
    return distinct[places.clip(0, len(distinct) - 1)]


def by_time(times: np.ndarray, cuts: np.ndarray, gap: float) -> np.ndarray:
    """The period that each time lies in, or LEFT_OUT within the gap before a cut."""
    parts = np.searchsorted(cuts, times, side="right")
    return np.where(times >= np.append(cuts, np.inf)[parts] - gap, LEFT_OUT, parts)


def by_period(groups: np.ndarray, periods: np.ndarray, fractions: Sequence[float]) -> np.ndarray:
    """A part for each row, equal within a group: the later a group's rows, the later its part."""
    hashes, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    rows = _tally(group_of_row, periods, (len(hashes), len(fractions)))
    lateness = rows @ np.arange(len(fractions)) / np.maximum(1, rows.sum(1))
    place = np.argsort(np.lexsort((hashes, lateness)))
    one_stratum = np.zeros(len(hashes), int)
    parts = _cut_lines(place, sizes, one_stratum, np.array([fractions]), leave_none_empty=True)
    absent = rows[np.arange(len(hashes)), parts] == 0
    return np.where(absent, rows.argmax(1), parts)[group_of_row]


def _describe_groups(groups: np.ndarray, strata: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each group's hash, each row's group, each group's size, and its rows' rarest stratum."""
    hashes, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    by_rarity = np.argsort(np.bincount(strata), kind="stable")
    rarest = np.full(len(hashes), len(by_rarity))
    np.minimum.at(rarest, group_of_row, np.argsort(by_rarity)[strata])
    return hashes, group_of_row, sizes, by_rarity[rarest]


def _tally(kinds: np.ndarray, parts: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """How many rows of each kind lie in each part."""
    cells = (kinds * shape[1] + parts)[parts != LEFT_OUT]
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)


def _line_up(chance: np.ndarray, sizes: np.ndarray, stratum: np.ndarray) -> tuple[np.ndarray, ...]:
    """Line the groups up, one stratum after another and within each by `chance`.

    Returns the groups in that order, how many rows along the line each stands, and the place in
    the line at which each stratum begins.
    """
    order = np.lexsort((chance, stratum))
    # Strata round up or down in turn, so that many small ones still add up to the right fractions.
    offset = (0.5 + stratum[order] * _GOLDEN) % 1
    position = np.cumsum(sizes[order]) - offset * sizes[order]
    counts = np.bincount(stratum)
    return order, position, np.cumsum(counts) - counts


def _cut_lines(
    chance: np.ndarray,
    sizes: np.ndarray,
    stratum: np.ndarray,
    wanted: np.ndarray,
    leave_none_empty: bool,
) -> np.ndarray:
    """A part for each group, from cutting each stratum's line as its row of `wanted` says.

    With `leave_none_empty`, a stratum that has enough groups gives one at least to every part.
    """
    order, position, first = _line_up(chance, sizes, stratum)
    totals, counts = np.bincount(stratum, sizes), np.bincount(stratum)
    reached = np.cumsum(wanted[: len(totals)], axis=1)
    within = reached[:, :-1] / np.maximum(reached[:, -1:], 1e-9) * totals[:, None]
    ends = (
        np.searchsorted(position, (np.cumsum(totals) - totals)[:, None] + within) - first[:, None]
    )
    if leave_none_empty:
        ends = np.where((counts >= wanted.shape[1])[:, None], _separate(ends, counts), ends)
    parts = np.empty(len(order), np.int64)
    place = np.arange(len(order)) - first[stratum[order]]
    parts[order] = (place[:, None] >= ends[stratum[order]]).sum(1)
    return parts


def _separate(cuts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Cuts in lines of these lengths, moved just enough to leave no part empty.

    In a line of 3 groups, the cuts [3, 3] become [1, 2].
    """
    steps = np.arange(1, cuts.shape[1] + 1)
    slack = np.maximum.accumulate(np.maximum(cuts - steps, 0), axis=1)
    return np.minimum(slack, (lengths - len(steps) - 1)[:, None]) + steps


def latest_in_group(groups: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """For each row, the latest part that any row of its group has."""
    distinct, group = np.unique(groups, return_inverse=True)
    latest = np.full(len(distinct), LEFT_OUT)
    np.maximum.at(latest, group, parts)
    return latest[group]
