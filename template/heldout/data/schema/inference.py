"""The one place where each column gets its kind, its format and its role."""

from collections.abc import Collection
from dataclasses import replace
from shlex import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.read.columns import is_list
from heldout.data.read.dates import YEAR
from heldout.data.read.names import target_columns
from heldout.data.read.questions import Question
from heldout.data.schema import formats, kinds
from heldout.data.schema.columns import (
    DECIMALS,
    EPOCH,
    ORDERS,
    YEARS_FROM,
    ZERO_ONE,
    Column,
    Columns,
    Kind,
    Role,
    Schema,
)
from heldout.data.schema.corrections import stated
from heldout.data.schema.labels import settle_labels
from heldout.data.schema.row_ids import find_row_ids
from heldout.errors import UserError
from heldout_callbacks import Finding

NEEDED = ("feature", "target", "time", "weight")  # the roles in which a misread cell does harm


def infer_columns(
    table: pa.Table,
    features: list[str],
    settings: DataSettings,
    verbatim: Collection[str],
    earlier: Schema | None,
) -> tuple[Columns, list[Question]]:
    """How to read each column of a source, and the questions that must be answered first.

    Args:
        table: The cells as they were saved.
        features: The columns that have no other role.
        settings: With the columns named as the table spells them.
        verbatim: The columns that are left as they are, such as images.
        earlier: The schema of a run to start from, whose features keep their kinds.
    """
    known = {name: earlier[name] for name in earlier.features} if earlier else {}
    roles, columns = _roles(table, features, settings), {}
    for name, role in roles.items():
        correction = stated(name, settings)
        if name in verbatim:
            kind: Kind = "verbatim"
        elif name in known:
            kind = known[name].kind
        else:
            kind = correction.kind or _kind(table[name], role, settings)
        if correction.kind:
            _check_stated_kind(name, table[name], kind, correction.kind, role)
        columns[name] = Column(kind, role, correction.format)
        if name in known:
            columns[name] = columns[name].with_format(known[name].word(ZERO_ONE))
        if kind == "date" and kinds.holds_epoch_days(table[name]):
            columns[name] = columns[name].with_format(EPOCH)
    _check_kinds(table, columns, features, settings)

    questions: list[Question] = []
    if isinstance(settings.target, str):
        columns[settings.target], questions = settle_labels(
            table, columns, settings.target, settings
        )
    for settle in formats.STEPS:
        asked = settle(table, columns, settings, known)
        questions += [question for name, question in asked.items() if roles[name] in NEEDED]
    return columns, questions


def stored_columns(
    table: pa.Table,
    settings: DataSettings,
    schema: Schema,
    verbatim: Collection[str] = (),
    fixed: Collection[str] = (),
) -> tuple[Columns, list[Question]]:
    """How to read rows by a run's schema, and the questions that it leaves open about features.

    The file may have been saved in another country since. So its own cells decide the decimal
    marks and day orders where they can, except in the `fixed` columns.
    """
    columns = {}
    for name, role in _roles(table, schema.features, settings).items():
        if name not in schema.columns:
            kind = "verbatim" if name in verbatim else _kind(table[name], role, settings)
            columns[name] = Column(kind, role, stated(name, settings).format)
            continue
        column = schema[name]
        words = [word for word in column.format if name in fixed or word not in DECIMALS + ORDERS]
        if column.kind == "date" and column.span and not column.first_year:
            middle = 1970 + round(sum(column.span) / 2 / YEAR)
            words.append(f"{YEARS_FROM}{middle - 50}")
        words += stated(name, settings).format
        columns[name] = Column(column.kind, role, tuple(dict.fromkeys(words)), column.span)
    formats.settle_decimal_marks(table, columns, settings, schema.columns)
    asked = formats.settle_day_orders(table, columns, settings, schema.columns)
    return columns, [question for name, question in asked.items() if name in schema.features]


def refine_columns(
    columns: Columns, typed: pa.Table, features: list[str], settings: DataSettings, is_new: bool
) -> tuple[Columns, list[str], list[Finding]]:
    """Update the columns from their converted cells. Return them, the features left, and notes.

    With `is_new`, the features are not an earlier run's: row ids are left out, and sentences are
    told from categories.
    """
    columns, findings = dict(columns), list[Finding]()
    if is_new:
        ids, findings = find_row_ids(typed, columns, features, settings)
        columns |= {name: replace(columns[name], role="row id") for name in ids}
        features = [name for name in features if columns[name].role != "row id"]
        for name in features:
            is_open = columns[name].kind == "category" and not stated(name, settings).kind
            if is_open and kinds.holds_sentences(typed[name]):
                columns[name] = replace(columns[name], kind="text")
    for name in (*features, *target_columns(settings)):
        columns[name] = _with_span(columns[name], typed[name])
    return columns, features, findings


def _roles(table: pa.Table, features: list[str], settings: DataSettings) -> dict[str, Role]:
    roles: dict[str, Role] = dict.fromkeys(table.column_names, "unused")
    roles.update(dict.fromkeys(features, "feature"))
    roles.update(dict.fromkeys(settings.drop, "dropped"))
    for role in ("split", "group", "id", "time", "weight"):
        if getattr(settings, role):
            roles[getattr(settings, role)] = role
    return roles | dict.fromkeys(target_columns(settings), "target")


def _kind(cells: pa.ChunkedArray, role: Role, settings: DataSettings) -> Kind:
    if role == "target" and settings.task == "regression":
        return "duration" if kinds.infer_kind(cells) == "duration" else "number"
    if role == "target" and isinstance(settings.target, str):
        return kinds.target_kind(cells)
    if role == "weight":
        return "number"
    if role == "feature" and kinds.holds_tags(cells):
        return "text"
    kind = kinds.infer_kind(cells, codes=role != "time")
    # As numbers, 007 would be 7, and long ids would be rounded into each other.
    is_name = role in ("id", "group", "split")
    return "category" if is_name and kind not in ("date", "verbatim") else kind


def _check_stated_kind(
    name: str, cells: pa.ChunkedArray, kind: Kind, wanted: Kind, role: Role
) -> None:
    """Raise UserError if `data.columns` gives a column a kind that it cannot have."""
    if (kind, wanted) == ("verbatim", "text"):
        return
    if kind == "verbatim":
        reason = "it is the model's input or response, and is read as it is"
    elif wanted != kind:
        reason = f"the earlier run read it as {kind}"
    elif kinds.infer_kind(cells[:0]) == "verbatim" and not (
        kind == "text" and kinds.holds_tags(cells)
    ):
        reason = f"it holds {cells.type}"
    elif kind == "labels" and role != "target":
        reason = "only a target can; `text` makes features of its words"
    elif role == "target" and kind in ("date", "text"):
        reason = "a target holds numbers, durations, categories or labels"
    elif role == "weight" and kind != "number":
        reason = "weights are numbers"
    else:
        return
    raise UserError(
        f"{name!r} cannot be read as {wanted}: {reason}.\n  Change data.columns.{name}."
    )


def _check_kinds(
    table: pa.Table, columns: Columns, features: list[str], settings: DataSettings
) -> None:
    if settings.time and columns[settings.time].kind not in ("number", "duration", "date"):
        example = table[settings.time].drop_null()[0].as_py()
        raise UserError(
            f"data.time needs numbers or dates, but {settings.time!r} holds {example!r}.\n"
            "  Write its values as YYYY-MM-DD, or name another column."
        )
    nested = [n for n in features if columns[n].kind == "verbatim" and n != settings.input]
    if not nested:
        return
    stored = table[nested[0]].type
    if is_list(stored):
        held, other = "lists of different lengths", "or sum each list up in a few numbers"
    else:
        held, other = f"{stored} data", "or use the `images` recipe for images"
    # An image is stored as a record of its bytes and its path.
    dropped = dict.fromkeys(name.removesuffix(".bytes") for name in [*settings.drop, *nested])
    raise UserError(
        f"the column {nested[0]!r} holds {held}, which cannot be a table's feature.\n"
        f"  Leave it out with --data.drop={quote(','.join(dropped))}, {other}."
    )


def _with_span(column: Column, typed: pa.ChunkedArray) -> Column:
    """The column with the range of its values, and marked if those are only 0 and 1."""
    if column.kind == "date" and typed.null_count < len(typed):
        ends = pc.min_max(typed.cast(pa.int64())).as_py()
        return replace(column, span=(float(ends["min"]), float(ends["max"])))
    if column.kind != "number":
        return column
    values = typed.to_numpy()
    sizes = np.abs(values)
    greatest = float(np.fmax.reduce(sizes, initial=0)) or 1.0
    least = float(sizes.min(initial=greatest, where=sizes > 0))
    is_flag = least == greatest == 1 and not (values < 0).any()
    return replace(column.with_format(ZERO_ONE if is_flag else None), span=(least, greatest))
