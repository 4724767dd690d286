"""The probability above which a binary model says yes, chosen on validation rows."""

import re

import numpy as np
from scipy.special import betaincinv

from heldout.errors import UserError
from heldout.scoring.calibration import calibrated
from heldout.scoring.stats import effective_n
from heldout.task import Task
from heldout_callbacks import Finding

FOLDS = 8
# A threshold sits right at its aim, so new rows may always fall a little short. Where they may
# fall short by more than this, the note on it becomes a warning.
SHORTFALL = 0.15
_AIM = r"f1|accuracy|balanced_accuracy|(precision|recall)=(0?\.\d+|1(\.0*)?)"


def check(wanted: float | str, task: Task | None) -> None:
    """Refuse a recipe's `threshold` that is misspelt, or that the task cannot use."""
    if wanted == "auto":
        return
    if getattr(task, "kind", None) != "binary":
        raise UserError(
            "threshold acts only on a heldout.Module with two classes.\n  Leave it out."
        )
    if not (re.fullmatch(_AIM, wanted) if isinstance(wanted, str) else 0 < wanted < 1):
        raise UserError(
            f"threshold is {wanted!r}.\n  Give a probability between 0 and 1, or an aim: f1, "
            "accuracy, balanced_accuracy, precision=0.9 or recall=0.9."
        )


def choose(aim: str, probabilities: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    """The best threshold for an aim, or 0.5 if the rows are all of one class.

    - `auto` is the mean F1 of both classes, each weighted by the other's share. That is the rare
      class's F1 where one is rare, and it changes smoothly to macro F1 where they are even.
    - `f1` is that of the rarer class.
    - `precision=P` gives the most recall at that precision, and `recall=R` the most precision.
      Where no threshold reaches the aim, the result is the one that comes nearest.
    """
    if not (weights @ targets > 0 and weights @ (1 - targets) > 0):
        return 0.5
    if aim == "auto":
        # The best cut for the labels themselves jumps about from one sample to the next.
        targets = calibrated(probabilities, targets, weights / weights.mean(), probabilities)
    values, place = np.unique(probabilities, return_inverse=True)
    # Cut k says no to the k lowest values.
    false_negatives = np.cumsum(np.bincount(place + 1, weights * targets))
    true_negatives = np.cumsum(np.bincount(place + 1, weights * (1 - targets)))
    cut = int(_merit(aim, false_negatives, true_negatives).argmax())
    return float(np.concatenate([[0], values, [1]])[cut : cut + 2].mean())


def cross_fitted(
    aim: str, probabilities: np.ndarray, targets: np.ndarray, weights: np.ndarray, block: np.ndarray
) -> np.ndarray:
    """For each row, the threshold that the other folds choose, so that it flatters no score."""
    fold = block % FOLDS
    others = (weights * (fold != each) for each in range(FOLDS))
    return np.array([choose(aim, probabilities, targets, some) for some in others])[fold]


def support(
    aim: str, value: float, probabilities: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> Finding | None:
    """Report how well the threshold `value` meets `precision=P` or `recall=R`, else None."""
    name, _, least = aim.partition("=")
    if not least:
        return None
    said, positive = probabilities > value, targets == 1
    counted = said if name == "precision" else positive
    reached = float(weights @ (said & positive) / max(weights @ counted, 1e-300))
    rows = effective_n(weights * counted)
    lowest = betaincinv(rows * reached, rows * (1 - reached) + 1, 0.025) if reached else 0.0
    what = "that it calls positive" if name == "precision" else "that are positive"
    message = (
        f"at the chosen threshold, {name} is {reached:.2f} on the {counted.sum():,} validation "
        f"rows {what}. On new rows it may be as low as {lowest:.2f}."
    )
    is_met = reached >= float(least) - 1e-9
    if is_met and lowest >= float(least) - SHORTFALL:
        return Finding("threshold-aim", "selection", "note", "", message, "")
    verdict = f"too few rows bear out {aim}" if is_met else f"no threshold reaches {aim}"
    fix = "aim lower, validate on more rows, or improve the model"
    return Finding("threshold-aim", "selection", "warning", "", f"{verdict}: {message}", fix)


def _merit(aim: str, false_negatives: np.ndarray, true_negatives: np.ndarray) -> np.ndarray:
    """How well each cut serves the aim."""
    positives, negatives = false_negatives[-1], true_negatives[-1]
    true_positives, false_positives = positives - false_negatives, negatives - true_negatives
    precision = true_positives / np.maximum(true_positives + false_positives, 1e-300)
    recall = true_positives / positives
    name, _, least = aim.partition("=")
    if least:
        held, free = (precision, recall) if name == "precision" else (recall, precision)
        return np.where(held >= float(least), 1 + free, held)
    mistakes = false_positives + false_negatives
    positive_f1 = 2 * true_positives / (2 * true_positives + mistakes)
    negative_f1 = 2 * true_negatives / (2 * true_negatives + mistakes)
    return {
        "auto": negatives * positive_f1 + positives * negative_f1,
        "f1": positive_f1 if positives <= negatives else negative_f1,
        "accuracy": true_positives + true_negatives,
        "balanced_accuracy": recall + true_negatives / negatives,
    }[name]
