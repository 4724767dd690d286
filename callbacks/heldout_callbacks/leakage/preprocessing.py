"""Whether a scaler or imputer was fitted on held-out rows, by the exact marks that it leaves."""

from typing import Any

import numpy as np
import torch
from torch.utils import data

from heldout_callbacks.arrays import evenly, value_counts
from heldout_callbacks.findings import Finding
from heldout_callbacks.observe.samplers import Selection


def find_preprocessing_leak(train: np.ndarray, held: list[np.ndarray]) -> Finding | None:
    """Statistics that are exact over all rows together, but not over the training rows.

    Args:
        train: The inputs of the whole training split.
        held: The inputs of each whole held-out split.
    """
    pools = (np.concatenate(held[: count + 1]) for count in range(len(held)))
    sign = next(filter(None, (_fitted_on_all(train, pool) for pool in pools)), None)
    if any(map(_fitted_on_itself, held)):
        message = "held-out rows were standardized with their own mean and standard deviation."
    elif sign:
        message = (
            f"{sign} over training and held-out rows together, but not over the training "
            "rows: the preprocessing was fitted before the split."
        )
    else:
        return None
    fix = "fit the preprocessing on the training rows alone, and apply it to the others"
    return Finding("scaler-saw-held-out", "leakage", "warning", "", message, fix)


def _fitted_on_all(train: np.ndarray, held: np.ndarray) -> str | None:
    """What was fitted on these two sets together, if anything. Each must be whole."""
    if min(len(train), len(held)) < 8:
        return None
    pool = np.concatenate([train, held])
    # A scaler may have had a statistic for each column, each channel, or only one.
    others = set(range(1, pool.ndim))
    for spanned in {(), tuple(others), tuple(others - {1}), tuple(others - {pool.ndim - 1})}:
        axes = (0, *spanned)
        centred, scaled = _standard(pool, axes)
        offset = np.abs(train.mean(axes, dtype=np.float64)).ravel()
        apart = offset > 30 * np.abs(pool.mean(axes, dtype=np.float64)).ravel() + 1e-5
        if _enough(centred & scaled & apart):
            return "the mean is 0 and the standard deviation is 1"
        if (centred & apart).sum() >= max(3, len(apart) / 2):
            return "the mean is 0"
    pool = pool.reshape(len(pool), -1)
    pool = pool[:, evenly(pool.shape[1], 64)]
    real = pool[:, (value_counts(pool[evenly(len(pool), 256)]) == 1).mean(0) > 0.5]
    scaled_by = _range_fitted(real, len(train)) if real.size else None
    return scaled_by or _filled_in(pool, len(train))


def _fitted_on_itself(held: np.ndarray) -> bool:
    """Whether a held-out set was standardized with statistics of its own."""
    return len(held) >= 8 and _enough(np.logical_and(*_standard(held, (0,))))


def _enough(columns: np.ndarray) -> bool:
    return bool(columns.sum() >= 1 + len(columns) // 50)


def _standard(rows: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Where the mean is 0, and where the variance is 1, far more exactly than by chance."""
    count = np.prod([rows.shape[axis] for axis in axes])
    mean = rows.mean(axes, dtype=np.float64)
    variance = np.square(rows).mean(axes, dtype=np.float64) - mean**2
    tolerance = min(2e-5, 2e-3 / np.sqrt(count))
    # A grid or a whole period of a wave is centred by symmetry, not by a scaler.
    lopsided = np.abs(rows.min(axes) + rows.max(axes)) > 1e-3 * rows.max(axes)
    centred = (np.abs(mean) < tolerance * np.sqrt(variance.clip(0))) & lopsided
    off = np.minimum(np.abs(variance - 1), np.abs(variance * count / (count - 1) - 1))
    return centred.ravel(), (off < 5 * tolerance).ravel()


def _range_fitted(pool: np.ndarray, trained: int) -> str | None:
    """A min-max scaler puts just one row at each end of a column; clipping puts any number."""
    if np.abs(pool).max() > 1 + 1e-6:
        return None
    steps = np.diff(np.sort(pool, axis=0), axis=0)
    multiples = steps / np.where(steps > 1e-5, steps, 1).min(0)
    if (np.abs(multiples - multiples.round()) < 0.02).all(0).any():
        return None  # on a grid that has 0 and 1 anyway, like pixels
    low = 0 if pool.min() > -1e-6 else -1
    ends = np.concatenate([pool <= low + 1e-8, pool >= 1 - 1.3e-7], axis=1)
    # Some columns may have been left unscaled.
    if ends.sum(0).max() == 1 and 2 * ends.sum() > ends.shape[1] + 1 and ends[trained:].any():
        return f"the range is exactly {low} to 1"
    return None


def _filled_in(pool: np.ndarray, trained: int) -> str | None:
    """Filling gaps with the mean leaves the mean where it was, as the commonest value."""
    head = pool[evenly(len(pool), 1024)]
    counts = value_counts(head)
    commonest = head[counts.argmax(0), np.arange(head.shape[1])]
    eligible = (
        (counts.max(0) >= 4) & ((counts == 1).sum(0) > 16) & (commonest != commonest.round(3))
    )
    pooled, own = (np.abs(p.mean(0, dtype=np.float64) - commonest) for p in (pool, pool[:trained]))
    filled = eligible & (pooled < 1e-6 * pool.std(0)) & (own > 100 * pooled + 1e-5 * pool.std(0))
    return "the value that fills the gaps is the mean" if filled.any() else None


def stored_inputs(parts: list[list[Selection]], most: int) -> list[np.ndarray]:
    """Each split's inputs, where its dataset keeps them in an array; then the rows left over."""
    if not all(len(part) == 1 for part in parts):
        return []
    chosen = [part[0] for part in parts]
    first = chosen[0].dataset
    left = np.ones(len(first), bool)
    for selection in chosen:
        if selection.dataset is first:
            left[selection.rows] = False
    if left.any():
        chosen.append(Selection(first, np.flatnonzero(left)))
    arrays = [_stored(selection.dataset) for selection in chosen]
    if any(array is None for array in arrays):
        return []
    rows = sum(len(selection.rows) for selection in chosen)
    if rows > most:
        return []
    return [
        np.nan_to_num(array[:, : most // rows][selection.rows], copy=False)  # type: ignore[index]
        for array, selection in zip(arrays, chosen, strict=True)
    ]


def _stored(dataset: Any) -> np.ndarray | None:
    parts = getattr(dataset, "__dict__", {})
    for part in parts["tensors"] if type(dataset) is data.TensorDataset else parts.values():
        if isinstance(part, torch.Tensor) and part.dtype in (torch.float32, torch.float64):
            part = part.detach().numpy() if part.is_cpu and not part.is_sparse else None
        if type(part) is np.ndarray and part.dtype.kind == "f" and part.ndim == 2:  # noqa: SIM102
            if len(part) == len(dataset):
                return part
    return None
