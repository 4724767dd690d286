"""Whether the inputs know the target, or know the held-out rows. Plain functions on arrays."""

import numpy as np

from heldout_callbacks._internal.arrays import evenly, value_counts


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
    # In clusters the spread is alike in every column; a copy of the label has next to none.
    tight = within[best] < np.median(within) / 4
    sole = _stands_alone(explained, len(y), 0.9, 0.5) or _stands_alone(explained, 0, 0.995, 0.5)
    return [best] if tight and sole and len(np.unique(x[:, best])) > 2 * len(sizes) else []


def _encoding_number(x: np.ndarray, y: np.ndarray) -> list[int]:
    linear = _explained(x, y)
    if len(exact := np.flatnonzero(linear > 1 - 1e-9)):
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


def fitted_on_all(train: np.ndarray, held: np.ndarray) -> str | None:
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
            return "the mean is 0 and the spread is 1"
        if (centred & apart).sum() >= max(3, len(apart) / 2):
            return "the mean is 0"
    pool = pool.reshape(len(pool), -1)
    pool = pool[:, evenly(pool.shape[1], 64)]
    real = pool[:, (value_counts(pool[evenly(len(pool), 256)]) == 1).mean(0) > 0.5]
    scaled_by = real.size and (
        _range_fitted(real, len(train)) or _quartiles_fitted(real, len(train))
    )
    return scaled_by or _filled_in(pool, len(train))


def fitted_on_itself(held: np.ndarray) -> bool:
    """Whether a held-out set was standardized with statistics of its own."""
    return len(held) >= 8 and _enough(np.logical_and(*_standard(held, (0,))))


def _enough(columns: np.ndarray) -> bool:
    return bool(columns.sum() >= 1 + len(columns) // 50)


def _standard(rows: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Where the mean is 0, and where the spread is 1, both far more exactly than by chance."""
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


def decides_label(groups: np.ndarray, labels: np.ndarray) -> bool:
    """Whether these are ids of many small groups, each of which has a single label."""
    _, first, which = np.unique(groups, return_index=True, return_inverse=True)
    if len(first) < 14 or not 2 <= len(groups) / len(first) <= 64:
        return False
    _, sizes = np.unique(labels, return_counts=True)
    beyond_chance = (len(groups) - len(first)) * (1 - sizes.max() / len(labels)) > 15
    return bool(beyond_chance and (labels == labels[first][which]).all())


def personal_columns(x: np.ndarray, labels: np.ndarray) -> list[int]:
    """The columns of real numbers that act as ids, like a patient's exact age at entry."""
    if x.dtype.kind != "f":
        return []
    head = x[: 2**16 // x.shape[1]]
    found = []
    for column in np.flatnonzero((head != head.round()).any(0) & (value_counts(head) > 1).any(0)):
        if decides_label(x[:, column], labels):
            # A measurement would give neighbouring values the same label; a code is evenly spaced.
            values, first = np.unique(x[:, column], return_index=True)
            steps = np.diff(values)
            if (
                labels[first[1:]] != labels[first[:-1]]
            ).mean() > 0.2 and steps.std() > steps.mean() / 2:
                found.append(int(column))
    return found
