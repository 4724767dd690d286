"""What is wrong with the data and its split, found before training. No test label is read."""

from collections.abc import Iterator

import numpy as np

from heldout.data.prepare import Prepared
from heldout.probes.copies import Copies
from heldout.probes.group_columns import plain_columns, undeclared_group
from heldout.probes.reference_model import Leak, Probe
from heldout.probes.target_leakage import storage_leakage, target_leakage
from heldout.probes.time_columns import time_columns, undeclared_time
from heldout_callbacks import Finding
from heldout_callbacks.findings import quoted


def cheap_checks(prepared: Prepared) -> list[Finding]:
    """The part of the audit that `train` runs first. A probe is fitted only for a suspect."""
    return [*(leak.finding for leak in leaks(Probe.of(prepared))), *missing_classes(prepared)]


def leaks(probe: Probe, thorough: bool = False) -> Iterator[Leak]:
    """What inflates the validation score. With `thorough`, categories are tried as groups too."""
    prepared, settings = probe.prepared, probe.prepared.settings
    # A random split keeps copies together, unless it is only `data.drop` that makes them alike.
    may_overlap = (
        prepared.rows.given is not None or settings.time or settings.drop or settings.group
    )
    if may_overlap and prepared.encoder.columnar:  # else the split has looked for them
        yield from map(Leak, Copies(prepared).across_splits())
    if not probe.has_enough_rows:
        return
    times = time_columns(probe, plain_columns(prepared))
    yield from target_leakage(probe)
    yield from storage_leakage(probe)
    yield from undeclared_group(probe, [*times, *filter(None, [settings.time])], thorough)
    if not settings.time:
        yield from undeclared_time(probe, times)


def missing_classes(prepared: Prepared) -> Iterator[Finding]:
    task = prepared.task
    if task.kind == "regression" or not len(prepared.index("val")):
        return
    train, val = (
        y.any(0) if y.ndim == 2 else np.bincount(y, minlength=len(task.labels)) > 0
        for y in (prepared.targets[prepared.index(split)] for split in ("train", "val"))
    )
    fix = "collect more of them, or merge rare classes"
    if names := [task.labels[label] for label in np.flatnonzero(val & ~train)]:
        message = f"no training row has {quoted(names)}, so those validation rows must fail."
        yield Finding("class-missing", "data", "warning", "train", message, fix)
    if names := [task.labels[label] for label in np.flatnonzero(train & ~val)]:
        message = f"no validation row has {quoted(names)}, so the score says nothing of them."
        yield Finding("class-missing", "data", "note", "val", message, fix)
