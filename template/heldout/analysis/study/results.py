"""What a study found."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from heldout.runs.store.folder import Run
from heldout.scoring.stats import Interval, Verdict


@dataclass
class Arm:
    """One setting of a study, over all its seeds. `change` is empty for the baseline."""

    change: dict[str, Any]
    label: str
    runs: list[Run]  # seed by seed, and within a seed fold by fold
    scores: list[float] = field(default_factory=list)  # one for each seed
    mean: float | None = None
    spread: float | None = None  # the standard deviation over seeds
    train: float | None = None  # the score on training rows, measured as on validation rows
    difference: float | None = None  # this arm's mean less the baseline's
    interval: Interval | None = None
    verdict: Verdict | None = None
    seeds_needed: int | None = None  # to settle an unclear difference, if it holds
    error: str | None = None
    cost: dict[str, float] = field(default_factory=dict)  # of one run
    train_rows: int | None = None
    lr_scale: float | None = None  # the factor that --tune-lr chose

    def to_json(self) -> dict[str, Any]:
        bounds = list(self.interval) if self.interval else None
        return vars(self) | {"runs": list(map(str, self.runs)), "interval": bounds}


@dataclass
class Study:
    """What `heldout.study` returns.

    Example: `[arm.label for arm in study.arms if arm.verdict == "better"]`.
    """

    name: str
    folder: Path
    seeds: int
    folds: int | None
    baseline: dict[str, Any]  # its value of each key that an arm changes
    metric: str = "loss"
    higher_is_better: bool = False
    arms: list[Arm] = field(default_factory=list)  # the baseline first
    trivial: float | None = None
    notes: list[str] = field(default_factory=list)
    findings: list[dict[str, str]] = field(default_factory=list)
    final: Run | None = None  # the run to pass to `final`

    @property
    def winner(self) -> Arm | None:
        """The best of the arms that beat the baseline, else the baseline, else the best left."""
        baseline = self.arms[0]
        rivals = [arm for arm in self.arms if arm.verdict == "better"]
        if not rivals and baseline.mean is not None:
            return baseline
        sign = 1 if self.higher_is_better else -1
        scored = [arm for arm in rivals or self.arms if arm.mean is not None]
        return max(scored, key=lambda arm: sign * (arm.mean or 0), default=None)

    def to_json(self) -> dict[str, Any]:
        winner = self.winner
        return vars(self) | {
            "folder": str(self.folder),
            "arms": [arm.to_json() for arm in self.arms],
            "winner": self.arms.index(winner) if winner else None,
            "final": str(self.final) if self.final else None,
        }


def finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
