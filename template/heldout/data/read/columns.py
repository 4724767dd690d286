"""What each column holds (numbers, dates or text), and its cells converted to that."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.read.conventions import (
    contradictions,
    day_orders,
    decimal_marks,
    parse_as_trained,
)
from heldout.data.read.dates import DATE, parse_dates
from heldout.data.read.numbers import (
    NOTHING,
    is_error,
    is_placeholder,
    matches,
    parse_numbers,
    plain_numbers,
)
from heldout.data.read.storage import GLANCE, SAMPLE, collect, slices, spread
from heldout_callbacks import Finding

# "text" is trimmed and normalized; "verbatim" (an image, a passage, a list) is left as it is.
Kind = Literal["number", "boolean", "date", "text", "verbatim"]

FEW = 10  # up to this many distinct numbers may be categories, as in 0, 1, 2, "3+"
STAMP = pa.timestamp("us")


def is_text(kind: pa.DataType) -> bool:
    types = pa.types
    return types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)


def is_list(kind: pa.DataType) -> bool:
    types = pa.types
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def clean(cells: pa.Array) -> pa.Array:
    """Strings without padding, in one Unicode form, and null if empty or a spreadsheet's error."""
    if pa.types.is_boolean(cells.type):
        return pc.if_else(cells, "True", "False")
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    coded = cells.cast(pa.string()).dictionary_encode()
    text = coded.dictionary
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.replace_substring(pc.utf8_normalize(text, "NFC"), "\xa0", " ")
    text = pc.utf8_trim_whitespace(text)
    empty = pc.equal(text, "")
    if pc.or_(pc.starts_with(text, "#"), pc.starts_with(text, "Err:")).true_count:
        empty = pc.or_(empty, is_error(text))
    return pc.if_else(empty, NOTHING, text).take(coded.indices)


def infer_kind(column: pa.ChunkedArray, codes: bool = True) -> Kind:
    """With `codes`, digits with a leading zero are text, so that 007 is not 7."""
    types, stored = pa.types, column.type
    binary = types.is_binary(stored) or types.is_large_binary(stored)
    opaque = types.is_fixed_size_binary(stored) or isinstance(stored, pa.BaseExtensionType)
    if types.is_nested(stored) or binary or opaque:
        return "verbatim"
    if types.is_boolean(stored):
        return "boolean"
    if types.is_timestamp(stored) or types.is_date(stored):
        return "date"
    if types.is_dictionary(stored):
        return "text"
    if not is_text(stored):
        return "number"
    glance = plain_numbers(spread(column, GLANCE).drop_null())
    if glance is not None and len(np.unique(glance[np.isfinite(glance)].round(9) % 1)) > FEW:
        return "number"
    cells = _sample(column)
    distinct = pc.unique(cells)
    distinct = distinct.filter(pc.invert(is_placeholder(distinct)))
    if not len(distinct):
        return "number"
    if pc.all(matches(distinct, "(?i:true|false)")).as_py():
        return "boolean"
    padded = codes and pc.any(matches(distinct, r"0\d+")).as_py()
    if padded and pc.all(matches(distinct, r"\d+|\D+")).as_py():
        return "text"
    numeric = ~np.isnan(parse_numbers(distinct, "point"))
    if not numeric.all():
        numeric |= ~np.isnan(parse_numbers(distinct, "comma"))
    if _mostly(numeric, distinct, cells):
        return "number"
    if not _mostly(matches(distinct, DATE).to_numpy(zero_copy_only=False), distinct, cells):
        return "text"
    some = distinct[:GLANCE]  # 18.00.00 and 1.20.15 look like dates, and are none
    either = pc.coalesce(parse_dates(some, True), parse_dates(some, False))
    return "date" if either.null_count <= max(1, len(some) / 2) else "text"


def _sample(column: pa.ChunkedArray) -> pa.Array:
    present = max(1, len(column) - column.null_count)
    return clean(spread(column, SAMPLE * max(1, len(column)) // present)).drop_null()


def _mostly(fits: np.ndarray, distinct: pa.Array, cells: pa.Array) -> bool:
    """Whether the distinct values that do not fit are slips, and not categories of their own."""
    if fits.all() or not fits.any():
        return bool(fits.all())
    if fits.sum() > FEW:
        return bool(fits.mean() >= 2 / 3)
    strays = pc.sum(pc.is_in(cells, distinct.filter(~fits))).as_py()
    return bool(fits.sum() > 1 and strays <= max(1, len(cells) // 100))


def convert(
    table: pa.Table,
    kinds: dict[str, Kind],
    settings: DataSettings,
    hints: dict[str, dict],
    as_trained: bool = False,
) -> tuple[pa.Table, list[Finding]]:
    """The columns in `kinds` as float64, timestamps or strings, and what was lost on the way.

    `hints` has the "decimal" and "dayfirst" of each column, for cells that leave them in doubt,
    and is updated with what was used. With `as_trained`, the hints come before the other cells.
    """
    written = [name for name in kinds if is_text(table[name].type)]
    settled = {*hints["sizes"], *hints["dayfirst"]} if as_trained else set()
    numbers, dates = (
        {name: table[name] for name in written if kinds[name] == kind and name not in settled}
        for kind in ("number", "date")
    )
    separator = (table.schema.metadata or {}).get(b"separator")
    hints["decimal"] |= decimal_marks(numbers, separator, settings.decimal, hints["decimal"])
    hints["dayfirst"] |= day_orders(dates, settings.dayfirst, hints["dayfirst"])
    unread: dict[str, list[tuple[int, int, str]]] = {}

    def pieces() -> Iterator[pa.Table]:
        for start, piece in slices(table.select(changed)):
            columns = {name: piece[name].combine_chunks() for name in changed}
            converted = _clean_together({n: columns[n] for n in written if kinds[n] == "text"})
            for name, cells in columns.items():
                if name not in converted:
                    converted[name] = _convert(name, cells, kinds[name], hints, name in settled)
                if kinds[name] != "text" and converted[name].null_count > cells.null_count:
                    rows, text = _lost(cells, converted[name], settings.missing)
                    if len(rows):
                        example = (len(rows), start + int(rows[0]), text[0].as_py())
                        unread.setdefault(name, []).append(example)
            yield pa.table({n: _without(converted[n], settings.missing) for n in changed})

    changed = [name for name, kind in kinds.items() if kind != "verbatim"]
    typed = collect(pieces(), settings.memory_mb)
    columns = {name: (table if kinds[name] == "verbatim" else typed)[name] for name in kinds}
    findings = [_unread(name, kinds[name], found) for name, found in unread.items()]
    if len(table) > 1:
        findings += contradictions({n: table[n] for n in written if n in settled}, hints)
    return pa.table(columns), findings


def _clean_together(columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """Over a few rows, it is the calls that take the time."""
    if not columns or (rows := len(next(iter(columns.values())))) > GLANCE:
        return {}
    cells = clean(pa.concat_arrays([column.cast(pa.string()) for column in columns.values()]))
    return {name: cells.slice(place * rows, rows) for place, name in enumerate(columns)}


def _without(cells: pa.Array, codes: list[str]) -> pa.Array:
    if not codes or pa.types.is_timestamp(cells.type):
        return cells
    values = pa.array(codes) if is_text(cells.type) else parse_numbers(pa.array(codes), "point")
    return pc.if_else(pc.is_in(cells, pa.array(values)), None, cells)


def _convert(name: str, cells: pa.Array, kind: Kind, hints: dict, settled: bool) -> pa.Array:
    if kind == "text":
        return clean(cells)
    if kind == "date":
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            return cells.cast(STAMP, safe=False)
        dayfirst = hints["dayfirst"].get(name, False)
        dates = parse_dates(cells := clean(cells), dayfirst)
        other_way = settled and dates.null_count > cells.null_count
        return pc.coalesce(dates, parse_dates(cells, not dayfirst)) if other_way else dates
    if kind == "boolean":
        spellings = pa.array(["false", "true", "0", "1", "0.0", "1.0", "no", "yes"])
        found = pc.index_in(pc.utf8_lower(clean(cells)), spellings)
        return pc.bit_wise_and(found, 1).cast(pa.float64())
    if is_text(cells.type) or pa.types.is_dictionary(cells.type):
        cells, mark = cells.cast(pa.string()), hints["decimal"].get(name, "point")
        sizes = hints["sizes"].get(name) if settled else None
        values = parse_as_trained(cells, *sizes) if sizes else parse_numbers(cells, mark)
    else:
        if pa.types.is_temporal(cells.type):  # a duration, or a time of day
            cells = cells.view(pa.int64() if cells.type.bit_width == 64 else pa.int32())
        values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    finite = np.isfinite(values)
    return pa.array(values, mask=None if finite.all() else ~finite)


def _lost(cells: pa.Array, converted: pa.Array, codes: list[str]) -> tuple[np.ndarray, pa.Array]:
    """The rows and text of the cells that said something, and have become missing."""
    rows = pc.indices_nonzero(converted.is_null())
    text = _without(clean(cells.take(rows)), codes)
    meant = pc.and_not(text.is_valid(), is_placeholder(text))
    return rows.filter(meant).to_numpy(), text.filter(meant)


def _unread(name: str, kind: Kind, found: list[tuple[int, int, str]]) -> Finding:
    count, (_, row, value) = sum(count for count, _, _ in found), found[0]
    message = (
        f"{count:,} {'cell is' if count == 1 else 'cells are'} not a {kind} and taken as missing, "
        f"the first being {value[:40]!r} in data row {row + 1:,}."
    )
    fix = "correct or clear them, or name them in data.missing"
    return Finding("unreadable-cells", "data", "warning", name, message, fix)
