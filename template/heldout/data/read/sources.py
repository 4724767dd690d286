"""Files, folders and Hub ids, as Arrow tables whose cells are still as they were saved."""

import importlib.util
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from heldout.config.data import DataSettings
from heldout.data.read.delimited import read_delimited
from heldout.data.read.frames import to_table
from heldout.data.read.json_lines import read_json_lines
from heldout.data.read.names import check_header, match, target_columns
from heldout.data.read.rows import Rows
from heldout.data.read.spreadsheets import read_spreadsheet
from heldout.data.read.storage import collect
from heldout.errors import UserError, unknown
from heldout_callbacks.findings import Finding, listed

DIGITS = "digits"
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
PARQUET, JSON = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLES = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat", *PARQUET, *JSON, *SPREADSHEETS)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?")


def locate(source: str, root: Path) -> str:
    """An absolute path, looked for here and then in the project, or else a Hub id."""
    path = Path(source).expanduser()
    for place in (path, root / path):
        if place.exists() and (source != DIGITS or place.is_file()):
            return os.path.normpath(place.absolute())
    # data/trian is a slip, where there is a folder `data`; so is anything named like a file.
    beside = len(path.parts) > 1 and path.parent.is_dir()
    if _HUB_ID.fullmatch(source) and not beside and format_of(path) not in TABLES:
        return source
    if path.parent.is_dir() and (nearby := sorted(map(str, path.parent.iterdir()))):
        raise unknown("file or folder", source, nearby)
    raise UserError(f"there is no file or folder {source!r}.\n  Check the path.")


def stamp(source: str) -> list[tuple[str, int, int, int]]:
    """Differs once a local source has changed."""
    path = Path(source)
    files = [path, *sorted(path.rglob("*"))] if path.is_absolute() else []
    stats = [(str(file), file.stat()) for file in files if file.exists()]
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def read_frame(data: Any) -> Rows:
    return _rows(to_table(data), "the table")


def read_source(source: str, settings: DataSettings, every_row: bool = False) -> Rows:
    """`source` has been through `locate`. All columns are listed as features."""
    path = Path(source)
    if source == DIGITS:
        return _rows(_digits(), source)
    if is_dataset(path):
        return _from_datasets(source, settings)
    if not path.is_dir():
        return _from_file(path, settings, every_row)
    found = tables_in(path, "*")
    # Beside CSV or Parquet files, the rest are more often notes, settings or a list of columns.
    usual = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", *PARQUET)
    if not (files := [file for file in found if format_of(file) in usual] or found):
        raise UserError(
            f"{source} holds no CSV, spreadsheet, Parquet or JSON Lines file.\n"
            "  Name a file, or use the `images` recipe for a folder of images."
        )
    parts = {file.name: _from_file(file, settings, every_row) for file in files}
    unread = [file.name for file in found if file not in files]
    return join(parts, settings, unread, by_split=not every_row)


def is_dataset(path: Path) -> bool:
    """A Hub id, or a folder that `datasets` saved."""
    saved = any((path / name).is_file() for name in ("dataset_dict.json", "state.json"))
    return saved or not path.is_absolute()


def tables_in(folder: Path, pattern: str) -> list[Path]:
    return sorted(
        f for f in folder.glob(pattern) if format_of(f) in TABLES and f.name[0] not in "._~"
    )


def _from_file(path: Path, settings: DataSettings, every_row: bool = False) -> Rows:
    """A file of no known kind is read as delimited text."""
    kind, findings = format_of(path), list[Finding]()
    if settings.sheet and kind not in SPREADSHEETS and not every_row:
        raise UserError(f"data.sheet is set, but {path} is no spreadsheet.\n  Leave it out.")
    if kind in PARQUET:
        table = _read_parquet(path, settings)
    elif kind in JSON:
        table = read_json_lines(path, settings)
    elif kind in SPREADSHEETS:
        table, findings = read_spreadsheet(path, settings, every_row)
    else:
        table, findings = read_delimited(path, str(path), settings, every_row)
    return replace(_rows(table, str(path)), findings=findings)


def format_of(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|zst)$", "", path.name)).suffix.casefold()


def _read_parquet(path: Path, settings: DataSettings) -> pa.Table:
    try:
        file = pq.ParquetFile(path, pre_buffer=False, buffer_size=2**16)
        size = max(256, min(2**16, 2**22 // max(1, file.metadata.num_columns)))
        pieces = map(pa.table, file.iter_batches(size)) if file.metadata.num_rows else [file.read()]
        table = collect(pieces, settings.memory_mb)
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path} is not a whole Parquet file: {error}\n  Export it again."
        ) from None
    # pandas saves a filtered frame's old row numbers under this name.
    table = table.select([n for n in table.column_names if not n.startswith("__index_level_")])
    return _name_classes(table)


def _digits() -> pa.Table:
    # Read where it lies, since importing scikit-learn takes longer than an epoch does.
    package = importlib.util.find_spec("sklearn")
    assert package and package.origin
    values = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
    names = [f"pixel_{row}_{column}" for row in range(8) for column in range(8)]
    return pa.table(list(values.T), [*names, "digit"])


def _from_datasets(source: str, settings: DataSettings) -> Rows:
    import datasets

    name, _, configuration = source.partition(":")
    try:
        if Path(source).is_absolute():
            loaded = datasets.load_from_disk(source)
        else:
            loaded = datasets.load_dataset(name, configuration or None)
    except Exception as error:  # the Hub's client raises many kinds
        reason = " ".join(str(error).split()) or type(error).__name__  # it may list configurations
        raise UserError(
            f"{source!r} could not be read as a saved data set or a Hub id: {reason[:600]}\n"
            "  Check the path, or the id (OWNER/NAME, or OWNER/NAME:CONFIGURATION) and the network."
        ) from None

    def table(part: Any) -> pa.Table:
        return _name_classes(part.with_format("arrow")[:], part.features)

    if not isinstance(loaded, dict):
        return _rows(table(loaded), source)
    return join(
        {key: _rows(table(part), f"{source}/{key}") for key, part in loaded.items()}, settings
    )


def _name_classes(table: pa.Table, features: Any = None) -> pa.Table:
    """`datasets` stores a class as a number, and the names aside. -1 stands for no label."""
    if features is None:
        if b"huggingface" not in (table.schema.metadata or {}):
            return table
        import datasets

        features = datasets.Features.from_arrow_schema(table.schema)
    for name, feature in features.items():
        if labels := getattr(getattr(feature, "feature", feature), "names", None):
            column = table[name].combine_chunks()
            nested = hasattr(feature, "feature")
            codes = (column.values if nested else column).fill_null(-1).to_numpy().astype(np.int32)
            named = pa.DictionaryArray.from_arrays(codes, labels, mask=codes < 0)
            if nested:
                named = pa.ListArray.from_arrays(column.offsets, named.dictionary_decode())
            table = table.set_column(table.column_names.index(name), name, named)
    return table


def _rows(table: pa.Table, source: str) -> Rows:
    check_header(table.column_names, source)
    if not len(table):
        raise UserError(f"{source} has no rows.\n  Export it again.")
    names = pa.DictionaryArray.from_arrays(np.zeros(len(table), np.int32), [source])
    origin = pa.table({"source": names, "row": np.arange(len(table))})
    return Rows(table, table.column_names, origin)


def split_of(name: str) -> str:
    """The split that a name such as `validation` or `adult_train.csv` stands for, if any."""
    found = {SPLIT_NAMES.get(word) for word in re.findall(r"[a-z]+", name.casefold())} - {None}
    return str(found.pop()) if len(found) == 1 else ""


def join(
    parts: dict[str, Rows],
    settings: DataSettings,
    unread: Sequence[str] = (),
    by_split: bool = True,
) -> Rows:
    """Parts named for a split keep it. Beside them, the others are left out, with a finding."""
    order = ["train", "val", "test"]
    splits = {name: split_of(name) for name in parts if by_split and split_of(name)}
    if len(set(splits.values())) == 1 and not any(
        re.split("[./]", name.casefold())[0] in SPLIT_NAMES for name in splits
    ):  # train_station.csv is no split, if bus_station.csv is a table like it
        columns = [part.table.column_names for part in parts.values()]
        splits = {} if len(parts) > 1 and columns.count(columns[0]) == len(parts) else splits
    left_out = [name for name in parts if splits and name not in splits]
    parts = {n: parts[n] for n in sorted(splits, key=lambda n: order.index(splits[n])) or parts}
    findings = [finding for part in parts.values() for finding in part.findings]
    if left_out or unread:
        read = [f"{name} as {splits[name]}" if splits else name for name in parts]
        findings.append(
            Finding(
                "parts-not-read",
                "data",
                "warning" if left_out else "note",
                "",
                f"read {listed(read)}. Not read: {listed([*left_out, *unread])}.",
                "to choose, name the parts: --data.source='{train: FILE, test: FILE}'",
            )
        )
    first = next(iter(parts.values())).table
    tables = []
    optional = match([*target_columns(settings), *settings.drop], first.column_names).values()
    for name, part in parts.items():
        found = match(first.column_names, part.table.column_names)
        if missing := [c for c in first.column_names if c not in found and c not in optional]:
            raise UserError(
                f"the part {name!r} of the source lacks the column {missing[0]!r}.\n"
                f"  Add it, or leave it out everywhere with --data.drop={missing[0]}."
            )
        tables.append(part.table.rename_columns({own: name for name, own in found.items()}))
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        # Files of two formats: as text, both are typed alike later.
        table = pa.concat_tables(map(_as_text, tables), promote_options="permissive")
    origin = pa.concat_tables(part.origin for part in parts.values())
    given = (
        np.array([*map(splits.get, parts)], "U5").repeat([*map(len, tables)]) if splits else None
    )
    table = table.replace_schema_metadata(first.schema.metadata)
    return Rows(table, table.column_names, origin, given, findings)


def _as_text(table: pa.Table) -> pa.Table:
    fields = [f if pa.types.is_nested(f.type) else f.with_type(pa.string()) for f in table.schema]
    return table.cast(pa.schema(fields, table.schema.metadata))
