"""How the validation rows differ from the training rows: in inputs, targets or swapped labels."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from heldout.data.prepare import Prepared
from heldout.data.split.hashing import sample
from heldout.probes.bins import Binned, bin_table, binned
from heldout.probes.probe import ROWS, Leak, Probe, development_rows
from heldout.probes.reference_model import ReferenceModel
from heldout.probes.slices import Drift, Scan
from heldout.runs.store.reference import compared_columns
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity, quoted
from heldout_callbacks.leakage.labels import find_swapped_labels

MEDIUM_EFFECT = 0.5  # Cohen's h for a share that goes from 50% to 74%
CHECKS = ("shift", "target-shift")


def shift(prepared: Prepared) -> Iterator[Leak]:
    """The columns, and the target, whose distribution differs beyond chance between the splits."""
    index, groups = development_rows(prepared)
    in_val = np.isin(index, prepared.index("val"))
    if not in_val.any():
        return
    chosen = np.concatenate([sample(np.flatnonzero(mask), ROWS) for mask in (~in_val, in_val)])
    index, groups, in_val = index[chosen], groups[chosen], in_val[chosen]

    def moved(columns: list[Binned]) -> list[Drift]:
        return [each for each in Scan(columns, groups).drift(in_val) if each.material]

    if not prepared.task.generative:
        for drift in moved(_targets(prepared, index))[:1]:
            yield Leak(_finding("target-shift", drift, ""))
    inputs = bin_table(compared_columns(prepared.encoder, prepared.rows, index))
    drifts = moved([column for column in inputs if column.name != prepared.settings.time])
    if drifts:
        names = [each.column for each in drifts if each.size > drifts[0].size / 2]
        others = f" They also differ in {quoted(names[1:])}." if names[1:] else ""
        can_drop = set(names) < set(prepared.rows.features)
        remedy = {"data.drop": [*prepared.settings.drop, *names]} if can_drop else {}
        yield Leak(_finding("shift", drifts[0], others), remedy)


def swapped_labels(probe: Probe) -> Iterator[Finding]:
    """Report classes that the reference model separates well, but that validation relabels."""
    prepared = probe.prepared
    in_val = np.isin(probe.index, prepared.index("val"))
    if probe.metric == "r2" or prepared.rows.given is None or not in_val.any():
        return
    x, _, categorical = probe.described
    labels = np.array(prepared.task.labels)[prepared.targets[probe.index]]
    # A quarter of the training rows is held out, to show which classes the model knows.
    checked = ~in_val & (np.cumsum(~in_val) % 4 == 0)
    taught = ~in_val & ~checked
    classes = labels[np.unique(probe.y, axis=0, return_index=True)[1]]
    model = ReferenceModel(categorical).fit(x[taught], labels[taught, None] == classes)
    guessed = classes[model.predict(x).argmax(1)]
    held, known = ((guessed[rows], labels[rows]) for rows in (in_val, checked))
    finding = find_swapped_labels(held, known)
    if finding:
        yield replace(finding, fix="give each class the same label in every file")


def _targets(prepared: Prepared, index: np.ndarray) -> list[Binned]:
    task, targets = prepared.task, prepared.targets[index]
    if task.kind == "multilabel":
        return [
            binned(label, each * 1.0) for label, each in zip(task.labels, targets.T, strict=True)
        ]
    values = np.array(task.labels)[targets] if task.labels else targets.astype(float)
    return [binned("the target", values)]


def _finding(check: str, drift: Drift, more: str) -> Finding:
    message = (
        f"{drift.condition} in {drift.after:.0%} of the validation rows, and in {drift.before:.0%} "
        f"of the training rows.{more}"
    )
    fix = "train on rows more like the validation rows; `heldout diagnose` measures the cost"
    severity: Severity = "warning" if drift.size >= MEDIUM_EFFECT else "note"
    return Finding(check, "data", severity, "", message, fix)
