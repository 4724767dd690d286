"""Records and vectors, such as embeddings, as a column for each field or element."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.columns import clean, is_list, is_text
from heldout.data.read.names import check_width, match, plain
from heldout.data.read.numbers import matches
from heldout.data.read.storage import GLANCE

_VECTOR = r"\[\s*((-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|NaN)(\s*,\s*|\s+|\s*\]$))+\]?"


def widen(table: pa.Table, targets: list[str], features: Collection[str] | None) -> pa.Table:
    """The table with `r.site` for a record's field, and `v[0]` for a vector's element.

    The `targets` stay whole. Given a trained model's `features`, a list is taken apart only if it
    was in training.
    """
    whole = match(targets, table.column_names).values()
    vectors = {plain(name.partition("[0]")[0]) for name in features or () if "[0]" in name}
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name in whole:
            parts = {}
        elif pa.types.is_struct(column.type):
            parts = {f"{name}.{f.name}": pc.struct_field(column, f.name) for f in column.type}
        elif features is None:  # a list of words is a set of tags, whose order means nothing
            is_tags = is_list(column.type) and is_text(column.type.value_type)
            parts = {} if is_tags else _places(name, column)
        else:
            parts = _places(name, column) if plain(name.partition("[")[0]) in vectors else {}
        columns.update(parts or {name: column})
    if list(columns) == table.column_names:
        return table
    check_width(len(columns), "the source")
    return widen(pa.table(columns, metadata=table.schema.metadata), targets, features)


def _places(name: str, column: pa.ChunkedArray) -> dict[str, pa.ChunkedArray]:
    """One column per element if the cells are lists of one length, else an empty dict."""
    lists = _vectors(column) if is_text(column.type) else column
    if not is_list(lists.type):
        return {}
    widths = pc.unique(pc.list_value_length(lists)).drop_null().to_pylist()
    if len(widths) != 1:
        return {}
    check_width(widths[0], f"the column {name!r}")
    return {f"{name}[{place}]": pc.list_element(lists, place) for place in range(widths[0])}


def _vectors(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cells such as `[0.1, 2]` and NumPy's `[0.1 2. ]` as lists. Any other column as it is."""
    if not any(cell.startswith("[") for cell in column[:GLANCE].to_pylist() if cell):
        return column
    cells = clean(column.combine_chunks())
    if matches(cells, _VECTOR).true_count < len(cells) - cells.null_count:
        return column
    lists = pc.split_pattern_regex(pc.utf8_trim(cells, "[], \t\r\n"), r"[\s,]+")
    return pa.chunked_array([lists.cast(pa.list_(pa.float64()))])
