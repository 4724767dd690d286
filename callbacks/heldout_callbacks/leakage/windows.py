"""Whether held-out windows of a series overlap the training windows in time."""

from collections.abc import Iterator, Mapping

import numpy as np

from heldout_callbacks.arrays import among, evenly
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.hashing import hash_rows, mix

# Of the values to forecast: windows that are split without a gap share a few at the seam.
NOTED, MORE_THAN_A_SEAM = 0.01, 0.15
BY_CHANCE = 0.02  # of the stretches: if more recur when played backwards, they are too short
# A random split of sliding windows continues nearly all of them, and one by time only a few.
CONTINUED, SLIDING, FEWEST_WINDOWS = 0.25, 0.4, 8
SHORTEST_WINDOW = 4
_FIX = "split the series by time first, and then cut each part into windows"


def find_overlapping_windows(
    held: np.ndarray, train: np.ndarray, where: str = "val", sampled: float = 1.0
) -> Finding | None:
    """Held-out input windows that end inside a training window, which so holds their future.

    Args:
        held: Held-out windows, with time on the second or third axis.
        train: Training windows of the same shape.
        where: The name of the held-out split.
        sampled: The fraction of the training set that `train` holds.
    """
    found = _continued(held[evenly(len(held), 1024)], train, sampled)
    if not found.any():
        return None
    message = (
        f"{found.mean():.0%} of the windows end inside a training window, "
        "so the model is trained on the very values that it is to predict."
    )
    return Finding("windows-overlap", "leakage", "warning", where, message, _FIX)


def find_overlapping_targets(
    held: Mapping[str, np.ndarray],
    train: Mapping[str, np.ndarray],
    target: str,
    where: str = "val",
    guessed: bool = False,
) -> Finding | None:
    """Forecast targets that cover moments which are training targets too.

    Args:
        held: Each field of the held-out rows. Windows have time on the second axis.
        train: The same fields of the training rows.
        target: The field that holds the values to forecast.
        where: The name of the held-out split.
        guessed: Whether `target` may be something else, such as a calendar, which recurs without
            any leak. Then every series in the rows has to recur.
    """
    fraction = _recurring(target, held, train) if target in held.keys() & train.keys() else None
    if not fraction or fraction < NOTED:
        return None
    others = (_recurring(name, held, train) for name in held if name != target and name in train)
    if guessed and any(other is not None and other < fraction / 2 for other in others):
        return None
    message = (
        f"about {fraction:.0%} of the values to forecast are training targets too, "
        "so the score rewards remembering them."
    )
    severity: Severity = "warning" if fraction >= MORE_THAN_A_SEAM else "note"
    return Finding("windows-overlap", "leakage", severity, where, message, _FIX)


def _recurring(
    name: str, held: Mapping[str, np.ndarray], train: Mapping[str, np.ndarray]
) -> float | None:
    """The fraction of a field's stretches that training has too, or None if it is no series."""
    ours, theirs = held[name], train[name]
    if ours.dtype.kind != "f" or not 1 < ours.ndim < 5 or ours.shape[1:] != theirs.shape[1:]:
        return None
    tried = evenly(len(ours), 512)
    steps, known = _steps(ours[tried], 1), _steps(theirs[evenly(len(theirs), 2**15)], 1)
    # A target may begin with the end of its own input window, which is rightly in the past.
    given = np.zeros(steps.shape, bool)
    for rows in (rows[tried] for key, rows in held.items() if key != name):
        if rows.ndim == ours.ndim and rows.shape[2:] == ours.shape[2:]:
            window = _steps(rows, 1)
            for count in range(1, min(steps.shape[1], window.shape[1] + 1)):
                given[:, :count] |= (window[:, -count:] == steps[:, :count]).all()
    steps = steps[:, ~given[0]]
    for span in (span for span in (2, 3, 4, 6, 8, 12) if span <= steps.shape[1]):
        forward, backward = _stretches(steps, span), _stretches(steps[:, ::-1], span)[:, ::-1]
        moving = forward != backward  # a flat stretch recurs anywhere
        pool = _stretches(known, span)
        # Played backwards, a stretch recurs only by chance, as in rounded or periodic series.
        if not moving.any() or among(backward[moving], pool.ravel()).mean() > BY_CHANCE:
            continue
        if len(np.unique(pool[:, 0])) > len(pool) / 2:
            # An exact copy of a whole row is a duplicate, and shows no sliding.
            copies = among(hash_rows(ours[tried]), hash_rows(theirs))
            return float((among(forward, pool.ravel()) & ~copies[:, None])[moving].mean())
    return None


def _continued(held: np.ndarray, train: np.ndarray, sampled: float = 1.0) -> np.ndarray:
    """The held-out windows whose end lies inside a training window, which so holds their future."""
    for inside, by_chance in _recurrences(held, train):
        if inside.sum() >= max(FEWEST_WINDOWS, CONTINUED * sampled * len(held)) + 5 * by_chance:
            return inside
    return np.zeros(len(held), bool)


def slides(rows: np.ndarray, sampled: float = 1.0) -> bool:
    """Whether the rows are overlapping windows over a series of real numbers."""
    if (
        rows.dtype.kind != "f"
        or len(np.unique(rows.reshape(len(rows), -1)[:, -1])) < FEWEST_WINDOWS
    ):
        return False
    ends = rows[evenly(len(rows), 512)]
    _, which, counts = np.unique(hash_rows(ends.reshape(len(ends), -1)[:, -2:]), False, True, True)
    ends = ends[counts[which] <= len(ends) / 6]  # a blank margin recurs anywhere
    least = max(FEWEST_WINDOWS, SLIDING * sampled * len(ends))
    return len(ends) >= least and any(hit.sum() >= least for hit, _ in _recurrences(ends, rows))


def _recurrences(held: np.ndarray, train: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """For each axis that may be time: the rows whose end recurs at the likeliest earlier place in
    a training row, and how many recur at the very end of one, which sliding does not cause.
    """
    for axis in range(1, min(held.ndim, 3)):
        length = held.shape[axis]
        if length < SHORTEST_WINDOW:
            continue
        ends, steps = _steps(held, axis), _steps(train, axis)
        varied = held.dtype.kind == "f" and len(np.unique(steps[:, -1])) > len(steps) / 2
        span = 2 if varied else min(length // 2, 16)
        ends = _stretches(ends[:, -span:], span)[:, 0]
        hits = np.stack([among(ends, place) for place in _stretches(steps, span).T])
        yield hits[hits[:-1].sum(1).argmax()], int(hits[-1].sum())


def _steps(windows: np.ndarray, axis: int) -> np.ndarray:
    """A hash for each of the last 128 moments of each window."""
    moved = np.moveaxis(windows, axis, 1)[:, -128:]
    return hash_rows(moved.reshape(len(moved) * moved.shape[1], -1)).reshape(len(moved), -1)


def _stretches(steps: np.ndarray, span: int) -> np.ndarray:
    """A hash for each run of `span` moments."""
    weights = mix(np.arange(1, span + 1, dtype=np.uint64))
    return np.lib.stride_tricks.sliding_window_view(steps, span, axis=1) @ weights
