"""What a row is known by, and which rows must stay together in every split."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.encode import encoder_class
from heldout.data.loading import Loaded
from heldout.data.read.columns import is_text
from heldout.data.read.names import target_columns
from heldout.data.split.hashing import (
    count_distinct,
    hash_column,
    hash_rows,
    numbered,
    repeats_are_natural,
)
from heldout.data.split.near_duplicates import FEWEST, tie, tie_unless_chained, too_frequent


def own_columns(loaded: Loaded) -> list[str]:
    """A row's contents: neither its target nor its split, and whatever `data.drop` says."""
    aside = {*target_columns(loaded.settings), loaded.settings.split}
    if loaded.settings.input:
        aside.add("subfolder")  # where an image lies is not what it is
    return [name for name in loaded.contents.column_names if name not in aside]


def is_counter(column: pa.ChunkedArray) -> bool:
    """Row numbers, which many programs write anew each time that they save."""
    if not is_serial(column) or not str(column[0].as_py())[:1].isdigit():
        return False
    total = hash_column(column).sum()
    return any(total == hash_column(np.arange(len(column)) + start).sum() for start in (0, 1))


def is_serial(column: pa.ChunkedArray) -> bool:
    """Names or whole numbers that never repeat."""
    head = column[:1000]
    if pa.types.is_floating(column.type):
        if not pc.all(pc.equal(pc.floor(head), head)).as_py():
            return False
    elif not pa.types.is_string(column.type):
        return False
    return all(pc.count_distinct(part).as_py() == len(part) for part in (head, column))


def content_ids(loaded: Loaded, natural: bool) -> np.ndarray:
    """The ids of rows that no record knows. Row numbers count only if repeats are `natural`."""
    columns = own_columns(loaded)
    if not natural:
        columns = [name for name in columns if not is_counter(loaded.contents[name])] or columns
    return hash_rows(loaded.contents, columns)


def told_apart(loaded: Loaded, ids: np.ndarray) -> np.ndarray:
    """Distinct hashes for rows with equal ids, by their targets and then by their order."""
    return numbered(ids + hash_rows(loaded.contents, target_columns(loaded.settings)))


def find_copies(loaded: Loaded) -> np.ndarray | None:
    """A hash that copies of a row share, or None where repeats are natural."""
    settings, table = loaded.settings, loaded.contents
    if settings.input and not encoder_class(settings.modality).columnar:
        return _copied_inputs(table[settings.input])
    # A copy is often given a new id, or filed under another group.
    names = [name for name in own_columns(loaded) if name not in (settings.id, settings.group)]
    names = [name for name in names if not is_serial(table[name])]
    if not names:
        return None
    copies = hash_rows(table, names)
    few = count_distinct(copies) <= 0.8 * len(table)
    return None if few and repeats_are_natural(table, names) else copies


def _copied_inputs(column: pa.ChunkedArray) -> np.ndarray | None:
    """Empty inputs, and very frequent ones, will recur in new data: no copies."""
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


def column_keys(loaded: Loaded, name: str, contents: np.ndarray) -> np.ndarray:
    """A hash of each row's id or group. A row that has none stands alone."""
    column = loaded.contents[name]
    return np.where(column.is_valid().to_numpy(), hash_column(column), contents)


def find_groups(loaded: Loaded, keys: np.ndarray, copies: np.ndarray | None) -> np.ndarray:
    """One hash for all the rows that a key, a group or being copies ties together."""
    groups = keys
    if loaded.settings.group:
        groups = tie(groups, column_keys(loaded, loaded.settings.group, keys))
    if copies is None or count_distinct(copies) == len(copies):
        return groups
    return (tie_unless_chained if loaded.settings.group else tie)(groups, copies)
