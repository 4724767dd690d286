"""A schema as the user sees it: a summary for the terminal, and a table with example cells."""

import datetime
from typing import Any

import numpy as np

from heldout.data.schema.columns import Column
from heldout.data.schema.loaded import Loaded
from heldout_callbacks.findings import listed

HEADINGS = ("column", "role", "kind", "format", "typed", "read")
NAMES_SHOWN = 4  # of each kind, in the summary
COLUMNS_SHOWN = 200  # in the terminal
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
    """A row under `HEADINGS` for each column, with one of its cells as written and as parsed.

    The cells are from the `train` rows, so that nothing of a held-out row is shown.
    """
    shown = train[train % loaded.written_step == 0]
    rows = []
    for name, column in loaded.schema.columns.items():
        typed, read = ("", "") if column.kind == "verbatim" else _example(loaded, name, shown)
        cells = (name, column.role, column.kind, _format(column), _short(typed), _short(read))
        rows.append(dict(zip(HEADINGS, cells, strict=True)))
    return rows


def table_text(rows: list[dict[str, str]]) -> str:
    """The first rows of `table` in aligned columns, and how to correct one."""
    headings = ["Column", "Role", "Kind", "Format", "As typed", "As read"]
    lines = [headings, *([row[key] for key in HEADINGS] for row in rows[:COLUMNS_SHOWN])]
    widths = [max(len(line[place]) for line in lines) for place in range(len(HEADINGS))]
    text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    if len(rows) > COLUMNS_SHOWN:
        text.append(f"and {len(rows) - COLUMNS_SHOWN:,} more columns")
    return "\n".join([*text, "Correct a column with a flag such as --data.columns.NAME=category."])


def _format(column: Column) -> str:
    return ",".join(word for word in column.format if word not in _UNREMARKABLE)


def _example(loaded: Loaded, name: str, rows: np.ndarray) -> tuple[str, str]:
    """A cell of these rows as written and as parsed: the first with a value, else a filled one."""
    written, step, values = loaded.written[name], loaded.written_step, loaded.rows.table[name]
    filled = rows[written.is_valid().to_numpy()[rows // step]].tolist()
    if not filled:
        return "", ""
    row = next((row for row in filled if values[row].is_valid), filled[0])
    return str(written[row // step].as_py()), _as_read(values[row].as_py(), loaded.schema[name])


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
