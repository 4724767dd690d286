"""Whether an input column is the target in another form."""

from collections.abc import Sequence

import numpy as np

from heldout_callbacks.findings import Finding, Severity


def find_target_leakage(
    x: np.ndarray, y: np.ndarray, names: Sequence[str], classes: bool
) -> list[Finding]:
    """An error for each column that is exactly the target, and a warning for one that nearly is.

    Args:
        x: A matrix of training rows.
        y: The target of each.
        names: The name of each column.
        classes: Whether the target is a class, and not a quantity.
    """
    findings = []
    for column in target_columns(x, y, classes):
        # Values that follow from the target alone are no measurement of anything else.
        values, targets = x[:, column], len(np.unique(y))
        exact = np.unique(np.stack([values, y]), axis=1).shape[1] == targets
        exact = exact and (targets < len(y) / 4 or abs(np.corrcoef(values, y)[0, 1]) > 1 - 1e-9)
        message = f"this column is {'' if exact else 'all but '}the target in another form."
        fix = "if it is unknown at prediction time, drop it"
        severity: Severity = "error" if exact else "warning"
        findings.append(
            Finding("target-in-inputs", "leakage", severity, names[column], message, fix)
        )
    return findings


def target_columns(x: np.ndarray, y: np.ndarray, classes: bool) -> list[int]:
    """The columns of `x` that are the target `y` in other units, perhaps with a little noise.

    A column that merely separates the classes is not one: an easy task is no fault.
    """
    varying = np.flatnonzero((x != x[0]).any(0))
    if len(y) < 32 or len(varying) < 2 or (y == y[0]).all():
        return []
    x = x[:, varying].astype(np.float64)
    found = _encoding_classes(x, y) if classes else _encoding_number(x, y.astype(np.float64))
    return varying[found].tolist()


def _encoding_classes(x: np.ndarray, y: np.ndarray) -> list[int]:
    _, first, y, sizes = np.unique(y, True, True, True)
    if len(y) - sizes.max() < 8 or len(sizes) > len(y) / 4:
        return []
    same = x == x[first][y]
    exact = np.flatnonzero(same.all(0))
    if len(exact):
        tells_all = len(np.unique(x[first][:, exact], axis=0)) == len(sizes)
        few = len(exact) <= len(sizes) + 1 and len(exact) < x.shape[1]
        return exact.tolist() if tells_all and few else []
    if len(sizes) == 2:
        # Filled in only after the outcome: one class has one value, which the other never has.
        marks = [((x == x[row]) == (y == y[row])[:, None]).all(0) for row in first]
        after = np.flatnonzero(marks[0] | marks[1])
        if len(after) == 1 and len(np.unique(x[:, after])) > max(8, min(sizes.min() / 2, 20)):
            return after.tolist()
    order = np.argsort(y, kind="stable")
    means = np.add.reduceat(x[order], sizes.cumsum() - sizes) / sizes[:, None]
    within = np.square(x - means[y]).sum(0) / (len(y) - len(sizes))
    explained = 1 - within / x.var(0, ddof=1)
    best = int(explained.argmax())
    # In clusters the variance is alike in every column; a copy of the label has next to none.
    tight = within[best] < np.median(within) / 4
    sole = _stands_alone(explained, len(y), 0.9, 0.5) or _stands_alone(explained, 0, 0.995, 0.5)
    return [best] if tight and sole and len(np.unique(x[:, best])) > 2 * len(sizes) else []


def _encoding_number(x: np.ndarray, y: np.ndarray) -> list[int]:
    linear = _explained(x, y)
    exact = np.flatnonzero(linear > 1 - 1e-9)
    if len(exact):
        return exact.tolist() if len(exact) <= min(2, x.shape[1] / 2) else []
    explained = linear.copy()
    for column in np.argsort(linear)[-3:]:  # by rank, for a logarithm and the like
        ranks = [np.searchsorted(np.sort(v), v).astype(float) for v in (x[:, column], y)]
        explained[column] = max(linear[column], _explained(ranks[0][:, None], ranks[1])[0])
    return [int(explained.argmax())] if _stands_alone(explained, len(y), 0.985, 0.8) else []


def _explained(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return ((y - y.mean()) @ (x - x.mean(0)) / len(y)) ** 2 / (x.var(0) * y.var())


def _stands_alone(explained: np.ndarray, rows: int, least: float, most: float) -> bool:
    """Whether one column explains over `least` of the target, and no other over `most`.

    Given `rows`, the others must also explain something: else that one column is the task.
    """
    if len(explained) < 4:
        return False
    second, best = np.sort(explained)[-2:]
    informative = not rows or second > max(0.05, (12 + 2 * np.log(len(explained))) / rows)
    return bool(best > least and second < most and informative)
