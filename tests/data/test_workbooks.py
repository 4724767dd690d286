"""What a spreadsheet shows is what is read."""

import re
import zipfile
from datetime import timedelta
from pathlib import Path

import pytest

from heldout.config.data import DataSettings
from heldout.data.loading import load
from tests.data.tables import checks, loaded, visits

FRAME = visits(90).assign(day=lambda frame: frame.day.map(str))
MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
LINKS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
ROWS = [["site", "x", "y"], *([f"s{n // 3}", n + 0.5, "ab"[n % 2]] for n in range(30))]


def xlsx_cell(value, place):
    if value is None:
        return ""
    if isinstance(value, timedelta):
        return f'<c r="{place}" s="1"><v>{value / timedelta(1)}</v></c>'
    if not isinstance(value, str):
        return f'<c r="{place}"><v>{value}</v></c>'
    if value.startswith("="):
        return f'<c r="{place}"><f>{value[1:]}</f><v></v></c>'
    return f'<c r="{place}" t="{"e" if value.startswith("#") else "str"}"><v>{value}</v></c>'


def xlsx(sheets, merged=(), hidden=(), top=1):
    """Save the rows of each sheet from row `top` and column B on, and return the file's name."""
    with zipfile.ZipFile("a.xlsx", "w") as book:
        listed = links = ""
        for n, (title, rows) in enumerate(sheets.items()):
            state = "hidden" if title in hidden else "visible"
            listed += f'<sheet name="{title}" sheetId="{n + 1}" state="{state}" r:id="r{n}"/>'
            links += f'<Relationship Id="r{n}" Type="{LINKS}/worksheet" '
            links += f'Target="worksheets/{n}.xml"/>'
            xml = ""
            for number, row in enumerate(rows, top):
                places = (f"{letter}{number}" for letter in "BCDEF")
                xml += f'<row r="{number}">{"".join(map(xlsx_cell, row, places))}</row>'
            ranges = "".join(f'<mergeCell ref="{cells}"/>' for cells in merged)
            xml = f"<sheetData>{xml}</sheetData><mergeCells>{ranges}</mergeCells>"
            book.writestr(f"xl/worksheets/{n}.xml", f"<worksheet {MAIN}>{xml}</worksheet>")
        workbook = f'<workbook {MAIN} xmlns:r="{LINKS}"><sheets>{listed}</sheets></workbook>'
        book.writestr("xl/workbook.xml", workbook)
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        root = f'<Relationship Id="r" Type="{LINKS}/officeDocument" Target="xl/workbook.xml"/>'
        book.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        styles = '<cellXfs><xf numFmtId="0"/><xf numFmtId="46"/></cellXfs>'  # 46 is [h]:mm:ss
        book.writestr("xl/styles.xml", f"<styleSheet {MAIN}>{styles}</styleSheet>")
    return "a.xlsx"


def ods(sheets):
    """Save the rows of each sheet. A tuple is a cell and the number of rows that it spans."""

    def cell(value):
        if value is None:
            return "<t:covered-table-cell/>"
        value, rows = value if isinstance(value, tuple) else (value, 1)
        if isinstance(value, str):
            span = f't:number-rows-spanned="{rows}"' if rows > 1 else ""
            return f'<t:table-cell {span} o:value-type="string"><x:p>{value}</x:p></t:table-cell>'
        return f'<t:table-cell o:value-type="float" o:value="{value}"/>'

    xml = ""
    for title, rows in sheets.items():
        lines = "".join(f"<t:table-row>{''.join(map(cell, row))}</t:table-row>" for row in rows)
        xml += f'<t:table t:name="{title}">{lines}</t:table>'
    spaces = ""
    for short, prefix in (("t", "table"), ("o", "office"), ("x", "text")):
        xml = re.sub(rf"\b{short}:", f"{prefix}:", xml)
        spaces += f' xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{prefix}:1.0"'
    with zipfile.ZipFile("a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr("content.xml", f"<office:document{spaces}>{xml}</office:document>")
    return "a.ods"


def opened(name, **settings):
    return load(DataSettings(str(Path(name).absolute()), target="y", **settings))


def test_the_sheet_that_has_the_target_is_read_and_the_others_named():
    result = opened(ods({"About": [["Visits"]], "Data": [["2024"], FRAME, *FRAME.to_numpy()]}))
    assert result.rows.table == loaded(FRAME.to_csv(index=False)).rows.table
    assert checks(result) == ["sheets-not-read"]


def test_a_hidden_sheet_comes_last():
    name = xlsx({"Old": ROWS[:21], "New": ROWS}, hidden=["Old"])
    result = opened(name)
    assert len(result.targets) == 30
    assert "and not 'Old' (hidden)" in result.findings[0].message
    assert len(opened(name, sheet="Old").targets) == len(opened(name, as_shown=False).targets) == 20


@pytest.mark.parametrize("kind", ["xlsx", "ods"])
def test_merged_cells_are_filled(kind):
    body = [[site if n % 3 == 0 else None, *rest] for n, (site, *rest) in enumerate(ROWS[1:])]
    if kind == "ods":
        name = ods({"A": [ROWS[0], *([site and (site, 3), *rest] for site, *rest in body)]})
    else:
        merged = ["B2:D2", *(f"B{n}:B{n + 2}" for n in range(4, 34, 3)), "B34:D34"]
        name = xlsx({"A": [["Visits"], ROWS[0], *body, ["Source: our own"]]}, merged, top=2)
    result = opened(name)
    assert result.rows.table["site"][:30].to_pylist() == [row[0] for row in ROWS[1:]]
    assert result.task.labels == ("a", "b")
    assert opened(name, as_shown=False).rows.table["site"].null_count == 20


@pytest.mark.parametrize(
    ("cell", "check"), [("#DIV/0!", "error-cells"), ("=1+1", "uncomputed-formulas")]
)
def test_a_cell_without_a_value_is_reported(cell, check):
    result = opened(xlsx({"A": [*ROWS, ["s1", cell, "a"]]}))
    assert (checks(result), result.rows.table["x"].null_count) == ([check], 1)


def test_durations_and_numbers_are_what_the_cells_hold():
    rows = [[timedelta(hours=n + 0.5), [950, 740.311][n % 2], "ab"[n % 2]] for n in range(60)]
    table = opened(xlsx({"A": [["took", "x", "y"], *rows]})).rows.table
    assert table["took"].to_pylist() == pytest.approx([3600 * n + 1800 for n in range(60)])
    assert table["x"][:2].to_pylist() == [950, 740.311]
