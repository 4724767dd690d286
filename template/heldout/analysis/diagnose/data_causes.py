"""The rows for the causes that lie in the data: leakage, shift, a subgroup and no signal."""

from heldout.analysis.audit import split_shift
from heldout.analysis.diagnose import arms, wording
from heldout.analysis.diagnose.arms import BASELINE
from heldout.analysis.diagnose.causes import NOTABLE_GAP, CauseRow, Remedy
from heldout.analysis.diagnose.evidence import Evidence, Subgroup
from heldout.analysis.diagnose.samples import SPLITS
from heldout.analysis.diagnose.scores import Scores
from heldout.probes.probe import LARGE, SMALLEST, Leak, flags
from heldout.scoring.stats import Estimate

# A failing subgroup has at most a share of the other rows' skill, lacks at least so much skill, and
# has at least so many times their error. Real data has hard parts, so one that nobody asked about
# must be much further behind. So must a class, since on a noisy task a small class is outvoted.
DECLARED, UNDECLARED, CLASS = (0.7, 0.2, 1.25), (0.3, 0.3, 1.5), (0.3, 0.55, 2.5)
LEAST_SUBGROUP_SHARE = 0.1  # of all the error, for an undeclared subgroup


def leaks(evidence: Evidence) -> list[Leak]:
    """The errors and warnings of leakage, the certain ones first and then the largest."""
    found = [
        e for e in evidence.findings if e.finding.kind == "leakage" and e.finding.severity != "note"
    ]
    return sorted(
        found, key=lambda e: (e.finding.severity != "error", -e.size.value if e.size else 0)
    )


def leakage(scores: Scores) -> CauseRow:
    """The audit or a guard warned of a leak. Its size is the reference model's loss without it."""
    found = leaks(scores.evidence)
    if not found:
        return CauseRow("leakage", None, Remedy("no leak was found"))
    said = []
    for leak in found[:3]:
        where = f"'{leak.finding.where}': " if leak.finding.where else ""
        said.append(wording.sentence(where + leak.finding.message))
    if (
        scores.trained
        and arms.DROPPED in scores.arms
        and any("data.drop" in e.remedy for e in found)
    ):
        dropped = ", ".join(wording.settings(scores.arms[arms.DROPPED].change))
        before, after = wording.score(scores), wording.score(scores, arms.DROPPED)
        said.append(
            f"With {dropped}, the network's {scores.scale.name} goes from {before} to {after}."
        )
    first = found[0]
    said.append(wording.sentence(first.finding.fix))
    remedy = Remedy("mend the data", _recheck(scores))
    if first.remedy:
        remedy = Remedy(flags(first.remedy).replace("--", "", 1), "diagnose", first.remedy)
    return CauseRow("leakage", first.size, remedy, said, True, True)


def shift(scores: Scores) -> CauseRow:
    """The validation rows score worse than rows that were held out from among the training rows."""
    if not scores.may_shift:
        why = "a random split cannot show it" if scores.trained else "the baseline failed"
        return CauseRow("shift", None, Remedy(f"not measured: {why}"))
    train, reserved, val = (wording.score(scores, BASELINE, [split]) for split in SPLITS)
    in_time, drop = scores.evidence.split == "time", scores.drop()
    said = [
        f"The {scores.scale.name} is {train} on training rows and {reserved} on rows held out from "
        f"among them, but {val} on the {'later ' if in_time else ''}validation rows: a difference "
        f"of {wording.difference(scores, drop)} that overfitting does not explain."
    ]
    swapped = _also(scores, "labels-swapped")
    if swapped and drop.value > scores.skill().value / 2:
        said += [*swapped, "Give each class the same label everywhere, then check again."]
        remedy = Remedy("mend the labels", _recheck(scores))
        return CauseRow("shift", drop, remedy, said, scores.shifted, scores.shifted)
    said += _also(scores, *split_shift.CHECKS, "scale-differs")
    # Folds in time show whether every period falls as far.
    remedy = Remedy("train on rows like the new ones", _recheck(scores))
    if in_time:
        remedy = Remedy(remedy.words, "study", {"data.folds": 3})
    advice = ["Train on rows like those that it will meet, or make the inputs comparable."]
    if arms.DROPPED in scores.arms and not any(
        "data.drop" in e.remedy for e in leaks(scores.evidence)
    ):
        change = scores.arms[arms.DROPPED].change or {}
        keys, after = (
            " ".join(wording.settings(change)),
            wording.score(scores, arms.DROPPED, ["val"]),
        )
        said.append(f"With {keys}, the validation rows score {after}.")
        gain = scores.skill(arms.DROPPED, ["val"]).value - scores.skill(BASELINE, ["val"]).value
        if gain >= max(drop.value / 2, SMALLEST):
            remedy, advice = Remedy(keys, "study", change), []
    is_sure = scores.shifted and drop.positive()
    return CauseRow("shift", drop, remedy, said + advice, scores.shifted, is_sure)


def subgroup(scores: Scores) -> CauseRow:
    """One part of the data has far more error, and far less skill, than the rest."""
    found = scores.evidence.subgroups
    if found is None:
        return CauseRow("subgroup", None, Remedy("not measured: no columns to cut by"))
    failing = [each for each in found if fails(each)]
    # The worst of many subgroups always errs more, if only by luck or by a wider target.
    behind = [each for each in found if each.significant and each.rest - each.skill >= LARGE]
    if not failing and not behind:
        return CauseRow("subgroup", None, Remedy("no subgroup is clearly behind"))
    worst = (failing or behind)[0]
    stands, excess, shortfall = bool(failing), worst.excess, scores.shortfall()
    size = Estimate(excess.value * shortfall, excess.error * shortfall, excess.dof)
    if stands and scores.shifted:
        # It is the subgroup's fault only if most validation rows lie outside it, and do well.
        stands = worst.val_share <= 0.5 and worst.rest_drop <= NOTABLE_GAP
    said = [
        f"On the {worst.rows:,} held-out rows where {worst.condition}, the error is "
        f"{worst.ratio:,.1f} times that of the others. The model removes {max(worst.skill, 0):.0%} "
        f"of a trivial model's error there, and {max(worst.rest, 0):.0%} elsewhere.",
        f"They are {worst.train_share:.1%} of the training rows and {worst.val_share:.1%} of the "
        "validation rows.",
    ]
    if failing[1:]:
        said.append(
            f"It also fails where {', and where '.join(e.condition for e in failing[1:4])}."
        )
    said.append("Check their labels and add more such rows, then diagnose again.")
    change = {} if worst.declared or not worst.column else {"data.subgroups": worst.column}
    words = f"check the weakest rows, by {worst.column or 'class'}"
    return CauseRow("subgroup", size, Remedy(words, "diagnose", change), said, stands, stands)


def fails(group: Subgroup) -> bool:
    """Whether a subgroup is far behind the other rows, beyond chance."""
    limits = DECLARED if group.declared else UNDECLARED if group.column else CLASS
    most_skill, least_behind, least_ratio = limits
    is_behind = group.rest - max(group.skill, 0) >= least_behind
    is_behind = is_behind and group.skill <= most_skill * group.rest and group.ratio >= least_ratio
    if group.declared:
        return is_behind and group.excess.positive()
    return is_behind and group.significant and group.excess.value >= LEAST_SUBGROUP_SHARE


def no_signal(scores: Scores) -> CauseRow:
    """Its size is the error that no arm removed. It stands if nothing beats the trivial model."""
    if not scores.arms:
        return CauseRow("no_signal", None, Remedy("not measured: no arm finished"))
    best = max([*scores.remedies, BASELINE], key=lambda name: scores.skill(name).value)
    skill = scores.skill(best)
    half_width = scores.scale.shown(skill.half_width() * scores.scale.span)
    said = [
        f"On {scores.rows():,} held-out rows, the best {scores.scale.name} of {len(scores.arms)} "
        f"models is {wording.score(scores, best)} ± {half_width}, and that of "
        f"{scores.scale.trivial_model} is {scores.scale.shown(scores.scale.trivial)}."
    ]
    if not scores.has_signal:
        said.append("Shuffled targets are predicted about as well as the real ones.")
    if scores.evidence.tiny_batch:
        said.append(str(scores.evidence.tiny_batch))
    said += _also(scores, "conflicting-labels")
    said.append("Check that the targets belong to these rows, and look for better inputs.")
    size, stands = Estimate(1 - skill.value, skill.error, skill.dof), not scores.has_signal
    words = "better inputs or labels" if stands else "no arm removed it; it may be noise"
    remedy = Remedy(words, _recheck(scores))
    return CauseRow("no_signal", size, remedy, said, stands, stands)


def _recheck(scores: Scores) -> str:
    """The quickest verb that shows whether the data has been mended."""
    return "audit" if scores.evidence.audited else "diagnose"


def _also(scores: Scores, *checks: str) -> list[str]:
    found = [leak.finding for leak in scores.evidence.findings if leak.finding.check in checks]
    return [f"A check adds: {finding.message}" for finding in found[:2]]
