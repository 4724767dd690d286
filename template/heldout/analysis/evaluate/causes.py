"""Why the scores on new rows differ from those on validation rows.

The change is taken apart as by Cai, Namkoong and Yadlowsky (2023). What follows from the new
inputs alone is covariate or label shift, and what remains among similar rows is concept shift.
Broken columns are found first, and emptied in both samples.
"""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from heldout.analysis.evaluate import outcomes
from heldout.analysis.evaluate.columns import (
    BrokenColumn,
    broken_columns,
    matters,
    moving_columns,
    stuck_column,
    with_known_spellings,
)
from heldout.analysis.evaluate.estimate import Expected, expected_scores
from heldout.analysis.evaluate.pairs import Pair
from heldout.analysis.evaluate.samples import Sample, Scores
from heldout_callbacks.findings import listed

NAMED = 3  # columns or classes in one sentence
MOST_UNLIKE = 0.5  # of the new rows; with more, an estimate would not be one of the whole file
# If rows were chosen by class, no column moves more than the class does, but for chance.
MAX_DRIFT_RATIO = 1.2
MOST_REMAINING = 1 / 3  # of the class's move, that a column may keep once classes are reweighted
# Without labels, the move in the mean prediction is in effect divided by the model's skill (its
# R²). With less than this, a slight move of any other kind would pass for a large label shift.
LEAST_SKILL = 0.25
EM_STEPS = 100


@dataclass(frozen=True)
class Cause:
    """One cause of a change in the scores. Each of its `steps` is a pair (before, after)."""

    cause: str
    evidence: str
    columns: list[str]
    steps: list[tuple[Scores, Scores]] = field(default_factory=list, repr=False)

    def change(self, name: str) -> float | None:
        """The change in the score `name` that is due to this cause. None if it was not measured."""
        total = sum(after[name] - before[name] for before, after in self.steps)
        return total if self.steps and np.isfinite(total) else None


class Comparison:
    """What has changed from a run's validation rows to new ones, as far as the inputs show.

    Args:
        known: The compared columns of the run's training and validation rows.
        val: The validation rows.
        new: The new rows, without their labels.
        time: The run's `data.time`.
        damaged: For pictures or texts, what their encoder found wrong with the new ones.

    Attributes:
        broken: The columns that were damaged on their way to the model, by name.
        moving: Dates, counters and ids with new values.
        ignored: The moving columns that are not compared: dates, and what the model hardly uses.
        is_comparable: False where what is broken leaves nothing else to compare.
        pair: Both samples, without the broken and the ignored columns.
    """

    def __init__(
        self,
        known: pa.Table,
        val: Sample,
        new: Sample,
        time: str | None = None,
        damaged: dict[str, BrokenColumn] | None = None,
    ) -> None:
        self._known, self.val = known, val
        self.broken, self.moving = dict(damaged or {}), list[str]()
        if val.encoder.columnar:
            new, self.broken = with_known_spellings(known, new)
            moving = moving_columns(known, new.table, time)
            self.broken |= broken_columns(known, val, new, time, moving)
            self.moving = [name for name in moving if name not in self.broken]
        dates = {time, *(f.name for f in known.schema if pa.types.is_timestamp(f.type))}
        self.ignored = [n for n in self.moving if n in dates or not matters(n, val, new)]
        # No validation row can be made like a damaged picture, or like a row of an unknown date.
        self.is_comparable = not damaged and dates.isdisjoint(self.broken)
        self._alike = {n: each.alike for n, each in self.broken.items() if each.alike is not None}
        self._is_later = not dates.isdisjoint(self.ignored)
        self.new = new
        self.pair = self._pair(self._emptied(val), self._emptied(new))

    def expected(self) -> Expected | None:
        """The scores to expect on the new rows. None if most resemble no validation row."""
        if self.pair.unlike > MOST_UNLIKE or not self.is_comparable:
            return None
        pair = self._pair(self.val.edited(self._alike), self.new) if self._alike else self.pair
        return expected_scores(pair, _class_weights(self.pair))

    def causes(self, labelled: Sample | None) -> list[Cause]:
        """The causes, in the order found. `labelled` holds the new rows that have labels."""
        if not self.is_comparable:
            steps = [] if labelled is None else [(self.val.scores, labelled.scores)]
            return [_broken_input(self.broken, steps)]
        if labelled is None:
            found = [_broken_input(self.broken, [])] if self.broken else []
            return found + _shifts(self.pair)
        old, new = self.pair.old, self._emptied(with_known_spellings(self._known, labelled)[0])
        found = []
        if self.broken:
            steps = [(self.val.scores, old.scores), (new.scores, labelled.scores)]
            found.append(_broken_input(self.broken, steps))
        return found + _shifts(self._pair(old, new))

    def _emptied(self, sample: Sample) -> Sample:
        empty = {name: pa.nulls(len(sample), sample.table[name].type) for name in self._alike}
        return sample.edited(empty) if empty else sample

    def _pair(self, old: Sample, new: Sample) -> Pair:
        """Both samples as a pair, without the broken and the ignored columns."""
        set_aside = {*self._alike, *self.ignored}
        names = [name for name in old.table.column_names if name not in set_aside]
        return Pair(old, new, names, self._is_later)


def _shifts(pair: Pair) -> list[Cause]:
    """Label shift alone, or else covariate shift, concept shift, both or neither."""
    by_class = _class_weights(pair)
    if by_class is not None:
        return [_label_shift(pair, by_class)]
    moved = [drift for drift in pair.drivers if drift.material]
    if not (moved or pair.is_later):
        moved = [drift for drift in pair.drift(pair.predictions) if drift.material]
    changed = None
    # Pictures and texts are described too coarsely to say that moved ones are similar.
    are_similar = pair.old.encoder.columnar or not moved
    if pair.new.targets is not None and pair.has_like.any() and are_similar:
        changed = outcomes.changed_outcomes(pair, pair.matched)
    stuck = stuck_column(pair, outcomes_changed=True) if changed and moved else {}
    if stuck:
        return [_broken_input(stuck, [(pair.old.scores, pair.new.scores)])]

    moved_steps, changed_steps = _steps(pair) if moved or changed else ([], [])
    found = []
    if moved:
        evidence = f"The rows are of other kinds: {'; '.join(map(str, moved[:NAMED]))}."
        columns = [drift.column for drift in moved[:NAMED] if drift.column in pair.columns]
        found.append(Cause("covariate_shift", evidence, columns, moved_steps))
    if changed:
        evidence = outcomes.describe(pair, pair.matched, changed)
        columns = list(dict.fromkeys(changed.columns))
        found.append(Cause("concept_shift", evidence, columns, changed_steps))
    return found


def _steps(pair: Pair) -> tuple[list, list]:
    """The parts of the change that are due to other kinds of rows, and to other targets."""
    if pair.new.targets is None or pair.unlike > MOST_UNLIKE:
        return [], []
    expected = expected_scores(pair).scores
    similar = pair.new.take(np.flatnonzero(pair.has_like)).scores
    return [(pair.old.scores, expected), (similar, pair.new.scores)], [(expected, similar)]


def _broken_input(broken: dict[str, BrokenColumn], steps: list[tuple[Scores, Scores]]) -> Cause:
    facts = [f"{name} {each.fact}." for name, each in broken.items()]
    if len(facts) > NAMED:
        facts[NAMED:] = [f"Also broken: {listed(list(broken)[NAMED:])}."]
    return Cause("broken_input", " ".join(facts), list(broken), steps)


def _label_shift(pair: Pair, weights: np.ndarray) -> Cause:
    labels = pair.old.task.labels
    was, now = _class_shares(pair, pair.weights), _class_shares(pair, weights)
    if pair.new.targets is not None:
        now = np.bincount(pair.new.targets, pair.new.weights, len(labels)) / pair.new.weights.sum()
    most = np.argsort(-np.abs(now - was))[:NAMED] if len(labels) > 2 else [1]
    moves = "; ".join(f"{labels[i]!r} from {was[i]:.1%} to {now[i]:.1%}" for i in most)
    if pair.new.targets is None:
        evidence = f"The predictions have moved as they would if the classes had: {moves}."
        return Cause("label_shift", evidence, [])
    evidence = f"The classes' shares have moved, and no change within a class was found: {moves}."
    steps = [(pair.old.scores, pair.old.weighted(weights[~pair.is_new]).scores)]
    return Cause("label_shift", evidence, [], steps)


def _class_weights(pair: Pair) -> np.ndarray | None:
    """The weights that give the old rows the new shares of the classes, if those explain it all.

    Without labels, the new shares are estimated from the predictions.
    """
    if pair.old.task.kind not in ("binary", "multiclass"):
        return None
    is_labelled = pair.new.targets is not None
    if not is_labelled and pair.old.error > (1 - LEAST_SKILL) * pair.old.trivial_error:
        return None
    class_drift = pair.drift([pair.target] if is_labelled else pair.predictions)[0]
    if not class_drift.material or any(
        drift.size > MAX_DRIFT_RATIO * class_drift.size for drift in pair.moved
    ):
        return None
    weights = pair.raked([pair.target]) if is_labelled else _estimated_class_weights(pair)
    remaining = pair.drift([*pair.columns.values(), *pair.predictions], weights)[0]
    if remaining.significant and remaining.size > MOST_REMAINING * class_drift.size:
        return None
    if is_labelled and outcomes.changed_outcomes(pair, weights, within_classes=True):
        return None
    return weights


def _class_shares(pair: Pair, weights: np.ndarray) -> np.ndarray:
    """Each class's share of the old rows, under these weights."""
    weights = weights[~pair.is_new]
    return np.bincount(pair.old.targets, weights, len(pair.old.task.labels)) / weights.sum()


def _estimated_class_weights(pair: Pair) -> np.ndarray:
    """Class weights by EM on the binned predictions (Saerens, Latinne and Decaestecker 2002)."""
    before, weights = _class_shares(pair, pair.weights).clip(1e-12), pair.weights.copy()
    for _ in range(EM_STEPS):
        after = _class_shares(pair, pair.raked(pair.predictions[:1], weights))
        weights[~pair.is_new] = pair.old.weights * (after / before)[pair.old.targets]
    return weights
