"""Which labelled new rows are those of an old table, with a few columns edited."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from heldout.data.split.hashing import hash_rows
from heldout.data.split.matching import RowMatch, Version
from heldout.data.split.partition import LEFT_OUT


def edited_rows(
    old: pa.Table,
    new: pa.Table,
    splits: np.ndarray,
    roles: Mapping[str, str],
    ignored: Collection[str | None] = (),
) -> tuple[np.ndarray, bool]:
    """Find the new rows that differ from an old row in only a minority of their columns.

    Args:
        old: The old rows.
        new: The new ones. Nothing is found unless they have the target.
        splits: Each old row's split. Rows that are LEFT_OUT are not returned.
        roles: The names in `old` of the "target" column and, if there is one, the "time" column.
        ignored: Columns to leave out of the comparison.

    Returns:
        Each new row's place among the old ones or -1, and whether all those found kept their
        targets. If some did not, the rows may be later observations of the same things.
    """
    found = np.full(len(new), -1)
    if roles.get("target") not in new.column_names:
        return found, True
    kept_roles = {role: roles[role] for role in ("target", "time") if role in roles}
    before, after = (_version(cells, kept_roles, ignored) for cells in (old, new))
    match = RowMatch(before, after, splits, np.arange(len(old)), single_cells=False)
    old_rows, new_rows = match.pairs()
    target = match.column("target")
    columns = [pair for pair in match.columns if not pair.is_counter]
    unchanged = [pair for pair in columns if match.agreement(pair) > 0.5]
    if target is None or len(unchanged) <= len(columns) / 2:
        return found, True
    differs = np.zeros(len(new_rows), bool)
    for pair in columns:
        differs |= pair.old.hashes[old_rows] != pair.new.hashes[new_rows]
    is_edited = differs & (splits[old_rows] != LEFT_OUT)
    old_rows, new_rows = old_rows[is_edited], new_rows[is_edited]
    found[new_rows] = old_rows
    return found, np.array_equal(target.hashes[0][old_rows], target.hashes[1][new_rows])


def _version(cells: pa.Table, roles: dict[str, str], ignored: Collection[str | None]) -> Version:
    names = [name for name in cells.column_names if name not in ignored]
    return Version(cells.select(names), hash_rows(cells, names), roles)
