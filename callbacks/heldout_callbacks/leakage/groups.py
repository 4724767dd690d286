"""Whether groups of rows, such as a patient's visits, lie in more than one split."""

import numpy as np

from heldout_callbacks.arrays import is_whole
from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding
from heldout_callbacks.leakage.duplicates import FEWEST_DISTINCT
from heldout_callbacks.leakage.recorder import Record

SHARED = 0.25  # of the held-out rows; a random split by row shares nearly all
LARGEST_GROUP = 64  # larger ones are categories, such as sites, which new rows will have too
FEWEST_AGREEMENTS = 15  # of labels within groups, where chance would have given another label


def find_shared_groups(held: Record, train: Record) -> Finding | None:
    """A field of ids that fixes the label, and that held-out rows share with training rows."""
    for name, ids in train.scalars.items():
        if name == train.target or name not in held.scalars or not is_whole(ids):
            continue
        targets = [train.target] if train.target else train.scalars.keys() - {name}
        shared = np.isin(held.scalars[name], ids).mean()
        if shared > SHARED and any(_decides_label(ids, train.scalars[y]) for y in targets):
            message = (
                f"rows with the same value have the same label, and {shared:.0%} of the held-out "
                "rows share theirs with training rows. The score would not hold for a new one."
            )
            fix = "split by it, so that each group lies in one split"
            return finding("groups-across-splits", "warning", name, message, fix)
    return None


def _decides_label(ids: np.ndarray, labels: np.ndarray) -> bool:
    """Whether these are ids of many small groups, each of which has a single label."""
    groups, first, which = np.unique(ids, return_index=True, return_inverse=True)
    classes, sizes = np.unique(labels, return_counts=True)
    if len(groups) < FEWEST_DISTINCT or len(groups) <= 2 * len(classes):
        return False
    if not 2 <= len(ids) / len(groups) <= LARGEST_GROUP:
        return False
    agreements = (len(ids) - len(groups)) * (1 - sizes.max() / len(labels))
    return bool(agreements > FEWEST_AGREEMENTS and (labels == labels[first][which]).all())
