"""Whether a scaler was fitted on held-out rows, by the exact marks that it leaves."""

from collections.abc import Iterator

import numpy as np

from heldout_callbacks.arrays import evenly, value_counts
from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding, Reporter
from heldout_callbacks.leakage.duplicates import FEWEST_ROWS
from heldout_callbacks.leakage.splits import Split

ROUNDING = 2e-5  # the most that float32 leaves of a mean that was subtracted
BY_CHANCE = 2e-3  # the mean of other rows lies within so many standard errors of 0 once in 600
APART = 30  # a mean that is this many times the observed rounding error is surely not 0
ONE_IN = 50  # one column in so many may look scaled by chance
END = 1.3e-7  # one step of float32 below 1


def find_scalers(train: Split, held: list[Split], reporter: Reporter) -> Iterator[Finding | None]:
    """Judge each real-valued input. Only whole splits can show what a scaler was fitted on."""
    records = [train.record, *(split.record for split in held if not split.fraction_in(train))]
    if not all(r.whole and len(r.sampled) == len(r) and not r.flattened for r in records):
        reporter.skip("scaler-saw-held-out", "the splits were not seen whole")
        return
    for name in train.record.inputs:
        arrays = [record.sample[name] for record in records if name in record.sample]
        if len({array.shape[1:] for array in arrays}) == 1 and arrays[0].dtype.kind == "f":
            yield _scaler(arrays[0], arrays[1:])


def _scaler(train: np.ndarray, held: list[np.ndarray]) -> Finding | None:
    """Warn if the scaling is exact over held-out rows, alone or pooled with the training rows."""
    held = [rows for rows in held if len(rows) >= FEWEST_ROWS]
    pools = (np.concatenate([train, *held[: count + 1]]) for count in range(len(held)))
    signs = (_standardized(pool, len(train)) or _in_range(pool, len(train)) for pool in pools)
    sign = next(filter(None, signs), None)
    if any(_enough(_standard(rows, (0,))) for rows in held):
        message = "held-out rows were standardized with their own mean and standard deviation."
    elif sign:
        message = (
            f"{sign} over training and held-out rows together, but not over the training "
            "rows: the preprocessing was fitted before the split."
        )
    else:
        return None
    fix = "fit the preprocessing on the training rows alone, and apply it to the others"
    return finding("scaler-saw-held-out", "warning", "", message, fix)


def _standardized(pool: np.ndarray, trained: int) -> str | None:
    # A scaler may have had a statistic for each column, each channel, or only one.
    others = set(range(1, pool.ndim))
    for spanned in {(), tuple(others), tuple(others - {1}), tuple(others - {pool.ndim - 1})}:
        axes = (0, *spanned)
        own, pooled = (np.abs(x.mean(axes, np.float64)).ravel() for x in (pool[:trained], pool))
        if _enough(_standard(pool, axes) & (own > APART * pooled + ROUNDING / 2)):
            return "the mean is 0 and the standard deviation is 1"
    return None


def _enough(columns: np.ndarray) -> bool:
    return bool(columns.sum() > len(columns) // ONE_IN)


def _standard(rows: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Mask the columns whose mean is 0 and variance is 1, far more exactly than by chance."""
    count = np.prod([rows.shape[axis] for axis in axes])
    mean = rows.mean(axes, dtype=np.float64)
    variance = np.square(rows).mean(axes, dtype=np.float64) - mean**2
    tolerance = min(ROUNDING, BY_CHANCE / np.sqrt(count))
    # A grid or a whole period of a wave is centred by symmetry, not by a scaler.
    lopsided = ~np.isclose(-rows.min(axes), rows.max(axes), rtol=1e-3)
    off = np.minimum(np.abs(variance - 1), np.abs(variance * count / (count - 1) - 1))
    return ((np.abs(mean) < tolerance) & lopsided & (off < 5 * tolerance)).ravel()


def _in_range(pool: np.ndarray, trained: int) -> str | None:
    """Describe the sign of a min-max scaler, if any: just one row at each end, unlike clipping."""
    pool = pool.reshape(len(pool), -1)
    pool = pool[:, evenly(pool.shape[1], 64)]
    # Codes and pixels repeat, and reach 0 and 1 without any scaler.
    pool = pool[:, 2 * (value_counts(pool[evenly(len(pool), 256)]) == 1).mean(0) > 1]
    if not pool.size or np.abs(pool).max() > 1 + ROUNDING:
        return None
    low = 0 if pool.min() > -ROUNDING else -1
    ends = np.concatenate([pool <= low + END, pool >= 1 - END], axis=1)
    steps = np.diff(np.sort(pool, axis=0), axis=0)
    multiples = steps / np.where(steps > ROUNDING, steps, 1).min(0)
    on_a_grid = np.isclose(multiples, multiples.round(), atol=0.02).all(0).any()
    # Some columns may have been left unscaled.
    scaled = ends.sum(0).max() == 1 and 2 * ends.sum() > ends.shape[1] + 1 and not on_a_grid
    return f"the range is exactly {low} to 1" if scaled and ends[trained:].any() else None
