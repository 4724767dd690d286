"""Scores and arms as a diagnosis writes them: in the score's own units, never as skill."""

from typing import Any

from heldout.analysis.diagnose import arms
from heldout.analysis.diagnose.arms import BASELINE
from heldout.analysis.diagnose.scores import Scores, Splits
from heldout.reports.labels import as_typed
from heldout.scoring.stats import Estimate


def score(scores: Scores, arm: str = BASELINE, splits: Splits = None) -> str:
    return scores.scale.shown(scores.scale.score(scores.skill(arm, splits).value))


def difference(scores: Scores, skill: Estimate) -> str:
    """A difference in skill, with half of its 95% interval."""
    scale = scores.scale
    value, half_width = skill.value * scale.span, skill.half_width() * scale.span
    return f"{scale.shown(value)} ± {scale.shown(half_width)}"


def settings(change: dict[str, Any] | None) -> list[str]:
    """A change as `key=value` pairs."""
    return [f"{key}={as_typed(value)}" for key, value in (change or {}).items()]


def effect(scores: Scores, arm: str | None) -> list[str]:
    """A sentence on what an arm did to the held-out score, if that arm finished."""
    if arm is None or arm not in scores.arms:
        return []
    keys = ", ".join(settings(scores.arms[arm].change))
    opening = f"With {arm} ({keys})" if keys else f"With {arm}"
    name, after = scores.scale.name, score(scores, arm)
    if arm in arms.REFERENCES and scores.scale.is_loss:
        after = f"about {after}"  # the form of the module's loss is not known
    if not scores.trained:
        return [f"{opening}, the held-out {name} is {after}."]
    gain = difference(scores, scores.gain(arm))
    return [
        f"{opening}, the held-out {name} goes from {score(scores)} to {after}, a gain of {gain}."
    ]


def sentence(text: str) -> str:
    """A finding's message or fix, with a capital and a full stop."""
    return f"{text[:1].upper()}{text[1:]}{'' if text.endswith(('.', '?')) else '.'}"
