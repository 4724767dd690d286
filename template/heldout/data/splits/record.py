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
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from heldout.errors import UserError

FORMAT = 1
FOLDER = "splits"


class Entries(NamedTuple):
    """A record's columns."""

    contents: np.ndarray  # the row's hash
    key: np.ndarray  # the hash of its id or group, or 0
    side: np.ndarray  # 0 for training, then the sides that the scheme has a share for
    gone: np.ndarray  # no longer in the data, and remembered in case it comes back

    @classmethod
    def of(cls, contents: np.ndarray, keys: np.ndarray | None) -> Self:
        keys = np.zeros_like(contents) if keys is None else keys
        return cls(contents, keys, np.zeros(len(keys), np.int8), np.zeros(len(keys), bool))

    def where(self, chosen: np.ndarray) -> Self:
        return type(self)(*(column[chosen] for column in self))

    def joined(self, other: "Entries") -> Self:
        return type(self)(*map(np.append, self, other))


@dataclass(frozen=True)
class Header:
    source: str  # relative to the project, where it lies inside it
    scheme: dict[str, Any]  # the settings whose change starts a new test set
    columns: list[str]  # those that `contents` covers; columns added later don't count
    numbered: bool  # whether equal rows are told apart by their target and their turn
    key: str | None  # the column that `key` comes from
    cuts: list[float]  # in time


def record_path(root: Path, header: Header) -> Path:
    digest = hashlib.sha256(json.dumps([header.source, header.scheme], sort_keys=True).encode())
    name = re.sub(r"[^A-Za-z0-9_]+", "-", Path(header.source).stem)[:40].strip("-") or "data"
    return root / FOLDER / f"{name}-{digest.hexdigest()[:8]}.split"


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


def read_entries(path: Path) -> Entries:
    try:
        table = pq.ParquetFile(path, page_checksum_verification=True).read(use_threads=False)
    except (pa.ArrowException, OSError):
        raise _damaged(path) from None
    return Entries._make(table[name].to_numpy() for name in Entries._fields)


def _damaged(path: Path) -> UserError:
    return UserError(
        f"the split record {path} is damaged.\n"
        "  Restore it from version control, or delete it to start a new test set."
    )


def write(path: Path, header: Header, entries: Entries) -> None:
    """Atomic, and only if there is a change. Processes that race write the same bytes."""
    entries = entries.where(np.lexsort((entries.key, entries.contents)))
    first = np.append(True, (np.diff(entries.contents) != 0) | (np.diff(entries.key) != 0))
    entries = entries._replace(side=entries.side.astype(np.int8)).where(first)
    known = path.exists() and _header(path) == header
    if known and all(map(np.array_equal, entries, read_entries(path))):
        return
    metadata = {"heldout": json.dumps({"format": FORMAT, **asdict(header)})}
    table = pa.table(entries._asdict(), metadata=metadata)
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
