"""Checks that what stops, schedules and keeps checkpoints is steered by the validation loop."""

import math
from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.observe.lightning_state import logged
from heldout_callbacks.observe.run import Check, Pass, RunView
from heldout_callbacks.observe.samplers import is_shuffled, rows_in
from heldout_callbacks.selection import metric_names
from heldout_callbacks.selection.metric_objects import never_reset_in_training
from heldout_callbacks.selection.monitors import (
    Monitor,
    differs_between_ranks,
    is_selecting,
    monitors,
    not_finite,
    not_from_validation,
    on_each_rank,
    scores,
    short_patience,
)

EARLY_PASSES = 4  # so many passes show which loop logs each key; later ones get cheap checks only
NEVER_RUNS_OUT = 1000  # a patience of this size is set to keep only the stop on a NaN


class Monitors(Check):
    """Traces each monitored key to the loop that logged it."""

    name = "SelectionCheck"
    covers = (
        *("monitor-not-validation", "monitor-not-finite", "monitor-missing"),
        *("monitor-differs-between-ranks", "patience-within-epoch"),
    )

    def begin_training(self, run: RunView) -> None:
        trainer, self._validated = run.trainer, False
        configs = trainer.lr_scheduler_configs
        if any(isinstance(c.scheduler, ReduceLROnPlateau) and not c.monitor for c in configs):
            reason = "the module steps ReduceLROnPlateau itself, with a value that is not seen"
            self.reporter.skip("plateau-monitor", reason)
        if trainer.enable_validation:
            self.reporter.report_each(short_patience(trainer, m) for m in monitors(trainer))

    def begin_pass(self, run: RunView, source: Pass) -> None:
        # The module's own on_train_epoch_end runs after the callbacks', so look back from here.
        if source.phase == "train" and 0 < source.number <= EARLY_PASSES:
            self.reporter.report_each(self._judge_sources(run.trainer))
            if source.number > 1:
                self.reporter.report_merged(never_reset_in_training(run.model, run.batches))

    def end_evaluation(self, run: RunView, passes: list[Pass]) -> None:
        trainer = run.trainer
        active = monitors(trainer) if is_selecting(trainer) and passes else []
        if not active:
            return
        self._validated, values = True, scores(trainer)
        if passes[0].number < EARLY_PASSES:
            # Gather first: if a finding or a failure stopped this rank, the others would hang.
            ranks = on_each_rank(trainer, [values.get(m.key, math.nan) for m in active])
            entries = [entry for entry in logged(trainer) if entry.loop == "validation"]
            for monitor, seen in zip(active, ranks, strict=True):
                for entry in (entry for entry in entries if monitor.key in entry.keys):
                    self.reporter.report_each([differs_between_ranks(monitor.key, seen)])
                    stepwise = entry.per_batch and entry.metric is None and len(passes) == 1
                    times = entry.times if stepwise else None
                    self.reporter.report_each([_partial(run, monitor, passes[0], times)])
            self.reporter.report_each(self._judge_sources(trainer))
        for monitor in active:
            if not math.isfinite(values.get(monitor.key, 0.0)):
                self.reporter.report(not_finite(monitor.key, values[monitor.key], run.epoch))

    def end_training(self, run: RunView) -> None:
        self.reporter.report_each(self._judge_sources(run.trainer))
        values = scores(run.trainer)
        for monitor in monitors(run.trainer):
            key = monitor.key
            if not math.isfinite(values.get(key, 0.0)):
                self.reporter.report(not_finite(key, values[key], run.epoch))
            elif key not in values and self._validated:
                message = f"{monitor.who} monitors a key that nothing logs, so it never acts."
                fix = f"monitor one of {', '.join(sorted(values)[:8])}"
                self.reporter.report(finding("monitor-missing", "warning", key, message, fix))

    def _judge_sources(self, trainer: Any) -> Iterator[Finding]:
        entries, values = logged(trainer), scores(trainer)
        for monitor in monitors(trainer):
            key = monitor.key
            own = [entry for entry in entries if key in entry.keys]
            trained = [entry for entry in own if entry.loop == "training"]
            if key not in values or (own and not trained):
                continue
            # An epoch's hook in the training loop may pass on, or smooth, a validation score.
            unknown = len(own) == len(trained) and not any(entry.per_batch for entry in trained)
            if unknown and not (own and "train" in metric_names.words(key)):
                reason = f"no step logs {key}, so the rows behind it are unknown"
                self.reporter.skip("monitor-not-validation", reason)
            else:
                yield not_from_validation(monitor.who, key, entries, _severity(trainer, monitor))


def _partial(run: RunView, monitor: Monitor, source: Pass, times: int | None) -> Finding | None:
    """Report a monitor that covers only some validation batches. `times` steps logged its key."""
    who, batches = monitor.who, source.batches
    if times and 2 * times <= batches:
        message = f"{who} monitors a value that covers {times} of the {batches} validation batches."
        fix = "log it in every validation_step, and let Lightning take the mean"
        return finding("monitor-partial", "warning", monitor.key, message, fix)
    if not rows_in(source.loader) or batches >= len(source.loader) or run.smoke_test:
        return None
    message = f"{who} monitors {batches} of the {len(source.loader)} validation batches"
    if is_shuffled(source.loader):
        message += ", and other rows each time, so its scores cannot be compared."
        return finding("monitor-partial", "warning", monitor.key, message, "turn off shuffle")
    return finding("monitor-partial", "note", monitor.key, f"{message}.")


def _severity(trainer: Any, monitor: Monitor) -> Severity:
    """Monitoring a training score is only a note if it selects nothing, or nothing validates."""
    owner = monitor.owner
    spare = monitor.job == "keep" and owner is not trainer.checkpoint_callback
    on_divergence = getattr(owner, "divergence_threshold", None) is not None
    on_divergence |= (getattr(owner, "patience", None) or 0) >= NEVER_RUNS_OUT
    validates = trainer.enable_validation and any(trainer.num_val_batches)
    return "warning" if validates and not spare and not on_divergence else "note"
