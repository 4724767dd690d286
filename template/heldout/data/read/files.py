"""One file of any format as an Arrow table, whose cells are still as they were saved."""

import io
import re
import tempfile
import zipfile
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from heldout.config.data import DataSettings
from heldout.data.read.delimited import read_delimited, text_lines
from heldout.data.read.hub import name_classes
from heldout.data.read.json_files import JSON_LINES, read_json
from heldout.data.read.storage import collect, rows_at_once
from heldout.errors import UserError
from heldout_callbacks.findings import Finding, listed

PARQUET = (".parquet", ".pq")
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# In a folder that has one of these formats, files of the others are usually notes or settings.
USUAL = (".csv", ".tsv", ".tab", *JSON_LINES, *PARQUET)
TABLES = (*USUAL, ".txt", ".data", ".dat", ".json", ".arff", *SPREADSHEETS)


def format_of(path: Path) -> str:
    """A file's suffix in lower case, ignoring a final .gz, .bz2 or .zst."""
    return Path(re.sub(r"(?i)\.(gz|bz2|zst)$", "", path.name)).suffix.casefold()


def read_file(
    path: Path, name: str, settings: DataSettings, every_row: bool
) -> tuple[pa.Table, list[Finding]]:
    """The table and notes on how it was read. A file of no known format is delimited text.

    `name` stands for the file in messages. With `every_row`, blank rows are kept too.
    """
    kind = format_of(path)
    if kind == ".zip":
        with tempfile.TemporaryDirectory() as folder:
            return read_file(_unzipped(path, Path(folder)), name, settings, every_row)
    if settings.sheet and kind not in SPREADSHEETS and not every_row:
        raise UserError(f"data.sheet is set, but {name} is no spreadsheet.\n  Leave it out.")
    if kind in SPREADSHEETS:
        from heldout.data.read.spreadsheets import read_spreadsheet

        return read_spreadsheet(path, name, settings, every_row)
    try:
        if kind in PARQUET:
            return _read_parquet(path, settings.memory_mb), []
        if kind in (".json", *JSON_LINES):
            return read_json(path, name, settings)
        if kind == ".arff" and settings.header is not False:
            return _read_arff(path, name, settings.encoding), []
        return read_delimited(path, name, settings, every_row)
    except (UnicodeError, LookupError):
        raise UserError(
            f"{name} is not {settings.encoding} text, a spreadsheet or Parquet.\n  Save it as CSV "
            "UTF-8, or name its encoding, as in --data.encoding=cp1252 or --data.encoding=utf-16."
        ) from None
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{name} cannot be read: {error}\n  Export it again.") from None


def _unzipped(path: Path, folder: Path) -> Path:
    """The one table in a zip archive, written into `folder`."""
    try:
        with zipfile.ZipFile(path) as archive:
            return Path(archive.extract(_only_table(archive.namelist(), path), folder))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(
            f"{path} cannot be unpacked: {error}\n  Fetch it again, or unpack it yourself."
        ) from None


def _only_table(members: list[str], path: Path) -> str:
    files = [name for name in members if not re.search(r"/$|(^|/)(\.|__MACOSX/)", name)]
    tables = [name for name in files if format_of(Path(name)) in TABLES]
    found = [name for name in tables if format_of(Path(name)) != ".txt"] or tables or files
    if len(found) != 1:
        raise UserError(
            f"{path} is a zip archive that holds {listed(found, 5) or 'nothing'}, and not one "
            "table.\n  Unzip it, and name the file or the folder as data.source."
        )
    return found[0]


def _read_arff(path: Path, name: str, encoding: str) -> pa.Table:
    """Read ARFF, the format of Weka and OpenML. Its nominal attributes become categories."""
    from scipy.io import arff

    try:
        records, _ = arff.loadarff(io.StringIO("".join(text_lines(path, encoding))))
    except Exception as error:  # SciPy raises many kinds
        raise UserError(
            f"{name} is an ARFF file that cannot be read: {error!r}\n  Save it as CSV: one line "
            "with the attributes' names, and then the lines that follow @data."
        ) from None
    columns = {}
    for column in records.dtype.names:
        cells = records[column]
        if cells.dtype.kind == "S":
            columns[column] = pa.array(cells.astype(str), mask=cells == b"?").dictionary_encode()
        else:
            columns[column] = pa.array(cells, from_pandas=True)
    return pa.table(columns)


def _read_parquet(path: Path, memory_mb: float) -> pa.Table:
    file = pq.ParquetFile(path, pre_buffer=False, buffer_size=2**16)
    batches = file.iter_batches(rows_at_once(file.metadata.num_columns, least=256))
    table = collect(map(pa.table, batches), memory_mb) if file.metadata.num_rows else file.read()
    # pandas saves a filtered frame's old row numbers under this name.
    kept = [i for i, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    return name_classes(table.select(kept))
