"""A schema as the user sees it: a summary for the terminal, and a table with example cells."""

import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from heldout.data.schema.columns import Column
from heldout.data.schema.loaded import Loaded
from heldout_callbacks.findings import listed

HEADINGS = ("column", "role", "kind", "format", "typed", "read")
NAMES_SHOWN = 4  # of each kind, in the summary
CELL_CHARACTERS = 30
_UNREMARKABLE = ("decimal-point", "zero-one")
_PLURALS = {"category": "categories", "text": "texts"}


def summary(loaded: Loaded) -> list[str]:
    """A few lines: the features by their kinds, and any column that was left out or read specially.

    There are none for images and texts, whose one input has a note of its own.
    """
    schema = loaded.schema
    by_kind: dict[str, list[str]] = {}
    for name in schema.features:
        by_kind.setdefault(schema[name].kind, []).append(name)
    if "verbatim" in by_kind:
        return []
    counted = [
        f"{len(names):,} {kind if len(names) == 1 else _PLURALS.get(kind, kind + 's')} "
        f"({listed(names, NAMES_SHOWN)})"
        for kind, names in by_kind.items()
    ]
    lines = [f"Features: {', '.join(counted)}."]
    by_format: dict[str, list[str]] = {}
    for name in [*schema.features, *schema.having("target")]:
        if _format(schema[name]):
            by_format.setdefault(_format(schema[name]), []).append(name)
    if by_format:
        formats = [f"{words} ({listed(names, NAMES_SHOWN)})" for words, names in by_format.items()]
        lines.append(f"Formats: {'; '.join(formats)}.")
    left_out = [f"{name} ({schema[name].role})" for name in schema.having("row id", "dropped")]
    if left_out:
        lines[0] += f" Left out: {listed(left_out, NAMES_SHOWN)}."
    return lines


def table(loaded: Loaded, train: np.ndarray) -> list[dict[str, str]]:
    """A row under `HEADINGS` for each column, with one of its cells as typed and as read.

    The cells are from the `train` rows, so that nothing of a held-out row is shown.
    """
    shown = np.flatnonzero(np.isin(loaded.written_at, train))
    rows = []
    for name, column in loaded.schema.columns.items():
        typed = read = ""
        if column.kind != "verbatim":
            cells = loaded.written[name]
            place = _example(cells, loaded.rows.table[name], loaded.written_at, shown)
            if place is not None:
                typed = str(cells[place].as_py())
                read = _as_read(loaded.rows.table[name][loaded.written_at[place]].as_py(), column)
        cells = (name, column.role, column.kind, _format(column), _short(typed), _short(read))
        rows.append(dict(zip(HEADINGS, cells, strict=True)))
    return rows


def table_text(rows: list[dict[str, str]], most: int = 200) -> str:
    """The first `most` rows of `table` in aligned columns, and how to correct one."""
    headings = ["Column", "Role", "Kind", "Format", "As typed", "As read"]
    lines = [headings, *([row[key] for key in HEADINGS] for row in rows[:most])]
    widths = [max(len(line[place]) for line in lines) for place in range(len(HEADINGS))]
    text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    if len(rows) > most:
        text.append(f"and {len(rows) - most:,} more columns")
    return "\n".join([*text, "Correct a column with a flag such as --data.columns.NAME=category."])


def _format(column: Column) -> str:
    return ",".join(word for word in column.format if word not in _UNREMARKABLE)


def _example(
    cells: pa.ChunkedArray, typed: pa.ChunkedArray, places: np.ndarray, shown: np.ndarray
) -> int | None:
    """Which of the `shown` cells to show: the first that was read as a value, else any filled."""
    filled = shown[cells.is_valid().to_numpy()[shown]].tolist()
    read = (place for place in filled if typed[places[place]].is_valid)
    return next(read, filled[0] if filled else None)


def _as_read(value: Any, column: Column) -> str:
    if value is None:
        return "missing"
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, float):
        return f"{value:.15g} s" if column.kind == "duration" else f"{value:.15g}"
    return str(value)


def _short(text: str) -> str:
    """The text on one line, with nothing that a terminal would act on, and cut if it is long."""
    text = "".join(char if char.isprintable() else " " for char in text[: CELL_CHARACTERS + 1])
    return text if len(text) <= CELL_CHARACTERS else text[: CELL_CHARACTERS - 1] + "…"
