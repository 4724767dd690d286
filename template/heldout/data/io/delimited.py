"""CSV and TSV files as people save them, read as text. What the cells mean is decided later."""

import csv
import io
import itertools
import re
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from heldout.config.data import DataSettings
from heldout.data.io.names import check_header, plain, target_columns
from heldout.data.io.storage import MB, collect
from heldout.errors import UserError

HEAD_LINES = 60  # the header is looked for among these
WIDE = 500  # separators in a header
_DIGITS = re.compile(r"^[-+.,\d]*\d[-+.,\deE]*")
_NO_VALUE = re.compile(r"(?i)n/?a|nan|null|none|missing|\?|#.*")
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt|totale|totaal):?")


def read_delimited(path: Path, settings: DataSettings, every_row: bool) -> pa.Table:
    """Every cell as a string, or null if empty. The schema's metadata has the separator.

    Rows of units, of totals and of bare separators are left out, unless `every_row` is wanted.
    """
    try:
        head = _head(path, settings.encoding)
        expected = plain([*target_columns(settings), settings.input or ""][0])
        separator = _separator(head, expected)
        skip, names = _header(head, separator, expected, every_row)
        check_header([name for name in names if name], str(path))
        pieces = _pieces(path, separator, skip, len(names), settings)
        table = collect(pieces if every_row else map(_filled, pieces), settings.memory_mb)
    except (UnicodeError, LookupError, csv.Error, pa.ArrowInvalid) as error:
        if isinstance(error, UnicodeError | LookupError) or "UTF8" in str(error):
            raise UserError(
                f"{path} is not {settings.encoding} text.\n"
                "  Save it as CSV UTF-8, or name its encoding, as in --data.encoding=cp1252."
            ) from None
        raise UserError(
            f"{path} is not a well-formed table: {str(error)[:300]}\n"
            "  Give each row as many fields as the header, and quote those that hold a separator."
        ) from None
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error}\n  Check it, or export it again."
        ) from None
    table = table if every_row else _without_total(table)
    # A separator at the end of each line leaves a column with no name and no values.
    kept = [i for i, name in enumerate(names) if name or table[i].null_count < len(table)]
    table = table.select(kept).rename_columns([names[i] or f"Unnamed: {i}" for i in kept])
    return table.replace_schema_metadata({"separator": separator})


def _head(path: Path, encoding: str) -> list[str]:
    with io.TextIOWrapper(pa.input_stream(path), encoding) as file:
        lines = [line.lstrip("\ufeff") for line in itertools.islice(file, HEAD_LINES)]
    if not any(line.strip(' ,;|"\t\n') for line in lines if not line.startswith("sep=")):
        raise UserError(f"{path} is empty.\n  Export it again.")
    return lines


def _separator(head: list[str], expected: str) -> str:
    import duckdb

    if declared := re.fullmatch(r"sep=(.)\n", head[0]):  # Excel's convention
        return declared[1]
    # A title misleads the sniffer, so it starts from the line that names a column we expect.
    naming = (
        i for i, line in enumerate(head) if expected in map(plain, re.split('[,;|\t"]', line))
    )
    head = head[next(naming, 0) if expected else 0 :]
    if head[0].count(commonest := max(",;\t|", key=head[0].count)) > WIDE:
        return commonest  # there is no doubt, and the sniffer takes seconds over so many columns
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as connection:
        sample = Path(folder, "head.csv")
        sample.write_text("".join(line for line in head if line.strip()), encoding="utf-8")
        query = "SELECT Delimiter FROM sniff_csv(?, all_varchar=true, ignore_errors=true)"
        try:
            return connection.execute(query, [str(sample)]).fetchall()[0][0]
        except duckdb.Error:
            return ","  # the reader then says which line is at fault


def _header(
    head: list[str], separator: str, expected: str, every_row: bool
) -> tuple[int, list[str]]:
    """The column names, and how many lines come before the data."""
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    read = [([cell.strip() for cell in cells], reader.line_num) for cells in reader]
    records, ends = zip(*(r for r in read if any(r[0]) and r[0][0][:4] != "sep="), strict=True)
    filled = [sum(map(bool, cells)) for cells in records]
    usual = statistics.median_high(filled)
    # A title fills fewer cells than a row does. So may a header, by the name of an index.
    full = [i for i, cells in enumerate(records) if filled[i] + (not cells[0]) >= usual]
    naming = [
        i
        for i, cells in enumerate(records[: full[0] + 10])
        if expected and filled[i] > usual / 2 and expected in map(plain, cells)
    ]
    place = (naming or full)[0]
    units = not every_row and _holds_units(records[place + 1 :])
    return ends[place + units], records[place]


def _holds_units(records: Sequence[list[str]]) -> bool:
    """Whether the first row has words above all the columns of numbers, and no known label."""
    columns = [(top, set(rest) - {""}) for top, *rest in zip(*records, strict=False)]
    above = [top for top, rest in columns if rest and all(map(_DIGITS.fullmatch, rest))]
    words = [top for top in above if top and not _NO_VALUE.fullmatch(top)]
    known = any(top in rest for top, rest in columns)
    return len(words) > 1 and not known and not any(map(_DIGITS.search, above))


def _without_total(table: pa.Table) -> pa.Table:
    filled = [column for column in table.columns if len(table) and column[-1].is_valid]
    if not filled or not _TOTAL.fullmatch(filled[0][-1].as_py().strip()):
        return table
    is_category = pc.sum(pc.equal(filled[0], filled[0][-1])).as_py() > 1
    return table if is_category else table[:-1]


def _pieces(
    path: Path, separator: str, skip: int, width: int, settings: DataSettings
) -> Iterator[pa.Table]:
    schema = pa.schema([(str(i), pa.string()) for i in range(width)])
    yield schema.empty_table()
    reading = pyarrow.csv.ReadOptions(
        skip_rows=skip,
        column_names=schema.names,
        encoding=settings.encoding,
        block_size=(16 if settings.modality == "text" else min(16, 2 + width // 64)) * MB,
        use_threads=False,  # errors then have a line number
    )
    parsing = pyarrow.csv.ParseOptions(
        delimiter=separator,
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip(f" \t{separator}") else "skip",
    )
    converting = pyarrow.csv.ConvertOptions(
        column_types=schema, null_values=[""], strings_can_be_null=True
    )
    prose = separator != "\t" and (settings.modality == "text" or width < 4)
    for batch in pyarrow.csv.open_csv(path, reading, parsing, converting):
        if not prose:  # in which a cell may well look like two rows
            _check_quotes(batch, re.escape(separator))
        yield pa.table(batch)


def _check_quotes(batch: pa.RecordBatch, separator: str) -> None:
    """A quote that is never closed swallows the rows after it into one cell."""
    field, width = f"[^\\n{separator}]*", batch.num_columns
    row = f"{field}({separator}{field}){{{min(width, 100) - 1}}}{'.*' * (width > 100)}"
    for column in batch.columns:
        if b"\n" in column.buffers()[2].to_pybytes():
            swallowed = column.filter(pc.match_substring_regex(column, f"\\n{row}\\n{row}"))
            if len(swallowed):
                raise csv.Error(f"the quote before {swallowed[0].as_py()[:40]!r} is not closed")


def _filled(piece: pa.Table) -> pa.Table:
    """Without the rows of bare separators that spreadsheets leave."""
    blank = pa.repeat(True, len(piece))
    for column in piece.columns:
        blank = pc.and_(blank, pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True))
        if not pc.any(blank).as_py():
            return piece
    return piece.filter(pc.invert(blank))
