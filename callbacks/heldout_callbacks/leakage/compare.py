"""The leakage statistics, applied to what was seen of two splits and put into words."""

from collections.abc import Iterator

import numpy as np

from heldout_callbacks._internal.arrays import among, evenly
from heldout_callbacks._internal.batches import TEXT
from heldout_callbacks.findings import Finding
from heldout_callbacks.leakage import duplicates, near_duplicates, target_leakage
from heldout_callbacks.leakage import windows as windowing
from heldout_callbacks.leakage.duplicates import TOLERATED
from heldout_callbacks.leakage.recorder import Split, stack

FEWEST_ROWS = 8


def _paired(held: Split, other: Split) -> tuple[list[str], list[str]]:
    """The fields that correspond. Batches of different make are compared by their widest."""
    if held.inputs and held.inputs[0] in other.hashes:
        names = [name for name in held.content if name in other.hashes]
        return names, names
    return held.inputs[:1], other.inputs[:1]


def _matrices(held: Split, other: Split) -> tuple[np.ndarray, np.ndarray]:
    """The inputs of both samples, side by side in the same columns."""
    pairs = [pair for pair in zip(*_paired(held, other), strict=False) if pair[0] in held.inputs]
    blocks = [
        stack([held.sample[mine], other.sample.get(theirs, held.sample[mine][:1])])
        for mine, theirs in pairs
    ]
    # Bytes are pixels, which can be near each other; other whole numbers are codes, which cannot.
    real = any(block.dtype.kind == "f" or block.dtype == np.uint8 for block in blocks)
    kind = np.float32 if real else np.int64
    both = np.concatenate([block.reshape(len(block), -1).astype(kind) for block in blocks], axis=1)
    return both[: len(held.sampled)], both[len(held.sampled) :]


def copied_share(held: Split, other: Split) -> float:
    """The share of `held` that is in `other`, or 0 if it is slight or chance explains it."""
    mine, theirs = _paired(held, other)
    if not mine or not theirs or min(len(held), len(other)) < FEWEST_ROWS:
        return 0.0
    ours, known = held.identity(mine), other.identity(theirs)
    shared = among(ours, known)
    # Having seen only part of the other split, we find only that part of the copies.
    seen = len(other) / other.total
    if shared.mean() <= TOLERATED * seen or (seen < 0.9 and shared.sum() < 5):
        return 0.0
    if duplicates.wholly_contained(ours, known):
        return 1.0
    if _recombined(held):
        return 0.0
    rows, more = _matrices(held, other)
    tried = evenly(len(rows), 2048)
    copies = duplicates.unlikely_copies(rows[tried], shared[held.sampled[tried]], more, len(known))
    return float(shared.mean()) if copies.mean() > TOLERATED * seen else 0.0


def _recombined(split: Split) -> bool:
    """Whether rows are pairs drawn from a pool of parts, so that some pairs come up twice."""
    wide = [name for name, rows in split.sample.items() if rows.ndim > 1]
    parts = [len(np.unique(split.hashes[name])) for name in wide]
    return len(wide) > 1 and len(np.unique(split.identity(wide))) > 1.25 * max(parts)


def repeated_share(held: Split, train: Split) -> float:
    """The share of a split that repeats an earlier row of it, beyond chance."""
    if len(held) < FEWEST_ROWS or not held.inputs:
        return 0.0
    _, which, counts = np.unique(held.identity(list(held.hashes)), False, True, True)
    share = 1 - len(counts) / len(held)
    if share <= 2 * TOLERATED or _recombined(held):
        return 0.0
    if len(counts) >= 16 and counts.min() == counts.max():
        return share
    rows, more = _matrices(held, train if train.sample else held)
    tried = evenly(len(rows), 2048)
    repeats = (counts[which] > 1)[held.sampled[tried]]
    copies = duplicates.unlikely_copies(
        rows[tried], repeats, more if train.sample else more[:0], len(held)
    )
    return share if copies.mean() > 2 * TOLERATED else 0.0


def kinship(held: Split, train: Split, where: str) -> Finding | None:
    """Held-out rows that are no copies of training rows, but not independent of them either."""
    mine, theirs = _paired(held, train)
    if not train.sample or not mine or not theirs or len(held) < FEWEST_ROWS:
        return None
    sampled = len(train.sampled) / train.total
    main = held.inputs[0]
    windows, others = held.sample[main], train.sample[theirs[mine.index(main)]]
    words = all(held.sample[name].dtype == TEXT for name in held.inputs)
    if windows.shape[1:] == others.shape[1:] and not words:
        found = windowing.continued(windows[evenly(len(windows), 1024)], others, sampled)
        if found.any():
            message = (
                f"{_share(found)} of the windows end inside a training window, "
                "so the model is trained on the very values that it is to predict."
            )
            fix = "split the series by time first, and then cut each part into windows"
            return Finding("windows-overlap", "leakage", "warning", where, message, fix)
        if windowing.slides(others, sampled):
            return None  # split by time; a series that repeats itself is not leaking

    fix = "split by what the rows have in common (patient, user, source), and only then"
    fix += " augment or oversample"
    if name := _shared_group(held, train):
        message = f"{name} has the same values as in training, and each value has one label."
        return Finding("groups-across-splits", "leakage", "warning", where, message, fix)
    if _recombined(held):
        return None
    rows, pool = _matrices(held, train)
    tried = evenly(len(rows), 256)
    found = near_duplicates.near_copies(rows[tried], pool, _classes(train), sampled, words=words)
    if not found.any() and windows.ndim > 2 and windows.shape[1:] == others.shape[1:]:
        found = near_duplicates.rearranged(windows, others)
    if not found.any():
        return None
    message = (
        f"{_share(found)} of the rows are near copies or blends of a few training rows, "
        "so the score rewards remembering them."
    )
    return Finding("near-copies", "leakage", "warning", where, message, fix)


def _share(found: np.ndarray) -> str:
    return f"{(found > 0).mean():.0%}"


def _classes(train: Split) -> np.ndarray | None:
    """The target if it is a class; where the target is in doubt, the field with fewest values."""
    tags = [train.tags[train.target]] if train.target else train.tags.values()
    return min(filter(is_class, tags), key=lambda labels: len(np.unique(labels)), default=None)


def is_class(labels: np.ndarray) -> bool:
    return labels.dtype.kind != "f" or bool((labels == labels.round()).all())


def _shared_group(held: Split, train: Split) -> str | None:
    for name, ids in train.tags.items():
        if name == train.target or name not in held.tags or not is_class(ids):
            continue
        targets = [train.target] if train.target else [tag for tag in train.tags if tag != name]
        decides = any(
            len(np.unique(train.tags[target])) < len(np.unique(ids)) / 2
            and target_leakage.decides_label(ids, train.tags[target])
            for target in targets
        )
        if decides and np.isin(held.tags[name], ids).mean() > 0.25:
            return name
    if train.target is None:
        return None
    for name in train.inputs:
        x = train.sample[name]
        if x.ndim == 2 and name in held.sample and held.sample[name].shape[1:] == x.shape[1:]:
            for column in target_leakage.personal_columns(x[:, :128], train.tags[train.target]):
                if np.isin(held.sample[name][:, column], x[:, column]).mean() > 0.25:
                    return f"column {column} of {name}"
    return None


def target_in_inputs(train: Split) -> Iterator[Finding]:
    if train.target is None:
        return
    tried = evenly(len(train.sampled), 2048)
    y = train.tags[train.target][tried]
    classes = is_class(y) and len(np.unique(y)) <= len(y) / 4
    blocks = [train.sample[name][tried].reshape(len(y), -1) for name in train.inputs]
    if not blocks:
        return
    x = np.concatenate(blocks, axis=1)
    rows = evenly(len(y), max(128, 2**19 // x.shape[1]))
    columns = target_leakage.target_columns(x[rows], y[rows], classes)
    starts = np.cumsum([0, *(block.shape[1] for block in blocks)])
    for column in columns[:1]:
        block = starts.searchsorted(column, "right") - 1
        if column + 1 not in starts and windowing.slides(train.sample[train.inputs[block]]):
            continue  # an earlier value of a series that repeats itself
        message = (
            f"column {column - starts[block]} of {train.inputs[block]} is the target "
            f"({train.target}) in another form, so the scores say nothing of new data."
        )
        fix = "drop whatever is not known at the time of prediction"
        yield Finding("target-in-inputs", "leakage", "warning", train.inputs[block], message, fix)


def series_of(splits: list[Split]) -> list[np.ndarray]:
    """Each split's own values of the series that its windows and targets were cut from."""
    parts, known = [], np.zeros(0, np.float32)
    for split in splits:
        values = [rows.ravel() for rows in split.sample.values() if rows.dtype.kind == "f"]
        parts.append(np.setdiff1d(np.concatenate([known, *values]), known)[:, None])
        known = np.append(known, parts[-1])
    return parts


def preprocessing(train: np.ndarray, held: list[np.ndarray]) -> Finding | None:
    """`train` and each of `held` are the same field of whole splits."""
    fix = "fit the preprocessing on the training rows alone, and apply it to the others"
    if any(map(target_leakage.fitted_on_itself, held)):
        message = "held-out rows were standardized with their own mean and spread."
        return Finding("scaler-saw-held-out", "leakage", "warning", "", message, fix)
    for count in range(1, len(held) + 1):
        if sign := target_leakage.fitted_on_all(train, np.concatenate(held[:count])):
            message = (
                f"{sign} over training and held-out rows together, but not over the training "
                "rows: the preprocessing was fitted before the split."
            )
            return Finding("scaler-saw-held-out", "leakage", "warning", "", message, fix)
    return None
