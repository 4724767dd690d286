"""Whether a change in the classes' shares accounts for all that has moved."""

import numpy as np

from heldout.analysis.evaluate.outcomes import changed_outcomes
from heldout.analysis.evaluate.pairs import Pair

# If rows were chosen by class, no column moves more than the class does, but for chance.
MAX_DRIFT_RATIO = 1.2
MOST_REMAINING = 1 / 3  # of that move, in any column, once the classes are reweighted
# Without labels, the move in the mean prediction is in effect divided by the model's skill. With
# less skill than this, a slight move of any other kind would pass for a large one of the classes.
LEAST_SKILL = 0.25
EM_STEPS = 100


def class_weights(pair: Pair) -> np.ndarray | None:
    """The weights that give the old rows the new shares of the classes, if those explain it all.

    Without labels, the new shares are estimated from the predictions.
    """
    if pair.old.scorer.task.kind not in ("binary", "multiclass"):
        return None
    is_labelled = pair.new.targets is not None
    if not is_labelled and pair.old.error > (1 - LEAST_SKILL) * pair.old.trivial_error:
        return None
    class_drift = pair.drift([pair.target] if is_labelled else pair.predictions)[0]
    if not class_drift.material or any(
        drift.size > MAX_DRIFT_RATIO * class_drift.size for drift in pair.moved
    ):
        return None
    weights = pair.raked([pair.target]) if is_labelled else _estimated(pair)
    remaining = pair.drift([*pair.columns.values(), *pair.predictions], weights)[0]
    if remaining.significant and remaining.size > MOST_REMAINING * class_drift.size:
        return None
    if is_labelled and changed_outcomes(pair, weights, within_classes=True):
        return None
    return weights


def class_shares(pair: Pair, weights: np.ndarray) -> np.ndarray:
    """Of the old rows, under these weights."""
    weights = weights[~pair.is_new]
    return np.bincount(pair.old.targets, weights, len(pair.old.scorer.task.labels)) / weights.sum()


def _estimated(pair: Pair) -> np.ndarray:
    """By expectation maximization (Saerens, Latinne and Decaestecker 2002), on binned answers."""
    before, weights = class_shares(pair, pair.weights).clip(1e-12), pair.weights.copy()
    for _ in range(EM_STEPS):
        after = class_shares(pair, pair.raked(pair.predictions[:1], weights))
        weights[~pair.is_new] = pair.old.weights * (after / before)[pair.old.targets]
    return weights
