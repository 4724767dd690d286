"""Where similar rows now have different targets, which is concept shift."""

from collections.abc import Callable, Iterator

import numpy as np

from heldout.analysis.evaluate.pairs import Pair
from heldout.analysis.evaluate.samples import MATERIAL_HARM
from heldout.probes.slices import ALPHA, Slice
from heldout.reports.numbers import number

WILD_RESIDUAL = 4  # in root mean squared errors; a few larger ones must not decide
LONGER_RULE = 0.93  # a slice's z is multiplied by this for each condition, so shorter ones win ties

Outcome = tuple[np.ndarray, Callable[[np.ndarray, np.ndarray], np.ndarray]]


def changed_outcomes(pair: Pair, weights: np.ndarray, within_classes: bool = False) -> Slice | None:
    """The slice whose errors have changed most surely, if that is beyond chance and harmful.

    Args:
        pair: Two labelled samples.
        weights: They make the old rows like the new ones.
        within_classes: Leave out what follows from a row's class alone. That is sharper where
            the weights match the classes' shares.
    """
    scan, found = pair.scan(pair.columns.values(), weights), []
    outcomes = list(_outcomes(pair, weights[~pair.is_new]))
    for values, matters in outcomes:
        if within_classes:
            values = values - _class_means(pair, values, weights)
        slices = scan.changed(values, pair.is_new, matters)
        found += [each for each in slices if each.p_value * len(outcomes) < ALPHA]
    return max(found, key=lambda each: each.z * LONGER_RULE ** len(each.conditions), default=None)


def describe(pair: Pair, weights: np.ndarray, where: Slice) -> str:
    """A sentence on what has changed in a slice."""
    old_rows, new_rows = (weights * where.rows * side for side in (~pair.is_new, pair.is_new))

    def compared(before: np.ndarray, after: np.ndarray, show: Callable = number) -> str:
        both = np.concatenate([before, after])
        now, was = (np.average(both, weights=rows) for rows in (new_rows, old_rows))
        return f"{show(now)}, against {show(was)} before"

    old, new, task = pair.old, pair.new, pair.old.task
    if old.predictions is None:
        facts = f"the loss is {compared(old.results.losses, new.results.losses)}"
    elif task.kind == "binary":
        shares = compared(old.targets, new.targets, "{:.0%}".format)
        facts = f"the share of {task.labels[1]!r} is {shares}"
    elif task.labels:
        right = (1 - np.abs(sample.residuals).max(1) for sample in (old, new))
        facts = f"the mean probability of the right answer is {compared(*right)}"
    else:
        facts = f"the mean target is {compared(old.targets, new.targets)}"
    if old.predictions is not None and old.predictions.ndim == 1:
        misses = (np.abs(sample.residuals[:, 0]) for sample in (old, new))
        facts += f", and the mean absolute error is {compared(*misses)}"
    place = "Throughout"
    if where.conditions:
        share = new_rows.sum() / pair.new.weights.sum()
        place = f"Where {where} ({share:.0%} of the rows)"
    return f"{place}, similar rows now have different targets: {facts}."


def _outcomes(pair: Pair, old_weights: np.ndarray) -> Iterator[Outcome]:
    """Per-row values whose mean concept shift would move, each with a test of whether it matters.

    They are the squared residual, the residual's slope on the prediction, and the residual.
    """
    old, new = pair.old, pair.new
    if old.predictions is None:
        least = MATERIAL_HARM * np.average(old.results.losses, weights=old_weights)
        losses = np.concatenate([old.results.losses, new.results.losses])
        yield losses, lambda share, change: share * change >= least
        return
    residuals = np.concatenate([old.residuals, new.residuals])
    predictions = np.concatenate([old.predictions, new.predictions]).reshape(residuals.shape)
    old = old.weighted(old_weights)
    mean = np.average((predictions + residuals)[~pair.is_new], 0, old_weights)
    least = old.least_harm
    if not old.task.labels:
        cap = WILD_RESIDUAL * max(old.error, least) ** 0.5
        residuals = residuals.clip(-cap, cap)
    yield np.square(residuals).sum(1), lambda share, change: share * change >= least
    slopes = (residuals * (predictions - mean)).sum(1)
    yield slopes, lambda share, change: -2 * share * change >= least
    if len(mean) == 1:
        yield residuals[:, 0], lambda share, change: 2 * share * change**2 >= least


def _class_means(pair: Pair, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row, the mean value of the old rows of its class."""
    classes, old_weights = pair.target.codes, weights * ~pair.is_new
    totals = np.bincount(classes, old_weights).clip(1e-12)
    return (np.bincount(classes, old_weights * values) / totals)[classes]
