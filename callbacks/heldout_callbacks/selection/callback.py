"""Checks that what stops, schedules and keeps checkpoints is steered by the validation loop."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from heldout_callbacks._internal.check import EARLY_PASSES, Check
from heldout_callbacks._internal.lightning_state import Logged, logged
from heldout_callbacks.findings import Finding, Severity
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

_MOST_LOSSES = 4096


class SelectionCheck(Check):
    """Traces each monitored key to the loop that logged it."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validations = self._epochs = 0
        self._handed_on = False  # whether validation leaves its results for a later hook to log
        self._at_start = levels(pl_module)
        self._collected = math.inf  # how many lists, counters and metrics training steps fill
        self._losses: list[Any] = []
        if trainer.enable_validation:
            self.reporter.report_each(say.short_patience(trainer, m) for m in monitors(trainer))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_selecting(trainer):
            self._validations += 1
            self._levels = levels(pl_module) if self._validations == 1 else {}
            if self._validations == 1:
                self._collected = sum(n > self._at_start.get(k, 0) for k, n in self._levels.items())

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any
    ) -> None:
        if self._epochs == 1 and len(self._losses) < _MOST_LOSSES:
            loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
            if isinstance(loss, torch.Tensor) and loss.ndim == 0:
                self._losses.append(loss.detach())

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
        self._losses = []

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
            twins = _loops_with_the_same_value(key, entries, values)
            if len(own) == len(trained) and not any(entry.per_batch for entry in trained):
                if "validation" in twins:
                    continue
                plausible = self._handed_on or metric_names.claims_validation(key)
                losses = self._mean_losses(trainer, values)
                if self._collected == 1 and losses - {key}:
                    self._collected = 0  # it went into another key
                plausible = plausible or not self._collected
                betrayed = twins or "train" in key or key in losses
                if not own or (plausible and not betrayed):
                    reason = (
                        f"{key} is not logged by a step or by validation, so its source is unknown"
                    )
                    self.reporter.skip("monitor-not-validation", reason)
                    continue
            yield say.not_from_validation(monitor.who, key, entries, _severity(trainer, monitor))

    def _mean_losses(self, trainer: Trainer, values: dict[str, float]) -> set[str]:
        """The keys that hold the mean of what training_step returned in the first epoch."""
        if not self._losses:
            return set()
        mean = torch.stack(self._losses).double().mean().item() * trainer.accumulate_grad_batches
        return {key for key, value in values.items() if math.isclose(value, mean, rel_tol=1e-6)}


def _loops_with_the_same_value(
    key: str, entries: list[Logged], values: dict[str, float]
) -> set[str]:
    others = (entry for entry in entries if key not in entry.keys)
    return {e.loop for e in others if any(values.get(k) == values.get(key) for k in e.keys)}


def _severity(trainer: Trainer, monitor: Monitor) -> Severity:
    """Watching training is no fault where it selects nothing, or there is nothing else to watch."""
    owner = monitor.owner
    spare = monitor.job == "keep" and owner is not trainer.checkpoint_callback
    fuse = getattr(owner, "divergence_threshold", None) is not None
    fuse = fuse or (getattr(owner, "patience", None) or 0) >= 1000
    validates = trainer.enable_validation and any(trainer.num_val_batches)
    return "warning" if validates and not spare and not fuse else "note"
