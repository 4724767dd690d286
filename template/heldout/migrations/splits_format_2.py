"""Split records of release 0.2.0: Parquet files with a hash of every row and every cell."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from heldout.data.read.columns import is_text
from heldout.data.read.names import match, plain
from heldout.data.split.columns import Cells
from heldout.data.split.hashing import hash_cells, hash_column, hash_rows, look_up, mix, numbered
from heldout.data.split.lineage import UsedRows
from heldout.data.split.record import TRAIN, Scheme, SplitRecord, digest, hashed_names
from heldout.data.split.snapshot import Snapshot, reading
from heldout.data.split.source import Source, checksums_with
from heldout_callbacks import Finding

PICTURE_CODES = 16  # the largest code in a picture's signature; a text's went up to 255


def read_earlier(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The description and the arrays of a record of format 1 or 2."""
    with reading(path):
        table = pq.ParquetFile(path, page_checksum_verification=True).read(use_threads=False)
        described = json.loads(pq.read_metadata(path).metadata[b"heldout"])
        return described, {name: table[name].to_numpy() for name in table.column_names}


@dataclass
class CoarseSnapshot(Snapshot):
    """A record of format 2. In place of each cell it has one byte of that cell's hash."""

    has_cells = False

    def comparable(self, table: pa.Table) -> pa.Table:
        names = match(self.cells.column_names, table.column_names).values()
        return pa.table({name: _byte_hashes(table[name]) for name in names or table.column_names})


def coarse_snapshot(path: Path) -> CoarseSnapshot:
    described, arrays = read_earlier(path)
    with reading(path):
        cells, codes, patterned = {}, [], set()
        for place, (name, is_column) in enumerate(described["columns"]):
            if is_column:
                cells[name] = arrays[f"hashes{place}"].astype(np.uint64)
                if Cells(name, pa.chunked_array([arrays[f"ranks{place}"]])).has_pattern:
                    patterned.add(plain(name))
            else:
                codes.append(arrays[f"hashes{place}"].max())
        modality = "table" if not codes else "images" if max(codes) <= PICTURE_CODES else "text"
        header, splits = described["header"], arrays["splits"]
        scheme = _scheme(header["scheme"], modality)
        checksums = checksums_with(arrays["checksum"], np.full(len(splits), TRAIN))
        record = SplitRecord(
            header["source"], scheme, len(splits), hashed_names(cells), digest(checksums)
        )
        table = pa.table(cells or {"checksum": checksums})
        ids, groups = arrays["ids"], arrays["groups"] ^ arrays["ids"]
        snapshot = CoarseSnapshot(
            record, lambda: table, checksums, ids, groups, arrays["assigned"], splits
        )
        snapshot.findings = [Finding(**finding) for finding in header["findings"]]
    snapshot.path, snapshot.patterned = path, patterned
    return snapshot


def record_of(path: Path) -> SplitRecord:
    """The record in today's format, for data that can no longer be read."""
    old = coarse_snapshot(path)
    return replace(old.record, split_digest=old.split_digest())


def snapshot_of(path: Path, record: SplitRecord, source: Source) -> Snapshot | None:
    """The source with its recorded split, or None unless it holds the very rows of the record."""
    cells = source.loaded.contents
    if len(cells) != record.rows:
        return None
    old, now = coarse_snapshot(path), source.record(Path())
    found = look_up(numbered(old.checksums), numbered(hash_rows(cells, cells.column_names)))
    if (found < 0).any() or now.scheme.target != record.scheme.target:
        return None
    scheme = replace(record.scheme, modality=now.scheme.modality)
    record = replace(now, source=record.source, scheme=scheme)
    ids, groups, assigned, splits = (
        each[found] for each in (old.ids, old.groups, old.assigned, old.splits)
    )
    snapshot = source.snapshot(record, ids, groups, assigned, splits, source.signatures())
    snapshot.findings = old.findings
    return snapshot


def coarse_rows(folder: Path) -> list[UsedRows]:
    """What release 0.2.0 kept in a run's `rows/`, the earliest run first."""
    snapshots = map(coarse_snapshot, sorted(folder.glob("[0-9][0-9][0-9].parquet")))
    return [UsedRows(snapshot, snapshot.splits) for snapshot in snapshots]


def _scheme(stored: dict[str, Any], modality: str) -> Scheme:
    """The split settings in today's form. `stored` is empty for the records in a run folder."""

    def column(role: str) -> str | None:
        names = stored.get(role)
        return str(names[0]) if names else None

    return Scheme(
        modality=modality,
        target=stored.get("target", [""]),
        id=column("id"),
        group=column("group"),
        time=column("time"),
        split=stored.get("split", False),
        gap=float(stored.get("gap", 0)),
        val_share=float(stored.get("val_share", 0)),
        test_share=float(stored.get("test_share", 0)),
        test_set=None,
    )


def _byte_hashes(column: pa.ChunkedArray) -> np.ndarray:
    """A hash of each cell, from 1 to 255, or 0 for a missing cell."""
    present, hashes = _rough_hashes(column)
    return np.where(present, mix(hashes) % np.uint64(255) + np.uint64(1), np.uint64(0))


def _rough_hashes(column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Which cells are present, and their hashes, which outlast an export with fewer decimals."""
    kind = column.type
    if is_text(kind):
        words = pc.utf8_lower(pc.utf8_trim_whitespace(column.cast(pa.string())))
        try:
            return _rough_hashes(words.cast(pa.float64()))
        except pa.ArrowInvalid:
            return words.is_valid().to_numpy(), hash_column(words)
    if pa.types.is_timestamp(kind):
        column = column.cast(pa.int64())
    elif kind == pa.uint64() or not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        return np.ones(len(column), bool), hash_cells(column)
    values = column.cast(pa.float64(), safe=False).to_numpy()
    present = np.isfinite(values)
    values = np.where(present, values, 0)
    # Whole numbers count in full, and a fraction by its first eight binary digits.
    fraction, exponent = np.frexp(values)
    rough = np.ldexp(np.floor(fraction * 256 + 0.4871), exponent - 8) * 1.001
    return present, (np.where(values == np.floor(values), values, rough) + 0.0).view(np.uint64)
