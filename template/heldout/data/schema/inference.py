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
from heldout.data.read.identifiers import is_id_name, is_identifier
from heldout.data.read.names import target_columns
from heldout.data.read.questions import Question
from heldout.data.schema import formats
from heldout.data.schema.columns import (
    DECIMALS,
    EPOCH,
    ORDERS,
    YEARS_FROM,
    ZERO_ONE,
    Column,
    Kind,
    Role,
    Schema,
)
from heldout.data.schema.corrections import Correction, corrections
from heldout.data.schema.formats import Columns
from heldout.data.schema.kinds import (
    holds_epoch_days,
    holds_sentences,
    holds_tags,
    infer_kind,
    target_kind,
)
from heldout.data.schema.labels import settle_labels
from heldout.errors import UserError
from heldout_callbacks.findings import Finding, listed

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
    stated = corrections(settings)
    known = {name: earlier[name] for name in earlier.features} if earlier else {}
    roles, columns = _roles(table, features, settings), {}
    for name, role in roles.items():
        correction = stated.get(name, Correction())
        if name in verbatim:
            kind: Kind = "verbatim"
        elif name in known:
            kind = known[name].kind
        else:
            kind = correction.kind or _kind(table[name], role, settings)
        _check_correction(name, table[name], kind, correction, role)
        columns[name] = Column(kind, role, correction.format)
        if name in known:
            columns[name] = columns[name].written(known[name].word(ZERO_ONE))
        if kind == "date" and holds_epoch_days(table[name]):
            columns[name] = columns[name].written(EPOCH)
    _check_kinds(table, columns, features, settings)

    questions: list[Question] = []
    if isinstance(settings.target, str):
        columns[settings.target], questions = settle_labels(
            table, columns, settings.target, settings
        )
    for settle in (formats.decimal_marks, formats.day_orders, formats.centuries, formats.clocks):
        settled, open_questions = settle(table, columns, settings, known)
        columns |= settled
        questions += [q for name, q in open_questions.items() if roles[name] in NEEDED]
    return columns, questions


def same_columns(
    table: pa.Table, settings: DataSettings, verbatim: Collection[str], earlier: Schema
) -> Columns:
    """How to read a run's own source again: by its schema, and with no question."""
    columns = {}
    for name, role in _roles(table, earlier.features, settings).items():
        if name in earlier.columns:
            columns[name] = replace(_unsettled(earlier[name]), role=role)
        else:
            kind = "verbatim" if name in verbatim else _kind(table[name], role, settings)
            columns[name] = Column(kind, role)
    return _by_own_cells(table, columns, settings, earlier)[0]


def new_columns(
    table: pa.Table, settings: DataSettings, schema: Schema
) -> tuple[Columns, set[str]]:
    """How to read rows for a trained model, and the features whose formats training has fixed.

    A row's answer never depends on its neighbours in those.
    """
    columns, fixed, features = {}, set(), set(schema.features)
    for name in table.column_names:
        if name not in schema.columns:
            columns[name] = Column(infer_kind(table[name]), "unused")
            continue
        column = schema[name]
        has_format = column.order if column.kind == "date" else column.span
        if schema.fixes_formats and name in features and has_format:
            fixed.add(name)
        columns[name] = column if name in fixed else _unsettled(column)
        if column.kind == "date" and column.span and not column.first_year:
            middle = 1970 + round(sum(column.span) / 2 / YEAR)
            columns[name] = columns[name].written(f"{YEARS_FROM}{middle - 50}")
    columns, questions = _by_own_cells(table, columns, settings, schema)
    unclear = [question for name, question in questions.items() if name in features]
    if unclear:
        raise UserError(
            f"training does not show how to read these rows. {unclear[0].text}\n"
            "  Write dates as YYYY-MM-DD, or train with --data.dayfirst=true or false."
        )
    return columns, fixed


def completed(
    columns: Columns, typed: pa.Table, features: list[str], settings: DataSettings, is_new: bool
) -> tuple[Columns, list[str], list[Finding]]:
    """The columns with what only their typed cells show, the features that remain, and notes.

    If the features `is_new`, and not an earlier run's, row ids are left out, and sentences are
    told from categories.
    """
    columns, findings = dict(columns), list[Finding]()
    if is_new:
        ids, findings = _row_ids(typed, columns, features, settings)
        columns |= {name: replace(columns[name], role="row id") for name in ids}
        features = [name for name in features if columns[name].role != "row id"]
        stated = {name for name, each in corrections(settings).items() if each.kind}
        for name in features:
            is_open = columns[name].kind == "category" and name not in stated
            if is_open and holds_sentences(typed[name]):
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
        return "duration" if infer_kind(cells) == "duration" else "number"
    if role == "target" and isinstance(settings.target, str):
        return target_kind(cells)
    if role == "weight":
        return "number"
    if role == "feature" and holds_tags(cells):
        return "text"
    kind = infer_kind(cells, codes=role != "time")
    # As numbers, 007 would be 7, and long ids would be rounded into each other.
    is_name = role in ("id", "group", "split")
    return "category" if is_name and kind not in ("date", "verbatim") else kind


def _unsettled(column: Column) -> Column:
    """The column without the words that a file saved in another country would change."""
    words = [word for word in column.format if word not in (*DECIMALS, *ORDERS)]
    return replace(column, format=tuple(words))


def _by_own_cells(
    table: pa.Table, columns: Columns, settings: DataSettings, schema: Schema
) -> tuple[Columns, dict[str, Question]]:
    """The columns with the decimal marks and day orders that they lack, else as in the `schema`."""
    for name, correction in corrections(settings).items():
        columns[name] = columns[name].written(*correction.format)
    marked, _ = formats.decimal_marks(table, columns, settings, schema.columns)
    ordered, questions = formats.day_orders(table, columns, settings, schema.columns)
    return columns | marked | ordered, questions


def _check_correction(
    name: str, cells: pa.ChunkedArray, kind: Kind, correction: Correction, role: Role
) -> None:
    """Raise UserError if `data.columns` gives a column a kind that it cannot have."""
    if not correction.kind or (kind, correction.kind) == ("verbatim", "text"):
        return
    if kind == "verbatim":
        reason = "it is the model's input or response, and is read as it is"
    elif correction.kind != kind:
        reason = f"the earlier run read it as {kind}"
    elif infer_kind(cells[:0]) == "verbatim" and not (kind == "text" and holds_tags(cells)):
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
        f"{name!r} cannot be read as {correction.kind}: {reason}.\n  Change data.columns.{name}."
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


def _row_ids(
    typed: pa.Table, columns: Columns, features: list[str], settings: DataSettings
) -> tuple[list[str], list[Finding]]:
    """The features to leave out because they count or name the rows, and a finding on each."""
    stated = [name for name, each in corrections(settings).items() if each.kind or each.role]
    meant = {*settings.keep, *settings.subgroups, *stated, settings.time, settings.input}
    meant |= {name for name in features if columns[name].kind == "duration"}
    found = [name for name in features if name not in meant and is_identifier(name, typed[name])]
    if found == features and all(map(is_id_name, found)):
        raise UserError(
            f"only row ids are left to learn from: {listed(found)}.\n  Check data.drop."
        )
    if found == features:
        message = "it looks like a row counter or an id, and is used only as nothing else is left."
        fix = "if it is a time, name it as data.time"
        return [], [Finding("row-id", "data", "warning", listed(found), message, fix)]
    message, notes = "it counts or names the rows, and is left out of the features.", []
    for name in found:
        fix = f"to learn from it, pass --data.keep={quote(name)}"
        if not is_id_name(name) and not pa.types.is_string(typed[name].type):
            fix += f", or if it is a time, --data.time={quote(name)}"
        notes.append(Finding("row-id", "data", "note", name, message, fix))
    return found, notes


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
    return replace(column.written(ZERO_ONE if is_flag else None), span=(least, greatest))
