"""Copies and near copies: how many rows they leave, and whether the score rests on them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from sklearn.neighbors import NearestNeighbors

from heldout.data.prepare import Prepared
from heldout.data.split.hashing import count_distinct, look_up, sample
from heldout.probes.copies import Copies
from heldout.probes.reference_model import FOLDS, ROWS, Leak, Probe, material, standardized
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity
from heldout_callbacks.leakage.duplicates import find_repeats
from heldout_callbacks.leakage.near_duplicates import find_near_duplicates, near_copies

POOL_ROWS, TRIED_ROWS = 16_000, 512  # of the search for near copies


def near_duplicates(copies: Copies) -> Iterator[Leak]:
    """Within training, with the effective number of rows, and then across the splits."""
    prepared, hashes = copies.prepared, copies.hashes
    train = prepared.index("train")
    distinct = train[look_up(hashes[train], hashes[train]) == np.arange(len(train))]
    tried = [sample(distinct, min(TRIED_ROWS, len(distinct) // 5))]
    pool = sample(np.setdiff1d(distinct, tried[0]), POOL_ROWS)
    for index in map(prepared.index, ("val", "test")):
        tried.append(sample(index[look_up(hashes[train], hashes[index]) < 0], TRIED_ROWS))
    rows = replace(prepared.rows, features=copies.names)
    embedded = prepared.encoder.embed(rows, np.concatenate([*tried, pool]))
    ends = np.cumsum([len(part) for part in tried])
    own, val, test, known = np.split(embedded, ends)
    labels = prepared.targets[pool] if prepared.task.kind in ("binary", "multiclass") else None
    search = labels, len(pool) / len(distinct), POOL_ROWS

    near = near_copies(own, known, *search) / search[1] if len(own) else np.zeros(1)
    yield from map(Leak, _effective_rows(copies, near))
    if not prepared.encoder.columnar:
        return  # the split has looked for them
    drop, said = None, ""
    for split, held in (("val", val), ("test", test)):
        if not (finding := len(held) and find_near_duplicates(held, known, split, *search)):
            continue
        if split == "val":  # the test rows' labels are not to be read
            counts = near_copies(held, known, *search)
            _, ours, _, theirs = np.split(standardized(embedded), ends)
            nearest = NearestNeighbors().fit(theirs).kneighbors(ours, max(counts.max(), 1), False)
            siblings = [pool[row[:count]] for row, count in zip(nearest, counts, strict=True)]
            drop, said = _without_siblings(prepared, tried[1], siblings, pool)
        harmless = prepared.settings.time or drop == 0
        fix = "put what they have in common in a column, and pass it as --data.group"
        finding = replace(finding, message=finding.message + said, fix=fix)
        yield Leak(replace(finding, severity="note") if harmless else finding, size=drop or 0)


def _without_siblings(
    prepared: Prepared, held: np.ndarray, siblings: list[np.ndarray], pool: np.ndarray
) -> tuple[float, str]:
    """The skill that the `held` rows owe to their near copies (0 if slight), and that in words."""
    index = np.concatenate([held, np.union1d(sample(pool, ROWS), np.concatenate(siblings))])
    probe, is_held = Probe(prepared, index, index), np.arange(len(index)) < len(held)
    usual, apart = probe.predict(held_out=[is_held]), np.zeros_like(probe.y)
    for part in np.array_split(np.arange(len(held)), 2 * FOLDS):  # so that most rows remain
        related = np.isin(index, np.concatenate([held, *(siblings[row] for row in part)]))
        apart[part] = probe.predict(held_out=[related])[part]
    drop = probe.skill(usual, apart, is_held)
    new = probe.skill(apart, rows=is_held).value
    said = f" A probe model has {probe.shown(new + drop.value)}, and {probe.shown(new)} without."
    return drop.value * (drop.positive() and material(new + drop.value, new)), said


def _effective_rows(copies: Copies, siblings: np.ndarray) -> Iterator[Finding]:
    """`siblings` counts the near copies of some of the training rows."""
    train, *held_out = copies.rows("train", "val", "test")
    yield from filter(None, (find_repeats(rows, train) for rows in held_out))
    rows, distinct = len(train.hashes), count_distinct(train.hashes)
    if (effective := round(distinct * float(np.mean(1 / (1 + siblings))))) == rows:
        return
    message = f"{rows - distinct:,} of {rows:,} rows repeat another's inputs"
    if near := siblings.any():
        message += f", and about {(siblings > 0).mean():.0%} have a near copy"
    message += f". The effective number of rows is {'about ' if near else ''}{effective:,}."
    many = effective < 0.8 * rows and not copies.prepared.settings.group
    severity: Severity = "warning" if many and (near or find_repeats(train)) else "note"
    fix = "" if severity == "note" else "remove the copies: they add time and no information"
    yield Finding("copies-within-split", "data", severity, "train", message, fix)


def conflicts(copies: Copies) -> Iterator[Finding]:
    """Rows with the same inputs and different targets."""
    prepared = copies.prepared
    index = np.concatenate([prepared.index("train"), prepared.index("val")])
    _, inputs, sizes = np.unique(copies.hashes[index], return_inverse=True, return_counts=True)
    repeated, inputs = index[sizes[inputs] > 1], inputs[sizes[inputs] > 1]
    if not len(repeated):
        return
    targets = prepared.targets[repeated]
    labels = np.unique(targets, axis=0 if targets.ndim > 1 else None, return_inverse=True)[1]
    pairs, counts = np.unique(inputs * len(labels) + labels, return_counts=True)
    owners = pairs // len(labels)
    conflicted = (np.bincount(owners) > 1)[inputs]
    if not conflicted.any():
        return
    commonest = np.zeros(inputs.max() + 1, np.int64)
    np.maximum.at(commonest, owners, counts)
    lost = (len(inputs) - commonest.sum()) / len(index)
    example = prepared.rows.origin.slice(repeated[conflicted].min(), 1).to_pylist()[0]
    message = (
        f"{conflicted.sum():,} rows have the same inputs as another row but a different target, "
        f"such as row {example['row']} (from 0) of {example['source']}."
    )
    if prepared.task.kind != "regression":
        message += f" At most {1 - lost:.1%} of the rows can be got right."
    grave = lost > 0.01 and find_repeats(*copies.rows("train"))  # else the repeats are natural
    fix = "correct the labels, or add the column that tells these rows apart"
    yield Finding("conflicting-labels", "data", "warning" if grave else "note", "", message, fix)
