"""Finding images: in a folder, or in a table's column. Nothing is decoded here."""

import functools
import hashlib
import io
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from heldout.config.data import DataSettings
from heldout.data.io.names import match
from heldout.data.io.sources import (
    DIGITS,
    TABLES,
    format_of,
    is_dataset,
    join,
    read_source,
    tables_in,
)
from heldout.data.rows import Rows
from heldout.errors import UserError, unknown

# As `datasets` stores an image: its file's contents, or else where to find them.
IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
SUFFIXES = re.compile(r"\.(png|jpe?g|jpe|jfif|jp2|bmp|gif|tiff?|webp|avif|p[bgpn]m)$", re.I)
UNREADABLE = re.compile(r"\.(hei[cf]|dcm|svg|jxl|dng|cr[23]|nef|arw)$", re.I)
SPLIT_WORDS = {
    "train": {"train", "training"},
    "val": {"val", "valid", "validation", "dev"},
    "test": {"test", "testing"},
}


def read_images(source: str, settings: DataSettings, every_row: bool = False) -> Rows:
    """A folder of images, a table that lists them, or a data set that holds them."""
    path = Path(source)
    if source == DIGITS:
        rows = read_source(source, settings)
        pixels = (np.column_stack(rows.table.columns[:64]) * 15).astype(np.uint8).reshape(-1, 8, 8)
        table = pa.table({"image": stored_images(pixels), "digit": rows.table["digit"]})
        return replace(rows, table=table, features=table.column_names)
    if is_dataset(path):
        return read_source(source, settings)
    if format_of(path) in TABLES:
        return _read_listing(path, settings, every_row)
    # The Hub's convention: metadata.csv lists a folder's images, with their labels.
    listings = tables_in(path, "metadata.*") or tables_in(path, "*/metadata.*")
    parts = {str(file.relative_to(path)): _read_listing(file, settings) for file in listings}
    return join(parts, settings) if parts else read_folder(path)


def _read_listing(path: Path, settings: DataSettings, every_row: bool = False) -> Rows:
    """The names of images are relative to the file that lists them."""
    rows = read_source(str(path), settings, every_row)
    dropped = match(settings.drop, rows.features).values()
    names = [name for name in rows.features if name not in dropped]
    wanted = settings.input and match([settings.input], names).get(settings.input, settings.input)
    return replace(rows, table=image_column(rows.table, names, wanted, path.parent)[0])


def read_folder(folder: Path) -> Rows:
    """A row for each image at any depth, labelled by its first folder that is not a split."""
    single = folder.is_file()
    files = [folder] if single else sorted(_walk(folder))
    if not files:
        raise UserError(f"there are no images in {folder}.\n  Expected {folder}/CLASS/NAME.png")
    places = _unwrap([() if single else file.parts[len(folder.parts) : -1] for file in files])
    level = _split_level(folder, set(places))
    given = None
    if level is not None:
        given = np.array([_split_of(place[level]) if place[level:] else "" for place in places])
        places = [place[:level] + place[level + 1 :] for place in places]
    images = pa.array([{"path": str(file.absolute())} for file in files], IMAGE)
    labels = pa.array([place[0] if place else None for place in places], pa.string())
    table = pa.table({"image": images, "label": labels.dictionary_encode()})
    origin = pa.table({"source": [str(folder)] * len(files), "row": np.arange(len(files))})
    return Rows(table, ["image"], origin, given)


def _walk(folder: Path) -> Iterator[Path]:
    for entry in os.scandir(folder):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        path = folder / entry.name
        if entry.is_dir():
            if not folder.resolve().is_relative_to(path.resolve()):  # else a link that loops
                yield from _walk(path)
        elif SUFFIXES.search(entry.name):
            yield path
        elif UNREADABLE.search(entry.name):
            raise UserError(f"{path} is in a format that cannot be read.\n  Convert it to PNG.")


def _unwrap(places: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Leave out the folders that unpacking an archive adds: one around all, or `train/train`."""
    while all(len(place) > 1 and place[0] == places[0][0] for place in places):
        places = [place[1:] for place in places]
    doubled = {place for place in set(places) if len(place) > 2 and place[0] == place[1]}
    return [place[1:] if place in doubled else place for place in places]


@functools.cache
def _split_of(name: str) -> str:
    words = set(re.findall("[a-z]+", name.lower()))
    return next((split for split, spellings in SPLIT_WORDS.items() if words & spellings), "")


def _split_level(folder: Path, places: set[tuple[str, ...]]) -> int | None:
    """0 for SPLIT/CLASS, 1 for CLASS/SPLIT. Beside `car`, a folder called `train` is a class."""
    for level in (0, 1):
        names = {place[level] for place in places if len(place) > level}
        splits = {_split_of(name) for name in names}
        if "train" not in splits or not splits & {"val", "test"}:
            continue
        if "" not in splits:
            return level
        if any(len(place) > 1 and _split_of(place[level]) for place in places):
            stray = min(name for name in names if not _split_of(name))
            raise UserError(
                f"{folder} has split folders, and beside them {stray!r}, which is not one.\n"
                "  Move it away, or name the splits: "
                "--data.source='{train: FOLDER, test: FOLDER}'"
            )
    return None


def image_column(
    table: pa.Table, candidates: list[str], wanted: str | None, base: Path
) -> tuple[pa.Table, str]:
    """The column of images or of their file names, and the table with it made an `IMAGE`."""
    if wanted is not None and wanted not in table.column_names:
        raise unknown("column", wanted, table.column_names)
    found = [name for name in ([wanted] if wanted else candidates) if _holds_images(table[name])]
    if len(found) != 1:
        raise UserError(
            f"several columns hold images: {', '.join(found)}.\n  Choose one: --data.input=COLUMN"
            if found
            else f"found no images, nor names like a.png, in: {wanted or ', '.join(candidates)}."
        )
    name = found[0]
    column = table[name]
    if column.null_count:
        row = column.is_null().index(True).as_py()
        raise UserError(f"row {row} has no image in {name!r}.\n  Fill it in or remove the row.")
    if not pa.types.is_struct(column.type):
        paths = [{"path": str((base / path).absolute())} for path in column.to_pylist()]
        table = table.set_column(table.column_names.index(name), name, pa.array(paths, IMAGE))
    return table, name


def _holds_images(column: pa.ChunkedArray) -> bool:
    if pa.types.is_struct(column.type):
        return {field.name for field in column.type} == {"bytes", "path"}
    return any(isinstance(x, str) and SUFFIXES.search(x) for x in column[:100].to_pylist())


def stored_images(arrays: np.ndarray) -> pa.Array:
    """uint8 arrays, each (height, width) or (height, width, 3), as a column of `IMAGE`."""
    files = [io.BytesIO() for _ in arrays]
    for array, file in zip(arrays, files, strict=True):
        Image.fromarray(array).save(file, "PNG")
    return pa.array([{"bytes": file.getvalue()} for file in files], IMAGE)


def image_names(column: pa.ChunkedArray) -> pa.Array:
    """Each image's path, which is null for some that are stored within a data set."""
    return pa.chunked_array([c.field("path") for c in column.chunks], pa.string()).combine_chunks()


def image_hashes(column: pa.ChunkedArray) -> np.ndarray:
    """A uint64 for each image, from its file's contents: renaming or moving it changes nothing."""
    digests = bytearray()
    for start in range(0, len(column), 64):
        for image in column[start : start + 64].to_pylist():
            if image["bytes"] is not None:
                digests += hashlib.sha256(image["bytes"]).digest()[:8]
                continue
            try:
                status = Path(image["path"]).stat()
                digests += _file_digest(image["path"], status.st_size, status.st_ctime_ns)
            except OSError as error:
                raise UserError(f"cannot open {image['path']}: {error.strerror}.") from None
    return np.frombuffer(digests, "<u8")


@functools.cache
def _file_digest(path: str, size: int, changed: int) -> bytes:
    """`size` and `changed` are here to key the cache: a file is read once, unless it changes."""
    return hashlib.sha256(Path(path).read_bytes()).digest()[:8]
