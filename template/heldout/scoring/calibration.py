"""Platt scaling: from a model's probabilities to ones that match how often it is right."""

import numpy as np
from scipy.special import expit, logit

CERTAIN = 1e-7  # probabilities are kept this far from 0 and 1
STEPS = 25  # Newton's method needs about ten


def calibrated(
    probabilities: np.ndarray, outcomes: np.ndarray, weights: np.ndarray, new: np.ndarray
) -> np.ndarray:
    """Fit a logistic regression on each column's logits, and apply it to `new` probabilities.

    A weak prior pulls towards no change, so that a few rows, or rows without a mistake, do not
    give a wild result.

    Args:
        probabilities: Shaped (rows,) or (rows, labels).
        outcomes: 0 or 1, in the same shape.
        weights: One for each row, which add up to the number of rows that they are worth.
        new: Probabilities with the same columns.
    """
    x, new_x = (
        logit(p.reshape(len(p), -1).clip(CERTAIN, 1 - CERTAIN)) for p in (probabilities, new)
    )
    centre, scale = x.mean(0), x.std(0) + 1e-9
    features = np.stack([np.ones_like(x), (x - centre) / scale], axis=-1)
    unchanged = np.stack([centre, scale], axis=-1)
    coefficients = np.zeros_like(unchanged)  # from here, Newton's steps do not overshoot
    for _ in range(STEPS):
        fitted = expit(np.einsum("rlk,lk->rl", features, coefficients))
        errors = weights[:, None] * (fitted - outcomes.reshape(x.shape))
        curvature = weights[:, None] * fitted * (1 - fitted)
        gradient = np.einsum("rl,rlk->lk", errors, features) + coefficients - unchanged
        hessian = np.einsum("rl,rlj,rlk->ljk", curvature, features, features) + np.eye(2)
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        coefficients -= step
        if np.abs(step).max() < 1e-6:
            break
    return expit(coefficients[:, 0] + coefficients[:, 1] * (new_x - centre) / scale).reshape(
        new.shape
    )
