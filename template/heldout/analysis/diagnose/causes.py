"""One row for each cause: its size, whether it stands, its evidence and its remedy.

These are pure functions of the evidence. A cause stands if its effect is large enough to matter,
and is sure if that effect is also beyond chance.
"""

from dataclasses import dataclass, field
from typing import Any

from heldout.analysis.audit import split_shift
from heldout.analysis.diagnose import arms, wording
from heldout.analysis.diagnose.arms import BASELINE
from heldout.analysis.diagnose.evidence import Evidence, Subgroup
from heldout.analysis.diagnose.faults import faults
from heldout.analysis.diagnose.samples import SPLITS
from heldout.analysis.diagnose.scores import MOST, Scores
from heldout.probes.probe import LARGE, SMALLEST, Leak, flags
from heldout.scoring.stats import Estimate

FITTING = (arms.CAPACITY, arms.LOOSER, arms.UPDATES)
REGULARIZING = (arms.TIGHTER, arms.ALL_ROWS)
# A gap is wide if it is WIDE_GAP in skill, or if it is NOTABLE_GAP and half of the held-out error.
WIDE_GAP, NOTABLE_GAP = 0.25, 0.15
# Without regularization, the last weights count too, if they have learnt their rows by heart.
BY_HEART, WIDE_LAST_GAP = 0.9, 0.4
# A failing subgroup has at most a share of the other rows' skill, lacks at least so much skill, and
# has at least so many times their error. Real data has hard parts, so one that nobody asked about
# must be much further behind. So must a class, since on a noisy task a small class is outvoted.
DECLARED, UNDECLARED, CLASS = (0.7, 0.2, 1.25), (0.3, 0.3, 1.5), (0.3, 0.55, 2.5)
LEAST_SUBGROUP_SHARE = 0.1  # of all the error, for an undeclared subgroup


@dataclass(frozen=True)
class Remedy:
    """A few words for the table, and the verb and the change that make the next command."""

    words: str = ""
    verb: str = "diagnose"
    change: dict[str, Any] = field(default_factory=dict)
    by_loss: bool = False  # the harm shows in the loss, more than in the headline score


@dataclass(frozen=True)
class CauseRow:
    """`size` is the skill that this cause costs. If it is None, `remedy.words` says why."""

    cause: str
    size: Estimate | None
    remedy: Remedy
    evidence: list[str] = field(default_factory=list)  # sentences
    stands: bool = False
    is_sure: bool = False


def leaks(evidence: Evidence) -> list[Leak]:
    """The errors and warnings of leakage, the certain ones first and then the largest."""
    found = [
        e for e in evidence.findings if e.finding.kind == "leakage" and e.finding.severity != "note"
    ]
    return sorted(
        found, key=lambda e: (e.finding.severity != "error", -e.size.value if e.size else 0)
    )


def optimization(scores: Scores) -> CauseRow:
    """Training itself fails: it stops, is miswired, or is mended by another learning rate."""
    if scores.stale:
        return _stale_statistics(scores)
    evidence, best = scores.evidence, scores.best()
    rate = scores.best(
        name for name in arms.RATES if name in scores.arms and scores.fits_better(name)
    )
    rate = rate or scores.best(arms.RATES)
    is_rate = _is_wrong_rate(scores, rate)
    # Dead units and the like need no mending if more capacity or less regularization explains all.
    is_mended = not is_rate and scores.explains(scores.best(FITTING))
    found = [fault for fault in faults(evidence) if fault.wiring or not is_mended]
    has_reference = arms.LINEAR in scores.arms
    is_poor = scores.helps(best) or not scores.has_signal
    is_poor = is_poor or (not has_reference and scores.fitted() < 0.5)
    is_broken = any(is_poor or fault.grave for fault in found)
    error = evidence.arms[BASELINE].error

    said = [f"{fault.text}." for fault in found]
    if error:
        said.append(wording.sentence(f"Training fails: {error.splitlines()[0]}"))
    if evidence.tiny_batch:
        said.append(str(evidence.tiny_batch))
    is_miswired = is_broken and any(fault.wiring for fault in found)
    if is_miswired or ((is_broken or error) and not is_rate):
        said += wording.effect(scores, best) if scores.helps(best) else []
        size, remedy = scores.gain(best) if best else None, Remedy("mend the code")
        return CauseRow("optimization", size, remedy, [*said, "Mend that first."], True, True)
    if rate is None:
        return CauseRow("optimization", None, Remedy("not measured: no other rate finished"), said)
    said += wording.effect(scores, rate)
    is_sure = is_rate and (scores.helps(rate, surely=True) or is_broken or bool(error))
    return CauseRow(
        "optimization", scores.gain(rate), _remedy(scores, [rate]), said, is_rate, is_sure
    )


def _is_wrong_rate(scores: Scores, rate: str | None) -> bool:
    """Whether the learning rate, and no other setting, is what is wrong."""
    if rate is None or not scores.helps(rate):
        return False
    if not scores.trained:
        return True
    gain, rival = scores.gain(rate).value, scores.best(FITTING)
    # A short run also gains from a higher rate. A rate far from the usual one, which is tried in
    # one direction only, takes the blame in a tie. Any other must clearly do best.
    is_unusual = sum(name in scores.evidence.arms for name in arms.RATES) == 1
    needed = scores.gain(rival).value * (MOST if is_unusual else 1 / MOST) if rival else 0
    is_enough = scores.explains(rate) or gain >= 3 * LARGE
    return scores.fits_better(rate) and is_enough and gain > needed


def _stale_statistics(scores: Scores) -> CauseRow:
    before, after = scores.loss().mean(), scores.loss(kind="recomputed").mean()
    said = [
        "BatchNorm's running statistics do not describe the training rows, so the same weights "
        "score badly in eval mode. Check its momentum, which is the weight of each new batch.",
        f"Recomputing them takes the held-out loss from {before:.3g} to {after:.3g}.",
        *wording.effect(scores, arms.RECOMPUTED),
        *wording.effect(scores, arms.MOMENTUM),
    ]
    remedy = Remedy("mend BatchNorm's momentum")
    if arms.MOMENTUM in scores.arms:
        change = scores.arms[arms.MOMENTUM].change or {}
        remedy = Remedy(" ".join(wording.settings(change)), "study", change, by_loss=True)
    return CauseRow("optimization", scores.gain(arms.RECOMPUTED), remedy, said, True, True)


def underfitting(scores: Scores) -> CauseRow:
    """Something does better on held-out rows by fitting the training rows better."""
    fitting = [name for name in (*FITTING, arms.BUILT_IN) if name in scores.arms]
    rates = [name for name in arms.RATES if not _is_wrong_rate(scores, name)]
    tried = [name for name in (*fitting, *rates, *arms.REFERENCES) if name in scores.arms]
    tried = [name for name in tried if scores.fits_better(name)]
    best = scores.best(tried) or scores.best(fitting)
    if best is None:
        return CauseRow("underfitting", None, Remedy("not measured: no such arm finished"))
    stands = best in tried and scores.helps(best)
    # The user's own network is changed, not replaced, where a setting does about as well.
    setting = scores.best(FITTING)
    networks = [setting] if setting and scores.explains(setting) else tried or fitting
    remedy, arm = _remedy(scores, networks), _best_network(scores, networks)
    fitted = wording.score(scores, splits=["train"])
    said = [f"On its own training rows the {scores.scale.name} is {fitted}."]
    said += wording.effect(scores, arm) + (wording.effect(scores, best) if best != arm else [])
    is_sure = stands and scores.helps(best, surely=True)
    return CauseRow("underfitting", scores.gain(best), remedy, said, stands, is_sure)


def overfitting(scores: Scores) -> CauseRow:
    """Every model has some gap. It is a cause if it is wide, or is seen to cost something."""
    if not scores.trained:
        return CauseRow("overfitting", None, Remedy("not measured: the baseline failed"))
    gap, skill = scores.gap(), scores.skill().value
    tried = [n for n in scores.remedies if n in REGULARIZING or not scores.fits_better(n)]
    best = scores.best(tried)
    is_wide = gap.value >= WIDE_GAP or gap.value >= max(NOTABLE_GAP, (1 - skill) / 2)
    is_wide = is_wide and gap.value > gap.half_width() * 0.75
    last_gap, decline = scores.last(["train"]) - scores.last(), skill - scores.last().value
    declines = (
        not scores.evidence.regularized
        and scores.last(["train"]).value >= BY_HEART
        and last_gap.value >= WIDE_LAST_GAP
        and decline >= SMALLEST
    )
    # Shifted validation rows cannot stop a run in time, so a later decline is the shift's doing.
    stands = is_wide or scores.helps(best) or (declines and not scores.shifted)
    is_sure = (is_wide and gap.positive()) or scores.helps(best, surely=True)
    is_sure = stands and (is_sure or (declines and last_gap.positive()))

    name, train = scores.scale.name, wording.score(scores, splits=["train"])
    said = [
        f"The {name} is {train} on training rows and {wording.score(scores)} on {scores.rows():,} "
        f"held-out rows like them, a gap of {wording.difference(scores, gap)}."
    ]
    if decline >= SMALLEST:
        held, fitted = (scores.scale.score(scores.last(s).value) for s in (None, ["train"]))
        said.append(
            f"By the last epoch it is {wording.number(fitted)} on training rows and "
            f"{wording.number(held)} on held-out ones."
        )
    arm = _best_network(scores, tried)
    said += wording.effect(scores, arm)
    if best in arms.REFERENCES and scores.gain(best).positive():
        said += wording.effect(scores, best)
    remedy = _remedy(scores, tried)
    if arm is None:
        said.append("None of the settings that were tried did clearly better.")
    if arms.HALF_ROWS in scores.arms:
        half = scores.gain(arms.HALF_ROWS)
        rises = -half.value > half.half_width()
        trend = "so more rows should help" if rises else "which shows no clear trend"
        said.append(f"With half the rows it is {wording.score(scores, arms.HALF_ROWS)}, {trend}.")
        if arm is None and rises and not scores.helps(best):
            remedy = Remedy("more rows", "study", {"data.fraction": 0.5})
    return CauseRow("overfitting", gap, remedy, said, stands, is_sure)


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
    said += _also(scores, *split_shift.CHECKS, "label-shift", "scale-differs")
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
    if not found:
        why = "not measured: no columns to cut by" if found is None else "no subgroup errs more"
        return CauseRow("subgroup", None, Remedy(why))
    failing = [each for each in found if fails(each)]
    worst = (failing or [each for each in found if each.significant] or found)[0]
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
    by = worst.column or "class"
    words = (
        f"check the failing rows, by {by}" if stands else f"none fails; errors differ most by {by}"
    )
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
    half_width = wording.number(skill.half_width() * scores.scale.span)
    said = [
        f"On {scores.rows():,} held-out rows, the best {scores.scale.name} of {len(scores.arms)} "
        f"models is {wording.score(scores, best)} ± {half_width}, and that of "
        f"{scores.scale.trivial_model} is {wording.number(scores.scale.trivial)}."
    ]
    if not scores.has_signal:
        said.append("Shuffled targets are predicted about as well as the real ones.")
    if scores.evidence.tiny_batch:
        said.append(str(scores.evidence.tiny_batch))
    said += _also(scores, "conflicting-labels")
    said.append("Check that the targets belong to these rows, and look for better inputs.")
    size, stands = Estimate(1 - skill.value, skill.error, skill.dof), not scores.has_signal
    words = "better inputs or labels" if stands else "no arm removed this part"
    remedy = Remedy(words, _recheck(scores))
    return CauseRow("no_signal", size, remedy, said, stands, stands)


def _best_network(scores: Scores, names: list[str]) -> str | None:
    """Of these arms, the best that a recipe can repeat, if it gained more than a standard error."""
    best = scores.best(name for name in names if scores.arms[name].change)
    return best if best and scores.gain(best).value > scores.gain(best).error else None


def _remedy(scores: Scores, names: list[str]) -> Remedy:
    """The change that did best. If none gained, a search is all that is left to advise."""
    arm, best = _best_network(scores, names), scores.best(names)
    if arm is None:
        is_reference = best in arms.REFERENCES and scores.gain(best).positive()
        return Remedy(str(best) if is_reference else "no setting helped", "tune")
    change = scores.arms[arm].change or {}
    # A study tries each key by itself, so a change of several is simply trained.
    verb = "study" if len(change) == 1 else "train"
    return Remedy(" ".join(wording.settings(change)), verb, change)


def _recheck(scores: Scores) -> str:
    """The quickest verb that shows whether the data has been mended."""
    return "audit" if scores.evidence.audited else "diagnose"


def _also(scores: Scores, *checks: str) -> list[str]:
    found = [leak.finding for leak in scores.evidence.findings if leak.finding.check in checks]
    return [f"A check adds: {finding.message}" for finding in found[:2]]
