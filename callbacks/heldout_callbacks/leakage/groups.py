"""Whether groups of rows, such as a patient's visits, lie in more than one split."""

import numpy as np

from heldout_callbacks.findings import Finding

SHARED = 0.25  # of the held-out rows; a random split by row shares nearly all
# Fewer or larger groups are categories, such as sites, which new rows will have too.
FEWEST_GROUPS, LARGEST_GROUP = 14, 64
FEWEST_AGREEMENTS = 15  # of labels within groups, where chance would have given another label


def find_shared_groups(
    name: str, held: np.ndarray, train: np.ndarray, labels: np.ndarray
) -> Finding | None:
    """Group ids that fix the label, and that held-out rows share with training rows.

    Args:
        name: The column or field that holds the ids.
        held: The id of each held-out row.
        train: The id of each training row.
        labels: The label of each training row.
    """
    if len(np.unique(labels)) >= len(np.unique(train)) / 2 or not _decides_label(train, labels):
        return None
    shared = np.isin(held, train).mean()
    if shared <= SHARED:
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
    if len(first) < FEWEST_GROUPS or not 2 <= len(groups) / len(first) <= LARGEST_GROUP:
        return False
    _, sizes = np.unique(labels, return_counts=True)
    agreements = (len(groups) - len(first)) * (1 - sizes.max() / len(labels))
    return bool(agreements > FEWEST_AGREEMENTS and (labels == labels[first][which]).all())
