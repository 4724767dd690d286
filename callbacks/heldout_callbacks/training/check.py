"""Checks the loss, the updates, the schedule and BatchNorm's statistics by what they do."""

import zlib

import torch
from torch import Tensor, nn

from heldout_callbacks.catalogue import finding
from heldout_callbacks.observe.run import Check, RunView, Step
from heldout_callbacks.observe.tensors import plain_name
from heldout_callbacks.training.batchnorm import is_far_worse, judge_statistics
from heldout_callbacks.training.losses import judge_losses, losses_in
from heldout_callbacks.training.schedules import Schedule
from heldout_callbacks.training.updates import Updates

FEWEST_STEPS = 4  # a warm-up from 0, or an adapter that starts at 0, may move nothing before


class Training(Check):
    name = "TrainingCheck"
    covers = (
        *("loss-broadcasts", "loss-wrong-input", "parameter-never-learns", "schedule-mismatch"),
        *("batchnorm-stale", "ranks-same-noise"),
    )

    def begin(self, run: RunView) -> None:
        self._updates: Updates | None = None
        self._schedules: list[Schedule] = []
        self._random_state: int | None = None
        # From the latest traced steps: the first two of training, the other two of evaluation.
        self._statistics: dict[nn.Module, list[Tensor]] = {}
        self._training_losses: dict[str, float] = {}
        self._normalizing: set[nn.Module] = set()
        self._evaluation_losses: dict[str, float] = {}

    close = begin

    def prepare(self, run: RunView) -> None:
        self._schedules = [] if run.smoke_test else list(map(Schedule, run.schedulers))

    def begin_training(self, run: RunView) -> None:
        self._updates = Updates(run.model, run.optimizers)
        self.reporter.report_each(schedule.judge_plan(run) for schedule in self._schedules)

    def progress(self, run: RunView) -> None:
        for schedule in self._schedules:
            self.reporter.report_each([schedule.sample(run)])

    def begin_step(self, run: RunView, step: Step) -> None:
        if run.trainer and run.world_size > 1 and step.phase == "train" and run.batches == 1:
            self._random_state = _random_state(run.trainer.strategy.root_device)

    def end_step(self, run: RunView, step: Step) -> None:
        if self._random_state is not None:
            before, self._random_state = self._random_state, None
            after = _random_state(run.trainer.strategy.root_device)
            if len(set(run.gather((before, after)))) == 1 and before != after:
                message = "every process draws the same random numbers, and so the same dropout."
                fix = "seed each with seed + global_rank, after the model and the split are made"
                self.reporter.report(finding("ranks-same-noise", "note", "", message, fix))
        if step.phase == "train" and self._updates:
            self._updates.add(step)
        if step.trace is None:
            return
        self.reporter.report_each(judge_losses(step.trace))
        if step.phase == "train":
            self._statistics = step.trace.batch_statistics
            self._training_losses = losses_in(step.trace)
        else:
            self._normalizing = set(step.trace.idle_layers)
            self._evaluation_losses = losses_in(step.trace)

    def end_training(self, run: RunView) -> None:
        # A loop that forgets optimizer.step() takes batches and no steps.
        steps = run.steps or run.batches // run.accumulation
        if steps < FEWEST_STEPS or not self._updates:
            reason = f"the fit took fewer than {FEWEST_STEPS} steps"
            self.reporter.skip("parameter-never-learns", reason, ["batchnorm-stale"])
            return
        worse = is_far_worse(self._evaluation_losses, self._training_losses)
        stale = (
            judge_statistics(plain_name(name), layer, self._statistics[layer], steps, worse)
            for name, layer in run.model.named_modules()
            if layer in self._statistics and layer in self._normalizing
        )
        self.reporter.report_merged(filter(None, stale))
        self.reporter.report_each(schedule.judge_run(run) for schedule in self._schedules)
        self.reporter.report_merged(self._updates.judge(steps))


def _random_state(device: torch.device) -> int:
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return zlib.crc32(state.numpy().tobytes())
