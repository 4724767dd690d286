"""A local copy of the rows that a record describes: their cells, ids and splits.

Snapshots are Parquet files in the project's `.heldout/snapshots/`, which git ignores.
"""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from heldout.data.read.columns import is_text
from heldout.data.read.split_names import SPLITS
from heldout.data.split.hashing import hash_cells, mix
from heldout.data.split.record import SplitRecord, digest
from heldout.errors import UserError
from heldout.files import write_parquet
from heldout_callbacks import Finding
from heldout_callbacks.local_files import LOCAL_FOLDER, local_folder

FOLDER = f"{LOCAL_FOLDER}/snapshots"
SPLIT_COLUMN, ROW_COLUMN = "snapshot_split", "snapshot_row"  # what `export` adds to the cells
_ARRAYS = ("checksums", "ids", "groups", "assigned", "splits")


@dataclass
class Snapshot:
    """The rows of one record and their split. Each array has an entry for each row."""

    record: SplitRecord
    read_cells: Callable[[], pa.Table]  # most uses of a snapshot need no cell
    checksums: np.ndarray  # a hash of all the row's cells
    ids: np.ndarray  # the row's hash when it was first seen, by which the ledger knows it
    groups: np.ndarray  # equal for rows that stay together
    assigned: np.ndarray  # its place in SPLITS, or LEFT_OUT
    splits: np.ndarray  # the same, but also LEFT_OUT if it cannot be used, as in a gap
    signatures: np.ndarray | None = None  # of images and texts: see `Appearance.signatures`
    findings: list[Finding] = field(default_factory=list)  # reported by every run on this split
    path: Path | None = None
    patterned: Collection[str] = ()  # without cells: the columns that were sorted or counted up

    has_cells: ClassVar[bool] = True  # False in record format 2, which kept only short hashes

    @cached_property
    def cells(self) -> pa.Table:
        return self.read_cells()

    def comparable(self, table: pa.Table) -> pa.Table:
        """Another table in the form in which this snapshot holds its cells."""
        return table

    def split_digest(self) -> str:
        return digest(mix(mix(self.checksums + self.splits.astype(np.uint64)) + self.ids))

    def write(self, path: Path) -> None:
        columns = {name: pa.array(getattr(self, name)) for name in _ARRAYS}
        if self.signatures is not None:
            flat = pa.array(self.signatures.astype(np.float16).view(np.uint16).ravel())
            columns["signatures"] = pa.FixedSizeListArray.from_arrays(
                flat, self.signatures.shape[1]
            )
        # The user's names could clash with those above, so their columns go by number.
        columns |= {f"cells{n}": storable(each) for n, each in enumerate(self.cells.columns)}
        described = {
            "record": self.record.to_json(),
            "names": self.cells.column_names,
            "findings": [asdict(finding) for finding in self.findings],
        }
        table = pa.table(columns, metadata={"heldout": json.dumps(described)})
        texts = [name for name, column in columns.items() if is_text(column.type)]
        write_parquet(path, table, compression="lz4", use_dictionary=texts, write_statistics=False)
        self.path = path

    def save(self, root: Path) -> None:
        """Store it in the project, and then its record."""
        self.write(project_folder(root, "snapshots") / f"{self.record.name}.parquet")
        self.record.write(root)

    def row_names(self) -> pa.Array:
        """A name for each row that no other snapshot uses."""
        return pa.array([f"{self.record.key}-{row}" for row in range(len(self.ids))])

    def export(self, root: Path) -> Path:
        """Write the cells with each row's split and name, for the user to repeat an edit on."""
        splits = pa.array([*SPLITS, "unused"]).take(self.splits % (len(SPLITS) + 1))
        added = [name for name in (SPLIT_COLUMN, ROW_COLUMN) if name in self.cells.column_names]
        table = self.cells.drop_columns(added).append_column(SPLIT_COLUMN, splits)
        path = project_folder(root, "exports") / f"{self.record.name}.parquet"
        write_parquet(path, table.append_column(ROW_COLUMN, self.row_names()))
        return path


def project_folder(root: Path, name: str) -> Path:
    """A folder of the project that git ignores."""
    try:
        return local_folder(root, name)
    except OSError as error:
        raise UserError(
            f"cannot write in {root / LOCAL_FOLDER}: {error.strerror}.\n"
            "  Free some space or fix the permissions."
        ) from None


def has_snapshot(record: SplitRecord, root: Path) -> bool:
    return (root / FOLDER / f"{record.name}.parquet").exists()


def find_snapshots(root: Path) -> dict[str, tuple[SplitRecord, Path]]:
    """The record and the file of each snapshot in the project, by key."""
    found = {}
    for path in sorted((root / FOLDER).glob("*.parquet")):
        with reading(path):
            record = SplitRecord.from_json(_description(_open(path))["record"], path)
        found[record.key] = record, path
    return found


def read_snapshot(path: Path) -> Snapshot:
    with reading(path):
        file = _open(path)
        described = _description(file)
        record = SplitRecord.from_json(described["record"], path)
        stored = [name for name in file.schema_arrow.names if not name.startswith("cells")]
        table = file.read(stored, use_threads=False)
        arrays: list[Any] = [table[name].to_numpy() for name in _ARRAYS]
        signatures = None
        if "signatures" in stored:
            flat = table["signatures"].combine_chunks().flatten().to_numpy()
            signatures = flat.view(np.float16).reshape(len(table), -1)
        findings = [Finding(**finding) for finding in described["findings"]]

    def read_cells() -> pa.Table:
        with reading(path):
            numbered = [f"cells{n}" for n in range(len(described["names"]))]
            cells = _open(path).read(numbered, use_threads=False)
            return pa.table(cells.columns, described["names"])

    checksums, ids, groups, assigned, splits = arrays
    return Snapshot(
        record, read_cells, checksums, ids, groups, assigned, splits, signatures, findings, path
    )


def _open(path: Path) -> pq.ParquetFile:
    return pq.ParquetFile(path, page_checksum_verification=True)


def _description(file: pq.ParquetFile) -> dict[str, Any]:
    described: dict[str, Any] = json.loads(file.metadata.metadata[b"heldout"])
    return described


def storable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column, with lists, records and bytes hashed, since they are only compared whole."""
    kind = column.type
    if pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return pa.chunked_array([hash_cells(column)])
    return column


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any trouble with a file of rows into an error that names it."""
    try:
        yield
    except (pa.ArrowException, OSError, LookupError, TypeError, ValueError):
        raise UserError(
            f"{path} is damaged.\n  Restore it from a backup, or fetch a teammate's."
        ) from None
