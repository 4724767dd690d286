"""Split records of release 0.1.0: Parquet files with one hash of each row's cells."""

from pathlib import Path

import numpy as np

from heldout.config.data import DataSettings
from heldout.data.read.names import match, plain, target_columns
from heldout.data.split.hashing import hash_column, hash_rows, look_up
from heldout.data.split.identity import own_columns, told_apart
from heldout.data.split.partition import LEFT_OUT
from heldout.data.split.record import TEST, TRAIN, VAL, Scheme, SplitRecord, digest, hashed_names
from heldout.data.split.snapshot import Snapshot
from heldout.data.split.source import Source
from heldout.migrations.splits_format_2 import read_earlier

RECOGNIZED = 0.8  # a record belongs to a source only if more than this share of the rows match


def record_of(path: Path) -> SplitRecord:
    """The record in today's format, without a digest of its split."""
    described, arrays = read_earlier(path)
    then, defaults = described["scheme"], DataSettings()
    group, time = ("".join(then[role]) or None for role in ("group", "time"))
    scheme = Scheme(
        "images" if then["modality"] else "table",
        sorted(map(plain, then["target"])),
        None,
        group,
        time,
        split=bool(then["split"]),
        gap=0.0,
        val_share=float(then["val_share"] or defaults.val_share),
        test_share=float(then["test_share"] or defaults.test_share),
        test_set=None,
    )
    names, rows = hashed_names(described["columns"]), int((~arrays["gone"]).sum())
    return SplitRecord(described["source"], scheme, rows, names, digest(arrays["contents"]))


def snapshot_of(path: Path, record: SplitRecord, source: Source) -> Snapshot | None:
    """The rows of this source that the record knows, or None if they are too few."""
    (described, old), loaded = read_earlier(path), source.loaded
    if sorted(map(plain, target_columns(loaded.settings))) != record.scheme.target:
        return None
    columns = match(described["columns"], own_columns(loaded))
    ids = hash_rows(loaded.contents, list(columns.values()))
    found = look_up(old["contents"], told_apart(loaded, ids) if described["numbered"] else ids)
    key = match([described["key"] or ""], loaded.contents.column_names)
    if key and loaded.settings.id in key.values() and not described["numbered"]:
        by_id = look_up(old["key"], hash_column(loaded.contents[loaded.settings.id]))
        found = np.where(found >= 0, found, by_id)
        ids = np.where(found >= 0, old["contents"][found], ids)
    if (found >= 0).sum() <= RECOGNIZED * min(len(found), record.rows):
        return None
    places = np.array([TRAIN, VAL, TEST] if described["scheme"]["val_share"] else [TRAIN, TEST])
    # Rows that the source put into a split of its own were not recorded.
    splits = np.where(source.given > TRAIN, source.given, LEFT_OUT).astype(np.int8)
    splits[found >= 0] = places[old["side"][found[found >= 0]]]
    rows, signatures = np.flatnonzero(splits != LEFT_OUT), source.signatures()
    return Snapshot(
        record,
        lambda: loaded.contents.take(rows),
        source.checksums[rows],
        ids[rows],
        ids[rows],
        splits[rows],
        splits[rows],
        None if signatures is None else signatures[rows],
    )
