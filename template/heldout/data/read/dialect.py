"""How a delimited file separates and quotes its cells. CleverCSV decides where there is doubt."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from heldout.data.read.names import plain

SEPARATORS = ("\t", ";", "|", ",")
SINGLE = "\x1f"  # the separator of a file that has one column
SPACES = " "  # stands for any run of spaces and tabs
SAMPLE_CHARACTERS = 20_000  # given to CleverCSV, whose time grows with them
EVEN_SHARE = 0.9  # spaces separate only if this share of the lines have equally many cells


@dataclass(frozen=True)
class Dialect:
    separator: str
    quote: str = '"'
    escape: str | None = None

    def reader(self, lines: Iterable[str], **options: Any) -> Any:
        """A `csv.reader` of these lines."""
        return csv.reader(
            lines, delimiter=self.separator, quotechar=self.quote, escapechar=self.escape, **options
        )

    def records(self, lines: Sequence[str]) -> list[tuple[list[str], int]]:
        """The trimmed cells of each row that has any, and the number of its last line."""
        if self.separator == SPACES:
            lines = [" ".join(line.split()) for line in lines]
        reader = self.reader(lines, skipinitialspace=True)
        read = [([cell.strip() for cell in cells], reader.line_num) for cells in reader]
        return [(cells, end) for cells, end in read if any(cells) and cells[0][:4] != "sep="]

    def even_share(self, lines: Sequence[str]) -> float:
        """The share of the rows that have the commonest width, or 0 if that width is 1."""
        widths = [len(cells) for cells, _ in self.records(lines)]
        usual = max(widths, key=widths.count, default=1)
        return widths.count(usual) / len(widths) if usual > 1 else 0.0


def find_dialect(head: list[str], expected: str) -> Dialect:
    """The dialect of a file that begins with the lines `head`, and has a column named `expected`.

    The line that names that column is where the table starts, whatever titles lie above it.
    """
    declared = re.fullmatch(r"sep=(.)\s*", head[0])  # Excel's convention
    if declared:
        return Dialect(declared[1])
    starts = {each: _naming_line(head, each, expected) for each in SEPARATORS}
    naming = {separator: start for separator, start in starts.items() if start is not None}
    if naming:
        return _detect(head[min(naming.values()) :], list(naming)) or Dialect(next(iter(naming)))
    if expected and any(plain(line).strip('"') == expected for line in head):
        return Dialect(SINGLE)
    spaced = Dialect(SPACES) if Dialect(SPACES).even_share(head) >= EVEN_SHARE else None
    if spaced and _naming_line(head, SPACES, expected) is not None:
        return spaced
    present = [each for each in SEPARATORS if Dialect(each).even_share(head)]
    return _detect(head, present) or spaced or Dialect(present[0] if present else SINGLE)


def _naming_line(head: list[str], separator: str, expected: str) -> int | None:
    """The index of the first line that splits into several cells, of which one is `expected`."""
    for cells, end in Dialect(separator).records(head) if expected else ():
        if len(cells) > 1 and expected.strip("'") in (plain(cell).strip("'") for cell in cells):
            return end - 1
    return None


def _detect(lines: list[str], separators: list[str]) -> Dialect | None:
    """The dialect, with one of these separators. None if none fits."""
    if not separators:
        return None
    usual = Dialect(separators[0])
    if len(separators) == 1 and usual.even_share(lines) == 1 and not lines[0].startswith("'"):
        return usual  # which spares most files the fifth of a second that the import takes
    import clevercsv

    found = clevercsv.Sniffer().sniff("".join(lines)[:SAMPLE_CHARACTERS], separators)
    if found is None or found.delimiter not in separators:
        return None
    # It judged only the head, and double quotes may well come later.
    usual = Dialect(found.delimiter)
    other = Dialect(found.delimiter, found.quotechar or '"', found.escapechar or None)
    if lines[0].startswith(other.quote) and other.quote != usual.quote:
        return other
    return max(usual, other, key=lambda dialect: dialect.even_share(lines))
