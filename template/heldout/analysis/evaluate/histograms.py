"""The columns that have moved, each with a histogram of before and after."""

from typing import Any

import numpy as np
import pyarrow as pa

from heldout.analysis.evaluate.causes import Comparison
from heldout.analysis.evaluate.pairs import Pair
from heldout.probes import bins

MOST_COLUMNS, BARS = 12, 8


def moved_columns(comparison: Comparison, first: list[str]) -> list[dict[str, Any]]:
    """The broken columns and those that moved beyond chance. Those named in `first` lead."""
    val, new = comparison.val, comparison.new
    names = [*first, *(drift.column for drift in comparison.pair.moved)]
    names = [name for name in dict.fromkeys(names) if name in val.table.column_names]
    pair = Pair(val, new, names[:MOST_COLUMNS])
    drifts = {drift.column: drift for drift in pair.drift(pair.columns.values())}
    return [
        {
            "column": name,
            "rule": drifts[name].condition,
            "before": drifts[name].before,
            "after": drifts[name].after,
            "histogram": _histogram(pair, name),
        }
        for name in pair.columns
        if drifts[name].significant
    ]


def _histogram(pair: Pair, name: str) -> list[tuple[str, float, float]]:
    """Each bar's label, and its share of the old and of the new rows."""
    column = pair.table[name]
    if bins.is_ordered(column):
        binned = bins.cut(name, column, _edges(column, pair.is_new))
    else:
        binned = bins.binned(name, column, most=BARS)
    before, after = (binned.shares(pair.weights * side) for side in (~pair.is_new, pair.is_new))
    bars = zip(binned.labels, before.tolist(), after.tolist(), strict=True)
    return [(label, was, now) for label, was, now in bars if was or now]


def _edges(column: pa.ChunkedArray, is_new: np.ndarray) -> np.ndarray:
    """Round and equally spaced, over the bulk of both samples. Few values get a bar each."""
    values = bins.as_numbers(column)
    is_finite = np.isfinite(values)
    distinct = np.unique(values[is_finite])
    if len(distinct) <= BARS:
        return distinct
    sides = [values[is_finite & side] for side in (is_new, ~is_new)]
    ends = [np.quantile(side, [0.02, 0.98]) for side in sides if len(side)]
    low, high = np.min(ends), np.max(ends)
    if low == high:
        low, high = distinct[0], distinct[-1]
    step = float(high - low) / BARS
    if pa.types.is_timestamp(column.type):
        unit = float(np.timedelta64(1, "D") / np.timedelta64(1, column.type.unit))
        unit = unit if step > unit else step
    else:
        unit = 10 ** np.floor(np.log10(step))
    if (distinct == distinct.round()).all():
        unit = max(unit, 1)
    step = np.ceil(step / unit) * unit
    return np.arange(np.floor(low / step) + 1, np.ceil(high / step) + 1) * step
