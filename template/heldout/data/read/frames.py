"""Data that is already in memory: a DataFrame, an Arrow table, or records."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from heldout.data.read.names import check_width
from heldout.errors import UserError
from heldout.files import writing


def is_in_memory(source: Any) -> bool:
    """Whether a source is a table itself, and not a path or a Hub id."""
    return not (source is None or isinstance(source, str | os.PathLike))


def to_table(data: Any) -> pa.Table:
    """A DataFrame, a dict (of cells, or of columns) or a list of dicts as an Arrow table."""
    if isinstance(data, pa.Table):
        return data
    if isinstance(data, Mapping) or (hasattr(data, "iloc") and data.ndim == 1):
        data = dict(data)
        single = any(isinstance(c, str | Mapping) or not np.iterable(c) for c in data.values())
        columns = [(name, [cells] if single else cells) for name, cells in data.items()]
    elif isinstance(data, Sequence) and all(isinstance(record, Mapping) for record in data):
        names = dict.fromkeys(name for record in data for name in record)
        columns = [(name, [record.get(name) for record in data]) for name in names]
    elif hasattr(data, "iloc"):
        named = [name for name in data.index.names if name is not None and name not in data]
        columns = list((data.reset_index(named) if named else data).items())
    elif hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):  # Polars, say
        return pa.table(data)
    else:
        raise UserError(
            f"a {type(data).__name__} is not a table with named columns.\n"
            "  Pass a path, a DataFrame, an Arrow table, a dict or a list of dicts."
        )
    check_width(len(columns), "the table")
    if len({len(cells) for _, cells in columns}) > 1:
        raise UserError("the table's columns differ in length.\n  Give each a cell for every row.")
    return pa.table([_array(cells) for _, cells in columns], [str(name) for name, _ in columns])


def save_frame(data: Any, folder: Path) -> str:
    """Save a table as Parquet, named by its contents so that a run can find it again."""
    sink = pa.BufferOutputStream()
    pq.write_table(to_table(data), sink)
    contents = sink.getvalue()
    path = folder / f"frame-{hashlib.blake2b(contents, digest_size=6).hexdigest()}.parquet"
    if not path.exists() or path.stat().st_size != len(contents):
        with writing(path) as file:
            file.write(contents)
    return str(path)


def _array(cells: Any) -> pa.Array:
    """The cells as an Arrow array. Mixed types, and pandas' periods and intervals, become text."""
    with contextlib.suppress(pa.ArrowException, OverflowError):
        array = pa.array(cells, from_pandas=True)
        if not isinstance(getattr(array.type, "value_type", array.type), pa.ExtensionType):
            return array
    import pandas as pd

    return pa.array([None if pd.isna(cell) is True else _as_text(cell) for cell in cells])


def _as_text(cell: Any) -> str:
    is_nested = isinstance(cell, list | dict)
    return json.dumps(cell, ensure_ascii=False, default=str) if is_nested else str(cell)
