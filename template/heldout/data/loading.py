"""From a source to typed rows: which column is what, and what each row's target is."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings, Modality
from heldout.data.encode.modalities import encoder_class
from heldout.data.read.extra_rows import find_extra_rows, without_extra_rows
from heldout.data.read.frames import is_in_memory
from heldout.data.read.names import UNNAMED, match, resolve, target_columns
from heldout.data.read.nested import widen
from heldout.data.read.questions import Question, ask
from heldout.data.read.rows import Rows
from heldout.data.read.sources import DIGITS, IN_MEMORY, join, locate, read_frame
from heldout.data.read.split_names import SPLIT_NAMES, SPLITS
from heldout.data.read.targets import check_size
from heldout.data.schema import Loaded, Schema
from heldout.data.schema.conversion import convert
from heldout.data.schema.corrections import with_stated_roles
from heldout.data.schema.inference import NEEDED, infer_columns, refine_columns, stored_columns
from heldout.data.schema.loaded import with_targets
from heldout.data.schema.suspect import suspect_columns
from heldout.data.split.run_rows import RESTORE
from heldout.errors import UserError, unknown
from heldout_callbacks.findings import listed

# OPTIONS are the keys that say how a file is opened. A run stores them, for the rows to predict.
# Earlier releases behaved differently for those in LAYOUT, so a run's source is reread as stored.
LAYOUT = ("quote", "multiline", "as_shown")
OPTIONS = (*LAYOUT, "encoding", "header", "sheet", "decimal", "dayfirst", "missing", "memory_mb")
ADD_COLUMNS = "Add each under that name. Cells may be left empty."


def load(
    settings: DataSettings, stored: dict[str, Any] | None = None, again: bool = False
) -> Loaded:
    """The typed rows of `settings.source`. Raises UserError with questions, if it is ambiguous.

    Args:
        settings: A recipe's `data` section, whose source has been through `locate`.
        stored: An earlier run's stored schema. The features are then that run's, with their kinds.
        again: Whether this is that run's own source, which must give the same cells as it did.
    """
    encoder = encoder_class(settings.modality)
    earlier = Schema.from_state(stored) if stored else None
    own = earlier if again else None  # the schema of the run whose source is being read again
    known = earlier.features if earlier else None
    raw, questions = _read(settings, own)

    usual = "digit" if settings.source == DIGITS else encoder.usual_target(raw.table)
    settings = replace(settings, target=settings.target or usual)
    table = _arranged(raw.table, known, settings, RESTORE if own else ADD_COLUMNS)
    settings = with_stated_roles(resolve(settings, table.column_names))
    table, features = _features(table, settings, known)
    settings = replace(settings, input=None if encoder.columnar else features[0])
    verbatim = [] if encoder.columnar else features
    if encoder.task:
        verbatim = [*verbatim, *target_columns(settings)]

    if own:
        columns, _ = stored_columns(table, settings, own, verbatim)
    else:
        columns, doubts = infer_columns(table, features, settings, verbatim, earlier)
        if questions or doubts:
            name = Path(settings.source).name if isinstance(settings.source, str) else "the data"
            raise ask(name, [*questions, *doubts])
    typed, lost = convert(table, columns, settings)
    findings = raw.findings + [each for each in lost if columns[each.where].role in NEEDED]
    if not own:
        columns, features, notes = refine_columns(columns, typed, features, settings, not earlier)
        findings += notes
    findings += suspect_columns(typed, columns, settings)
    schema = own or Schema(columns, features, {key: getattr(settings, key) for key in OPTIONS})

    kinds: dict[str, str] = {name: column.kind for name, column in columns.items()}
    rows = Rows(typed, features, raw.origin, raw.given, kinds=kinds)
    loaded = with_targets(rows, table, schema, settings, encoder.task)
    if not earlier:
        check_size(loaded.task, loaded.usable, loaded.rows.given, settings)
    findings += loaded.findings
    return replace(loaded, contents=encoder.contents(loaded.rows), findings=findings)


def load_new(
    source: Any, modality: Modality, stored: dict[str, Any], all_columns: bool = False
) -> tuple[Rows, pa.Table]:
    """Rows to predict, typed by a run's stored schema, and the columns that identify them.

    `source` is a path or a table in memory, and every row of it is kept. With `all_columns`, the
    table also has the source's other columns, the target among them, named and typed as in
    training where it had them. In a row that is no data, such as one of totals, those are empty.
    """
    schema, encoder = Schema.from_state(stored), encoder_class(modality)
    features = schema.features
    # A feature's name tells the header from a title above it.
    expected = next((name for name in features if not name.startswith(UNNAMED)), features[0])
    settings = DataSettings(IN_MEMORY, modality, input=expected, **schema.options)
    if is_in_memory(source):
        raw = read_frame(source)
    else:
        settings.source = locate(str(source), Path.cwd())
        raw = encoder.read(settings.source, settings, every_row=True)
    raw = encoder.arrange(raw, settings, new=True)
    table = _arranged(raw.table, features, settings, ADD_COLUMNS)
    others = table.drop_columns(features).column_names
    known = match(sorted(schema.columns.keys() - set(features)), others)
    table = _renamed(table, known)
    ids = [name for name in schema.having("id") or schema.having("row id") if name in known]

    wanted = [*features, *table.drop_columns(features).column_names] if all_columns else features
    saved, findings = table.select(wanted), raw.findings
    if all_columns and not encoder.task:
        targets = [name for name in schema.having("target") if name in known]
        is_data, notes, questions = find_extra_rows(
            replace(raw, table=table), replace(settings, target=targets)
        )
        if not is_data.all() and not questions:
            findings = findings + notes
            for place, name in list(enumerate(wanted))[len(features) :]:
                saved = saved.set_column(place, name, pc.if_else(is_data, saved[name], None))
    fixed = schema.fixed_features()
    columns, unclear = stored_columns(saved, settings, schema, fixed=fixed)
    if unclear:
        raise UserError(
            f"training does not show how to read these rows. {unclear[0].text}\n"
            "  Write dates as YYYY-MM-DD, or train with --data.dayfirst=true or false."
        )
    typed, lost = convert(saved, columns, settings, fixed)
    findings = findings + [finding for finding in lost if finding.where in schema.columns]
    rows = Rows(typed, list(features), raw.origin, findings=findings)
    return rows, pa.table({name: table[name] for name in ids} or encoder.row_names(rows))


def _read(settings: DataSettings, own: Schema | None) -> tuple[Rows, list[Question]]:
    """The untyped rows without extra headers or totals, and questions about any doubtful row."""
    encoder = encoder_class(settings.modality)
    if own:
        opened: dict[str, Any] = {key: own.options.get(key) for key in LAYOUT}
        settings = replace(settings, header=settings.header is not False, **opened)
    source = settings.source or ""
    if isinstance(source, str):
        rows = encoder.read(source, settings)
    elif isinstance(source, dict):
        for name in source:
            if name.casefold() not in SPLIT_NAMES:
                raise unknown("split", name, SPLITS)
        parts = {name: encoder.read(part, settings) for name, part in source.items()}
        for name, part in parts.items():
            if not own and part.given is not None and (part.given != part.given[0]).any():
                raise UserError(
                    f"{source[name]} has splits of its own, so all of it cannot be {name!r}.\n"
                    "  Name the file of one split, or give it as the whole data.source."
                )
        rows = join(parts, settings)
    else:
        parts = {path: encoder.read(path, settings) for path in source}
        rows = join(parts, settings, by_split=False)
    questions: list[Question] = []
    if not encoder.task and not (own and own.keeps_all_rows):
        rows, questions = without_extra_rows(rows, settings)
    return encoder.arrange(rows, settings), questions


def _arranged(
    table: pa.Table, known: Collection[str] | None, settings: DataSettings, fix: str
) -> pa.Table:
    """The table, with the `known` columns named as in training. If one is missing, advise `fix`."""
    encoder = encoder_class(settings.modality)
    table = widen(table, target_columns(settings), known) if encoder.columnar else table
    if not known:
        return table
    table = encoder.reselect(table, list(known), settings)
    found = match(list(known), table.column_names)
    missing = [repr(name) for name in known if name not in found]
    if missing:
        raise UserError(
            f"{settings.source} lacks {len(missing)} of the columns that the model was trained on: "
            f"{listed(missing)}.\n  {fix}"
        )
    return _renamed(table, found)


def _renamed(table: pa.Table, found: dict[str, str]) -> pa.Table:
    """Rename columns by a result of `match`, which maps each wanted name to the table's name."""
    renamed = {own: name for name, own in found.items() if own != name}
    if not renamed:
        return table
    return table.rename_columns(renamed).replace_schema_metadata(table.schema.metadata)


def _features(
    table: pa.Table, settings: DataSettings, known: Collection[str] | None
) -> tuple[pa.Table, list[str]]:
    """The table to go on with, and its features: the `known` ones, or all with no other role."""
    roles = (settings.id, settings.group, settings.split, settings.weight)
    aside = {*target_columns(settings), *settings.drop, *roles}
    if not known:
        candidates = [name for name in table.column_names if name not in aside]
        return encoder_class(settings.modality).select(table, candidates, settings)
    for name in known:
        if name in aside:
            raise UserError(
                f"the earlier run used {name!r} as a feature, and these settings set it aside.\n"
                "  Use that run's data settings, or train from the start."
            )
    return table, list(known)
