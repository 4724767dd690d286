"""Picks from two splits' recorded batches the arrays that each leakage function takes."""

from collections.abc import Iterator

import numpy as np

from heldout_callbacks.arrays import evenly, independent_fraction, is_whole
from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding
from heldout_callbacks.leakage import labels, windows
from heldout_callbacks.leakage.duplicates import shared_beyond_repeats
from heldout_callbacks.leakage.groups import find_shared_groups
from heldout_callbacks.leakage.recorder import TARGET, Record, stack
from heldout_callbacks.leakage.rows import Rows
from heldout_callbacks.leakage.shift import find_scale_mismatch
from heldout_callbacks.leakage.target_leakage import target_columns
from heldout_callbacks.observe.batches import TEXT


def _paired(held: Record, other: Record) -> tuple[list[str], list[str]]:
    """The fields that correspond. Batches of different make are compared by their widest."""
    if held.inputs and held.inputs[0] in other.hashes:
        names = [name for name in held.content if name in other.hashes.keys() - held.drawn_anew]
        return names, names
    return held.inputs[:1], other.inputs[:1]


def _matrices(held: Record, other: Record) -> list[np.ndarray]:
    """The inputs of both samples, in the same columns."""
    blocks = [
        stack([held.sample[ours], other.sample.get(theirs, held.sample[ours][:0])])
        for ours, theirs in zip(*_paired(held, other), strict=True)
        if ours in held.inputs or held.drawn_anew
    ]
    kind = np.float32 if any(map(_is_measured, blocks)) else np.int64
    both = np.concatenate([block.reshape(len(block), -1).astype(kind) for block in blocks], axis=1)
    return np.split(both, [len(held.sampled)])


def _is_measured(values: np.ndarray) -> bool:
    """Bytes are pixels, which can be near each other; other whole numbers are codes."""
    return values.dtype.kind == "f" or values.dtype == np.uint8


def as_rows(held: Record, other: Record, name: str = "val") -> tuple[Rows, Rows] | None:
    """Both records as the functions on duplicates take them, if they have a field in common."""
    ours, theirs = _paired(held, other)
    if not ours or not theirs:
        return None
    hashes, known = held.identity(ours), other.identity(theirs)
    if shared_beyond_repeats(hashes, known):  # then no model of chance is needed
        return Rows(name, hashes, total=held.total), Rows("train", known, total=other.total)
    values, more = _matrices(held, other)
    return (
        Rows(name, hashes, values, held.sampled, held.total, held.recombined),
        Rows("train", known, more, other.sampled, other.total),
    )


def dependence(held: Record, train: Record, where: str) -> Finding | None:
    """Held-out rows that are no copies of training rows, but not independent of them either."""
    if held.flattened or not train.sample or not all(_paired(held, train)):
        return None
    sampled, main = len(train.sampled) / train.total, held.inputs[0]
    ours, theirs = held.sample[main], train.sample.get(main, train.sample[train.inputs[0]])
    words = all(held.sample[name].dtype == TEXT for name in held.inputs)
    alike = ours.shape[1:] == theirs.shape[1:] and not words

    horizon, guessed = _horizon(held, train)
    seam = windows.find_overlapping_targets(held.sample, train.sample, horizon, where, guessed)
    if seam and seam.severity == "warning":
        return seam
    found = windows.find_overlapping_windows(ours, theirs, where, sampled) if alike else None
    return found or seam or next(filter(None, _shared_groups(held, train)), None)


def _horizon(held: Record, train: Record) -> tuple[str, bool]:
    """The field that would hold the values to forecast, and whether only its place says so."""
    sample, usage = held.sample, train.usage
    wide = [name for name, rows in sample.items() if rows.ndim > 1 and rows.dtype.kind == "f"]
    scored = [name for name in wide if name in (usage.targets | usage.subtracted) - usage.inputs]
    known = scored or [name for name in wide if TARGET.search(name)]
    if known:
        return min(reversed(known), key=lambda name: sample[name].size), False
    return wide[-1] if len(wide) > 1 and wide[-1] == list(sample)[-1] else "", True


def _shared_groups(held: Record, train: Record) -> Iterator[Finding | None]:
    for name, ids in train.scalars.items():
        if name != train.target and name in held.scalars and is_whole(ids):
            for target in [train.target] if train.target else train.scalars.keys() - {name}:
                yield find_shared_groups(name, held.scalars[name], ids, train.scalars[target])


def _same_shaped(held: Record, train: Record) -> list[str]:
    shared = (name for name in train.inputs if name in held.sample)
    return [k for k in shared if held.sample[k].shape[1:] == train.sample[k].shape[1:]]


def target_in_inputs(train: Record) -> Iterator[Finding]:
    inputs = list(filter(train.is_used, train.inputs))
    if not train.target or not inputs or train.flattened:
        return
    width = sum(train.sample[name][0].size for name in inputs)
    rows = evenly(len(train.sampled), int(np.clip(2**19 // width, 128, 2048)))
    y = train.scalars[train.target][rows]
    blocks = {name: train.sample[name][rows].reshape(len(y), -1) for name in inputs}
    places = [(name, column) for name, x in blocks.items() for column in range(x.shape[1])]
    for place in target_columns(np.concatenate(list(blocks.values()), axis=1), y)[:1]:
        name, column = places[place]
        if column + 1 < blocks[name].shape[1] and windows.slides(train.sample[name]):
            continue  # an earlier value of a series that repeats itself
        # No error: which field is the target, and which columns the model reads, is inferred.
        message = f"column {column} is the target, {train.target}, in another form."
        fix = "if it is unknown at prediction time, drop it"
        yield finding("target-in-inputs", "warning", name, message, fix)


def scale_mismatches(held: Record, train: Record, where: str) -> Iterator[Finding | None]:
    """Of the inputs and of a numeric target."""
    names = [] if train.flattened else list(train.inputs)
    if train.labels is None:
        names.append(train.target)
    for name in filter(train.is_used, names):
        if name in held.sample and not held.usage.brings_to_scale_of(train.usage, name):
            pair = held.sample[name], train.sample[name]
            if any(map(_is_measured, pair)):
                yield find_scale_mismatch(*pair, name, where)


def label_faults(held: Record, train: Record, where: str) -> Finding | None:
    name, theirs = train.target, train.labels
    ours = held.scalars.get(name)
    if ours is None or theirs is None or not is_whole(ours) or not held.is_used(name):
        return None
    # Retrieval and few-shot tasks are scored on new classes on purpose, and by other means.
    if name not in held.usage.classes and not np.isin(ours, theirs).any():
        return None
    x = next((held.sample[key] for key in train.inputs if key in held.sample), None)
    independent = 1.0 if x is None else independent_fraction(x, ours)
    # The start of a sorted split has few of its classes.
    missing = labels.find_missing_classes(ours, theirs, where, independent)
    if missing and (train.whole or not train.in_order):
        return missing
    for key in (
        _same_shaped(held, train)[:1] if len(np.unique(theirs)) <= labels.MOST_CLASSES else ()
    ):
        guessed, fitted = labels.nearest_centroid(train.sample[key], theirs, held.sample[key])
        return labels.find_swapped_labels((guessed, ours), (fitted, theirs), where, independent)
    return None
