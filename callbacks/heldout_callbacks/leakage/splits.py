"""One loader's rows over all ranks, and how many of them another loader has too."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from heldout_callbacks.arrays import evenly, is_measured
from heldout_callbacks.findings import Finding
from heldout_callbacks.leakage import duplicates
from heldout_callbacks.leakage.recorder import WIDEST, Record, Recorder, is_row_number, join, stack
from heldout_callbacks.leakage.rows import Rows
from heldout_callbacks.observe import samplers
from heldout_callbacks.observe.batches import fields_of_items
from heldout_callbacks.observe.loaders import rereading
from heldout_callbacks.observe.run import Pass

MOSTLY = 0.9  # this share counts as a whole split, since one loader may drop its last batch
MOST_ITEMS = 2048  # the most items read from a dataset whose batches cannot be split into rows


@dataclass(eq=False)
class Split:
    name: str  # such as "val", or "val.1" for a second loader
    record: Record  # over all ranks
    selections: list[samplers.Selection] = field(default_factory=list)  # the rows' dataset indices
    shards: list[Record] = field(default_factory=list)  # rank by rank
    sampled: bool = False  # assigned to the ranks by a sampler, unlike a stream
    own: Record = field(default_factory=lambda: Record({}))  # this rank's part
    passes: int = 1  # how many passes over the loader were recorded

    @classmethod
    def of(cls, name: str, own: Record, shards: list[Record], loader: Any) -> Self:
        sampled = samplers.rows_in(loader) > 0
        return cls(name, join(shards), samplers.selections(loader), shards, sampled, own)

    def fraction_in(self, other: "Split") -> float:
        """The fraction of these rows that the other split has too, by index or by content."""
        shared = samplers.shared_rows(self.selections, other.selections)
        rows = sum(len(selection.rows) for selection in self.selections)
        if shared > duplicates.TOLERATED * rows:
            return shared / rows
        return copied(self.record, other.record)

    def is_mostly_in(self, other: "Split") -> bool:
        """Whether nearly all these rows are in the other split, allowing for its unseen part."""
        seen = len(other.record) / other.record.total if len(other.record) else 1
        same = samplers.same_rows(self.selections, other.selections)
        return same or self.fraction_in(other) > MOSTLY * seen


def copied(held: Record, other: Record) -> float:
    """The fraction of `held` that `other` has too, by content and beyond chance."""
    pair = _as_rows(held, other)
    return duplicates.duplicate_fraction(*pair) if pair else 0.0


def find_repeats(split: Split, train: Split | None) -> Finding | None:
    """Rows that a held-out split has twice. The training rows sharpen the estimate of chance."""
    # A sampler's padding repeats rows across ranks, and is a finding of its own.
    record = split.shards[0] if split.sampled else split.record
    other = train.record if train and train.record.sample else None
    pair = _as_rows(record, other or record)
    if not pair:
        return None
    rows = replace(pair[0], name=split.name, hashes=record.identity(list(record.hashes)))
    return duplicates.find_repeats(rows, pair[1] if other else None)


def paired_fields(held: Record, other: Record) -> tuple[list[str], list[str]]:
    """The fields to compare in each record: those in common, or else each one's widest input."""
    if held.inputs and held.inputs[0] in other.hashes:
        names = [name for name in held.content if name in other.hashes.keys() - held.drawn_anew]
        return names, names
    return held.inputs[:1], other.inputs[:1]


def _as_rows(held: Record, other: Record) -> tuple[Rows, Rows] | None:
    """Both records as the functions on duplicates take them, if they have a field in common."""
    ours, theirs = paired_fields(held, other)
    if not ours or not theirs:
        return None
    hashes, known = held.identity(ours), other.identity(theirs)
    if duplicates.shared_beyond_repeats(hashes, known):  # then no model of chance is needed
        return Rows("val", hashes, total=held.total), Rows("train", known, total=other.total)
    blocks = [
        stack([held.sample[name], other.sample.get(twin, held.sample[name][:0])])
        for name, twin in zip(ours, theirs, strict=True)
        if name in held.inputs or held.drawn_anew
    ]
    kind = np.float32 if any(map(is_measured, blocks)) else np.int64
    both = np.concatenate([block.reshape(len(block), -1).astype(kind) for block in blocks], axis=1)
    values, more = np.split(both, [len(held.sampled)])
    return (
        Rows("val", hashes, values, held.sampled, held.total, held.recombined),
        Rows("train", known, more, other.sampled, other.total),
    )


def read_split(name: str, loader: Any) -> Split | str:
    """Iterate over a loader outside any run. Return its rows, or the reason why it shows none."""
    recorder, source = Recorder(), Pass("eval", name, loader, number=0)
    for batch in loader:
        recorder.add(batch)
        if recorder.cut_short:
            break
    source.complete = not recorder.cut_short
    record = record_of(recorder, source)
    return record if isinstance(record, str) else Split.of(name, record, [record], loader)


def record_of(recorder: Recorder, source: Pass) -> Record | str:
    """What this rank saw of a loader, or the reason why it has no rows to show."""
    loader = source.loader
    size, total = getattr(loader, "batch_size", None), samplers.rows_in(loader)
    if recorder.rows and recorder.first_rows <= (size or recorder.first_rows):
        record = recorder.record(total, recorder.rows == total if total else source.complete)
    else:
        record = _read_items(loader)
    if record.total < duplicates.FEWEST_ROWS:
        return "it has too few rows" if len(record) else "its batches show no rows"
    if record.inputs and all(is_row_number(record.sample[name]) for name in record.inputs):
        return "its batches hold only row numbers"
    record.in_order = not samplers.is_shuffled(loader)
    if recorder.usage is not None:
        record.usage, record.watched = recorder.usage, True
    return record


def _read_items(loader: Any) -> Record:
    """A record from the dataset's own items, for a loader whose batches cannot be taken apart."""
    rows = samplers.readable_rows(loader)
    if not len(rows):
        return Record({})
    recorder, chosen = Recorder(), rows[evenly(len(rows), MOST_ITEMS)].tolist()
    batches = [chosen[start : start + 64] for start in range(0, len(chosen), 64)]
    with rereading(loader, batches, functools.partial(fields_of_items, widest=WIDEST)) as items:
        for fields in items:
            recorder.add_fields(fields)
    return replace(recorder.record(len(rows), len(chosen) == len(rows)), batches=np.zeros(0, int))
