"""From a source to typed rows: which column is what, and what each row's target is."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings, Modality
from heldout.data.encode import encoder_class
from heldout.data.read.columns import Kind, convert, infer_kind
from heldout.data.read.conventions import sizes
from heldout.data.read.frames import is_in_memory
from heldout.data.read.identifiers import without_identifiers
from heldout.data.read.names import match, resolve, target_columns
from heldout.data.read.nested import widen
from heldout.data.read.rows import Rows
from heldout.data.read.sources import DIGITS, SPLIT_NAMES, join, locate, read_frame
from heldout.data.read.suspect import suspect_columns
from heldout.data.read.targets import check_size, read_targets, target_kind
from heldout.errors import UserError, unknown
from heldout.task import Task
from heldout_callbacks.findings import Finding, listed

# From training to prediction.
_CARRIED = (
    "encoding",
    "decimal",
    "dayfirst",
    "header",
    "multiline",
    "sheet",
    "missing",
    "memory_mb",
)


@dataclass(frozen=True)
class Loaded:
    rows: Rows
    settings: DataSettings  # with the columns named as the data spells them
    task: Task  # not yet scaled
    targets: np.ndarray
    usable: np.ndarray  # the rows that have a target, and a time if the split needs one
    contents: pa.Table  # `rows.table`, with a hash in place of each image
    reading: dict[str, Any]  # plain: how to read more rows in the same way
    findings: list[Finding]
    weights: np.ndarray | None = None  # of all rows, if `data.weight` names a column


def load(settings: DataSettings, reading: dict[str, Any] | None = None, data: Any = None) -> Loaded:
    """The rows of `settings.source`, or of `data`, a table in memory.

    With an earlier `reading`, the features are that one's, and are typed as they were then.
    """
    encoder, known = encoder_class(settings.modality), reading["features"] if reading else None
    if reading and "header" not in reading:  # release 0.1.0 took these for granted
        settings = replace(settings, header=settings.header is not False, multiline=True)
    raw = _read(settings.source or "", settings) if data is None else read_frame(data)
    raw = encoder.arrange(raw, settings)
    usual = "digit" if settings.source == DIGITS else encoder.usual_target(raw.table)
    settings = replace(settings, target=settings.target or usual)
    table = _arranged(raw.table, known, settings)
    settings = resolve(settings, table.column_names)
    table, features = _features(table, settings, known)
    settings = replace(settings, input=None if encoder.columnar else features[0])

    kinds = {n: (known or {}).get(n) or _kind(table, n, settings) for n in table.column_names}
    _check_kinds(table, kinds, features, settings)
    names = target_columns(settings)
    needed = {*features, *names, settings.time, settings.weight}
    hints = _hints(reading, [name for name in kinds if name not in needed])
    table, findings = convert(table, kinds, settings, hints)
    findings = raw.findings + [finding for finding in findings if finding.where in needed]
    if not known:
        features, left_out = without_identifiers(table, features, settings)
        findings += left_out
    typed = table.select([name for name in features if kinds[name] != "verbatim"])
    findings += suspect_columns(table.select([*typed.column_names, *names]), names)

    given = _given(table[settings.split], settings.split) if settings.split else raw.given
    table, labelled = _labelled(table, names, given)
    if encoder.task:
        task, targets, doubts = encoder.task, np.zeros(len(table)), list[Finding]()
        usable = table[names[0]].is_valid().to_numpy()
    else:
        task, targets, usable, doubts = read_targets(table, typed, settings)
    usable = usable & labelled
    if not known and not encoder.task:
        check_size(task, int(usable.sum()), None if given is None else given[usable], settings)
    findings += doubts + _left_out("missing-target", ", ".join(names), usable, "target")
    if settings.time:
        timed = table[settings.time].is_valid().to_numpy()
        findings += _left_out("missing-time", settings.time, timed, "time")
        usable = usable & timed
    weights = None
    if settings.weight:
        weights = _weights(table[settings.weight], settings.weight, usable)
        findings += _left_out("zero-weight", settings.weight, ~usable | (weights > 0), "weight")
        usable = usable & (weights > 0)

    hints["sizes"] = hints["sizes"] or sizes(typed, hints["decimal"], settings.decimal)
    reading = {
        "features": {name: kinds[name] for name in features},
        "others": {name: kinds[name] for name in table.drop_columns(features).column_names},
        "hints": hints,
        **{key: getattr(settings, key) for key in ("id", *_CARRIED)},
    }
    rows = Rows(table, features, raw.origin, given)
    contents = encoder.contents(rows)
    return Loaded(rows, settings, task, targets, usable, contents, reading, findings, weights)


def load_new(
    source: Any, modality: Modality, reading: dict[str, Any], all_columns: bool = False
) -> tuple[Rows, pa.Table]:
    """Rows to predict, typed as the training rows were, and the column that identifies them.

    `source` is a path or a table in memory. With `all_columns`, the table also has the source's
    other columns, the target among them, named and typed as in training where it had them.
    """
    features, encoder = reading["features"], encoder_class(modality)
    options = {key: reading[key] for key in _CARRIED if key in reading}
    # The first feature's name tells the header from a title above it.
    settings = DataSettings("the table", modality, input=next(iter(features)), **options)
    if is_in_memory(source):
        raw = read_frame(source)
    else:
        settings.source = locate(str(source), Path.cwd())
        raw = encoder.read(settings.source, settings, every_row=True)
    raw = encoder.arrange(raw, settings, new=True)
    table = _arranged(raw.table, features, settings)
    # Release 0.1.0 stored no sizes, and let a new file's own cells decide.
    as_trained = "sizes" in reading["hints"]
    typed, findings = convert(table, features, settings, _hints(reading, []), as_trained)
    if all_columns:
        rest, known = table.drop_columns(list(features)), reading.get("others", {})
        rest = rest.rename_columns({own: n for n, own in match(known, rest.column_names).items()})
        kinds = {name: known.get(name) or infer_kind(rest[name]) for name in rest.column_names}
        rest, lost = convert(rest, kinds, settings, _hints(reading, list(kinds)))
        typed = pa.table([*typed.columns, *rest.columns], [*features, *kinds])
        findings += [finding for finding in lost if finding.where in known]
    rows = Rows(typed, list(features), raw.origin, findings=raw.findings + findings)
    ids = match([reading["id"]] if reading["id"] else [], table.column_names)
    identifying = {name: table[column] for name, column in ids.items()}
    return rows, pa.table(identifying or encoder.row_names(rows))


def _read(source: str | dict[str, str], settings: DataSettings) -> Rows:
    read = encoder_class(settings.modality).read
    if isinstance(source, str):
        return read(source, settings)
    if others := [name for name in source if name.casefold() not in SPLIT_NAMES]:
        raise unknown("split", others[0], ["train", "val", "test"])
    return join({name: read(part, settings) for name, part in source.items()}, settings)


def _arranged(table: pa.Table, known: Collection[str] | None, settings: DataSettings) -> pa.Table:
    """The table, with the columns that a model was trained on named as they were then."""
    encoder = encoder_class(settings.modality)
    table = widen(table, target_columns(settings), known) if encoder.columnar else table
    if not known:
        return table
    table = encoder.reselect(table, list(known), settings)
    found = match(list(known), table.column_names)
    if missing := [repr(name) for name in known if name not in found]:
        raise UserError(
            f"{settings.source} lacks {len(missing)} of the columns that the model was trained on: "
            f"{listed(missing)}.\n  Add each under that name. Cells may be left empty."
        )
    if not (renamed := {own: name for name, own in found.items() if own != name}):
        return table
    return table.rename_columns(renamed).replace_schema_metadata(table.schema.metadata)


def _features(
    table: pa.Table, settings: DataSettings, known: Collection[str] | None
) -> tuple[pa.Table, list[str]]:
    aside = {*target_columns(settings), *settings.drop, settings.id, settings.group, settings.split}
    aside.add(settings.weight)
    if known and (clash := [name for name in known if name in aside]):
        raise UserError(
            f"the earlier run used {clash[0]!r} as a feature, and these settings set it aside.\n"
            "  Use that run's data settings, or train from the start."
        )
    if known:
        return table, list(known)
    candidates = [name for name in table.column_names if name not in aside]
    return encoder_class(settings.modality).select(table, candidates, settings)


def _kind(table: pa.Table, name: str, settings: DataSettings) -> Kind:
    if name == settings.input:
        return "verbatim"
    if name in target_columns(settings):
        if encoder_class(settings.modality).task:
            return "verbatim"
        return target_kind(table[name], settings)
    if name == settings.weight:
        return "number"
    if name == settings.time:
        return infer_kind(table[name], codes=False)
    kind = infer_kind(table[name])
    # As numbers, 007 would be 7, and long ids would be rounded into each other.
    is_name = name in (settings.id, settings.group, settings.split)
    return "text" if is_name and kind not in ("date", "verbatim") else kind


def _check_kinds(
    table: pa.Table, kinds: dict[str, Kind], features: list[str], settings: DataSettings
) -> None:
    if settings.time and kinds[settings.time] not in ("number", "date"):
        example = table[settings.time].drop_null()[0].as_py()
        raise UserError(
            f"data.time needs numbers or dates, but {settings.time!r} holds {example!r}.\n"
            "  Write its values as YYYY-MM-DD, or name another column."
        )
    if odd := [name for name in features if kinds[name] == "verbatim" and name != settings.input]:
        raise UserError(
            f"the column {odd[0]!r} holds {table[odd[0]].type}, which is no feature of a table.\n"
            f"  Leave it out with --data.drop={odd[0]}, or use the `images` recipe for images."
        )


def _hints(reading: dict[str, Any] | None, unused: list[str]) -> dict[str, dict]:
    """How the cells are spelt, as far as is known. In an unused column any reading will do."""
    earlier = reading["hints"] if reading else {}
    return {
        "decimal": dict.fromkeys(unused, "point") | earlier.get("decimal", {}),
        "dayfirst": dict.fromkeys(unused, False) | earlier.get("dayfirst", {}),
        "sizes": earlier.get("sizes", {}),
    }


def _labelled(
    table: pa.Table, names: list[str], given: np.ndarray | None
) -> tuple[pa.Table, np.ndarray]:
    """Published test splits often have no labels: the cells are empty, or all -1."""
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
    if len(wrong := np.flatnonzero(usable & ~(weights >= 0))):
        held = "no number" if np.isnan(weights[wrong[0]]) else f"{weights[wrong[0]]:g}"
        raise UserError(
            f"the weight column {name!r} holds {held} in data row {wrong[0] + 1:,}.\n"
            "  Give each row a weight of 0 or more. A row of weight 0 is left out."
        )
    return np.where(usable, weights, 0.0)


def _left_out(check: str, where: str, present: np.ndarray, what: str) -> list[Finding]:
    if not (count := int((~present).sum())):
        return []
    message = f"{count:,} of {len(present):,} rows have no {what}, and are left unused."
    return [Finding(check, "data", "note", where, message, "")]


def _given(column: pa.ChunkedArray, name: str) -> np.ndarray:
    values = pc.unique(column).to_pylist()
    splits = [SPLIT_NAMES.get(str(value or "").casefold(), "") for value in values]
    for value, split in zip(values, splits, strict=True):
        if value and not split and str(value).casefold() != "unused":
            raise UserError(
                f"the split column {name!r} holds {value!r}.\n"
                "  Use train, val or test, or leave the cell empty to leave the row out."
            )
    return np.array(splits, "U5")[pc.index_in(column, pa.array(values, column.type)).to_numpy()]
