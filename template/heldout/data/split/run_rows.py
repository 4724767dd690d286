"""The rows of one run: what it holds back from the first split, and how it finds them again."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.read.names import target_columns
from heldout.data.read.split_names import SPLITS
from heldout.data.schema import Loaded
from heldout.data.split.assign import FirstSplit
from heldout.data.split.hashing import hash_rows, look_up, numbered
from heldout.data.split.lineage import UsedRows
from heldout.data.split.partition import LEFT_OUT, at_random, nested
from heldout.data.split.record import TEST, TRAIN, VAL
from heldout.data.split.source import Source
from heldout.data.split.splitter import Splitter
from heldout.errors import UserError

PARTS = (*SPLITS, "reserved")
RESTORE = "Restore the data, name a copy of it as it was with --data.source, or train a new run."
# Each draw has a salt of its own, so that none follows from another.
_FOLDS, _STOPPING, _RESERVE, _FRACTION = 1, 2, 3, 4
# The split of each place in PARTS, and last that of LEFT_OUT. Reserved rows are held out too.
_SPLIT_OF_PART = np.array([TRAIN, VAL, TEST, VAL, LEFT_OUT], np.int8)


@dataclass(frozen=True)
class RunSplit:
    """The project's split, and the indices of the source's rows in each of a run's PARTS."""

    first: FirstSplit
    index: dict[str, np.ndarray]

    @cached_property
    def places(self) -> np.ndarray:
        """Each row's place in PARTS, or LEFT_OUT."""
        places = np.full(len(self.first.ids), LEFT_OUT, np.int8)
        for place, part in enumerate(PARTS):
            places[self.index[part]] = place
        return places

    def used_rows(self) -> UsedRows:
        first, splits = self.first, _SPLIT_OF_PART[self.places]
        if first.snapshot is None:  # the rows were found again, and no project was consulted
            source, groups = Source(first.splitter.loaded), first.splitter.groups
            record = source.record(Path())
            return UsedRows(source.snapshot(record, first.ids, groups, splits, splits), splits)
        in_its_order = np.empty_like(splits)
        in_its_order[first.places] = splits
        return UsedRows(first.snapshot, in_its_order)

    def table(self) -> pa.Table:
        """The run's splits.parquet."""
        loaded, groups = self.first.splitter.loaded, self.first.splitter.groups
        return pa.table(
            {
                "source": loaded.rows.origin["source"],
                "row": loaded.rows.origin["row"],
                "split": pa.array([*SPLITS, "unused", "unused"]).take(
                    self.places % (len(PARTS) + 1)
                ),
                "reserved": self.places == PARTS.index("reserved"),
                "checksum": _checksums(loaded),
                "row_id": self.first.ids,
                "unit": np.unique(groups, return_inverse=True)[1].astype(np.int32),
                "first_split": self.first.splits,
            }
        )


def hold_back(first: FirstSplit, settings: DataSettings) -> tuple[RunSplit, int]:
    """Apply `data.folds`, `reserve` and `fraction`. Also counts training rows before `fraction`."""
    splitter = first.splitter
    train, val, test = (np.flatnonzero(first.splits == split) for split in (TRAIN, VAL, TEST))
    reserved = train[:0]
    if settings.validation == "train" or (settings.folds and settings.validation == "held_out"):
        train, val = np.union1d(train, val), val[:0]
    if settings.folds:
        train, reserved = splitter.fold(train, settings.folds, settings.fold, _FOLDS)
    if settings.folds or settings.validation == "unused":
        # Early stopping gets rows of its own, so that it never sees the fold.
        _, parts = splitter.divide(train, [1 - settings.val_share, settings.val_share], _STOPPING)
        splitter.require(train, parts, ["rows to train on", "rows for early stopping"])
        train, val = train[parts == 0], train[parts == 1]
    if settings.reserve:
        # At random even where the split is by time: these rows are to be like the training rows.
        fractions = [1 - settings.reserve, settings.reserve]
        parts = at_random(splitter.groups[train], splitter.strata(train), fractions, _RESERVE)
        splitter.require(train, parts, ["training rows", "rows to reserve"])
        train, reserved = train[parts == 0], train[parts == 1]
    full_rows = len(train)
    if settings.fraction < 1:
        kept = nested(splitter.groups[train], splitter.strata(train), settings.fraction, _FRACTION)
        train = train[kept]
    return RunSplit(first, dict(zip(PARTS, (train, val, test, reserved), strict=True))), full_rows


def find_again(loaded: Loaded, table: pa.Table) -> RunSplit:
    """The rows of a run's splits.parquet in that run's order, wherever they now lie in the source.

    Raises UserError if one that the run used is gone or edited.
    """
    found = look_up(numbered(_checksums(loaded)), numbered(table["checksum"].to_numpy()))
    masks = {name: pc.equal(table["split"], name).to_numpy() for name in SPLITS}
    masks["reserved"] = table["reserved"].to_numpy()
    used = np.any(list(masks.values()), axis=0)
    lost = np.flatnonzero(used & (found < 0))
    if len(lost):
        first = table.slice(lost[0], 1).to_pylist()[0]
        raise UserError(
            f"the data has changed since this run: {len(lost):,} of its {used.sum():,} rows are "
            f"gone or edited, the first being row {first['row']} (from 0) of {first['source']}.\n"
            f"  {RESTORE}"
        )
    if "first_split" in table.column_names:
        first_splits = table["first_split"].to_numpy()
    else:  # earlier releases kept only the split that the run used
        first_splits = np.select(list(masks.values()), [TRAIN, VAL, TEST, TRAIN], LEFT_OUT)
    there = found >= 0
    ids, groups = np.zeros((2, len(loaded.targets)), np.uint64)
    splits = np.full(len(ids), LEFT_OUT, np.int8)
    ids[found[there]] = table["row_id"].to_numpy()[there]
    groups[found[there]] = table["unit"].to_numpy()[there]
    splits[found[there]] = first_splits[there]
    first_split = FirstSplit(Splitter.of(loaded, groups), splits, ids, [], [])
    return RunSplit(first_split, {part: found[mask] for part, mask in masks.items()})


def _checksums(loaded: Loaded) -> np.ndarray:
    """A hash of the cells that a run depends on. Runs store these."""
    settings = loaded.settings
    roles = [name for name in (settings.id, settings.group, settings.time) if name]
    columns = [*loaded.rows.features, *target_columns(settings), *roles]
    return hash_rows(loaded.contents, list(dict.fromkeys(columns)))
