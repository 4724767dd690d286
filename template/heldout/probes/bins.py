"""Columns cut into bins, with the slices that can be made of them, for `slices.Scan`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Deciles, and both tails, where a model has seen few rows.
QUANTILES = (0.02, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.98)
QUARTILES = (0.25, 0.5, 0.75)
MOST_CATEGORIES = 24  # the rarer ones share a bin
LONGEST_LABEL = 40


@dataclass(frozen=True)
class Binned:
    """One column. Its last bin holds the empty cells, and its first slices are the single bins."""

    name: str
    codes: np.ndarray  # each row's bin
    labels: list[str]  # one for each bin, such as "30 to 40"
    conditions: list[str]  # one for each slice, such as "age ≤ 40"
    members: np.ndarray  # 1 where a bin belongs to a slice, shaped (bins, slices)
    ordered: bool

    @classmethod
    def whole(cls, rows: int) -> "Binned":
        """A single slice that holds every row."""
        return cls("", np.zeros(rows, np.int64), [""], [""], np.ones((1, 1)), False)

    def rows(self, place: int) -> np.ndarray:
        """A mask of the rows that meet `conditions[place]`."""
        return (self.members[:, place] > 0)[self.codes]

    def shares(self, weights: np.ndarray) -> np.ndarray:
        """Each bin's share of the weighted rows."""
        return np.bincount(self.codes, weights, len(self.labels)) / weights.sum()


def bin_table(table: pa.Table) -> list[Binned]:
    """Every column of a table, as `binned` cuts it."""
    return [binned(name, table[name]) for name in table.column_names]


def binned(
    name: str,
    column: Any,
    cut_on: np.ndarray | None = None,
    quantiles: Sequence[float] | np.ndarray = QUANTILES,
    most: int = MOST_CATEGORIES,
) -> Binned:
    """Cut floats and dates at quantiles. In any other column, each value is a category.

    Args:
        name: What the conditions call the column.
        column: An Arrow or NumPy array.
        cut_on: A mask of the rows whose quantiles are used. By default, all the rows.
        quantiles: Where to cut. A column with no more values than that gets a bin for each.
        most: How many categories get a bin of their own.
    """
    if isinstance(column, np.ndarray):
        column = pa.array(column, from_pandas=True)
    if not is_ordered(column):
        return _categories(name, column, most)
    values = as_numbers(column)
    known = values if cut_on is None else values[cut_on]
    known = np.sort(known[np.isfinite(known)])
    edges = np.unique(known)
    if len(edges) > len(quantiles) + 1:
        cuts = known[(np.array(quantiles) * (len(known) - 1)).astype(int)]
        if len(np.unique(cuts)) < len(quantiles) / 2:  # as when most of the values are 0
            cuts = np.append(cuts, np.quantile(edges, QUARTILES, method="lower"))
        edges = np.union1d(cuts, known[-1:])
    return _cut(name, column, edges)


def _cut(name: str, column: Any, edges: np.ndarray) -> Binned:
    """Bins that each end at one of the sorted `edges`, then one for larger values."""
    values, count = as_numbers(column), len(edges) + 1
    codes = np.where(np.isnan(values), count, np.searchsorted(edges, values))
    ends = [_shown(edge, column.type) for edge in edges]
    at_edge = np.append(edges, [np.nan, np.nan])[codes] == values
    is_one_value = np.bincount(codes, ~at_edge, count + 1) == 0
    labels, conditions = [], []
    for place, end in enumerate(ends):
        if is_one_value[place]:
            label, condition = end, f"{name} = {end}"
        elif place == 0:
            label, condition = f"up to {end}", f"{name} ≤ {end}"
        else:
            label, condition = f"{ends[place - 1]} to {end}", f"{ends[place - 1]} < {name} ≤ {end}"
        labels.append(label)
        conditions.append(condition)
    labels += [f"over {ends[-1]}" if ends else "filled", "empty"]
    conditions += [f"{name} > {ends[-1]}" if ends else f"{name} is filled", f"{name} is empty"]

    bins, inner = np.arange(count + 1)[:, None], np.arange(len(edges))
    up_to, above = bins <= inner, (bins > inner) & (bins < count)
    conditions += [f"{name} {sign} {end}" for sign in ("≤", ">") for end in ends]
    members = np.hstack([np.eye(count + 1), up_to, above, bins < count])
    return Binned(name, codes, labels, [*conditions, f"{name} is filled"], members, ordered=True)


def is_ordered(column: Any) -> bool:
    return pa.types.is_floating(column.type) or pa.types.is_timestamp(column.type)


def as_numbers(column: Any) -> np.ndarray:
    """Floats, with NaN for an empty cell. A date is counted in its column's unit of time."""
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.int64())
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _shown(value: float, kind: pa.DataType) -> str:
    """Format a value from `as_numbers` as the date or number that it stands for."""
    if pa.types.is_timestamp(kind):
        moment = np.datetime64(int(value), kind.unit).astype("datetime64[m]")
        return str(moment).replace("T", " ").removesuffix(" 00:00")
    if 1000 <= abs(value) < 1e12 and (value % 1 == 0 or abs(value) >= 10_000):
        return f"{value:.0f}"
    return f"{value:z.5g}"


def _categories(name: str, column: Any, most: int) -> Binned:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    counts = pa.Table.from_struct_array(pc.value_counts(column.drop_null()))
    common = counts.sort_by([("counts", "descending"), ("values", "ascending")])["values"][:most]
    codes = pc.index_in(column, common.combine_chunks()).fill_null(len(common))
    codes = pc.if_else(column.is_null(), len(common) + 1, codes).to_numpy().astype(np.int64)
    values = [_shortened(value) for value in common.to_pylist()]
    single = np.eye(len(common) + 2)
    conditions = [f"{name} = {value!r}" for value in values]
    conditions += [f"{name} is none of the {len(values)} commonest", f"{name} is empty"]
    conditions += [f"{name} ≠ {value!r}" for value in values]
    conditions += [f"{name} is one of the {len(values)} commonest", f"{name} is filled"]
    labels = [*map(str, values), "other", "empty"]
    return Binned(name, codes, labels, conditions, np.hstack([single, 1 - single]), ordered=False)


def _shortened(value: Any) -> Any:
    if isinstance(value, str) and len(value) > LONGEST_LABEL:
        return value[:LONGEST_LABEL] + "…"
    return value
