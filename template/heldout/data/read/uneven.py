"""Delimited text that pyarrow cannot be trusted with: short rows, and quotes that span lines."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from heldout.data.read.dialect import SPACES, Dialect
from heldout.errors import UserError
from heldout_callbacks import Finding

Line = tuple[int, str]  # its number, and its text
ROW_SHARE = 0.7  # a quote mark is stray if more of the lines that it spans look like rows
LEARNT_LINES, LEARNT_STEP = 5000, 64  # what rows look like is learnt from these, then every 64th
COMPARED_CELLS, SHORT_CELL = 8, 60  # a row is known by its first few cells, if they are short


class UnevenRows:
    """Reads row by row, so that no row is lost.

    Args:
        name: The file, for messages.
        dialect: Its dialect.
        width: The number of columns.
        multiline: Whether quotes may span lines. With None, a quote mark is taken as text if the
            lines that it would span look like rows.
        examples: Some of the file's rows.
    """

    def __init__(
        self,
        name: str,
        dialect: Dialect,
        width: int,
        multiline: bool | None,
        examples: Iterable[list[str]],
    ) -> None:
        self.name, self.dialect, self.width, self.multiline = name, dialect, width, multiline
        self._familiar = {shape for cells in examples for shape in _shapes(cells)}
        self.findings: dict[str, Finding] = {}  # by check id: notes on what was repaired
        self._short_rows, self._first_short = 0, ""

    def read(self, lines: Iterator[Line]) -> Iterator[list[str | None]]:
        """The cells of each row, with None for those that are empty or left out at its end."""
        again: deque[Line] = deque()  # lines that a stray quote mark had swallowed
        while True:
            cells, taken = self._next_record(lines, again)
            if not taken:
                break
            number, line = taken[0]
            if len(taken) > 1 and self._is_stray(cells, taken):
                again.extendleft(reversed(taken[1:]))
                cells = self._split(line)
                message = (
                    f"the quote mark in line {number:,} is taken as text, since it would make one "
                    "cell of the rows after it."
                )
                fix = "if that is one cell, pass --data.multiline=true"
                self._note("stray-quote", message, fix)
            elif len(taken) > 1 and self.width == 1 and not self.multiline:
                message = f"lines {number:,} to {taken[-1][0]:,} are in quotes, and are one row."
                self._note("multiline-cell", message, "")
            elif len(taken) == 1 and (len(cells) != self.width or self.dialect.separator == SPACES):
                cells = self._split(line)
            if len(cells) == self.width or any(map(str.strip, cells)):
                if number < LEARNT_LINES or number % LEARNT_STEP == 0:
                    self._familiar.update(_shapes(cells))
                yield self._fitted(cells, number, line.strip())
        if self._short_rows:
            have = "row has" if self._short_rows == 1 else "rows have"
            message = (
                f"{self._short_rows:,} {have} fewer fields than the header, and the last fields "
                f"are taken as empty. The first is {self._first_short}."
            )
            fix = "if a field is lacking further to the left, add its separator"
            self._note("short-rows", message, fix)

    def _next_record(
        self, lines: Iterator[Line], again: deque[Line]
    ) -> tuple[list[str], list[Line]]:
        """The next row's cells, or none if its quotes are malformed, and the lines that it took."""
        taken: list[Line] = []

        def following() -> Iterator[str]:
            while True:
                line = again.popleft() if again else next(lines, None)
                if line is None:
                    return
                taken.append(line)
                yield line[1]

        try:
            return next(self.dialect.reader(following(), strict=not self.multiline), []), taken
        except csv.Error:
            return [], taken

    def _is_stray(self, cells: list[str], taken: list[Line]) -> bool:
        """Whether the quote mark that made one row of these lines is only text."""
        if self.multiline is not None:
            return not self.multiline
        if not cells or len(cells) > self.width:
            return True
        like_rows = [self._is_row(text) for _, text in taken if text.strip()]
        if len(cells) < self.width:  # a short row with a long cell, unless it swallowed a row
            return any(like_rows[1:])
        return sum(like_rows) > ROW_SHARE * len(like_rows)

    def _is_row(self, line: str) -> bool:
        """Whether a line has a row's width, and a cell like one that its column has had."""
        cells = self._split(line)
        # Prose often has one comma on a line, but seldom a tab.
        familiar = self.dialect.separator == "\t" or not self._familiar.isdisjoint(_shapes(cells))
        return len(cells) == self.width > 1 and familiar

    def _split(self, line: str) -> list[str]:
        """One line's cells. Its quote marks are text, if only that gives it the right width."""
        separator = self.dialect.separator
        line = " ".join(line.split()) if separator == SPACES else line.rstrip("\r\n")
        quoted: list[str] = next(self.dialect.reader([line], skipinitialspace=True), [])
        bare = line.split(separator)
        if len(quoted) == self.width or (quoted and len(bare) != self.width):
            return quoted
        # A short row whose quoted cell holds a separator may have the right width by chance.
        is_closed = line.count(self.dialect.quote) % 2 == 0 and separator != "\t"
        return quoted if quoted and is_closed and len(quoted) < self.width else bare

    def _fitted(self, cells: list[str], number: int, line: str) -> list[str | None]:
        """The cells at the table's width. Raises UserError if that would lose any."""
        too_long = any(map(str.strip, cells[self.width :]))
        # Between spaces, an empty cell leaves no trace of where it was.
        if too_long or (len(cells) < self.width and self.dialect.separator == SPACES):
            raise UserError(
                f"line {number:,} of {self.name} has {len(cells)} fields, and its header has "
                f"{self.width}: {line[:80]!r}\n  Give each row as many fields as the "
                "header, and quote those that hold a separator."
            )
        if len(cells) < self.width:
            self._first_short = self._first_short or f"line {number:,}: {line[:60]!r}"
            self._short_rows += 1
        fitted = [cell or None for cell in cells[: self.width]]
        return fitted + [None] * (self.width - len(fitted))

    def _note(self, check: str, message: str, fix: str) -> None:
        where = Path(self.name).name
        self.findings.setdefault(check, Finding(check, "data", "note", where, message, fix))


def _shapes(cells: list[str]) -> set[tuple[int, str]]:
    """(column index, text) for the short ones of a row's first cells, with each number made 0."""
    first = enumerate(cells[:COMPARED_CELLS])
    return {(i, re.sub(r"\d+", "0", cell)) for i, cell in first if 0 < len(cell) < SHORT_CELL}
