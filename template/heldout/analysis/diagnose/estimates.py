"""From rows' errors to differences in skill, each with its uncertainty.

Skill is the share of the trivial model's error that a model removes: 0 for the class shares or
the mean, 1 for a perfect model. It is R² for regression, and the Brier skill score for classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.special import stdtrit

from heldout.analysis.diagnose.evidence import BASELINE, Evidence

Weights = Literal["kept", "last"]
Splits = Sequence[str]

# The least difference in skill that is worth a user's day. Near 0 or 1 a smaller one is too,
# down to SMALLEST, if it doubles the skill or halves the error.
MATERIAL, SMALLEST = 0.1, 0.04
TINY = 1e-12
METRICS = {"accuracy": "Accuracy", "auroc": "AUROC", "f1": "F1", "r2": "R²"}


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float  # standard error
    freedom: float

    def reach(self, tests: int = 1) -> float:
        """Half the 95% interval, widened for so many tests (Bonferroni)."""
        if self.freedom < 1:
            return np.inf
        return float(stdtrit(self.freedom, 1 - 0.025 / tests)) * self.error

    def positive(self, tests: int = 1) -> bool:
        return self.value > self.reach(tests)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """For estimates from different rows (Welch)."""
        variance = self.error**2 + other.error**2
        if min(self.freedom, other.freedom) < 1:
            return Estimate(self.value - other.value, np.inf, 0)
        spread = self.error**4 / self.freedom + other.error**4 / other.freedom
        freedom = variance**2 / spread if spread else np.inf
        return Estimate(self.value - other.value, variance**0.5, freedom)

    def __str__(self) -> str:
        return f"{self.value:z.2f} ± {self.reach():z.2f}"


def ratio(top: np.ndarray, bottom: np.ndarray | float, blocks: np.ndarray) -> Estimate:
    """Of two means over the same rows. Whole blocks vary together."""
    bottom = np.broadcast_to(bottom, top.shape)
    total = max(float(bottom.sum()), TINY)
    value = float(top.sum()) / total
    sums = np.bincount(np.unique(blocks, return_inverse=True)[1], top - value * bottom)
    count = len(sums)
    variance = float(sums @ sums) * count / max(count - 1, 1)
    return Estimate(value, variance**0.5 / total, count - 1)


def material(better: float, worse: float) -> bool:
    enough = np.clip(min(better, 1 - worse) / 2, SMALLEST, MATERIAL)
    return bool(better - worse >= enough)


class Scores:
    """The evidence as arrays. An arm's error on a row is the mean over its seeds."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.arms = {name: arm for name, arm in evidence["arms"].items() if arm["fits"]}
        self.metric = METRICS[evidence["metric"]]
        self.trained = BASELINE in self.arms

    def column(self, key: Literal["trivial", "targets"], splits: Splits) -> np.ndarray:
        return np.concatenate([self.evidence["samples"][split][key] for split in splits])

    def blocks(self, splits: Splits) -> np.ndarray:
        parts = (np.array(self.evidence["samples"][split]["blocks"]) for split in splits)
        return np.concatenate([part * len(splits) + n for n, part in enumerate(parts)])

    def errors(self, arm: str, splits: Splits, weights: Weights = "kept") -> np.ndarray:
        """Seeds by rows. A baseline that never finished has the trivial model's."""
        if arm not in self.arms:
            return self.column("trivial", splits)[None]
        each = (fit[weights]["errors"] for fit in self.arms[arm]["fits"])
        return np.array([np.concatenate([errors[split] for split in splits]) for errors in each])

    def skill(self, arm: str, splits: Splits | None = None, weights: Weights = "kept") -> Estimate:
        splits = splits or self.held_out
        trivial = self.column("trivial", splits)
        removed = trivial - self.errors(arm, splits, weights).mean(0)
        return ratio(removed, trivial, self.blocks(splits))

    def score(
        self, arm: str, splits: Splits | None = None, weights: Weights = "kept", name: str = ""
    ) -> float:
        """The headline metric, or the one named: its mean over seeds and, by rows, over splits."""
        splits, name = splits or self.held_out, name or self.evidence["metric"]
        each = [fit[weights]["scores"] for fit in self.arms[arm]["fits"]]
        values = np.mean([[scores[s].get(name, np.nan) for s in splits] for scores in each], 0)
        known = np.isfinite(values)  # AUROC is not, in a split with one class
        rows = np.array([self.rows([split]) for split in splits])
        return float(np.average(values[known], weights=rows[known])) if known.any() else np.nan

    def fitted(self, arm: str, weights: Weights = "kept") -> float:
        """The skill on an arm's own training rows."""
        fits = self.evidence["arms"][arm]["fits"]
        return float(np.mean([fit[weights]["fitted"] for fit in fits] or 0))

    def most_fitted(self, arm: str) -> float:
        return max(self.fitted(arm), self.fitted(arm, "last"))

    def rows(self, splits: Splits) -> int:
        return sum(len(self.evidence["samples"][split]["blocks"]) for split in splits)

    def gain(self, arm: str, splits: Splits | None = None) -> Estimate:
        """In skill over the baseline, paired row for row."""
        splits = splits or self.held_out
        removed = self.errors(BASELINE, splits).mean(0) - self.errors(arm, splits).mean(0)
        return ratio(removed, self.column("trivial", splits), self.blocks(splits))

    def helps(self, arm: str) -> bool:
        """Materially, beyond the luck of the rows, and whichever seeds are compared."""
        if arm not in self.arms or arm == BASELINE:
            return False
        ours, theirs = (self.errors(name, self.held_out).mean(1) for name in (arm, BASELINE))
        # Doing less harm than the baseline is not yet learning something.
        skill, before = self.skill(arm).value, max(self.skill(BASELINE).value, 0)
        certain = self.gain(arm).positive(len(self.arms) - 1) and ours.max() < theirs.min()
        # Nor is a small gain worth having if it is in confidence alone. NaN means not measured.
        idle = self.trained and self.in_range(self.score(arm) - self.score(BASELINE)) < SMALLEST
        idle = idle and skill - before < 2 * MATERIAL
        return material(skill, before) and bool(certain) and not idle

    def in_range(self, difference: float) -> float:
        """A difference in the headline metric, on a scale of 0 to 1. AUROC has half that range."""
        return difference * (2 if self.evidence["metric"] == "auroc" else 1)

    def best(self, names: Sequence[str] | None = None) -> str | None:
        """Of these arms, or all, the one that helps most."""
        helping = filter(self.helps, self.arms if names is None else names)
        return max(helping, key=lambda name: self.gain(name).value, default=None)

    def gap(self, weights: Weights = "kept") -> Estimate:
        """What the baseline loses from training rows to held-out rows of the same kind."""
        return self.skill(BASELINE, ["train"], weights) - self.skill(BASELINE, None, weights)

    def drop(self, keep: np.ndarray | None = None) -> Estimate:
        """What it loses from reserved rows to validation rows, or to those in `keep`.

        Both errors are on the reserved rows' scale: were each on its own, a validation set that
        lies far from the training mean would flatter any model.
        """
        scale = float(self.column("trivial", ["reserved"]).mean())
        rows = {"val": slice(None) if keep is None else keep, "reserved": slice(None)}
        errors = {s: self.errors(BASELINE, [s]).mean(0)[kept] for s, kept in rows.items()}
        val, reserved = (ratio(errors[s], scale, self.blocks([s])[rows[s]]) for s in rows)
        # A few reserved rows may all be easy by luck, and then seem not to vary.
        borrowed = val.error * (len(errors["val"]) / len(errors["reserved"])) ** 0.5
        return val - Estimate(reserved.value, max(reserved.error, borrowed), reserved.freedom)

    def shifted(self, keep: np.ndarray | None = None) -> bool:
        if not self.trained or self.evidence["split"] in ("random", "group"):
            return False  # dealt at random, the two sets are alike by construction
        drop, skill = self.drop(keep), self.skill(BASELINE, ["reserved"]).value
        return drop.positive(2) and material(skill, skill - drop.value)

    @cached_property
    def held_out(self) -> Splits:
        """The rows that are like the training rows, but were not trained on."""
        return ["reserved"] if self.shifted() else ["reserved", "val"]
