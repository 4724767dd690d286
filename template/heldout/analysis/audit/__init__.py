"""`heldout audit`: what is wrong with the data and its split, found without training a network."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.schema import Recipe
from heldout.data.checks.group_columns import is_id, sample
from heldout.data.checks.leakage import NAMES, Copies, dropping, giveaways, listed, missing_classes
from heldout.data.checks.structure import Structure
from heldout.data.io.columns import is_text
from heldout.data.prepare import Prepared, prepare
from heldout.data.splits.hashing import count_distinct, look_up
from heldout.data.splits.identity import is_serial
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity
from heldout_callbacks.leakage.near_duplicates import near_copies
from heldout_callbacks.ledger import project_root

POOL_ROWS, TRIED_ROWS = 16_000, 512  # of the search for near copies
ORDER = ("error", "warning", "note")


def audit(recipe: Recipe) -> list[Finding]:
    """The findings that are not waived, the gravest first."""
    if recipe.datamodule is not None:
        message = "a data module's rows cannot be audited; the guards check them during training."
        return [Finding("not-audited", "data", "note", "", message, "")]
    prepared = prepare(recipe.data, project_root())
    copies = Copies(prepared)
    found = [
        *prepared.findings,
        *copies.across_splits(),
        *giveaways(prepared),
        *Structure(prepared).findings(),
        *_near_copies(prepared, copies),
        *_conflicts(prepared, copies),
        *missing_classes(prepared),
        *_missing_subgroups(prepared),
        *_idle_columns(prepared),
    ]
    once: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda finding: ORDER.index(finding.severity)):
        if not finding.waived_by(recipe.allow):
            once.setdefault(finding.waiver, finding)
    return list(once.values())


def _near_copies(prepared: Prepared, copies: Copies) -> Iterator[Finding]:
    """Within training, with the effective number of rows, and then across the splits."""
    train, hashes = prepared.index("train"), copies.hashes
    distinct = train[look_up(hashes[train], hashes[train]) == np.arange(len(train))]
    own = sample(distinct, min(TRIED_ROWS, len(distinct) // 5))
    pool = sample(np.setdiff1d(distinct, own), POOL_ROWS)
    tried = {"train": own}
    for split in ("val", "test"):
        index = prepared.index(split)
        tried[split] = sample(index[look_up(hashes[train], hashes[index]) < 0], TRIED_ROWS)
    parts = [pool, *tried.values()]
    rows = prepared.encoder.embed(
        replace(prepared.rows, features=copies.names), np.concatenate(parts)
    )
    known, *held = np.split(rows, np.cumsum([len(part) for part in parts])[:-1])
    sampled = len(pool) / len(distinct)

    labels = prepared.targets[pool] if prepared.task.kind in ("binary", "multiclass") else None
    siblings = {
        split: near_copies(rows, known, labels, sampled, POOL_ROWS)
        for split, rows in zip(tried, held, strict=True)
        if len(rows)
    }
    near = siblings.pop("train", np.zeros(1))
    yield from _effective_rows(prepared, copies, len(distinct), near, sampled)
    for split, counts in siblings.items():
        if counts.any():
            message = (
                f"about {(counts > 0).mean():.0%} of the {NAMES[split]} rows are near copies of "
                "a few training rows, so the score rewards remembering them."
            )
            fix = "put what they have in common in a column, and pass it as --data.group"
            severity: Severity = "note" if prepared.settings.time else "warning"
            yield Finding("near-copies", "leakage", severity, split, message, fix)


def _effective_rows(
    prepared: Prepared, copies: Copies, distinct: int, siblings: np.ndarray, sampled: float
) -> Iterator[Finding]:
    for split in NAMES:
        index = prepared.index(split)
        unique = distinct if split == "train" else count_distinct(copies.hashes[index])
        near = siblings if split == "train" else np.zeros(1)
        effective = round(unique * float(np.mean(1 / (1 + near / max(sampled, 1e-9)))))
        if effective == len(index) or (split != "train" and effective > 0.99 * len(index)):
            continue
        message = f"{len(index) - unique:,} of {len(index):,} rows repeat another's inputs"
        if near.any():
            message += f", and about {(near > 0).mean():.0%} have a near copy"
        message += (
            f". The effective number of rows is {'about ' if near.any() else ''}{effective:,}."
        )
        severity: Severity = "note"
        if effective < 0.8 * len(index) and not prepared.settings.group:
            natural = not near.any() and copies.are_natural(
                index, _repeated(copies, index), index[:0]
            )
            severity = "note" if natural else "warning"
        fix = "" if severity == "note" else "remove the copies: they add time and no information"
        yield Finding("copies-within-split", "data", severity, split, message, fix)


def _repeated(copies: Copies, index: np.ndarray) -> np.ndarray:
    _, which, counts = np.unique(copies.hashes[index], return_inverse=True, return_counts=True)
    return counts[which] > 1


def _conflicts(prepared: Prepared, copies: Copies) -> Iterator[Finding]:
    index = np.concatenate([prepared.index("train"), prepared.index("val")])
    repeated = _repeated(copies, index)
    if not repeated.any():
        return
    inputs = np.unique(copies.hashes[index[repeated]], return_inverse=True)[1]
    targets = prepared.targets[index[repeated]]
    labels = np.unique(targets, axis=0 if targets.ndim > 1 else None, return_inverse=True)[1]
    pairs, counts = np.unique(inputs * len(labels) + labels, return_counts=True)
    owners = pairs // len(labels)
    conflicted = (np.bincount(owners) > 1)[inputs]
    if not conflicted.any():
        return
    commonest = np.zeros(inputs.max() + 1, np.int64)
    np.maximum.at(commonest, owners, counts)
    lost = (len(inputs) - commonest.sum()) / len(index)
    example = prepared.rows.origin.slice(index[repeated][conflicted].min(), 1).to_pylist()[0]
    message = (
        f"{conflicted.sum():,} rows have the same inputs as another row but a different target, "
        f"such as row {example['row']} (from 0) of {example['source']}."
    )
    if prepared.task.kind != "regression":
        message += f" At most {1 - lost:.1%} of the rows can be got right."
    grave = lost > 0.01 and not copies.are_natural(index, repeated, index[:0])
    fix = "correct the labels, or add the column that tells these rows apart"
    yield Finding("conflicting-labels", "data", "warning" if grave else "note", "", message, fix)


def _missing_subgroups(prepared: Prepared) -> Iterator[Finding]:
    for name in prepared.settings.subgroups:
        column = prepared.rows.table[name]
        splits = [split for split in NAMES if len(prepared.index(split))]
        present = {s: set(pc.unique(column.take(prepared.index(s))).to_pylist()) for s in splits}
        for split, values in present.items():
            if absent := sorted(map(str, set().union(*present.values()) - values)):
                message = f"no {NAMES[split]} row has {listed(absent)}."
                fix = "collect more such rows, or claim nothing for them"
                yield Finding(
                    "subgroup-missing", "data", "warning", f"{name}.{split}", message, fix
                )


def _idle_columns(prepared: Prepared) -> Iterator[Finding]:
    if not prepared.encoder.columnar:
        return
    in_training = np.zeros(len(prepared.targets), bool)
    in_training[prepared.index("train")] = True
    constant, serial = [], []
    for name in prepared.rows.features:
        column = prepared.rows.table[name].filter(in_training)
        if all(len(pc.unique(part)) == 1 for part in (column[:100], column)):
            constant.append(name)
        elif name != prepared.settings.time and _names_rows(name, column):
            serial.append(name)
    if constant:
        message = f"every training row has the same value in {listed(constant)}."
        yield Finding("constant-column", "data", "note", "", message, "")
    for name in serial:
        message = "no value occurs twice, as with a row's id, which can only be memorized."
        fix = f"if it is one, pass {dropping(prepared, [name])}"
        yield Finding("row-id-column", "data", "warning", name, message, fix)


def _names_rows(name: str, column: pa.ChunkedArray) -> bool:
    if len(column) < 20 or not is_serial(column):
        return False
    # Large amounts seldom repeat either, but they are not packed like a numbering.
    return is_text(column.type) or is_id(name) or np.ptp(column.drop_null()) < 10 * len(column)
