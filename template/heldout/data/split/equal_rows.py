"""Which new rows are provably those of an old table: equal in every cell, and not by chance."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from heldout.data.read.names import match
from heldout.data.split.columns import CONVINCING_STEPS, Cells, ColumnPair
from heldout.data.split.hashing import count_distinct, look_up, mix, numbered
from heldout.data.split.key_search import CONVINCING, evidence
from heldout.data.split.partition import LEFT_OUT
from heldout.data.split.record import TEST, TRAIN, VAL

RARELY = 0.01  # limits both the expected number of chance matches and the share of repeated rows


def equal_rows(
    old: pa.Table, new: pa.Table, splits: np.ndarray, ignored: Collection[str | None] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Each new row's index in `old` or -1, and a mask of the rows that may be equal by chance.

    Args:
        old: The old rows.
        new: The new ones, which are compared in all the columns that both have.
        splits: Each old row's split. Rows that are LEFT_OUT are not looked for.
        ignored: Columns of `old` to leave out of the comparison.
    """
    found, nothing = np.full(len(new), -1), np.zeros(len(new), bool)
    # Of equal rows, the test rows are found first.
    used = np.argsort(-splits, kind="stable")[: np.count_nonzero(splits != LEFT_OUT)]
    pairs = _compared(old, new, ignored)
    if not pairs or not len(used):
        return found, nothing
    old_keys, new_keys = np.zeros(len(old), np.uint64), np.zeros(len(new), np.uint64)
    for salt, pair in enumerate(pairs):
        before, after = pair.rounded_hashes()
        old_keys += mix(before, salt)
        new_keys += mix(after, salt)
    first = look_up(old_keys[used], new_keys)
    if (first < 0).all():
        return found, nothing

    _, kind, counts = np.unique(old_keys[used], return_inverse=True, return_counts=True)
    repeated = counts[kind] > 1
    if repeated.mean() < RARELY and _chance_pairs(pairs) < RARELY:
        return np.where(first >= 0, used[first], -1), nothing  # however often the file repeats one

    candidates = [used, *(used[splits[used] == split] for split in (TEST, VAL, TRAIN))]
    own = next((rows for rows in candidates if _holds_all(old_keys, rows, new_keys)), None)
    if own is None and (
        evidence(first >= 0, repeated) >= CONVINCING or _adjoin(old_keys, new_keys)
    ):
        own = used
    if own is None:
        return found, first >= 0
    places = look_up(numbered(old_keys[own]), numbered(new_keys))
    found = np.where(places >= 0, own[places], -1)
    others = old_keys[np.setdiff1d(used, own)]
    return found, (found < 0) & (look_up(others, new_keys) >= 0)


def _compared(old: pa.Table, new: pa.Table, ignored: Collection[str | None]) -> list[ColumnPair]:
    """The columns that both have, but for those that the new table leaves empty or numbers anew."""
    pairs = []
    for before, after in match(old.column_names, new.column_names).items():
        if before in ignored or new[after].null_count == len(new):
            continue
        pair = ColumnPair(Cells(before, old[before]), Cells(after, new[after]))
        renumbered = pair.new.is_counter and count_distinct(pair.old.hashes) == len(old)
        if not renumbered:
            pairs.append(pair)
    return pairs


def _chance_pairs(pairs: list[ColumnPair]) -> float:
    """How many old and new rows would be equal, if the columns were independent."""
    rows = len(pairs[0].old)
    expected = float(rows * len(pairs[0].new))
    for pair in pairs:
        if expected < RARELY:
            break
        counts = pair.old.tally[1]
        expected *= min(1.0, (float(counts @ (counts - 1)) + 1) / max(1, rows * (rows - 1)))
    return expected


def _holds_all(old_keys: np.ndarray, rows: np.ndarray, new_keys: np.ndarray) -> bool:
    """Whether the new rows include all these old ones, as a fresh sample would not."""
    if not 0 < len(rows) <= len(new_keys):
        return False
    if (look_up(numbered(new_keys), numbered(old_keys[rows])) < 0).any():
        return False
    if len(rows) == len(new_keys):
        return True
    from scipy.special import log_ndtr

    # The normal approximation to the chance that each kind of row occurs at least as often again.
    shares = np.unique(old_keys[rows], return_counts=True)[1] / len(rows)
    surplus, variance = (len(new_keys) - len(rows)) * shares, (len(new_keys) + len(rows)) * shares
    return bool(-log_ndtr((surplus + 0.5) / np.sqrt(variance)).sum() >= CONVINCING)


def _adjoin(old_keys: np.ndarray, new_keys: np.ndarray) -> bool:
    """Whether one table begins or ends with the other, row for row."""
    size = min(len(old_keys), len(new_keys))
    if np.count_nonzero(np.diff(old_keys[:size])) < CONVINCING_STEPS:
        return False
    ends = (slice(size), slice(-size, None))
    return any(np.array_equal(old_keys[end], new_keys[end]) for end in ends)
