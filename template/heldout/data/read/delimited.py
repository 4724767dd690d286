"""CSV and TSV files as people save them, read as text. What the cells mean is decided later."""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from heldout.config.data import DataSettings
from heldout.data.read import header
from heldout.data.read.names import check_header, plain, target_columns
from heldout.data.read.storage import MB, collect
from heldout.errors import UserError
from heldout_callbacks import Finding

HEAD_LINES = 60  # the header is looked for among these
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt|totale|totaal):?")


def expected_name(settings: DataSettings) -> str:
    return plain([*target_columns(settings), settings.input or ""][0])


def read_delimited(
    path: Path, name: str, settings: DataSettings, every_row: bool
) -> tuple[pa.Table, list[Finding]]:
    """Every cell as a string, or null if empty. The schema's metadata has the separator.

    Rows of units, of totals and of bare separators are left out, unless `every_row` is wanted.
    """
    csv.field_size_limit(2**31 - 1)
    try:
        return _File(path, name, settings, every_row).read()
    except (UnicodeError, LookupError):
        raise UserError(
            f"{name} is not {settings.encoding} text, a spreadsheet or Parquet.\n"
            "  Save it as CSV UTF-8, or name its encoding, as in --data.encoding=cp1252."
        ) from None
    except OSError as error:
        raise UserError(
            f"{name} cannot be read: {error}\n  Check it, or export it again."
        ) from None


@dataclass
class _File:
    path: Path
    name: str
    settings: DataSettings
    every_row: bool
    findings: dict[str, Finding] = field(default_factory=dict)

    def read(self) -> tuple[pa.Table, list[Finding]]:
        names = self._read_head()
        self.schema = pa.schema([(str(i), pa.string()) for i in range(len(names))])
        try:
            table = self._collect(self._quickly())
        except pa.ArrowInvalid:
            rows = self._carefully()
            batches = iter(lambda: list(itertools.islice(rows, 1 + 2**16 // len(names))), [])
            table = self._collect(pa.table([*zip(*b, strict=True)], self.schema) for b in batches)
        if not self.every_row and _ends_in_total(table):
            table = table[:-1]
            self._note("total-row", "its last row holds totals, and is left out.")
        # A separator at the end of each line leaves a column with no name and no values.
        kept = [i for i, name in enumerate(names) if name or table[i].null_count < len(table)]
        table = table.select(kept).rename_columns([names[i] or f"Unnamed: {i}" for i in kept])
        separator = self.separator.replace(header.SINGLE, ",")
        return table.replace_schema_metadata({"separator": separator}), [*self.findings.values()]

    def _lines(self) -> Iterator[str]:
        with io.TextIOWrapper(pa.input_stream(self.path), self.settings.encoding, newline="") as f:
            yield next(f, "").lstrip("\ufeff")
            yield from f

    def _read_head(self) -> list[str]:
        head = list(itertools.islice(self._lines(), HEAD_LINES))
        expected = expected_name(self.settings)
        if "\0" in head[0]:
            raise UnicodeError
        if not any(line.strip(' ,;|"\t\r\n') for line in head if not line.startswith("sep=")):
            raise UserError(f"{self.name} is empty.\n  Export it again.")
        self.separator = header.find_separator(head, expected)
        rows, ends = zip(*header.records(head, self.separator), strict=True)
        # A target named by a number would be found among the data.
        place = header.find_header(rows, expected * bool(re.search(r"[^-.\d]", expected)))
        self.examples = rows[place + 1 :]
        if self.settings.header is False:
            self.skip = ends[place] - 1
            return [f"column{number}" for number in range(1, len(rows[place]) + 1)]
        in_doubt = not (self.settings.header or self.every_row)
        if in_doubt and header.holds_data(rows[place:], expected):
            cells = [plain(cell) for cell in rows[place]]
            target = len(cells) - (cells[::-1].index(expected) if expected in cells else 0)
            raise UserError(
                f"the first row of {self.name} looks like data, not like column names: "
                f"{', '.join(rows[place])[:80]}\n  To read it as data, pass --data.header=false "
                f"--data.target=column{target}. If these are names, pass --data.header=true."
            )
        if units := not self.every_row and header.holds_units(self.examples):
            self._note("units-row", "the row below its header holds units, and is left out.")
        self.skip = ends[place + units]
        check_header([name for name in rows[place] if name], self.name)
        # R's write.table gives the column of row names no name.
        short = self.separator == header.SPACES and len(rows[-1]) == len(rows[place]) + 1
        return [""] * short + rows[place]

    def _collect(self, pieces: Iterator[pa.Table]) -> pa.Table:
        pieces = itertools.chain([self.schema.empty_table()], pieces)
        return collect(pieces if self.every_row else map(_filled, pieces), self.settings.memory_mb)

    def _quickly(self) -> Iterator[pa.Table]:
        """Raises ArrowInvalid unless each line is one well-formed row."""
        if self.separator in (header.SINGLE, header.SPACES):
            raise pa.ArrowInvalid
        reading = pyarrow.csv.ReadOptions(
            skip_rows=self.skip,
            column_names=self.schema.names,
            encoding=self.settings.encoding,
            block_size=min(16, 2 + len(self.schema) // 64) * MB,
            use_threads=False,
        )
        parsing = pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True)
        converting = pyarrow.csv.ConvertOptions(
            column_types=self.schema, null_values=[""], strings_can_be_null=True
        )
        for batch in pyarrow.csv.open_csv(self.path, reading, parsing, converting):
            if any(b"\n" in cells.buffers()[2].to_pybytes() for cells in batch.columns):
                raise pa.ArrowInvalid
            yield pa.table(batch)

    def _carefully(self) -> Iterator[list[str | None]]:
        """Row by row. A quote that would swallow the rows after it is taken as text."""
        width, multiline = len(self.schema), self.settings.multiline
        lines = itertools.islice(enumerate(self._lines(), 1), self.skip, None)
        again: deque[tuple[int, str]] = deque()
        seen = {shape for cells in self.examples for shape in _shapes(cells)}

        def following(taken: list[tuple[int, str]]) -> Iterator[str]:
            while item := again.popleft() if again else next(lines, None):
                taken.append(item)
                yield item[1]

        def is_row(line: str) -> bool:
            cells = self._split(line)
            familiar = self.separator == "\t" or not seen.isdisjoint(_shapes(cells))
            return len(cells) == width > 1 and familiar

        while True:
            taken: list[tuple[int, str]] = []
            reader = csv.reader(following(taken), delimiter=self.separator, strict=not multiline)
            try:
                cells = next(reader, [])
            except csv.Error:
                cells = []
            if not taken:
                return
            (number, line), *rest = taken
            if rest and not multiline:
                rows = [is_row(text) for _, text in taken if text.strip()]
                if multiline is False or len(cells) != width or sum(rows) > 0.7 * len(rows):
                    again.extendleft(reversed(rest))
                    cells = []
                    self._note(
                        "stray-quote",
                        f"the quote mark in line {number:,} is taken as text, since it would make "
                        "one cell of the rows after it.",
                        "if that is one cell, pass --data.multiline=true",
                    )
                elif width == 1:
                    span = f"lines {number:,} to {rest[-1][0]:,}"
                    self._note("multiline-cell", f"{span} are in quotes, and read as one row.")
            if len(cells) != width or self.separator == header.SPACES:
                cells = self._split(line)
            if len(cells) == width:
                seen.update(_shapes(cells) if number < 5000 or number % 64 == 0 else ())
                yield [cell or None for cell in cells]
            elif any(map(str.strip, cells)):
                raise UserError(
                    f"line {number:,} of {self.name} has {len(cells)} fields, and its header has "
                    f"{width}: {line.strip()[:80]!r}\n  Give each row as many fields as the "
                    "header, and quote those that hold a separator."
                )

    def _split(self, line: str) -> list[str]:
        """One line alone. If its quotes leave too few or too many fields, they are text."""
        line = " ".join(line.split()) if self.separator == header.SPACES else line.rstrip("\r\n")
        cells = next(csv.reader([line], delimiter=self.separator, skipinitialspace=True))
        return cells if len(cells) == len(self.schema) else line.split(self.separator)

    def _note(self, check: str, message: str, fix: str = "") -> None:
        where = Path(self.name).name
        self.findings.setdefault(check, Finding(check, "data", "note", where, message, fix))


def _shapes(cells: list[str]) -> set[tuple[int, str]]:
    """A row's short cells by their place, with all numbers alike."""
    return {
        (i, re.sub(r"\d+", "0", cell)) for i, cell in enumerate(cells[:8]) if 0 < len(cell) < 60
    }


def _ends_in_total(table: pa.Table) -> bool:
    filled = [column for column in table.columns if len(table) and column[-1].is_valid]
    if not filled or not _TOTAL.fullmatch(filled[0][-1].as_py().strip()):
        return False
    return pc.sum(pc.equal(filled[0], filled[0][-1])).as_py() == 1  # else it is a category


def _filled(piece: pa.Table) -> pa.Table:
    """Without the rows of bare separators that spreadsheets leave."""
    blank = pa.repeat(True, len(piece))
    for column in piece.columns:
        blank = pc.and_(blank, pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True))
        if not pc.any(blank).as_py():
            return piece
    return piece.filter(pc.invert(blank))
