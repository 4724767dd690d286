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
from heldout_callbacks.observe.lightning_state import logged
from heldout_callbacks.observe.loaders import same_randomness
from heldout_callbacks.observe.run import PHASE_NAMES, Check, Pass, RunView, Step
from heldout_callbacks.observe.sandbox import CannotExperiment, experiment
from heldout_callbacks.observe.snapshot import SavedState
from heldout_callbacks.observe.sources import library_of
from heldout_callbacks.observe.trace import DRAWS
from heldout_callbacks.selection import metric_names
from heldout_callbacks.selection.directions import Directions
from heldout_callbacks.selection.metric_objects import judge_logged_objects
from heldout_callbacks.selection.replay import Replay, regrouped

# The validation passes to replay, from 0. Pass 1 is the first that can inherit another's state.
# Later ones, when the model has learned more, are replayed while a monitor's direction is unknown.
REPLAYED, REPLAYED_IF_UNDECIDED = (0, 1), (2, 3, 7, 15)
REWEIGHING = 0.05  # the most that a mean over tokens is taken to move when rows change batches


class ScoreCheck(Check):
    name = "scores"
    covers = ("batch-mean", "monitor-partial", "metric-shared", "metric-not-reset")

    def begin(self, run: RunView) -> None:
        self._directions = Directions(self.reporter)
        self._fresh: SavedState | None = None  # the module's state before it saw any data
        self._start: SavedState | None = None  # its state as the latest watched step began
        self._written: list[str] = []  # the attribute paths that an evaluation step writes to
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
        """Keep the first batch and the last but one, since a sorted split's ends differ most."""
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
            replay = Replay(run, self._step, start, batches)
            if replay.original and passes[0].number in REPLAYED:
                carried = self._carried_over(run, replay, start)
                self.reporter.report_each([carried])
                if not carried and len(batches) > 1:
                    with experiment(self.reporter, "batch-mean", ["monitor-partial"]):
                        self.reporter.report_each(_batching(replay, passes[0]))
            with experiment(self.reporter, "monitor-wrong-direction", ()):
                self._directions.measure(run, replay)

    def end_training(self, run: RunView) -> None:
        self._directions.conclude(run)

    def _carried_over(self, run: RunView, replay: Replay, start: SavedState) -> Finding | None:
        """Report a score that changes when the attributes that evaluation writes to are reset."""
        fresh = self._fresh
        # A layer's buffers are weights, and what changes them is reported by the checks on modes.
        buffers = {name for name, _ in run.model.named_buffers() if "." in name}
        written = [path for path in self._written if path not in buffers]
        if not fresh or not written:
            return None
        try:
            clean = replay.scores(replay.batches, lambda: start.take_from(fresh, written))
        except CannotExperiment:
            return None  # a hook makes these anew for each pass, from a placeholder
        names = replay.differing(replay.original, clean)
        if names:  # a timing differs by itself
            unsteady = replay.differing(replay.original, replay.scores(replay.batches))
            names = [name for name in names if name not in unsteady]
        if not names:
            return None
        name = max(names, key=replay.is_score)
        where = shared_prefix(written) or name
        holders = dict.fromkeys(path.partition(".")[0] for path in written)
        measured = (
            f"on the same batches, {name} is {replay.original[name]:.4g} as things stand, and "
            f"{clean[name]:.4g} with {listed(holders, 3)} as before any data"
        )
        severity: Severity = "warning" if replay.is_score(name) else "note"
        if set(written) & set(self._written_in_training):
            message = f"the score includes training rows: {measured}."
            fix = "give each stage an object of its own, as with metric.clone()"
            return finding("metric-shared", severity, where, message, fix)
        message = f"the score includes an earlier pass: {measured}."
        fix = "reset that at each epoch's end; Lightning resets a metric object that is logged"
        return finding("metric-not-reset", severity, where, message, fix)


def _batching(replay: Replay, source: Pass) -> Iterator[Finding]:
    """Score the rows of the two batches again, grouped differently."""
    if not getattr(source.loader, "batch_size", None):
        raise CannotExperiment("the loader makes its own batches, which may be episodes")
    if any(op.name in DRAWS for op in replay.trace.ops):
        raise CannotExperiment("the step draws random numbers")
    batches, scores = replay.batches, replay.original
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
                message = f"it is the score of the {which} {PHASE_NAMES[source.phase]} batch alone."
                fix = "log it in every step, and let Lightning take the mean"
                severity: Severity = "warning" if replay.is_score(name) else "note"
                yield finding("monitor-partial", severity, name, message, fix)
                break
        else:
            yield _batch_mean(replay, source, name, other[name], len(others) == len(batches))


def _batch_mean(replay: Replay, source: Pass, name: str, other: float, same_size: bool) -> Finding:
    """`other` is the score after regrouping, in batches of the `same_size` or else of half."""
    message = (
        f"it is {replay.original[name]:.4g} on two batches, and {other:.4g} on the same rows "
        "batched differently, so it is not the score of all the rows together."
    )
    # A mean over tokens or labelled rows only weighs the batches a little differently.
    is_mean = bool({"loss", "acc", "accuracy"} & set(metric_names.words(name)))
    if same_size and not math.isclose(replay.original[name], other, rel_tol=REWEIGHING):
        is_mean = False
    is_used = name in replay.monitored or (source.phase == "test" and replay.is_score(name))
    is_fault = is_used and not is_mean and not replay.trace.compares_rows
    fix = "update a torchmetrics object in each step, and log the object"
    return finding("batch-mean", "warning" if is_fault else "note", name, message, fix)
