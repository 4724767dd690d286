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

from heldout.analysis.evaluate.broken import counts_up, faults, outside
from heldout.analysis.evaluate.regions import Region, changed_region, errors
from heldout.analysis.evaluate.shifts import (
    Binned,
    Sample,
    Shift,
    binned,
    drivers,
    effective_n,
    raked,
    shifts,
)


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
    moving = {
        n
        for n, c in new.columns.items()
        if (n in dates and c.notna().mean() > 0.5) or counts_up(known.columns[n], c)
    }
    names = [name for name in new.columns if name not in moving]
    causes, before, after, alike = [], val, new, val
    if rerun and (broken := faults(names, known, val, new, _label(known, new))):
        names = [name for name in names if name not in broken]
        alike = rerun(val, {name: fault.like for name, fault in broken.items()})
        before, after = (rerun(sample, dict.fromkeys(broken)) for sample in (val, new))
        evidence = " ".join([f"{name} {fault.how}." for name, fault in broken.items()][:5])
        causes.append(Cause("broken_input", evidence, [*broken], [(val, before), (after, new)]))

    columns = [binned(name, val.columns[name], new.columns[name]) for name in names]
    outputs, moved = _outputs(before, after), drivers(columns, before, after)
    supported = _supported(moved, val, new)
    common = replace(after, weights=new.weights * supported if supported.any() else new.weights)
    weights = raked([*(shift.column for shift in moved), *outputs], val.weights, common.weights)
    reweighted = replace(before, weights=weights)
    # Where few rows carry those weights, the estimate leans on the model's own confidence.
    trust = effective_n(weights) / (effective_n(weights) + 300)
    weights = trust * weights + (1 - trust) * raked(outputs, val.weights, common.weights)

    if labels and (found := _label_shift(columns, outputs, before, after, labels)):
        causes.append(found)
        weights = found.steps[0][1].weights if new.targets is None else weights
    else:
        if not (moving or any(shift.material for shift in moved)):
            moved = shifts(outputs, before, after, val.weights)
        if named := [shift for shift in moved if shift.material][:3]:
            evidence = f"The rows are of other kinds: {'; '.join(map(str, named))}."
            steps = [(before, reweighted), (common, after)]
            causes.append(Cause("covariate_shift", evidence, [s.column.name for s in named], steps))
        labelled = new.targets is not None and supported.any()
        if labelled and (region := changed_region(columns, reweighted, common)):
            causes.append(_concept_shift(region, reweighted, common, labels))
        if (
            not rerun
            and named
            and (len(causes) > 1 or any(outside(known.columns[n], new.columns[n]) for n in names))
        ):
            # Pictures or texts that no selection of the known ones is like.
            evidence = f"The inputs are unlike any selection of the run's own: {named[0]}."
            causes = [Cause("broken_input", evidence, [named[0].column.name], [(val, new)])]
    if new.targets is not None:
        # A fault leads unless another cause does clearly more harm.
        lead = {"broken_input": 0.1 * _error(val)}
        causes.sort(key=lambda cause: -max(cause.change(_error), 0) - lead.get(cause.cause, 0))
    unlike = 1 - float(np.average(supported, weights=new.weights))
    moved = [shift for shift in shifts(columns, val, new, val.weights)[:12] if shift.size]
    return Explanation(causes, replace(alike, weights=weights), unlike, moved)


def _label_shift(
    columns: list[Binned], outputs: list[Binned], old: Sample, new: Sample, labels: tuple[str, ...]
) -> Cause | None:
    """If other shares of the classes account for every change."""
    label = _label(old, new)
    lead = shifts([label] if label else outputs, old, new, old.weights)[0]
    # What is selected moves more than anything that follows from it.
    if not lead.material or any(
        s.size > 1.2 * lead.size for s in shifts(columns, old, new, old.weights)
    ):
        return None
    if label:
        weights = raked([label], old.weights, new.weights)
    else:
        weights = old.weights
        for _ in range(100):  # expectation maximization, from the predictions alone
            fitted = np.bincount(old.targets, raked(outputs[:1], weights, new.weights), len(labels))
            weights = (
                old.weights
                * fitted[old.targets]
                / np.bincount(old.targets, old.weights).clip(1e-12)[old.targets]
            )
    reweighted = replace(old, weights=weights)
    if shifts(columns + outputs, old, new, weights)[0].size > lead.size / 3:
        return None
    if label and changed_region(columns, reweighted, new, within_classes=True):
        return None
    was, now = (np.bincount(old.targets, w, len(labels)) / w.sum() for w in (old.weights, weights))
    most = np.argsort(-np.abs(now - was))[:3] if len(labels) > 2 else [1]
    shares = "; ".join(f"{labels[i]!r} from {was[i]:.1%} to {now[i]:.1%}" for i in most)
    verb = "have moved" if label else "seem to have moved"
    evidence = f"The classes' shares {verb}, and nothing within a class: {shares}."
    return Cause("label_shift", evidence, [], [(old, reweighted)])


def _concept_shift(region: Region, old: Sample, new: Sample, labels: tuple[str, ...]) -> Cause:
    def means(values: Callable[[Sample], Any]) -> list[float]:
        sides = (old, region.old), (new, region.new)
        return [np.average(values(s)[rows], weights=s.weights[rows]) for s, rows in sides]

    where, share = "Throughout", np.average(region.new, weights=new.weights)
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
    evidence = f"{where}, like rows have other outcomes: {how}."
    return Cause("concept_shift", evidence, list(dict.fromkeys(region.columns)), [(old, new)])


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
        binned("the likeliest class", *(pd.Series(p.argmax(1)) for p in (first, second)), most=200),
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
