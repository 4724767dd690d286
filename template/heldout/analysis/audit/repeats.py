"""Copies and near copies: how many rows they leave, and whether the score rests on them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from heldout.analysis.audit.near_copies import near_copies
from heldout.data.encode.ordinal import coded
from heldout.data.prepare import Prepared, source_of
from heldout.data.split.hashing import count_distinct, look_up, sample
from heldout.data.split.related_rows import RelatedRows
from heldout.probes.copies import Copies
from heldout.probes.probe import ROWS, Leak, Probe, material
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity
from heldout_callbacks.leakage.duplicates import find_repeats
from heldout_callbacks.leakage.rows import split_name

# TRIED_ROWS of each split are looked for among POOL_ROWS of the training rows.
POOL_ROWS, TRIED_ROWS = 16_000, 512
PARTS = 8  # near copies are taken out for one part at a time, so that most training rows remain
MANY_COPIES = 0.2  # a warning needs more than this share of the training rows to be copies
MANY_CONFLICTS = 0.01  # a warning needs more than this share of rows that no model can get right


def near_duplicates(copies: Copies) -> Iterator[Leak]:
    """Report near copies within training, with the effective number of rows, then across splits."""
    prepared, hashes = copies.prepared, copies.hashes
    train = prepared.index("train")
    distinct = train[look_up(hashes[train], hashes[train]) == np.arange(len(train))]
    if not prepared.encoder.columnar:  # near copies across splits were reported when splitting
        close = RelatedRows.find(source_of(prepared.loaded)).close
        family = distinct if close is None else close[distinct]
        yield from map(Leak, _effective_rows(copies, np.bincount(family)[family] - 1))
        return

    tried = sample(distinct, min(TRIED_ROWS, len(distinct) // 5))
    pool = sample(np.setdiff1d(distinct, tried), POOL_ROWS)
    sampled = len(pool) / len(distinct)
    classes = prepared.targets[pool] if prepared.task.kind in ("binary", "multiclass") else None

    def search(rows: np.ndarray) -> list[np.ndarray]:
        x = coded(prepared.rows.table, copies.compared, np.concatenate([rows, pool]))
        return [
            pool[each] for each in near_copies(x[: len(rows)], x[len(rows) :], classes, sampled)
        ]

    within = np.array([len(each) for each in search(tried)] or [0]) / sampled
    yield from map(Leak, _effective_rows(copies, within))
    # A forecast is meant to meet rows like the earlier ones.
    size, is_harmless = None, bool(prepared.settings.time)
    for split in ("val", "test"):
        held = prepared.index(split)
        held = sample(held[look_up(hashes[train], hashes[held]) < 0], TRIED_ROWS)
        near = search(held)
        count = sum(len(each) > 0 for each in near)
        if not count:
            continue
        message = (
            f"about {count / len(held):.0%} of the {split_name(split)} rows are near copies "
            "of a few training rows, so the score rewards remembering them."
        )
        fix = "put what they have in common in a column, and pass it as --data.group"
        finding = Finding("near-copies", "leakage", "warning", split, message, fix)
        if split == "val":  # the test rows' labels are not to be read
            measured = _refit_without(prepared, finding, held, near, pool)
            finding, size = measured.finding, measured.size
            is_harmless = is_harmless or finding.severity == "note"
        leak = Leak(finding, size=size)
        yield leak.as_note() if is_harmless else leak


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
    """Report repeats within each split. `near` counts each sampled training row's near copies."""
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
