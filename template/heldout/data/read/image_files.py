"""Finding images: in a folder, or in a table's column. Nothing is decoded here."""

import hashlib
import io
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from heldout.config.data import DataSettings
from heldout.data.read.files import TABLES, format_of
from heldout.data.read.hub import is_dataset
from heldout.data.read.image_folders import SUFFIXES, Layout, walk
from heldout.data.read.names import match, target_columns
from heldout.data.read.rows import Rows
from heldout.data.read.sources import DIGITS, join, read_source, tables_in
from heldout.data.read.storage import GLANCE
from heldout.errors import UserError, unknown
from heldout_callbacks.findings import Finding, listed

# As `datasets` stores an image: its file's contents, or else where to find them.
IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
HASHED_ROWS = 64  # images that are held in memory at a time
_WRITE_PATHS = (
    "In a table, write each image's path relative to the table's own folder, and with its "
    "extension, as in train/a.png."
)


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
    if format_of(path) == ".zip" and not path.is_dir():
        raise UserError(
            f"{path} is a zip archive.\n  Unzip it, and name the folder as data.source."
        )
    if format_of(path) in TABLES:
        return _read_listing(path, settings, every_row)
    return read_folder(path, settings, every_row)


def _read_listing(path: Path, settings: DataSettings, every_row: bool = False) -> Rows:
    """The rows of a table that names images, by paths that are relative to its own folder."""
    rows = read_source(str(path), settings, every_row)
    dropped = match(settings.drop, rows.features).values()
    names = [name for name in rows.features if name not in dropped]
    wanted = settings.input and match([settings.input], names).get(settings.input, settings.input)
    return replace(rows, table=image_column(rows.table, names, wanted, path.parent)[0])


def read_folder(folder: Path, settings: DataSettings, every_row: bool = False) -> Rows:
    """A row for each image at any depth, labelled by its folder or by a `metadata.csv`."""
    single = folder.is_file()
    files = [folder] if single else sorted(walk(folder))
    # The Hub's convention: metadata.csv lists a folder's images, with their labels.
    listings = tables_in(folder, "metadata.*") or tables_in(folder, "*/metadata.*")
    if not files and not listings:
        raise UserError(f"there are no images in {folder}.\n  Expected {folder}/CLASS/NAME.png")
    places = [() if single else file.parts[len(folder.parts) : -1] for file in files]
    layout = Layout(folder, places, bool(listings), strict=not every_row)
    columns = {"image": pa.array([{"path": str(file.absolute())} for file in files], IMAGE)}
    for level, name in enumerate(("label", "subfolder")):
        names = {place: parts[level] for place, parts in layout.below.items() if parts[level:]}
        if name == "label" or len(set(names.values())) > 1 or isinstance(settings.source, dict):
            columns[name] = pa.array(map(names.get, places), pa.string()).dictionary_encode()
    source = pa.array([str(folder)] * len(files), pa.string()).dictionary_encode()
    origin = pa.table({"source": source, "row": np.arange(len(files))})
    given = np.array([layout.split[place] for place in places]) if layout.split_folders else None
    rows = Rows(pa.table(columns), ["image"], origin, given)
    if listings:
        rows = _as_listed(rows, listings, settings, every_row)
    if every_row:
        return rows
    if listings:
        said = f"Labels are from {listed([str(file.relative_to(folder)) for file in listings])}."
    else:
        roles = [settings.target, settings.group, *settings.drop, *settings.subgroups]
        if "subfolder" not in roles and not settings.input:  # a run's own recipe names its input
            layout.require_one_reading()
        classes = columns.get(str(settings.target), columns["label"]).dictionary.to_pylist()
        if not classes and given is not None:
            raise UserError(
                f"{folder} has split folders, but no class folders in them.\n  If a table gives "
                "the labels, name that as data.source, with paths relative to it."
            )
        said = f"Classes: {listed(sorted(classes)) or 'none'}."
    splits = [f"{name}/ is {split}" for name, split in layout.split_folders.items()]
    if splits:
        said += f" Splits: {listed(splits)}."
    note = Finding("images-read", "data", "note", folder.name, said, "")
    return replace(rows, findings=[note, *rows.findings])


def _as_listed(found: Rows, listings: list[Path], settings: DataSettings, every_row: bool) -> Rows:
    """The rows of the metadata files in `listings`, followed by images that none of them lists.

    Such an image is added only if its split has no listing, or with `every_row`.
    """
    parts = {f"listing {n + 1}": _read_listing(file, settings) for n, file in enumerate(listings)}
    table = parts["listing 1"].table
    image = next(field.name for field in table.schema if field.type == IMAGE)
    paths = [os.path.normpath(path) for path in image_names(found.table["image"]).to_pylist()]
    columns = (part.table[match([image], part.features).get(image, 0)] for part in parts.values())
    named = [os.path.normpath(path or "") for c in columns for path in image_names(c).to_pylist()]
    unlisted = ~np.isin(paths, named)
    labelled = np.zeros(len(paths), bool)
    if found.given is not None:  # in a split that has a listing, sub-folders need not be classes
        labelled = ~np.isin(found.given, found.given[~unlisted])
    added = np.flatnonzero(unlisted & (labelled | every_row))
    if len(added):
        cells = {name: pa.nulls(len(added), table[name].type) for name in table.column_names}
        cells[image] = found.table["image"].take(added)
        for name in match(target_columns(settings) or ["label"], list(cells)).values():
            labels = found.table["label"].take(added).cast(pa.string())
            cells[name] = pc.if_else(labelled[added], labels, None)
        parts["folders"] = Rows(pa.table(cells), list(cells), found.origin.take(added))
        named += [paths[row] for row in added]
    rows = join(parts, settings)
    left = int(unlisted.sum()) - len(added)
    if left:
        message = f"{left:,} of {len(paths):,} images are not listed, and are left unused."
        note = Finding("unlisted-images", "data", "note", listings[0].name, message, "")
        rows = replace(rows, findings=[*rows.findings, note])
    if found.given is None:
        return rows
    splits = dict(zip(paths, found.given, strict=True))
    return replace(rows, given=np.array([splits.get(path, "") for path in named]))


def image_column(
    table: pa.Table, candidates: list[str], wanted: str | None, base: Path
) -> tuple[pa.Table, str]:
    """Find the column of images or file names. Return the table with it as `IMAGE`, and its name.

    It is `wanted`, or else one of the `candidates`. File names are relative to `base`.
    """
    if wanted is not None and wanted not in table.column_names:
        raise unknown("column", wanted, table.column_names)
    found = [name for name in ([wanted] if wanted else candidates) if _holds_images(table[name])]
    if len(found) > 1:
        raise UserError(
            f"several columns hold images: {', '.join(found)}.\n  Choose one: --data.input=COLUMN"
        )
    if not found:
        raise UserError(
            f"found no images, nor names like a.png, in: {wanted or ', '.join(candidates)}.\n"
            f"  {_WRITE_PATHS}"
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
        return {field.name for field in column.type} >= {"bytes", "path"}
    return any(isinstance(x, str) and SUFFIXES.search(x) for x in column[:GLANCE].to_pylist())


def stored_images(arrays: np.ndarray) -> pa.Array:
    """uint8 arrays, each (height, width) or (height, width, 3), as a column of `IMAGE`."""
    files = [io.BytesIO() for _ in arrays]
    for array, file in zip(arrays, files, strict=True):
        Image.fromarray(array).save(file, "PNG")
    return pa.array([{"bytes": file.getvalue()} for file in files], IMAGE)


def image_names(column: pa.ChunkedArray) -> pa.Array:
    """Each image's path, which is null for some that are stored within a data set."""
    return pc.struct_field(column, "path").cast(pa.string()).combine_chunks()


def image_hashes(column: pa.ChunkedArray) -> np.ndarray:
    """A uint64 for each image, from its file's contents: renaming or moving it changes nothing."""
    if column.type.get_field_index("hash") >= 0:
        return pc.struct_field(column, "hash").to_numpy()
    digests = bytearray()
    for start in range(0, len(column), HASHED_ROWS):
        for image in column[start : start + HASHED_ROWS].to_pylist():
            try:
                saved = image["bytes"]
                saved = Path(image["path"]).read_bytes() if saved is None else saved
            except OSError as error:
                raise UserError(
                    f"cannot open {image['path']}: {error.strerror}.\n  {_WRITE_PATHS}"
                ) from None
            digests += hashlib.sha256(saved).digest()[:8]
    return np.frombuffer(digests, "<u8")


def with_hashes(table: pa.Table, name: str) -> pa.Table:
    """The table, with each image's hash kept beside it, so that a file is hashed only once."""
    fields = [pc.struct_field(table[name], field) for field in ("bytes", "path")]
    hashes = pa.array(image_hashes(table[name]))
    column = pc.make_struct(*fields, hashes, field_names=["bytes", "path", "hash"])
    return table.set_column(table.column_names.index(name), name, column)
