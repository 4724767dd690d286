"""The files in a project's `splits/` folder, which keep each row on the side that it first had.

A record is a Parquet file of hashes, with no value from the data. Its header is JSON.
"""

import hashlib
import json
import os
import re
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from heldout.errors import UserError

FORMAT = 1
FOLDER = "splits"
SCHEMA = pa.schema(
    {
        "contents": pa.uint64(),
        "key": pa.uint64(),  # of the row's id or group, or 0
        "side": pa.int8(),  # a place in the scheme's `shares`
        "gone": pa.bool_(),  # no longer in the data, and remembered in case it comes back
    }
)


@dataclass(frozen=True)
class Header:
    source: str  # relative to the project, where it lies inside it
    scheme: dict[str, Any]  # the settings whose change starts a new test set
    columns: list[str]  # those that `contents` covers; columns added later don't count
    numbered: bool  # whether equal rows are told apart by their target and their turn
    key: str | None  # the column that `key` comes from
    cuts: list[float]  # in time


def record_path(root: Path, source: str, scheme: dict[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps([source, scheme], sort_keys=True).encode()).hexdigest()
    name = re.sub(r"[^A-Za-z0-9_]+", "-", Path(source).stem)[:40].strip("-") or "data"
    return root / FOLDER / f"{name}-{digest[:8]}.split"


def headers(root: Path) -> dict[Path, Header]:
    return {path: _header(path) for path in sorted((root / FOLDER).glob("*.split"))}


def _header(path: Path) -> Header:
    try:
        fields = json.loads(pq.read_metadata(path).metadata[b"heldout"])
        if (version := fields.pop("format")) > FORMAT:
            raise UserError(
                f"{path} has format {version}, and this release reads up to {FORMAT}.\n"
                "  Upgrade heldout."
            )
        return Header(**fields)
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
        raise _damaged(path) from None


def read_rows(path: Path) -> dict[str, np.ndarray]:
    try:
        table = pq.ParquetFile(path, page_checksum_verification=True).read(use_threads=False)
    except (pa.ArrowException, OSError):
        raise _damaged(path) from None
    return {name: table[name].to_numpy() for name in SCHEMA.names}


def _damaged(path: Path) -> UserError:
    return UserError(
        f"the split record {path} is damaged.\n"
        "  Restore it from version control, or delete it to start a new test set."
    )


def write(path: Path, header: Header, rows: dict[str, np.ndarray]) -> None:
    """Atomic. Processes that race hold the same data, and so write the same bytes."""
    order = np.lexsort((rows["key"], rows["contents"]))
    table = pa.table({name: rows[name][order] for name in SCHEMA.names}, SCHEMA)
    table = table.replace_schema_metadata(
        {"heldout": json.dumps({"format": FORMAT, **asdict(header)})}
    )
    sink = pa.BufferOutputStream()
    encodings = {"contents": "DELTA_BINARY_PACKED"}
    pq.write_table(
        table,
        sink,
        compression="zstd",
        use_dictionary=["key", "side"],
        column_encoding=encodings,
        write_page_checksum=True,
    )
    partial = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(sink.getvalue())
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot record the split in {path.parent}: {error.strerror}.\n"
            "  Run from a project folder that can be written to."
        ) from None
