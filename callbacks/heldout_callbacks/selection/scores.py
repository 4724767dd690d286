"""Checks that a score depends on the weights and the held-out rows alone.

It must not depend on how those rows are batched, or on what was scored before them.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding, Severity, listed, shared_prefix
from heldout_callbacks.observe.batches import map_tensors
from heldout_callbacks.observe.lightning_state import Logged, logged
from heldout_callbacks.observe.loaders import same_randomness
from heldout_callbacks.observe.run import PHASE_NAMES, Check, Pass, RunView, Step
from heldout_callbacks.observe.sandbox import CannotExperiment, experiment
from heldout_callbacks.observe.snapshot import SavedState
from heldout_callbacks.observe.sources import library_of
from heldout_callbacks.observe.trace import DRAWS
from heldout_callbacks.selection import metric_names
from heldout_callbacks.selection.directions import Directions
from heldout_callbacks.selection.metric_objects import judge_logged_objects
from heldout_callbacks.selection.monitors import is_selecting, monitors
from heldout_callbacks.selection.replay import Replay, Scores, regrouped

# The second validation is the first that must follow another. Only a monitor whose direction is
# still unknown earns the later ones, by when the model has more skill.
REPLAYED, REPLAYED_IF_UNDECIDED = (0, 1), (2, 3, 7, 15)
REWEIGHING = 0.05  # the most that a mean over tokens is taken to move when rows change batches


class ScoreCheck(Check):
    name = "scores"
    covers = ("batch-mean", "monitor-partial", "metric-shared", "metric-not-reset")

    def begin(self, run: RunView) -> None:
        self._directions = Directions(self.reporter)
        self._fresh: SavedState | None = None  # the module's state before it saw any data
        self._start: SavedState | None = None  # and as a step began
        self._written: list[str] = []  # the paths in it that an evaluation step writes to
        self._written_in_training: list[str] = []
        self._batches: list[Any] = []
        self._step: Step | None = None
        self._logs = True  # false once the module itself is known to log nothing

    close = begin

    def prepare(self, run: RunView) -> None:
        self._fresh = SavedState(run.model) if run.world_size == 1 else None

    def begin_evaluation(self, run: RunView, passes: list[Pass]) -> None:
        source = passes[0] if passes else None
        if source and not source.sanity and not run.smoke_test and self._logs:
            again = self._directions.undecided and source.number in REPLAYED_IF_UNDECIDED
            if source.number in REPLAYED or again:
                source.readers.append(functools.partial(self._keep, run, source))

    def _keep(self, run: RunView, source: Pass, batch: Any) -> None:
        """The first batch and a late, whole one: a sorted split differs most between its ends."""
        with self.reporter.attempt(self.name, self.covers):
            if source.batches == 1:
                self._start, self._batches, self._written = SavedState(run.model), [], []
            elif source.batches == 2 and self._start:
                self._written = self._start.changed()
            if source.batches <= 2 or source.batches == source.length - 1:
                self._batches[1:] = []
                self._batches.append(map_tensors(torch.clone, batch))

    def begin_step(self, run: RunView, step: Step) -> None:
        if step.phase == "train" and run.batches == 1 and self._fresh:
            self._start = SavedState(run.model)

    def end_step(self, run: RunView, step: Step) -> None:
        if step.phase != "train":
            self._step = step if step.trace or self._step is None else self._step
        elif run.batches == 1 and self._start:
            self._written_in_training, self._start = self._start.changed(), None

    def end_pass(self, run: RunView, source: Pass) -> None:
        if source.phase == "train":
            self._directions.read(run)
        elif self._start and len(self._batches) == 1 and not self._written:
            self._written = self._start.changed()

    def end_evaluation(self, run: RunView, passes: list[Pass]) -> None:
        start, batches, self._start, self._batches = self._start, self._batches, None, []
        if not passes:
            return
        self._directions.read(run)
        if passes[0].sanity or passes[0].number > max(REPLAYED_IF_UNDECIDED):
            return
        entries = logged(run.trainer)
        if passes[0].number in REPLAYED:
            self.reporter.report_each(judge_logged_objects(entries))
        entries = [entry for entry in entries if entry.loop != "training"]
        hook = getattr(run.model, f"on_{'test' if run.trainer.testing else 'validation'}_epoch_end")
        concludes = "lightning" not in (library_of(hook) or "")
        # What a callback logs is not replayed.
        self._logs = concludes or any(entry.per_batch for entry in entries)
        if not start or not entries or not self._step or not self._logs:
            return
        with experiment(self.reporter, self.name, self.covers):
            replay = Replay(run, self._step, start)
            scores = replay.scores(batches)
            if scores and passes[0].number in REPLAYED:
                judge = _Judge(run, passes[0], entries, replay, scores)
                carried = list(self._carried_over(judge, start, batches))
                self.reporter.report_each(carried)
                if not carried and len(batches) > 1:
                    with experiment(self.reporter, "batch-mean", ["monitor-partial"]):
                        self.reporter.report_each(judge.batching(self._step, batches))
            with experiment(self.reporter, "monitor-wrong-direction", ()):
                self._directions.measure(run, self._step, replay, batches, scores)

    def end_training(self, run: RunView) -> None:
        self._directions.conclude(run)

    def _carried_over(
        self, judge: "_Judge", start: SavedState, batches: list[Any]
    ) -> Iterator[Finding]:
        """Score again, with whatever an evaluation step writes to as it was before any data."""
        fresh = self._fresh
        # A layer's buffers are weights, and what changes them is reported by the checks on modes.
        buffers = {name for name, _ in judge.run.model.named_buffers() if "." in name}
        written = [path for path in self._written if path not in buffers]
        if not fresh or not written:
            return
        try:
            clean = judge.replay.scores(batches, lambda: start.take_from(fresh, written))
        except CannotExperiment:
            return  # a hook makes these anew for each pass, from a placeholder
        names = judge.replay.differing(judge.scores, clean)
        if not names:
            return
        name = max(names, key=judge.matters)
        where = shared_prefix(written) or name
        holders = dict.fromkeys(path.partition(".")[0] for path in written)
        measured = (
            f"on the same batches, {name} is {judge.scores[name]:.4g} as things stand, and "
            f"{clean[name]:.4g} with {listed(holders, 3)} as before any data"
        )
        severity: Severity = "warning" if judge.matters(name) else "note"
        if set(written) & set(self._written_in_training):
            message = f"the score includes training rows: {measured}."
            fix = "give each stage an object of its own, as with metric.clone()"
            yield finding("metric-shared", severity, where, message, fix)
        else:
            message = f"the score includes an earlier pass: {measured}."
            fix = "reset that at each epoch's end; Lightning resets a metric object that is logged"
            yield finding("metric-not-reset", severity, where, message, fix)


class _Judge:
    """One evaluation, with the `scores` that its replay gave on the batches as they came."""

    def __init__(
        self, run: RunView, source: Pass, entries: list[Logged], replay: Replay, scores: Scores
    ) -> None:
        self.run, self.source, self.replay, self.scores = run, source, replay, scores
        keys = {m.key for m in monitors(run.trainer)} if is_selecting(run.trainer) else set()
        self.monitored = {entry.name for entry in entries if entry.keys & keys}

    def matters(self, name: str) -> bool:
        """Whether it is surely a score, and no count or timing."""
        return name in self.monitored or metric_names.direction(name) is not None

    def batching(self, step: Step, batches: list[Any]) -> Iterator[Finding]:
        assert step.trace is not None
        if not getattr(self.source.loader, "batch_size", None):
            raise CannotExperiment("the loader makes its own batches, which may be episodes")
        if any(op.name in DRAWS for op in step.trace.ops):
            raise CannotExperiment("the step draws random numbers")
        replay, scores = self.replay, self.scores
        others = regrouped(*batches)
        other = replay.scores(others)
        names = replay.differing(scores, other)
        if not names:
            return
        with same_randomness():  # a timing, or a draw from NumPy, differs by itself
            repeats = [replay.scores(batches, same_draws=False) for _ in range(2)]
        unsteady = {name for again in repeats for name in replay.differing(scores, again)}
        first, last = (replay.scores([batch]) for batch in batches)
        backwards = replay.scores(batches[::-1])
        for name in (name for name in names if name not in unsteady):
            for which, alone, reverse in (("last", last, first), ("first", first, last)):
                differing = replay.differing(scores, alone) + replay.differing(backwards, reverse)
                if name not in differing and name in replay.differing(first, last):
                    yield self._partial(name, which)
                    break
            else:
                same_size = len(others) == len(batches)
                yield self._batch_mean(name, other[name], same_size, step.trace.compares_rows)

    def _partial(self, name: str, which: str) -> Finding:
        message = f"it is the score of the {which} {PHASE_NAMES[self.source.phase]} batch alone."
        fix = "log it in every step, and let Lightning take the mean"
        severity: Severity = "warning" if self.matters(name) else "note"
        return finding("monitor-partial", severity, name, message, fix)

    def _batch_mean(self, name: str, other: float, same_size: bool, contrastive: bool) -> Finding:
        message = (
            f"it is {self.scores[name]:.4g} on two batches, and {other:.4g} on the same rows "
            "batched differently, so it is not the score of all the rows together."
        )
        # A mean over tokens or labelled rows only weighs the batches a little differently.
        is_mean = bool({"loss", "acc", "accuracy"} & set(metric_names.words(name)))
        if same_size and not math.isclose(self.scores[name], other, rel_tol=REWEIGHING):
            is_mean = False
        reported = name in self.monitored or (self.source.phase == "test" and self.matters(name))
        severity: Severity = "warning" if reported and not is_mean and not contrastive else "note"
        fix = "update a torchmetrics object in each step, and log the object"
        return finding("batch-mean", severity, name, message, fix)
