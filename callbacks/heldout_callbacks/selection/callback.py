"""Checks that what stops, schedules and keeps checkpoints is steered by the validation loop."""

import math
from collections.abc import Iterator

from lightning.pytorch import LightningModule, Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.observe.check import EARLY_PASSES, Check
from heldout_callbacks.observe.lightning_state import logged
from heldout_callbacks.selection import metric_names
from heldout_callbacks.selection import monitors as say
from heldout_callbacks.selection.accumulators import levels, levels_left
from heldout_callbacks.selection.monitors import (
    Monitor,
    is_selecting,
    monitors,
    on_each_rank,
    scores,
)


class SelectionCheck(Check):
    """Traces each monitored key to the loop that logged it."""

    fit_checks = ("monitor-not-validation", "monitor-not-finite")
    validation_checks = (
        "monitor-missing",
        "monitor-differs-between-ranks",
        "patience-within-epoch",
    )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validations = self._epochs = 0
        self._handed_on = False  # whether validation leaves its results for a later hook to log
        self._at_start = levels(pl_module)
        configs = trainer.lr_scheduler_configs
        if any(isinstance(c.scheduler, ReduceLROnPlateau) and not c.monitor for c in configs):
            reason = "the module steps ReduceLROnPlateau itself, with a value that is not seen"
            self.reporter.skip("plateau-monitor", reason)
        self._collected = True  # whether training steps fill a list, counter or metric
        if trainer.enable_validation:
            self.reporter.report_each(say.short_patience(trainer, m) for m in monitors(trainer))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_selecting(trainer):
            self._validations += 1
            self._levels = levels(pl_module) if self._validations == 1 else {}
            if self._validations == 1:
                self._collected = any(n > self._at_start.get(k, 0) for k, n in self._levels.items())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not is_selecting(trainer):
            return
        active, values = monitors(trainer), scores(trainer)
        if self._validations <= EARLY_PASSES:
            # First, while no finding or failure can keep one rank from the others.
            ranks = on_each_rank(trainer, [values.get(m.key, math.nan) for m in active])
            entries = [entry for entry in logged(trainer) if entry.loop == "validation"]
            self.reporter.report_each(
                say.differs_between_ranks(monitor.key, seen)
                for monitor, seen in zip(active, ranks, strict=True)
                if any(monitor.key in entry.keys for entry in entries)
            )
            left = levels_left(pl_module, entries)
            self._handed_on |= any(left.get(k, 0) > level for k, level in self._levels.items())
            self.reporter.report_each(self._judge_sources(trainer))
        self.reporter.report_each(
            say.not_finite(monitor.key, values[monitor.key], trainer.current_epoch)
            for monitor in active
            if not math.isfinite(values.get(monitor.key, 0.0))
        )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The module's own on_train_epoch_end runs after the callbacks', so look back from here.
        if 0 < self._epochs <= EARLY_PASSES:
            self.reporter.report_each(self._judge_sources(trainer))
        self._epochs += 1

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.reporter.report_each(self._judge_sources(trainer))
        values = scores(trainer)
        for monitor in monitors(trainer):
            key = monitor.key
            if not math.isfinite(values.get(key, 0.0)):
                self.reporter.report(say.not_finite(key, values[key], trainer.current_epoch - 1))
            elif key not in values and self._validations:
                message = f"{monitor.who} monitors a key that nothing logs, so it never acts."
                fix = f"monitor one of {', '.join(sorted(values)[:8])}"
                self.reporter.report(say.finding("monitor-missing", "warning", key, message, fix))

    def _judge_sources(self, trainer: Trainer) -> Iterator[Finding]:
        entries, values = logged(trainer), scores(trainer)
        for monitor in monitors(trainer):
            key = monitor.key
            own = [entry for entry in entries if key in entry.keys]
            trained = [entry for entry in own if entry.loop == "training"]
            if key not in values or (own and not trained):
                continue
            # An epoch's hook in the training loop may pass on, or smooth, a validation score.
            if len(own) == len(trained) and not any(entry.per_batch for entry in trained):
                beside = [e for e in entries if e.loop == "training" and not e.per_batch]
                collected = self._collected and not self._handed_on and len(beside) == 1
                if not own or not (collected or "train" in metric_names.words(key)):
                    reason = f"no step logs {key}, so the rows behind it are unknown"
                    self.reporter.skip("monitor-not-validation", reason)
                    continue
            yield say.not_from_validation(monitor.who, key, entries, _severity(trainer, monitor))


def _severity(trainer: Trainer, monitor: Monitor) -> Severity:
    """Watching training is no fault where it selects nothing, or there is nothing else to watch."""
    owner = monitor.owner
    spare = monitor.job == "keep" and owner is not trainer.checkpoint_callback
    fuse = getattr(owner, "divergence_threshold", None) is not None
    fuse = fuse or (getattr(owner, "patience", None) or 0) >= 1000
    validates = trainer.enable_validation and any(trainer.num_val_batches)
    return "warning" if validates and not spare and not fuse else "note"
