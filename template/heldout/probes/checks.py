"""What is wrong with the data and its split, found before training. No test label is read."""

from collections.abc import Iterator

import numpy as np

from heldout.data.prepare import Prepared
from heldout.probes.contamination import split_findings
from heldout.probes.copies import copies_across_splits
from heldout.probes.group_columns import undeclared_groups
from heldout.probes.probe import Leak, Probe
from heldout.probes.strongest_columns import known_columns, storage_leakage, strongest_columns
from heldout.probes.time_columns import undeclared_time
from heldout_callbacks import Finding
from heldout_callbacks.findings import quoted


def cheap_checks(prepared: Prepared) -> list[Finding]:
    """The part of the audit that `train` runs first."""
    found = [*copies_across_splits(prepared), *missing_classes(prepared)]
    if prepared.task.generative:
        found += split_findings(prepared)
    else:
        found += [leak.finding for leak in leaks(Probe.of(prepared))]
    return found


def leaks(probe: Probe, thorough: bool = False) -> Iterator[Leak]:
    """Look for leaks through columns, groups and time. With `thorough`, more columns are tried."""
    known_columns(probe)  # a misspelt name is refused, however few the rows
    if not probe.has_enough_rows:
        message = "there are too few rows or groups to look for a leak through a column."
        yield Leak(Finding("not-probed", "data", "note", "", message, ""))
        return
    yield from strongest_columns(probe)
    yield from storage_leakage(probe)
    splits, time = undeclared_groups(probe, thorough), None
    if not probe.prepared.settings.time:
        ids = [split.leak.finding.where for split in splits if not split.is_smooth]
        time = undeclared_time(probe, thorough, ids)
    for split in splits:
        if not (time and time.finding.where == split.leak.finding.where):
            yield split.leak
    if time:
        yield time


def missing_classes(prepared: Prepared) -> Iterator[Finding]:
    """Classes that only one of training and validation has."""
    task = prepared.task
    if not task.labels or not len(prepared.index("val")):
        return
    train, val = (
        y.any(0) if y.ndim == 2 else np.bincount(y, minlength=len(task.labels)) > 0
        for y in (prepared.targets[prepared.index(split)] for split in ("train", "val"))
    )
    fix = "collect more of them, or merge rare classes"
    names = [task.labels[label] for label in np.flatnonzero(val & ~train)]
    if names:
        message = f"no training row has {quoted(names)}, so those validation rows must fail."
        yield Finding("class-missing", "data", "warning", "train", message, fix)
    names = [task.labels[label] for label in np.flatnonzero(train & ~val)]
    if names:
        message = f"no validation row has {quoted(names)}, so the score says nothing of them."
        yield Finding("class-missing", "data", "note", "val", message, fix)
