"""The baseline on each subgroup and class, against the rest of the held-out rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from heldout.analysis.diagnose.estimates import MATERIAL, TINY, Estimate, Scores, ratio
from heldout.analysis.diagnose.evidence import BASELINE

HELD_OUT = ("reserved", "val")
LEAST_ROWS = 8
CLASS = "class"


@dataclass(frozen=True)
class Subgroup:
    column: str
    level: str
    members: np.ndarray  # a mask over the reserved rows, then the validation rows
    train_share: float
    skill: float
    rest: float  # the skill on the other rows
    excess: Estimate  # its error less theirs, as a share of the trivial model's
    fails: bool

    @property
    def name(self) -> str:
        return f"class {self.level!r}" if self.column == CLASS else f"{self.column}={self.level}"


def subgroups(scores: Scores) -> list[Subgroup]:
    """Worst first.

    A higher error is no failure: where the classes are nearer even, any model errs more. So skill
    is measured within each subgroup, against that subgroup's own class shares or mean.
    """
    evidence = scores.evidence
    errors, blocks = scores.errors(BASELINE, HELD_OUT).mean(0), scores.blocks(HELD_OUT)
    trivial = scores.column("trivial", HELD_OUT)
    columns = list(_columns(scores))
    tests = sum(len(np.unique(levels)) for _, levels, _ in columns)
    found = []
    for column, levels, trained in columns:
        spread = trivial if column == CLASS else _within(scores, levels)
        for level, count in zip(*np.unique_counts(levels), strict=True):
            if not LEAST_ROWS <= count <= len(levels) - LEAST_ROWS:
                continue
            members = levels == level
            sides = (members, ~members)
            skill, rest = (1 - errors[rows].sum() / max(spread[rows].sum(), TINY) for rows in sides)
            ours, theirs = (ratio(errors[rows], trivial.mean(), blocks[rows]) for rows in sides)
            excess = ours - theirs
            if column in evidence["subgroups"]:
                behind = rest - skill >= 2 * MATERIAL and skill <= 0.7 * rest
            else:
                # Nobody asked about these, and a rare class is outvoted in any model.
                rare = column == CLASS and count < len(levels) / len(evidence["labels"]) / 2
                behind = rest >= 0.5 and skill <= (0.1 if rare else 0.5) * rest
            worse = excess.value >= MATERIAL and ours.value >= 1.25 * theirs.value
            fails = bool(behind and worse and excess.positive(tests))
            share = float((trained == level).mean())
            skill, rest = (max(float(each), -9.99) for each in (skill, rest))
            found.append(Subgroup(column, str(level), members, share, skill, rest, excess, fails))
    return sorted(
        found, key=lambda each: (not each.fails, -each.excess.value * each.members.mean())
    )


def _columns(scores: Scores) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each column's name, and its values in the held-out rows and in the training sample."""
    evidence = scores.evidence
    samples = evidence["samples"]
    for column, trained in samples["train"]["levels"].items():
        held_out = np.concatenate([samples[split]["levels"][column] for split in HELD_OUT])
        yield column, held_out, np.array(trained)
    if evidence["task"] == "multiclass":  # of two classes, one cannot fail alone
        labels = np.array(evidence["labels"])
        targets = scores.column("targets", HELD_OUT)
        yield CLASS, labels[targets], labels[samples["train"]["targets"]]


def _within(scores: Scores, levels: np.ndarray) -> np.ndarray:
    """Each row's error if it were answered with its own subgroup's class shares, or mean."""
    targets = scores.column("targets", HELD_OUT)
    if scores.evidence["task"] == "multiclass":
        targets = targets[:, None] == np.unique(targets)
    truth = targets.reshape(len(targets), -1) / scores.evidence["scale"]
    _, level, counts = np.unique(levels, return_inverse=True, return_counts=True)
    sums = np.zeros((len(counts), truth.shape[1]))
    np.add.at(sums, level, truth)
    return ((truth - (sums / counts[:, None])[level]) ** 2).sum(1)
