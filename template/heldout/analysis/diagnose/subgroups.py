"""Find the subgroups of rows in which the baseline errs most.

A higher error alone is no failure: any model errs more where the classes are more even or the
target varies more. So skill, the share of a trivial model's error that is removed, is measured
against each subgroup's own class shares or mean.
"""

from dataclasses import replace

import numpy as np

from heldout.analysis.diagnose.evidence import BySplit, Subgroup
from heldout.analysis.diagnose.samples import HELD_OUT
from heldout.data.prepare import Prepared
from heldout.probes.bins import Binned, bin_table, binned
from heldout.probes.slices import Scan
from heldout.scoring.results import RowResults
from heldout.scoring.stats import Estimate

CLASS = "the class"
MOST_COLUMNS = 200  # of a wide table, besides those of data.subgroups
FEW_VALUES = 8  # a number with no more is a code, and each of its values is a subgroup
TINY = 1e-12


def weak_subgroups(
    prepared: Prepared,
    index: BySplit,
    blocks: BySplit,
    results: dict[str, RowResults],
    pretrained: dict[str, RowResults] | None,
) -> list[Subgroup] | None:
    """Each column's worst subgroup, the costliest first. None without columns or per-row errors.

    Args:
        prepared: The data.
        index: The scored rows of each split.
        blocks: For each of those rows, the block that it is resampled with.
        results: The baseline's results on them.
        pretrained: For a language model, its results before training.
    """
    reserved, val = (results[split] for split in HELD_OUT)
    rows = np.concatenate([index["reserved"], index["val"], index["train"]])
    held = len(reserved) + len(val)
    in_val, weights = np.arange(held) >= len(reserved), np.ones(held)
    if reserved.weights is not None and val.weights is not None:
        weights = np.concatenate([reserved.weights, val.weights])
    truth, columns = _truth(prepared, rows[:held]), _columns(prepared, rows)
    if pretrained:
        errors = np.concatenate([reserved.losses, val.losses])
        overall = np.concatenate([pretrained[split].losses for split in HELD_OUT])
    elif val.predictions is not None and val.predictions.size == truth[in_val].size:
        predictions = np.concatenate([reserved.predictions, val.predictions])
        errors = np.square(predictions.reshape(truth.shape) - truth).sum(1)
        overall = np.square(truth - truth.mean(0)).sum(1)
    else:
        return None
    if not columns or not np.isfinite(errors).all():
        return None

    def mean(values: np.ndarray, mask: np.ndarray) -> float:
        return float(values[mask] @ weights[mask] / max(weights[mask].sum(), TINY))

    def skill(mask: np.ndarray, column: str) -> float:
        trivial = overall
        if column != CLASS and not pretrained:
            trivial = np.square(truth - truth[mask].mean(0)).sum(1)
        return 1 - mean(errors, mask) / max(mean(trivial, mask), TINY)

    scanned = [replace(column, codes=column.codes[:held]) for column in columns.values()]
    groups = np.concatenate([2 * blocks["reserved"], 2 * blocks["val"] + 1])
    found = []
    for weak in Scan(scanned, groups, weights).weak(errors):
        (name,), inside = weak.columns, weak.rows
        column = columns[name]
        per_error = weights[inside].sum() / max(errors @ weights, TINY)
        rest_drop = mean(errors, ~inside & in_val) - mean(errors, ~inside & ~in_val)
        excess = weak.difference
        subgroup = Subgroup(
            condition=str(weak),
            column=None if name == CLASS else name,
            declared=name in prepared.settings.subgroups,
            rows=int(inside.sum()),
            train_share=float(column.rows(column.conditions.index(str(weak)))[held:].mean()),
            val_share=float(inside[in_val].mean()),
            skill=skill(inside, name),
            rest=skill(~inside, name),
            ratio=weak.mean / max(weak.baseline, TINY),
            excess=Estimate(excess.value * per_error, excess.error * per_error, excess.dof),
            significant=weak.significant,
            rest_drop=rest_drop / max(overall.mean(), TINY),
        )
        found.append(subgroup)
    return sorted(found, key=lambda each: -each.excess.value)


def _truth(prepared: Prepared, index: np.ndarray) -> np.ndarray:
    """The targets in the form of the predictions, with a column for each output."""
    targets = prepared.targets[index]
    if prepared.task.kind == "multiclass":
        targets = targets[:, None] == np.arange(prepared.task.outputs)
    return targets.reshape(len(index), -1).astype(float)


def _columns(prepared: Prepared, index: np.ndarray) -> dict[str, Binned]:
    """The declared columns, a table's features, and the classes."""
    names = list(prepared.settings.subgroups)
    if prepared.encoder.columnar:
        names += [name for name in prepared.rows.features[:MOST_COLUMNS] if name not in names]
    columns = [
        _without_middles(each) for each in bin_table(prepared.rows.table.select(names).take(index))
    ]
    if prepared.task.kind == "multiclass":  # of two classes, one cannot fail alone
        classes = binned(CLASS, np.array(prepared.task.labels)[prepared.targets[index]])
        columns.append(_only(classes, classes.members.sum(0) == 1))
    return {column.name: column for column in columns}


def _without_middles(column: Binned) -> Binned:
    """Drop the ranges in a number's middle: any model errs at the decision boundary there."""
    if not column.ordered or len(column.labels) <= FEW_VALUES + 2:
        return column
    # The last bins hold values beyond the known ones, and the empty cells.
    return _only(column, (column.members[0] + column.members[-3:].sum(0)) > 0)


def _only(column: Binned, kept: np.ndarray) -> Binned:
    conditions = [column.conditions[place] for place in np.flatnonzero(kept)]
    return replace(column, conditions=conditions, members=column.members[:, kept])
