"""Why the scores on new rows differ from those on validation rows.

The change is taken apart as by Cai, Namkoong and Yadlowsky (2023). Validation rows are reweighted
to be like the new rows: what that reproduces is covariate or label shift, and what remains among
like rows is concept shift. Broken columns are found first, and emptied in both samples.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from heldout.analysis.evaluate.broken import drawn, faults, moves_on, outside
from heldout.analysis.evaluate.regions import MATERIAL, Region, changed_region, errors
from heldout.analysis.evaluate.shifts import Binned, Sample, Shift, binned, drivers, raked, shifts
from heldout.scoring.stats import effective_n


@dataclass(frozen=True)
class Cause:
    """It accounts for the change of a score from the first to the second sample of each step."""

    cause: str
    evidence: str
    columns: list[str]
    steps: list[tuple[Sample, Sample]] = field(default_factory=list, repr=False)

    def change(self, score: Callable[[Sample], float]) -> float:
        return sum(score(after) - score(before) for before, after in self.steps)


@dataclass(frozen=True)
class Explanation:
    causes: list[Cause]  # the most harmful first
    alike: Sample  # the validation rows, made like the new ones without using the new labels
    unlike: float  # the share of new rows that no validation row is like
    shifts: list[Shift]
    misleading: list[str]  # dates or ids whose new values make the model worse


def explain(
    train: Sample,
    val: Sample,
    new: Sample,
    labels: tuple[str, ...] = (),
    rerun: Callable[[Sample, dict[str, Any]], Sample] | None = None,
    dates: Collection[str | None] = (),
) -> Explanation:
    """Compare new rows with a run's own.

    Args:
        train: Training rows, which show what values the columns may hold.
        val: Validation rows with their predictions.
        new: The new rows with their predictions, and with targets if they are known.
        labels: The classes' names, if each row is of one class.
        rerun: Predicts with some columns replaced. None if the columns only describe the inputs.
        dates: Columns that are bound to move on.
    """
    known = _joined(train, val)
    moving = [
        name
        for name in new.columns
        if moves_on(known.columns[name], new.columns[name], name in dates)
    ]
    names = [name for name in new.columns if name not in moving]
    broken = faults(names, known, val, new, _label(known, new)) if rerun else {}
    causes, before, after, alike, misleading = [], val, new, val, []
    if rerun and broken:
        alike = rerun(val, {name: fault.like for name, fault in broken.items()})
        before, after = (rerun(sample, dict.fromkeys(broken)) for sample in (val, new))
        evidence = " ".join([f"{name} {fault.how}." for name, fault in broken.items()][:5])
        causes.append(Cause("broken_input", evidence, [*broken], [(val, before), (after, new)]))
    if rerun and moving:
        # What the model makes of a later date is no change in the rows, unless the labels agree.
        earlier = {name: drawn(val.columns[name], new.columns[name]) for name in moving}
        undated = rerun(new, earlier | dict.fromkeys(broken))
        harm = 0 if new.targets is None else _error(after) - _error(undated)
        after = undated if harm >= 0 else after
        misleading = moving * (harm > MATERIAL * _error(val))

    columns = [binned(n, val.columns[n], new.columns[n]) for n in names if n not in broken]
    found, weights, unlike = _shifted(columns, before, after, labels, after is new and bool(moving))
    # Pictures or texts that no selection of the known ones is like are damaged.
    damaged = not rerun and found and found[0].cause == "covariate_shift"
    if damaged and (found[1:] or any(outside(known.columns[n], new.columns[n]) for n in names)):
        evidence = f"{found[0].evidence} No selection of the run's own rows is like them."
        found = [Cause("broken_input", evidence, found[0].columns, [(val, new)])]
    causes += found
    if new.targets is not None:
        # A fault leads unless another cause does clearly more harm.
        lead = {"broken_input": MATERIAL * _error(val)}
        causes.sort(key=lambda cause: -max(cause.change(_error), 0) - lead.get(cause.cause, 0))
    moved = [shift for shift in shifts(columns, val, new, val.weights)[:12] if shift.size]
    return Explanation(causes, replace(alike, weights=weights), unlike, moved, misleading)


def _shifted(
    columns: list[Binned], old: Sample, new: Sample, labels: tuple[str, ...], trending: bool
) -> tuple[list[Cause], np.ndarray, float]:
    """The shifts, the weights that foresee the new scores, and the share of rows without a like."""
    outputs, moved = _outputs(old, new), drivers(columns, old, new)
    supported = _supported(moved, old, new)
    unlike = 1 - float(np.average(supported, weights=new.weights))
    common = replace(new, weights=new.weights * supported) if supported.any() else new
    matched = raked([*(shift.column for shift in moved), *outputs], old.weights, common.weights)
    # Where few rows carry those weights, the estimate leans on the model's own confidence.
    trust = effective_n(matched) / (effective_n(matched) + 300)
    weights = trust * matched + (1 - trust) * raked(outputs, old.weights, common.weights)
    if labels and (cause := _label_shift(columns, outputs, old, new, labels)):
        return [cause], cause.steps[0][1].weights if new.targets is None else weights, unlike

    causes, expected = [], replace(old, weights=weights)
    if not (trending or any(shift.material for shift in moved)):
        moved = shifts(outputs, old, new, old.weights)
    if named := [shift for shift in moved if shift.material][:3]:
        evidence = f"The rows are of other kinds: {'; '.join(map(str, named))}."
        steps = [(old, expected), (common, new)]
        causes.append(Cause("covariate_shift", evidence, [s.column.name for s in named], steps))
    alike = replace(old, weights=matched)
    if (
        new.targets is not None
        and unlike < 1
        and (region := changed_region(columns, alike, common))
    ):
        evidence = _changed_outcomes(region, alike, common, labels)
        named_columns = [name for name in dict.fromkeys(region.columns) if name]
        causes.append(Cause("concept_shift", evidence, named_columns, [(expected, common)]))
    return causes, weights, unlike


def _label_shift(
    columns: list[Binned], outputs: list[Binned], old: Sample, new: Sample, labels: tuple[str, ...]
) -> Cause | None:
    """If other shares of the classes account for every change."""
    label = _label(old, new)
    lead = shifts([label] if label else outputs, old, new, old.weights)[0]
    # What is selected moves more than anything that follows from it.
    followers = shifts(columns, old, new, old.weights)
    if not lead.material or any(shift.size > 1.2 * lead.size for shift in followers):
        return None

    def shares(weights: np.ndarray) -> np.ndarray:
        return np.bincount(old.targets, weights, len(labels)) / weights.sum()

    was = shares(old.weights)
    weights = raked([label], old.weights, new.weights) if label else old.weights
    for _ in range(0 if label else 100):  # expectation maximization, from the predictions alone
        ratios = shares(raked(outputs[:1], weights, new.weights)) / was.clip(1e-12)
        weights = old.weights * ratios[old.targets]
    reweighted, now = replace(old, weights=weights), shares(weights)
    if shifts(columns + outputs, old, new, weights)[0].size > lead.size / 3:
        return None
    if label and changed_region(columns, reweighted, new, within_classes=True):
        return None
    most = np.argsort(-np.abs(now - was))[:3] if len(labels) > 2 else [1]
    listed = "; ".join(f"{labels[i]!r} from {was[i]:.1%} to {now[i]:.1%}" for i in most)
    verb = "have moved" if label else "seem to have moved"
    evidence = f"The classes' shares {verb}, and nothing within a class: {listed}."
    return Cause("label_shift", evidence, [], [(old, reweighted)])


def _changed_outcomes(region: Region, old: Sample, new: Sample, labels: tuple[str, ...]) -> str:
    def means(values: Callable[[Sample], Any]) -> list[float]:
        sides = zip((old, new), region.rows, strict=True)
        return [np.average(values(s)[rows], weights=s.weights[rows]) for s, rows in sides]

    where, share = "Throughout", np.average(region.rows[1], weights=new.weights)
    if region.rules:
        where = f"Where {' and '.join(region.rules)} ({share:.0%} of the rows)"
    was, now = means(errors)
    how = f"the squared error is {now:.3g}, against {was:.3g} before"
    if new.predictions.ndim == 1:
        was, now = means(lambda sample: sample.targets)
        how += (
            f", and {now:.0%} are {labels[1]!r}, against {was:.0%}"
            if labels
            else f", and the mean target is {now:.4g}, against {was:.4g}"
        )
    return f"{where}, like rows have other outcomes: {how}."


def _supported(moved: list[Shift], val: Sample, new: Sample) -> np.ndarray:
    """The new rows that some validation rows are like, in each of the columns that moved."""
    supported = np.ones(len(new.weights), bool)
    for column in (shift.column for shift in moved):
        supported &= np.bincount(column.old, minlength=column.cells)[column.new] > 0
        before, after = val.columns[column.name], new.columns[column.name]
        if before.dtype.kind == "f":
            supported &= ~((after < before.min()) | (after > before.max())).to_numpy()
    return supported


def _outputs(old: Sample, new: Sample) -> list[Binned]:
    """The predictions as columns. They sum up small shifts in many inputs."""
    first, second = old.predictions, new.predictions
    if first.ndim == 1:
        return [binned("the prediction", pd.Series(first), pd.Series(second))]
    return [
        binned("the likeliest class", pd.Series(first.argmax(1)), pd.Series(second.argmax(1)), 200),
        binned("the confidence", *(pd.Series(p.max(1)) for p in (first, second))),
    ]


def _label(old: Sample, new: Sample) -> Binned | None:
    if new.targets is None or new.targets.ndim > 1:
        return None
    return binned("the target", pd.Series(old.targets), pd.Series(new.targets), most=200)


def _joined(train: Sample, val: Sample) -> Sample:
    return Sample(
        pd.concat([train.columns, val.columns], ignore_index=True),
        np.concatenate([2 * train.blocks, 2 * val.blocks + 1]),
        np.concatenate([train.weights, val.weights]),
        np.concatenate([train.targets, val.targets]),
    )


def _error(sample: Sample) -> float:
    return float(np.average(errors(sample), weights=sample.weights))
