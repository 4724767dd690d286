"""A source that has been read by its schema, with each row's target, split and weight."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings, TaskKind
from heldout.data.read.names import target_columns
from heldout.data.read.rows import Rows
from heldout.data.read.split_names import SPLIT_NAMES, settle_eval
from heldout.data.read.targets import read_targets
from heldout.data.schema.columns import Schema
from heldout.data.schema.corrections import stated
from heldout.errors import UserError
from heldout.task import Task
from heldout_callbacks import Finding

EXAMPLE_CELLS, FEWEST_EXAMPLE_ROWS = 50_000, 100  # the size of `Loaded.written`


@dataclass(frozen=True)
class Loaded:
    """Typed rows with their targets, not yet split."""

    rows: Rows
    settings: DataSettings  # with the columns named as the data spells them
    task: Task  # not yet scaled
    targets: np.ndarray
    usable: np.ndarray  # a mask of the rows with a target, and a time and weight where needed
    contents: pa.Table  # `rows.table`, with a hash in place of each image
    schema: Schema
    findings: list[Finding]
    weights: np.ndarray | None  # of all rows, if `data.weight` names a column
    written: pa.Table  # every `written_step`th row as it was saved, to show examples from
    written_step: int

    @property
    def reading(self) -> dict[str, Any]:
        """The schema as a run stores it, by which more rows are read in the same way."""
        return self.schema.state()


def with_targets(
    rows: Rows, saved: pa.Table, schema: Schema, settings: DataSettings, task: Task | None
) -> Loaded:
    """Typed `rows` with each one's target and weight, and whether it has all that training needs.

    `saved` has their cells before conversion. `task` is given where the modality settles it.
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
    step = 1 + len(saved) // max(FEWEST_EXAMPLE_ROWS, EXAMPLE_CELLS // saved.num_columns)
    written = saved.select([name for name, kind in rows.kinds.items() if kind != "verbatim"])
    written = written.filter(np.arange(len(written)) % step == 0) if step > 1 else written
    return Loaded(
        rows, settings, task, targets, usable, table, schema, findings, weights, written, step
    )


def _implied_task(rows: Rows, settings: DataSettings) -> TaskKind | None:
    """The task that the target's kind leaves no doubt about."""
    name, *others = target_columns(settings)
    if others:
        return None
    if rows.kinds[name] == "labels":
        return "multilabel"
    correction = stated(name, settings)
    is_stated = correction.kind == "number" and not correction.format
    return "regression" if is_stated or rows.kinds[name] == "duration" else None


def _labelled(
    table: pa.Table, names: list[str], given: np.ndarray | None
) -> tuple[pa.Table, np.ndarray]:
    """The table, and a mask that leaves out a test split whose labels are all empty or all -1.

    Published test splits often have no labels. In the table, such labels of -1 are made empty.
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
