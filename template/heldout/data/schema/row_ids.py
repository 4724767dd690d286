"""Columns that number or name the rows. In a sorted file they give the target away."""

import re
from shlex import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.read.names import words
from heldout.data.read.numbers import matches
from heldout.data.read.storage import GLANCE, SAMPLE, spread
from heldout.data.schema.columns import Columns
from heldout.data.schema.corrections import stated
from heldout.errors import UserError
from heldout_callbacks.findings import Finding, listed

_ID_WORDS = {"id", "uid", "uuid", "idx", "unnamed", "rownames", "rowid", "rownum", "serial"}
_ID_NAMES = r"index|key|row|obs|(row|record|case|s|sr|sl)? ?(no|nr)|(row|record|case) number"
FEWEST_ROWS = 10  # fewer values often differ by chance
NEARLY_ALL = 0.9  # which leaves room for a few repeated or missing rows
NAMED_DISTINCT = 0.75  # this share of distinct values is enough in a column with a name like `id`
RESTARTS = 20  # a counter may start anew this often, as where files were joined
SORTED_ROWS = 50  # a shorter table is often sorted by a measurement that never repeats


def find_row_ids(
    typed: pa.Table, columns: Columns, features: list[str], settings: DataSettings
) -> tuple[list[str], list[Finding]]:
    """The features to leave out because they count or name the rows, and a finding on each."""
    meant = {*settings.keep, *settings.subgroups, settings.time, settings.input}
    for name in features:
        correction = stated(name, settings)
        if correction.kind or correction.role or columns[name].kind == "duration":
            meant.add(name)
    found = [name for name in features if name not in meant and _is_identifier(name, typed[name])]
    if found == features and all(map(_is_id_name, found)):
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
        if not _is_id_name(name) and not pa.types.is_string(typed[name].type):
            fix += f", or if it is a time, --data.time={quote(name)}"
        notes.append(Finding("row-id", "data", "note", name, message, fix))
    return found, notes


def _is_id_name(name: str) -> bool:
    """Whether a column is named as ids are: `OrderID`, `row`, or not at all."""
    return bool(_ID_WORDS & set(words(name)) or re.fullmatch(_ID_NAMES, " ".join(words(name))))


def _is_identifier(name: str, column: pa.ChunkedArray) -> bool:
    """Whether a typed column is a row counter or a unique id."""
    if len(column) - column.null_count < FEWEST_ROWS:
        return False
    if pa.types.is_string(column.type):
        return _is_unique_name(name, column)
    is_number = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
    return is_number and _is_serial_number(name, column)


def _is_unique_name(name: str, column: pa.ChunkedArray) -> bool:
    """Whether the cells hardly repeat, and are single words or in a column named as ids are."""
    cells = spread(column, SAMPLE).drop_null()
    return (
        (_is_id_name(name) or matches(cells, "[!-~]+").false_count == 0)
        and len(pc.unique(cells)) == len(cells)
        and pc.count_distinct(column).as_py() > NEARLY_ALL * len(column)
    )


def _is_serial_number(name: str, column: pa.ChunkedArray) -> bool:
    """Whether the cells are whole numbers that hardly repeat, with a further sign of being ids.

    Prices may not repeat either. So the column must be named as an id, or its values must fill half
    of their range, or be sorted with even steps or equally many digits.
    """
    head = column[:GLANCE].drop_null().to_numpy()
    least_distinct = len(head) / RESTARTS if _is_id_name(name) else len(head) / 2
    if (head % 1).any() or len(np.unique(head)) < least_distinct:  # which spares a long sort
        return False
    values = column.drop_null().to_numpy()
    if (values % 1).any():
        return False
    distinct, steps = np.unique(values), np.diff(values)
    if _is_id_name(name):
        counts_up = np.mean(steps == 1) > NEARLY_ALL and len(distinct) > len(values) / RESTARTS
        return bool(counts_up or len(distinct) > NAMED_DISTINCT * len(values))
    fills_range = len(distinct) > (distinct[-1] - distinct[0]) / 2
    if fills_range:
        return len(distinct) > NEARLY_ALL * len(values) and len(distinct) >= FEWEST_ROWS
    in_order = (steps > 0).all() or (steps < 0).all()
    one_width = len(f"{distinct[0]:.0f}") == len(f"{distinct[-1]:.0f}")
    return bool(in_order and (np.ptp(steps) == 0 or (one_width and len(values) >= SORTED_ROWS)))
