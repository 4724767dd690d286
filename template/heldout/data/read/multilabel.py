"""Targets with several labels to a row: lists in one column, or a column for each label."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.read.columns import clean, is_list
from heldout.data.read.names import natural
from heldout.data.read.numbers import matches
from heldout.errors import UserError
from heldout.task import Task

MAX_CLASSES = 25_000


def split_labels(cells: pa.Array, at_commas: bool = True) -> pa.Array:
    """The labels of `a|b`, `a; b` or `a, b`, or of a list as Python, NumPy or JSON writes it.

    Commas separate only where no cell has a bar or a semicolon, and only with `at_commas`.
    """
    has_bars = pc.any(pc.match_substring_regex(cells, "[|;]")).as_py()
    separator = "," if at_commas and not has_bars else "[|;]"
    if matches(cells, r"(?s)\[.*\]|\{.*\}").true_count == len(cells) - cells.null_count:
        quoted = pc.any(pc.match_substring_regex(cells, "['\"]")).as_py()
        separator = r"""['"],?\s*['"]""" if quoted else r",|\s"
        cells = pc.replace_substring_regex(cells, r"""^.\s*['"]?|['"]?\s*.$""", "")
    return pc.split_pattern_regex(cells, rf"\s*(?:{separator})\s*")


def label_lists(
    column: pa.ChunkedArray, name: str, trained: Task | None = None
) -> tuple[Task, np.ndarray]:
    """The task of a column of lists, and a row of 0 and 1 for each cell.

    In new rows for a `trained` task, there may be any number of labels.
    """
    least = 0 if trained else 2
    at_commas = not trained or not any("," in label for label in trained.labels)
    cells = column.combine_chunks()
    cells = cells if is_list(cells.type) else split_labels(clean(cells), at_commas)
    rows = np.repeat(np.arange(len(cells)), pc.list_value_length(cells).fill_null(0).to_numpy())
    values = clean(cells.flatten())
    labels = sorted(pc.unique(values).drop_null().to_pylist(), key=natural)
    widths = Counter(pc.list_value_length(cells).drop_null().to_pylist())
    if set(labels) in ({"0", "1"}, {"False", "True"}) and len(widths) == 1:  # rows of 0 and 1
        (width,) = widths
        on = pc.equal(values, labels[1]).fill_null(False).to_numpy(zero_copy_only=False)
        labels, codes = list(map(str, range(width))), np.where(on, np.arange(len(on)) % width, -1)
    else:
        codes = pc.index_in(values, pa.array(labels, pa.string())).fill_null(-1).to_numpy()
    if not least <= len(labels) <= MAX_CLASSES:
        raise UserError(
            f"the lists in the target {name!r} hold {len(labels):,} different labels.\n"
            f"  A multilabel task needs from 2 to {MAX_CLASSES:,}."
        )
    targets = np.zeros((len(cells), len(labels)), np.uint8)
    targets[rows[codes >= 0], codes[codes >= 0]] = 1
    return Task("multilabel", tuple(labels)), targets


def label_columns(table: pa.Table, settings: DataSettings) -> tuple[Task, np.ndarray, np.ndarray]:
    """The task of several yes/no columns, each row's 0s and 1s, and whether it has them all."""
    spellings = pa.array(["0", "1", "no", "yes", "n", "y", "false", "true", "-", "x"])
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
        targets[:, place] = found.fill_null(0).to_numpy() % 2  # the spellings alternate no, yes
        if not targets[column.is_valid().to_numpy(), place].all():  # else a blank cell means no
            present &= column.is_valid().to_numpy()
    return Task("multilabel", tuple(table.column_names)), targets, present
