"""All that a diagnosis shows beside its causes, as plain values for the reports."""

from typing import Any

import numpy as np

from heldout.analysis.diagnose import faults
from heldout.analysis.diagnose.estimates import MATERIAL, SMALLEST, Scores
from heldout.analysis.diagnose.evidence import ALL_DATA, BASELINE, HALF_DATA, SPLITS, Evidence
from heldout.analysis.diagnose.reading import has_signal, keys_of, leaks
from heldout.analysis.diagnose.subgroups import HELD_OUT, LEAST_ROWS, subgroups

SHOWN_SUBGROUPS = 12


def details(evidence: Evidence) -> dict[str, Any]:
    scores = Scores(evidence)
    fits = evidence["arms"][BASELINE]["fits"]
    return {
        "name": evidence["name"],
        "metric": evidence["metric"],
        "steps": _steps(scores),
        "held_out": scores.rows(scores.held_out),
        "arms": [_arm(scores, name) for name in _in_order(evidence)],
        "splits": [_split(scores, split) for split in SPLITS if scores.trained],
        "subgroups": _subgroups(scores),
        "learning": _learning_curve(scores),
        "history": fits[0]["history"] if fits else [],
        "memorizing": evidence["memorizing"],
        "findings": evidence["findings"],
    }


def doubts(evidence: Evidence) -> list[str]:
    """Where the evidence is not enough."""
    scores = Scores(evidence)
    if not scores.trained:
        return ["The baseline did not finish, so other causes may hide behind this one."]
    said = []
    skill, gap, drop = scores.skill(BASELINE), scores.gap(), scores.drop()
    if skill.reach() > 2 * MATERIAL:
        said.append(
            f"{scores.rows(scores.held_out):,} held-out rows fix the skill only to {skill}: "
            "too few, or too alike, to rule out other causes."
        )
    if has_signal(scores) and max(scores.skill(name).value for name in scores.arms) < SMALLEST:
        said.append("The inputs are linked to the target, but no model gains much from that.")
    if gap.value >= MATERIAL and not gap.positive():
        said.append(f"The gap in skill, {gap}, may be overfitting or chance.")
    hint = drop.value >= (SMALLEST if drop.positive() else MATERIAL)
    if hint and evidence["split"] in ("time", "given") and not scores.shifted():
        said.append(f"The validation rows lose {drop} in skill: perhaps shift, but not clearly.")
    for column in evidence["subgroups"]:
        samples = evidence["samples"]
        levels = [level for split in HELD_OUT for level in samples[split]["levels"][column]]
        every = {*levels, *samples["train"]["levels"][column]}
        if few := len(every) - int((np.unique_counts(levels).counts >= LEAST_ROWS).sum()):
            said.append(f"{few} subgroups of {column} have too few held-out rows to be judged.")
    failed = [(name, arm["error"]) for name, arm in evidence["arms"].items() if arm["error"]]
    return said + [f"A run with {name} failed: {error.splitlines()[0]}" for name, error in failed]


def _steps(scores: Scores) -> dict[str, str]:
    """What each step of the debugging order found."""
    evidence = scores.evidence
    memorizing = evidence["memorizing"]
    steps = {"Memorize": faults.outcome(memorizing)}
    if count := memorizing["contradictory"]:
        steps["Memorize"] += f" {count} sampled rows have a copy with another target."
    found = len(leaks(evidence))
    others = sum(each["severity"] != "note" for each in evidence["findings"]) - found
    steps["Audit"] = f"Leaks: {found or 'none'}. Other warnings: {others or 'none'}."
    if evidence["split"] in ("random", "group"):
        steps["Audit"] += " The split is dealt at random, so it cannot show a shift in new data."
    if not scores.trained:
        return steps
    train, reserved, val = (scores.score(BASELINE, [split]) for split in SPLITS)
    steps["Scores"] = (
        f"{scores.metric} {train:z.3f} on training rows, {reserved:z.3f} on rows reserved "
        f"from among them, {val:z.3f} on validation rows."
    )
    if scores.gap("last").value - scores.gap().value >= MATERIAL:
        steps["Scores"] += " The gap widens after the best epoch, whose weights are the ones kept."
    train, val = (scores.score(BASELINE, [split], name="loss") for split in ("train", "val"))
    noisy = np.mean([fit["train_mode_loss"] or 0 for fit in scores.arms[BASELINE]["fits"]])
    steps["Dropout"] = (
        f"The gap in loss is {val - train:+z.3f}. Against a train-mode loss it would look like "
        f"{val - noisy:+z.3f}: dropout alone moves it by {train - noisy:+z.3f}."
    )
    return steps


def _in_order(evidence: Evidence) -> list[str]:
    arms = evidence["arms"]
    return sorted(arms, key=lambda name: arms[name]["change"] is None)


def _arm(scores: Scores, name: str) -> dict[str, Any]:
    arm = scores.evidence["arms"][name]
    row = {"name": name, "keys": keys_of(arm["change"] or {}), "seeds": len(arm["fits"])}
    if not arm["fits"]:
        return row
    gain = scores.gain(name)
    return row | {
        "train": scores.fitted(name),
        "skill": scores.skill(name).value,
        "score": scores.score(name),
        "gain": gain.value,
        "reach": gain.reach(),
        "helps": scores.helps(name),
        "cpu_seconds": np.mean([fit["cost"]["cpu_seconds"] for fit in arm["fits"]]),
    }


def _split(scores: Scores, split: str) -> dict[str, Any]:
    skill = scores.skill(BASELINE, [split])
    return {"name": split, "skill": skill.value, "reach": skill.reach()}


def _subgroups(scores: Scores) -> list[dict[str, Any]]:
    return [
        {"name": each.name, "rows": int(each.members.sum())}
        | {key: getattr(each, key) for key in ("train_share", "skill", "rest", "fails")}
        for each in (subgroups(scores) if scores.trained else [])[:SHOWN_SUBGROUPS]
    ]


def _learning_curve(scores: Scores) -> list[dict[str, float]]:
    return [
        {
            "rows": scores.arms[name]["fits"][0]["rows"],
            "train": scores.fitted(name),
            "skill": scores.skill(name).value,
        }
        for name in (HALF_DATA, BASELINE, ALL_DATA)
        if name in scores.arms
    ]
