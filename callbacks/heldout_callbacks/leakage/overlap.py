"""What it means when two splits share rows, which depends on what each was used for."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding, Reporter
from heldout_callbacks.leakage import ranks
from heldout_callbacks.leakage.duplicates import overlap_finding
from heldout_callbacks.leakage.groups import find_shared_groups
from heldout_callbacks.leakage.history import History
from heldout_callbacks.leakage.recorder import Record, Recorder
from heldout_callbacks.leakage.rows import split_name
from heldout_callbacks.leakage.splits import Split, copied, paired_fields
from heldout_callbacks.leakage.windows import find_overlapping_windows
from heldout_callbacks.observe.loaders import can_reread, each_loader, rereading, same_randomness
from heldout_callbacks.observe.run import Pass
from heldout_callbacks.observe.samplers import selections, shared_rows


def overlaps(held: Split, other: Split, reporter: Reporter) -> Finding | None:
    """The finding for shared rows. It is an error only if they are surely what is scored."""
    fraction = held.fraction_in(other)
    if not fraction:
        return None
    found, mostly = overlap_finding(held.name, other.name, fraction), 2 * fraction > 1
    if not held.record.usage.cuts_otherwise(other.record.usage):
        hidden = bool(held.shards) and not held.record.watched and mostly
        return replace(found, severity="warning") if hidden else found
    if not mostly:
        return replace(found, severity="warning")
    reason = (
        f"{split_name(held.name)} and {split_name(other.name)} load the same rows, and the "
        "steps cut or mask them differently"
    )
    reporter.skip(found.check, reason)
    return None


def dependence(held: Split, train: Split) -> Finding | None:
    """Held-out rows that are no copies of training rows, but not independent of them either."""
    ours, theirs = held.record, train.record
    if ours.flattened or not theirs.sample or not all(paired_fields(ours, theirs)):
        return None
    return find_overlapping_windows(ours, theirs, held.name) or find_shared_groups(ours, theirs)


def in_validation(train: Split, vals: list[Split], reporter: Reporter) -> Iterator[Finding | None]:
    """Judge Lightning's validation loaders against the training rows."""
    clean = [val for val in vals if not val.fraction_in(train)]
    for val in vals:
        if val in clean:
            yield dependence(val, train)
        elif clean and val.is_mostly_in(train):
            continue  # training rows scored on purpose, beside a real validation set
        elif _only_across_ranks(val, train):
            yield ranks.different_splits()
        else:
            yield overlaps(val, train, reporter)


def in_evaluation(train: Split, held: list[Split], reporter: Reporter) -> Iterator[Finding | None]:
    """Judge the loaders of a loop outside Lightning. Any may be meant to score training rows."""
    clean = [split for split in held if not split.fraction_in(train)]
    # A loader that is scored again and again needs a clean one beside it all along.
    beside = any(split.passes > 1 for split in clean)
    for split in held:
        if split in clean:
            yield dependence(split, train)
            continue
        found = overlaps(split, train, reporter)
        whole_data = split.record.total > train.record.total and train.is_mostly_in(split)
        on_purpose = split.is_mostly_in(train) and (beside or (bool(clean) and split.passes == 1))
        if found:
            yield replace(found, severity="note" if whole_data or on_purpose else "warning")


def _only_across_ranks(val: Split, train: Split) -> bool:
    pairs = list(zip(val.shards, train.shards, strict=False))
    by_number = shared_rows(val.selections, train.selections)
    return len(pairs) > 1 and not by_number and not any(copied(*pair) for pair in pairs)


def in_test(
    test: Split, history: History, reporter: Reporter, passed: bool = False
) -> Iterator[Finding | None]:
    """Judge a test loader against the fit's splits. `passed` means given to `trainer.test`."""
    for other in filter(None, [history.train, *history.vals]):
        found = overlaps(test, other, reporter)
        # Another copy of a whole split may be passed just to print that split's score.
        if found and passed and test.is_mostly_in(other) and other.is_mostly_in(test):
            found = replace(found, severity="warning")
        if found and other is not history.train and not history.selected:
            message = (
                f"{test.fraction_in(other):.0%} of the test rows are also validation rows. No "
                "monitor selected by them, so the test score holds unless you did."
            )
            found = replace(found, severity="note", message=message)
        yield found


def before_testing(source: Pass, history: History, reporter: Reporter) -> Iterator[Finding | None]:
    """Judge a test loader by its dataset indices alone, before the first test step."""
    test = Split(source.name, Record({}), selections(source.loader))
    # If all the rows are in both, the step may yet be seen to cut them by time.
    whole = history.train is not None and test.fraction_in(history.train) == 1
    if not whole and not any(val.record.usage.cuts for val in history.vals):
        yield from in_test(test, history, reporter)


def redrawn(earlier: Split, val: Split) -> Iterator[Finding]:
    fraction = val.fraction_in(earlier)
    if fraction:
        message = f"an earlier fit trained these weights on {fraction:.0%} of the validation rows."
        fix = "seed the split, or start each fold from new weights"
        yield finding("split-redrawn", "warning", val.name, message, fix)


def validating_on_test(owner: Any, vals: list[Split]) -> Iterator[Finding]:
    """Warn if `trainer.validate` got the test rows of `owner`, a data module or a model."""
    try:
        with same_randomness():
            loaders = each_loader(owner.test_dataloader())
    except Exception:
        return  # there is none, or not before setup("test")
    for loader in filter(can_reread, loaders):
        recorder = Recorder()
        with rereading(loader) as batches:
            for batch in itertools.islice(batches, 8):
                recorder.add(batch)
        test = Split.of("test", recorder.record(), [recorder.record()], loader)
        for val in vals:
            if not val.record.usage.cuts and 2 * test.fraction_in(val) * len(val.shards) > 1:
                message = "validate() was given the test rows: a look that no ledger records."
                fix = "score the test set with trainer.test, once"
                yield Finding("test-in-validation", "test_set", "warning", val.name, message, fix)
