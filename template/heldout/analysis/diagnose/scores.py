"""The evidence as estimates of skill, which is 0 for the trivial model and 1 for a perfect one."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from heldout.analysis.diagnose import arms
from heldout.analysis.diagnose.arms import BASELINE
from heldout.analysis.diagnose.evidence import BySplit, Evidence
from heldout.analysis.diagnose.samples import HELD_OUT
from heldout.probes.probe import SMALLEST, material
from heldout.scoring import stats
from heldout.scoring.stats import Estimate

Splits = Sequence[str] | None  # by default, the held-out rows that are like the training rows
MOST = 0.7  # of the best gain, for an arm to explain the shortfall as well as the best one does
# An untrained loss can be any size, so an arm also helps if it cuts the baseline's by this share.
MUCH_LOSS = 0.4
BLOWN_UP = -1  # in skill. Such a model varies so much that no gain over it would be clear
LOSS_RISE = 0.2  # a validation loss higher by this share shows a shift, not just a narrower target
SIGNAL_TESTS = 4  # each way to show a signal is held to a quarter of the usual 5%


class Scores:
    """Compares the arms (runs with one change) with the baseline. A failed run has a skill of 0."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.scale = evidence, evidence.scale
        self.arms = {name: arm for name, arm in evidence.arms.items() if arm.skills}
        self.trained = BASELINE in self.arms
        # The finished arms that might do better than the baseline.
        self.remedies = [n for n in self.arms if n not in (BASELINE, arms.DROPPED, arms.HALF_ROWS)]
        self.shifted = self._is_shifted()
        # The rows that are like the training rows, but were not trained on.
        self.held_out = ["reserved"] if self.shifted else HELD_OUT
        self.rows = sum(evidence.rows[split] for split in self.held_out)

    def skill(self, arm: str = BASELINE, splits: Splits = None) -> Estimate:
        return stats.from_pseudo_values(self._values(arm, splits))

    def fitted(self, arm: str = BASELINE) -> float:
        """An arm's skill on its own training rows."""
        return self.skill(arm, ["train"]).value

    def last(self, splits: Splits = None) -> Estimate:
        """The skill of the baseline's last weights."""
        return stats.from_pseudo_values(_joined(self.evidence.last, splits or self.held_out))

    def loss(self, splits: Splits = None, kind: str = "best") -> np.ndarray:
        """The pseudo-values of one of the baseline's losses."""
        return _joined(self.evidence.losses[kind], splits or self.held_out)

    def shortfall(self) -> float:
        """The skill that the baseline lacks. The table gives each cause's share of it."""
        skill = self.skill(BASELINE, ["val"] if self.shifted else None).value
        return 1 - skill if skill > BLOWN_UP else 1.0

    def drop(self) -> Estimate:
        """The skill that the baseline loses from reserved training rows to validation rows."""
        return self.skill(BASELINE, ["reserved"]) - self.skill(BASELINE, ["val"])

    def gain(self, arm: str) -> Estimate:
        """An arm's held-out skill less the baseline's. A baseline that has blown up counts as 0."""
        ours, theirs = self._values(arm, None), self._values(BASELINE, None)
        return stats.from_pseudo_values(ours - theirs if theirs.mean() > BLOWN_UP else ours)

    def helps(self, arm: str | None, surely: bool = False) -> bool:
        """Whether an arm removes much of the error, by more than the luck of the rows.

        With `surely`, the test is corrected for the number of arms that were tried.
        """
        if arm is None or arm not in self.remedies:
            return False
        ours, theirs, gain = self.skill(arm).value, self.skill().value, self.gain(arm)
        is_much = material(ours, theirs)
        if self.scale.is_loss and theirs > 0:
            is_much = is_much or gain.value >= MUCH_LOSS * (1 - theirs)
        return is_much and gain.positive(len(self.remedies) if surely else 1)

    def best(self, names: Iterable[str] | None = None) -> str | None:
        """Of these arms, or of all, the one with the largest gain, however small that is."""
        tried = [name for name in (self.remedies if names is None else names) if name in self.arms]
        return max(tried, key=lambda name: self.gain(name).value, default=None)

    def explains(self, arm: str | None) -> bool:
        """Whether this arm helps, and about as much as any does."""
        best = self.best()
        if arm is None or best is None or not self.helps(arm):
            return False
        return self.gain(arm).value >= MOST * self.gain(best).value

    def fits_better(self, arm: str) -> bool:
        """Whether an arm gains by fitting the training rows better, and not by overfitting less."""
        if arm not in self.arms:
            return False
        # Trees fit their own rows almost perfectly, so only their held-out skill tells.
        reached = self.skill(arm).value if arm in arms.REFERENCES else self.fitted(arm)
        return reached - self.fitted() >= self.gain(arm).value / 2

    def shown(self, arm: str = BASELINE, splits: Splits = None) -> str:
        """An arm's score in its own units. No report speaks of skill."""
        return self.scale.shown(self.scale.score(self.skill(arm, splits).value))

    def shown_margin(self, skill: Estimate) -> str:
        return f"± {self.scale.shown(skill.half_width() * self.scale.span)}"

    def shown_difference(self, skill: Estimate) -> str:
        return f"{self.scale.shown(skill.value * self.scale.span)} {self.shown_margin(skill)}"

    def effect(self, arm: str | None) -> list[str]:
        """A sentence on what an arm did to the held-out score, in a list. Empty without an arm."""
        if arm is None:
            return []
        keys = ", ".join(arms.settings(self.arms[arm].change))
        opening = f"With {arm} ({keys})" if keys else f"With {arm}"
        opening, after = f"{opening}, the held-out {self.scale.name}", self.shown(arm)
        if arm in arms.REFERENCES and self.scale.is_loss:
            after = f"about {after}"  # the form of the module's loss is not known
        if not self.trained:
            return [f"{opening} is {after}."]
        gain = self.shown_difference(self.gain(arm))
        return [f"{opening} goes from {self.shown()} to {after}, a gain of {gain}."]

    @cached_property
    def uses_inputs(self) -> bool:
        """Whether the baseline's held-out loss is clearly higher with its targets shuffled."""
        if "shuffled" not in self.evidence.losses:
            return False
        rise = stats.from_pseudo_values(self.loss(kind="shuffled") - self.loss())
        return rise.positive(SIGNAL_TESTS)

    @cached_property
    def has_signal(self) -> bool:
        """Whether anything shows that the inputs bear on the target."""
        association = self.evidence.association
        if association is None and "shuffled" not in self.evidence.losses:
            return True  # there is no target to shuffle, as in an autoencoder
        if self.uses_inputs or (association and association.positive(SIGNAL_TESTS)):
            return True
        skills = (self.skill(name) for name in self.arms)
        tests = SIGNAL_TESTS * len(self.arms)
        return any(each.value >= SMALLEST and each.positive(tests) for each in skills)

    def _is_shifted(self) -> bool:
        """Whether the validation rows score worse, and not just because their targets vary less."""
        if not (self.trained and self.evidence.may_shift):
            return False
        drop, skill = self.drop(), self.skill(BASELINE, ["reserved"]).value
        before, after = (stats.from_pseudo_values(self.loss([split])) for split in HELD_OUT)
        rise = after - before
        loss_rises = rise.positive() and rise.value > LOSS_RISE * abs(before.value)
        skill_halves = drop.positive() and drop.value > skill / 2
        is_clear = skill_halves or (loss_rises and drop.value > drop.half_width() / 2)
        return bool(is_clear and skill > SMALLEST and material(skill, skill - drop.value))

    def _values(self, arm: str, splits: Splits) -> np.ndarray:
        if arm not in self.arms:
            return np.zeros(1)
        return _joined(self.arms[arm].skills, splits or self.held_out)


def _joined(values: BySplit, splits: Sequence[str]) -> np.ndarray:
    """Join the splits' pseudo-values, leaving out any split in which the score is undefined."""
    parts = [values[split] for split in splits]
    return stats.joined([part for part in parts if np.isfinite(part).all()] or parts)
