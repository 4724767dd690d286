"""What is learnt about a table's numbers: their ranges, their bins and, for time, the trend."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from heldout.config.data import DataSettings
from heldout.data.read.dates import DAY, YEAR, date_part
from heldout.data.read.names import target_columns
from heldout.data.read.rows import Rows

MAX_BINS, ALL_BINS = 32, 512  # for one number, and for all together
# The span of time after which every value of a date's part has been seen.
_PERIODS = {"time": 0, "month": 360 * DAY, "day": 30 * DAY, "weekday": 6 * DAY, "hour": DAY}
LONG_TAIL = 4  # standard deviations from the mean
OUTLIER = 4  # an outlier lies beyond the other values by this many times their range
INLIER_SHARE = 0.9  # at least this share of the rows lie on the inner side of an outlier
OUTCOME_VALUES = 10  # a target with more distinct numbers is taken as a quantity
MEAN_ROWS, TREND_ROWS = 1000, 200_000  # sample sizes for a bin's mean and for the trend
TREND_PIECES = (0, 1, 2, 4, 8)


def fit_numbers(rows: Rows, train: np.ndarray, settings: DataSettings) -> dict[str, Any]:
    """The fields of a `TableEncoder` that concern numbers. `train` marks the training rows."""
    outcome = _outcomes(rows.table[target_columns(settings)[0]].filter(train))
    # Where a class is rare, it is that class's rows that limit what can be learnt.
    balance = 4 * float(outcome[:, 0].var()) if outcome.shape[1] == 2 else 1.0
    counts = _bin_counts(rows, train, outcome, balance, settings.time)
    statistics, flagged, bins = [], [], []
    for place, ((name, part), count) in enumerate(counts.items()):
        values = date_part(rows.table[name], part)[train]
        present = np.sort(values[~np.isnan(values)]) if count else values[:0]
        statistics.append(_statistics(present))
        median, _, scale, low, high = statistics[-1]
        standard = (present[(present >= low) & (present <= high)] - median) / scale
        flagged.append(0 < len(standard) < len(values))
        bins += [(place, *each) for each in _bins(standard, count)]
    by_statistic = torch.from_numpy(np.reshape(statistics, (-1, 5))).T
    places, starts, slopes, means = torch.tensor(bins, dtype=torch.float32).reshape(-1, 4).T
    return {
        "numbers": list(counts),
        **dict(zip(("median", "mean", "scale", "low", "high"), by_statistic, strict=True)),
        "bin_of": places.long(),
        "bin_start": starts.contiguous(),
        "bin_slope": slopes.contiguous(),
        "bin_mean": means.contiguous(),
        "flagged": torch.tensor(np.flatnonzero(flagged)),
        "balance": balance,
    }


def _inlier_range(ordered: np.ndarray) -> tuple[float, float]:
    """The range of these sorted values without outliers. A long tail with no gap is kept."""
    distinct = ordered[np.diff(ordered, prepend=-np.inf) > 0]
    return -_highest_inlier(-ordered[::-1], -distinct[::-1]), _highest_inlier(ordered, distinct)


def _highest_inlier(ordered: np.ndarray, distinct: np.ndarray) -> float:
    """The last value before a gap that is `OUTLIER` times as wide as the range below it."""
    inner = distinct[(len(distinct) + 7) // 10 :]  # past any outliers at the other end
    is_gap = np.diff(inner) > OUTLIER * (inner[:-1] - inner[:1])
    bulk = max(ordered[int(INLIER_SHARE * len(ordered))], distinct[len(distinct) // 2])
    is_gap &= inner[:-1] >= bulk
    is_gap[:2] = False  # one or two values have no range to speak of
    return inner[is_gap.argmax()] if is_gap.any() else distinct[-1]


def _statistics(ordered: np.ndarray) -> tuple[float, ...]:
    """The median, mean, standard deviation, lowest and highest of the sorted values' inliers."""
    if not len(ordered) or ordered[0] == ordered[-1]:
        constant = ordered[0] if len(ordered) else 0.0
        return constant, constant, 1.0, constant, constant
    low, high = _inlier_range(ordered)
    inliers = ordered[(ordered >= low) & (ordered <= high)]
    std = (inliers / (high - low)).std() * (high - low)  # whose squares cannot overflow
    return np.median(inliers), inliers.mean(), std, low, high


def _bins(ordered: np.ndarray, count: int) -> list[tuple[float, float, float]]:
    """The start, slope and mean of each of up to `count` bins over these sorted values."""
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
    sample = ordered[:: max(1, len(ordered) // MEAN_ROWS), None]
    means = ((sample - starts) * slopes).clip(0, 1).mean(0)
    return list(zip(starts.tolist(), slopes.tolist(), means.tolist(), strict=True))


def _outcomes(target: pa.ChunkedArray) -> np.ndarray:
    """A target as columns of numbers: itself, or a flag for each of its commonest values."""
    if pa.types.is_floating(target.type) and pc.count_distinct(target).as_py() > OUTCOME_VALUES:
        values = target.to_numpy()
        return values.clip(*_inlier_range(np.sort(values)))[:, None]
    if pa.types.is_nested(target.type):
        target = pa.chunked_array([map(str, target.to_pylist())], pa.string())
    codes = target.combine_chunks().dictionary_encode(null_encoding="encode").indices.to_numpy()
    return codes[:, None] == np.argsort(-np.bincount(codes), kind="stable")[:OUTCOME_VALUES]


def _bin_counts(
    rows: Rows, train: np.ndarray, outcome: np.ndarray, balance: float, time: str | None
) -> dict[tuple[str, str], int]:
    """How many bins each number gets. With 1 it is only standardized, and with 0 held constant."""
    table = rows.table
    numbers = [
        (name, part)
        for name in rows.features
        if not pa.types.is_string(table[name].type)
        for part in (_PERIODS if pa.types.is_timestamp(table[name].type) else [""])
    ]
    supported = (len(outcome) * balance) ** 0.5 / 4  # so that a bin's rows grow with the data
    count = max(1, int(min(MAX_BINS, supported, ALL_BINS / max(1, len(numbers)))))
    counts = dict.fromkeys(numbers, count)
    parts = [part for name, part in numbers if name == time]
    if not time or not parts:
        return counts
    times = date_part(table[time], parts[0])[train]
    is_seen = {part: np.ptp(times) >= _PERIODS.get(part, 0) for part in parts}
    years = times / YEAR if is_seen.get("month") else np.zeros(len(times))
    pieces, is_seen["month"] = _time_effects(times, years, outcome)
    counts |= {(time, part): count if is_seen[part] else 0 for part in parts}
    counts[time, parts[0]] = pieces
    return counts


def _time_effects(time: np.ndarray, years: np.ndarray, outcome: np.ndarray) -> tuple[int, bool]:
    """How many straight pieces the target's course over time has, and whether it has seasons.

    `years` is the time in years, or constant if there can be no seasons.
    Chosen by the Bayesian information criterion. Given more, a network would fit the noise of the
    last training days, and carry it into every forecast.
    """
    sample = slice(None, None, 1 + len(time) // TREND_ROWS)
    time, outcome = time[sample], outcome[sample] - outcome[sample].mean(0)
    span = (time - time.min()) / (np.ptp(time) or 1)
    angle = 2 * np.pi * years[sample]
    seasons = [np.sin(angle), np.cos(angle), np.sin(2 * angle), np.cos(2 * angle)]

    def cost(pieces: int, seasonal: bool) -> float:
        bends = [np.maximum(span - knot / pieces, 0) for knot in range(pieces)]
        x = np.column_stack([np.ones(len(span)), *bends, *(seasons if seasonal else [])])
        residuals = outcome - x @ np.linalg.lstsq(x.T @ x, x.T @ outcome)[0]
        left = (residuals**2).sum(0) / np.maximum((outcome**2).sum(0), 1e-300)
        explained = np.log(left[outcome.any(0)].min(initial=1) + 1e-9)
        return len(span) * explained + x.shape[1] * np.log(len(span))

    options = [(n, s) for s in {False, bool(np.ptp(years))} for n in TREND_PIECES]
    return min(options, key=lambda option: cost(*option))
