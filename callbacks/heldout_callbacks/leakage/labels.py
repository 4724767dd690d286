"""Whether the splits' class labels mean the same, and are mixed within batches."""

import numpy as np

from heldout_callbacks.arrays import evenly, independent_fraction, is_whole
from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding
from heldout_callbacks.leakage.recorder import Record
from heldout_callbacks.leakage.rows import split_name

MOST_CLASSES = 256  # with more classes, a sample has too few rows of each
UNSEEN, FEWEST_UNSEEN = 0.05, 4  # a share and a count of held-out rows; fewer are just rare classes
# Classes are swapped if most of a class's rows go to one other class, its own recall falls by
# much, that other class has lost its own rows too, and so many rows are moved in all.
MOST_ROWS, RECALL_FALLS, RECALL_LEFT, FEWEST_IN_CLASS, FEWEST_MOVED = 0.6, 0.45, 0.4, 6, 24
# 0 is shuffled batches, and 1 is one class a batch. Samplers for metric learning stay below 1/3.
UNMIXED = 0.55
SMALLEST_BATCH, FEWEST_BATCHES, FEWEST_OTHERS = 4, 3, 16  # to measure that at all


def find_label_fault(held: Record, train: Record, where: str) -> Finding | None:
    """Held-out classes that training lacks, or else classes that the splits number differently."""
    name, theirs = train.target, train.labels
    ours = held.scalars.get(name)
    if ours is None or theirs is None or not is_whole(ours) or not held.is_used(name):
        return None
    # Retrieval and few-shot tasks are scored on new classes on purpose, and by other means.
    if name not in held.usage.classes and not np.isin(ours, theirs).any():
        return None
    inputs = [key for key in train.inputs if key in held.sample]
    independent = independent_fraction(held.sample[inputs[0]], ours) if inputs else 1.0
    # The start of a sorted split has few of its classes.
    missing = _missing_classes(ours, theirs, where, independent * len(ours))
    if missing and (train.whole or not train.in_order):
        return missing
    alike = [key for key in inputs if held.sample[key].shape[1:] == train.sample[key].shape[1:]]
    if not alike or len(np.unique(theirs)) > MOST_CLASSES:
        return None
    guessed, fitted = _nearest_centroid(train.sample[alike[0]], theirs, held.sample[alike[0]])
    return find_swapped_labels((guessed, ours), (fitted, theirs), where, independent)


def _missing_classes(
    held: np.ndarray, train: np.ndarray, where: str, count: float
) -> Finding | None:
    """`count` is how many of the held-out labels are independent draws."""
    unseen = ~np.isin(held, train)
    # Good-Turing estimate: a new row's class is unseen about as often as a class has only one row.
    singles = (np.unique(train, return_counts=True)[1] == 1).sum() / len(train)
    if unseen.mean() > UNSEEN + 3 * singles and unseen.mean() * count >= FEWEST_UNSEEN:
        classes = ", ".join(map(_named, np.unique(held[unseen])[:5]))
        message = (
            f"{unseen.mean():.0%} of the {split_name(where)} rows have a label that no training "
            f"row has ({classes}), so they must fail."
        )
        fix = "code the labels once for all splits, and shuffle or stratify before splitting"
        return finding("class-missing", "warning", "train", message, fix)
    return None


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
    for label in np.unique(given)[:MOST_CLASSES]:
        rows = predicted[given == label]
        guesses, counts = np.unique(rows, return_counts=True)
        guess, rate = guesses[counts.argmax()], counts.max() / len(rows)
        known = fitted[taught == label]
        few = min(len(known), independent * len(rows)) < FEWEST_IN_CLASS
        if guess == label or rate < MOST_ROWS or few:
            continue
        if (known == label).mean() - (rows == label).mean() > RECALL_FALLS:
            swaps[label] = guess
    # A poor model puts many classes into one. A renumbering sends each to a different class.
    moved = np.isin(given, list(swaps))
    distinct = len(set(swaps.values())) == len(swaps) > 1
    if not distinct or independent * moved.sum() < FEWEST_MOVED:
        return None
    if any(
        (predicted[given == guess] == guess).sum() > RECALL_LEFT * (given == guess).sum()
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
    return finding("labels-swapped", "warning", where, message, fix)


def _nearest_centroid(train: np.ndarray, labels: np.ndarray, held: np.ndarray) -> list[np.ndarray]:
    """The class whose training mean is nearest, for each held-out and each training row."""
    columns = evenly(train[0].size, 256)
    held, train = (x.reshape(len(x), -1)[:, columns].astype(np.float32) for x in (held, train))
    mean, std = train.mean(0), train.std(0) + 1e-6
    held, train = (held - mean) / std, (train - mean) / std
    classes = np.unique(labels)
    centres = np.stack([train[labels == label].mean(0) for label in classes])
    offsets = np.square(centres).sum(1) / 2
    return [classes[(x @ centres.T - offsets).argmax(1)] for x in (held, train)]


def find_unmixed_batches(train: Record, accumulation: int) -> Finding | None:
    """Steps whose rows mostly share one class. A step takes `accumulation` batches."""
    labels, batches = train.labels, train.batches // accumulation
    if labels is None or not len(batches):
        return None
    _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    sizes = np.unique(batches, return_counts=True)[1]
    cells = np.unique(batches * len(counts) + codes, return_counts=True)[1]
    too_small = len(sizes) < FEWEST_BATCHES or np.median(sizes) < SMALLEST_BATCH
    if too_small or len(labels) - counts.max() < FEWEST_OTHERS:
        return None
    # How often two rows have one class: within a batch, and anywhere.
    within = (cells * (cells - 1)).sum() / (sizes * (sizes - 1)).sum()
    chance = np.square(counts / len(labels)).sum()
    if within - chance < UNMIXED * (1 - chance):
        return None
    message = (
        f"two rows of a batch have the same class {within:.0%} of the time, where shuffling "
        f"gives {chance:.0%}, so each update pulls the model towards one class."
    )
    fix = "pass shuffle=True to the training loader, or shuffle the stream with a larger buffer"
    return finding("one-class-batches", "warning", "train", message, fix)


def _named(label: np.generic) -> str:
    return f"{label:g}" if isinstance(label, np.floating) else str(label)
