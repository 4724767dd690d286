"""From evidence to causes. These are pure functions: nothing here trains or reads a file.

A cause needs an effect that is both beyond chance and large enough to matter.
"""

from dataclasses import dataclass, field
from typing import Any

from heldout.analysis.diagnose import evidence as arm
from heldout.analysis.diagnose import faults
from heldout.analysis.diagnose.evidence import BASELINE, Evidence
from heldout.analysis.diagnose.scores import MOST, Scores
from heldout.analysis.diagnose.subgroups import failing, name_of
from heldout.probes.probe import LARGE, SMALLEST
from heldout.reports.labels import as_typed
from heldout.scoring.stats import Estimate

FITTING = (arm.CAPACITY, arm.LOOSER, arm.UPDATES, arm.TOGETHER)
RATES = (arm.LOWER_RATE, arm.HIGHER_RATE)
REFERENCES = (arm.LINEAR, arm.TREES)


@dataclass(frozen=True)
class Cause:
    """`verb` and `change` make the next command. A study tries the change against the baseline."""

    cause: str
    evidence: list[str]  # sentences
    verb: str
    change: dict[str, Any] = field(default_factory=dict)
    size: float = 0.0  # in skill
    by_loss: bool = False  # the harm shows in the loss, more than in the headline score


def causes(evidence: Evidence) -> list[Cause]:
    """Strongest first. What makes the scores meaningless comes before what makes them low."""
    scores = Scores(evidence)
    optimization, leakage = _optimization(scores), _leakage(scores)
    if optimization or not scores.has_signal:
        ordered = (optimization, leakage) if optimization else (leakage, _no_signal(scores))
        return [cause for cause in ordered if cause]
    sized = (_shift(scores), _subgroup(scores), _underfitting(scores), _overfitting(scores))
    found = sorted(filter(None, sized), key=lambda cause: -cause.size)
    if leakage:
        # A mere suspicion that the validation score is too high cannot explain why it is too low.
        certain = leaks(evidence)[0]["severity"] == "error"
        low = [n for n, each in enumerate(found, 1) if each.cause == "shift" or _is_low(each)]
        found.insert(0 if certain else max(low, default=0), leakage)
    return found


def leaks(evidence: Evidence) -> list[dict[str, Any]]:
    found = [f for f in evidence["findings"] if f["kind"] == "leakage" and f["severity"] != "note"]
    return sorted(found, key=lambda each: (each["severity"] != "error", -each.get("size", 0)))


def memorizes(scores: Scores) -> bool:
    """Whether the gap is wide enough to look into."""
    gap, final = scores.gap(), scores.gap("last")
    wide = gap.positive() and gap.value >= 1.5 * LARGE
    return wide or (final.positive() and final.value >= 4 * LARGE)


def keys_of(change: dict[str, Any]) -> list[str]:
    return [f"{key}={as_typed(value)}" for key, value in change.items()]


def _is_low(cause: Cause) -> bool:
    return cause.cause == "underfitting" and cause.size >= 0.5


def _wrong_rate(scores: Scores) -> str | None:
    """The arm with another learning rate, if that and no other setting is what is wrong."""
    if not (rate := scores.best(RATES)) or not scores.trained:
        return rate
    rival = scores.gain(fitting).value if (fitting := scores.best(FITTING)) else 0
    # A rate that helps by fitting less is a regularizer.
    fits_more = scores.fitted(rate) - scores.fitted(BASELINE) >= SMALLEST
    enough = scores.closes(rate) or scores.gain(rate).value >= 3 * LARGE
    return rate if fits_more and enough and scores.gain(rate).value > MOST * rival else None


def _optimization(scores: Scores) -> Cause | None:
    evidence, mend = scores.evidence, "Mend that, then diagnose again."
    if scores.stale:
        before, after = scores.loss().mean(), scores.loss(kind="recomputed_loss").mean()
        said = [
            "BatchNorm's running statistics do not describe the training rows, so the same weights "
            "score badly in eval mode. Check its momentum, which is the weight of each new batch.",
            f"Recomputing them takes the held-out loss from {before:.3g} to {after:.3g}.",
            *_remedy(scores, arm.RECOMPUTED),
            *_remedy(scores, arm.MOMENTUM),
        ]
        if arm.MOMENTUM in scores.arms:
            return Cause("optimization", said, "study", _change(scores, arm.MOMENTUM), by_loss=True)
        return Cause("optimization", [*said, mend], "diagnose")
    rate, best, error = _wrong_rate(scores), scores.best(), evidence["arms"][BASELINE]["error"]
    mended = not rate and any(map(scores.closes, FITTING))
    found = [each for each in faults.faults(evidence) if each.wiring or not mended]
    unknown = not any(name in scores.arms for name in REFERENCES)
    poor = best or not scores.has_signal or (unknown and scores.fitted(BASELINE) < 0.5)
    if not (error or rate or (found and poor) or faults.is_broken(evidence)):
        return None
    said = [f"{each.text}." for each in found]
    said += [f"Training fails: {error.splitlines()[0]}"] if error else []
    said += [faults.outcome(evidence["memorizing"])]
    if rate and not any(each.wiring for each in found):
        return Cause("optimization", said + _remedy(scores, rate), "study", _change(scores, rate))
    said += _remedy(scores, scores.best([arm.BUILT_IN]) or best)
    return Cause("optimization", [*said, mend], "diagnose")


def _leakage(scores: Scores) -> Cause | None:
    if not (found := leaks(scores.evidence)):
        return None
    said = [": ".join(filter(None, (leak["where"], leak["message"]))) for leak in found[:3]]
    if scores.trained and arm.DROPPED in scores.arms:
        before, after = (scores.score(name) for name in (BASELINE, arm.DROPPED))
        said.append(
            f"Without them the network goes from {scores.metric} {before:z.3f} to {after:z.3f}."
        )
    said.append(f"{found[0]['fix'][:1].upper()}{found[0]['fix'][1:]}.")
    remedy = found[0].get("remedy", {})
    return Cause("leakage", said, "diagnose" if remedy else _recheck(scores), remedy)


def _no_signal(scores: Scores) -> Cause:
    best = max(scores.arms, key=lambda name: scores.skill(name).value)
    p = scores.evidence["association"]
    said = [
        f"No model clearly beats the trivial one on {scores.rows():,} held-out rows: the best "
        f"skill, of {len(scores.arms)}, is {scores.skill(best)}.",
        "Shuffled targets fit about as well as the real ones" + (f" (p = {p:.2f})." if p else "."),
        faults.outcome(scores.evidence["memorizing"]),
        *_also(scores, "conflicting-labels"),
        "Check that the targets belong to these rows, and look for better inputs.",
    ]
    return Cause("no_signal", said, _recheck(scores))


def _shift(scores: Scores) -> Cause | None:
    if not scores.shifted or not (baseline := scores.evidence["baseline"]):
        return None
    train, reserved, val = (scores.score(BASELINE, [split]) for split in arm.SPLITS)
    in_time = scores.evidence["split"] == "time"
    said = [
        f"The {scores.metric} is {train:z.3f} on training rows and {reserved:z.3f} on rows held "
        f"out from among them, but {val:z.3f} on the {'later ' * in_time}validation rows: "
        f"a loss of {scores.drop()} in skill that memorizing does not explain."
    ]
    swapped, (before, after) = _also(scores, "labels-swapped"), baseline["relabelled"] or (0, 0)
    if after - before >= 3 * LARGE:
        swapped += [f"Matching the labels up anew takes accuracy from {before:.3f} to {after:.3f}."]
    if swapped and scores.skill(BASELINE, ["val"]).value < 0.5 * scores.skill(BASELINE).value:
        said += ["The labels are coded differently in the two splits.", *swapped]
        said.append("Give each class the same label everywhere, then check again.")
        return Cause("shift", said, _recheck(scores), size=scores.drop().value)
    said += _also(scores, "shift", "target-shift", "label-shift", "scale-differs")
    if arm.DROPPED in scores.arms and not leaks(scores.evidence):
        after = scores.score(arm.DROPPED, ["val"])
        said.append(f"Without those columns the validation rows score {after:z.3f}.")
        gain = scores.skill(arm.DROPPED, ["val"]).value - scores.skill(BASELINE, ["val"]).value
        if gain >= scores.drop().value / 2:
            return Cause("shift", said, "study", _change(scores, arm.DROPPED), scores.drop().value)
    said.append("Train on rows like those that it will meet, or make the inputs comparable.")
    # Folds in time show whether every period falls as far.
    verb, change = ("study", {"data.folds": 3}) if in_time else (_recheck(scores), {})
    return Cause("shift", said, verb, change, scores.drop().value)


def _subgroup(scores: Scores) -> Cause | None:
    if not (found := failing(scores.evidence["subgroups"])):
        return None
    worst = found[0]
    size = worst["rest"] - worst["skill"]
    if worst["column"] is None:  # any poor model has a worst class, so it counts by its frequency
        size *= worst["val_fraction"]
    if scores.shifted:
        # It is the subgroup's fault only if most validation rows lie outside it, and do well.
        if worst["val_fraction"] > 0.5 or worst["rest_drop"] > 1.5 * LARGE:
            return None
        size += scores.drop().value
    said = [
        f"Skill is {worst['skill']:z.2f} on {worst['rows']:,} held-out rows of {name_of(worst)}, "
        f"and {worst['rest']:z.2f} on the others: its error is higher by "
        f"{Estimate(*worst['excess'])} of the trivial model's.",
        f"It is {worst['train_fraction']:.1%} of training rows and "
        f"{worst['val_fraction']:.1%} of validation rows.",
        *[f"Also failing: {', '.join(map(name_of, found[1:6]))}."] * (len(found) > 1),
        "Check its labels and add rows of it, then diagnose again.",
    ]
    watched = (
        {} if worst["declared"] or not worst["column"] else {"data.subgroups": worst["column"]}
    )
    return Cause("subgroup", said, "diagnose", watched, size)


def _underfitting(scores: Scores) -> Cause | None:
    """Something does better on held-out rows, and the baseline falls short on its own rows too."""
    if not (best := scores.best()):
        return None
    half, fitted = scores.gain(best).value / 2, scores.fitted(BASELINE)
    remedy = next(filter(scores.closes, (*FITTING, arm.BUILT_IN)), None)
    fits_better = remedy and scores.fitted(remedy) - fitted >= half
    if not (fits_better or scores.skill(best).value - fitted >= half):
        return None
    remedy = remedy or scores.best((*FITTING, arm.BUILT_IN, *RATES))
    said = [
        f"Even on its training rows the {scores.metric} is only "
        f"{scores.score(BASELINE, ['train']):z.3f}, a skill of {fitted:z.2f}.",
        *_remedy(scores, remedy or best),
    ]
    if not remedy:
        said.append("No setting makes that up: change the network, then diagnose again.")
    # A study tries each key by itself, so a remedy of several is simply trained.
    verb = {0: "diagnose", 1: "study"}.get(len(_change(scores, remedy)), "train")
    return Cause("underfitting", said, verb, _change(scores, remedy), scores.gain(best).value)


def _overfitting(scores: Scores) -> Cause | None:
    """Every model has some gap. It is a cause if it is large, or is seen to cost something."""
    gap, final, best = scores.gap(), scores.gap("last"), scores.best()
    half = scores.gain(arm.HALF_DATA) if arm.HALF_DATA in scores.arms else None
    rising = half and -half.value > max(half.half_width(), LARGE)
    kept, last = scores.skill(BASELINE).value, scores.skill(BASELINE, None, "last").value
    # The last weights count only where nothing but early stopping holds the model back.
    by_heart = final.positive() and final.value >= 4 * LARGE and not scores.evidence["regularized"]
    large = gap.positive() and gap.value >= (2 if by_heart else 3) * LARGE
    costly = memorizes(scores) and (best or (rising and gap.value >= 2 * LARGE))
    declines = by_heart and kept - last >= LARGE and scores.fitted(BASELINE) >= 0.9
    # Shifted validation rows cannot stop a run in time, so some gap is the shift's own doing.
    if not (large or (not scores.shifted and (costly or declines))):
        return None
    train, held_out = scores.score(BASELINE, ["train"]), scores.score(BASELINE)
    said = [
        f"The {scores.metric} is {train:z.3f} on training rows, and {held_out:z.3f} on "
        f"{scores.rows():,} held-out rows like them: a gap of {gap} in skill."
    ]
    if kept - last >= SMALLEST:
        said.append(
            f"After the best epoch, held-out skill falls from {kept:z.2f} to {last:z.2f} while "
            f"training skill rises to {scores.fitted(BASELINE):z.2f}."
        )
    remedy = scores.best((arm.ALL_DATA, arm.TIGHTER)) or arm.TIGHTER
    said += _remedy(scores, remedy) + _remedy(scores, scores.best(REFERENCES))
    if half:
        trend = "more rows should help" if -half.value > half.half_width() else "no clear trend"
        said.append(f"Half the rows change the skill by {half}: {trend}.")
    change = _change(scores, remedy) or _change(scores, arm.HALF_DATA)
    return Cause("overfitting", said, "study", change, gap.value)


def _recheck(scores: Scores) -> str:
    """The quickest verb that shows whether the data has been mended."""
    return "audit" if scores.evidence["audited"] else "diagnose"


def _change(scores: Scores, name: str | None) -> dict[str, Any]:
    return (scores.arms[name]["change"] or {}) if name in scores.arms else {}


def _remedy(scores: Scores, name: str | None) -> list[str]:
    """What an arm did to the score, if it was tried."""
    if name is None or name not in scores.arms:
        return []
    keys = ", ".join(keys_of(_change(scores, name)))
    # A model of another kind has a skill, but perhaps no score in the module's own terms.
    in_units = scores.trained and name not in REFERENCES
    before, after = (
        scores.score(n) if in_units else scores.skill(n).value for n in (BASELINE, name)
    )
    return [
        f"With {name}{f' ({keys})' * bool(keys)}, the held-out "
        f"{scores.metric if in_units else 'skill'} goes from {before:z.3f} to {after:z.3f}: "
        f"a gain of {scores.gain(name)} in skill."
    ]


def _also(scores: Scores, *checks: str) -> list[str]:
    found = [each for each in scores.evidence["findings"] if each["check"] in checks]
    return [f"A check adds: {each['message']}" for each in found[:2]]
