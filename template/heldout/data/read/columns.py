"""Tests for Arrow's text and list types, and the cleaning of text cells."""

import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.numbers import NOTHING, SPREADSHEET_ERROR, matches
from heldout.data.read.storage import SAMPLE, spread


def is_text(kind: pa.DataType) -> bool:
    types = pa.types
    return types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)


def is_list(kind: pa.DataType) -> bool:
    types = pa.types
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def clean(cells: pa.Array) -> pa.Array:
    """The cells as trimmed NFC strings, with null for an empty cell or a spreadsheet's error."""
    if pa.types.is_boolean(cells.type):
        return pc.if_else(cells, "True", "False")
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    cells = cells.cast(pa.string())
    coded = cells.dictionary_encode()
    text = coded.dictionary
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.replace_substring(pc.utf8_normalize(text, "NFC"), "\xa0", " ")
    text = pc.utf8_trim_whitespace(text)
    empty = pc.equal(text, "")
    if pc.or_(pc.starts_with(text, "#"), pc.starts_with(text, "Err:")).true_count:
        empty = pc.or_(empty, matches(text, SPREADSHEET_ERROR))
    text = pc.if_else(empty, NOTHING, text)
    return cells if text.equals(coded.dictionary) else text.take(coded.indices)


def filled_sample(column: pa.ChunkedArray, count: int = SAMPLE) -> pa.Array:
    """About `count` cleaned cells from all along a column, however few of its cells are filled."""
    present = max(1, len(column) - column.null_count)
    return clean(spread(column, count * max(1, len(column)) // present)).drop_null()
