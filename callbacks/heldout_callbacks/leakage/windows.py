"""Whether held-out windows of a series overlap the training windows in time."""

from collections.abc import Iterator

import numpy as np

from heldout_callbacks.arrays import among, evenly
from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.hashing import hash_rows, mix
from heldout_callbacks.leakage.duplicates import FEWEST_ROWS, TOLERATED
from heldout_callbacks.leakage.recorder import TARGET, Record
from heldout_callbacks.observe.batches import TEXT, Fields

# Windows that are split by time without a gap share less than this fraction of their targets.
MORE_THAN_A_SEAM = 0.15
# A stretch is a run of time steps. If more than this share recurs when reversed, it is too short.
BY_CHANCE = 0.02
# A random split of sliding windows continues nearly all of them, and one by time only a few.
CONTINUED, SLIDING = 0.25, 0.4
SHORTEST_WINDOW = 4
_FIX = "split the series by time first, and then cut each part into windows"


def find_overlapping_windows(held: Record, train: Record, where: str) -> Finding | None:
    """Shared forecast targets, or else held-out inputs that end inside a training window."""
    targets = _shared_targets(held, train, where)
    if targets and targets.severity == "warning":
        return targets
    return _continued_inputs(held, train, where) or targets


def _continued_inputs(held: Record, train: Record, where: str) -> Finding | None:
    """Warn if held-out windows end inside training windows, which then hold their future."""
    name = held.inputs[0]
    ours, theirs = held.sample[name], train.sample.get(name, train.sample[train.inputs[0]])
    only_words = all(held.sample[field].dtype == TEXT for field in held.inputs)
    if only_words or ours.shape[1:] != theirs.shape[1:]:
        return None
    ours = ours[evenly(len(ours), 1024)]
    least = max(FEWEST_ROWS, CONTINUED * len(train.sampled) / train.total * len(ours))
    for inside, by_chance in _recurrences(ours, theirs):
        if inside.sum() >= least + 5 * by_chance:
            message = (
                f"{inside.mean():.0%} of the windows end inside a training window, "
                "so the model is trained on the very values that it is to predict."
            )
            return finding("windows-overlap", "warning", where, message, _FIX)
    return None


def _shared_targets(held: Record, train: Record, where: str) -> Finding | None:
    """Forecast targets that cover moments which are training targets too."""
    target, guessed = _forecast_field(held, train)
    if target not in train.sample:
        return None
    fraction = _recurring(target, held.sample, train.sample)
    if not fraction or fraction < TOLERATED:
        return None
    if guessed:  # it may be a calendar, which recurs without a leak, so all series must recur
        names = (held.sample.keys() & train.sample.keys()) - {target}
        others = (_recurring(name, held.sample, train.sample) for name in names)
        if any(other is not None and other < fraction / 2 for other in others):
            return None
    message = (
        f"about {fraction:.0%} of the values to forecast are training targets too, "
        "so the score rewards remembering them."
    )
    severity: Severity = "warning" if fraction >= MORE_THAN_A_SEAM else "note"
    return finding("windows-overlap", severity, where, message, _FIX)


def _forecast_field(held: Record, train: Record) -> tuple[str, bool]:
    """The field of the values to forecast, or "", and whether it was guessed from its position."""
    sample, usage = held.sample, train.usage
    wide = [name for name, rows in sample.items() if rows.ndim > 1 and rows.dtype.kind == "f"]
    scored = [name for name in wide if name in (usage.targets | usage.subtracted) - usage.inputs]
    known = scored or [name for name in wide if TARGET.search(name)]
    if known:
        return min(reversed(known), key=lambda name: sample[name].size), False
    comes_last = len(wide) > 1 and wide[-1] == list(sample)[-1]
    return (wide[-1] if comes_last else ""), True


def _recurring(name: str, held: Fields, train: Fields) -> float | None:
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


def slides(rows: np.ndarray) -> bool:
    """Whether the rows are overlapping windows over a series of real numbers."""
    last_values = np.unique(rows.reshape(len(rows), -1)[:, -1])
    if rows.dtype.kind != "f" or len(last_values) < FEWEST_ROWS:
        return False
    ends = rows[evenly(len(rows), 512)]
    _, which, counts = np.unique(hash_rows(ends.reshape(len(ends), -1)[:, -2:]), False, True, True)
    ends = ends[counts[which] <= len(ends) / 6]  # a blank margin recurs anywhere
    least = max(FEWEST_ROWS, SLIDING * len(ends))
    return len(ends) >= least and any(hit.sum() >= least for hit, _ in _recurrences(ends, rows))


def _recurrences(held: np.ndarray, train: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """Look for the end of each held-out window inside the training windows.

    For each axis that may be time, yields which ends recur at the likeliest earlier place, and how
    many recur at the very end. Sliding does not cause the latter, so they measure chance.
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
    """A hash for each of the last 128 time steps of each window."""
    moved = np.moveaxis(windows, axis, 1)[:, -128:]
    return hash_rows(moved.reshape(len(moved) * moved.shape[1], -1)).reshape(len(moved), -1)


def _stretches(steps: np.ndarray, span: int) -> np.ndarray:
    """A hash for each run of `span` time steps."""
    weights = mix(np.arange(1, span + 1, dtype=np.uint64))
    return np.lib.stride_tricks.sliding_window_view(steps, span, axis=1) @ weights
