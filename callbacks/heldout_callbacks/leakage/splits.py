"""One loader's rows over all ranks, and the findings that such splits give beside each other."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from heldout_callbacks.arrays import evenly
from heldout_callbacks.findings import Finding, Reporter
from heldout_callbacks.leakage import compare, coverage, labels, ranks
from heldout_callbacks.leakage.duplicates import (
    FEWEST_ROWS,
    TOLERATED,
    duplicate_fraction,
    find_repeats,
    overlap_finding,
)
from heldout_callbacks.leakage.preprocessing import find_preprocessing_leak
from heldout_callbacks.leakage.reads import Reads, Usage
from heldout_callbacks.leakage.recorder import (
    SAMPLE_VALUES,
    WIDEST,
    Record,
    Recorder,
    is_row_number,
    join,
)
from heldout_callbacks.leakage.rows import split_name
from heldout_callbacks.leakage.windows import slides
from heldout_callbacks.observe.batches import fields_of_items
from heldout_callbacks.observe.loaders import can_reread, each_loader, rereading

MOST_ITEMS = 2048  # that are read from a dataset whose batches cannot be taken apart


@dataclass
class Split:
    name: str  # such as "val", or "val.1" for a second loader
    record: Record  # over all ranks
    selections: list[coverage.Selection] = field(default_factory=list)
    shards: list[Record] = field(default_factory=list)  # rank by rank
    sampled: bool = False  # assigned to the ranks by a sampler, unlike a stream

    @classmethod
    def of(cls, name: str, shards: list[Record], loader: Any) -> Self:
        sampled = coverage.rows_in(loader) > 0
        return cls(name, join(shards), coverage.selections(loader), shards, sampled)

    def fraction_in(self, other: "Split") -> float:
        """The fraction of these rows that the other split has too: by number, or by content."""
        if shared := coverage.shared_rows(self.selections, other.selections):
            fraction = shared / sum(len(selection.rows) for selection in self.selections)
            if fraction > TOLERATED:
                return fraction
        return _copied(self.record, other.record)


def _copied(held: Record, other: Record) -> float:
    pair = compare.as_rows(held, other)
    return duplicate_fraction(*pair) if pair else 0.0


def record_of(recorder: Recorder, reads: Reads | None, loader: Any, limited: bool) -> Record | str:
    """What this rank saw of a loader, or the reason why it has no rows to show."""
    size, total = getattr(loader, "batch_size", None), coverage.rows_in(loader)
    if recorder.rows and recorder.first_rows <= (size or recorder.first_rows):
        record = recorder.record(total, recorder.rows == total if total else not limited)
    elif size and can_reread(loader) and (rows := coverage.sure_rows(loader)) is not None:
        record = _read_items(loader, rows)
    else:
        record = Record({})
    if record.total < FEWEST_ROWS:
        return "it has too few rows" if len(record) else "its batches show no rows"
    if record.inputs and all(is_row_number(record.sample[name]) for name in record.inputs):
        return "its batches hold only row numbers"
    record.in_order = not coverage.is_shuffled(loader)
    if reads and reads.calls:
        record.usage, record.watched = reads.usage, True
    return record


def _read_items(loader: Any, rows: np.ndarray) -> Record:
    recorder, chosen = Recorder(), rows[evenly(len(rows), MOST_ITEMS)].tolist()
    batches = [chosen[start : start + 64] for start in range(0, len(chosen), 64)]
    with rereading(loader, batches, functools.partial(fields_of_items, widest=WIDEST)) as items:
        for fields in items:
            recorder.add_fields(fields)
    return replace(recorder.record(len(rows), len(chosen) == len(rows)), batches=np.zeros(0, int))


def overlaps(held: Split, other: Split, reporter: Reporter) -> Finding | None:
    """An error only if the shared rows are surely what is scored."""
    if not (fraction := held.fraction_in(other)):
        return None
    finding, usage = overlap_finding(held.name, other.name, fraction), held.record.usage
    if not usage.cuts_otherwise(other.record.usage):
        hidden = bool(held.shards) and not held.record.watched and fraction > 0.5
        return replace(finding, severity="warning") if hidden else finding
    if fraction <= 0.5:
        return replace(finding, severity="warning")
    if twice := scored_twice(usage, other.record.usage, finding, same_rows=True):
        return twice
    reason = (
        f"{split_name(held.name)} and {split_name(other.name)} load the same rows, and the "
        "steps cut or mask them differently"
    )
    reporter.skip(finding.check, reason)
    return None


def scored_twice(held: Usage, other: Usage, overlap: Finding, same_rows: bool) -> Finding | None:
    """For steps that each pick their own part of the same series or graph."""
    if (fraction := held.fraction_scored_by(other, same_rows)) < 0.1:
        return None
    message = (
        f"both steps are given the same data, and {fraction:.0%} of the values that this one "
        "scores are in the other's loss too, so its score is inflated."
    )
    fix = "give each step a cut or mask that leaves out the other's targets"
    return replace(overlap, severity="warning", message=message, fix=fix)


def validation_findings(
    train: Split, vals: list[Split], reporter: Reporter
) -> Iterator[Finding | None]:
    fractions = [val.fraction_in(train) for val in vals]
    for val, fraction in zip(vals, fractions, strict=True):
        if fraction > 0.9 and min(fractions) == 0:
            continue  # training rows scored on purpose, beside a real validation set
        if fraction and _only_across_ranks(val, train):
            yield ranks.different_splits()
        elif fraction:
            yield overlaps(val, train, reporter)
        else:
            yield compare.dependence(val.record, train.record, val.name)


def _only_across_ranks(val: Split, train: Split) -> bool:
    pairs = list(zip(val.shards, train.shards, strict=False))
    by_number = coverage.shared_rows(val.selections, train.selections)
    return len(pairs) > 1 and not by_number and not any(_copied(*pair) for pair in pairs)


def training_findings(
    train: Split, vals: list[Split], accumulated: int, resampled: bool
) -> Iterator[Finding | None]:
    record = train.record
    yield from compare.target_in_inputs(record)
    if record.labels is not None and len(record.batches):
        yield labels.find_unmixed_batches(record.labels, record.batches // accumulated)
    if not resampled:
        yield from ranks.judge_shards(train.shards)
    yield from unlike_training(train, vals, resampled)


def unlike_training(train: Split, held: list[Split], resampled: bool) -> Iterator[Finding | None]:
    for split in held[:1]:  # further loaders are often meant to be unlike training
        yield from compare.scale_mismatches(split.record, train.record, split.name)
        yield compare.label_faults(split.record, train.record, split.name, resampled)


def redrawn(earlier: Split, val: Split) -> Iterator[Finding]:
    if fraction := val.fraction_in(earlier):
        message = f"an earlier fit trained these weights on {fraction:.0%} of the validation rows."
        fix = "seed the split, or start each fold from new weights"
        yield Finding("split-redrawn", "test_set", "warning", val.name, message, fix)


def repeats(held: list[Split], train: Split | None) -> Iterator[Finding | None]:
    for split in held:
        # A sampler's padding repeats rows across ranks, and is a finding of its own.
        record = split.shards[0] if split.sampled else split.record
        other = train.record if train and train.record.sample else None
        if pair := compare.as_rows(record, other or record, split.name):
            rows = replace(pair[0], hashes=record.identity(list(record.hashes)))
            yield find_repeats(rows, pair[1] if other else None)


def preprocessing(splits: list[Split], reporter: Reporter) -> Iterator[Finding | None]:
    """The training split comes first. Only whole splits can show what a scaler was fitted on."""
    candidates = []
    splits = [splits[0], *(split for split in splits[1:] if not split.fraction_in(splits[0]))]
    records = [split.record for split in splits]
    whole = all(r.whole and len(r.sampled) == len(r) and not r.flattened for r in records)
    for name in records[0].inputs if whole else ():
        arrays = [record.sample[name] for record in records if name in record.sample]
        if len({array.shape[1:] for array in arrays}) == 1 and arrays[0].dtype.kind == "f":
            candidates.append(arrays)
            if slides(arrays[0]):
                candidates.append(compare.series_of(records))
    if stored := coverage.stored_inputs([split.selections for split in splits], SAMPLE_VALUES):
        if not whole or len(stored) > len(splits):
            candidates.append(stored)
    elif not whole:
        reporter.skip("scaler-saw-held-out", "the splits were not seen whole")
    found = (find_preprocessing_leak(train, held) for train, *held in candidates)
    yield next(filter(None, found), None)


def validating_on_test(owner: Any, vals: list[Split]) -> Iterator[Finding]:
    """`owner` is the data module, or else the model."""
    try:
        with isolate_rng(include_cuda=torch.cuda.is_initialized()):
            loaders = each_loader(owner.test_dataloader())
    except Exception:
        return  # there is none, or not before setup("test")
    for loader in filter(can_reread, loaders):
        recorder = Recorder()
        with rereading(loader) as batches:
            for batch in itertools.islice(batches, 8):
                recorder.add(batch)
        test = Split.of("test", [recorder.record()], loader)
        for val in vals:
            if not val.record.usage.cuts and test.fraction_in(val) > 0.5 / len(val.shards or [val]):
                message = "validate() was given the test rows: a look that no ledger records."
                fix = "score the test set with trainer.test, once"
                yield Finding("test-in-validation", "test_set", "warning", val.name, message, fix)
