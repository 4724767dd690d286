"""Whether a scaler or imputer was fitted on held-out rows, by the exact marks that it leaves."""

import numpy as np

from heldout_callbacks.arrays import evenly, value_counts
from heldout_callbacks.findings import Finding


def find_preprocessing_leak(train: np.ndarray, held: list[np.ndarray]) -> Finding | None:
    """Statistics that are exact over all rows together, but not over the training rows.

    Args:
        train: The inputs of the whole training split.
        held: The inputs of each whole held-out split.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 4))
        >>> x = (x - x.mean(0)) / x.std(0)
        >>> find_preprocessing_leak(x[:150], [x[150:]]).check
        'scaler-saw-held-out'
    """
    pools = (np.concatenate(held[: count + 1]) for count in range(len(held)))
    if any(map(_fitted_on_itself, held)):
        message = "held-out rows were standardized with their own mean and standard deviation."
    elif sign := next(filter(None, (_fitted_on_all(train, pool) for pool in pools)), None):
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
    scaled_by = real.size and (
        _range_fitted(real, len(train)) or _quartiles_fitted(real, len(train))
    )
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
    sizes = np.abs(pool) >= 1 - 1.3e-7
    for sign, reached, least in (
        (f"the range is exactly {low} to 1", ends, max(2, 0.6 * ends.shape[1])),
        ("the largest size is exactly 1", sizes, max(4, pool.shape[1])),
    ):
        if reached.sum(0).max() == 1 and reached.sum() >= least and reached[trained:].any():
            return sign
    return None


def _quartiles_fitted(pool: np.ndarray, trained: int) -> str | None:
    def scaled(rows: np.ndarray) -> np.ndarray:
        low, middle, high = np.quantile(rows, [0.25, 0.5, 0.75], axis=0)
        return (np.abs(middle) < 1e-6) & (np.abs(high - low - 1) < 1e-5)

    fitted = (scaled(pool) & ~scaled(pool[:trained])).mean() > 0.5
    return "the median is 0 and the quartiles are 1 apart" if fitted else None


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
