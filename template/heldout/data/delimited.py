"""CSV and TSV files as people save them, read as text. What the cells mean is decided later."""

import csv
import io
import itertools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from heldout.data.names import check_header
from heldout.data.settings import DataSettings
from heldout.data.storage import MB, collect
from heldout.errors import UserError

HEAD_LINES = 60  # the header is looked for among these


def read_delimited(path: Path, settings: DataSettings, keep_empty_rows: bool) -> pa.Table:
    """Every cell as a string, or null if empty. The schema's metadata has the separator."""
    try:
        head = _head(path, settings.encoding)
        separator = _separator(head)
        skip, names = _header(head, separator)
        check_header([name for name in names if name], str(path))
        pieces = _pieces(path, separator, skip, len(names), settings)
        table = collect(pieces if keep_empty_rows else map(_filled, pieces), settings.memory_mb)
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
    # A separator at the end of each line leaves a column with no name and no values.
    kept = [i for i, name in enumerate(names) if name or table[i].null_count < len(table)]
    table = table.select(kept).rename_columns([names[i] or f"Unnamed: {i}" for i in kept])
    return table.replace_schema_metadata({"separator": separator})


def _head(path: Path, encoding: str) -> list[str]:
    with io.TextIOWrapper(pa.input_stream(path), encoding) as file:
        lines = [line.lstrip("\ufeff") for line in itertools.islice(file, HEAD_LINES)]
    if not any(line.strip() for line in lines):
        raise UserError(f"{path} is empty.\n  Export it again.")
    return lines


def _separator(head: list[str]) -> str:
    import duckdb

    if declared := re.fullmatch(r"sep=(.)\n", head[0]):  # Excel's convention
        return declared[1]
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as connection:
        sample = Path(folder, "head.csv")
        sample.write_text("".join(line for line in head if line.strip()), encoding="utf-8")
        query = "SELECT Delimiter FROM sniff_csv(?, all_varchar=true, ignore_errors=true)"
        try:
            return connection.execute(query, [str(sample)]).fetchall()[0][0]
        except duckdb.Error:
            return ","  # the reader then says which line is at fault


def _header(head: list[str], separator: str) -> tuple[int, list[str]]:
    """The column names, and how many lines they and any title above them take."""
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    records = [([cell.strip() for cell in record], reader.line_num) for record in reader]
    filled = [sum(map(bool, cells)) for cells, _ in records]
    usual = sorted(count for count in filled if count)[sum(map(bool, filled)) // 2]
    # A title fills fewer cells than a row does. So may a header, by the name of an index.
    for (cells, line), count in zip(records, filled, strict=True):
        indexed = len(cells) > 1 and not cells[0]
        if count and count + indexed >= usual and not cells[0].startswith("sep="):
            return line, cells
    raise AssertionError("the usual row is among the rows")


def _pieces(
    path: Path, separator: str, skip: int, width: int, settings: DataSettings
) -> Iterator[pa.Table]:
    schema = pa.schema([(str(i), pa.string()) for i in range(width)])
    yield schema.empty_table()
    reading = pyarrow.csv.ReadOptions(
        skip_rows=skip,
        column_names=schema.names,
        encoding=settings.encoding,
        block_size=min(64, 2 + width // 32) * MB,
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
    yield from map(pa.table, pyarrow.csv.open_csv(path, reading, parsing, converting))


def _filled(piece: pa.Table) -> pa.Table:
    """Without the rows of bare separators that spreadsheets leave."""
    blank = pa.repeat(True, len(piece))
    for column in piece.columns:
        blank = pc.and_(blank, pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True))
        if not pc.any(blank).as_py():
            return piece
    return piece.filter(pc.invert(blank))
