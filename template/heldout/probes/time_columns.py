"""Find time by predicting a column's latest rows from its earlier ones, and seeing the score fall.

The score can fall beyond the range of any column, so the values must also look like a clock.
"""

import numpy as np

from heldout.data.encode.ordinal import coded
from heldout.data.read.columns import is_text
from heldout.probes.numbering import is_date, is_spread_evenly, plain_columns, runs_one_way
from heldout.probes.probe import LARGE, Leak, Probe, flags, material
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity

LATEST = 0.2  # the share of the rows that stands for the future
FEWEST_PERIODS, FEWEST_COUNTED = 4, 8  # distinct values needed: dates or years, and a bare counter
TRIED, TRIED_THOROUGHLY = 2, 4  # columns
RISING_STEPS = 0.75  # this share of the row-to-row steps rises in a panel of four periods or more
LONGEST_CYCLE = 31  # a counter that stays this low may go round, like the day of the month
YEARS, EPOCH_SECONDS = (1900, 2100), (1e8, np.inf)
# How surely a column is a clock. Only the first two can give a warning.
DATES, LIKELY, POSSIBLE = range(3)


def undeclared_time(probe: Probe, thorough: bool, ids: list[str]) -> Leak | None:
    """A finding for the likeliest clock by which the score falls.

    The columns of `ids` name individuals. Their latest values are new individuals, not the future.
    """
    in_val = np.isin(probe.index, probe.prepared.index("val"))
    clocks = [each for each in _clocks(probe) if each[0] not in ids]
    clocks = [each for each in clocks if thorough or each[1] != POSSIBLE]
    for name, sureness, times in clocks[: TRIED_THOROUGHLY if thorough else TRIED]:
        late = times >= np.quantile(times, 1 - LATEST)
        if late.mean() > 3 * LATEST:
            continue  # there is hardly an earlier period
        if in_val.any() and times[in_val].min() >= times[~in_val].max():
            return None  # the source's own split is by time
        usual, ahead = probe.predict(), probe.predict(held_out=[late])
        fall = probe.skill(usual, less=ahead, rows=late)
        before, after = probe.value(usual, late), probe.value(ahead, late)
        is_large = fall.value >= LARGE and material(before, after)
        if not fall.positive() or not (is_large or (thorough and sureness != POSSIBLE)):
            continue
        severity: Severity = "warning" if is_large and sureness != POSSIBLE else "note"
        message = (
            f"on the rows with the latest {name!r}, a quick reference model has "
            f"{probe.shown(before)} when rows are split at random, and {probe.number(after)} when "
            "it learns from earlier rows alone."
        )
        remedy = {"data.time": name}
        condition = "" if sureness == DATES else "this is a time and "
        fix = f"if {condition}the model is to predict the future, add {flags(remedy)}"
        finding = Finding("undeclared-time", "leakage", severity, name, message, fix)
        return Leak(finding, remedy, fall)
    return None


def _clocks(probe: Probe) -> list[tuple[str, int, np.ndarray]]:
    """Each column that may hold times, with its sureness and values. The surest and finest lead."""
    prepared, table = probe.prepared, probe.prepared.rows.table
    names = [name for name in plain_columns(prepared) if not is_text(table[name].type)]
    found = []
    for name, values in zip(names, coded(table, names, probe.index).T, strict=True):
        sureness = (
            DATES if is_date(table[name]) else _sureness(values, name in prepared.rows.features)
        )
        if sureness is not None and len(np.unique(values)) >= FEWEST_PERIODS:
            found.append((name, sureness, values))
    return sorted(found, key=lambda each: (each[1], -len(np.unique(each[2]))))


def _sureness(values: np.ndarray, is_feature: bool) -> int | None:
    """How much numbers, in the file's order, look like a clock. None if not at all."""
    distinct, counts = np.unique(values, return_counts=True)
    if not is_spread_evenly(distinct):
        return None
    low, high = distinct[0], distinct[-1]
    is_calendar = any(start <= low and high <= end for start, end in (YEARS, EPOCH_SECONDS))
    if runs_one_way(values):
        # So do row numbers, and the few values of whatever a file was sorted by.
        is_row_number = len(distinct) == len(values) and not is_feature
        is_counter = len(distinct) >= FEWEST_COUNTED and not is_row_number
        return LIKELY if is_calendar or is_counter else POSSIBLE
    if not is_spread_evenly(values) or (distinct % 1).any():
        return POSSIBLE if is_calendar else None
    # In a panel the years go up anew for each firm, and a shuffled counter starts at 0 or 1.
    is_counter = bool(np.mean(np.diff(values) > 0) > RISING_STEPS) or low in (0, 1)
    if is_calendar or (is_counter and high > LONGEST_CYCLE):
        return LIKELY
    return POSSIBLE if is_counter and counts.std() < counts.mean() / 2 else None
