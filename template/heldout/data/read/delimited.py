"""CSV and TSV files, read as text. What the cells mean is for the schema to decide."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from heldout.config.data import DataSettings
from heldout.data.read.dialect import SINGLE, SPACES, Dialect, find_dialect
from heldout.data.read.header import HEAD_ROWS, expected_name, find_header, refuse_data_as_header
from heldout.data.read.names import UNNAMED, check_width
from heldout.data.read.storage import MB, collect
from heldout.data.read.uneven import UnevenRows
from heldout.errors import UserError
from heldout_callbacks import Finding

SEPARATOR = b"separator"  # the key in a table's metadata, for tables that were read as text
BATCH_CELLS = 2**16  # held as Python strings at a time


def text_lines(path: Path, encoding: str) -> Iterator[str]:
    """The lines of a text file, which may be compressed."""
    with io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as file:
        yield next(file, "").lstrip("\ufeff")
        yield from file


@contextlib.contextmanager
def _unlimited_fields() -> Iterator[None]:
    """Lift the `csv` module's limit of 128 KB a cell, and restore it, since it is process-wide."""
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


@_unlimited_fields()
def read_delimited(
    path: Path, name: str, settings: DataSettings, every_row: bool
) -> tuple[pa.Table, list[Finding]]:
    """Every cell as a string, or null if it is empty. `name` stands for the file in messages.

    Rows of bare separators are left out, unless `every_row` is wanted.
    """
    head = list(itertools.islice(text_lines(path, settings.encoding), HEAD_ROWS))
    if "\0" in head[0]:  # a binary file
        raise UnicodeError
    if not any(line.strip(' ,;|"\t\r\n') for line in head if not line.startswith("sep=")):
        raise UserError(f"{name} is empty.\n  Export it again.")
    expected = expected_name(settings)
    dialect = find_dialect(head, expected)
    if settings.quote:
        dialect = Dialect(dialect.separator, settings.quote)
    rows, ends = zip(*dialect.records(head), strict=True)
    place = find_header(rows, expected)
    header, below = rows[place], rows[place + 1 :]
    check_width(len(header), name)
    if settings.header is None and not every_row:
        refuse_data_as_header(header, below, expected, name)
    if settings.header is False:
        names, skip = [f"column{n}" for n in range(1, len(header) + 1)], ends[place] - 1
    else:
        names, skip = _with_row_names(header, below), ends[place]
    schema = pa.schema([(str(number), pa.string()) for number in range(len(names))])

    def collected(pieces: Iterator[pa.Table]) -> pa.Table:
        pieces = itertools.chain([schema.empty_table()], pieces)
        return collect(pieces if every_row else map(_filled, pieces), settings.memory_mb)

    try:
        table, findings = collected(_by_arrow(path, settings.encoding, dialect, skip, schema)), []
    except pa.ArrowInvalid:
        uneven = UnevenRows(name, dialect, len(names), settings.multiline, below)
        lines = itertools.islice(enumerate(text_lines(path, settings.encoding), 1), skip, None)
        table = collected(_as_tables(uneven.read(lines), schema))
        findings = list(uneven.findings.values())
    # A separator at the end of each line leaves a column with no name and no values.
    kept = [i for i, column in enumerate(names) if column or table[i].null_count < len(table)]
    table = table.select(kept).rename_columns([names[i] or f"{UNNAMED}{i}" for i in kept])
    separator = "," if dialect.separator == SINGLE else dialect.separator
    return table.replace_schema_metadata({SEPARATOR: separator}), findings


def _as_tables(rows: Iterator[list[str | None]], schema: pa.Schema) -> Iterator[pa.Table]:
    """Rows of strings, gathered into tables of a moderate size."""
    size = 1 + BATCH_CELLS // len(schema)
    for batch in iter(lambda: list(itertools.islice(rows, size)), []):
        yield pa.table(list(zip(*batch, strict=True)), schema)


def _with_row_names(names: list[str], rows: Sequence[list[str]]) -> list[str]:
    """The header, with "" put first if the rows begin with row names, as R's write.table does."""
    whole = rows[:-1] or rows  # the head may end within its last row
    has_row_names = (
        all(len(cells) == len(names) + 1 for cells in whole)
        and any(cells[-1] for cells in whole)
        and len({cells[0] for cells in whole}) == len(whole)
    )
    return ["", *names] if has_row_names else names


def _by_arrow(
    path: Path, encoding: str, dialect: Dialect, skip: int, schema: pa.Schema
) -> Iterator[pa.Table]:
    """The rows, read by pyarrow. Raises ArrowInvalid unless each line is one well-formed row."""
    if dialect.separator in (SINGLE, SPACES):
        raise pa.ArrowInvalid
    reading = pyarrow.csv.ReadOptions(
        skip_rows=skip,
        column_names=schema.names,
        encoding=encoding,
        block_size=min(16, 2 + len(schema) // 64) * MB,
        use_threads=False,
    )
    parsing = pyarrow.csv.ParseOptions(
        delimiter=dialect.separator,
        quote_char=dialect.quote,
        escape_char=dialect.escape or False,
        newlines_in_values=True,
    )
    converting = pyarrow.csv.ConvertOptions(
        column_types=schema, null_values=[""], strings_can_be_null=True
    )
    for batch in pyarrow.csv.open_csv(path, reading, parsing, converting):
        # A stray quote mark would make one cell of the rows after it, with no error.
        if any(b"\n" in cells.buffers()[2].to_pybytes() for cells in batch.columns):
            raise pa.ArrowInvalid
        yield pa.table(batch)


def _filled(piece: pa.Table) -> pa.Table:
    """The table without its blank rows, which spreadsheets write as bare separators."""
    blank = pa.repeat(True, len(piece))
    for column in piece.columns:
        blank = pc.and_(blank, pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True))
        if not pc.any(blank).as_py():
            return piece
    return piece.filter(pc.invert(blank))
