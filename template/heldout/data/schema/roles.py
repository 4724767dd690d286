"""What the columns with a role say of each row: its target, its split, its time and its weight."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings, TaskKind
from heldout.data.read.names import target_columns
from heldout.data.read.rows import Rows
from heldout.data.read.split_names import SPLIT_NAMES, settle_eval
from heldout.data.read.targets import check_size, read_targets
from heldout.data.schema.corrections import corrections
from heldout.errors import UserError
from heldout.task import Task
from heldout_callbacks import Finding


@dataclass(frozen=True)
class RowRoles:
    rows: Rows  # with the splits that a column gives
    task: Task
    targets: np.ndarray
    usable: np.ndarray
    weights: np.ndarray | None
    findings: list[Finding]


def read_roles(rows: Rows, settings: DataSettings, task: Task | None, is_new: bool) -> RowRoles:
    """Each row's target and weight, and whether it has all that training needs.

    `task` is given where the modality settles it. If the task `is_new`, and not an earlier run's,
    it is refused if its scores would not fit in memory.
    """
    names = target_columns(settings)
    given = _given(rows.table[settings.split], settings.split) if settings.split else rows.given
    table, labelled = _labelled(rows.table, names, given)
    if task:
        targets, findings = np.zeros(len(table), int), list[Finding]()
        usable = table[names[0]].is_valid().to_numpy() & labelled
    else:
        asked = replace(settings, task=settings.task or _implied_task(rows, settings))
        task, targets, usable, findings = read_targets(table, asked)
        usable = usable & labelled
        if is_new:
            check_size(task, int(usable.sum()), None if given is None else given[usable], settings)
    findings += _left_out("missing-target", ", ".join(names), usable, "target")
    if settings.time:
        timed = table[settings.time].is_valid().to_numpy()
        findings += _left_out("missing-time", settings.time, timed, "time")
        usable = usable & timed
    weights = None
    if settings.weight:
        weights = _weights(table[settings.weight], settings.weight, usable)
        findings += _left_out("zero-weight", settings.weight, ~usable | (weights > 0), "weight")
        usable = usable & (weights > 0)
    rows = replace(rows, table=table, given=given)
    return RowRoles(rows, task, targets, usable, weights, findings)


def _implied_task(rows: Rows, settings: DataSettings) -> TaskKind | None:
    """The task that the target's kind leaves no doubt about."""
    name, *others = target_columns(settings)
    if others:
        return None
    if rows.kinds[name] == "labels":
        return "multilabel"
    stated = corrections(settings).get(name)
    is_stated = stated is not None and stated.kind == "number" and not stated.format
    return "regression" if is_stated or rows.kinds[name] == "duration" else None


def _labelled(
    table: pa.Table, names: list[str], given: np.ndarray | None
) -> tuple[pa.Table, np.ndarray]:
    """The table, and its rows but for a test split whose labels are all empty or all -1.

    Published test splits often have no labels. Those of -1 are made empty.
    """
    test = given == "test" if given is not None else np.zeros(len(table), bool)
    for name in names:
        column = table[name]
        numeric = test.any() and pa.types.is_floating(column.type)
        if numeric and np.array_equal(column.to_numpy() == -1, test):
            column = pc.if_else(test, None, column)
            table = table.set_column(table.column_names.index(name), name, column)
        if column.filter(test).null_count < test.sum():
            return table, np.ones_like(test)
    return table, ~test


def _weights(column: pa.ChunkedArray, name: str, usable: np.ndarray) -> np.ndarray:
    weights = column.to_numpy()
    wrong = np.flatnonzero(usable & ~(weights >= 0))
    if len(wrong):
        held = "no number" if np.isnan(weights[wrong[0]]) else f"{weights[wrong[0]]:g}"
        raise UserError(
            f"the weight column {name!r} holds {held} in data row {wrong[0] + 1:,}.\n"
            "  Give each row a weight of 0 or more. A row of weight 0 is left out."
        )
    return np.where(usable, weights, 0.0)


def _left_out(check: str, where: str, present: np.ndarray, what: str) -> list[Finding]:
    count = int((~present).sum())
    if not count:
        return []
    message = f"{count:,} of {len(present):,} rows have no {what}, and are left unused."
    return [Finding(check, "data", "note", where, message, "")]


def _given(column: pa.ChunkedArray, name: str) -> np.ndarray:
    """Each row's split by the split column: train, val, test, or "" to leave it out."""
    values = pc.unique(column).to_pylist()
    words = [str(value or "").casefold() for value in values]
    splits = settle_eval({word: SPLIT_NAMES.get(word, "") for word in words})
    for value, word in zip(values, words, strict=True):
        if word not in ("", "unused") and not splits[word]:
            raise UserError(
                f"the split column {name!r} holds {value!r}.\n"
                "  Use train, val or test, or leave the cell empty to leave the row out."
            )
    places = pc.index_in(column, pa.array(values, column.type)).to_numpy()
    return np.array([splits[word] for word in words], "U5")[places]
