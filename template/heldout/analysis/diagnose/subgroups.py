"""The baseline on each subgroup and class, against the rest of the held-out rows."""

from collections.abc import Iterator
from dataclasses import astuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.analysis.diagnose.evidence import Subgroup
from heldout.data.prepare import Prepared
from heldout.probes.probe import LARGE
from heldout.scoring.stats import Estimate, ratio

LEAST_ROWS = 8
MAX_LEVELS = 30  # in a column that is searched without being declared
TINY = 1e-12


def measure(
    prepared: Prepared, index: dict[str, np.ndarray], predictions: np.ndarray, groups: np.ndarray
) -> Iterator[Subgroup]:
    """`index` has the scored rows of each split. The others are for reserved and then validation.

    A higher error is no failure: where the classes are nearer even, any model errs more. So skill
    is measured within each subgroup, against that subgroup's own class frequencies or mean.
    """
    task, held = prepared.task, np.concatenate([index["reserved"], index["val"]])
    in_val, targets = np.arange(len(held)) >= len(index["reserved"]), prepared.targets[held]
    truth = targets[:, None] == np.arange(task.outputs) if task.kind == "multiclass" else targets
    truth = truth.reshape(len(held), -1).astype(float)
    if predictions.size != truth.size:
        return
    errors = np.square(predictions.reshape(truth.shape) - truth).sum(1)
    overall = np.square(truth - truth.mean(0)).sum(1)
    scale = max(overall.mean(), TINY)
    for column, every in _columns(prepared, np.concatenate([held, index["train"]])):
        names, level, counts = np.unique(
            every[: len(held)], return_inverse=True, return_counts=True
        )
        sums = np.zeros((len(counts), truth.shape[1]))
        np.add.at(sums, level, truth)
        within = np.square(truth - (sums / counts[:, None])[level]).sum(1) if column else overall
        for place in np.flatnonzero((counts >= LEAST_ROWS) & (counts <= len(held) - LEAST_ROWS)):
            sides = (members := level == place), ~members
            skill, rest = (1 - errors[r].sum() / max(within[r].sum(), TINY) for r in sides)
            ours, theirs = (ratio(errors[rows], scale, groups[rows]) for rows in sides)
            later, earlier = (
                errors[~members & r].sum() / max((~members & r).sum(), 1) for r in (in_val, ~in_val)
            )
            yield Subgroup(
                column=column,
                level=str(names[place]),
                declared=column in prepared.settings.subgroups,
                rows=int(counts[place]),
                train_fraction=float((every[len(held) :] == names[place]).mean()),
                val_fraction=float(members[in_val].mean()),
                even_fraction=1 / len(counts),
                skill=max(float(skill), -9.99),
                rest=max(float(rest), -9.99),
                rest_drop=float((later - earlier) / scale),
                excess=astuple(ours - theirs),
                ratio=ours.value / max(theirs.value, TINY),
            )


def failing(subgroups: list[Subgroup]) -> list[Subgroup]:
    """Those that are far behind the other rows, beyond chance. The worst comes first."""
    found = []
    for each in subgroups:
        skill, rest, excess = each["skill"], each["rest"], Estimate(*each["excess"])
        behind = rest - skill >= 2 * LARGE and skill <= 0.7 * rest
        if not each["declared"]:
            # Nobody asked about these. Real data has hard parts, and a rare class is outvoted.
            rare = each["column"] is None and each["val_fraction"] < each["even_fraction"] / 2
            behind = (
                rest >= 0.55 and skill <= (0.1 if rare else 0.3) * rest and each["ratio"] >= 2.5
            )
        worse = excess.value >= LARGE and each["ratio"] >= 1.25
        found += [each] * bool(behind and worse and excess.positive(len(subgroups)))
    return sorted(found, key=cost, reverse=True)


def cost(subgroup: Subgroup) -> float:
    return subgroup["excess"][0] * subgroup["rows"]


def name_of(subgroup: Subgroup) -> str:
    column, level = subgroup["column"], subgroup["level"]
    return f"{column}={level}" if column else f"class {level!r}"


def _columns(prepared: Prepared, index: np.ndarray) -> Iterator[tuple[str | None, np.ndarray]]:
    """The declared columns, the categories and the classes. Many numbers are cut at quartiles."""
    table, declared = prepared.rows.table, prepared.settings.subgroups
    texts = [name for name in prepared.rows.features if pa.types.is_string(table[name].type)]
    for name in dict.fromkeys([*declared, *texts]):
        values = table[name].take(index)
        few = pc.count_distinct(values).as_py() <= MAX_LEVELS
        if not few and pa.types.is_floating(values.type):
            numbers = values.to_numpy()
            cuts = np.unique(np.nanquantile(numbers, [0.25, 0.5, 0.75]))
            edges = [f"{edge:.4g}" for edge in (-np.inf, *cuts, np.inf)]
            names = np.array([f"{edges[n]} to {edges[n + 1]}" for n in range(len(cuts) + 1)])
            yield name, np.where(np.isnan(numbers), "missing", names[cuts.searchsorted(numbers)])
        elif few or name in declared:
            yield name, np.array(values.cast(pa.string()).fill_null("missing").to_pylist())
    if prepared.task.kind == "multiclass":  # of two classes, one cannot fail alone
        yield None, np.array(prepared.task.labels)[prepared.targets[index]]
