"""Copies and near copies: how many rows they leave, and whether the score rests on them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from sklearn.neighbors import NearestNeighbors

from heldout.analysis.audit.near_copies import find_near_duplicates, near_copies
from heldout.data.prepare import Prepared
from heldout.data.split.hashing import count_distinct, look_up, sample
from heldout.probes.copies import Copies
from heldout.probes.probe import ROWS, Leak, Probe, material
from heldout.probes.reference_model import standardized
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity
from heldout_callbacks.leakage.duplicates import find_repeats

# TRIED_ROWS of each split are looked for among POOL_ROWS of the training rows.
POOL_ROWS, TRIED_ROWS = 16_000, 512
PARTS = 8  # near copies are taken out for one part at a time, so that most training rows remain
MANY_COPIES = 0.2  # of the training rows
MANY_CONFLICTS = 0.01  # of the rows, which no model can get right
FIX = "put what they have in common in a column, and pass it as --data.group"


def near_duplicates(copies: Copies) -> Iterator[Leak]:
    """Near copies within training, with the effective number of rows, and then across splits."""
    prepared, hashes = copies.prepared, copies.hashes
    train = prepared.index("train")
    distinct = train[look_up(hashes[train], hashes[train]) == np.arange(len(train))]
    index = {"train": sample(distinct, min(TRIED_ROWS, len(distinct) // 5))}
    for split in ("val", "test"):
        rows = prepared.index(split)
        index[split] = sample(rows[look_up(hashes[train], hashes[rows]) < 0], TRIED_ROWS)
    index["pool"] = pool = sample(np.setdiff1d(distinct, index["train"]), POOL_ROWS)
    part = np.repeat(list(index), [len(rows) for rows in index.values()])
    x = prepared.encoder.embed(
        replace(prepared.rows, features=copies.names), np.concatenate(list(index.values()))
    )
    labels = prepared.targets[pool] if prepared.task.kind in ("binary", "multiclass") else None
    known, sampled = x[part == "pool"], len(pool) / len(distinct)

    def count(split: str) -> np.ndarray:
        return near_copies(x[part == split], known, labels, sampled, POOL_ROWS)

    within = count("train") / sampled if len(index["train"]) else np.zeros(1)
    yield from map(Leak, _effective_rows(copies, within))
    if not prepared.encoder.columnar:
        return  # the split has looked for them
    # A forecast is meant to meet rows like the earlier ones.
    size, is_harmless = None, bool(prepared.settings.time)
    for split in ("val", "test"):
        if not len(index[split]):
            continue
        finding = find_near_duplicates(x[part == split], known, split, labels, sampled, POOL_ROWS)
        if finding is None:
            continue
        if split == "val":  # the test rows' labels are not to be read
            counts, scaled = count("val"), standardized(x)
            search = NearestNeighbors().fit(scaled[part == "pool"])
            nearest = search.kneighbors(scaled[part == "val"], max(counts.max(), 1), False)
            near = [pool[rows[:number]] for rows, number in zip(nearest, counts, strict=True)]
            measured = _refit_without(prepared, finding, index["val"], near, pool)
            finding, size = measured.finding, measured.size
            is_harmless = is_harmless or finding.severity == "note"
        severity = "note" if is_harmless else finding.severity
        yield Leak(replace(finding, severity=severity, fix=FIX), size=size)


def _refit_without(
    prepared: Prepared, finding: Finding, held: np.ndarray, near: list[np.ndarray], pool: np.ndarray
) -> Leak:
    """Add to the finding what the `held` rows score with and without the rows `near` each.

    It becomes a note if the score does not rest on them.
    """
    index = np.concatenate([held, np.union1d(sample(pool, ROWS), np.concatenate(near))])
    probe, is_held = Probe(prepared, index, index), np.arange(len(index)) < len(held)
    usual, apart = probe.predict(held_out=[is_held]), np.zeros_like(probe.y)
    for part in np.array_split(np.arange(len(held)), PARTS):
        related = np.isin(index, np.concatenate([held, *(near[row] for row in part)]))
        apart[part] = probe.predict(held_out=[related])[part]
    fall = probe.skill(usual, less=apart, rows=is_held)
    before, after = probe.value(usual, is_held), probe.value(apart, is_held)
    message = (
        f"{finding.message} A quick reference model has {probe.shown(before)} with those training "
        f"rows, and {probe.number(after)} without them."
    )
    severity = finding.severity if fall.positive() and material(before, after) else "note"
    return Leak(replace(finding, severity=severity, message=message), size=fall)


def _effective_rows(copies: Copies, near: np.ndarray) -> Iterator[Finding]:
    """`near` counts the near copies of some of the training rows."""
    train, *held_out = copies.rows("train", "val", "test")
    yield from filter(None, (find_repeats(rows, train) for rows in held_out))
    rows, distinct = len(train.hashes), count_distinct(train.hashes)
    effective = round(distinct * float(np.mean(1 / (1 + near))))
    if effective == rows:
        return
    message = f"{rows - distinct:,} of {rows:,} rows repeat another's inputs"
    if near.any():
        message += f", and about {(near > 0).mean():.0%} have a near copy"
    message += f". The effective number of rows is {'about ' if near.any() else ''}{effective:,}."
    are_many = effective < (1 - MANY_COPIES) * rows and not copies.prepared.settings.group
    severity: Severity = "warning" if are_many and (near.any() or find_repeats(train)) else "note"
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
    # Rows with few distinct inputs repeat by chance, and then conflict without any mistake.
    grave = lost > MANY_CONFLICTS and find_repeats(*copies.rows("train"))
    fix = "correct the labels, or add the column that tells these rows apart"
    yield Finding("conflicting-labels", "data", "warning" if grave else "note", "", message, fix)
