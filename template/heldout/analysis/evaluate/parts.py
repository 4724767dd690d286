"""Separate scores for new rows that are related to training rows, and so may score too well."""

from typing import Any

import numpy as np

from heldout.analysis.evaluate.new_rows import NewRows, note
from heldout.analysis.evaluate.samples import Sample
from heldout.errors import UserError
from heldout.runs.store.folder import Run
from heldout.scoring.intervals import intervals
from heldout_callbacks import Finding

Parts = tuple[list[dict[str, Any]], list[Finding]]


def by_group(new: NewRows, scored: Sample | None) -> Parts:
    """Score the groups that the run trained on apart from the others."""
    name, trained = new.settings.group, new.trained_group
    if name not in new.rows.table.column_names:
        return [], []
    if trained is None:
        message = f"it was not checked whether the run trained on this file's values of {name}."
        return [], [note("trained-groups", message)]
    met, every = len(np.unique(new.groups[trained])), len(np.unique(new.groups))
    message = f"the run trained on {met:,} of this file's {every:,} values of {name}."
    if not met:
        return [], [note("trained-groups", message)]
    message += " Validation had only new ones, so those rows may score better than it did."
    parts = _apart(new, scored, {"trained groups": trained, "new groups": ~trained})
    return parts, [note("trained-groups", message)]


def by_overlap(run: Run, new: NewRows, scored: Sample | None, encoder: Any) -> Parts:
    """Score the texts that overlap a training row apart from the others."""
    if encoder.texts(new.rows) is None:
        return [], []
    from heldout.probes.contamination import overlaps
    from heldout.runs.reloaded import ReloadedRun

    try:
        data: Any = ReloadedRun(run).data
    except UserError as error:
        reason = str(error).splitlines()[0]
        message = f"it was not checked whether these texts overlap the training rows: {reason}"
        return [], [note("overlapping-rows", message)]
    found = overlaps(data.prepared, new.rows, data.prepared.index("train")) or []
    overlapping = np.isin(new.index, [overlap.row for overlap in found])
    if not overlapping.any():
        return [], []
    message = (
        f"{overlapping.sum():,} of {len(overlapping):,} rows share half or more of their wording "
        "with a training row, and may score better for it."
    )
    parts = _apart(new, scored, {"overlapping rows": overlapping, "clean rows": ~overlapping})
    return parts, [note("overlapping-rows", message)]


def _apart(
    new: NewRows, scored: Sample | None, masks: dict[str, np.ndarray]
) -> list[dict[str, Any]]:
    parts = []
    for name, mask in masks.items():
        if scored is not None and mask[new.labelled].any():
            part = scored.take(np.flatnonzero(mask[new.labelled]))
            scores, bounds = part.scores, intervals(part.results)
            parts.append({"name": name, "rows": len(part), "scores": scores, "intervals": bounds})
    return parts
