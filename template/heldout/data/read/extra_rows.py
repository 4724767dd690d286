"""Rows of a text file or a sheet that are not data: further header rows, and totals."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.read.delimited import SEPARATOR
from heldout.data.read.names import UNNAMED, match, plain, target_columns
from heldout.data.read.numbers import PLACEHOLDER
from heldout.data.read.questions import Question
from heldout.data.read.rows import Rows
from heldout.data.read.storage import GLANCE
from heldout.errors import UserError
from heldout_callbacks import Finding

MORE_HEADER_ROWS = 2  # at most; Qualtrics writes that many below the names
COMPARED_COLUMNS = 100  # in a wider table, only the first so many are examined
REPEATS = 5  # a column holds categories if its values occur this often on average
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt|totale|totaal):?")
_NUMERIC = re.compile(r"[-+−(<>$€£ ]*[.,]?\d")  # how a number or a date begins
_NO_VALUE = re.compile(rf"{PLACEHOLDER}|(?i:none)")

# How a cell compares with those below it. "word" is text above numbers, "new" is a category that no
# other row has, and "usual" is a cell like the others.
Likeness = Literal["word", "new", "usual", "unknown"]


def without_extra_rows(rows: Rows, settings: DataSettings) -> tuple[Rows, list[Question]]:
    """The rows that are data, renumbered and with notes, and questions about any doubtful row."""
    kept, findings, questions = find_extra_rows(rows, settings)
    if kept.all():
        return rows, questions
    if not kept.any():
        raise UserError(f"{settings.source} has no rows below its header.\n  Export it again.")
    counts = np.add.reduceat(kept, _file_starts(rows), dtype=int)
    numbers = np.concatenate([np.arange(count) for count in counts])
    origin = pa.table({"source": rows.origin["source"].filter(kept), "row": numbers})
    given = None if rows.given is None else rows.given[kept]
    table = rows.table.filter(kept)
    return Rows(table, rows.features, origin, given, rows.findings + findings), questions


def find_extra_rows(
    rows: Rows, settings: DataSettings
) -> tuple[np.ndarray, list[Finding], list[Question]]:
    """Whether each row is data, and a note on each kind of row that is not.

    A row that may be either is marked as not data, and has a question among those returned.
    """
    if settings.header_rows is not None and settings.header_rows < 1:
        raise UserError(
            f"data.header_rows is {settings.header_rows}.\n"
            "  Give 1 or more, or pass --data.header=false if the file has no header."
        )
    kept, findings, questions = np.ones(len(rows.table), bool), [], []
    if SEPARATOR not in (rows.table.schema.metadata or {}):  # typed formats have no such rows
        return kept, [], []
    target = next(iter(match(target_columns(settings), rows.table.column_names).values()), None)
    for start, end in pairwise([*_file_starts(rows), len(kept)]):
        file = Path(rows.origin["source"][start].as_py()).name
        kept[start:end], notes, doubts = _in_file(rows.table[start:end], file, target, settings)
        findings += notes
        questions += doubts
    return kept, findings, questions


def _file_starts(rows: Rows) -> list[int]:
    return sorted({0, *np.flatnonzero(rows.origin["row"].to_numpy() == 0).tolist()})


def _in_file(
    table: pa.Table, file: str, target: str | None, settings: DataSettings
) -> tuple[np.ndarray, list[Finding], list[Question]]:
    """What `find_extra_rows` returns, for the rows of one file."""
    kept, notes, questions = np.ones(len(table), bool), [], list[Question]()
    repeated = _repeated_headers(table)
    if repeated:
        kept[repeated] = False
        times = "once" if len(repeated) == 1 else f"{len(repeated):,} times"
        message = f"its header is repeated {times} among the rows, and is left out there."
        notes.append(Finding("repeated-header", "data", "note", file, message, ""))
    first = table[: repeated[0]] if repeated else table  # up to the first repeated header
    count = 0
    if settings.header_rows:
        count = min(settings.header_rows - 1, len(table))
    elif settings.header is not False:
        count, questions = _more_header_rows(first, target)
    if count and len(first):
        kept[:count] = False
        for place in repeated:
            if table.slice(place + 1, count) == table[:count]:
                kept[place + 1 : place + 1 + count] = False
        rows = "row below its header is" if count == 1 else f"{count} rows below its header are"
        cells = ", ".join(str(column[0]) for column in table.columns if column[0].is_valid)
        message = f"the {rows} taken as units or sub-headings, and left out: {cells[:60]!r}"
        fix = "" if settings.header_rows else "if that is data, pass --data.header_rows=1"
        has_units = any(_likeness(cells, 0) == "word" for cells in first.columns[:COMPARED_COLUMNS])
        check = "units-row" if has_units else "second-header"
        notes.append(Finding(check, "data", "note", file, message, fix))
    if _ends_in_total(table):
        kept[-1] = False
        message = "its last row holds totals, and is left out."
        notes.append(Finding("total-row", "data", "note", file, message, ""))
    return kept, notes, questions


def _repeated_headers(table: pa.Table) -> list[int]:
    """The rows in which most cells hold their column's name, as where files were joined."""
    names = [
        field.name
        for field in table.schema
        if pa.types.is_string(field.type) and not field.name.startswith(UNNAMED)
    ]
    if len(names) < 2:
        return []
    # The first column may begin with a byte order mark there, so the second is searched.
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(table[names[1]]))
    named = pc.equal(cells, names[1].lower()).fill_null(False)
    places = np.flatnonzero(named.to_numpy())
    if not len(places):
        return []
    suspects = table.select(names).filter(named).to_pylist()
    alike = [
        sum(plain(cell or "").lstrip("\ufeff") == plain(name) for name, cell in row.items())
        for row in suspects
    ]
    return places[np.array(alike) > len(names) / 2].tolist()


def _more_header_rows(table: pa.Table, target: str | None) -> tuple[int, list[Question]]:
    """How many rows at the top are unlike the rest, and a question if that is in doubt."""
    names = [name for name in table.column_names if not name.startswith(UNNAMED)]
    names = list(dict.fromkeys([*names[:COMPARED_COLUMNS], *filter(None, [target])]))
    most = max(0, min(MORE_HEADER_ROWS, len(table) - MORE_HEADER_ROWS - 1))
    for row in range(most):
        likeness = {name: _likeness(table[name], row) for name in names}
        votes = Counter(likeness.values())
        odd = votes["word"] + votes["new"]
        if odd <= votes["usual"]:
            return row, []
        has_target = target is not None and table[target][row].is_valid
        is_unusable = target is not None and (not has_target or likeness[target] == "word")
        if (odd > 1 and not votes["usual"]) or (is_unusable and votes["word"]):
            continue
        if target is None or likeness[target] != "new":
            return row, []
        question = Question(
            f"Is row {row + 1} below the header data, or more of the header? No other row has its "
            f"label {table[target][row].as_py()!r}.",
            {
                f"--data.header_rows={row + 2}": "part of the header",
                f"--data.header_rows={row + 1}": "data",
            },
        )
        return row + 1, [question]
    return most, []


def _likeness(column: pa.ChunkedArray, row: int) -> Likeness:
    """How one of a column's first cells compares with the cells below it."""
    if not pa.types.is_string(column.type):
        return "unknown"
    cell = (column[row].as_py() or "").strip()
    below = column.slice(MORE_HEADER_ROWS, GLANCE).drop_null().to_pylist()
    values = {value.strip() for value in below}
    values = {value for value in values if value and not _NO_VALUE.fullmatch(value)}
    if cell == "-" and values and all(map(_NUMERIC.match, values)):  # a number without a unit
        return "word" if "-" not in below else "unknown"
    # A survey's column for one option holds that option's name, or nothing.
    if not cell or _NO_VALUE.fullmatch(cell) or not values or values == {cell}:
        return "unknown"
    if cell in values:
        return "usual"
    if all(map(_NUMERIC.match, values)):
        return "usual" if _NUMERIC.match(cell) else "word"
    if len(below) < REPEATS * len(values):
        return "unknown"
    return "usual" if pc.index(column[row + 1 :], column[row]).as_py() >= 0 else "new"


def _ends_in_total(table: pa.Table) -> bool:
    first = next((column for column in table.columns if len(table) and column[-1].is_valid), None)
    if first is None or not _TOTAL.fullmatch(str(first[-1].as_py()).strip()):
        return False
    return pc.sum(pc.equal(first, first[-1])).as_py() == 1  # else it is a category
