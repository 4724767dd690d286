"""A recipe's `data` section, made ready to train on: read, split, then fitted on training rows."""

import math
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from heldout.config.data import DataSettings
from heldout.data.encode.base import Encoder, Inputs
from heldout.data.encode.modalities import encoder_class
from heldout.data.loading import load
from heldout.data.read.rows import Rows
from heldout.data.read.sources import locate, stamp
from heldout.data.read.split_names import SPLITS
from heldout.data.read.targets import is_covered, relabel, scaled, unknown_labels
from heldout.data.schema import Loaded
from heldout.data.split import run_rows
from heldout.data.split.assign import FirstSplit, first_split
from heldout.data.split.lineage import UsedRows
from heldout.data.split.partition import LEFT_OUT
from heldout.data.split.run_rows import PARTS, RunSplit
from heldout.data.split.source import Source
from heldout.errors import UserError, unknown
from heldout.migrations import splits as earlier_splits
from heldout.task import Task
from heldout_callbacks import Finding

# Keys that change neither the rows nor their first split, which is the split into train, val and
# test before any folds, fraction or reserve.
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
UPDATES_AN_EPOCH = 32  # the aim of a chosen batch size: enough for small data, and fast for large
SMALLEST_BATCH, LARGEST_BATCH = 16, 1024


@dataclass
class DataCache:
    """The latest data read and split, so that several runs on the same data read it once.

    Example:
        cache = DataCache()
        folds = [prepare(replace(settings, folds=5, fold=k), root, cache=cache) for k in range(5)]
    """

    key: str | None = None
    split: FirstSplit | None = None
    checks: Any = None  # what the checks before training found in this data
    prepared: tuple[str, "Prepared"] | None = None  # the repr of the latest settings, and result
    pinned: FirstSplit | None = None  # an earlier run's rows, to be used whatever the source holds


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
    fitted: dict[str, Any]  # the task, encoder state and schema, as stored with the weights
    split: RunSplit = field(repr=False)

    @property
    def loaded(self) -> Loaded:
        return self.split.first.splitter.loaded

    def index(self, split: str) -> np.ndarray:
        """The indices in `rows.table` of train, val, test, reserved (a fold, say) or unused."""
        if split == "unused":
            return np.flatnonzero(self.split.places == LEFT_OUT)
        if split not in PARTS:
            raise unknown("split", split, [*PARTS, "unused"])
        return self.split.index[split]

    def tensors(self, split: str) -> tuple[Inputs, torch.Tensor]:
        """A split's encoded inputs, and its targets as the loss takes them."""
        index = self.index(split)
        targets = self.targets[index]
        if self.task.kind == "regression":
            targets = (targets - self.task.mean) / self.task.scale
        classes = self.task.kind in ("binary", "multiclass")
        targets = targets.astype(np.int64 if classes else np.float32)
        return self.encoder.inputs(self.rows, index), torch.from_numpy(targets)

    def group_ids(self, split: str) -> np.ndarray:
        """For each row, the number of its group, its block of time, or its set of duplicates."""
        return self.split.first.splitter.resampled_together(self.index(split))

    def row_ids(self, split: str) -> np.ndarray:
        """A hash for each row, which it keeps when the file is edited."""
        return self.split.first.ids[self.index(split)]

    def pinned(self) -> DataCache:
        """A cache with which `prepare` starts from just these rows, in their first splits."""
        first = self.split.first
        loaded = replace(self.loaded, task=self.task, targets=self.targets)
        return DataCache(pinned=replace(first, splitter=replace(first.splitter, loaded=loaded)))

    @cached_property
    def record(self) -> UsedRows:
        """Which rows this run uses in which split. That is stored with its weights."""
        return self.split.used_rows()

    @cached_property
    def splits(self) -> pa.Table:
        """Where each row went, and what `prepare` needs to find it again: splits.parquet."""
        return self.split.table()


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
    if fitted and fitted["modality"] != settings.modality:
        raise UserError(
            f"the earlier run was trained on {fitted['modality']}, not {settings.modality}.\n"
            "  Use the same kind of recipe."
        )
    if fitted and splits is not None:
        return _prepared_again(settings, fitted, splits)

    first = cache.pinned or _load_and_split(settings, root, fitted, cache)
    if not fitted and cache.prepared and cache.prepared[0] == repr(settings):
        return cache.prepared[1]
    loaded, (split, full_rows) = first.splitter.loaded, run_rows.hold_back(first, settings)
    first_rows = {name: np.flatnonzero(first.splits == place) for place, name in enumerate(SPLITS)}
    findings = loaded.findings + first.findings
    findings += unknown_labels(loaded.task, loaded.targets, first_rows, loaded.settings)
    prepared = _fit(settings, split, full_rows, findings, fitted, keep_task=False)
    if not fitted:
        cache.prepared = repr(settings), prepared
    return replace(prepared, findings=prepared.findings + first.news) if first.news else prepared


def _prepared_again(settings: DataSettings, fitted: dict[str, Any], splits: pa.Table) -> Prepared:
    """An earlier run's rows, in its splits and with its preprocessing."""
    kind = fitted["task"]["kind"]
    # Rows that were added since may have labels that the run lacks.
    as_read = replace(settings, task="multiclass" if kind == "binary" else kind)
    loaded = load(as_read, fitted["columns"], again=True)
    loaded = replace(loaded, settings=replace(loaded.settings, task=settings.task))
    split, full_rows = run_rows.find_again(loaded, splits), fitted["full_train_rows"]
    return _fit(settings, split, full_rows, loaded.findings, fitted, keep_task=True)


def _fit(
    asked: DataSettings,
    split: RunSplit,
    full_rows: int,
    findings: list[Finding],
    fitted: dict[str, Any] | None,
    keep_task: bool,
) -> Prepared:
    """Fit the preprocessing on the training rows, or restore that of an earlier run.

    The earlier run's labels and scale are kept if they cover these rows, or with `keep_task`.
    """
    loaded, train = split.first.splitter.loaded, split.index["train"]
    settings = replace(loaded.settings, **{key: getattr(asked, key) for key in _LATER})
    settings = replace(settings, batch_size=settings.batch_size or _batch_size(full_rows))
    targets, task = loaded.targets, scaled(loaded.task, loaded.targets[train])
    if fitted:
        earlier, encoder = restore(fitted)
        if keep_task or is_covered(task, earlier):
            targets, task = relabel(targets, task, earlier), earlier
    else:
        encoder = encoder_class(settings.modality).fit(loaded.rows, train, settings)
    findings = findings + encoder.findings(loaded.rows, train)
    state = {
        "modality": settings.modality,
        "task": asdict(task),
        "encoder": encoder.state(),
        "columns": loaded.reading,
        "full_train_rows": full_rows,
    }
    return Prepared(
        loaded.rows, settings, task, encoder, findings, targets, full_rows, state, split
    )


def restore(fitted: dict[str, Any]) -> tuple[Task, Encoder]:
    """The task and the preprocessing that `Prepared.fitted` describes."""
    task = Task(**{**fitted["task"], "labels": tuple(fitted["task"]["labels"])})
    return task, encoder_class(fitted["modality"]).from_state(fitted["encoder"])


def _checked(settings: DataSettings, root: Path) -> DataSettings:
    """The settings with an absolute source. Raises UserError if one is out of range."""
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
    if isinstance(settings.source, list):
        return replace(settings, source=[locate(str(part), root) for part in settings.source])
    return replace(settings, source=locate(str(settings.source), root))


def _load_and_split(
    settings: DataSettings, root: Path, fitted: dict[str, Any] | None, cache: DataCache
) -> FirstSplit:
    reading, parts = fitted["columns"] if fitted else None, settings.source
    if not isinstance(parts, list):
        parts = list(parts.values()) if isinstance(parts, dict) else [parts or ""]
    stamps = [stamp(part) for part in parts]
    key = repr([root, stamps, reading, {**asdict(settings), **dict.fromkeys(_LATER)}])
    if cache.split and cache.key == key:
        return replace(cache.split, news=[])
    cache.split = cache.checks = cache.prepared = None  # frees the earlier data first
    source = source_of(load(settings, reading))
    stand_ins, news = earlier_splits.upgrade(
        root, source, lambda earlier: source_of(load(_checked(earlier, root)))
    )
    first = first_split(source, root, stand_ins)
    cache.key, cache.split = key, replace(first, news=news + first.news)
    return cache.split


def source_of(loaded: Loaded) -> Source:
    """The loaded rows, with what their modality can tell the split about them."""
    encoder, rows = encoder_class(loaded.settings.modality), loaded.rows
    return Source(
        loaded, lambda: encoder.appearance(rows, loaded.settings), lambda: encoder.split_keys(rows)
    )


def _batch_size(rows: int) -> int:
    size = 2 ** round(math.log2(rows / UPDATES_AN_EPOCH))
    return int(np.clip(size, SMALLEST_BATCH, LARGEST_BATCH))
