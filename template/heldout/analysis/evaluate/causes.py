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
from heldout.analysis.evaluate.label_shift import class_shares, class_weights
from heldout.analysis.evaluate.pairs import Pair
from heldout.analysis.evaluate.samples import Sample, Scores
from heldout_callbacks.findings import listed

NAMED = 3  # columns or classes in one sentence
MOST_UNLIKE = 0.5  # of the new rows; with more, an estimate would not be one of the whole file


@dataclass(frozen=True)
class Cause:
    """It accounts for the change from the first to the second scores of each of its `steps`."""

    cause: str
    evidence: str
    columns: list[str]
    steps: list[tuple[Scores, Scores]] = field(default_factory=list, repr=False)

    def change(self, name: str) -> float | None:
        """In one score. None where that cannot be measured."""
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
        broken: By column. Those that only have another spelling have no `alike`.
        moving: Dates, counters and ids with new values.
        ignored: Those of them that are not compared: the dates, and what the model hardly uses.
        is_comparable: False where what is broken leaves nothing else to compare.
        pair: Both samples, without the broken and the ignored columns.
        unlike: The share of the new rows that no validation row is like.
    """

    def __init__(
        self,
        known: pa.Table,
        val: Sample,
        new: Sample,
        time: str | None = None,
        damaged: dict[str, BrokenColumn] | None = None,
    ) -> None:
        self._known, self.val, self.is_table = known, val, val.scorer.encoder.columnar
        self.broken, self.moving = dict(damaged or {}), list[str]()
        if self.is_table:
            new, self.broken = with_known_spellings(known, new)
            moving = moving_columns(known, new.table, time)
            self.broken |= broken_columns(known, val, new, time, moving)
            self.moving = [name for name in moving if name not in self.broken]
        dates = {time, *(f.name for f in known.schema if pa.types.is_timestamp(f.type))}
        self.ignored = [n for n in self.moving if n in dates or not matters(n, val, new)]
        # No validation row can be made like a damaged picture, or like a row of an unknown date.
        self.is_comparable = not any(name in dates or not self.is_table for name in self.broken)
        self._alike = {n: each.alike for n, each in self.broken.items() if each.alike is not None}
        self._is_later = not dates.isdisjoint(self.ignored)
        self.new = new
        self.pair = self._pair(self._emptied(val), self._emptied(new))
        self.unlike = _unlike(self.pair)

    def expected(self) -> Expected | None:
        """None where most new rows have no like in validation, or the two do not compare."""
        if self.unlike > MOST_UNLIKE or not self.is_comparable:
            return None
        pair = self._pair(self.val.edited(self._alike), self.new) if self._alike else self.pair
        return expected_scores(pair, class_weights(self.pair))

    def causes(self, labelled: Sample | None) -> list[Cause]:
        """In the order in which they were looked for. `labelled` holds some of the new rows."""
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
        """Without the broken and the ignored columns."""
        set_aside = {*self._alike, *self.ignored}
        names = [name for name in old.table.column_names if name not in set_aside]
        return Pair(old, new, names, self._is_later)


def _shifts(pair: Pair) -> list[Cause]:
    """Label shift alone, or else covariate shift, concept shift, both or neither."""
    by_class = class_weights(pair)
    if by_class is not None:
        return [_label_shift(pair, by_class)]
    moved = [drift for drift in pair.drivers if drift.material]
    if not (moved or pair.is_later):
        moved = [drift for drift in pair.drift(pair.predictions) if drift.material]
    changed = None
    # Pictures and texts are described too coarsely to say that moved ones are similar.
    are_similar = pair.old.scorer.encoder.columnar or not moved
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
    if pair.new.targets is None or _unlike(pair) > MOST_UNLIKE:
        return [], []
    expected = expected_scores(pair).scores
    similar = pair.new.take(np.flatnonzero(pair.has_like)).scores
    return [(pair.old.scores, expected), (similar, pair.new.scores)], [(expected, similar)]


def _unlike(pair: Pair) -> float:
    return float(np.average(~pair.has_like, weights=pair.new.weights))


def _broken_input(broken: dict[str, BrokenColumn], steps: list[tuple[Scores, Scores]]) -> Cause:
    facts = [f"{name} {each.fact}." for name, each in broken.items()]
    if len(facts) > NAMED:
        facts[NAMED:] = [f"Also broken: {listed(list(broken)[NAMED:])}."]
    return Cause("broken_input", " ".join(facts), list(broken), steps)


def _label_shift(pair: Pair, weights: np.ndarray) -> Cause:
    labels = pair.old.scorer.task.labels
    was, now = class_shares(pair, pair.weights), class_shares(pair, weights)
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
