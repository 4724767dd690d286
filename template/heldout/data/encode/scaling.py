"""What is learnt about a column of numbers: its range, its ramps and, for time, its trend."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.dates import date_part
from heldout.data.read.rows import Rows

MAX_RAMPS, ALL_RAMPS = 32, 512  # for one number, and for all together
DAY = 86_400e6
# The span of time after which every value of a date's part has been seen.
_PERIODS = {"time": 0, "month": 360 * DAY, "day": 30 * DAY, "weekday": 6 * DAY, "hour": DAY}
LONG_TAIL = 4  # standard deviations from the mean
WILD = 4  # a value is wild if it lies this many times the others' range beyond them all


def tame_range(ordered: np.ndarray) -> tuple[float, float]:
    """The lowest and highest of these sorted values that are not wild. A long tail is not."""
    distinct = ordered[np.diff(ordered, prepend=-np.inf) > 0]
    ends = []
    for rows, values in ((-ordered[::-1], -distinct[::-1]), (ordered, distinct)):
        inner = values[(len(values) + 7) // 10 :]  # past any wild values at the other end
        apart = np.diff(inner) > WILD * (inner[:-1] - inner[:1])
        apart &= inner[:-1] >= max(rows[int(0.9 * len(rows))], values[len(values) // 2])
        apart[:2] = False
        ends.append(inner[apart.argmax()] if apart.any() else values[-1])
    return -ends[0], ends[1]


def statistics(ordered: np.ndarray) -> tuple[float, ...]:
    """The median, mean, standard deviation and range. Then what new rows are compared with:
    the central 90% of the values other than 0, and the share that are wild.
    """
    if not len(ordered) or ordered[0] == ordered[-1]:
        constant = ordered[0] if len(ordered) else 0.0
        return constant, constant, 1.0, constant, constant, constant, constant, 0.0
    low, high = tame_range(ordered)
    tame = ordered[(ordered >= low) & (ordered <= high)]
    std = (tame / (high - low)).std() * (high - low)  # whose squares cannot overflow
    nonzero = tame[tame != 0]
    usual = nonzero[len(nonzero) // 20], nonzero[-1 - len(nonzero) // 20]
    return np.median(tame), tame.mean(), std, low, high, *usual, 1 - len(tame) / len(ordered)


def ramps(ordered: np.ndarray, count: int) -> list[tuple[float, float, float]]:
    """The start, slope and mean of each ramp over these sorted values."""
    if count < 2 or not len(ordered):
        return []
    firsts = np.flatnonzero(np.diff(ordered, prepend=-np.inf))
    # Under plain quantiles, one very common value (as 0 often is) would use up most of the knots.
    mass = np.cumsum(np.sqrt(np.diff(firsts, append=len(ordered))))
    places = np.searchsorted(mass, np.linspace(0, mass[-1], count + 1)).clip(0, len(firsts) - 1)
    knots = np.unique(ordered[firsts[places]].astype(np.float32))
    if len(knots) < 3:
        return []
    starts, slopes = knots[:-1], 1 / np.maximum(np.diff(knots), 1e-30)
    sample = ordered[:: max(1, len(ordered) // 1000), None]
    means = ((sample - starts) * slopes).clip(0, 1).mean(0)
    return list(zip(starts.tolist(), slopes.tolist(), means.tolist(), strict=True))


def outcomes(target: pa.ChunkedArray) -> np.ndarray:
    """A target as columns of numbers: itself, or a flag for each of its commonest values."""
    if pa.types.is_floating(target.type) and pc.count_distinct(target).as_py() > 10:
        values = target.to_numpy()
        return values.clip(*tame_range(np.sort(values)))[:, None]
    if pa.types.is_nested(target.type):
        target = pa.chunked_array([map(str, target.to_pylist())], pa.string())
    codes = target.combine_chunks().dictionary_encode(null_encoding="encode").indices.to_numpy()
    return codes[:, None] == np.argsort(-np.bincount(codes), kind="stable")[:10]


def ramp_counts(
    rows: Rows, train: np.ndarray, outcome: np.ndarray, balance: float, by: str | None
) -> dict[tuple[str, str], int]:
    """How many ramps each number gets. With 1 it is only standardized, and with 0 held constant."""
    table = rows.table
    numbers = [
        (name, part)
        for name in rows.features
        if not pa.types.is_string(table[name].type)
        for part in (_PERIODS if pa.types.is_timestamp(table[name].type) else [""])
    ]
    size = len(outcome) * balance
    count = max(1, int(min(MAX_RAMPS, size**0.5 / 4, ALL_RAMPS / max(1, len(numbers)))))
    counts = dict.fromkeys(numbers, count)
    if by and (parts := [part for name, part in numbers if name == by]):
        time = date_part(table[by], parts[0])[train]
        seen = {part: np.ptp(time) >= _PERIODS.get(part, 0) for part in parts}
        years = time / (365.25 * DAY) * seen.get("month", 0)
        pieces, seen["month"] = _time_effects(time, years, outcome)
        counts |= {(by, part): count * seen[part] for part in parts} | {(by, parts[0]): pieces}
    return counts


def _time_effects(time: np.ndarray, years: np.ndarray, outcome: np.ndarray) -> tuple[int, bool]:
    """How many straight pieces the target's course over time has, and whether it has seasons.

    `years` is the time in years, or constant if there can be no seasons.
    Chosen by the Bayesian information criterion. Given more, a network would fit the noise of the
    last training days, and carry it into every forecast.
    """
    sample = slice(None, None, 1 + len(time) // 200_000)
    time, outcome = time[sample], outcome[sample] - outcome[sample].mean(0)
    span = (time - time.min()) / (np.ptp(time) or 1)
    angle = 2 * np.pi * years[sample]
    seasons = [np.sin(angle), np.cos(angle), np.sin(2 * angle), np.cos(2 * angle)]

    def cost(pieces: int, seasonal: bool) -> float:
        bends = [np.maximum(span - knot / pieces, 0) for knot in range(pieces)]
        x = np.column_stack([np.ones(len(span)), *bends, *seasons * seasonal])
        residuals = outcome - x @ np.linalg.lstsq(x.T @ x, x.T @ outcome)[0]
        left = (residuals**2).sum(0) / np.maximum((outcome**2).sum(0), 1e-300)
        explained = np.log(left[outcome.any(0)].min(initial=1) + 1e-9)
        return len(span) * explained + x.shape[1] * np.log(len(span))

    options = [(n, s) for s in {False, bool(np.ptp(years))} for n in (0, 1, 2, 4, 8)]
    return min(options, key=lambda option: cost(*option))
