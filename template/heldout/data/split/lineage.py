"""The rows behind a run's weights: its own, and those of every run that it started from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from heldout.data.read.names import match
from heldout.data.read.split_names import SPLITS
from heldout.data.split.columns import MOSTLY
from heldout.data.split.doubts import Doubt, doubt_as_a_whole
from heldout.data.split.edited_rows import edited_rows
from heldout.data.split.equal_rows import equal_rows
from heldout.data.split.hashing import count_distinct, hash_column, look_up
from heldout.data.split.history import match_with
from heldout.data.split.matching import RowMatch, Version
from heldout.data.split.partition import LEFT_OUT
from heldout.data.split.record import TRAIN
from heldout.data.split.snapshot import Snapshot
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity

TOLERATED = 0.01  # the share of held-out rows that may leak: a few are equal by chance


@dataclass(frozen=True)
class UsedRows:
    """A snapshot's rows as one run used them, after its folds and fraction."""

    snapshot: Snapshot
    splits: np.ndarray  # a place in SPLITS, or LEFT_OUT. Reserved rows count as validation rows.


@dataclass(frozen=True)
class OwnRows:
    """What a run knows of some new rows. Each array has an entry for each of those.

    Attributes:
        split: "train", "val" or "test" if the run provably had the row in that split, else "".
        undecided: Whether it equals one of the run's rows, in data where new rows often do.
        relabelled: Whether it is much like one of the run's rows, in a file where some such rows
            have other targets.
        trained_group: Whether its group was trained on. None if that is not known.
    """

    split: np.ndarray
    undecided: np.ndarray
    relabelled: np.ndarray
    trained_group: np.ndarray | None


def own_rows(
    lineage: Sequence[UsedRows], cells: pa.Table, group: str | None, ignored: Sequence[str | None]
) -> OwnRows:
    """Find a run's rows, and those of the runs before it, among new ones.

    Args:
        lineage: The rows of those runs, the run's own last.
        cells: The new rows, with as many of their columns as there are.
        group: The run's `data.group`.
        ignored: Columns to leave out of the comparison.
    """
    splits = np.full(len(cells), LEFT_OUT)
    undecided, relabelled = np.zeros((2, len(cells)), bool)
    for used in lineage:
        old, new = used.snapshot.cells, used.snapshot.comparable(cells)
        found, unsure = equal_rows(old, new, used.splits, ignored)
        roles = used.snapshot.record.scheme.roles_in(old.column_names)
        # An id or a group says that things recur, so other cells make a new observation.
        if used.snapshot.has_cells and not {"id", "group"} & roles.keys():
            edited, has_same_targets = edited_rows(old, new, used.splits, roles, ignored)
            if has_same_targets:
                found = np.where(found >= 0, found, edited)
            else:
                relabelled |= edited >= 0
        is_own = (found >= 0) & (splits != TRAIN)
        splits[is_own] = used.splits[found[is_own]]
        undecided |= unsure
    trained_group = None
    has_cells = bool(lineage) and lineage[-1].snapshot.has_cells
    if group is not None and group in cells.column_names and has_cells:
        trained = [_trained_values(used, group, cells[group]) for used in lineage]
        trained_group = np.any(trained, axis=0)
    names, is_new = np.array([*SPLITS, ""])[splits], splits == LEFT_OUT
    return OwnRows(names, undecided & is_new, relabelled & is_new, trained_group)


def inherited_leaks(ancestors: Sequence[UsedRows], now: UsedRows, name: str) -> list[Finding]:
    """Findings if the weights of the run `name` were fitted to rows or groups now held out."""
    snapshot, held = now.snapshot, now.splits > TRAIN
    roles = snapshot.record.scheme.roles_in(snapshot.cells.column_names)
    present = Version(snapshot.cells, snapshot.checksums, roles, snapshot.signatures)
    rows, groups = np.zeros((2, len(held)), bool)
    unmatched = False
    for used in ancestors:
        matched = match_with(used.snapshot, present, used.splits, np.arange(len(used.splits)))
        found = _with_same_ids(matched.found, used.snapshot, snapshot)
        rows |= _trained_rows(used, found, snapshot, held)
        if "group" in roles and _keeps_its_groups(matched):
            groups |= held & _trained_values(used, roles["group"], snapshot.cells[roles["group"]])
        gone, fresh = np.setdiff1d(matched.unpaired()[0], found), np.flatnonzero(found < 0)
        if used.snapshot.has_cells and held[fresh].any() and TRAIN in used.splits[gone]:
            unmatched |= doubt_as_a_whole(matched, gone, fresh, same_file=False) == Doubt.STRONG

    fix = "start from a run with the same split"
    is_serious = (rows | groups).sum() > TOLERATED * held.sum()
    if unmatched and not is_serious:
        message = (
            f"it could not be checked whether {name} was trained on rows that are now held out: "
            "its data is related to this, but their rows cannot be matched."
        )
        fix = f"unless these rows are new, {fix}"
        return [Finding("init-from-leak", "leakage", "warning", "", message, fix)]
    if groups.any():
        count = count_distinct(hash_column(snapshot.cells[roles["group"]])[groups])
        leaked = f"{count:,} groups of {roles['group']!r}"
    elif rows.any():
        leaked = f"{rows.sum():,} rows"
    else:
        return []
    message = f"{name}, or a run before it, was trained on {leaked} that are now held out."
    severity: Severity = "error" if is_serious else "note"
    return [Finding("init-from-leak", "leakage", severity, "", message, fix)]


def _with_same_ids(found: np.ndarray, old: Snapshot, new: Snapshot) -> np.ndarray:
    """`found`, completed by row ids, which survive many small edits that change every cell."""
    if count_distinct(old.ids) < MOSTLY * len(old.ids):
        return found
    return np.where(found >= 0, found, look_up(old.ids, new.ids))


def _trained_rows(used: UsedRows, found: np.ndarray, now: Snapshot, held: np.ndarray) -> np.ndarray:
    """A mask of the held-out rows that were trained on, ignoring swaps between equal rows."""
    trained = (found >= 0) & (used.splits[found] == TRAIN)
    kind = np.unique(now.checksums, return_inverse=True)[1]
    too_many = np.bincount(kind, held) > np.bincount(kind, ~trained)
    return held & trained & too_many[kind]


def _keeps_its_groups(matched: RowMatch) -> bool:
    """False if the same rows now have other group values, as when groups are numbered anew."""
    group = matched.column("group")
    return not (group and matched.is_related) or matched.agreement(group) > MOSTLY


def _trained_values(used: UsedRows, name: str, column: pa.ChunkedArray) -> np.ndarray:
    """Whether each value is in a run's training rows, in column `name` or else its `data.group`."""
    cells = used.snapshot.cells
    declared = used.snapshot.record.scheme.roles_in(cells.column_names).get("group")
    then = match([name], cells.column_names).get(name, declared)
    if then is None or not used.snapshot.has_cells:
        return np.zeros(len(column), bool)
    trained = hash_column(cells[then])[used.splits == TRAIN]
    return (look_up(trained, hash_column(column)) >= 0) & column.is_valid().to_numpy()
