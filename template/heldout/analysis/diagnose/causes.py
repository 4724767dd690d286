"""The table of causes: each row is a pure function of the evidence, listed in `CAUSES`.

A cause *stands* if its effect is large enough to matter, and is *sure* if that is beyond chance.
An *arm* is a run with one change. *Skill* is 0 for the trivial model and 1 for a perfect one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from heldout.analysis.audit import split_shift
from heldout.analysis.diagnose import arms
from heldout.analysis.diagnose.arms import BASELINE, Change
from heldout.analysis.diagnose.evidence import Subgroup
from heldout.analysis.diagnose.samples import SPLITS
from heldout.analysis.diagnose.scores import MOST, Scores
from heldout.probes.probe import LARGE, SMALLEST, Leak
from heldout.scoring.stats import Estimate, from_pseudo_values

FITTING = (arms.CAPACITY, arms.LOOSER, arms.UPDATES)
REGULARIZING = (arms.TIGHTER, arms.ALL_ROWS)
# A gap is wide if it is WIDE_GAP in skill, or if it is NOTABLE_GAP and half of the held-out error.
WIDE_GAP, NOTABLE_GAP = 0.25, 0.15
LIKELY = 1.5  # standard errors. A wide gap that is less sure than this is not even named as unsure
HUGE_GAIN = 0.3  # in skill. A rate that gains this is wrong, whatever else gains more
HALF_FITTED = 0.5  # without a reference model, a training skill below this counts as poor
# An unregularized run also overfits if its last weights reach this training skill and this gap.
BY_HEART, WIDE_LAST_GAP = 0.9, 0.4
# Limits for a failing subgroup: (most skill as a share of the other rows', least skill behind them,
# least ratio of errors). Real data has hard parts, so one that is not declared in data.subgroups
# must be much further behind. So must a class, since on a noisy task a small class is outvoted.
DECLARED, UNDECLARED, CLASS = (0.7, 0.2, 1.25), (0.3, 0.3, 1.5), (0.3, 0.55, 2.5)
LEAST_SUBGROUP_SHARE = 0.1  # of all the error, for an undeclared subgroup


@dataclass(frozen=True)
class Remedy:
    """A few words for the table, and the verb and the change that make the next command."""

    words: str
    verb: str = "diagnose"
    change: Change = field(default_factory=dict)

    @classmethod
    def of(cls, change: Change, verb: str) -> "Remedy":
        return cls(" ".join(arms.settings(change)), verb, change)


@dataclass(frozen=True)
class CauseRow:
    """One cause. `size` is the skill that it costs. If that is None, `remedy.words` says why."""

    size: Estimate | None
    remedy: Remedy
    evidence: list[str] = field(default_factory=list)  # sentences
    stands: bool = False
    is_sure: bool = False

    @property
    def cost(self) -> float:
        return self.size.value if self.size else 0.0


def optimization(scores: Scores) -> CauseRow:
    """Training itself fails: it stops, is miswired, or is mended by another learning rate."""
    stale = _stale_statistics(scores)
    if stale:
        return stale
    evidence, best = scores.evidence, scores.best()
    rate = scores.best(filter(scores.fits_better, arms.RATES)) or scores.best(arms.RATES)
    is_rate = _is_wrong_rate(scores, rate)
    # Dead units and the like need no mending if more capacity or less regularization explains all.
    is_mended = not is_rate and scores.explains(scores.best(FITTING))
    faults = [fault for fault in evidence.faults if fault.wiring or not is_mended]
    is_poor = scores.helps(best) or not scores.has_signal
    is_poor = is_poor or (arms.LINEAR not in scores.arms and scores.fitted() < HALF_FITTED)
    is_broken = any(is_poor or fault.grave for fault in faults)
    error = evidence.arms[BASELINE].error

    said = [f"{fault.text}." for fault in faults]
    if error:
        said.append(_sentence(f"Training fails: {error.splitlines()[0]}"))
    if evidence.tiny_batch:
        said.append(str(evidence.tiny_batch))
    is_miswired = is_broken and any(fault.wiring for fault in faults)
    if is_miswired or ((is_broken or error) and not is_rate):
        said += scores.effect(best) if scores.helps(best) else []
        size = scores.gain(best) if best else None
        return CauseRow(size, Remedy("mend the code"), [*said, "Mend that first."], True, True)
    if rate is None:
        return CauseRow(None, Remedy("not measured: no other rate finished"), said)
    said += scores.effect(rate)
    is_sure = is_rate and (scores.helps(rate, surely=True) or is_broken or bool(error))
    return CauseRow(scores.gain(rate), _best_setting(scores, [rate])[1], said, is_rate, is_sure)


def _is_wrong_rate(scores: Scores, rate: str | None) -> bool:
    """Whether the learning rate, and no other setting, is what is wrong."""
    if rate is None or not scores.helps(rate):
        return False
    if not scores.trained:
        return True
    gain, rival = scores.gain(rate).value, scores.best(FITTING)
    # A short run also gains from a higher rate, so the rate must clearly beat the other arms. One
    # that is far from the usual rate, and so is tried in one direction only, need only tie.
    is_unusual = sum(name in scores.evidence.arms for name in arms.RATES) == 1
    needed = scores.gain(rival).value * (MOST if is_unusual else 1 / MOST) if rival else 0
    is_enough = scores.explains(rate) or gain >= HUGE_GAIN
    return scores.fits_better(rate) and is_enough and gain > needed


def _stale_statistics(scores: Scores) -> CauseRow | None:
    """A row if recomputing BatchNorm's statistics helps the score or cuts the loss by a quarter."""
    if arms.RECOMPUTED not in scores.arms:
        return None
    before, after = scores.loss(), scores.loss(kind="recomputed")
    fall = from_pseudo_values(before - after)
    if not (scores.helps(arms.RECOMPUTED) or (fall.positive() and fall.value > before.mean() / 4)):
        return None
    said = [
        "BatchNorm's running statistics do not describe the training rows, so the same weights "
        "score badly in eval mode. Check its momentum, which is the weight of each new batch.",
        f"Recomputing them takes the held-out loss from {before.mean():.3g} to {after.mean():.3g}.",
        *scores.effect(arms.RECOMPUTED),
    ]
    remedy = Remedy("mend BatchNorm's momentum")
    return CauseRow(scores.gain(arms.RECOMPUTED), remedy, said, True, True)


def underfitting(scores: Scores) -> CauseRow:
    """Something does better on held-out rows by fitting the training rows better."""
    fitting = [*FITTING, arms.BUILT_IN]
    rates = [name for name in arms.RATES if not _is_wrong_rate(scores, name)]
    tried = [name for name in (*fitting, *rates, *arms.REFERENCES) if scores.fits_better(name)]
    best = scores.best(tried or fitting)
    if best is None:
        return CauseRow(None, Remedy("not measured: no such arm finished"))
    stands = bool(tried) and scores.helps(best)
    # The user's own network is changed, not replaced, where a setting does about as well.
    is_a_setting = scores.explains(scores.best(FITTING))
    arm, remedy = _best_setting(scores, FITTING if is_a_setting else tried or fitting)
    said = [
        f"On its own training rows the {scores.scale.name} is {scores.shown(splits=['train'])}."
    ]
    said += scores.effect(arm) + (scores.effect(best) if best != arm else [])
    is_sure = stands and scores.helps(best, surely=True)
    return CauseRow(scores.gain(best), remedy, said, stands, is_sure)


def overfitting(scores: Scores) -> CauseRow:
    """Every model has some gap. It is a cause if it is wide, or is seen to cost something."""
    if not scores.trained:
        return CauseRow(None, Remedy("not measured: the baseline failed"))
    scale, skill = scores.scale, scores.skill()
    gap = scores.skill(splits=["train"]) - skill
    tried = [n for n in scores.remedies if n in REGULARIZING or not scores.fits_better(n)]
    best = scores.best(tried)
    is_wide = gap.value >= WIDE_GAP or gap.value >= max(NOTABLE_GAP, (1 - skill.value) / 2)
    is_wide = is_wide and gap.value > LIKELY * gap.error
    last_fitted, last = scores.last(["train"]), scores.last()
    declines = skill.value - last.value >= SMALLEST
    by_heart = declines and not scores.evidence.regularized and last_fitted.value >= BY_HEART
    by_heart = by_heart and last_fitted.value - last.value >= WIDE_LAST_GAP
    # Early stopping cannot work on shifted validation rows, so a late decline is due to the shift.
    stands = is_wide or scores.helps(best) or (by_heart and not scores.shifted)
    is_sure = (is_wide and gap.positive()) or scores.helps(best, surely=True)
    is_sure = stands and (is_sure or (by_heart and (last_fitted - last).positive()))

    train = scores.shown(splits=["train"])
    said = [
        f"The {scale.name} is {train} on training rows and {scores.shown()} on {scores.rows:,} "
        f"held-out rows like them, a gap of {scores.shown_difference(gap)}."
    ]
    if declines:
        fitted, held = (scale.shown(scale.score(each.value)) for each in (last_fitted, last))
        said.append(
            f"By the last epoch it is {fitted} on training rows and {held} on held-out ones."
        )
    # If overfitting stands, the best arm of any kind is worth trying.
    arm, remedy = _best_setting(scores, scores.remedies if stands else tried)
    said += scores.effect(arm)
    if best in arms.REFERENCES and scores.gain(best).positive():
        said += scores.effect(best)
    if arm is None:
        said.append("None of the settings that were tried did clearly better.")
    if arms.HALF_ROWS in scores.arms:
        half = scores.gain(arms.HALF_ROWS)
        rises = -half.value > half.half_width()
        trend = "so more rows should help" if rises else "which shows no clear trend"
        said.append(f"With half the rows it is {scores.shown(arms.HALF_ROWS)}, {trend}.")
        if arm is None and rises and not scores.helps(best):
            remedy = Remedy("more rows", "study", {"data.fraction": 0.5})
    return CauseRow(gap, remedy, said, stands, is_sure)


def _best_setting(scores: Scores, names: Sequence[str]) -> tuple[str | None, Remedy]:
    """Of these arms, the best that a recipe can repeat, and its change as a remedy.

    If none gained more than a standard error, the arm is None and the remedy is `heldout tune`.
    """
    arm = scores.best(name for name in names if name in scores.arms and scores.arms[name].change)
    if arm and scores.gain(arm).value > scores.gain(arm).error:
        change = scores.arms[arm].change or {}
        # A study tries each key by itself, so a change of several is simply trained.
        return arm, Remedy.of(change, "study" if len(change) == 1 else "train")
    best = scores.best(names)
    if best in arms.REFERENCES and scores.gain(best).positive():
        return None, Remedy(best, "tune")
    return None, Remedy("no setting helped", "tune")


def leaks(scores: Scores) -> list[Leak]:
    """The errors and warnings of leakage, the certain ones first and then the largest."""
    found = [leak for leak in scores.evidence.warnings if leak.finding.kind == "leakage"]
    return sorted(
        found, key=lambda e: (e.finding.severity != "error", -e.size.value if e.size else 0)
    )


def leakage(scores: Scores) -> CauseRow:
    """The audit or a guard warned of a leak. Its size is the reference model's loss without it."""
    found, said = leaks(scores), []
    if not found:
        return CauseRow(None, Remedy("no leak was found"))
    for finding in (leak.finding for leak in found[:3]):
        where = f"'{finding.where}': " if finding.where else ""
        said.append(_sentence(where + finding.message))
    dropped = _dropped(scores)
    if scores.trained and dropped and any(leak.remedy == dropped.change for leak in found):
        said.append(
            f"With {dropped.words}, the network's {scores.scale.name} goes from {scores.shown()} "
            f"to {scores.shown(arms.DROPPED)}."
        )
    first = found[0]
    said.append(_sentence(first.finding.fix))
    remedy = Remedy.of(first.remedy, "diagnose") if first.remedy else _mend(scores, "mend the data")
    return CauseRow(first.size, remedy, said, True, True)


def shift(scores: Scores) -> CauseRow:
    """The validation rows score worse than rows that were held out from among the training rows."""
    if not (scores.trained and scores.evidence.may_shift):
        why = "a random split cannot show it" if scores.trained else "the baseline failed"
        return CauseRow(None, Remedy(f"not measured: {why}"))
    train, reserved, val = (scores.shown(splits=[split]) for split in SPLITS)
    in_time, drop = scores.evidence.split == "time", scores.drop()
    said = [
        f"The {scores.scale.name} is {train} on training rows and {reserved} on rows held out from "
        f"among them, but {val} on the {'later ' if in_time else ''}validation rows: a difference "
        f"of {scores.shown_difference(drop)} that overfitting does not explain."
    ]
    swapped = _also(scores, "labels-swapped")
    if swapped and drop.value > scores.skill().value / 2:
        said += [*swapped, "Give each class the same label everywhere, then check again."]
        return CauseRow(
            drop, _mend(scores, "mend the labels"), said, scores.shifted, scores.shifted
        )
    said += _also(scores, *split_shift.CHECKS, "scale-differs")
    remedy = _mend(scores, "train on rows like the new ones")
    if in_time:  # folds in time show whether every period falls as far
        remedy = Remedy(remedy.words, "study", {"data.folds": 3})
    advice = ["Train on rows like those that it will meet, or make the inputs comparable."]
    dropped = _dropped(scores)
    if dropped and not any(leak.remedy == dropped.change for leak in leaks(scores)):
        after = scores.shown(arms.DROPPED, ["val"])
        said.append(f"With {dropped.words}, the validation rows score {after}.")
        gain = scores.skill(arms.DROPPED, ["val"]).value - scores.skill(BASELINE, ["val"]).value
        if gain >= max(drop.value / 2, SMALLEST):
            remedy, advice = dropped, []
    return CauseRow(drop, remedy, said + advice, scores.shifted, scores.shifted and drop.positive())


def subgroup(scores: Scores) -> CauseRow:
    """One part of the data has far more error, and far less skill, than the rest."""
    found = scores.evidence.subgroups
    if found is None:
        return CauseRow(None, Remedy("not measured: no columns to cut by"))
    failing = [each for each in found if _fails(each)]
    # The worst of many subgroups always errs more, if only by luck or by a wider target.
    behind = [each for each in found if each.significant and each.rest - each.skill >= LARGE]
    if not failing and not behind:
        return CauseRow(None, Remedy("no subgroup is clearly behind"))
    worst = (failing or behind)[0]
    stands, excess, shortfall = bool(failing), worst.excess, scores.shortfall()
    size = Estimate(excess.value * shortfall, excess.error * shortfall, excess.dof)
    if stands and scores.shifted:
        # It is the subgroup's fault only if most validation rows lie outside it, and do well.
        stands = worst.val_share <= 0.5 and worst.rest_drop <= NOTABLE_GAP
    said = [
        f"On the {worst.rows:,} held-out rows where {worst.condition}, the error is "
        f"{worst.ratio:,.1f} times that of the others. The model removes {max(worst.skill, 0):.0%} "
        f"of a trivial model's error there, and {max(worst.rest, 0):.0%} elsewhere. They are "
        f"{worst.train_share:.1%} of the training rows and {worst.val_share:.1%} of the "
        "validation rows."
    ]
    others = ", and where ".join(each.condition for each in failing[1:4])
    if others:
        said.append(f"It also fails where {others}.")
    said.append("Check their labels and add more such rows, then diagnose again.")
    change = {} if worst.declared or not worst.column else {"data.subgroups": worst.column}
    words = f"check the weakest rows, by {worst.column or 'class'}"
    return CauseRow(size, Remedy(words, "diagnose", change), said, stands, stands)


def _fails(group: Subgroup) -> bool:
    """Whether a subgroup is far behind the other rows, beyond chance."""
    limits = DECLARED if group.declared else UNDECLARED if group.column else CLASS
    most_skill, least_behind, least_ratio = limits
    is_behind = group.rest - max(group.skill, 0) >= least_behind
    is_behind = is_behind and group.skill <= most_skill * group.rest and group.ratio >= least_ratio
    if group.declared:
        return is_behind and group.excess.positive()
    return is_behind and group.significant and group.excess.value >= LEAST_SUBGROUP_SHARE


def no_signal(scores: Scores) -> CauseRow:
    """Nothing beats the trivial model. The row's size is the error that no arm removed."""
    if not scores.arms:
        return CauseRow(None, Remedy("not measured: no arm finished"))
    best = max([*scores.remedies, BASELINE], key=lambda name: scores.skill(name).value)
    skill, scale, stands = scores.skill(best), scores.scale, not scores.has_signal
    said = [
        f"On {scores.rows:,} held-out rows, the best {scale.name} of {len(scores.arms)} models is "
        f"{scores.shown(best)} {scores.shown_margin(skill)}, and that of {scale.trivial_model} is "
        f"{scale.shown(scale.trivial)}."
    ]
    if stands:
        said.append("Shuffled targets are predicted about as well as the real ones.")
    if scores.evidence.tiny_batch:
        said.append(str(scores.evidence.tiny_batch))
    said += _also(scores, "conflicting-labels")
    said.append("Check that the targets belong to these rows, and look for better inputs.")
    words = "better inputs or labels" if stands else "no arm removed it; it may be noise"
    size = Estimate(1 - skill.value, skill.error, skill.dof)
    return CauseRow(size, _mend(scores, words), said, stands, stands)


def _dropped(scores: Scores) -> Remedy | None:
    """The change of the arm that dropped the suspect columns, if there is one and it finished."""
    arm = scores.arms.get(arms.DROPPED)
    return Remedy.of(arm.change, "study") if arm and arm.change else None


def _mend(scores: Scores, words: str) -> Remedy:
    """A remedy that lies in the data, with the quickest verb that shows whether it has worked."""
    return Remedy(words, "audit" if scores.evidence.audited else "diagnose")


def _also(scores: Scores, *checks: str) -> list[str]:
    found = [leak.finding for leak in scores.evidence.findings if leak.finding.check in checks]
    return [f"A check adds: {finding.message}" for finding in found[:2]]


def _sentence(text: str) -> str:
    """A finding's message or fix, with a capital and a full stop."""
    return f"{text[:1].upper()}{text[1:]}{'' if text.endswith(('.', '?')) else '.'}"


CAUSES = (optimization, underfitting, overfitting, leakage, shift, subgroup, no_signal)
