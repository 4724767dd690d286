"""A sheet of an Excel or OpenDocument workbook, read as the CSV file that it would be saved as."""

import csv
import re
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pyarrow as pa
import python_calamine as calamine

from heldout.config.data import DataSettings
from heldout.data.read.delimited import SEPARATOR, read_delimited
from heldout.data.read.header import HEAD_ROWS, expected_name, find_header
from heldout.data.read.names import plain
from heldout.errors import UserError, unknown
from heldout_callbacks import Finding

Grid = list[list[Any]]
Range = tuple[tuple[int, int], tuple[int, int]]  # the row and column of the first and last cell
_UNCOMPUTED = re.compile(rb"(?:</f>|<f [^>]*/>)(?:<v ?/>|<v></v>)?</c>")
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def read_spreadsheet(
    path: Path, name: str, settings: DataSettings, every_row: bool
) -> tuple[pa.Table, list[Finding]]:
    """The sheet `data.sheet`, else the first that has the target. Hidden sheets come last."""
    sheets, hidden = _open(path, name)
    if settings.sheet and settings.sheet not in sheets and not every_row:
        raise unknown("sheet", settings.sheet, sheets)
    expected = expected_name(settings)

    def merit(title: str) -> tuple[bool, bool, bool]:
        head = {plain(str(c)) for row in sheets[title].to_python(nrows=HEAD_ROWS) for c in row}
        is_shown = settings.as_shown and title not in hidden
        return title == settings.sheet, expected in head - {""}, is_shown

    chosen = max(sheets, key=merit)
    grid = sheets[chosen].to_python(preserve_errors=True)
    if settings.as_shown:
        _fill_merged(grid, _merged_ranges(path, sheets[chosen]), sheets[chosen].start, expected)
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "sheet.csv")
        with saved.open("w", encoding="utf-8", newline="") as file:
            file.write("sep=,\n")
            csv.writer(file).writerows(map(_as_saved, row) for row in grid)
        options = replace(settings, encoding="utf-8", quote=None, multiline=True)
        table, findings = read_delimited(saved, name, options, every_row)
    where = Path(name).name
    findings += _error_cells(grid, sheets[chosen].start, where) + _uncomputed(path, where)
    titles = {title: f"{title!r} (hidden)" if title in hidden else repr(title) for title in sheets}
    read = titles.pop(chosen)
    if titles:
        message = f"the sheet {read} was read, and not {', '.join(titles.values())}."
        fix = "to train on another, pass --data.sheet=NAME"
        findings.append(Finding("sheets-not-read", "data", "note", where, message, fix))
    return table.replace_schema_metadata({SEPARATOR: "sheet"}), findings


def _open(path: Path, name: str) -> tuple[dict[str, Any], set[str]]:
    """The sheets that have cells, by their titles, and the titles of the hidden ones."""
    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            sheets = {title: book.get_sheet_by_name(title) for title in book.sheet_names}
            visible = calamine.SheetVisibleEnum.Visible
            hidden = {sheet.name for sheet in book.sheets_metadata if sheet.visible != visible}
    except (calamine.CalamineError, OSError) as error:
        raise UserError(
            f"{name} cannot be read as a spreadsheet: {error}\n  Save it again, as .xlsx or .csv."
        ) from None
    sheets = {title: sheet for title, sheet in sheets.items() if sheet.height}
    if not sheets:
        raise UserError(f"{name} is empty.\n  Export it again.")
    return sheets, hidden


def _as_saved(cell: object) -> object:
    """The cell as a CSV file would have it: 7 for the stored 7.0, and nothing for an error."""
    if isinstance(cell, calamine.CellError):
        return ""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _fill_merged(grid: Grid, ranges: list[Range], start: tuple[int, int], expected: str) -> None:
    """Give each cell of a merged range below the header the value that is shown across it.

    `grid` begins at the sheet's cell `start`. A range across the whole table is a remark, not data.
    """
    head = {i: [str(cell).strip() for cell in row] for i, row in enumerate(grid[:HEAD_ROWS])}
    head = {i: cells for i, cells in head.items() if any(cells)}
    if not ranges or not head:
        return
    header, width = list(head)[find_header(list(head.values()), expected)], len(grid[0])
    for first, last in ranges:
        top, left = first[0] - start[0], first[1] - start[1]
        right = min(last[1] - start[1] + 1, width)
        is_remark = right - left == width > 1
        if header < top < len(grid) and 0 <= left < width and not is_remark:
            for row in grid[top : last[0] - start[0] + 1]:
                row[left:right] = [grid[top][left]] * (right - left)


def _merged_ranges(path: Path, sheet: Any) -> list[Range]:
    try:
        return sheet.merged_cell_ranges or []
    except calamine.MergedCellsNotSupported:
        return list(_merged_in_ods(path, sheet.name))


def _merged_in_ods(path: Path, title: str) -> Iterator[Range]:
    """The merged ranges of an OpenDocument sheet, read from its XML since calamine gives none."""
    with zipfile.ZipFile(path) as book:
        content = book.read("content.xml")
    if b"-spanned=" not in content:
        return

    def count(element: ElementTree.Element, what: str) -> int:
        return int(element.get(f"{_ODS}number-{what}", 1))

    for table in ElementTree.fromstring(content).iter(f"{_ODS}table"):
        top = 0
        for row in table.iter(f"{_ODS}table-row") if table.get(f"{_ODS}name") == title else ():
            left = 0
            for cell in row:
                height, width = count(cell, "rows-spanned"), count(cell, "columns-spanned")
                if height * width > 1:
                    yield (top, left), (top + height - 1, left + width - 1)
                left += count(cell, "columns-repeated")
            top += count(row, "rows-repeated")


def _error_cells(grid: Grid, start: tuple[int, int], where: str) -> list[Finding]:
    errors = [
        (start[0] + place + 1, cell.value)
        for place, row in enumerate(grid)
        for cell in row
        if isinstance(cell, calamine.CellError)
    ]
    if not errors:
        return []
    cells = "1 cell shows" if len(errors) == 1 else f"{len(errors):,} cells show"
    row, value = errors[0]
    message = f"{cells} an error, which is taken as missing. The first is {value} in row {row:,}."
    return [Finding("error-cells", "data", "warning", where, message, "correct or clear them")]


def _uncomputed(path: Path, where: str) -> list[Finding]:
    """Warn of formulas that were saved without a result, which calamine reads as empty cells."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as book:
        sheets = [part for part in book.namelist() if re.match(r"xl/worksheets/.*\.xml$", part)]
        # A formula whose result is the empty text is stored with the type `str`.
        cells = (re.sub(rb'<c [^>]*t="str".*?</c>', b"", book.read(part)) for part in sheets)
        count = sum(len(_UNCOMPUTED.findall(xml)) for xml in cells)
    if not count:
        return []
    message = f"{count:,} of its formulas have no stored result, and are taken as missing."
    fix = "open the workbook in a spreadsheet program, and save it again"
    return [Finding("uncomputed-formulas", "data", "warning", where, message, fix)]
