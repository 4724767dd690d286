"""`heldout audit`: what is wrong with the data and its split, found without training a network."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from heldout.analysis.audit.repeats import conflicts, near_duplicates
from heldout.analysis.audit.shift import shift, swapped_labels
from heldout.config.schema import Recipe
from heldout.data.prepare import Prepared, prepare
from heldout.data.split.hashing import count_distinct, hash_column
from heldout.probes.checks import leaks, missing_classes
from heldout.probes.copies import Copies
from heldout.probes.reference_model import Leak, Probe
from heldout_callbacks import Finding
from heldout_callbacks.findings import SEVERITIES, quoted
from heldout_callbacks.leakage.rows import SPLIT_NAMES
from heldout_callbacks.ledger import project_root


def audit(recipe: Recipe) -> list[Finding]:
    """The findings that are not waived, the gravest first."""
    if recipe.datamodule is not None:
        message = "a data module's rows cannot be audited; the guards check them during training."
        return [Finding("not-audited", "data", "note", "", message, "")]
    return [each.finding for each in examine(prepare(recipe.data, project_root()), recipe.allow)]


def examine(prepared: Prepared, allow: list[str]) -> list[Leak]:
    """The same, each with its remedy and size where it has them."""
    probe, copies = Probe.of(prepared), Copies(prepared)
    found = [*prepared.findings, *conflicts(copies), *missing_classes(prepared)]
    found += [*_missing_subgroups(prepared), *_constant_columns(prepared)]
    measured = [*leaks(probe, thorough=True), *near_duplicates(copies)]
    if probe.has_enough_rows:
        found += swapped_labels(probe)
        measured += shift(prepared)
    else:
        message = "there are too few rows to look for shift, or for a leak through a column."
        found.append(Finding("not-probed", "data", "note", "", message, ""))
    measured += map(Leak, found)
    once: dict[str, Leak] = {}
    for each in sorted(measured, key=lambda e: (SEVERITIES.index(e.finding.severity), -e.size)):
        if not each.finding.waived_by(allow):
            once.setdefault(each.finding.waiver, each)
    return list(once.values())


def _missing_subgroups(prepared: Prepared) -> Iterator[Finding]:
    for name in prepared.settings.subgroups:
        column = prepared.rows.table[name]
        splits = [split for split in SPLIT_NAMES if len(prepared.index(split))]
        present = {s: set(pc.unique(column.take(prepared.index(s))).to_pylist()) for s in splits}
        for split, values in present.items():
            if absent := sorted(map(str, set().union(*present.values()) - values)):
                message = f"no {SPLIT_NAMES[split]} row has {quoted(absent)}."
                fix = "collect more such rows, or claim nothing for them"
                where = f"{name}.{split}"
                yield Finding("subgroup-missing", "data", "warning", where, message, fix)


def _constant_columns(prepared: Prepared) -> Iterator[Finding]:
    in_training = np.zeros(len(prepared.targets), bool)
    in_training[prepared.index("train")] = True
    constant = []
    for name in prepared.rows.features:
        column = prepared.loaded.contents[name].filter(in_training)
        if all(count_distinct(hash_column(part)) == 1 for part in (column[:100], column)):
            constant.append(name)
    if constant:
        message = f"every training row has the same value in {quoted(constant)}."
        yield Finding("constant-column", "data", "note", "", message, "")
