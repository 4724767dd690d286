"""Checks the loss, the updates, the schedule and BatchNorm's statistics by what they do."""

import math
import zlib
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from heldout_callbacks.arrays import evenly
from heldout_callbacks.findings import Finding
from heldout_callbacks.observe.check import Check
from heldout_callbacks.observe.lightning_state import debug_option
from heldout_callbacks.observe.loaders import from_all_ranks, is_audited
from heldout_callbacks.observe.tensors import plain_name
from heldout_callbacks.observe.tracing import is_compiled
from heldout_callbacks.training.losses import StepReport
from heldout_callbacks.training.schedules import Schedule
from heldout_callbacks.training.updates import Updates

_TRAINING_STEPS, _VALIDATION_STEPS = 3, 4  # that are watched around one validation
_FEWEST_STEPS, _SETTLED = 4, 300
_TRACED = ("loss-broadcasts", "loss-wrong-input", "batchnorm-stale")


class TrainingCheck(Check):
    """Compares a validation with the last steps before it, at ever longer intervals."""

    fit_checks = (*_TRACED[:2], "parameter-never-learns", "schedule-mismatch", "ranks-same-noise")
    validation_checks = ("batchnorm-stale", "labels-swapped")

    def _reset(self) -> None:
        self._steps = self._next_comparison = self._next_sample = 0  # in batches of this fit
        self._watched: StepReport | None = None
        self._training: StepReport | None = None
        self._validation: StepReport | None = None
        self._compared: tuple[StepReport, StepReport, bool] | None = None
        self._updates: Updates | None = None
        self._schedules: list[Schedule] = []
        self._random_state: int | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A checkpoint's state is restored after this hook.
        self._reset()
        configs = [] if debug_option(trainer) else trainer.lr_scheduler_configs
        self._schedules = [Schedule(c, pl_module.automatic_optimization) for c in configs]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._period = min(trainer.val_check_batch or math.inf, trainer.num_training_batches)
        self._updates = Updates(pl_module, trainer.optimizers)
        self.reporter.report_each(schedule.judge_plan(trainer) for schedule in self._schedules)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int
    ) -> None:
        self._steps += 1
        if self._steps == 1 and trainer.world_size > 1:
            self._random_state = _random_state(pl_module.device)
        if self._schedules and (self._steps > self._next_sample or index == 0):
            self._next_sample = self._steps + self._steps // 16
            self.reporter.report_each(s.sample(trainer.global_step) for s in self._schedules)
        # The last steps before a validation, or the first where the epoch's length is unknown.
        place = index if self._period == math.inf else (index + _TRAINING_STEPS) % self._period
        picked = place < _TRAINING_STEPS or self._steps == 1
        if picked and (self._steps >= self._next_comparison or _is_ending(trainer, index)):
            self._awaits_batch_end = True
            if self._training is None or place == 0:
                self._training = StepReport(pl_module)
            self._watch(trainer, self._training, batch, index)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._random_state is not None:
            before, self._random_state = self._random_state, None
            self._judge_noise(from_all_ranks((before, _random_state(pl_module.device))))
        if report := self._watched:
            self._finish(report)
            if self._updates:
                self._updates.cut_off |= {p for p in report.parameters if p.grad is None}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        self._validation = None
        if self._training and not trainer.sanity_checking:
            self._validation, batches = StepReport(pl_module), trainer.num_val_batches[0]
            batches = _VALIDATION_STEPS if batches == math.inf else int(batches)
            self._picked = evenly(batches, _VALIDATION_STEPS).tolist()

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
        self._next_comparison = 8 * self._steps
        self._compared = training, validation, self._steps >= _SETTLED
        if not is_audited(trainer):
            self.reporter.report_each([validation.swapped_labels(training)])
        if self._steps >= _SETTLED:
            self._judge_batchnorm(trainer, *self._compared)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training and not trainer.enable_validation:
            self._training, self._next_comparison = None, 8 * self._steps

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        steps = self._steps // trainer.accumulate_grad_batches
        if steps < _FEWEST_STEPS or not self._updates:
            reason = f"the fit took fewer than {_FEWEST_STEPS} steps"
            self.reporter.skip("parameter-never-learns", reason, ["batchnorm-stale"])
            return
        if self._compared:
            self._judge_batchnorm(trainer, *self._compared)
        self.reporter.report_each(schedule.judge_run(trainer) for schedule in self._schedules)
        self.reporter.report_merged(self._updates.judge(steps))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._stop()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop()
        self._reset()

    def _watch(self, trainer: Trainer, report: StepReport, batch: Any, index: int) -> None:
        self._stop()
        if report.start(trainer, batch, index):
            self._watched = report
        else:
            reason = "compiled code hides its operations"
            self.reporter.skip("losses-in-compiled-code", reason, _TRACED)

    def _stop(self) -> None:
        if self._watched:
            self._watched.stop()
        self._watched = None

    def _finish(self, report: StepReport) -> None:
        self._watched = None
        report.finish()
        self.reporter.report_each(report.findings)

    def _judge_batchnorm(
        self, trainer: Trainer, training: StepReport, validation: StepReport, settled: bool
    ) -> None:
        worse = validation.is_far_worse_than(training)
        found = (
            training.statistics[layer].judge(plain_name(name), trainer.global_step, worse, settled)
            for name, layer in trainer.lightning_module.named_modules()
            if layer in training.statistics and layer in validation.normalizing
        )
        self.reporter.report_merged(filter(None, found))

    def _judge_noise(self, states: list[tuple[int, int]]) -> None:
        before, after = states[0]
        if before != after and len(set(states)) == 1:
            message = "every process draws the same random numbers, and so the same dropout."
            fix = "seed each with seed + global_rank, after the model and the split are made"
            self.reporter.report(Finding("ranks-same-noise", "training", "note", "", message, fix))


def _is_ending(trainer: Trainer, index: int) -> bool:
    last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return last_epoch and index >= trainer.num_training_batches - _TRAINING_STEPS


def _random_state(device: torch.device) -> int:
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return zlib.crc32(state.numpy().tobytes())
