"""Whether the splits' class labels mean the same, are as common, and are mixed within batches."""

import numpy as np

from heldout_callbacks.arrays import evenly
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.leakage.rows import split_name


def find_label_shift(
    held: np.ndarray,
    train: np.ndarray,
    where: str = "val",
    independent: float = 1.0,
    resampled: bool = False,
) -> Finding | None:
    """Held-out classes that training lacks, or classes that are far more common in one split.

    Args:
        held: The class of each held-out row.
        train: The class of each training row.
        where: The name of the held-out split.
        independent: The fraction of the held-out rows that count as independent draws.
        resampled: Whether a sampler sets the training frequencies on purpose.
    """
    count = independent * len(held)
    unseen = ~np.isin(held, train)
    # Good and Turing: a new row's class is unseen about as often as a class has only one row.
    singles = (np.unique(train, return_counts=True)[1] == 1).sum() / len(train)
    if unseen.mean() > 0.05 + 3 * singles and unseen.mean() * count >= 4:
        classes = ", ".join(map(_named, np.unique(held[unseen])[:5]))
        message = (
            f"{unseen.mean():.0%} of the {split_name(where)} rows have a label that no training "
            f"row has ({classes}), so they must fail."
        )
        fix = "code the labels once for all splits, and shuffle or stratify before splitting"
        return Finding("class-missing", "data", "warning", "train", message, fix)

    if train.dtype.kind in "if":  # -1 marks an unlabelled row
        train = train[(train >= 0) | np.isin(train, held)]
    labels, codes = np.unique(np.concatenate([held, train]), return_inverse=True)
    if resampled or not len(train) or not count:
        return None
    ours, theirs = (
        np.bincount(part, minlength=len(labels)) / len(part)
        for part in np.split(codes, [len(held)])
    )
    distance = np.abs(ours - theirs).sum() / 2
    pooled = (ours + theirs) / 2
    noise = np.sqrt(pooled * (1 - pooled) * (1 / count + 1 / (independent * len(train)))).sum() / 2
    if distance < max(0.25, 4 * noise):
        return None
    # Balancing one split is a method, unless the other has lost whole classes.
    balanced = any(part.max() - part.min() <= 0.1 * part.max() for part in (ours, theirs))
    severity: Severity = "note" if balanced and theirs[ours == 0].sum() < 0.25 else "warning"
    worst = np.abs(ours - theirs).argmax()
    message = (
        f"class {_named(labels[worst])} is {theirs[worst]:.0%} of the training rows but "
        f"{ours[worst]:.0%} of the {split_name(where)} rows, so their scores cannot be compared."
    )
    fix = "shuffle or stratify before splitting, and code the labels once for all splits"
    return Finding("label-shift", "data", severity, where, message, fix)


def find_swapped_labels(
    held: tuple[np.ndarray, np.ndarray],
    train: tuple[np.ndarray, np.ndarray],
    where: str = "val",
    independent: float = 1.0,
) -> Finding | None:
    """Held-out rows that a classifier sorts well, but under other numbers than their labels.

    Args:
        held: The predicted and the given class of each held-out row.
        train: The same for training rows, which shows the classes that the classifier knows.
        where: The name of the held-out split.
        independent: The fraction of the held-out rows that count as independent draws.
    """
    (predicted, given), (fitted, taught) = held, train
    swaps = {}
    for label in np.unique(given)[:256]:
        rows = predicted[given == label]
        guesses, counts = np.unique(rows, return_counts=True)
        guess, rate = guesses[counts.argmax()], counts.max() / len(rows)
        known = fitted[taught == label]
        if guess == label or rate < 0.6 or min(len(known), independent * len(rows)) < 6:
            continue
        if (known == label).mean() - (rows == label).mean() > 0.45:
            swaps[label] = guess
    # A model that fails puts many classes into one. Other codes move each to a place of its own.
    moved = np.isin(given, list(swaps))
    if len(swaps) < 2 or len(set(swaps.values())) < len(swaps) or independent * moved.sum() < 24:
        return None
    if any(
        (predicted[given == guess] == guess).sum() > 0.4 * (given == guess).sum()
        for guess in swaps.values()
    ):
        return None
    pairs = ", ".join(
        f"{_named(label)} like {_named(guess)}" for label, guess in list(swaps.items())[:4]
    )
    message = (
        f"the {split_name(where)} rows of some classes look like the training rows of others "
        f"({pairs}), so the splits seem to number their classes differently."
    )
    fix = "build the map from class to number once, and use it for every split"
    return Finding("labels-swapped", "data", "warning", where, message, fix)


def nearest_centroid(train: np.ndarray, labels: np.ndarray, held: np.ndarray) -> list[np.ndarray]:
    """The class whose training mean is nearest, for each held-out and each training row."""
    columns = evenly(train[0].size, 256)
    held, train = (x.reshape(len(x), -1)[:, columns].astype(np.float32) for x in (held, train))
    mean, std = train.mean(0), train.std(0) + 1e-6
    held, train = (held - mean) / std, (train - mean) / std
    classes = np.unique(labels)
    centres = np.stack([train[labels == label].mean(0) for label in classes])
    offsets = np.square(centres).sum(1) / 2
    return [classes[(x @ centres.T - offsets).argmax(1)] for x in (held, train)]


def find_unmixed_batches(labels: np.ndarray, batches: np.ndarray) -> Finding | None:
    """Training batches whose rows mostly share one class, as when sorted rows are not shuffled.

    Args:
        labels: The class of each training row.
        batches: The number of the optimizer step in which each row was used.
    """
    _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    sizes = np.unique(batches, return_counts=True)[1]
    cells = np.unique(batches * len(counts) + codes, return_counts=True)[1]
    if len(sizes) < 3 or np.median(sizes) < 4 or len(labels) - counts.max() < 16:
        return None
    # How often two rows have one class: within a batch, and anywhere.
    within = (cells * (cells - 1)).sum() / (sizes * (sizes - 1)).sum()
    chance = np.square(counts / len(labels)).sum()
    if within - chance < 0.55 * (1 - chance):
        return None
    message = (
        f"two rows of a batch have the same class {within:.0%} of the time, where shuffling "
        f"gives {chance:.0%}, so each update pulls the model towards one class."
    )
    fix = "pass shuffle=True to the training loader, or shuffle the stream with a larger buffer"
    return Finding("one-class-batches", "training", "warning", "train", message, fix)


def _named(label: np.generic) -> str:
    return f"{label:g}" if isinstance(label, np.floating) else str(label)
