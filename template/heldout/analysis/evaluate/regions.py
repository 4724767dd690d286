"""Where like rows now have other outcomes: a search over rules of one or two conditions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from heldout import stats
from heldout.analysis.evaluate.shifts import Binned, Sample, critical

MATERIAL = 0.1  # of the model's error, or of the error that it removes if that is less
FEWEST = 15  # effective rows of each sample in a region


@dataclass(frozen=True)
class Region:
    rules: tuple[str, ...]  # none: all the rows
    columns: tuple[str, ...]
    old: np.ndarray  # which rows are in it
    new: np.ndarray
    z: float


def dense(targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """The targets in the shape of the predictions, so one-hot for several classes."""
    if targets.ndim < predictions.ndim:
        return 1.0 * (targets[:, None] == np.arange(predictions.shape[1]))
    return targets.astype(float)


def errors(sample: Sample) -> np.ndarray:
    """Each row's squared error: for classes, its Brier score."""
    residuals = dense(sample.targets, sample.predictions) - sample.predictions
    return (residuals**2).reshape(len(residuals), -1).sum(1)


def changed_region(
    columns: Sequence[Binned], old: Sample, new: Sample, within_classes: bool = False
) -> Region | None:
    """The region whose outcomes differ most surely, if they differ beyond chance and materially.

    The old rows must be weighted to be like the new ones. `within_classes` leaves out what follows
    from a row's class alone, which is sharper where the weights match the classes' shares.
    """
    everything = Region((), (), np.ones(len(old.weights), bool), np.ones(len(new.weights), bool), 0)
    count = max(1, sum(len(column.rules) for column in columns))
    limits = [critical(3 * tests, old, new) for tests in (1, count, 10 * count)]
    found = []
    for before, after, harm in _outcomes(old, new):
        if within_classes:
            size = max(old.targets.max(), new.targets.max()) + 1
            totals = np.bincount(old.targets, old.weights, size) + 1e-12
            means = np.bincount(old.targets, old.weights * before, size) / totals
            before, after = before - means[old.targets], after - means[new.targets]
        whole = Binned("", 0 * old.blocks, 0 * new.blocks, [""], np.ones((1, 1)))
        outcome = old, before, new, after, harm
        singles = _best(columns, everything, *outcome)[:3]
        pairs = [pair for single in singles for pair in _best(columns, single, *outcome)[:1]]
        for regions, limit in zip(
            (_best([whole], everything, *outcome), singles, pairs), limits, strict=True
        ):
            found += [r for r in regions if r.z > limit and _holds(r, old, before, new, after)]
    # A longer rule must be clearly better.
    return max(found, key=lambda region: region.z * 0.93 ** len(region.rules), default=None)


def _outcomes(old: Sample, new: Sample) -> Iterator[tuple]:
    """Values for each row of both samples, and the harm that a difference in their mean does."""
    flat = [
        (
            s.predictions.reshape(len(s.weights), -1),
            dense(s.targets, s.predictions).reshape(len(s.weights), -1),
        )
        for s in (old, new)
    ]
    mean = np.average(flat[0][1], 0, old.weights)
    trivial = np.average(((flat[0][1] - mean) ** 2).sum(1), weights=old.weights)
    error = np.average(errors(old), weights=old.weights)
    unit = MATERIAL * max(min(error, trivial - error), 0.05 * trivial, 1e-300)
    # A few wild values of a quantity must not decide. Classes' residuals are within 1 anyway.
    cap = (
        4 * max(error, 0.01 * trivial) ** 0.5
        if old.targets.dtype.kind == "f" and old.targets.ndim == 1
        else 1
    )
    residuals = [(target - prediction).clip(-cap, cap) for prediction, target in flat]
    yield *((r**2).sum(1) for r in residuals), lambda change: change / unit
    yield (
        *((r * (p - mean)).sum(1) for r, (p, _) in zip(residuals, flat, strict=True)),
        lambda change: -2 * change / unit,
    )
    if len(mean) == 1:
        yield *(r[:, 0] for r in residuals), lambda change: 2 * change**2 / unit


def _best(columns, within: Region, old: Sample, before, new: Sample, after, harm) -> list[Region]:
    """For each column, the rule that best narrows a region down. The surest come first."""
    sides = []
    for sample, values, rows in ((old, before, within.old), (new, after, within.new)):
        weights, values = sample.weights[rows] / sample.weights.sum(), values[rows]
        sides.append(
            (rows, [weights, weights * values, *(weights**2 * values**k for k in range(3))])
        )
    found = []
    for column in columns:
        moments = []
        for codes, (rows, terms) in zip((column.old, column.new), sides, strict=True):
            codes = codes[rows]
            share, total, *squares = (
                np.bincount(codes, t, column.cells) @ column.holds for t in terms
            )
            mean, squared = total / (share + 1e-300), squares[0] + 1e-300
            variance = ((squares[2] - 2 * mean * squares[1]) / squared + mean**2).clip(1e-200)
            moments.append((mean, variance, share**2 / squared + 1e-9))
        (first, v1, n1), (second, v2, n2) = moments
        # Rare large errors: a sample that has none of them by luck understates its variance.
        pooled = (v1 * n1 + v2 * n2) / (n1 + n2)
        z = np.abs(second - first) / np.sqrt(
            np.maximum(v1, pooled) / n1 + np.maximum(v2, pooled) / n2
        )
        z *= (np.minimum(n1, n2) >= FEWEST) * (share * harm(second - first) >= 1)
        if z[best := z.argmax()] > 0:
            meets, rules = column.holds[:, best] > 0, (*within.rules, column.rules[best])
            found.append(
                Region(
                    tuple(filter(None, rules)),
                    tuple(filter(None, (*within.columns, column.name))),
                    within.old & meets[column.old],
                    within.new & meets[column.new],
                    z[best],
                )
            )
    return sorted(found, key=lambda region: -region.z)


def _holds(region: Region, old: Sample, before: np.ndarray, new: Sample, after: np.ndarray) -> bool:
    """Whether the difference stands when whole groups, not rows, vary by chance."""
    first, second = (
        stats.ratio((values * sample.weights)[rows], sample.weights[rows], sample.blocks[rows])
        for sample, values, rows in ((old, before, region.old), (new, after, region.new))
    )
    return abs((second - first).value) > (second - first).half_width(10 * 20 ** len(region.rules))
