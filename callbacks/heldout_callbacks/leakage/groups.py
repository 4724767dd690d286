"""Whether groups of rows, such as a patient's visits, lie in more than one split."""

import numpy as np

from heldout_callbacks.arrays import value_counts
from heldout_callbacks.findings import Finding


def find_shared_groups(
    name: str, held: np.ndarray, train: np.ndarray, labels: np.ndarray
) -> Finding | None:
    """Group ids that fix the label, and that held-out rows share with training rows.

    Args:
        name: The column or field that holds the ids.
        held: The id of each held-out row.
        train: The id of each training row.
        labels: The label of each training row.

    Example:
        >>> patient = np.arange(200) // 5
        >>> find_shared_groups("patient", patient[::4], patient, patient % 2).check
        'groups-across-splits'
    """
    if len(np.unique(labels)) >= len(np.unique(train)) / 2 or not _decides_label(train, labels):
        return None
    if (shared := np.isin(held, train).mean()) <= 0.25:
        return None
    message = (
        f"rows with the same value have the same label, and {shared:.0%} of the held-out rows "
        "share theirs with training rows. The score would not hold for a new one."
    )
    fix = "split by it, so that each group lies in one split"
    return Finding("groups-across-splits", "leakage", "warning", name, message, fix)


def _decides_label(groups: np.ndarray, labels: np.ndarray) -> bool:
    """Whether these are ids of many small groups, each of which has a single label."""
    _, first, which = np.unique(groups, return_index=True, return_inverse=True)
    if len(first) < 14 or not 2 <= len(groups) / len(first) <= 64:
        return False
    _, sizes = np.unique(labels, return_counts=True)
    beyond_chance = (len(groups) - len(first)) * (1 - sizes.max() / len(labels)) > 15
    return bool(beyond_chance and (labels == labels[first][which]).all())


def id_like_columns(x: np.ndarray, labels: np.ndarray) -> list[int]:
    """The columns of real numbers that act as ids, like a patient's exact age at entry."""
    if x.dtype.kind != "f":
        return []
    head = x[: 2**16 // x.shape[1]]
    found = []
    for column in np.flatnonzero((head != head.round()).any(0) & (value_counts(head) > 1).any(0)):
        if _decides_label(x[:, column], labels):
            # A measurement would give neighbouring values the same label; a code is evenly spaced.
            values, first = np.unique(x[:, column], return_index=True)
            steps = np.diff(values)
            changes = (labels[first[1:]] != labels[first[:-1]]).mean()
            if changes > 0.2 and steps.std() > steps.mean() / 2:
                found.append(int(column))
    return found
