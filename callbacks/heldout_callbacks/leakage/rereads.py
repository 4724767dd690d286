"""Whether an evaluation loader gives the same rows each time that it is read."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from heldout_callbacks.arrays import among
from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.leakage.duplicates import TOLERATED
from heldout_callbacks.leakage.recorder import Record, Recorder
from heldout_callbacks.observe import samplers
from heldout_callbacks.observe.loaders import rereading


def changes(first: Record, again: Record, where: str, same_rows: bool) -> Iterator[Finding]:
    """Compare a loader's first pass with the start of another.

    Without `same_rows` the two may hold different rows, so a change counts only if another field
    identifies the rows and is unchanged. Given such a field, this also sets `first.drawn_anew`.
    """
    wide = [name for name in first.content if first.sample[name].ndim > 1]
    names = again.hashes.keys() & {*wide, *first.inputs}
    new = {name: 1 - among(again.hashes[name], first.hashes[name]).mean() for name in names}
    changed = {name for name in names if new[name] > 2 * TOLERATED}
    anchored = any(len(np.unique(first.hashes[k])) > 0.9 * len(first) for k in names - changed)
    if not changed.intersection(first.inputs) or not (same_rows or anchored):
        return
    first.drawn_anew = changed if anchored else set()
    # Negatives drawn beside a fixed row, or tokens masked for a language model, are the task.
    codes = {name: rows for name, rows in first.sample.items() if rows.dtype.kind == "i"}
    masked = any((rows.astype(int) == -100).mean() > 0.5 for rows in codes.values())
    is_task = changed <= codes.keys() and (anchored or masked)
    # So are several random views of each row, which a self-supervised loss compares.
    views = [first.sample[name] for name in changed if first.sample[name].dtype.kind == "f"]
    is_task |= len({view.shape for view in views}) < len(views)
    severity: Severity = "note" if is_task else "warning"
    message = (
        f"{max(new.values()):.0%} of the rows came out differently when read again, "
        "so scores are noisy and cannot be compared."
    )
    fix = "augment training rows only, and seed whatever is drawn for evaluation"
    yield finding("evaluation-inputs-change", severity, where, message, fix)


def starts_alike(loader: Any, first: Record, sanity: bool) -> bool:
    """Whether another pass can be expected to start with rows of the first one."""
    if samplers.rows_in(loader):
        if samplers.in_fixed_order(loader):
            return True
    elif sanity:
        return False  # the sanity check may have used up the start of a stream
    return first.whole and first.even and not samplers.is_sharded(loader)


def changes_ahead(loader: Any, where: str) -> Iterator[Finding]:
    """Read the first rows of a test set twice, since the test itself reads them only once."""
    rows = samplers.readable_rows(loader)
    if len(rows):
        passes = [Recorder(), Recorder()]
        with rereading(loader, [rows[:16].tolist()] * 2) as batches:
            for recorder, batch in zip(passes, batches, strict=True):
                recorder.add(batch)
        yield from changes(passes[0].record(), passes[1].record(), where, same_rows=True)
