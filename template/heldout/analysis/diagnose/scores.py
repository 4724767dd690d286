"""From the evidence to differences in skill, each with its uncertainty."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np

from heldout.analysis.diagnose.evidence import (
    BASELINE,
    DROPPED,
    HELD_OUT,
    RECOMPUTED,
    BySplit,
    Evidence,
)
from heldout.probes.probe import METRIC_NAMES, SMALLEST, material
from heldout.scoring import stats
from heldout.scoring.stats import Estimate

Weights = Literal["kept", "last"]
Losses = Literal["loss", "shuffled_loss", "recomputed_loss"]
Splits = Sequence[str]
MOST = 0.7  # an arm explains a shortfall if it makes up this much of it


class Scores:
    """The evidence as estimates. An arm's skill is the mean over its seeds."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.arms = {name: arm for name, arm in evidence["arms"].items() if arm["fits"]}
        self.trained = BASELINE in self.arms
        baseline = evidence["baseline"]
        self.metric = METRIC_NAMES.get(name := baseline["metric"] if baseline else "skill", name)
        self.limits = (baseline["trivial"], baseline["perfect"]) if baseline else (0, 1)

    def values(self, arm: str, splits: Splits | None, weights: Weights = "kept") -> np.ndarray:
        """Pseudo-values, seeds by blocks. A baseline that never finished has no skill."""
        if arm not in self.arms:
            return np.zeros((1, 1))
        fits = self.arms[arm]["fits"]
        return np.array([_joined(fit[weights], splits or self.held_out) for fit in fits])

    def skill(self, arm: str, splits: Splits | None = None, weights: Weights = "kept") -> Estimate:
        return stats.from_pseudo_values(self.values(arm, splits, weights).mean(0))

    def score(self, arm: str, splits: Splits | None = None, weights: Weights = "kept") -> float:
        """The same in the metric's own units."""
        trivial, perfect = self.limits
        return trivial + (perfect - trivial) * self.skill(arm, splits, weights).value

    def fitted(self, arm: str) -> float:
        """The most skill that an arm reaches on its own training rows."""
        return max(self.skill(arm, ["train"], weights).value for weights in ("kept", "last"))

    def rows(self, splits: Splits | None = None) -> int:
        return sum(self.evidence["rows"][split] for split in splits or self.held_out)

    def gain(self, arm: str) -> Estimate:
        """In held-out skill over the baseline, on the same rows."""
        ours, theirs = (self.values(name, None).mean(0) for name in (arm, BASELINE))
        # A baseline that has blown up varies so much that nothing would clearly beat it.
        return stats.from_pseudo_values(ours - theirs if theirs.mean() > -1 else ours)

    def helps(self, arm: str) -> bool:
        """Materially, beyond the luck of the rows, and whichever seeds are compared."""
        if arm not in self.arms or arm in (BASELINE, DROPPED):
            return False
        ours, theirs = (self.values(name, None).mean(1) for name in (arm, BASELINE))
        # Doing less harm than the baseline is not yet learning something.
        enough = material(ours.mean(), max(theirs.mean(), 0)) and ours.min() > theirs.max()
        return bool(enough and self.gain(arm).positive(max(len(self.arms) - 1, 2)))

    def best(self, names: Sequence[str] | None = None) -> str | None:
        """Of these arms, or all, the one that helps most."""
        helping = filter(self.helps, self.arms if names is None else names)
        return max(helping, key=lambda name: self.gain(name).value, default=None)

    def closes(self, arm: str) -> bool:
        """Whether this arm makes up most of what the baseline falls short by."""
        best = self.best()
        return bool(
            best and self.helps(arm) and self.gain(arm).value >= MOST * self.gain(best).value
        )

    def gap(self, weights: Weights = "kept") -> Estimate:
        """What the baseline loses from training rows to held-out rows of the same kind."""
        return self.skill(BASELINE, ["train"], weights) - self.skill(BASELINE, None, weights)

    def drop(self) -> Estimate:
        """What it loses from reserved rows to validation rows."""
        return self.skill(BASELINE, ["reserved"]) - self.skill(BASELINE, ["val"])

    def loss(self, splits: Splits | None = None, kind: Losses = "loss") -> np.ndarray:
        """The pseudo-values of one of the baseline's losses. NaN if that was not measured."""
        values = (baseline := self.evidence["baseline"]) and baseline[kind]
        return _joined(values, splits or self.held_out) if values else np.full(1, np.nan)

    @cached_property
    def stale(self) -> bool:
        """Recomputing BatchNorm's statistics mends the score, or takes a quarter off the loss."""
        fall = stats.from_pseudo_values(self.loss() - self.loss(kind="recomputed_loss"))
        return self.helps(RECOMPUTED) or (fall.positive() and fall.value > self.loss().mean() / 4)

    @cached_property
    def shifted(self) -> bool:
        """The validation rows score worse, and not merely because their targets vary less."""
        if not self.trained or self.evidence["split"] in ("random", "group"):
            return False  # split at random, the two sets are alike by construction
        drop, skill = self.drop(), self.skill(BASELINE, ["reserved"]).value
        before, after = (stats.from_pseudo_values(self.loss([split])) for split in HELD_OUT)
        rises = (rise := after - before).positive() and rise.value > 0.2 * abs(before.value)
        sure = drop.value > (drop.half_width() / 2 if rises else np.inf)
        return bool(sure and skill > SMALLEST and material(skill, skill - drop.value))

    @cached_property
    def held_out(self) -> Splits:
        """The rows that are like the training rows, but were not trained on."""
        return ["reserved"] if self.shifted else HELD_OUT

    @cached_property
    def has_signal(self) -> bool:
        """Whether anything shows that the inputs bear on the target."""
        association, shuffled = self.evidence["association"], self.loss(kind="shuffled_loss")
        if association is None and np.isnan(shuffled).all():
            return True  # there is no target, as in an autoencoder
        uses_inputs = stats.from_pseudo_values(shuffled - self.loss()).positive(4)
        if uses_inputs or (association or 1) <= 0.01 or self.best():
            return True
        skills = (self.skill(name) for name in self.arms)
        return any(each.value >= 2 * SMALLEST and each.positive(len(self.arms)) for each in skills)


def _joined(values: BySplit, splits: Splits) -> np.ndarray:
    """A split in which the score is undefined, as AUROC is with one class, is left out."""
    parts = [np.array(values[split], float) for split in splits]
    return stats.joined([part for part in parts if np.isfinite(part).all()] or parts)
