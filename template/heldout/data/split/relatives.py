"""A source's rows as they are recognized, which of them are related, and what to say about that."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from heldout.data.encode import encoder_class
from heldout.data.loading import Loaded
from heldout.data.read.names import target_columns
from heldout.data.split.hashing import count_distinct, hash_cells, look_up
from heldout.data.split.identity import find_copies
from heldout.data.split.near_duplicates import find_families, tie
from heldout.data.split.record import SPLITS, TEST, TRAIN, VAL
from heldout.data.split.sketch import Sketch
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity
from heldout_callbacks.leakage.rows import SPLIT_NAMES

# Of a held-out split. Published data sets have a few copies, and more rows that are much alike.
TOLERATED_COPIES, TOLERATED_RELATIVES = 0.01, 0.1


@dataclass(frozen=True)
class Relatives:
    """Each array is equal for related rows."""

    sketch: Sketch
    copies: np.ndarray | None  # None where repeats are natural
    likely: np.ndarray  # of images and texts: rows that are safer kept together
    close: np.ndarray | None = None  # of those, the near copies

    @classmethod
    def find(cls, loaded: Loaded) -> Self:
        settings, copies = loaded.settings, find_copies(loaded)
        roles = [name for name in (settings.id, settings.group, settings.time) if name]
        always = [*target_columns(settings)[:16], *roles]
        likely, close, signatures = np.arange(len(loaded.usable)), None, None
        if appearance := encoder_class(settings.modality).appearance(loaded.rows, settings):
            signatures = appearance.signatures()
        if appearance and signatures is not None and copies is not None:
            classes = np.zeros(len(copies), int)
            if loaded.task.kind in ("binary", "multiclass"):
                classes = np.unique(loaded.targets, return_inverse=True)[1]
            close, likely = find_families(appearance, signatures, classes)
            close, likely = tie(close, copies), tie(likely, copies)
        families = copies if close is None else close
        return cls(Sketch.of(loaded.contents, always, signatures, families), copies, likely, close)

    def findings(self, loaded: Loaded, splits: np.ndarray) -> list[Finding]:
        """Our own split says what it kept together. Any split is checked for what it has parted."""
        if self.close is None or self.copies is None:
            return []
        settings, given = loaded.settings, loaded.rows.given is not None
        findings = []
        for held, other in ((VAL, TRAIN), (TEST, TRAIN), (TEST, VAL)):
            copied, related = (
                look_up(ids[splits == other], ids[splits == held]) >= 0
                for ids in (self.copies, self.close)
            )
            if related.sum() <= TOLERATED_COPIES * len(related):
                continue
            exact = bool(copied.mean() > TOLERATED_COPIES)
            shared = copied if exact else related
            message = (
                f"{shared.sum():,} of {len(shared):,} {SPLITS[held]} rows ({shared.mean():.1%}) "
                f"have a {'copy' if exact else 'near copy'} among the {SPLITS[other]} rows, "
                "which raises their score."
            )
            # In a split by time, the future may really repeat the past.
            severity: Severity = "error" if exact and (given or not settings.time) else "warning"
            if not exact and (related.mean() <= TOLERATED_RELATIVES or related.sum() < 4):
                severity = "note"
            where, names = SPLITS[held], [SPLIT_NAMES[SPLITS[each]] for each in (held, other)]
            check = "-in-".join(names) if exact else "near-copies"
            findings.append(Finding(check, "leakage", severity, where, message, _fix(loaded, held)))
        if "subfolder" in loaded.contents.column_names and given:
            folders = hash_cells(loaded.contents["subfolder"])
            shared = np.isin(folders[splits > TRAIN], folders[(splits == TRAIN) & (folders != 0)])
            if count_distinct(folders) >= 10 and shared.sum() > TOLERATED_RELATIVES * len(shared):
                message = (
                    f"{shared.mean():.0%} of the held-out images lie in a subfolder, such as a "
                    "patient's, whose name is also among those of the training images."
                )
                fix = _fix(loaded, TEST if TEST in splits else VAL)
                findings.append(
                    Finding("groups-across-splits", "leakage", "warning", "subfolder", message, fix)
                )
        sizes = np.bincount(self.likely)[self.likely]
        if (sizes > 1).mean() > 0.05 and not (findings or settings.time or settings.group):
            message = (
                f"{(sizes > 1).sum():,} of {len(sizes):,} rows are copies, near copies or files of "
                f"one origin, in {count_distinct(self.likely[sizes > 1]):,} families. "
                "Where heldout divides rows, it keeps each family together."
            )
            findings.append(Finding("relatives-together", "data", "note", "", message, ""))
        return findings


def _fix(loaded: Loaded, held: int) -> str:
    """It depends on who drew the split that holds the relatives."""
    if loaded.rows.given is not None and SPLITS[held] in loaded.rows.given:
        return "give the rows as one source with no splits, for heldout to divide"
    if loaded.settings.time or loaded.settings.group:
        return "remove the copies from the source"
    return "delete this data's records in splits/, to have the split drawn anew"
