"""The probability above which a binary model says yes, chosen on validation rows."""

import re

import numpy as np

from heldout.errors import UserError
from heldout.task import Task

RARE = 0.15  # of the rows; above this share, 0.5 serves about as well as a chosen threshold
FOLDS = 8
_AIM = r"f1|accuracy|balanced_accuracy|(precision|recall)=(0?\.\d+|1)"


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
    """The best threshold for an aim. F1 is that of the rarer class.

    `precision=P` gives the most recall at that precision, and `recall=R` the most precision.
    """
    values, place = np.unique(probabilities, return_inverse=True)
    # Cut k says no to the k lowest values.
    missed, refused = (
        np.cumsum(np.bincount(place + 1, weights * (targets == label), len(values) + 1))
        for label in (1, 0)
    )
    if not (missed[-1] and refused[-1]):
        return 0.5
    hits, alarms = missed[-1] - missed, refused[-1] - refused
    rare = hits if missed[-1] <= refused[-1] else refused
    precision, recall = hits / np.maximum(hits + alarms, 1e-300), hits / missed[-1]
    name, _, least = aim.partition("=")
    if least:
        held, free = (precision, recall) if name == "precision" else (recall, precision)
        merit = np.where(held >= float(least), 1 + free, held)
    else:
        merit = {
            "f1": 2 * rare / (2 * rare + alarms + missed),
            "accuracy": hits + refused,
            "balanced_accuracy": recall + refused / refused[-1],
        }[name]
    cut = int(merit.argmax())
    return float(np.concatenate([[0], values, [1]])[cut : cut + 2].mean())


def cross_fitted(
    aim: str, probabilities: np.ndarray, targets: np.ndarray, weights: np.ndarray, block: np.ndarray
) -> np.ndarray:
    """For each row, the threshold that the other folds choose, so that it flatters no score."""
    fold = block % FOLDS
    others = (weights * (fold != each) for each in range(FOLDS))
    return np.array([choose(aim, probabilities, targets, some) for some in others])[fold]
