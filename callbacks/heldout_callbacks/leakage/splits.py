"""One loader's rows over all ranks, and the findings that such splits give beside each other."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from heldout_callbacks.arrays import evenly
from heldout_callbacks.findings import Finding, Reporter
from heldout_callbacks.leakage import compare, labels, ranks
from heldout_callbacks.leakage.duplicates import (
    FEWEST_ROWS,
    TOLERATED,
    duplicate_fraction,
    find_repeats,
)
from heldout_callbacks.leakage.preprocessing import find_preprocessing_leak
from heldout_callbacks.leakage.recorder import (
    WIDEST,
    Record,
    Recorder,
    is_row_number,
    join,
)
from heldout_callbacks.leakage.usage import Usage
from heldout_callbacks.observe import samplers
from heldout_callbacks.observe.batches import fields_of_items
from heldout_callbacks.observe.loaders import can_reread, rereading
from heldout_callbacks.observe.run import Pass

MOSTLY = 0.9  # of a split's rows: the rest may be a last batch that one loader drops
MOST_ITEMS = 2048  # that are read from a dataset whose batches cannot be taken apart


@dataclass(eq=False)
class Split:
    name: str  # such as "val", or "val.1" for a second loader
    record: Record  # over all ranks
    selections: list[samplers.Selection] = field(default_factory=list)
    shards: list[Record] = field(default_factory=list)  # rank by rank
    sampled: bool = False  # assigned to the ranks by a sampler, unlike a stream

    own: Record = field(default_factory=lambda: Record({}))  # this rank's part
    passes: int = 1  # that were recorded
    passed: bool = False  # whether its loader was an argument of `trainer.test`

    @classmethod
    def of(cls, name: str, own: Record, shards: list[Record], loader: Any) -> Self:
        sampled = samplers.rows_in(loader) > 0
        return cls(name, join(shards), samplers.selections(loader), shards, sampled, own)

    def fraction_in(self, other: "Split") -> float:
        """The fraction of these rows that the other split has too: by number, or by content."""
        shared = samplers.shared_rows(self.selections, other.selections)
        rows = sum(len(selection.rows) for selection in self.selections)
        if shared > TOLERATED * rows:
            return shared / rows
        return copied(self.record, other.record)

    def is_mostly_in(self, other: "Split") -> bool:
        """By what was seen of the other split, which may be only its start."""
        seen = len(other.record) / other.record.total if len(other.record) else 1
        same = samplers.same_rows(self.selections, other.selections)
        return same or self.fraction_in(other) > MOSTLY * seen


def copied(held: Record, other: Record) -> float:
    pair = compare.as_rows(held, other)
    return duplicate_fraction(*pair) if pair else 0.0


def record_of(recorder: Recorder, usage: Usage | None, source: Pass) -> Record | str:
    """What this rank saw of a loader, or the reason why it has no rows to show."""
    loader = source.loader
    size, total = getattr(loader, "batch_size", None), samplers.rows_in(loader)
    record = Record({})
    if recorder.rows and recorder.first_rows <= (size or recorder.first_rows):
        record = recorder.record(total, recorder.rows == total if total else source.complete)
    elif size and can_reread(loader):
        rows = samplers.sure_rows(loader)
        record = record if rows is None else _read_items(loader, rows)
    if record.total < FEWEST_ROWS:
        return "it has too few rows" if len(record) else "its batches show no rows"
    if record.inputs and all(is_row_number(record.sample[name]) for name in record.inputs):
        return "its batches hold only row numbers"
    record.in_order = not samplers.is_shuffled(loader)
    if usage is not None:
        record.usage, record.watched = usage, True
    return record


def _read_items(loader: Any, rows: np.ndarray) -> Record:
    recorder, chosen = Recorder(), rows[evenly(len(rows), MOST_ITEMS)].tolist()
    batches = [chosen[start : start + 64] for start in range(0, len(chosen), 64)]
    with rereading(loader, batches, functools.partial(fields_of_items, widest=WIDEST)) as items:
        for fields in items:
            recorder.add_fields(fields)
    return replace(recorder.record(len(rows), len(chosen) == len(rows)), batches=np.zeros(0, int))


def training_findings(
    train: Split, vals: list[Split], accumulated: int, resampled: bool
) -> Iterator[Finding | None]:
    record = train.record
    yield from compare.target_in_inputs(record)
    if record.labels is not None and len(record.batches):
        yield labels.find_unmixed_batches(record.labels, record.batches // accumulated)
    if not resampled:
        yield from ranks.judge_shards(train.shards)
    yield from unlike_training(train, vals)


def unlike_training(train: Split, held: list[Split]) -> Iterator[Finding | None]:
    for split in held[:1]:  # further loaders are often meant to be unlike training
        yield from compare.scale_mismatches(split.record, train.record, split.name)
        yield compare.label_faults(split.record, train.record, split.name)


def repeats(held: list[Split], train: Split | None) -> Iterator[Finding | None]:
    for split in held:
        # A sampler's padding repeats rows across ranks, and is a finding of its own.
        record = split.shards[0] if split.sampled else split.record
        other = train.record if train and train.record.sample else None
        pair = compare.as_rows(record, other or record, split.name)
        if pair:
            rows = replace(pair[0], hashes=record.identity(list(record.hashes)))
            yield find_repeats(rows, pair[1] if other else None)


def preprocessing(splits: list[Split], reporter: Reporter) -> Iterator[Finding | None]:
    """The training split comes first. Only whole splits can show what a scaler was fitted on."""
    splits = [splits[0], *(split for split in splits[1:] if not split.fraction_in(splits[0]))]
    records = [split.record for split in splits]
    if not all(r.whole and len(r.sampled) == len(r) and not r.flattened for r in records):
        reporter.skip("scaler-saw-held-out", "the splits were not seen whole")
        return
    for name in records[0].inputs:
        arrays = [record.sample[name] for record in records if name in record.sample]
        if len({array.shape[1:] for array in arrays}) == 1 and arrays[0].dtype.kind == "f":
            yield find_preprocessing_leak(arrays[0], arrays[1:])
