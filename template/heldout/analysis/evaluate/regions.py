"""Where like rows now have other outcomes: a search over rules of one or two conditions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from heldout.analysis.evaluate.shifts import Binned, Sample, critical
from heldout.scoring import stats

MATERIAL = 0.1  # of the model's error, or of the error that it removes if that is less
FEWEST = 15  # effective rows of each sample in a region


@dataclass(frozen=True)
class Region:
    rules: tuple[str, ...]  # none: all the rows
    columns: tuple[str, ...]
    rows: list[np.ndarray]  # which of the old rows and of the new are in it
    z: float = 0.0


@dataclass(frozen=True)
class Outcome:
    """A value for each old and each new row, whose mean a changed rule would move."""

    samples: tuple[Sample, Sample]
    values: list[np.ndarray]
    harm: Callable[[np.ndarray], np.ndarray]  # of a change in that mean; 1 is material

    def narrowed(self, region: Region, columns: Sequence[Binned]) -> list[Region]:
        """For each column, the rule that best narrows the region down. The surest come first."""
        terms = []
        for sample, values, rows in zip(self.samples, self.values, region.rows, strict=True):
            w, x = sample.weights[rows] / sample.weights.sum(), values[rows]
            terms.append([w, w * x, w * w, w * w * x, (w * x) ** 2])
        found = []
        for column in columns:
            sides = list(zip((column.old, column.new), region.rows, terms, strict=True))
            old, new = (_moments(column, codes[rows], each) for codes, rows, each in sides)
            share, change, counts = new[0], new[1] - old[1], np.array([old[3], new[3]])
            # Rare large errors: a sample that has none of them by luck understates its variance.
            pooled = np.average([old[2], new[2]], 0, counts)
            z = np.abs(change) / (np.maximum([old[2], new[2]], pooled) / counts).sum(0) ** 0.5
            z *= (counts.min(0) >= FEWEST) & (share * self.harm(change) >= 1)
            if z[best := z.argmax()]:
                inside = [rows & (column.holds[:, best] > 0)[codes] for codes, rows, _ in sides]
                rules = (*region.rules, *column.rules[best : best + 1])
                found.append(Region(rules, (*region.columns, column.name), inside, z[best]))
        return sorted(found, key=lambda each: -each.z)

    def differs(self, region: Region) -> bool:
        """Whether the difference stands when whole groups, not rows, vary by chance."""
        old, new = (
            stats.ratio((values * sample.weights)[rows], sample.weights[rows], sample.blocks[rows])
            for sample, values, rows in zip(self.samples, self.values, region.rows, strict=True)
        )
        return abs((new - old).value) > (new - old).half_width(10 * 20 ** len(region.rules))


def changed_region(
    columns: Sequence[Binned], old: Sample, new: Sample, within_classes: bool = False
) -> Region | None:
    """The region whose outcomes differ most surely, if they differ beyond chance and materially.

    The old rows must be weighted to be like the new ones. `within_classes` leaves out what follows
    from a row's class alone, which is sharper where the weights match the classes' shares.
    """
    everything = Region((), (), [np.ones(len(sample.groups), bool) for sample in (old, new)])
    whole = Binned("", 0 * old.blocks, 0 * new.blocks, [], np.ones((1, 1)))
    rules = max(1, sum(len(column.rules) for column in columns))
    limits = [critical(3 * tests, old, new) for tests in (1, rules, 10 * rules)]  # by length
    found = []
    for values, harm in _outcomes(old, new):
        if within_classes:
            size = max(old.targets.max(), new.targets.max()) + 1
            sums, totals = (np.bincount(old.targets, old.weights * x, size) for x in (values[0], 1))
            means = sums / totals.clip(1e-12)
            values = [values[0] - means[old.targets], values[1] - means[new.targets]]
        outcome = Outcome((old, new), values, harm)
        singles = outcome.narrowed(everything, columns)[:3]
        pairs = [pair for single in singles for pair in outcome.narrowed(single, columns)[:1]]
        regions = outcome.narrowed(everything, [whole]) + singles + pairs
        found += [r for r in regions if r.z > limits[len(r.rules)] and outcome.differs(r)]
    # A longer rule must be clearly better.
    return max(found, key=lambda region: region.z * 0.93 ** len(region.rules), default=None)


def errors(sample: Sample) -> np.ndarray:
    """Each row's squared error: for classes, its Brier score."""
    return (np.subtract(*_matrices(sample)) ** 2).sum(1)


def _matrices(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """The targets and predictions with a column for each output, so one-hot for several classes."""
    targets, predictions = sample.targets, sample.predictions
    if targets.ndim < predictions.ndim:
        targets = targets[:, None] == np.arange(predictions.shape[1])
    return 1.0 * targets.reshape(len(targets), -1), predictions.reshape(len(targets), -1)


def _outcomes(old: Sample, new: Sample) -> Iterator[tuple[list[np.ndarray], Callable]]:
    """The error, the residual's slope on the prediction, and for one output the residual."""
    targets, predictions = zip(_matrices(old), _matrices(new), strict=True)
    mean = np.average(targets[0], 0, old.weights)
    trivial = np.average(((targets[0] - mean) ** 2).sum(1), weights=old.weights)
    error = np.average(errors(old), weights=old.weights)
    unit = MATERIAL * max(min(error, trivial - error), 0.05 * trivial, 1e-300)
    # A few wild values of a quantity must not decide. Classes' residuals are within 1 anyway.
    cap = 4 * max(error, 0.01 * trivial) ** 0.5 if old.targets.dtype.kind == "f" else 1
    residuals = [(t - p).clip(-cap, cap) for t, p in zip(targets, predictions, strict=True)]
    slopes = [(r * (p - mean)).sum(1) for r, p in zip(residuals, predictions, strict=True)]
    yield [(r**2).sum(1) for r in residuals], lambda change: change / unit
    yield slopes, lambda change: -2 * change / unit
    if len(mean) == 1:
        yield [r[:, 0] for r in residuals], lambda change: 2 * change**2 / unit


def _moments(column: Binned, codes: np.ndarray, terms: list[np.ndarray]) -> list[np.ndarray]:
    """For each rule: its share of the rows, and their mean, variance and effective number."""
    w, wx, ww, wwx, wwxx = (np.bincount(codes, t, column.cells) @ column.holds for t in terms)
    mean, ww = wx / w.clip(1e-300), ww.clip(1e-300)
    return [w, mean, ((wwxx - 2 * mean * wwx) / ww + mean**2).clip(1e-200), w**2 / ww + 1e-9]
