"""Checks the loss, the updates, the schedule and BatchNorm's statistics by what they do."""

import math
import zlib
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from heldout_callbacks._internal.arrays import evenly, independent_fraction
from heldout_callbacks._internal.check import Check
from heldout_callbacks._internal.loaders import from_all_ranks, is_audited
from heldout_callbacks._internal.tensors import plain_name
from heldout_callbacks._internal.tracing import is_compiled
from heldout_callbacks.findings import Finding
from heldout_callbacks.leakage.labels import find_swapped_labels
from heldout_callbacks.training import schedules
from heldout_callbacks.training.batchnorm import stale_statistics
from heldout_callbacks.training.losses import StepReport
from heldout_callbacks.training.updates import checksums, idle_parameters

_TRAINING_STEPS, _VALIDATION_STEPS = 3, 4  # that are watched around one validation
_FEWEST_STEPS = 4
_TRACED = ("loss-broadcasts", "loss-wrong-input", "batchnorm-stale")


class TrainingCheck(Check):
    """Compares a validation with the last steps before it, at ever longer intervals."""

    fit_checks = (
        *("loss-broadcasts", "loss-wrong-input", "parameter-never-learns", "schedule-mismatch"),
        "ranks-same-noise",
    )
    validation_checks = ("batchnorm-stale", "labels-swapped")

    def _reset(self) -> None:
        self._steps = self._due = 0  # batches of this fit; the next comparison
        self._watched: StepReport | None = None
        self._training: StepReport | None = None
        self._validation: StepReport | None = None
        self._checksums: dict[torch.Tensor, int] = {}
        self._rates: list[schedules.Rates] = []
        self._next_sample = 0
        self._cut_off: set[torch.Tensor] = set()
        self._stale: list[Finding] = []
        self._random_state: int | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset()
        self._configured = schedules.lengths(trainer)  # a checkpoint's state comes after this hook

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._short = bool(getattr(trainer, "fast_dev_run", False))
        self._period = min(trainer.val_check_batch, trainer.num_training_batches)
        if self._short:
            reason = "fast_dev_run is too short"
            self.reporter.skip("parameter-never-learns", reason, ["schedule-mismatch"])
            return
        self._checksums = checksums(trainer.optimizers)
        with self.reporter.attempt("schedule-mismatch"):
            self._rates = list(map(schedules.Rates, trainer.lr_scheduler_configs))
            self.reporter.report_each(schedules.judge_plan(trainer, self._configured))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int
    ) -> None:
        self._steps += 1
        if self._steps == 1 and trainer.world_size > 1:
            self._random_state = _random_state(pl_module)
        if self._steps > self._next_sample or index == 0:
            self._next_sample = self._steps + self._steps // 16
            self._sample_rates(trainer)
        # The last steps before a validation, or the first where the epoch's length is unknown.
        place = index if self._period == math.inf else (index + _TRAINING_STEPS) % self._period
        picked = place < _TRAINING_STEPS or self._steps == 1
        if picked and (self._steps >= self._due or _is_ending(trainer, index)):
            if self._training is None or place == 0:
                self._training = StepReport(pl_module)
            self._watch(trainer, self._training, batch, index)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._random_state is not None:
            before, self._random_state = self._random_state, None
            self._judge_noise(from_all_ranks((before, _random_state(pl_module))))
        if report := self._watched:
            self._finish(report)
            self._cut_off |= {p for p in report.parameters if p.grad is None}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        self._validation = None
        if self._training and not trainer.sanity_checking:
            self._validation, batches = StepReport(pl_module), trainer.num_val_batches[0]
            self._picked = evenly(
                int(batches) if batches < math.inf else _VALIDATION_STEPS, _VALIDATION_STEPS
            )

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int, loader: int = 0
    ) -> None:
        if self._validation and loader == 0 and index in self._picked:
            self._watch(trainer, self._validation, batch, index)
        elif trainer.sanity_checking and index == 0 and is_compiled(pl_module):
            self._watch(trainer, StepReport(pl_module), batch, index)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any
    ) -> None:
        if self._watched:
            self._finish(self._watched)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        training, validation = self._training, self._validation
        if not training or not validation:
            return
        self._training = self._validation = None
        self._due = 8 * self._steps
        if training.scores and validation.scores and not is_audited(trainer):
            (ours, given), (theirs, taught) = validation.classified(), training.classified()
            pairs = (ours.argmax(1), given), (theirs.argmax(1), taught)
            if len(given):
                swapped = find_swapped_labels(*pairs, "val", independent_fraction(ours, given))
                self.reporter.report_each([swapped])
        names = {
            m: plain_name(n) for n, m in pl_module.named_modules() if m in validation.normalizing
        }
        worse = _is_worse(validation, training)
        self._stale = list(stale_statistics(training.mismatches, names, trainer.global_step, worse))
        if self._steps >= 300:  # by now they have had their time
            self.reporter.report_merged(self._stale)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training and not trainer.enable_validation:
            self._training, self._due = None, 8 * self._steps

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        if self._short:
            return
        self.reporter.report_merged(self._stale)
        with self.reporter.attempt("schedule-mismatch"):
            self.reporter.report_each(rates.judge_run(trainer) for rates in self._rates)
        steps = self._steps // trainer.accumulate_grad_batches
        if steps < _FEWEST_STEPS:
            self.reporter.skip("parameter-never-learns", f"the fit had only {steps} steps")
        else:
            idle = idle_parameters(
                pl_module, trainer.optimizers, self._checksums, steps, self._cut_off
            )
            self.reporter.report_merged(idle)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._stop()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._reset()

    def _watch(self, trainer: Trainer, report: StepReport, batch: Any, index: int) -> None:
        self._stop()
        report.calls = 0
        if report.start(trainer, batch, index):
            self._watched = report
        else:
            self.reporter.skip(
                "losses-in-compiled-code", "compiled code hides its operations", _TRACED
            )

    def _stop(self) -> None:
        if self._watched:
            self._watched.stop()
        self._watched = None

    def _finish(self, report: StepReport) -> None:
        self._watched = None
        report.finish()
        self.reporter.report_each(report.findings)

    def _sample_rates(self, trainer: Trainer) -> None:
        for rates in self._rates:
            rates.sample(trainer.global_step)
            if overrun := rates.overrun():
                self.reporter.report(overrun)

    def _judge_noise(self, states: list[tuple[int, int]]) -> None:
        before, after = states[0]
        if before != after and len(set(states)) == 1:
            message = "every process draws the same random numbers, and so the same dropout."
            fix = "seed each with seed + global_rank, after the model and the split are made"
            self.reporter.report(Finding("ranks-same-noise", "training", "note", "", message, fix))


def _is_ending(trainer: Trainer, index: int) -> bool:
    last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return last_epoch and index >= trainer.num_training_batches - _TRAINING_STEPS


def _is_worse(validation: StepReport, training: StepReport) -> bool:
    """Whether a loss that both phases compute is far higher in evaluation."""
    shared = validation.losses.keys() & training.losses.keys()
    return any(
        np.mean(validation.losses[name])
        > 1.5 * np.mean(training.losses[name]) + 0.1 * ("entropy" in name or "nll" in name)
        for name in shared
    )


def _random_state(module: LightningModule) -> int:
    states = [torch.get_rng_state()]
    if module.device.type == "cuda":
        states.append(torch.cuda.get_rng_state(module.device))
    return zlib.crc32(states[-1].numpy().tobytes())
