"""What a diagnosis measures, before any of it is judged.

Scores are kept as *skill*: 0 for the trivial model and 1 for one that never errs. Each is an array
of jackknife pseudo-values, one for each block of rows, so that any difference has an interval.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from heldout.analysis.diagnose.faults import Fault
from heldout.analysis.diagnose.memorize import TinyBatch
from heldout.probes.probe import METRIC_NAMES, Leak
from heldout.reports.diagnosis import fixed
from heldout.scoring.stats import Estimate

BySplit = dict[str, np.ndarray]  # for "train", "reserved" and "val"; never the test rows
# The guards' checks whose faults no setting can mend.
WRONG_LOSS = ("loss-broadcasts", "loss-wrong-input")
WIRING = (*WRONG_LOSS, "one-class-batches")


@dataclass(frozen=True)
class SkillScale:
    """The score by which all arms are compared, and its values at a skill of 0 and of 1."""

    metric: str = "skill"
    trivial: float = 0.0
    perfect: float = 1.0
    trivial_model: str = "a trivial model"  # or the weights that a run starts from

    @property
    def name(self) -> str:
        return METRIC_NAMES.get(self.metric, self.metric)

    @property
    def is_loss(self) -> bool:
        return self.perfect < self.trivial

    @property
    def span(self) -> float:
        """One unit of skill, in the score's own units."""
        return abs(self.perfect - self.trivial)

    @property
    def decimals(self) -> int:
        """Three, or more for a score that is always small."""
        return max(3, 2 - math.floor(math.log10(self.span)))

    def shown(self, value: float) -> str:
        return fixed(value, self.decimals)

    def skill(self, scores: Any) -> Any:
        return (scores - self.trivial) / (self.perfect - self.trivial)

    def score(self, skill: float) -> float:
        return self.trivial + (self.perfect - self.trivial) * skill


@dataclass
class Arm:
    """A run with one change to the baseline, or a reference model. `skills` is empty on failure."""

    change: dict[str, Any] | None  # None if no network was trained for it
    skills: BySplit = field(default_factory=dict)
    rows: int = 0  # the number of training rows
    cpu_seconds: float = 0.0
    error: str | None = None


@dataclass(frozen=True)
class Subgroup:
    """The held-out rows that meet a condition on one column, against the others."""

    condition: str
    column: str | None  # None for a class
    declared: bool  # in data.subgroups
    rows: int
    train_share: float
    val_share: float
    skill: float  # the share of the squared error, or loss, that the model removes in these rows
    rest: float  # the same in the other rows
    ratio: float  # their mean error over that of the other rows
    excess: Estimate  # the share of all the error that would go if they did as well as the others
    significant: bool  # allowing for the number of subgroups that were tried
    rest_drop: float  # the skill that the other rows lose from reserved to validation rows


@dataclass
class Evidence:
    """All that was measured. What needs a trained baseline is empty if none finished."""

    name: str
    split: str  # random, time or given. A split by groups is a random one
    rows: dict[str, int]  # the number of scored rows, by split
    audited: bool = False  # whether heldout read the rows itself, and so could examine them
    regularized: bool = False  # whether any dropout, decay or penalty is known to be on
    findings: list[Leak] = field(default_factory=list)  # of the audit, then of the baseline's run
    untried: list[str] = field(default_factory=list)  # what was not tried, and what each needs
    tiny_batch: TinyBatch | None = None
    scale: SkillScale = SkillScale()
    arms: dict[str, Arm] = field(default_factory=dict)
    # The reference model's cross-validated correlation with the target, in all the training rows.
    association: Estimate | None = None
    subgroups: list[Subgroup] | None = None  # None if they could not be looked for
    # The rest is of the baseline alone.
    last: BySplit = field(default_factory=dict)  # the skills of its last weights
    # Its losses: "best", "shuffled" with each input given another row's target, and "recomputed"
    # with BatchNorm's statistics taken anew. One that does not apply is absent.
    losses: dict[str, BySplit] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)

    @property
    def may_shift(self) -> bool:
        """Whether the validation rows can be unlike the training rows: not after a random split."""
        return self.split != "random"

    @property
    def warnings(self) -> list[Leak]:
        """The findings that are warnings or errors."""
        return [leak for leak in self.findings if leak.finding.severity != "note"]

    @property
    def faults(self) -> list[Fault]:
        """The faults that the guards reported, then those that the tiny batch showed."""
        found = []
        for finding in (leak.finding for leak in self.warnings):
            if finding.check in WIRING:
                text = f"{finding.message[:1].upper()}{finding.message[1:]} Fix: {finding.fix}"
                found.append(Fault(text, wiring=True, grave=finding.check in WRONG_LOSS))
        return found + (self.tiny_batch.faults if self.tiny_batch else [])
