"""CSV and TSV files, read as text. What the cells mean is for the schema to decide."""

import codecs
import contextlib
import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from heldout.config.data import DataSettings
from heldout.data.read.dialect import SINGLE, SPACES, Dialect, find_dialect
from heldout.data.read.header import HEAD_ROWS, expected_name, find_header, header_question
from heldout.data.read.names import UNNAMED, check_width
from heldout.data.read.questions import ask
from heldout.data.read.storage import MB, collect
from heldout.data.read.uneven import UnevenRows
from heldout.errors import UserError
from heldout_callbacks import Finding

SEPARATOR = b"separator"  # the key in a table's metadata, for tables that were read as text
BATCH_CELLS = 2**16  # held as Python strings at a time


def read_delimited(
    path: Path, name: str, settings: DataSettings, every_row: bool
) -> tuple[pa.Table, list[Finding]]:
    """Every cell as a string, or null if it is empty. `name` stands for the file in messages.

    Rows of bare separators are left out, unless `every_row` is wanted.
    """
    try:
        with unlimited_fields():
            return _read(path, name, settings, every_row)
    except (UnicodeError, LookupError):
        raise not_text(path, name, settings.encoding) from None
    except OSError as error:
        raise UserError(
            f"{name} cannot be read: {error}\n  Check it, or export it again."
        ) from None


def text_lines(path: Path, encoding: str) -> Iterator[str]:
    """The lines of a text file, which may be compressed."""
    with io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as file:
        yield next(file, "").lstrip("\ufeff")
        yield from file


def not_text(path: Path, name: str, encoding: str) -> UserError:
    """The error for a file that cannot be decoded."""
    with pa.input_stream(path) as file:
        is_utf_16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return UserError(
        f"{name} is not {encoding} text, a spreadsheet or Parquet.\n  Save it as CSV UTF-8, or "
        f"name its encoding, as in --data.encoding={'utf-16' if is_utf_16 else 'cp1252'}."
    )


@contextlib.contextmanager
def unlimited_fields() -> Iterator[None]:
    """The `csv` module refuses a cell of over 128 KB, by a limit that the whole process shares."""
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _read(
    path: Path, name: str, settings: DataSettings, every_row: bool
) -> tuple[pa.Table, list[Finding]]:
    head = list(itertools.islice(text_lines(path, settings.encoding), HEAD_ROWS))
    if "\0" in head[0]:
        raise UnicodeError
    if not any(line.strip(' ,;|"\t\r\n') for line in head if not line.startswith("sep=")):
        raise UserError(f"{name} is empty.\n  Export it again.")
    expected = expected_name(settings)
    dialect = find_dialect(head, expected)
    rows, ends = zip(*dialect.records(head), strict=True)
    place = find_header(rows, expected)
    check_width(len(rows[place]), name)
    if settings.header is False:
        names = [f"column{number}" for number in range(1, len(rows[place]) + 1)]
        skip = ends[place] - 1
    else:
        question = header_question(rows[place:], expected)
        if question and not settings.header and not every_row:
            raise ask(name, [question])
        names, skip = _with_row_names(rows[place], rows[place + 1 :]), ends[place]
    schema = pa.schema([(str(number), pa.string()) for number in range(len(names))])

    def collected(pieces: Iterator[pa.Table]) -> pa.Table:
        pieces = itertools.chain([schema.empty_table()], pieces)
        return collect(pieces if every_row else map(_filled, pieces), settings.memory_mb)

    try:
        table, findings = collected(_by_arrow(path, settings.encoding, dialect, skip, schema)), []
    except pa.ArrowInvalid:
        uneven = UnevenRows(name, dialect, len(names), settings.multiline, rows[place + 1 :])
        lines = itertools.islice(enumerate(text_lines(path, settings.encoding), 1), skip, None)
        table, findings = collected(as_tables(uneven.read(lines), schema)), uneven.findings()
    # A separator at the end of each line leaves a column with no name and no values.
    kept = [i for i, column in enumerate(names) if column or table[i].null_count < len(table)]
    table = table.select(kept).rename_columns([names[i] or f"{UNNAMED}{i}" for i in kept])
    separator = "," if dialect.separator == SINGLE else dialect.separator
    return table.replace_schema_metadata({SEPARATOR: separator}), findings


def as_tables(rows: Iterator[list[str | None]], schema: pa.Schema) -> Iterator[pa.Table]:
    """Rows of strings, gathered into tables of a moderate size."""
    size = 1 + BATCH_CELLS // len(schema)
    for batch in iter(lambda: list(itertools.islice(rows, size)), []):
        yield pa.table(list(zip(*batch, strict=True)), schema)


def _with_row_names(names: list[str], rows: tuple[list[str], ...]) -> list[str]:
    """R's write.table gives the column of row names no cell in the header."""
    longer = [cells for cells in rows[:-1] or rows if len(cells) == len(names) + 1]
    has_row_names = (
        len(longer) == len(rows[:-1] or rows)  # the head may end within its last row
        and any(cells[-1] for cells in longer)
        and len({cells[0] for cells in longer}) == len(longer)
    )
    return ["", *names] if has_row_names else names


def _by_arrow(
    path: Path, encoding: str, dialect: Dialect, skip: int, schema: pa.Schema
) -> Iterator[pa.Table]:
    """The quick way. Raises ArrowInvalid unless each line is one well-formed row."""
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
    """The table without the rows of bare separators that spreadsheets leave."""
    blank = pa.repeat(True, len(piece))
    for column in piece.columns:
        blank = pc.and_(blank, pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True))
        if not pc.any(blank).as_py():
            return piece
    return piece.filter(pc.invert(blank))
