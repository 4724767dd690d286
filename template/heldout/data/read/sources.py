"""Files, folders and Hub ids as rows, whose cells are still as they were saved."""

import importlib.util
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from heldout.config.data import DataSettings
from heldout.data.read.files import TABLES, USUAL, format_of, read_file
from heldout.data.read.frames import to_table
from heldout.data.read.hub import HUB_ID, is_dataset, read_dataset
from heldout.data.read.json_files import JSON_LINES, line_of_row
from heldout.data.read.names import check_width, match, target_columns
from heldout.data.read.rows import Rows
from heldout.data.read.split_names import EVAL, SPLIT_NAMES, SPLITS, settle_eval, split_of
from heldout.errors import UserError, unknown
from heldout_callbacks.findings import Finding, listed

DIGITS = "digits"
IN_MEMORY = "the table"  # stands for a source that has no path


def locate(source: str, root: Path) -> str:
    """An absolute path, looked for here and then in the project, or else a Hub id."""
    path = Path(source).expanduser()
    for place in (path, root / path):
        if place.exists() and (source != DIGITS or place.is_file()):
            return os.path.normpath(place.absolute())
    # data/trian is a typo and not a Hub id if `data` is a folder; so is anything named like a file.
    beside = len(path.parts) > 1 and path.parent.is_dir()
    if HUB_ID.fullmatch(source) and not beside and format_of(path) not in (*TABLES, ".zip"):
        return source
    nearby = sorted(map(str, path.parent.iterdir())) if path.parent.is_dir() else []
    if nearby:
        raise unknown("file or folder", source, nearby)
    raise UserError(f"there is no file or folder {source!r}.\n  Check the path.")


def stamp(source: str) -> list[tuple[str, int, int, int]]:
    """The names, sizes and times of a local source's files, which differ once it has changed."""
    path = Path(source)
    files = [path, *sorted(path.rglob("*"))] if path.is_absolute() else []
    stats = [(str(file), file.stat()) for file in files if file.exists()]
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def read_frame(data: Any) -> Rows:
    """The rows of a DataFrame, an Arrow table, a dict or a list of dicts."""
    return _rows(to_table(data), IN_MEMORY)


def read_source(source: str, settings: DataSettings, every_row: bool = False) -> Rows:
    """The rows of a source that has been through `locate`. All columns are listed as features."""
    path = Path(source)
    if source == DIGITS:
        return _rows(_digits(), source)
    if is_dataset(path):
        read = read_dataset(source, settings.memory_mb)
        if not isinstance(read, dict):
            return _rows(read, source)
        return join({key: _rows(part, f"{source}/{key}") for key, part in read.items()}, settings)
    if not path.is_dir():
        return _from_file(path, settings, every_row)
    found = tables_in(path, "*")
    files = [file for file in found if format_of(file) in USUAL] or found
    files = files or sorted(path.glob("[!.]*.zip"))
    if not files:
        raise UserError(
            f"{source} holds no CSV, spreadsheet, Parquet or JSON Lines file.\n"
            "  Name a file, or use the `images` recipe for a folder of images."
        )
    parts = {file.name: _from_file(file, settings, every_row) for file in files}
    unread = [file.name for file in found if file not in files]
    return join(parts, settings, unread, by_split=not every_row)


def tables_in(folder: Path, pattern: str) -> list[Path]:
    """The files that match `pattern` and have a table's suffix, except hidden or temporary ones."""
    return sorted(
        f for f in folder.glob(pattern) if format_of(f) in TABLES and f.name[0] not in "._~"
    )


def place_of(rows: Rows, index: int) -> str:
    """Where a row lies, for a message: `line 7 of a.jsonl`, or else `data row 6 of a.csv`."""
    source, row = rows.origin["source"][index].as_py(), rows.origin["row"][index].as_py()
    path = Path(source)
    has_lines = path.suffix.casefold() in (".json", *JSON_LINES) and path.is_file()
    line = line_of_row(path, row) if has_lines else None
    return f"line {line:,} of {source}" if line else f"data row {row + 1:,} of {source}"


def _from_file(path: Path, settings: DataSettings, every_row: bool) -> Rows:
    table, findings = read_file(path, str(path), settings, every_row)
    rows = _rows(table, str(path))
    return replace(rows, findings=findings + rows.findings)


def _digits() -> pa.Table:
    # Read where it lies, since importing scikit-learn takes longer than an epoch does.
    package = importlib.util.find_spec("sklearn")
    assert package and package.origin
    values = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
    names = [f"pixel_{row}_{column}" for row in range(8) for column in range(8)]
    return pa.table(list(values.T), [*names, "digit"])


def _rows(table: pa.Table, source: str) -> Rows:
    check_width(table.num_columns, source)
    table, findings = _without_twins(table, source)
    if not len(table):
        raise UserError(f"{source} has no rows.\n  Export it again.")
    names = pa.DictionaryArray.from_arrays(np.zeros(len(table), np.int32), [source])
    origin = pa.table({"source": names, "row": np.arange(len(table))})
    return Rows(table, table.column_names, origin, findings=findings)


def _without_twins(table: pa.Table, source: str) -> tuple[pa.Table, list[Finding]]:
    """The table with one column of each name, and a note on each name that was repeated."""
    firsts, notes = {}, {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name not in firsts:
            firsts[name] = column
        elif column.equals(firsts[name]):
            message = "the column is there twice with the same cells, and is read once."
            notes[name] = Finding("twin-columns", "data", "note", name, message, "")
        else:
            raise UserError(
                f"{source} has two columns named {name!r}, with different cells.\n"
                "  Rename one of them."
            )
    return pa.table(firsts, metadata=table.schema.metadata), list(notes.values())


def join(
    parts: dict[str, Rows],
    settings: DataSettings,
    unread: Sequence[str] = (),
    by_split: bool = True,
) -> Rows:
    """The rows of several parts as one table.

    With `by_split`, parts that are named for a split keep it, and any others are left out. A
    finding names those, and the files that were left `unread`.
    """
    splits = _splits_of(parts) if by_split else {}
    left_out = [name for name in parts if splits and name not in splits]
    if splits:
        in_order = sorted(splits, key=lambda name: SPLITS.index(splits[name]))
        parts = {name: parts[name] for name in in_order}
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
    table = _concatenated({name: part.table for name, part in parts.items()}, settings)
    origin = pa.concat_tables(part.origin for part in parts.values())
    given = None
    if splits:
        sizes = [len(part.table) for part in parts.values()]
        given = np.array([splits[name] for name in parts], "U5").repeat(sizes)
    elif len(parts) > 1:
        own = [part.given for part in parts.values() if part.given is not None]
        if len(own) == len(parts):
            given = np.concatenate(own)
        elif own:
            message = "only some of the parts have splits of their own, so those are not used."
            fix = "to keep them, name each split: --data.source='{train: FILE, test: FILE}'"
            findings.append(Finding("parts-not-read", "data", "note", "splits", message, fix))
    return Rows(table, table.column_names, origin, given, findings)


def _splits_of(parts: dict[str, Rows]) -> dict[str, str]:
    """The split of each part that is named for one."""
    splits = {name: split_of(name) for name in parts if split_of(name)}
    found = set(splits.values())
    if len(found) == 1 and len(parts) > 1:
        # train_station.csv is no split, if bus_station.csv is a table like it.
        is_exact = any(re.split("[./]", name.casefold())[0] in SPLIT_NAMES for name in splits)
        alike = len({tuple(part.table.column_names) for part in parts.values()}) == 1
        if alike and (not is_exact or found == {EVAL}):
            return {}
    return settle_eval(splits)


def _concatenated(tables: dict[str, pa.Table], settings: DataSettings) -> pa.Table:
    """The tables one below another, with their columns named as in the first."""
    first = next(iter(tables.values()))
    optional = match([*target_columns(settings), *settings.drop], first.column_names).values()
    renamed = []
    for name, table in tables.items():
        found = match(first.column_names, table.column_names)
        missing = [c for c in first.column_names if c not in found and c not in optional]
        if missing:
            raise UserError(
                f"the part {name!r} of the source lacks the column {missing[0]!r}.\n"
                f"  Add it, or leave it out everywhere with --data.drop={missing[0]}."
            )
        renamed.append(table.rename_columns({own: name for name, own in found.items()}))
    try:
        whole = pa.concat_tables(renamed, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        # Files of two formats: as text, both are typed alike later.
        whole = pa.concat_tables(map(_as_text, renamed), promote_options="permissive")
    return whole.replace_schema_metadata(first.schema.metadata)


def _as_text(table: pa.Table) -> pa.Table:
    fields = [f if pa.types.is_nested(f.type) else f.with_type(pa.string()) for f in table.schema]
    return table.cast(pa.schema(fields, table.schema.metadata))
