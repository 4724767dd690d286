"""A loader's rows as one side of a split, and the findings that two sides give."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from heldout_callbacks._internal.loaders import can_reread, each_loader, rereading
from heldout_callbacks.findings import Finding, Reporter
from heldout_callbacks.leakage import compare, coverage
from heldout_callbacks.leakage.duplicates import TOLERATED
from heldout_callbacks.leakage.recorder import SAMPLE_VALUES, Seen, Split, join
from heldout_callbacks.leakage.windows import slides

STORED_ROWS = 2048


@dataclass
class Side:
    name: str  # such as "val", or "val.1" for a second loader
    split: Split  # over all ranks
    selections: list[coverage.Selection] = field(default_factory=list)
    shards: list[Split] = field(default_factory=list)  # rank by rank
    sampled: bool = False  # dealt to the ranks by a sampler, unlike a stream

    @classmethod
    def of(cls, name: str, shards: list[Split], loader: Any) -> Self:
        return cls(
            name, join(shards), coverage.selections(loader), shards, coverage.rows_in(loader) > 0
        )

    def stored(self) -> dict[str, Any]:
        """Enough for a checkpoint to recognize some of these rows, and nothing of their values."""
        hashes = {
            name: torch.from_numpy(values[:STORED_ROWS].view(np.int64).copy())
            for name, values in self.split.hashes.items()
        }
        return {"name": self.name, "total": self.split.total, "hashes": hashes}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> Self:
        hashes = {k: v.cpu().numpy().view(np.uint64) for k, v in state["hashes"].items()}
        return cls(state["name"], Split(hashes, total=state["total"]))

    def share_in(self, other: "Side") -> float:
        """The share of these rows that the other side has too: by number, or else by content."""
        if shared := coverage.shared_rows(self.selections, other.selections):
            share = shared / sum(len(selection.rows) for selection in self.selections)
            if share > TOLERATED:
                return share
        return compare.copied_share(self.split, other.split)


def split_of(seen: Seen, loader: Any, limited: bool, name: str, reporter: Reporter) -> Split:
    """What this rank saw of a loader. It never fails, since the other ranks wait for it."""
    with reporter.attempt(f"leakage:{name}"):
        size = getattr(loader, "batch_size", None)
        if not seen.rows:
            reporter.skip(f"leakage:{name}", "no batch with tensors, arrays or strings was seen")
        elif seen.first_rows > size if size else name == "train" and seen.batches == 1:
            # As with a graph, which goes whole into every split with a mask for each.
            reporter.skip(f"leakage:{name}", "the rows of a batch need not be separate examples")
        else:
            total = coverage.rows_in(loader)
            return seen.split(total, seen.rows == total if total else not limited)
    return Split({})


def validation_findings(train: Side, vals: list[Side]) -> Iterator[Finding]:
    shares = [val.share_in(train) for val in vals]
    for val, share in zip(vals, shares, strict=True):
        if share > 0.9 and min(shares) == 0:
            continue  # training rows scored on purpose, beside a real validation set
        if share and _only_across_ranks(val, train):
            yield ranks_differ()
        elif share:
            message = (
                f"{share:.0%} of the validation rows are also training rows, "
                "so the validation score is partly a training score."
            )
            fix = "remove copies before splitting, and oversample only after it"
            yield Finding("validation-in-training", "leakage", "error", val.name, message, fix)
        elif finding := compare.kinship(val.split, train.split, val.name):
            yield finding


def _only_across_ranks(val: Side, train: Side) -> bool:
    pairs = list(zip(val.shards, train.shards, strict=False))
    by_number = coverage.shared_rows(val.selections, train.selections)
    return len(pairs) > 1 and not by_number and not any(compare.copied_share(*p) for p in pairs)


def ranks_differ() -> Finding:
    message = "the processes drew different splits, so each trains on the others' held-out rows."
    fix = "give the split a generator with a fixed seed"
    return Finding("ranks-split-differently", "leakage", "error", "", message, fix)


def test_overlaps(test: Side, train: Side | None, vals: list[Side]) -> Iterator[Finding]:
    fix = "keep the splits apart, and seed the split: setup() runs again before testing"
    uses = [("training", train), *(("validation", val) for val in vals)]
    for use, side in uses:
        if side and (share := test.share_in(side)):
            message = f"{share:.0%} of the test rows were used in {use}, so they are not new data."
            yield Finding(f"test-in-{use}", "test_set", "error", test.name, message, fix)


def redrawn(earlier: Side, val: Side) -> Iterator[Finding]:
    if share := val.share_in(earlier):
        message = (
            f"these weights were trained on {share:.0%} of the validation rows in an earlier fit."
        )
        fix = "seed the split, or start each fold from new weights"
        yield Finding("split-redrawn", "test_set", "warning", val.name, message, fix)


def repeats(held: list[Side], train: Side | None) -> Iterator[Finding]:
    fix = "oversample training rows only, and give each worker and rank its own part of a stream"
    for side in held:
        # A sampler's padding repeats rows across ranks, and is a finding of its own.
        split = side.shards[0] if side.sampled else side.split
        if share := compare.repeated_share(split, train.split if train else Split({})):
            message = f"{share:.0%} of the rows repeat an earlier one, and so count twice."
            yield Finding("rows-counted-twice", "test_set", "warning", side.name, message, fix)


def changes(first: Split, again: Split, where: str) -> Iterator[Finding]:
    """`again` is the start of another pass over rows that should all be in `first`."""
    names = [name for name in first.inputs if name in again.hashes]
    if not names:
        return
    share = 1 - np.isin(again.identity(names), first.identity(names)).mean()
    if share > 2 * TOLERATED:
        message = (
            f"{share:.0%} of the rows came out differently when read again, "
            "so scores are noisy and cannot be compared."
        )
        fix = "augment training rows only, and seed whatever is drawn for evaluation"
        yield Finding("evaluation-inputs-change", "test_set", "warning", where, message, fix)


def preprocessing(sides: list[Side], reporter: Reporter) -> Iterator[Finding]:
    """The training side comes first. Only whole splits can show what a scaler was fitted on."""
    candidates = []
    sides = [sides[0], *(side for side in sides[1:] if not side.share_in(sides[0]))]
    splits = [side.split for side in sides]
    if all(split.whole and len(split.sampled) == len(split) for split in splits):
        for name in splits[0].inputs:
            arrays = [split.sample[name] for split in splits if name in split.sample]
            if len({array.shape[1:] for array in arrays}) == 1 and arrays[0].dtype.kind == "f":
                candidates.append(arrays)
                if slides(arrays[0]):
                    candidates.append(compare.series_of(splits))
        checked = True
    else:
        checked = False
    if stored := coverage.stored_inputs([side.selections for side in sides], SAMPLE_VALUES):
        if not checked or len(stored) > len(sides):
            candidates.append(stored)
    elif not checked:
        reporter.skip("scaler-saw-held-out", "the splits were not seen whole")
    for train, *held in candidates:
        if finding := compare.preprocessing(train, held):
            yield finding
            return


def rereads_alike(loader: Any, first: Split, sanity: bool) -> bool:
    """Whether another pass can be expected to start with rows of the first one."""
    if coverage.rows_in(loader):
        if coverage.in_fixed_order(loader):
            return True
    elif sanity:
        return False  # which may have used up the start of a stream
    return first.whole and first.even and not coverage.is_sharded(loader)


def reread_changes(loader: Any, where: str) -> Iterator[Finding]:
    """A test set is read only once, so read its first rows twice more."""
    if loader.batch_size and (rows := coverage.first_rows(loader, 16)):
        passes = [Seen(), Seen()]
        with rereading(loader, [rows, rows]) as batches:
            for seen, batch in zip(passes, batches, strict=True):
                seen.add(batch)
        yield from changes(passes[0].split(), passes[1].split(), where)


def validating_on_test(owner: Any, vals: list[Side]) -> Iterator[Finding]:
    """`owner` is the data module, or else the model."""
    try:
        with isolate_rng(include_cuda=torch.cuda.is_initialized()):
            loaders = each_loader(owner.test_dataloader())
    except Exception:
        return  # there is none, or not before setup("test")
    for loader in filter(can_reread, loaders):
        seen = Seen()
        with rereading(loader) as batches:
            for batch in itertools.islice(batches, 8):
                seen.add(batch)
        test = Side.of("test", [seen.split()], loader)
        for val in vals:
            if test.share_in(val) > 0.5 / len(val.shards or [val]):
                message = "validate() was given the test rows: a look that no ledger records."
                fix = "score the test set with trainer.test, once"
                yield Finding("test-in-validation", "test_set", "warning", val.name, message, fix)
