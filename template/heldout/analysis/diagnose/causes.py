"""A cause's row in the table, and the rows for optimization, underfitting and overfitting.

These are pure functions of the evidence. A cause stands if its effect is large enough to matter,
and is sure if that effect is also beyond chance.
"""

from dataclasses import dataclass, field
from typing import Any

from heldout.analysis.diagnose import arms, wording
from heldout.analysis.diagnose.arms import BASELINE
from heldout.analysis.diagnose.faults import faults
from heldout.analysis.diagnose.scores import MOST, Scores
from heldout.probes.probe import SMALLEST
from heldout.scoring.stats import Estimate

FITTING = (arms.CAPACITY, arms.LOOSER, arms.UPDATES)
REGULARIZING = (arms.TIGHTER, arms.ALL_ROWS)
# A gap is wide if it is WIDE_GAP in skill, or if it is NOTABLE_GAP and half of the held-out error.
WIDE_GAP, NOTABLE_GAP = 0.25, 0.15
LIKELY = 1.5  # standard errors. A wide gap that is less sure than this is not even named as unsure
HUGE_GAIN = 0.3  # in skill. A rate that gains this is wrong, whatever else gains more
HALF_FITTED = 0.5  # with no reference model to compare with, less skill on its own rows is poor
# Without regularization, the last weights count too, if they have learnt their rows by heart.
BY_HEART, WIDE_LAST_GAP = 0.9, 0.4


@dataclass(frozen=True)
class Remedy:
    """A few words for the table, and the verb and the change that make the next command."""

    words: str = ""
    verb: str = "diagnose"
    change: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class CauseRow:
    """`size` is the skill that this cause costs. If it is None, `remedy.words` says why."""

    cause: str
    size: Estimate | None
    remedy: Remedy
    evidence: list[str] = field(default_factory=list)  # sentences
    stands: bool = False
    is_sure: bool = False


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
    is_poor = is_poor or (not has_reference and scores.fitted() < HALF_FITTED)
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
    is_enough = scores.explains(rate) or gain >= HUGE_GAIN
    return scores.fits_better(rate) and is_enough and gain > needed


def _stale_statistics(scores: Scores) -> CauseRow:
    before, after = scores.loss().mean(), scores.loss(kind="recomputed").mean()
    said = [
        "BatchNorm's running statistics do not describe the training rows, so the same weights "
        "score badly in eval mode. Check its momentum, which is the weight of each new batch.",
        f"Recomputing them takes the held-out loss from {before:.3g} to {after:.3g}.",
        *wording.effect(scores, arms.RECOMPUTED),
    ]
    remedy = Remedy("mend BatchNorm's momentum")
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
    is_wide = is_wide and gap.value > LIKELY * gap.error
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
            f"By the last epoch it is {scores.scale.shown(fitted)} on training rows and "
            f"{scores.scale.shown(held)} on held-out ones."
        )
    tried = scores.remedies if stands else tried  # whatever did best is worth trying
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
