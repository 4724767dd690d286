"""JSON Lines, and the shapes in which a JSON file can hold one table."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json

from heldout.config.data import DataSettings
from heldout.data.read.delimited import text_lines
from heldout.data.read.frames import to_table
from heldout.data.read.header import expected_name
from heldout.data.read.names import plain
from heldout.data.read.storage import collect
from heldout.errors import UserError
from heldout_callbacks.findings import Finding, listed

JSON_LINES = (".jsonl", ".ndjson")
_AS_ROWS = (
    "Save the rows as objects with named fields, one on each line, as pandas' `to_json(orient=\""
    'records", lines=True)` does.'
)


def read_json(path: Path, name: str, settings: DataSettings) -> tuple[pa.Table, list[Finding]]:
    """The table in a JSON or JSON Lines file. `name` stands for the file in messages."""
    if _has_object_lines(path, settings.encoding):
        return _read_lines(path, name, settings), []
    text = "".join(text_lines(path, settings.encoding))
    if not text.strip():
        raise UserError(f"{name} is empty.\n  Export it again.")
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" or _is_named_for_lines(path):  # it was meant as lines
            return _read_lines(path, name, settings), []
        raise _invalid(name, error.lineno, error) from None
    is_line = isinstance(document, dict) and not all(isinstance(v, dict) for v in document.values())
    if is_line and _is_named_for_lines(path):  # in JSON Lines, one line is one row
        return to_table([document]), []
    return _document_table(document, name, expected_name(settings))


def line_of_row(path: Path, row: int) -> int | None:
    """The number of the line that holds a row of a JSON Lines file. None for another shape."""
    if not _has_object_lines(path, "latin-1"):
        return None
    numbers = (number for number, _ in _filled_lines(path, "latin-1"))
    return next((number for place, number in enumerate(numbers) if place == row), None)


def _is_named_for_lines(path: Path) -> bool:
    return any(suffix.casefold() in JSON_LINES for suffix in path.suffixes)


def _filled_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    lines = enumerate(text_lines(path, encoding), 1)
    return ((number, line.strip()) for number, line in lines if line.strip())


def _has_object_lines(path: Path, encoding: str) -> bool:
    """Whether the first line is a whole object, and more lines follow."""
    lines = _filled_lines(path, encoding)
    _, first = next(lines, (0, ""))
    return first.endswith("}") and not first.startswith("[") and next(lines, None) is not None


def _read_lines(path: Path, name: str, settings: DataSettings) -> pa.Table:
    try:
        reader = pyarrow.json.open_json(pa.input_stream(path))
        return collect(map(pa.table, reader), settings.memory_mb)
    except pa.ArrowInvalid:  # pyarrow streams only lines whose types never change
        pass
    records = []
    for number, line in _filled_lines(path, settings.encoding):
        try:
            records.append(json.loads(line))
        except json.JSONDecodeError as error:
            raise _invalid(name, number, error) from None
        if not isinstance(records[-1], dict):
            raise UserError(f"line {number:,} of {name} is no object: {line[:60]!r}\n  {_AS_ROWS}")
    return to_table(records)


def _invalid(name: str, line: int, error: json.JSONDecodeError) -> UserError:
    return UserError(
        f"line {line:,} of {name} is not valid JSON: {error.msg}, at character {error.colno:,}.\n"
        "  Correct or remove that line."
    )


def _document_table(document: Any, name: str, expected: str) -> tuple[pa.Table, list[Finding]]:
    """The table that one JSON value holds, in which a column should be named `expected`."""
    if _is_records(document) or document == []:
        return to_table(document), []
    if not isinstance(document, dict):
        raise UserError(f"{name} holds bare values, with no names for its columns.\n  {_AS_ROWS}")
    table = _pandas_table(document, expected)
    if table is not None:
        return table, []
    lists = dict(_record_lists(document, ""))
    with_column = [key for key, records in lists.items() if expected in map(plain, records[0])]
    is_chat = bool(set(lists) & {"messages", "conversations"})  # a whole chat is one row
    is_flat = not any(map(_holds_rows, document.values()))
    if is_chat or is_flat or (expected in map(plain, document) and not with_column):
        return to_table([document]), []
    chosen = with_column or list(lists)
    if len(chosen) != 1:
        raise UserError(
            f"{name} is one JSON object with the keys {listed(document)}, and not one list of "
            f"rows.\n  {_AS_ROWS}\n  Give each split a file of its own: "
            "--data.source='{train: FILE, test: FILE}'"
        )
    message = f"its rows are read from the list {chosen[0]!r}, and nothing else of it is."
    note = Finding("json-list", "data", "note", Path(name).name, message, "")
    return to_table(lists[chosen[0]]), [note]


def _pandas_table(document: dict[str, Any], expected: str) -> pa.Table | None:
    """The table, if it is laid out as by `DataFrame.to_json` or `to_dict`."""
    values = list(document.values())
    if {"columns", "data"} <= set(document) <= {"columns", "data", "index"}:
        rows = document["data"]
        if isinstance(rows, list) and all(isinstance(row, list) for row in rows):
            return to_table([dict(zip(document["columns"], row, strict=False)) for row in rows])
    has_column = expected in map(plain, document)
    if values and all(isinstance(value, dict) for value in values):
        if not has_column and expected in map(plain, values[0]):  # an object for each row
            return to_table(values)
        labels = list(values[0])  # of the rows
        if (has_column or not expected) and all(list(value) == labels for value in values):
            return to_table({key: list(value.values()) for key, value in document.items()})
    all_lists = all(isinstance(value, list) and not _is_records(value) for value in values)
    if has_column and all_lists and len(set(map(len, values))) == 1:
        return to_table(document)
    return None


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) for x in value)


def _holds_rows(value: Any) -> bool:
    """Whether a value is more than a cell, a vector or a flat record."""
    if isinstance(value, dict):
        return any(map(_holds_rows, value.values()))
    return isinstance(value, list) and any(isinstance(item, list | dict) for item in value)


def _record_lists(document: dict[str, Any], prefix: str) -> Iterator[tuple[str, list[dict]]]:
    """Each list of objects at any depth, with its dotted key."""
    for key, value in document.items():
        if _is_records(value):
            yield prefix + key, value
        elif isinstance(value, dict):
            yield from _record_lists(value, f"{prefix}{key}.")
