"""A recipe's `data` section, made ready to train on: read, split, then fitted on training rows."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from heldout.config.data import DataSettings
from heldout.data.encode import encoder_class
from heldout.data.encode.base import Encoder, Inputs
from heldout.data.loading import Loaded, load
from heldout.data.read.names import target_columns
from heldout.data.read.rows import Rows
from heldout.data.read.sources import locate, stamp
from heldout.data.read.targets import is_covered, relabel, scaled, unknown_labels
from heldout.data.split import legacy
from heldout.data.split.assign import FirstSplit, first_split
from heldout.data.split.hashing import hash_rows, look_up, numbered
from heldout.data.split.partition import LEFT_OUT, at_random, nested
from heldout.data.split.record import SPLITS as FIRST_SPLITS
from heldout.data.split.record import VAL, Header, Record
from heldout.data.split.relatives import Relatives
from heldout.data.split.splitter import Splitter
from heldout.errors import UserError, unknown
from heldout.task import Task
from heldout_callbacks import Finding

SPLITS = (*FIRST_SPLITS, "reserved")
# Each draw has a salt of its own, so that none follows from another.
_FOLDS, _STOPPING, _RESERVE, _FRACTION = 1, 2, 3, 4
# Keys that change neither the rows nor their first split.
_LATER = (
    "fraction",
    "folds",
    "fold",
    "reserve",
    "augment",
    "batch_size",
    "flip",
    "translate",
    "validation",
)


@dataclass
class DataCache:
    """The latest data read and split, so that several runs on the same data read it once.

    Example:
        cache = DataCache()
        folds = [prepare(replace(settings, folds=5, fold=k), root, cache=cache) for k in range(5)]
    """

    key: str | None = None
    split: FirstSplit | None = None
    checks: list[Finding] | None = None  # what the checks before training found in this data
    prepared: tuple[str, "Prepared"] | None = None  # the latest, and its settings


@dataclass(frozen=True)
class Prepared:
    """Rows that are split and ready to encode, as `prepare` returns them."""

    rows: Rows
    settings: DataSettings  # resolved: an absolute source, real column names, a batch size
    task: Task
    encoder: Encoder
    findings: list[Finding]
    targets: np.ndarray  # of all rows: class indices, rows of 0 and 1, or unscaled values
    full_train_rows: int  # before data.fraction
    fitted: dict[str, Any]  # plain: all that `encode` and `restore` need
    _index: dict[str, np.ndarray] = field(repr=False)
    _ids: np.ndarray = field(repr=False)
    _splitter: Splitter = field(repr=False)
    _record: Record | None = field(repr=False, default=None)

    @property
    def loaded(self) -> Loaded:
        return self._splitter.loaded

    def index(self, split: str) -> np.ndarray:
        """The rows of `rows.table` in train, val, test, reserved (a fold, say) or unused."""
        if split == "unused":
            return np.flatnonzero(self._places == LEFT_OUT)
        if split not in self._index:
            raise unknown("split", split, [*SPLITS, "unused"])
        return self._index[split]

    def tensors(self, split: str) -> tuple[Inputs, torch.Tensor]:
        index = self.index(split)
        targets = self.targets[index]
        if self.task.kind == "regression":
            targets = (targets - self.task.mean) / self.task.scale
        classes = self.task.kind in ("binary", "multiclass")
        targets = targets.astype(np.int64 if classes else np.float32)
        return self.encoder.inputs(self.rows, index), torch.from_numpy(targets)

    def group_ids(self, split: str) -> np.ndarray:
        """For each row, the number of its group, its block of time, or its set of copies."""
        return self._splitter.resampled_together(self.index(split))

    def row_ids(self, split: str) -> np.ndarray:
        """Hashes of the raw rows without their targets."""
        return self._ids[self.index(split)]

    @property
    def _places(self) -> np.ndarray:
        """Each row's place in SPLITS, or LEFT_OUT."""
        places = np.full(len(self.targets), LEFT_OUT, np.int8)
        for place, split in enumerate(SPLITS):
            places[self._index[split]] = place
        return places

    @cached_property
    def record(self) -> Record:
        """The rows as this run uses them, for `lineage`. Reserved rows count as validation rows."""
        splits = np.array([*range(3), VAL, LEFT_OUT], np.int8)[self._places]
        sketch = self._record.sketch if self._record else Relatives.find(self.loaded).sketch
        none = np.zeros_like(self._ids)
        return Record(Header("", {}), sketch, none, none, none, splits, splits)

    @cached_property
    def splits(self) -> pa.Table:
        """Where each row went, and what `prepare` needs to find it again."""
        places = self._places % (len(SPLITS) + 1)
        return pa.table(
            {
                "source": self.rows.origin["source"],
                "row": self.rows.origin["row"],
                "split": pa.array([*FIRST_SPLITS, "unused", "unused"]).take(places),
                "reserved": places == SPLITS.index("reserved"),
                "checksum": _checksums(self.loaded),
                "row_id": self._ids,
                "unit": np.unique(self._splitter.groups, return_inverse=True)[1].astype(np.int32),
            }
        )


def prepare(
    settings: DataSettings,
    root: Path,
    *,
    fitted: dict[str, Any] | None = None,
    splits: pa.Table | None = None,
    cache: DataCache | None = None,
) -> Prepared:
    """Read the data, split it, and fit its preprocessing on the training rows.

    Args:
        settings: A recipe's `data` section.
        root: The user's project, where the split is recorded.
        fitted: An earlier run's preprocessing, to be kept.
        splits: With `fitted`, that run's `splits`. Nothing is then fitted or recorded: its rows
            are found again, and it is an error if any has gone or changed.
        cache: Keeps the data for the next call.

    Example:
        inputs, targets = prepare(recipe.data, Path.cwd()).tensors("val")
    """
    root = Path(root).absolute()
    settings, cache = _checked(settings, root), cache or DataCache()
    asked, news = repr(settings), []
    if fitted and fitted["modality"] != settings.modality:
        raise UserError(
            f"the earlier run was trained on {fitted['modality']}, not {settings.modality}.\n"
            "  Use the same kind of recipe."
        )
    reading = fitted["columns"] if fitted else None
    if fitted and splits is not None:
        kind = fitted["task"]["kind"]  # rows added since may have labels that the run lacks
        loaded = load(replace(settings, task="multiclass" if kind == "binary" else kind), reading)
        loaded = replace(loaded, settings=replace(loaded.settings, task=settings.task))
        index, ids, splitter = _find_again(loaded, splits)
        findings, full, record = loaded.findings, fitted["full_train_rows"], None
    else:
        first = _load_and_split(settings, root, reading, cache)
        if not fitted and cache.prepared and cache.prepared[0] == asked:
            return cache.prepared[1]
        splitter, record = first.splitter, first.record
        loaded, ids, news = splitter.loaded, record.ids, first.news
        rows = {name: np.flatnonzero(record.splits == n) for n, name in enumerate(FIRST_SPLITS)}
        findings = loaded.findings + first.findings
        findings += unknown_labels(loaded.task, loaded.targets, rows, loaded.settings)
        index, full = _hold_back(first, settings)
    settings = replace(loaded.settings, **{key: getattr(settings, key) for key in _LATER})
    settings = replace(settings, batch_size=settings.batch_size or _batch_size(full))

    targets = loaded.targets
    task = scaled(loaded.task, targets[index["train"]])
    if fitted:
        earlier, encoder = restore(fitted)
        if splits is not None or is_covered(task, earlier):
            targets, task = relabel(targets, task, earlier), earlier
    else:
        encoder = encoder_class(settings.modality).fit(loaded.rows, index["train"], settings)
    findings = findings + encoder.findings(loaded.rows, index["train"])
    state = {
        "modality": settings.modality,
        "task": asdict(task),
        "encoder": encoder.state(),
        "columns": loaded.reading,
        "full_train_rows": full,
    }
    parts = (targets, full, state, index, ids, splitter, record)
    prepared = Prepared(loaded.rows, settings, task, encoder, findings, *parts)
    if not fitted:
        cache.prepared = asked, prepared
    return replace(prepared, findings=findings + news) if news else prepared


def restore(fitted: dict[str, Any]) -> tuple[Task, Encoder]:
    task = Task(**{**fitted["task"], "labels": tuple(fitted["task"]["labels"])})
    return task, encoder_class(fitted["modality"]).from_state(fitted["encoder"])


def _checked(settings: DataSettings, root: Path) -> DataSettings:
    if not settings.source:
        raise UserError("there is no data to train on.\n  Name it with --data.source=PATH.")
    folds = settings.folds
    for key, valid, rule in [
        ("fraction", 0 < settings.fraction <= 1, "above 0 and at most 1"),
        ("reserve", 0 <= settings.reserve < (1e-9 if folds else 1), "below 1, and 0 with folds"),
        ("folds", folds is None or folds >= 2, "at least 2"),
        ("fold", 0 <= settings.fold < (folds or 1), "from 0 to data.folds - 1"),
        ("val_share", 0 < settings.val_share < 1, "between 0 and 1"),
        ("test_share", 0 <= settings.test_share < 1 - settings.val_share, "below 1 - val_share"),
        ("batch_size", settings.batch_size >= 0, "positive, or 0 to have it chosen"),
    ]:
        if not valid:
            raise UserError(f"data.{key} is {getattr(settings, key)}.\n  It must be {rule}.")
    if isinstance(settings.source, dict):
        parts = {name: locate(str(part), root) for name, part in settings.source.items()}
        return replace(settings, source=parts)
    return replace(settings, source=locate(str(settings.source), root))


def _load_and_split(
    settings: DataSettings, root: Path, reading: dict[str, Any] | None, cache: DataCache
) -> FirstSplit:
    source = settings.source
    stamps = [
        stamp(part or "") for part in (source.values() if isinstance(source, dict) else [source])
    ]
    key = repr([root, stamps, reading, {**asdict(settings), **dict.fromkeys(_LATER)}])
    if cache.split and cache.key == key and cache.split.path.exists():
        return replace(cache.split, news=[])
    cache.split = cache.checks = cache.prepared = None  # frees the earlier data first
    for earlier in legacy.sources(root):
        with suppress(UserError):  # gone or edited, which is said if the present data resembles it
            first_split(load(_checked(earlier, root)), root)
    cache.key, cache.split = key, first_split(load(settings, reading), root)
    return cache.split


def _hold_back(first: FirstSplit, settings: DataSettings) -> tuple[dict[str, np.ndarray], int]:
    """The rows of each split after folds, reserve and fraction, and how many train before that."""
    splitter = first.splitter
    train, val, test = (np.flatnonzero(first.record.splits == place) for place in range(3))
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
    full = len(train)
    if settings.fraction < 1:
        train = train[
            nested(splitter.groups[train], splitter.strata(train), settings.fraction, _FRACTION)
        ]
    return dict(zip(SPLITS, (train, val, test, reserved), strict=True)), full


def _batch_size(rows: int) -> int:
    """About 32 updates an epoch, so that a small table gets enough and a large one runs fast."""
    return 2 ** int(np.clip(round(math.log2(rows / 32)), 4, 10))


def _checksums(loaded: Loaded) -> np.ndarray:
    settings = loaded.settings
    roles = [name for name in (settings.id, settings.group, settings.time) if name]
    columns = [*loaded.rows.features, *target_columns(settings), *roles]
    return hash_rows(loaded.contents, list(dict.fromkeys(columns)))


def _find_again(
    loaded: Loaded, splits: pa.Table
) -> tuple[dict[str, np.ndarray], np.ndarray, Splitter]:
    """A run's rows in that run's order, wherever they now lie in the source."""
    found = look_up(numbered(_checksums(loaded)), numbered(splits["checksum"].to_numpy()))
    masks = {name: pc.equal(splits["split"], name).to_numpy() for name in FIRST_SPLITS}
    masks["reserved"] = splits["reserved"].to_numpy()
    used = np.any(list(masks.values()), axis=0)
    if len(lost := np.flatnonzero(used & (found < 0))):
        first = splits.slice(lost[0], 1).to_pylist()[0]
        raise UserError(
            f"the data has changed since this run: {len(lost):,} of its {used.sum():,} rows are "
            f"gone or edited, the first being row {first['row']} (from 0) of {first['source']}.\n"
            "  Restore the data, or train a new run."
        )
    ids, groups = np.zeros((2, len(loaded.targets)), np.uint64)
    ids[found[used]] = splits["row_id"].to_numpy()[used]
    groups[found[used]] = splits["unit"].to_numpy()[used]
    return {split: found[mask] for split, mask in masks.items()}, ids, Splitter.of(loaded, groups)
