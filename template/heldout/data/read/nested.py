"""Records and vectors, such as embeddings, as a column for each field or place."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.columns import clean, is_list, is_text
from heldout.data.read.names import check_header, match, plain
from heldout.data.read.numbers import matches

_VECTOR = r"\[\s*((-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|NaN)(\s*,\s*|\s+|\s*\]$))+\]?"


def widen(table: pa.Table, targets: list[str], features: Collection[str] | None) -> pa.Table:
    """A vector that was saved as text counts too, unless a trained model's `features` lack it."""
    kept = match(targets, table.column_names).values()
    vectors = features and {plain(name[:-3]) for name in features if name.endswith("[0]")}
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        parts = {}
        if is_text(column.type) and (vectors is None or (vectors and plain(name) in vectors)):
            cells = _vectors(column)
        else:
            cells = column
        if name not in kept and pa.types.is_struct(cells.type):
            parts = {f"{name}.{f.name}": pc.struct_field(cells, f.name) for f in cells.type}
        elif name not in kept and is_list(cells.type):
            widths = pc.unique(pc.list_value_length(cells)).drop_null().to_pylist()
            places = range(widths[0] if len(widths) == 1 else 0)
            check_header([str(place) for place in places], f"the column {name!r}")
            parts = {f"{name}[{place}]": pc.list_element(cells, place) for place in places}
        columns.update(parts or {name: column})
    if list(columns) == table.column_names:
        return table
    check_header(list(columns), "the source")
    return widen(pa.table(columns, metadata=table.schema.metadata), targets, features)


def _vectors(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cells such as `[0.1, 2]` and NumPy's `[0.1 2. ]` as lists. Any other column as it is."""
    if not any(cell.startswith("[") for cell in column[:50].to_pylist() if cell):
        return column
    cells = clean(column.combine_chunks())
    if matches(cells, _VECTOR).true_count < len(cells) - cells.null_count:
        return column
    lists = pc.split_pattern_regex(pc.utf8_trim(cells, "[], \t\r\n"), r"[\s,]+")
    return pa.chunked_array([lists.cast(pa.list_(pa.float64()))])
