"""Whether held-out values are the training values on another scale, as when a scaler is missed."""

from collections.abc import Iterator

import numpy as np

from heldout_callbacks.arrays import evenly, independent_fraction, is_measured
from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding
from heldout_callbacks.leakage.duplicates import FEWEST_ROWS
from heldout_callbacks.leakage.recorder import Record
from heldout_callbacks.leakage.rows import split_name

_LEVELS = np.linspace(0.1, 0.9, 9)
FEWEST_INDEPENDENT = 16  # independent held-out rows that are needed to measure a spread
WIDEST_TABLE = 512  # the values of wider rows are pooled, as pixels are
SAME_SHAPE = 0.3  # the mean distance between the deciles of the standardized values
# The ratio of spreads, and the offset in standard deviations, that ordinary drift and augmentation
# stay below. All the pixels of a split measure a scale far more exactly than one column does.
OF_A_COLUMN, OF_PIXELS = (3, 4), (1.8, 2)
OTHER_UNITS = 20  # a factor that nothing but a change of units gives


def find_scale_mismatches(held: Record, train: Record, where: str) -> Iterator[Finding | None]:
    """Compare each input that the step uses, and a numeric target."""
    names = [] if train.flattened else list(train.inputs)
    if train.labels is None:
        names.append(train.target)
    for name in filter(train.is_used, names):
        if name in held.sample and not held.usage.brings_to_scale_of(train.usage, name):
            ours, theirs = held.sample[name], train.sample[name]
            if is_measured(ours) or is_measured(theirs):
                yield _mismatch(ours, theirs, name, where)


def _mismatch(held: np.ndarray, train: np.ndarray, name: str, where: str) -> Finding | None:
    """Whether one field's held-out values are distributed as in training, but on another scale."""
    if min(len(held), len(train)) < FEWEST_ROWS:
        return None
    table = held.ndim <= 2 and held.shape[1:] == train.shape[1:] and held[0].size <= WIDEST_TABLE
    ours, theirs = (_columns(rows, table) for rows in (held, train))
    varying = (ours.std(0) > 0) & (theirs.std(0) > 0)
    if not varying.any():
        return None
    ours, theirs = ours[:, varying], theirs[:, varying]

    ratios = np.log(_widths(ours) / _widths(theirs))
    measured = np.isfinite(ratios).sum(0) > (1 if table else 0)
    # The log ratio nearest to 0, or 0 if their signs differ: augmentation changes only some widths.
    stretch = np.fmin.reduce(ratios).clip(min=0) + np.fmax.reduce(ratios).clip(max=0)
    offset = np.abs(np.median(ours, 0) - np.median(theirs, 0))
    offset /= np.maximum(ours.std(0), theirs.std(0))
    same_shape = np.abs(_shape(ours) - _shape(theirs)).mean(0) < SAME_SHAPE
    least, far = OF_A_COLUMN if table else OF_PIXELS
    differs = same_shape & ((np.abs(stretch) > np.log(least)) | (offset > far))
    # A trend or a few groups wander off by themselves, and amount to few independent rows.
    independent = independent_fraction(held)
    differs &= 2 * independent >= 1 and independent * len(held) >= FEWEST_INDEPENDENT
    distance = np.maximum(stretch if table else np.abs(stretch), np.log1p(offset))
    differs |= distance > np.log(OTHER_UNITS)
    alone = measured & same_shape & (stretch > np.log(OTHER_UNITS))
    if not alone.any() and (not measured.any() or 2 * differs[measured].mean() < 1):
        return None
    column = int(np.argmax((differs & measured) * (np.abs(stretch) + offset)))
    part = f"column {np.flatnonzero(varying)[column]} of {name}" if len(varying) > 1 else name
    a, b = theirs[:, column], ours[:, column]
    message = (
        f"{part} has mean {a.mean():.3g} and standard deviation {a.std():.3g} in training, but "
        f"{b.mean():.3g} and {b.std():.3g} in the {split_name(where)} rows, so the model is "
        "scored on values unlike any that it learned from."
    )
    fix = "apply the training set's normalization and units to every split"
    return finding("scale-differs", "warning", where, message, fix)


def _columns(rows: np.ndarray, table: bool) -> np.ndarray:
    if table:
        return rows[evenly(len(rows), 1024)].reshape(-1, rows[0].size).astype(np.float64)
    values = rows.ravel()
    return np.random.default_rng(0).choice(values, min(len(values), 2**15))[:, None] * 1.0


def _widths(columns: np.ndarray) -> np.ndarray:
    """Three measures of each column's spread, NaN where one is 0, as in a sparse column."""
    q = np.quantile(columns, [0.005, 0.1, 0.9, 0.995], axis=0)
    widths = np.stack([columns.std(0), q[2] - q[1], q[3] - q[0]])
    widths[2, widths[1] == 0] = 0
    return np.where(widths > 0, widths, np.nan)


def _shape(columns: np.ndarray) -> np.ndarray:
    return (np.quantile(columns, _LEVELS, axis=0) - columns.mean(0)) / columns.std(0)
