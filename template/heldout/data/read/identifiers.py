"""Columns that number or name the rows. In a sorted file they give the target away."""

import re
from shlex import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.read.names import words
from heldout.data.read.numbers import matches
from heldout.data.read.storage import SAMPLE, spread
from heldout.errors import UserError
from heldout_callbacks.findings import Finding, listed

_ID_WORDS = {"id", "uid", "uuid", "idx", "unnamed", "rownames", "rowid", "rownum", "serial"}
_ID_NAMES = r"index|key|row|obs|(row|record|case|s|sr|sl)? ?(no|nr)|(row|record|case) number"


def without_identifiers(
    table: pa.Table, features: list[str], settings: DataSettings
) -> tuple[list[str], list[Finding]]:
    meant = {*settings.keep, *settings.subgroups, settings.time, settings.input}
    found = [name for name in features if name not in meant and is_identifier(name, table[name])]
    if not found:
        return features, []
    if len(found) == len(features):
        if all(map(_is_id_name, found)):
            raise UserError(
                f"only row ids are left to learn from: {listed(found)}.\n  Check data.drop."
            )
        message = "it looks like a row counter or an id, and is used only as nothing else is left."
        fix = "if it is a time, name it as data.time"
        return features, [Finding("row-id", "data", "warning", listed(found), message, fix)]
    message, notes = "it counts or names the rows, and is left out of the features.", []
    for name in found:
        as_time = f", or if it is a time, --data.time={quote(name)}" * (not _is_id_name(name))
        fix = f"to learn from it, pass --data.keep={quote(name)}{as_time}"
        notes.append(Finding("row-id", "data", "note", name, message, fix))
    return [name for name in features if name not in found], notes


def _is_id_name(name: str) -> bool:
    return bool(_ID_WORDS & set(words(name)) or re.fullmatch(_ID_NAMES, " ".join(words(name))))


def is_identifier(name: str, column: pa.ChunkedArray) -> bool:
    """Whether a typed column is a row counter or a unique id.

    Prices and populations may not repeat either, so whole numbers need one more sign.
    """
    textual = pa.types.is_string(column.type)
    if len(column) - column.null_count < 10 or not (textual or pa.types.is_floating(column.type)):
        return False
    if textual:
        cells = spread(column, SAMPLE).drop_null()
        one_word = _is_id_name(name) or matches(cells, "[!-~]+").false_count == 0
        return (
            one_word
            and len(pc.unique(cells)) == len(cells)
            and pc.count_distinct(column).as_py() > 0.9 * len(column)
        )
    head = column[:100].drop_null().to_numpy()
    if (head % 1).any() or len(np.unique(head)) < len(head) / 4:
        return False
    values = column.drop_null().to_numpy()
    if (values % 1).any():
        return False
    distinct, steps = np.unique(values), np.diff(values)
    repeats = len(values) - len(distinct)
    counts_up = np.mean(steps == 1) > 0.9
    if _is_id_name(name):
        return bool(repeats < len(values) / 4 or (counts_up and len(distinct) > len(values) / 20))
    if not repeats and ((steps > 0).all() or (steps < 0).all()):
        one_width = len(f"{distinct[0]:.0f}") == len(f"{distinct[-1]:.0f}")
        if np.ptp(steps) == 0 or (one_width and len(values) >= 50):
            return True
    # Measurements that lie this close together would often coincide, as birthdays do.
    lower, upper = np.quantile(distinct, [0.25, 0.75])
    expected = (len(distinct) / 2) ** 2 / (2 * max(1, upper - lower))
    return bool(expected > max(7, 10 * repeats))
