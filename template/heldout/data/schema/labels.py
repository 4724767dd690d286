"""A target of words: whether `NA` is a label, and whether a cell holds several."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.read.columns import clean, is_text
from heldout.data.read.multilabel import split_labels
from heldout.data.read.numbers import matches
from heldout.data.read.questions import Question
from heldout.data.schema.columns import NA_WORDS, SPACED, Column, Columns
from heldout.data.schema.corrections import flag, stated

NA = r"(?i:n/?a|n\.a\.?|<na>|nan|null)|\\N|\?"  # as R, pandas, databases and Weka write it


def settle_labels(
    table: pa.Table, columns: Columns, name: str, settings: DataSettings
) -> tuple[Column, list[Question]]:
    """The target column `name` with its kind and format, and the questions that it leaves open."""
    cells, column = table[name], columns[name]
    if column.kind not in ("category", "labels") or not is_text(cells.type):
        return column, []
    distinct = pc.unique(clean(pc.unique(cells))).drop_null()
    distinct = distinct.filter(pc.invert(pc.is_in(distinct, pa.array(settings.missing, "string"))))
    questions = []
    doubtful = distinct.filter(matches(distinct, NA))
    if len(doubtful) and not column.word(NA_WORDS):
        if _stand_among_numbers(doubtful, table, columns):
            column = column.with_format("na-missing")
        else:
            questions.append(_na_question(name, cells, doubtful, settings))
    if column.word(NA_WORDS) != "na-label":
        distinct = distinct.filter(pc.invert(matches(distinct, NA)))

    if settings.task == "multilabel" or column.kind == "labels":
        column = replace(column, kind="labels")
        is_marked = pc.match_substring_regex(distinct, r"[|;,]|^[\[{]").true_count
        return column if is_marked else column.with_format(SPACED), questions
    if settings.task or stated(name, settings).kind:
        return column, questions
    if pc.match_substring_regex(distinct, r"[|;]|^\[").true_count:
        is_list = _recombine(split_labels(distinct), has_empty=cells.null_count > 0)
        return replace(column, kind="labels") if is_list else column, questions
    example = _comma_list(distinct, cells.null_count > 0) or _spaced_list(distinct)
    if example:
        answers = {"--data.task=multiclass": "one label", "--data.task=multilabel": "several"}
        text = f"Is {example!r} in the target {name!r} one label, or several?"
        questions.append(Question(text, answers))
    return column, questions


def _stand_among_numbers(values: pa.Array, table: pa.Table, columns: Columns) -> bool:
    """Whether the file has each of these words in a column of numbers, where it means missing."""
    unseen = set(values.to_pylist())
    for name, column in columns.items():
        if unseen and column.kind in ("number", "date") and is_text(table[name].type):
            found = table[name].filter(pc.is_in(table[name], values.cast(table[name].type)))
            unseen -= set(pc.unique(found).to_pylist())
    return not unseen


def _na_question(
    name: str, cells: pa.ChunkedArray, values: pa.Array, settings: DataSettings
) -> Question:
    count = pc.sum(pc.is_in(pc.utf8_trim_whitespace(cells.cast(pa.string())), values)).as_py()
    spelt = " or ".join(map(repr, values.to_pylist()))
    return Question(
        f"Is {spelt} in the target {name!r} a missing value, or a label? It is in {count:,} of "
        f"{len(cells):,} rows.",
        {
            flag(name, "na-missing", settings): "missing: those rows are left unused",
            flag(name, "na-label", settings): "a label",
        },
    )


def _recombine(lists: pa.Array, has_empty: bool) -> bool:
    """Whether the distinct lists outnumber their parts, as when tags recur in other combinations.

    If the lists differ in length, an empty cell counts as one more list.
    """
    is_uniform = len(pc.unique(pc.list_value_length(lists))) == 1
    return len(pc.unique(lists.flatten())) < len(lists) + (has_empty and not is_uniform)


def _comma_list(distinct: pa.Array, has_empty: bool) -> str | None:
    """A cell that may be a list with commas."""
    lists = split_labels(distinct)
    lengths = pc.list_value_length(lists).to_numpy()
    # `Lyon, France` is one label, and the others beside it have two parts as well.
    if len(set(lengths)) < 2 or not _recombine(lists, has_empty):
        return None
    return distinct[lengths.argmax()].as_py()


def _spaced_list(distinct: pa.Array) -> str | None:
    """A cell that may be a list with spaces.

    Labels such as `very good` have spaces too. So most of the longer cells must consist of labels
    that also stand alone, or else the cells must be twice as many as their words.
    """
    lists = [cell.split() for cell in distinct.to_pylist()]
    alone = {words[0] for words in lists if len(words) == 1}
    longer = [words for words in lists if len(words) > 1]
    combined = [words for words in longer if alone.issuperset(words)]
    if len(combined) > len(longer) / 2:
        return " ".join(combined[0])
    vocabulary = {word for words in lists for word in words}
    if len(lists) > 2 * len(vocabulary) and len(set(map(len, lists))) > 1:
        return " ".join(longer[0])
    return None
