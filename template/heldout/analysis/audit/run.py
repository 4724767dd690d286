"""`heldout audit`: what is wrong with the data and its split, found without training a network."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow.compute as pc

from heldout.analysis.audit.repeats import conflicts, near_duplicates
from heldout.analysis.audit.split_shift import shift, swapped_labels
from heldout.config.schema import Recipe
from heldout.data.prepare import Prepared, prepare
from heldout.data.schema import describe
from heldout.data.split.hashing import count_distinct, hash_column
from heldout.errors import UserError
from heldout.files import Place
from heldout.probes import contamination
from heldout.probes.checks import leaks, missing_classes
from heldout.probes.copies import Copies, copies_across_splits
from heldout.probes.probe import Leak, Probe
from heldout_callbacks import Finding
from heldout_callbacks.findings import SEVERITIES, quoted
from heldout_callbacks.leakage.rows import SPLIT_NAMES
from heldout_callbacks.ledger import project_root


class Audit(list[Finding]):
    """What `heldout.audit` returns: a list of the findings, the gravest first.

    Args:
        findings: Those that the recipe does not waive.
        columns: How each column was read, with an example cell as typed and as read.
        overlaps: If a benchmark was given, each of its rows that overlaps a row of the source.

    Example:
        for finding in heldout.audit("digits"):
            print(finding.check, finding.message)
    """

    def __init__(
        self,
        findings: Iterable[Finding],
        columns: Iterable[dict[str, str]] = (),
        overlaps: list[dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(findings)
        self.columns, self.overlaps = list(columns), overlaps

    def to_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"findings": [asdict(finding) for finding in self]}
        found["columns"] = self.columns
        if self.overlaps is not None:
            found["overlaps"] = self.overlaps
        return found

    def __str__(self) -> str:
        lines = [describe.table_text(self.columns), ""] if self.columns else []
        lines += [
            f"row {each['row']}: {each['text']!r}\n  shares {each['share']:.0%} with row "
            f"{each['training_row']} of {each['source']}: {each['training_text']!r}"
            for each in self.overlaps or []
        ]
        lines += map(str, self)
        if all(finding.severity == "note" for finding in self):
            lines.append("No errors or warnings." if self else "No findings.")
        return "\n".join(lines)


def audit(recipe: Recipe, against: Place | None = None) -> Audit:
    """Examine a recipe's data, and look in it for the rows of the benchmark file `against`."""
    if recipe.datamodule is not None:
        if against is not None:
            raise UserError("--against cannot read a data module.\n  Give the rows as data.source.")
        message = "a data module's rows cannot be audited; the guards check them during training."
        return Audit([Finding("not-audited", "data", "note", "", message, "")])
    prepared = prepare(recipe.data, project_root())
    overlaps = None
    found: list[Finding] = []
    if against is not None:
        overlaps, found = contamination.against(prepared, against)
    found = [finding for finding in found if not finding.waived_by(recipe.allow)]
    found += [leak.finding for leak in examine(prepared, recipe.allow)]
    found.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    return Audit(found, describe.table(prepared.loaded, prepared.index("train")), overlaps)


def examine(prepared: Prepared, allow: list[str]) -> list[Leak]:
    """Each finding that is not waived, with its remedy and size if it has them, gravest first."""
    copies = Copies(prepared)
    found = [*prepared.findings, *copies_across_splits(prepared), *missing_classes(prepared)]
    found += [*_missing_subgroups(prepared), *_constant_columns(prepared)]
    found += contamination.split_findings(prepared)
    measured = list(shift(prepared))
    if not prepared.task.generative:  # a response is no target for the reference model
        probe = Probe.of(prepared)
        measured += [*leaks(probe, thorough=True), *near_duplicates(copies)]
        found += conflicts(copies)
        if probe.has_enough_rows:
            found += swapped_labels(probe)
    once: dict[str, Leak] = {}
    for leak in sorted([*measured, *map(Leak, found)], key=_gravity):
        if not leak.finding.waived_by(allow):
            once.setdefault(leak.finding.waiver, leak)
    return list(once.values())


def _gravity(leak: Leak) -> tuple[int, float]:
    return SEVERITIES.index(leak.finding.severity), -leak.size.value if leak.size else 0.0


def _missing_subgroups(prepared: Prepared) -> Iterator[Finding]:
    for name in prepared.settings.subgroups:
        column = prepared.rows.table[name]
        splits = [split for split in SPLIT_NAMES if len(prepared.index(split))]
        present = {s: set(pc.unique(column.take(prepared.index(s))).to_pylist()) for s in splits}
        for split, values in present.items():
            absent = sorted(map(str, set().union(*present.values()) - values))
            if absent:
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
