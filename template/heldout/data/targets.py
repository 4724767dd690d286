"""The kind of task, the names of its labels, and each row's target."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.io.columns import Kind, clean, infer_kind, is_list, is_text
from heldout.data.io.names import target_columns
from heldout.data.io.numbers import is_placeholder
from heldout.errors import UserError
from heldout.task import Task
from heldout_callbacks import Finding

MAX_CLASSES = 25_000
FEW_CLASSES = 20  # up to this many distinct whole numbers are classes
_LABEL_SEPARATOR = r"\s*[|;]\s*"


def target_kind(column: pa.ChunkedArray, settings: DataSettings) -> Kind:
    if settings.task == "regression":
        return "number"
    kind = infer_kind(column)
    if len(target_columns(settings)) > 1:
        return kind
    if kind == "number" and is_text(column.type):
        # Beside a handful of numbers, even one word is a label. So are 09:00 and 10%.
        distinct = clean(pc.unique(column)).drop_null()
        words = pc.match_substring_regex(distinct, r"^\pL[\pL ]*$|\d[:%]")
        if (
            len(distinct) <= FEW_CLASSES
            and pc.any(pc.and_not(words, is_placeholder(distinct))).as_py()
        ):
            return "text"
    return kind if kind in ("number", "verbatim") else "text"


def read_targets(table: pa.Table, settings: DataSettings) -> tuple[Task, np.ndarray, np.ndarray]:
    """The task (not yet scaled), each row's target, and whether the row has one."""
    names = target_columns(settings)
    if len(names) > 1:
        return _label_columns(table.select(names), settings)
    name, column = names[0], table[names[0]]
    present = column.is_valid().to_numpy()
    if not present.any():
        what = "numbers" if settings.task == "regression" else "values"
        raise UserError(f"the target {name!r} holds no {what}.\n  Check data.target and data.task.")
    if is_list(column.type) or _has_several_labels(column, settings):
        return *_label_lists(column, name), present
    if pa.types.is_nested(column.type):
        raise UserError(f"the target {name!r} holds {column.type}.\n  Name numbers or labels.")
    distinct = pc.unique(column).drop_null()
    if len(distinct) < 2:
        raise UserError(
            f"the target {name!r} is {distinct[0].as_py()!r} in every row, so there is nothing to "
            "learn.\n  Check data.target."
        )
    numeric = pa.types.is_floating(column.type)
    if settings.task == "regression" or (
        numeric and not settings.task and _is_quantity(column.to_numpy()[present], settings)
    ):
        return Task("regression"), column.to_numpy(), present
    if len(distinct) > MAX_CLASSES or len(distinct) > max(FEW_CLASSES, 0.9 * present.sum()):
        raise UserError(
            f"the target {name!r} has {len(distinct):,} different labels in {present.sum():,} rows "
            f"(such as {distinct[0].as_py()!r}).\n  Classes must repeat, and number at most "
            f"{MAX_CLASSES:,}. For a quantity, pass --data.task=regression."
        )
    if settings.task == "binary" and len(distinct) > 2:
        raise UserError(
            f"data.task is binary, but {name!r} has {len(distinct)} labels.\n  Leave data.task out."
        )
    ordered = sorted(distinct.to_pylist(), key=None if numeric else _natural)
    codes = pc.index_in(column, pa.array(ordered, column.type)).fill_null(0).to_numpy()
    task = Task(
        settings.task or ("binary" if len(ordered) == 2 else "multiclass"),
        tuple(f"{label:.15g}" if numeric else label for label in ordered),
    )
    return task, codes.astype(np.int64), present


def known_targets(table: pa.Table, names: list[str], task: Task) -> tuple[np.ndarray, np.ndarray]:
    """New rows' targets as a trained task numbers them, and whether each row has one.

    A label that the task lacks becomes -1.
    """
    column = table[names[0]]
    present = column.is_valid().to_numpy()
    if task.kind == "regression":
        return column.to_numpy(), present
    if len(names) > 1:
        return _label_columns(table.select(names), DataSettings())[1:]
    if task.kind == "multilabel":
        found, targets = _label_lists(column, names[0])
        return relabel(targets, found, task), present | present.any()
    coded = column.combine_chunks().dictionary_encode()
    labels = [f"{v:.15g}" if isinstance(v, float) else v for v in coded.dictionary.to_pylist()]
    found = Task("multiclass", (*labels, ""))
    return relabel(coded.indices.fill_null(-1).to_numpy(), found, task), present


def lookalikes(task: Task, settings: DataSettings) -> list[Finding]:
    """`Yes` beside `yes` is a slip. `A` beside `a` may well be meant."""
    spellings: dict[str, str] = {}
    for label in task.labels:
        if len(label) > 2 and (other := spellings.setdefault(label.casefold(), label)) != label:
            message = f"{other!r} and {label!r} are taken as two labels."
            where, fix = target_columns(settings)[0], "if they are one, spell them alike"
            return [Finding("lookalike-labels", "data", "warning", where, message, fix)]
    return []


def scaled(task: Task, training_targets: np.ndarray) -> Task:
    if task.kind != "regression":
        return task
    mean, scale = float(training_targets.mean()), float(training_targets.std())
    return replace(task, mean=mean, scale=scale or 1.0)


def is_covered(task: Task, earlier: Task) -> bool:
    """Whether a network that was built for the earlier task has an output for all of this one."""
    alike = task.kind == earlier.kind or {task.kind, earlier.kind} == {"binary", "multiclass"}
    return alike and set(task.labels) <= set(earlier.labels)


def relabel(targets: np.ndarray, found: Task, fitted: Task) -> np.ndarray:
    """Targets numbered as an earlier run numbered them. A label that it lacks becomes -1."""
    if found.kind == "regression" or found.labels == fitted.labels:
        return targets
    places = {label: place for place, label in enumerate(fitted.labels)}
    moved = np.array([places.get(label, -1) for label in found.labels])
    if found.kind != "multilabel":
        return moved[targets]
    result = np.zeros((len(targets), len(places)), targets.dtype)
    result[:, moved[moved >= 0]] = targets[:, moved >= 0]
    return result


def _natural(label: str) -> tuple[list, str]:
    """Sorts class_2 before class_10, and no before Yes."""
    parts = re.split(r"([0-9]+)", label.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], label


def _is_quantity(values: np.ndarray, settings: DataSettings) -> bool:
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) == 2:
        return False
    if (distinct != np.rint(distinct)).any() or len(distinct) > len(values) / 3:
        return True
    if len(distinct) <= FEW_CLASSES:
        return False
    # More than that are class numbers if they run from 0 or 1. In a table a count does so too,
    # but has a thin tail.
    numbered = distinct[0] in (0, 1) and distinct[-1] < 1.1 * len(distinct)
    even = len(distinct) <= 100 and counts.min() >= counts.mean() / 3
    return not (numbered and (even or settings.modality != "table"))


def _has_several_labels(column: pa.ChunkedArray, settings: DataSettings) -> bool:
    """As in `news|sport`: the parts recur in other combinations."""
    if settings.task or not is_text(column.type):
        return settings.task == "multilabel"
    distinct = pc.unique(column).drop_null()
    parts = pc.unique(pc.split_pattern_regex(distinct, _LABEL_SEPARATOR).flatten())
    return len(parts) < len(distinct)


def _label_lists(column: pa.ChunkedArray, name: str) -> tuple[Task, np.ndarray]:
    cells = column.combine_chunks()
    if not is_list(cells.type):
        cells = clean(cells)
        marked = pc.any(pc.match_substring_regex(cells, _LABEL_SEPARATOR)).as_py()
        cells = pc.split_pattern_regex(cells, _LABEL_SEPARATOR if marked else r"\s*,\s*")
    rows = np.repeat(np.arange(len(cells)), pc.list_value_length(cells).fill_null(0).to_numpy())
    values = clean(cells.flatten())
    labels = sorted(pc.unique(values).drop_null().to_pylist(), key=_natural)
    widths = Counter(pc.list_value_length(cells).drop_null().to_pylist())
    if set(labels) in ({"0", "1"}, {"False", "True"}) and len(widths) == 1:  # rows of 0 and 1
        (width,) = widths
        on = pc.equal(values, labels[1]).fill_null(False).to_numpy(zero_copy_only=False)
        labels, codes = list(map(str, range(width))), np.where(on, np.arange(len(on)) % width, -1)
    else:
        codes = pc.index_in(values, pa.array(labels, pa.string())).fill_null(-1).to_numpy()
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise UserError(
            f"the lists in the target {name!r} hold {len(labels):,} different labels.\n"
            f"  A multilabel task needs from 2 to {MAX_CLASSES:,}."
        )
    targets = np.zeros((len(cells), len(labels)), np.uint8)
    targets[rows[codes >= 0], codes[codes >= 0]] = 1
    return Task("multilabel", tuple(labels)), targets


def _label_columns(table: pa.Table, settings: DataSettings) -> tuple[Task, np.ndarray, np.ndarray]:
    spellings = pa.array(["0", "1", "no", "yes", "n", "y"])
    targets = np.zeros((len(table), table.num_columns), np.uint8)
    present = np.ones(len(table), bool)
    for place, name in enumerate(table.column_names):
        column = table[name]
        found = pc.index_in(pc.utf8_lower(column.cast(pa.string())), spellings)
        if found.null_count > column.null_count or settings.task not in (None, "multilabel"):
            raise UserError(
                f"several target columns make a multilabel task, so each must hold 0 and 1, or yes "
                f"and no.\n  Check {name!r} and data.task, or predict one column at a time."
            )
        targets[:, place] = found.fill_null(0).to_numpy() % 2
        present &= column.is_valid().to_numpy()
    return Task("multilabel", tuple(table.column_names)), targets, present
