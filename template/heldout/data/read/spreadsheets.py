"""A sheet of an Excel or OpenDocument workbook, read as the CSV file that it would be saved as."""

import csv
import tempfile
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from heldout.config.data import DataSettings
from heldout.data.read.delimited import HEAD_LINES, expected_name, read_delimited
from heldout.data.read.names import plain
from heldout.errors import UserError, unknown
from heldout_callbacks import Finding


def read_spreadsheet(
    path: Path, settings: DataSettings, every_row: bool
) -> tuple[pa.Table, list[Finding]]:
    """The sheet `data.sheet`, else the first that has the target, else the first."""
    import python_calamine as calamine

    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except (calamine.CalamineError, OSError) as error:
        raise UserError(
            f"{path} cannot be read as a spreadsheet: {error}\n  Save it again, as .xlsx or .csv."
        ) from None
    sheets = {name: sheet for name, sheet in sheets.items() if sheet.height}
    if not sheets:
        raise UserError(f"{path} is empty.\n  Export it again.")
    if settings.sheet and settings.sheet not in sheets and not every_row:
        raise unknown("sheet", settings.sheet, sheets)

    def merit(name: str) -> tuple[bool, bool]:
        head = {plain(str(c)) for row in sheets[name].to_python(nrows=HEAD_LINES) for c in row}
        return name == settings.sheet, expected_name(settings) in head - {""}

    chosen = max(sheets, key=merit)
    with tempfile.TemporaryDirectory() as folder:
        with (saved := Path(folder, "sheet.csv")).open("w", encoding="utf-8", newline="") as file:
            file.write("sep=,\n")
            csv.writer(file).writerows(map(_whole, row) for row in sheets[chosen].to_python())
        options = replace(settings, encoding="utf-8", multiline=True)
        table, findings = read_delimited(saved, str(path), options, every_row)
    if others := [name for name in sheets if name != chosen]:
        message = f"the sheet {chosen!r} was read, and not {', '.join(map(repr, others))}."
        fix = "to train on another, pass --data.sheet=NAME"
        findings.append(Finding("sheets-not-read", "data", "note", path.name, message, fix))
    return table, findings


def _whole(cell: object) -> object:
    """A spreadsheet stores 7 as 7.0."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell
