"""Which of a source's rows are copies or near copies, and what to say where a split parts them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from heldout.data.read.split_names import SPLITS
from heldout.data.schema import Loaded
from heldout.data.split.hashing import count_distinct, hash_cells, look_up
from heldout.data.split.identity import find_copies
from heldout.data.split.near_duplicates import COMMON, FEWEST_FOLDERS, find_families, tie
from heldout.data.split.record import TEST, TRAIN, VAL
from heldout.data.split.source import Source
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity

# Shares of a held-out split. Published data sets have a few copies, and more near copies.
TOLERATED_COPIES, TOLERATED_NEAR_COPIES = 0.01, 0.1
FEWEST_NEAR_COPIES = 4  # fewer are only noted, however small the split
_CHECKS = {
    (VAL, TRAIN): "validation-in-training",
    (TEST, TRAIN): "test-in-training",
    (TEST, VAL): "test-in-validation",
}


@dataclass(frozen=True)
class RelatedRows:
    """`copies`, `likely` and `close` each hold a number for each row, equal for related rows."""

    copies: np.ndarray | None  # None where independent rows are often equal too
    likely: np.ndarray  # images or texts that seem to have one origin, and are kept together
    close: np.ndarray | None = None  # the near copies among those
    signatures: np.ndarray | None = None

    @classmethod
    def find(cls, source: Source) -> Self:
        loaded, appearance = source.loaded, source.appearance()
        copies, apart = find_copies(loaded), np.arange(len(loaded.usable))
        if appearance is None:
            return cls(copies, apart)
        signatures = appearance.signatures()
        if copies is None:
            return cls(copies, apart, None, signatures)
        classes = np.zeros(len(copies), int)
        if loaded.task.kind in ("binary", "multiclass"):
            classes = np.unique(loaded.targets, return_inverse=True)[1]
        close, likely = find_families(appearance, signatures, classes)
        return cls(copies, tie(likely, copies), tie(close, copies), signatures)

    def findings(self, loaded: Loaded, splits: np.ndarray) -> list[Finding]:
        """For images and texts: findings on related rows in different splits, or else a note."""
        if self.close is None or self.copies is None:
            return []
        findings = list(_parted_copies(loaded, splits, self.copies, self.close))
        findings += _parted_folders(loaded, splits)
        sizes = np.bincount(self.likely)[self.likely]
        by_column = loaded.settings.time or loaded.settings.group
        if (sizes > 1).mean() > COMMON and not (findings or by_column):
            message = (
                f"{(sizes > 1).sum():,} of {len(sizes):,} rows are copies, near copies or files of "
                f"one origin, in {count_distinct(self.likely[sizes > 1]):,} families. "
                "Where heldout divides rows, it keeps each family together."
            )
            findings.append(Finding("relatives-together", "data", "note", "", message, ""))
        return findings


def _parted_copies(
    loaded: Loaded, splits: np.ndarray, copies: np.ndarray, close: np.ndarray
) -> Iterator[Finding]:
    for (held, other), check in _CHECKS.items():
        copied, near = (
            look_up(ids[splits == other], ids[splits == held]) >= 0 for ids in (copies, close)
        )
        if near.sum() <= TOLERATED_COPIES * len(near):
            continue
        exact = bool(copied.mean() > TOLERATED_COPIES)
        shared = copied if exact else near
        message = (
            f"{shared.sum():,} of {len(shared):,} {SPLITS[held]} rows ({shared.mean():.1%}) "
            f"have a {'copy' if exact else 'near copy'} among the {SPLITS[other]} rows, "
            "which raises their score."
        )
        # In a split by time, the future may really repeat the past.
        by_time = loaded.settings.time and loaded.rows.given is None
        severity: Severity = "error" if exact and not by_time else "warning"
        if not exact and (near.mean() <= TOLERATED_NEAR_COPIES or near.sum() < FEWEST_NEAR_COPIES):
            severity = "note"
        check = check if exact else "near-copies"
        yield Finding(check, "leakage", severity, SPLITS[held], message, _fix(loaded, held))


def _parted_folders(loaded: Loaded, splits: np.ndarray) -> list[Finding]:
    if "subfolder" not in loaded.contents.column_names or loaded.rows.given is None:
        return []
    folders = hash_cells(loaded.contents["subfolder"])
    shared = np.isin(folders[splits > TRAIN], folders[(splits == TRAIN) & (folders != 0)])
    few = shared.sum() <= TOLERATED_NEAR_COPIES * len(shared)
    if few or count_distinct(folders) < FEWEST_FOLDERS:
        return []
    message = (
        f"{shared.mean():.0%} of the held-out images lie in a subfolder, such as a "
        "patient's, whose name is also among those of the training images."
    )
    fix = _fix(loaded, TEST if TEST in splits else VAL)
    return [Finding("groups-across-splits", "leakage", "warning", "subfolder", message, fix)]


def _fix(loaded: Loaded, held: int) -> str:
    """The remedy, which depends on who drew the split that holds the related rows."""
    if loaded.rows.given is not None and SPLITS[held] in loaded.rows.given:
        return "give the rows as one source with no splits, for heldout to divide"
    if loaded.settings.time or loaded.settings.group:
        return "remove the copies from the source"
    return "put what they have in common in a column, and pass it as --data.group"
