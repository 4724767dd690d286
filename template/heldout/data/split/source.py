"""A source's rows, with all that splitting needs to know of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from heldout.config.data import DataSettings
from heldout.data.read.names import plain, target_columns
from heldout.data.read.split_names import SPLITS
from heldout.data.schema import Loaded
from heldout.data.split.appearance import Appearance
from heldout.data.split.hashing import hash_rows, mix
from heldout.data.split.partition import LEFT_OUT
from heldout.data.split.record import TRAIN, Scheme, SplitRecord, digest, hashed_names
from heldout.data.split.snapshot import Snapshot
from heldout.data.split.splitter import time_gap
from heldout.errors import UserError


@dataclass(frozen=True)
class Source:
    """The loaded rows, and their encoder's `appearance` and `split_keys`, called when needed."""

    loaded: Loaded
    appearance: Callable[[], Appearance | None] = lambda: None  # it may decode every image
    split_keys: Callable[[], pa.Array | None] = lambda: None  # equal for rows that stay together

    @cached_property
    def given(self) -> np.ndarray:
        """Each row's index in SPLITS, or LEFT_OUT. A source without splits gives TRAIN."""
        loaded = self.loaded
        splits = np.zeros(len(loaded.usable), np.int8)
        if loaded.rows.given is not None:
            named = [loaded.rows.given == name for name in SPLITS]
            splits = np.select(named, range(len(SPLITS)), LEFT_OUT).astype(np.int8)
        splits[~loaded.usable] = LEFT_OUT
        if TRAIN not in splits:
            raise UserError(
                "no row is left to train on.\n  Check data.split, data.time and the target."
            )
        return splits

    @cached_property
    def checksums(self) -> np.ndarray:
        """A hash of each row's cells, and of the split that the source gives it."""
        contents = self.loaded.contents
        return checksums_with(hash_rows(contents, contents.column_names, exact=True), self.given)

    def record(self, root: Path) -> SplitRecord:
        """The record of this data and its settings, with `split_digest` still empty."""
        settings, names = self.loaded.settings, self.loaded.contents.column_names
        scheme = Scheme(
            modality=settings.modality,
            target=sorted(map(plain, target_columns(settings))),
            id=settings.id and plain(settings.id),
            group=settings.group and plain(settings.group),
            time=settings.time and plain(settings.time),
            split=self.loaded.rows.given is not None,
            gap=time_gap(self.loaded),
            val_share=float(settings.val_share),
            test_share=float(settings.test_share),
            test_set=settings.test_set,
        )
        name, rows = source_name(settings, root), len(self.checksums)
        return SplitRecord(name, scheme, rows, hashed_names(names), digest(self.checksums))

    def signatures(self) -> np.ndarray | None:
        appearance = self.appearance()
        return appearance.signatures() if appearance else None

    def snapshot(
        self,
        record: SplitRecord,
        ids: np.ndarray,
        groups: np.ndarray,
        assigned: np.ndarray,
        splits: np.ndarray,
        signatures: np.ndarray | None = None,
    ) -> Snapshot:
        """A `Snapshot` of these rows, with the split's digest filled in on its record."""
        cells = self.loaded.contents
        snapshot = Snapshot(
            record, lambda: cells, self.checksums, ids, groups, assigned, splits, signatures
        )
        snapshot.record = replace(record, split_digest=snapshot.split_digest())
        return snapshot


def checksums_with(hashes: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Row hashes that also tell apart equal rows which the source puts in different splits."""
    return np.where(given == TRAIN, hashes, mix(hashes + given.astype(np.uint64)))


def source_name(settings: DataSettings, root: Path) -> str:
    """The source's first or training part, relative to the project where it lies inside it."""
    source = settings.source
    if isinstance(source, dict):
        source = source[min(source, key=lambda name: "train" not in name.casefold())]
    elif isinstance(source, list):
        source = source[0]
    path = Path(source or "")
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
