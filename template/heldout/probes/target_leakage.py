"""A few inputs that carry a near-perfect score, as those recorded after the outcome do."""

from collections.abc import Iterator

import numpy as np

from heldout.data.encode.ordinal import coded
from heldout.data.split.hashing import mix
from heldout.probes.group_columns import plain_columns
from heldout.probes.reference_model import MATERIAL, Leak, Probe, flags, standardized
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity, quoted
from heldout_callbacks.leakage.target_leakage import find_target_leakage

NEAR_PERFECT = 0.95  # in skill: an AUROC of 0.975, or that R²
MOST_SETS = 3  # each of which would do alone, such as a weight in grams and in ounces


def target_leakage(probe: Probe) -> Iterator[Leak]:
    """Sets of columns that predict the target by themselves are removed until none is left."""
    prepared = probe.prepared
    x, names = probe.described
    found: list[list[str]] = []
    best, best_skill = np.empty(0), 0.0
    while len(found) <= MOST_SETS:
        gone = [name for each in found for name in each]
        left = ~np.isin(names, [*gone, prepared.settings.time or ""])
        for suspects in _suspects(x[:, left], names[left], probe.y):
            alone = probe.predict(x[:, np.isin(names, suspects)])
            if (skill := probe.skill(alone)).value - skill.error >= NEAR_PERFECT:
                best, best_skill = (best, best_skill) if found else (alone, skill.value)
                found.append(suspects)
                break
        else:
            break
    if not 0 < len(found) <= MOST_SETS or np.isin(names, gone).all():
        return
    others = probe.predict(probe.without(gone))
    rest, drop = probe.skill(others), probe.skill(best, less=others)
    exact = _recoded(probe, gone) if set(gone) <= set(plain_columns(prepared)) else []
    if not exact and not (drop.value >= MATERIAL and drop.positive()):
        return
    # Several columns that are needed together may simply be the rule of an easy task. What is
    # recorded afterwards stands beside the real causes, and far outdoes them.
    outdoes = best_skill >= 0.98 and drop.value >= 0.15 and rest.value >= MATERIAL
    outdoes &= len(found[0]) == 2 or probe.metric == "r2"  # three measurements tell most classes
    marks = all(len(np.unique(column)) == 2 for column in x[:, np.isin(names, found[0])].T)
    suspect = (
        len(found[0]) == 1 or (marks and probe.y.shape[1] > 2) or (outdoes and rest.positive())
    )
    severity: Severity = "error" if exact else "warning" if suspect else "note"
    message = (
        f"{f'{quoted(exact)} is the target in another form. ' if exact else ''}"
        f"{'A' if exact else 'a'} probe model has {probe.shown(best_skill)} from "
        f"{quoted(found[0])} alone, and {probe.shown(rest.value)} without {quoted(gone)}."
    )
    remedy, fix = {}, "if new inputs will not carry this, remove it from the source"
    if set(gone) <= set(prepared.rows.features):
        remedy = {"data.drop": [*prepared.settings.drop, *gone]}
        subject = "this column is" if len(gone) == 1 else "these columns are"
        fix = f"if {subject} unknown at prediction time, add {flags(remedy)}"
    finding = Finding("target-in-inputs", "leakage", severity, (exact or gone)[0], message, fix)
    yield Leak(finding, remedy, drop.value)


def storage_leakage(probe: Probe) -> Iterator[Leak]:
    """A target that shows in how the rows were stored, such as in a picture's resolution."""
    prepared = probe.prepared
    for name, values in prepared.encoder.metadata(prepared.rows, probe.index).items():
        if (values == values[0]).all():
            continue
        skill = probe.skill(probe.predict(standardized(values.reshape(len(values), -1))))
        if skill.value - skill.half_width() >= 0.5:
            message = (
                f"a probe model has {probe.shown(skill.value)} from the {name} alone. A network "
                "can learn its traces in place of the content."
            )
            fix = f"unless new rows will follow the same pattern, give every class the same {name}"
            finding = Finding("target-in-inputs", "leakage", "warning", name, message, fix)
            yield Leak(finding, size=skill.value)


def _recoded(probe: Probe, suspects: list[str]) -> list[str]:
    """The columns that are the target itself, under other names or in other units."""
    prepared, names = probe.prepared, plain_columns(probe.prepared)
    x, classes = coded(prepared.rows.table, names, probe.index), prepared.task.kind != "regression"
    y = prepared.targets[probe.index].reshape(len(x), -1)[:, 0]
    found = find_target_leakage(x, y, names, classes)
    return [each.where for each in found if each.severity == "error" and each.where in suspects]


def _suspects(x: np.ndarray, names: np.ndarray, y: np.ndarray) -> list[list[str]]:
    """Small sets worth a fit, the smallest first. Most tables have none, and cost no fit."""
    if not x.shape[1] or not y.var(0).sum():
        return []
    explained = np.array([_explained(column, y) for column in x.T])  # columns by outputs
    alone = explained @ y.var(0) / y.var(0).sum()
    order = np.argsort(-alone)
    # A sum or a difference of columns shows in none of them alone, but in a linear model's
    # t statistics.
    x, y = x[:, (kept := order[:256])].astype(float), y - y.mean(0)
    inverse = np.linalg.inv(x.T @ x + 1e-3 * np.eye(x.shape[1]))
    needed = np.argsort(-np.square(inverse @ x.T @ y).sum(1) / inverse.diagonal())
    sets = [order[:1]] if alone[order[0]] > 0.5 else []
    for size in (2, 3):
        errors = y - (chosen := x[:, needed[:size]]) @ np.linalg.lstsq(chosen, y)[0]
        sets += [kept[needed[:size]]] * bool(errors.var(0).sum() < 0.65 * y.var(0).sum())
        sets += [order[:size]] * bool(alone[order[:size]].sum() > 0.7)
    if y.shape[1] > 2 and np.median(explained.max(0)) > 0.8:
        sets.append(explained.argmax(0))  # a mark for each class, such as its name in the text
    distinct = {frozenset(names[each]): list(dict.fromkeys(names[each].tolist())) for each in sets}
    return list(distinct.values())


def _explained(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Roughly the R² of one column for each output: how alike its neighbours' targets are."""
    order = np.lexsort((mix(np.arange(len(values))), values))
    return 1 - (np.square(np.diff(y[order], axis=0)).mean(0) / 2 + 1e-12) / (y.var(0) + 1e-12)
