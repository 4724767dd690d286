"""Picks from two splits' recorded batches the arrays that each leakage function takes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from heldout_callbacks._internal.arrays import evenly, independent_fraction
from heldout_callbacks._internal.batches import TEXT
from heldout_callbacks.findings import Finding
from heldout_callbacks.leakage import labels, windows
from heldout_callbacks.leakage.duplicates import FEWEST_ROWS, shared_beyond_repeats
from heldout_callbacks.leakage.groups import find_shared_groups, id_like_columns
from heldout_callbacks.leakage.near_duplicates import find_near_duplicates
from heldout_callbacks.leakage.recorder import TARGET, Record, stack
from heldout_callbacks.leakage.rows import Rows
from heldout_callbacks.leakage.shift import find_scale_mismatch
from heldout_callbacks.leakage.target_leakage import find_target_leakage


def _paired(held: Record, other: Record) -> tuple[list[str], list[str]]:
    """The fields that correspond. Batches of different make are compared by their widest."""
    if held.inputs and held.inputs[0] in other.hashes:
        names = [name for name in held.content if name in other.hashes.keys() - held.drawn_anew]
        return names, names
    return held.inputs[:1], other.inputs[:1]


def as_rows(held: Record, other: Record, name: str = "val") -> tuple[Rows, Rows] | None:
    """Both records with their inputs in the same columns, if they have any in common."""
    mine, theirs = _paired(held, other)
    if not mine or not theirs:
        return None
    blocks = [
        stack([held.sample[ours], other.sample.get(its, held.sample[ours][:0])])
        for ours, its in zip(mine, theirs, strict=True)
        if ours in held.inputs or held.drawn_anew
    ]
    # Bytes are pixels, which can be near each other; other whole numbers are codes, which cannot.
    real = any(block.dtype.kind == "f" or block.dtype == np.uint8 for block in blocks)
    kind = np.float32 if real else np.int64
    both = np.concatenate([block.reshape(len(block), -1).astype(kind) for block in blocks], axis=1)
    ours, its = np.split(both, [len(held.sampled)])
    rows = Rows(name, held.identity(mine), ours, held.sampled, held.total, held.recombined)
    known = Rows("train", other.identity(theirs), its, other.sampled, other.total)
    if shared_beyond_repeats(rows.hashes, known.hashes):  # then their values need not speak
        rows.values, rows.repeats_naturally = None, False
    return rows, known


def dependence(held: Record, train: Record, where: str) -> Finding | None:
    """Held-out rows that are no copies of training rows, but not independent of them either."""
    pair = as_rows(held, train)
    if (
        not pair
        or pair[0].values is None
        or not train.sample
        or len(held) < FEWEST_ROWS
        or held.flattened
    ):
        return None
    sampled, main = len(train.sampled) / train.total, held.inputs[0]
    ours, theirs = (
        held.sample[main],
        train.sample[main if main in train.sample else train.inputs[0]],
    )
    words = all(held.sample[name].dtype == TEXT for name in held.inputs)
    alike = ours.shape[1:] == theirs.shape[1:]
    horizon, guessed = _horizon(held, train) or ("", True)
    overlap = None
    if horizon:
        overlap = windows.find_overlapping_targets(
            held.sample, train.sample, horizon, where, guessed
        )
    if overlap and overlap.severity == "warning":
        return overlap
    if alike and not words:
        if found := windows.find_overlapping_windows(ours, theirs, where, sampled):
            return found
        if windows.slides(theirs, sampled):
            return overlap  # split by time; a series that repeats itself is not leaking
    if found := next(filter(None, _shared_groups(held, train)), None):
        return found
    if held.recombined or (horizon and windows.slides(train.sample[horizon], sampled)):
        return overlap
    if not (alike and ours.ndim > 2 and len(held.inputs) == 1):
        ours, theirs = pair[0].values, pair[1].values  # type: ignore[assignment]
    elif ours.dtype == np.uint8:
        ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    return find_near_duplicates(ours, theirs, where, _classes(train), sampled, words=words)


def _horizon(held: Record, train: Record) -> tuple[str, bool] | None:
    """The field that would hold the values to forecast, and whether only its place says so."""
    sample, usage = held.sample, train.usage
    wide = [
        k for k, v in sample.items() if v.ndim > 1 and v.dtype.kind == "f" and k in train.sample
    ]
    scored = [name for name in wide if name in (usage.targets | usage.subtracted) - usage.inputs]
    named = [name for name in wide if TARGET.search(name)]
    if scored or named:
        return min(reversed(scored or named), key=lambda name: sample[name].size), False
    return (wide[-1], True) if len(wide) > 1 and wide[-1] == list(sample)[-1] else None


def _classes(train: Record) -> np.ndarray | None:
    """The target if it is a class; where the target is in doubt, the field with fewest values."""
    fields = [train.scalars[train.target]] if train.target else train.scalars.values()
    return min(filter(_is_whole, fields), key=lambda y: len(np.unique(y)), default=None)


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool((values == values.round()).all())


def _shared_groups(held: Record, train: Record) -> Iterator[Finding | None]:
    for name, ids in train.scalars.items():
        if name != train.target and name in held.scalars and _is_whole(ids):
            for target in [train.target] if train.target else train.scalars.keys() - {name}:
                yield find_shared_groups(name, held.scalars[name], ids, train.scalars[target])
    for name in train.inputs if train.target else ():
        x, y = train.sample[name], train.scalars[train.target or ""]
        if x.ndim == 2 and name in held.sample and held.sample[name].shape[1:] == x.shape[1:]:
            for column in id_like_columns(x[:, :128], y):
                ours = held.sample[name][:, column]
                yield find_shared_groups(f"{name}[:, {column}]", ours, x[:, column], y)


def target_in_inputs(train: Record) -> Iterator[Finding]:
    inputs = [name for name in train.inputs if train.is_used(name)]
    if train.target is None or not inputs or train.flattened:
        return
    width = sum(train.sample[name][0].size for name in inputs)
    rows = evenly(len(train.sampled), int(np.clip(2**19 // width, 128, 2048)))
    y = train.scalars[train.target][rows]
    blocks = {name: train.sample[name][rows].reshape(len(y), -1) for name in inputs}
    places = {f"{name}[:, {i}]": (name, i) for name, x in blocks.items() for i in range(x.shape[1])}
    classes = _is_whole(y) and len(np.unique(y)) <= len(y) / 4
    x = np.concatenate(list(blocks.values()), axis=1)
    for finding in find_target_leakage(x, y, list(places), classes)[:1]:
        name, column = places[finding.where]
        if column + 1 < blocks[name].shape[1] and windows.slides(train.sample[name]):
            continue  # an earlier value of a series that repeats itself
        # Which field is the target, and which columns the model reads, is only inferred.
        message = f"column {column}: {finding.message} The target was taken to be {train.target}."
        yield replace(finding, severity="warning", where=name, message=message)


def scale_mismatches(held: Record, train: Record, where: str) -> Iterator[Finding | None]:
    """Of the inputs and of a numeric target."""
    for name in [*train.inputs, *filter(None, [train.target])]:
        ours, theirs = held.sample.get(name), train.sample[name]
        if ours is None or not train.is_used(name) or (train.flattened and name != train.target):
            continue
        real = any(x.dtype.kind == "f" or x.dtype == np.uint8 for x in (ours, theirs))
        if real and not (name == train.target and _holds_classes(train)):
            yield (
                None
                if _arrive_alike(held, train, name)
                else find_scale_mismatch(ours, theirs, name, where)
            )


def _arrive_alike(held: Record, train: Record, name: str) -> bool:
    """Whether the steps bring a field to one scale themselves, before any weight sees it."""
    if name not in held.usage.scales or name not in train.usage.scales:
        return False
    (mean, std), (other_mean, other_std) = held.usage.scales[name], train.usage.scales[name]
    return abs(mean - other_mean) < 0.3 * other_std and 0.7 * other_std < std < 1.4 * other_std


def _holds_classes(train: Record) -> bool:
    y = train.scalars[train.target or ""]
    if train.target in train.usage.targets:
        return train.target in train.usage.classes and _is_whole(y)
    return _is_whole(y) and len(np.unique(y)) <= (
        2 if y.dtype.kind == "f" else min(100, len(y) / 8)
    )


def label_faults(
    held: Record, train: Record, where: str, resampled: bool
) -> Iterator[Finding | None]:
    name = train.target or ""
    if name not in held.scalars or not _has_classes(train) or not _is_whole(held.scalars[name]):
        return
    ours, theirs = held.scalars[name], train.scalars[name]
    # Retrieval and few-shot tasks are scored on new classes on purpose, and by other means.
    if not held.is_used(name) or (
        name not in held.usage.classes and not np.isin(ours, theirs).any()
    ):
        return
    main = next((key for key in train.inputs if key in held.sample), None)
    independent = independent_fraction(held.sample[main], ours) if main else 1.0
    if held.whole or len(held.sampled) >= 1024:  # the start of a sorted split has few classes
        complete = train.whole or not train.in_order
        if complete and (
            shift := labels.find_label_shift(ours, theirs, where, independent, resampled)
        ):
            yield shift
            return
    if (
        main
        and held.sample[main].shape[1:] == train.sample[main].shape[1:]
        and len(np.unique(theirs)) <= 256
    ):
        guessed, fitted = labels.nearest_centroid(train.sample[main], theirs, held.sample[main])
        yield labels.find_swapped_labels((guessed, ours), (fitted, theirs), where, independent)


def unmixed_batches(train: Record, accumulated: int) -> Iterator[Finding | None]:
    if _has_classes(train) and len(train.batches):
        y = train.scalars[train.target or ""]
        yield labels.find_unmixed_batches(y, train.batches // accumulated)


def _has_classes(train: Record) -> bool:
    return bool(train.target and _holds_classes(train) and train.is_used(train.target))


def series_of(records: list[Record]) -> list[np.ndarray]:
    """Each split's own values of the series that its windows and targets were cut from."""
    parts, known = [], np.zeros(0, np.float32)
    for record in records:
        values = [rows.ravel() for rows in record.sample.values() if rows.dtype.kind == "f"]
        parts.append(np.setdiff1d(np.concatenate([known, *values]), known)[:, None])
        known = np.append(known, parts[-1])
    return parts
