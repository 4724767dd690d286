"""Finding the images that a table names without their folder, or without their extension."""

from collections import defaultdict
from pathlib import Path, PurePosixPath

import pyarrow as pa

from heldout.data.read.columns import is_text
from heldout.data.read.image_folders import SUFFIXES, walk
from heldout.data.read.split_names import split_of
from heldout.errors import UserError
from heldout_callbacks.findings import Finding, listed

TRIED_CELLS = 100  # of each column, to tell which one names the images


def with_found_images(
    table: pa.Table, candidates: list[str], listing: Path
) -> tuple[pa.Table, list[Finding]]:
    """The table of the file `listing`, with paths in place of names that are none, and a note.

    It is left as it is if one of the `candidates` holds images or their paths already, or if none
    names images in the folders below the file.
    """
    base = listing.parent
    if any(pa.types.is_struct(table[name].type) for name in candidates):
        return table, []
    tried = {name: _names(table[name][:TRIED_CELLS]) for name in candidates}
    cells = (cell for names in tried.values() for cell in names if SUFFIXES.search(cell))
    if any((base / cell).is_file() for cell in cells):
        return table, []
    images = _by_ending(base)
    # Labels such as 0 and 1 may be the names of images too, but they repeat.
    found = {name: len(images.keys() & set(names)) for name, names in tried.items()}
    name = max(found, key=found.__getitem__, default=None)
    if name is None or found[name] <= len(tried[name]) / 2 or table[name].null_count:
        return table, []
    paths = [_only_image(cell, images.get(cell, []), listing) for cell in _names(table[name])]
    folders = sorted({f"{PurePosixPath(path).parent}/" for path in paths})
    message = f"the images that {name!r} names were found in {listed(folders, 5)}"
    note = Finding("images-found", "data", "note", listing.name, message, "")
    return table.set_column(table.column_names.index(name), name, pa.array(paths)), [note]


def _names(cells: pa.ChunkedArray) -> list[str]:
    if not (is_text(cells.type) or pa.types.is_integer(cells.type)):
        return []
    return [str(cell).strip().replace("\\", "/") for cell in cells.drop_null().to_pylist()]


def _by_ending(base: Path) -> dict[str, list[str]]:
    """The paths of the images below `base`, by each of their endings: `b/c.png`, `b/c`, `c`."""
    images = defaultdict(list)
    for file in sorted(walk(base, strict=False)):
        parts = file.relative_to(base).parts
        for start in range(len(parts)):
            ending = "/".join(parts[start:])
            images[ending].append("/".join(parts))
            images[SUFFIXES.sub("", ending)].append("/".join(parts))
    return images


def _only_image(name: str, paths: list[str], listing: Path) -> str:
    """The one path that a name stands for. Of `train/0.png` and `test/0.png`, train.csv has one."""
    split = split_of(listing.stem)
    if len(paths) > 1 and split:
        paths = [
            path for path in paths if split_of(str(PurePosixPath(path).parent)) == split
        ] or paths
    if len(paths) == 1:
        return paths[0]
    found = (
        f"may be any of {listed(paths, 3)}" if paths else f"is not in {listing.parent}, or below"
    )
    raise UserError(
        f"the image {name!r} of {listing.name} {found}.\n  Remove its row, or write its path from "
        "the table's own folder, with its extension, as in images/a.png."
    )
