"""All that a diagnosis shows, as plain values in the score's own units, for the reports."""

import math
from dataclasses import asdict
from typing import Any

from heldout.analysis.diagnose import arms, wording
from heldout.analysis.diagnose.arms import BASELINE
from heldout.analysis.diagnose.evidence import Evidence
from heldout.analysis.diagnose.samples import SPLITS
from heldout.analysis.diagnose.scores import Scores
from heldout.analysis.diagnose.verdict import Verdict


def cause_table(evidence: Evidence, verdict: Verdict) -> list[dict[str, Any]]:
    """A row for each cause. Where it was not measured, the numbers are None."""
    scale, shortfall = evidence.scale, Scores(evidence).shortfall()
    span, named = scale.span, [row.cause for row in verdict.causes]
    table = []
    for row in verdict.table:
        entry: dict[str, Any] = {
            "cause": row.cause,
            "estimate": None,
            "interval": None,
            "share": None,
        }
        if row.size and math.isfinite(row.size.value):
            size, half_width = row.size.value, row.size.half_width()
            entry["estimate"] = max(size, 0.0) * span  # a remedy that harms shows no cost
            if math.isfinite(half_width):
                entry["interval"] = [max(size + sign * half_width, 0.0) * span for sign in (-1, 1)]
            # A leak does not add to the shortfall that is seen. It hides part of the true one.
            whole = shortfall + size if row.cause == "leakage" else shortfall
            entry["share"] = min(max(size / max(whole, 1e-12), 0.0), 1.0)
        is_free = entry["estimate"] is not None and round(entry["estimate"], scale.decimals) == 0
        needs_none = is_free and row.cause not in named
        table.append(entry | {"remedy": "no cost was found" if needs_none else row.remedy.words})
    return table


def details(evidence: Evidence, verdict: Verdict) -> dict[str, Any]:
    """What the terminal and the page show beside the `Diagnosis` itself."""
    scores, scale, tiny = Scores(evidence), evidence.scale, evidence.tiny_batch
    splits = [scores.skill(BASELINE, [split]) for split in SPLITS if scores.trained]
    sizes = [name for name in (arms.HALF_ROWS, BASELINE, arms.ALL_ROWS) if name in scores.arms]
    return {
        "name": evidence.name,
        "metric_name": scale.name,
        "decimals": scale.decimals,
        "trivial": scale.trivial,
        "perfect": scale.perfect,
        "shortfall": scores.shortfall() * scale.span,
        "is_sure": all(row.is_sure for row in verdict.causes[:1]),
        "has_signal": scores.has_signal and all(r.cause != "no_signal" for r in verdict.causes),
        "rival_sentence": verdict.rival_sentence,
        "summary": _summary(scores),
        "held_out": scores.rows(),
        "arms": [_arm(scores, name) for name in evidence.arms],
        "splits": [(scale.score(each.value), each.half_width() * scale.span) for each in splits],
        "learning": [_arm(scores, name) for name in sizes],
        "history": evidence.history,
        "tiny_batch": asdict(tiny) if tiny else None,
        "findings": [asdict(leak.finding) for leak in evidence.findings],
    }


def _summary(scores: Scores) -> list[str]:
    """A few sentences on the baseline, whatever the verdict."""
    evidence = scores.evidence
    said = [str(evidence.tiny_batch)] if evidence.tiny_batch else []
    if not scores.trained:
        return said
    train, reserved, val = (wording.score(scores, BASELINE, [split]) for split in SPLITS)
    said.append(
        f"The baseline's {scores.scale.name} is {train} on training rows, {reserved} on rows "
        f"reserved from among them, and {val} on validation rows. That of "
        f"{scores.scale.trivial_model} is {scores.scale.shown(scores.scale.trivial)}."
    )
    return said


def _arm(scores: Scores, name: str) -> dict[str, Any]:
    arm, scale = scores.evidence.arms[name], scores.scale
    row: dict[str, Any] = {
        "name": name,
        "keys": wording.settings(arm.change),
        "failed": not arm.skills,
    }
    if not arm.skills:
        return row
    gain = scores.gain(name)
    return row | {
        "rows": arm.rows,
        "train": scale.score(scores.fitted(name)),
        "score": scale.score(scores.skill(name).value),
        "gain": gain.value * scale.span,
        "half_width": gain.half_width() * scale.span,
        "helps": scores.helps(name),
        "cpu_seconds": arm.cpu_seconds,
    }
