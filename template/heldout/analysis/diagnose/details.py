"""All that a diagnosis shows beside its causes, as plain values for the reports."""

from typing import Any

import numpy as np

from heldout.analysis.diagnose import faults
from heldout.analysis.diagnose.evidence import ALL_DATA, BASELINE, HALF_DATA, SPLITS, Evidence
from heldout.analysis.diagnose.reading import keys_of, leaks
from heldout.analysis.diagnose.scores import Scores
from heldout.analysis.diagnose.subgroups import cost, failing, name_of
from heldout.probes.probe import LARGE, SMALLEST

SHOWN_SUBGROUPS = 12


def details(evidence: Evidence) -> dict[str, Any]:
    scores, arms = Scores(evidence), evidence["arms"]
    fails = failing(evidence["subgroups"])
    subgroups = sorted(evidence["subgroups"], key=lambda each: (each not in fails, -cost(each)))
    splits = {split: scores.skill(BASELINE, [split]) for split in SPLITS if scores.trained}
    return {
        "name": evidence["name"],
        "metric": scores.metric,
        "limits": scores.limits,
        "steps": _steps(scores),
        "held_out": scores.rows(),
        "arms": [_arm(scores, n) for n in sorted(arms, key=lambda n: arms[n]["change"] is None)],
        "splits": [(skill.value, skill.half_width()) for skill in splits.values()],
        "subgroups": [
            {**each, "name": name_of(each), "fails": each in fails}
            for each in subgroups[:SHOWN_SUBGROUPS]
        ],
        "learning": [_arm(scores, n) for n in (HALF_DATA, BASELINE, ALL_DATA) if n in scores.arms],
        "history": arms[BASELINE]["fits"][0]["history"] if scores.trained else [],
        "memorizing": evidence["memorizing"],
        "findings": [
            {key: value for key, value in each.items() if key not in ("remedy", "size")}
            for each in evidence["findings"]
        ],
    }


def doubts(evidence: Evidence) -> list[str]:
    """Where the evidence is not enough."""
    scores = Scores(evidence)
    if not scores.trained:
        return ["The baseline did not finish, so other causes may hide behind this one."]
    said = []
    skill, gap, drop = scores.skill(BASELINE), scores.gap(), scores.drop()
    if skill.half_width() > 2 * LARGE:
        said.append(
            f"{scores.rows():,} held-out rows fix the skill only to {skill}: "
            "too few, or too alike, to rule out other causes."
        )
    if scores.has_signal and max(scores.skill(name).value for name in scores.arms) < SMALLEST:
        said.append("The inputs may bear on the target, but no model gains much from them.")
    if gap.value >= 2 * LARGE and not gap.positive():
        said.append(f"The gap in skill, {gap}, may be overfitting or chance.")
    hint = drop.value >= (SMALLEST if drop.positive() else 1.5 * LARGE)
    if hint and evidence["split"] in ("time", "given") and not scores.shifted:
        said.append(f"The validation rows lose {drop} in skill: perhaps shift, but not clearly.")
    failed = [(name, arm["error"]) for name, arm in evidence["arms"].items() if arm["error"]]
    return said + [f"A run with {name} failed: {error.splitlines()[0]}" for name, error in failed]


def _steps(scores: Scores) -> dict[str, str]:
    """What each step of the debugging order found."""
    evidence = scores.evidence
    steps = {"Memorize": faults.outcome(evidence["memorizing"])}
    found = len(leaks(evidence))
    others = sum(each["severity"] != "note" for each in evidence["findings"]) - found
    steps["Checks"] = f"Leaks: {found or 'none'}. Other warnings: {others or 'none'}."
    if evidence["split"] in ("random", "group"):
        steps["Checks"] += " The split is drawn at random, so it cannot show a shift in new data."
    if not scores.trained or not (baseline := evidence["baseline"]):
        return steps
    train, reserved, val = (scores.score(BASELINE, [split]) for split in SPLITS)
    steps["Scores"] = (
        f"The {scores.metric} is {train:z.3f} on training rows, {reserved:z.3f} on rows reserved "
        f"from among them, and {val:z.3f} on validation rows."
    )
    if scores.gap("last").value - scores.gap().value >= LARGE:
        steps["Scores"] += " The gap widens after the best epoch, whose weights are the ones kept."
    train, val = (scores.loss([split]).mean() for split in ("train", "val"))
    if (noisy := baseline["train_mode_loss"]) is not None and abs(train - noisy) >= 5e-4:
        steps["Dropout"] = (
            f"The gap in loss is {val - train:+z.3f}. Against a train-mode loss it would look like "
            f"{val - noisy:+z.3f}: dropout alone moves it by {train - noisy:+z.3f}."
        )
    return steps


def _arm(scores: Scores, name: str) -> dict[str, Any]:
    arm = scores.evidence["arms"][name]
    row = {"name": name, "keys": keys_of(arm["change"] or {}), "seeds": len(arm["fits"])}
    if not arm["fits"]:
        return row
    gain = scores.gain(name)
    return row | {
        "rows": arm["fits"][0]["rows"],
        "train": scores.skill(name, ["train"]).value,
        "skill": scores.skill(name).value,
        "score": scores.score(name),
        "gain": gain.value,
        "half_width": gain.half_width(),
        "helps": scores.helps(name),
        "cpu_seconds": np.mean([fit["cpu_seconds"] for fit in arm["fits"]]),
    }
