"""The top of a delimited file: its separator, its column names, and where its rows begin."""

import csv
import re
import statistics
from collections.abc import Sequence

import numpy as np

from heldout.data.read.names import plain

SINGLE = "\x1f"  # the separator of a file that has one column
SPACES = " "  # stands for any run of spaces and tabs
_DIGITS = re.compile(r"^[-+.,\d]*\d[-+.,\deE]*")
_NO_VALUE = re.compile(r"(?i)n/?a|nan|null|none|missing|\?|#.*")


def records(lines: Sequence[str], separator: str) -> list[tuple[list[str], int]]:
    """The cells of each row that has any, and the number of its last line."""
    if separator == SPACES:
        lines = [" ".join(line.split()) for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    read = [([cell.strip() for cell in cells], reader.line_num) for cells in reader]
    return [(cells, end) for cells, end in read if any(cells) and cells[0][:4] != "sep="]


def find_separator(head: list[str], expected: str) -> str:
    """The one that sets the `expected` name apart, and gives the most rows of one width."""
    if declared := re.fullmatch(r"sep=(.)\s*", head[0]):  # Excel's convention
        return declared[1]

    def merit(separator: str) -> tuple[bool, bool, int]:
        rows = [cells for cells, _ in records(head, separator) if len(cells) > 1]
        widths = [len(cells) for cells in rows]
        naming = [len(cells) for cells in rows if expected and expected in map(plain, cells)]
        alike = max(
            map(widths.count, widths if separator == SPACES else naming or widths), default=0
        )
        if separator == SPACES and alike < max(2, 0.9 * len(records(head, SINGLE))):
            alike = 0  # prose has spaces too
        return bool(naming and alike), alike > 1 and separator != SPACES, alike

    best = max(["\t", ";", "|", ",", SPACES], key=merit)
    named, _, alike = merit(best)
    alone = not named and any(plain(line).strip('"') == expected != "" for line in head)
    return SINGLE if alone or not alike else best


def find_header(rows: Sequence[list[str]], expected: str) -> int:
    """Which row names the columns. A title fills fewer cells than a row does."""
    filled = [sum(map(bool, cells)) for cells in rows]
    usual = statistics.median_high(filled)
    # So may a header, by the name of an index.
    full = [i for i, cells in enumerate(rows) if filled[i] + (not cells[0]) >= usual]
    naming = [
        i
        for i, cells in enumerate(rows[: full[0] + 10])
        if expected and filled[i] > usual / 2 and expected in map(plain, cells)
    ]
    return (naming or full)[0]


def holds_units(rows: Sequence[list[str]]) -> bool:
    """Whether the first row has words above all the columns of numbers, and no known label."""
    above, known = _first_row(rows)
    words = [top for top in above if top and not _NO_VALUE.fullmatch(top)]
    return len(words) > 1 and not known and not any(map(_DIGITS.search, above))


def holds_data(rows: Sequence[list[str]], expected: str) -> bool:
    """Whether the first row is like the others. Names may be numbers too: years, wavelengths."""
    above, known = _first_row(rows)
    if not above:
        return known and expected not in map(plain, rows[0])
    if not all(map(_DIGITS.fullmatch, above)):
        return False
    try:
        steps = np.diff(np.array(above, float))
    except ValueError:  # decimal commas, or dates
        return known or any("," in top for top in above)
    ordered = (steps > 0).all() or (steps < 0).all()
    labels = any(not _DIGITS.search(top) and top in rest for top, *rest in zip(*rows))  # noqa: B905
    return labels or not (ordered and (len(above) >= 8 or "".join(above).isdigit()))


def _first_row(rows: Sequence[list[str]]) -> tuple[list[str], bool]:
    """Its cells above the columns of numbers, and whether any cell recurs in its column."""
    columns = [(top, set(rest) - {""}) for top, *rest in zip(*rows, strict=False)]
    above = [top for top, rest in columns if rest and all(map(_DIGITS.fullmatch, rest))]
    return above, any(top in rest for top, rest in columns)
