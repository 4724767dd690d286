"""From evidence to causes. These are pure functions: nothing here trains or reads a file.

A cause needs an effect that is both beyond chance and large enough to matter.
"""

import re
import shlex
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from heldout.analysis.diagnose import evidence as arm
from heldout.analysis.diagnose import faults
from heldout.analysis.diagnose.estimates import MATERIAL, SMALLEST, TINY, Scores
from heldout.analysis.diagnose.evidence import BASELINE, Evidence
from heldout.analysis.diagnose.subgroups import CLASS, subgroups
from heldout.reports.labels import as_typed

FITTING = (arm.UPDATES, arm.CAPACITY, arm.LOOSER, arm.TOGETHER)
RATES = (arm.LOWER_RATE, arm.HIGHER_RATE)
MOST = 0.7  # an arm explains a shortfall if it makes up this much of it
CHANCE = 0.01


@dataclass(frozen=True)
class Cause:
    cause: str
    evidence: list[str]  # sentences
    verb: str  # of the next command
    flags: list[str] = field(default_factory=list)
    size: float = 0.0  # in skill


def causes(evidence: Evidence) -> list[Cause]:
    """Strongest first. What makes the scores meaningless comes before what makes them low."""
    scores = Scores(evidence)
    optimization, leakage = _optimization(scores), _leakage(scores)
    if optimization or not has_signal(scores):
        ordered = (optimization, leakage) if optimization else (leakage, _no_signal(scores))
        return [cause for cause in ordered if cause]
    shift, subgroup = _shift(scores), _subgroup(scores)
    sized = filter(None, (shift, subgroup, _underfitting(scores), _overfitting(scores)))
    found = sorted(sized, key=lambda cause: -cause.size)
    if leakage:
        # A mere suspicion that the validation score is too high cannot explain why it is too low.
        certain = any(each["severity"] == "error" for each in leaks(evidence))
        found.insert(found.index(shift) + 1 if shift and not certain else 0, leakage)
    return found


def has_signal(scores: Scores) -> bool:
    # A sliver of skill is no signal: a constant nearer the held-out rows' mean has that.
    skills = (scores.skill(name) for name in scores.arms)
    beaten = any(each.value >= SMALLEST and each.positive(len(scores.arms)) for each in skills)
    return beaten or scores.evidence["association"] <= CHANCE or bool(scores.best())


def closes(scores: Scores, name: str) -> bool:
    """Whether this arm makes up most of what the baseline falls short by."""
    best = scores.best()
    return bool(best and scores.helps(name) and _gain(scores, name) >= MOST * _gain(scores, best))


def keys_of(change: dict[str, Any]) -> list[str]:
    return [f"{key}={as_typed(value)}" for key, value in change.items()]


def _wrong_rate(scores: Scores) -> str | None:
    """The arm with another learning rate, if that and no other setting is what is wrong.

    More updates do the work of a higher rate, and less decay that of a lower one. The tiny batch,
    which has updates to spare and no decay, tells which is at fault.
    """
    if not (rate := scores.best(RATES)):
        return None
    own, *others = scores.evidence["memorizing"]["attempts"]
    rival = _gain(scores, fitting) if (fitting := scores.best(FITTING)) else 0
    if not scores.trained or (not own["memorized"] and others[-1]["memorized"]):
        far = not scores.trained or not 0.05 < own["lr"] / max(others[-1]["lr"], TINY) < 20
        wrong = (far or closes(scores, rate)) and _gain(scores, rate) > MOST * rival
    else:
        # A rate that helps by fitting less is a regularizer.
        fits_more = scores.most_fitted(rate) - scores.most_fitted(BASELINE) >= SMALLEST
        tie = SMALLEST if rate == arm.LOWER_RATE else -SMALLEST
        wrong = fits_more and closes(scores, rate) and _gain(scores, rate) + tie > rival
    return rate if wrong else None


def _optimization(scores: Scores) -> Cause | None:
    memorizing, error = scores.evidence["memorizing"], scores.evidence["arms"][BASELINE]["error"]
    rate, best = _wrong_rate(scores), scores.best()
    mended = not rate and any(closes(scores, name) for name in FITTING)
    found = [each for each in faults.faults(memorizing) if each.wiring or not mended]
    poor = best or not has_signal(scores)
    if not (error or rate or (found and poor) or faults.cut_off(memorizing["anatomy"]) > 0.5):
        return None
    said = [f"{each.text}." for each in found]
    if error and faults.diverged(error):
        said.append(f"Training fails: {error.splitlines()[0]}")
    setting = rate or (None if found else scores.best(FITTING))
    said += [faults.outcome(memorizing), *_remedy(scores, setting or best)]
    if setting and not any(each.wiring for each in found):
        return Cause("optimization", said, "study", _vary(scores, setting))
    return Cause("optimization", [*said, "Mend the network, then diagnose again."], "diagnose")


def leaks(evidence: Evidence) -> list[dict[str, str]]:
    found = [f for f in evidence["findings"] if f["kind"] == "leakage" and f["severity"] != "note"]
    return sorted(found, key=lambda finding: finding["severity"] != "error")


def _leakage(scores: Scores) -> Cause | None:
    if not (found := leaks(scores.evidence)):
        return None
    said = [": ".join(filter(None, (leak["where"], leak["message"]))) for leak in found[:3]]
    fix = found[0]["fix"]
    said.append(f"To mend it, {fix}.")
    flag = re.search(r"""--data\.\w+=(?:'[^']*'|"[^"]*"|[^\s'"])+""", fix)
    # A source that brings its own split cannot be split anew by a flag.
    if flag and (scores.evidence["split"] != "given" or flag[0].startswith("--data.drop")):
        return Cause("leakage", said, "diagnose", shlex.split(flag[0]))
    return Cause("leakage", said, "audit")


def _no_signal(scores: Scores) -> Cause:
    best = max(scores.arms, key=lambda name: scores.skill(name).value)
    said = [
        f"None of {len(scores.arms)} models beats the trivial one on "
        f"{scores.rows(scores.held_out):,} held-out rows: the best skill is {scores.skill(best)}.",
        "Shuffled targets follow the inputs as closely as the real ones "
        f"(p = {scores.evidence['association']:z.2f}).",
        faults.outcome(scores.evidence["memorizing"]),
        *_audited(scores, "conflict"),
        "Check that the targets belong to these rows, and look for better inputs.",
    ]
    return Cause("no_signal", said, "audit")


def _shift(scores: Scores) -> Cause | None:
    if not scores.shifted():
        return None
    drop, metric = scores.drop(), scores.metric
    train, reserved, val = (scores.score(BASELINE, [split]) for split in arm.SPLITS)
    in_time = scores.evidence["split"] == "time"
    said = [
        f"{metric} is {train:z.3f} on training rows and {reserved:z.3f} on rows held out from "
        f"among them, but {val:z.3f} on the {'later ' * in_time}validation rows: "
        f"a loss of {drop} in skill that memorizing does not explain.",
        *_audited(scores, "shift"),
        "Train on rows like those it will meet, or drop the inputs that change.",
    ]
    verb, flags = ("study", ["--folds", "3"]) if in_time else ("audit", [])
    return Cause("shift", said, verb, flags, drop.value)


def _subgroup(scores: Scores) -> Cause | None:
    failing = [each for each in subgroups(scores) if each.fails]
    if not failing:
        return None
    worst = failing[0]
    size = worst.rest - worst.skill
    if worst.column == CLASS:  # any poor model has a worst class, so it counts by its share
        size *= float(worst.members.mean())
    if scores.shifted():
        # It is the subgroup's fault only if most validation rows lie outside it, and do well.
        failed = np.any([each.members for each in failing if each.column == worst.column], axis=0)
        others = ~failed[scores.rows(["reserved"]) :]
        if others.mean() < 0.5 or scores.shifted(others):
            return None
        size += scores.drop().value
    share = worst.members[scores.rows(["reserved"]) :].mean()
    said = [
        f"Skill is {worst.skill:z.2f} on {worst.members.sum():,} held-out rows of {worst.name}, "
        f"and {worst.rest:z.2f} on the others: its error is higher by {worst.excess} of the "
        "trivial model's.",
        f"It is {worst.train_share:.1%} of training rows and {share:.1%} of validation rows.",
        *[f"Also failing: {', '.join(each.name for each in failing[1:6])}."] * (len(failing) > 1),
        "Check its labels, and add rows of it.",
    ]
    return Cause("subgroup", said, "audit", size=size)


def _underfitting(scores: Scores) -> Cause | None:
    """Something does better on held-out rows, and the baseline falls short on its own rows too."""
    if not (best := scores.best()):
        return None
    half, fitted = _gain(scores, best) / 2, scores.most_fitted(BASELINE)
    remedy = scores.best((*FITTING, arm.BUILT_IN))
    fits_better = remedy and closes(scores, remedy) and scores.most_fitted(remedy) - fitted >= half
    if not (fits_better or scores.skill(best).value - fitted >= half):
        return None
    single = scores.best(FITTING[:-1])
    remedy = single if single and closes(scores, single) else remedy
    said = [
        f"Even on its training rows the skill is only {fitted:z.2f} "
        f"({scores.metric} {scores.score(BASELINE, ['train']):z.3f}).",
        *_remedy(scores, remedy or best),
    ]
    flags = _vary(scores, remedy or arm.TOGETHER) or _vary(scores, arm.UPDATES)
    return Cause("underfitting", said, "study", flags, _gain(scores, best))


def _overfitting(scores: Scores) -> Cause | None:
    """Every model has some gap. It is a cause if it is large, or if it is seen to cost something.

    The checkpoint that the run keeps is judged. A later decline counts only where nothing but
    early stopping holds it back.
    """
    gap, final, metric = scores.gap(), scores.gap("last"), scores.metric
    train, held_out = scores.score(BASELINE, ["train"]), scores.score(BASELINE)
    seen = scores.in_range(train - held_out)
    half = scores.gain(arm.HALF_DATA) if arm.HALF_DATA in scores.arms else None
    rising = half and -half.value > max(half.reach(), MATERIAL)
    kept, last = scores.skill(BASELINE).value, scores.skill(BASELINE, None, "last").value
    sure = gap.positive() and gap.value >= MATERIAL
    by_heart = final.positive() and final.value >= 0.5
    declines = by_heart and kept - last >= MATERIAL
    # Weights kept from the first epochs are timid, which hides a gap in skill but not in ranking.
    large = seen >= 2 * MATERIAL and (by_heart or (sure and gap.value >= 2 * MATERIAL))
    # Near 1, the headline metric has little room to show a gap that is wide in skill.
    harmful = rising or scores.best() or gap.value >= 4 * MATERIAL
    costly = scores.helps(arm.ALL_DATA) or (seen >= MATERIAL and harmful)
    unchecked = declines and not scores.evidence["regularized"]
    # Shifted validation rows cannot stop a run in time, so some gap is the shift's own doing.
    if not (large or (not scores.shifted() and ((sure and costly) or unchecked))):
        return None
    said = [
        f"{metric} is {train:z.3f} on training rows, and {held_out:z.3f} on "
        f"{scores.rows(scores.held_out):,} held-out rows like them: a gap of {gap} in skill."
    ]
    if declines:
        said.append(
            f"After the best epoch, held-out skill falls from {kept:z.2f} to {last:z.2f} while "
            f"training skill rises to {scores.fitted(BASELINE, 'last'):z.2f}."
        )
    remedy = scores.best((arm.TIGHTER, arm.ALL_DATA, arm.BUILT_IN))
    said += _remedy(scores, remedy or scores.best())
    if half:
        trend = "more rows should help" if -half.value > half.reach() else "no clear trend"
        said.append(f"Half the rows change the skill by {half}: {trend}.")
    return Cause("overfitting", said, "study", _vary(scores, remedy or arm.TIGHTER), gap.value)


def _gain(scores: Scores, name: str) -> float:
    return scores.gain(name).value


def _change(scores: Scores, name: str | None) -> dict[str, Any]:
    return (scores.arms[name]["change"] or {}) if name in scores.arms else {}


def _remedy(scores: Scores, name: str | None) -> list[str]:
    if name is None:
        return []
    keys = ", ".join(keys_of(_change(scores, name)))
    before, after = (scores.skill(each).value for each in (BASELINE, name))
    what = "a " * (name in RATES) + name + f" ({keys})" * bool(keys)
    return [
        f"With {what}, held-out skill goes from {before:z.2f} to "
        f"{after:z.2f}, a gain of {scores.gain(name)}."
    ]


def _vary(scores: Scores, name: str | None) -> list[str]:
    return [word for key in keys_of(_change(scores, name)) for word in ("--vary", key)]


def _audited(scores: Scores, word: str) -> list[str]:
    found = [each for each in scores.evidence["findings"] if word in each["check"]]
    return [f"The audit adds: {each['message']}" for each in found[:2]]
