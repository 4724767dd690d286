"""What a row is known by, and which rows must stay together in every split."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.columns import is_text
from heldout.data.read.names import keys, target_columns
from heldout.data.schema import Loaded
from heldout.data.split.hashing import (
    count_distinct,
    hash_column,
    hash_rows,
    look_up,
    mix,
    numbered,
)
from heldout.data.split.near_duplicates import FEWEST, tie, tie_unless_chained, too_frequent
from heldout.data.split.partition import LEFT_OUT, latest_in_group
from heldout.data.split.source import Source
from heldout.errors import UserError

# Below this share of repeats, keeping equal rows together costs little, even if they are no copies.
MANY_REPEATS = 0.2


def own_columns(loaded: Loaded) -> list[str]:
    """The columns that identify a row: all, even dropped ones, except its target and its split."""
    aside = {*target_columns(loaded.settings), loaded.settings.split}
    if loaded.settings.input:
        aside.add("subfolder")  # moving an image does not make it another row
    return [name for name in loaded.contents.column_names if name not in aside]


def is_serial(column: pa.ChunkedArray) -> bool:
    """Whether a column holds names or whole numbers that never repeat."""
    head = column[:1000]
    if pa.types.is_floating(column.type):
        if not pc.all(pc.equal(pc.floor(head), head)).as_py():
            return False
    elif not pa.types.is_string(column.type):
        return False
    is_mostly_filled = column.null_count < len(column) / 2
    return is_mostly_filled and all(
        pc.count_distinct(part).as_py() == len(part) - part.null_count for part in (head, column)
    )


def _holds_row_numbers(column: pa.ChunkedArray) -> bool:
    """Whether a column holds the row numbers, in any order, counted from 0 or from 1."""
    if column.null_count or not is_serial(column) or not str(column[0].as_py())[:1].isdigit():
        return False
    total = hash_column(column).sum()
    return any(total == hash_column(np.arange(len(column)) + start).sum() for start in (0, 1))


def content_ids(loaded: Loaded, natural: bool) -> np.ndarray:
    """A hash of each row's `own_columns`, which is its id unless a snapshot already has one.

    Row numbers are included only if repeats are `natural`: independent rows are often equal.
    """
    columns = own_columns(loaded)
    if not natural:
        cells = loaded.contents
        columns = [name for name in columns if not _holds_row_numbers(cells[name])] or columns
    return hash_rows(loaded.contents, columns)


def told_apart(loaded: Loaded, ids: np.ndarray) -> np.ndarray:
    """Distinct hashes for rows with equal ids, by their targets and then by their order."""
    return numbered(ids + hash_rows(loaded.contents, target_columns(loaded.settings)))


def find_copies(loaded: Loaded) -> np.ndarray | None:
    """A hash for each row, equal for copies. None if independent rows would often be equal too."""
    settings, table = loaded.settings, loaded.contents
    if settings.input:  # an image, a text or a prompt
        return _copied_inputs(table[settings.input])
    # A copy is often given a new id, or filed under another group.
    names = [name for name in own_columns(loaded) if name not in (settings.id, settings.group)]
    names = [name for name in names if not is_serial(table[name])]
    if not names:
        return None
    copies = hash_rows(table, names)
    repeats = 1 - count_distinct(copies) / len(table)
    if repeats >= MANY_REPEATS and chance_repeats(table, names) >= max(MANY_REPEATS, repeats / 2):
        return None
    return copies


def chance_repeats(table: pa.Table, columns: list[str]) -> float:
    """The share of the rows that repeat another once each of these columns is shuffled."""
    shuffled = np.zeros(len(table), np.uint64)
    for salt, (name, _) in enumerate(sorted(keys(columns).items(), key=lambda item: item[1])):
        order = np.argsort(mix(np.arange(len(table)), salt))
        shuffled += np.sort(hash_rows(table, [name]))[order]
    return 1 - count_distinct(shuffled) / len(table)


def _copied_inputs(column: pa.ChunkedArray) -> np.ndarray | None:
    """`find_copies` for an input column. Empty and very frequent inputs do not count as copies."""
    empty = np.zeros(len(column), bool)
    if is_text(column.type):
        words = pc.utf8_split_whitespace(pc.utf8_lower(column.cast(pa.string())))
        column = pc.utf8_trim_whitespace(pc.binary_join(words, " ")).fill_null("")
        empty = pc.equal(column, "").to_numpy()
    copies = hash_column(column)
    _, kind, counts = np.unique(copies, return_inverse=True, return_counts=True)
    if len(counts) < min(FEWEST, len(copies) / 3):
        return None
    return np.where(too_frequent(counts)[kind] | empty, numbered(copies), copies)


def require_groups(loaded: Loaded) -> None:
    """Stop if a row that would be used has no group, unless such rows are said to stand alone."""
    name = loaded.settings.group
    if not name or loaded.settings.blank_groups == "alone":
        return
    blank = np.flatnonzero(_is_blank(loaded.contents[name]) & loaded.usable)
    if len(blank):
        first = loaded.rows.origin.slice(blank[0], 1).to_pylist()[0]
        raise UserError(
            f"the group column {name!r} is blank in {len(blank):,} of {len(loaded.usable):,} rows, "
            f"the first being row {first['row']} (from 0) of {first['source']}. Rows of one group "
            "could then end up in several splits.\n"
            "  Fill those cells in. If each such row is a group of its own, pass "
            "--data.blank_groups=alone."
        )


def _is_blank(column: pa.ChunkedArray) -> np.ndarray:
    if is_text(column.type):
        return pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True).to_numpy()
    return pc.is_null(column, nan_is_null=True).to_numpy()


def find_groups(
    source: Source,
    ids: np.ndarray,
    copies: np.ndarray | None,
    likely: np.ndarray,
    assigned: np.ndarray,
) -> np.ndarray:
    """A hash for each row, equal for rows that must stay together. Random splits sort by it.

    Args:
        source: The rows, which their ids, groups and split keys tie together.
        ids: Each row's id.
        copies: As `find_copies` returns them.
        likely: Equal for images or texts that seem to have one origin.
        assigned: The split that each row already has, or LEFT_OUT.
    """
    loaded, settings = source.loaded, source.loaded.settings
    groups = ids
    if count_distinct(ids) < len(ids):  # equal rows that are no copies each get their own draw
        copied = copies is not None and copies == copies[look_up(ids, ids)]
        groups = np.where(copied, ids, told_apart(loaded, ids))
    named_by = settings.id or settings.group
    if named_by:
        groups = _keys_of(loaded.contents[named_by], groups)
    if settings.group:
        groups = tie(groups, _keys_of(loaded.contents[settings.group], groups))
    if copies is not None and count_distinct(copies) < len(copies):
        groups = _tie_declared(groups, copies, assigned) if settings.group else tie(groups, copies)
    if not settings.group:  # the user's groups overrule this guess
        groups = tie(groups, likely)
    split_keys = source.split_keys()
    if split_keys is not None:
        groups = tie(groups, _keys_of(pa.chunked_array([split_keys]), groups))
    return groups


def _tie_declared(groups: np.ndarray, copies: np.ndarray, assigned: np.ndarray) -> np.ndarray:
    """Merge the user's groups that share a copy, but take none out of the split that it has.

    Two people can have one row in common by chance, and a new person can link two old ones.
    """
    tied = tie_unless_chained(groups, copies)
    own = latest_in_group(groups, assigned)
    would_move = (own != LEFT_OUT) & (own < latest_in_group(tied, assigned))
    return np.where(would_move, mix(groups), tied)  # `tied` reuses one member's hash


def _keys_of(column: pa.ChunkedArray, otherwise: np.ndarray) -> np.ndarray:
    """A hash of each cell, or the row's value in `otherwise` if the cell is blank."""
    return np.where(_is_blank(column), otherwise, hash_column(column))
