"""Cells converted to their columns' kinds, with a finding on whatever is lost on the way."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.read.columns import clean, is_list, is_text
from heldout.data.read.dates import STAMP, day_order, from_epoch, parse_dates
from heldout.data.read.durations import parse_durations, stored_seconds, stored_ticks
from heldout.data.read.numbers import (
    NOTHING,
    decimal_evidence,
    is_placeholder,
    matches,
    parse_numbers,
)
from heldout.data.read.storage import GLANCE, SAMPLE, collect, slices, spread
from heldout.data.schema.columns import EPOCH, SPACED, ZERO_ONE, Column, Columns
from heldout.data.schema.labels import NA
from heldout_callbacks import Finding

STRINGS = ("category", "text", "labels")
SIZE_REACH = 10  # a new number is plausible if within this factor of the range in training
_OTHER_MARK = {"point": "comma", "comma": "point"}
_TRUTHS = ["false", "true", "0", "1", "0.0", "1.0", "no", "yes"]  # false at even indices


def convert(
    table: pa.Table, columns: Columns, settings: DataSettings, fixed: Collection[str] = ()
) -> tuple[pa.Table, list[Finding]]:
    """The `columns` as float64, timestamps or strings, and a finding on each that lost cells.

    The `fixed` columns keep the format that they had in training, even if these cells suggest
    another.
    """
    changed = [name for name, column in columns.items() if column.kind != "verbatim"]
    lost: dict[str, list[tuple[int, int, str]]] = {}  # a count, and the first one's row and text

    def pieces() -> Iterator[pa.Table]:
        for start, piece in slices(table.select(changed)):
            saved = {name: piece[name].combine_chunks() for name in changed}
            typed = _few_categories(saved, columns)
            for name, cells in saved.items():
                if name not in typed:
                    typed[name] = _converted(cells, columns[name], name in fixed)
                if columns[name].kind not in STRINGS and typed[name].null_count > cells.null_count:
                    rows, text = _lost(cells, typed[name], settings.missing)
                    if len(rows):
                        example = (len(rows), start + int(rows[0]), text[0].as_py())
                        lost.setdefault(name, []).append(example)
            yield pa.table({name: _without(typed[name], settings.missing) for name in changed})

    typed = collect(pieces(), settings.memory_mb)
    whole = {name: (table if c.kind == "verbatim" else typed)[name] for name, c in columns.items()}
    findings = [_unreadable(name, columns[name], found) for name, found in lost.items()]
    for name in columns if len(table) > 1 else ():
        if name in fixed and is_text(table[name].type):
            findings += _written_differently(name, table[name], columns[name])
    return pa.table(whole), findings


def _few_categories(saved: dict[str, pa.Array], columns: Columns) -> dict[str, pa.Array]:
    """Clean all category columns in one call if rows are few. It halves the time to read a row."""
    names = [name for name in saved if columns[name].kind == "category"]
    names = [name for name in names if is_text(saved[name].type) and not columns[name].format]
    rows = len(saved[names[0]]) if names else 0
    if not names or rows > GLANCE:
        return {}
    cells = clean(pa.concat_arrays([saved[name].cast(pa.string()) for name in names]))
    return {name: cells.slice(place * rows, rows) for place, name in enumerate(names)}


def _converted(cells: pa.Array, column: Column, is_fixed: bool) -> pa.Array:
    if column.kind in STRINGS:
        return _strings(cells, column)
    if column.kind == "date":
        return _dates(cells, column, is_fixed)
    if column.kind == "boolean":
        values = _truths(cells)
    elif column.kind == "duration":
        values = _seconds(cells, column)
    else:
        values = _numbers(cells, column, is_fixed)
    finite = np.isfinite(values)
    return pa.array(values, mask=None if finite.all() else ~finite)


def _strings(cells: pa.Array, column: Column) -> pa.Array:
    if is_list(cells.type):
        between = "|" if column.kind == "labels" else ", "
        return clean(pc.binary_join(cells.cast(pa.list_(pa.string())), between))
    cells = clean(cells)
    if "na-missing" in column.format:
        cells = pc.if_else(matches(cells, NA), NOTHING, cells)
    if SPACED in column.format:
        is_marked = pc.match_substring_regex(cells, r"[|;,]|^[\[{]")
        cells = pc.if_else(is_marked, cells, pc.replace_substring_regex(cells, r"\s+", "|"))
    return cells


def _truths(cells: pa.Array) -> np.ndarray:
    places = pc.index_in(pc.utf8_lower(clean(cells)), pa.array(_TRUTHS))
    return pc.bit_wise_and(places, 1).cast(pa.float64()).to_numpy(zero_copy_only=False)


def _seconds(cells: pa.Array, column: Column) -> np.ndarray:
    if pa.types.is_duration(cells.type) or pa.types.is_time(cells.type):
        return stored_seconds(cells)
    return parse_durations(clean(cells), minutes_first="minutes-seconds" in column.format)


def _numbers(cells: pa.Array, column: Column, is_fixed: bool) -> np.ndarray:
    if pa.types.is_temporal(cells.type):
        return stored_ticks(cells)
    if not (is_text(cells.type) or pa.types.is_dictionary(cells.type)):
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    cells = cells.cast(pa.string())
    values = _as_trained(cells, column) if is_fixed else parse_numbers(cells, column.decimal)
    if ZERO_ONE in column.format and np.isnan(values).sum() > cells.null_count:
        values = np.where(np.isnan(values), _truths(cells), values)
    return values


def _as_trained(cells: pa.Array, column: Column) -> np.ndarray:
    """Numbers by training's decimal mark, unless only the other mark gives a plausible size."""
    assert column.span
    least, greatest = column.span[0] / SIZE_REACH, column.span[1] * SIZE_REACH

    def fits(numbers: np.ndarray) -> np.ndarray:
        return (np.abs(numbers) >= least) & (np.abs(numbers) <= greatest)

    values = parse_numbers(cells, column.decimal)
    doubtful = np.flatnonzero(~fits(values) & (values != 0))
    if len(doubtful) > cells.null_count:
        other = parse_numbers(cells.take(doubtful), _OTHER_MARK[column.decimal])
        better = np.isnan(values[doubtful]) | fits(other)
        values[doubtful[better]] = other[better]
    return values


def _dates(cells: pa.Array, column: Column, is_fixed: bool) -> pa.Array:
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        return cells.cast(STAMP, safe=False)
    if EPOCH not in column.format:
        return _written_dates(cells, column, is_fixed)
    microseconds = pa.array(np.rint(1000 * _numbers(cells, column, False)), from_pandas=True)
    counted = microseconds.cast(pa.int64(), safe=False).cast(STAMP)
    if counted.null_count == cells.null_count:
        return counted
    return pc.coalesce(counted, _written_dates(cells, column, is_fixed))


def _written_dates(cells: pa.Array, column: Column, is_fixed: bool) -> pa.Array:
    text = clean(cells)
    dates = parse_dates(text, column.order or "month", column.first_year)
    if is_fixed and dates.null_count > text.null_count:
        other_way = parse_dates(
            text, "month" if column.order == "day" else "day", column.first_year
        )
        dates = pc.coalesce(dates, other_way)
    if column.span and dates.null_count > text.null_count:
        dates = pc.coalesce(dates, from_epoch(parse_numbers(text, "point"), column.span))
    return dates


def _without(cells: pa.Array, codes: list[str]) -> pa.Array:
    """The typed cells, with null for the user's codes for a missing value."""
    if not codes or pa.types.is_timestamp(cells.type):
        return cells
    values = pa.array(codes) if is_text(cells.type) else parse_numbers(pa.array(codes), "point")
    return pc.if_else(pc.is_in(cells, pa.array(values)), None, cells)


def _lost(cells: pa.Array, converted: pa.Array, codes: list[str]) -> tuple[np.ndarray, pa.Array]:
    """The rows and text of the cells that held a real value, but failed to convert."""
    rows = pc.indices_nonzero(converted.is_null())
    text = _without(clean(cells.take(rows)), codes)
    meant = pc.and_not(text.is_valid(), is_placeholder(text))
    return rows.filter(meant).to_numpy(), text.filter(meant)


def _unreadable(name: str, column: Column, lost: list[tuple[int, int, str]]) -> Finding:
    count, (_, row, value) = sum(count for count, _, _ in lost), lost[0]
    message = (
        f"{count:,} {'cell is' if count == 1 else 'cells are'} not a {column.kind} and taken as "
        f"missing, the first being {value[:40]!r} in data row {row + 1:,}."
    )
    fix = "correct or clear them, or name them in data.missing"
    return Finding("unreadable-cells", "data", "warning", name, message, fix)


def _written_differently(name: str, saved: pa.ChunkedArray, column: Column) -> list[Finding]:
    """A warning if some cells prove another format than training's, and others fit both."""
    cells = pc.unique(spread(saved, SAMPLE)).drop_null().cast(pa.string())
    if column.kind == "date":
        orders, example = day_order(cells)
        if not orders - {column.order}:
            return []
        way = f"the {column.order} first"
    else:
        other = _OTHER_MARK[column.decimal]
        either = cells.filter(matches(cells, r"\D*[1-9]\d{0,2}[.,]\d{3}\D*"))
        if not len(either) or decimal_evidence(cells)[0] != other:
            return []
        either = either.filter(_as_trained(either, column) != parse_numbers(either, other))
        example, way = either[0].as_py() if len(either) else None, f"a decimal {column.decimal}"
    if not example:
        return []
    message = f"{example!r} is read as in training, with {way}, but other cells differ."
    fix = "write the column as it was written in training"
    return [Finding("written-differently", "data", "warning", name, message, fix)]
