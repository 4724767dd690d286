"""Learning-rate schedules that do not fit the run: by their stated length, or by what they did."""

import math
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import lr_scheduler

from heldout_callbacks.findings import Finding

_EACH_STEP = 'return it with "interval": "step"'


class Schedule:
    """One scheduler, from before a checkpoint restores its state to the end of the fit."""

    def __init__(self, config: Any, automatic: bool) -> None:
        self.scheduler, self.interval = config.scheduler, config.interval
        self.automatic, self.by_epoch = automatic, automatic and config.interval == "epoch"
        self._configured = _lengths(self.scheduler)
        self._samples: list[tuple[int, float]] = []  # steps, and the rates at them

    def judge_plan(self, trainer: Trainer) -> Finding | None:
        """As training starts."""
        self._began = getattr(self.scheduler, "last_epoch", None)
        steps, epochs = trainer.estimated_stepping_batches, trainer.max_epochs or -1
        counts_epochs = self.by_epoch and steps >= max(3 * epochs, 8) and epochs > 0
        for key, length in _lengths(self.scheduler).items():
            if (wanted := self._configured.get(key, length)) != length:
                message = f"the checkpoint restored {key}={length} in place of {wanted}."
                return self._finding(message, f"set {key} again in on_train_start")
            # A length in steps may leave out each epoch's last, short batch.
            if counts_epochs and steps - epochs <= length <= steps + 1:
                message = f"{key}={length} is the run's length in steps, but it counts epochs."
                return self._finding(message, _EACH_STEP)
            # One cycle is meant to span the run. Any other length may be part of a longer plan.
            batches = steps * trainer.accumulate_grad_batches
            spans_run = key == "total_steps" or abs(length - batches) <= max(epochs, 1)
            if self.automatic and self.interval == "step" and spans_run and 0 < steps <= length / 2:
                message = f"{key}={length}, but the run takes only {steps} optimizer steps."
                return self._finding(message, "use trainer.estimated_stepping_batches")
        return None

    def sample(self, step: int) -> Finding | None:
        """Notes the rate. A cosine does not stop at its end, but climbs back."""
        rate = self._largest("lr")
        self._samples.append((step, rate))
        length = _lengths(self.scheduler).get("T_max", math.inf)
        stepped = getattr(self.scheduler, "last_epoch", 0)
        # Only a rate that still moves: something else may have taken over at the cosine's end.
        if stepped <= 1.2 * length or math.isclose(rate, self._samples[-2:][0][1]):
            return None
        message = f"it was stepped {stepped} times, past T_max={length}, so the rate climbs back."
        return self._finding(message, f"set T_max to the run's length in {self.interval}s")

    def judge_run(self, trainer: Trainer) -> Finding | None:
        """When the fit has ended."""
        if len(self._samples) < 3 or isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            return None
        steps, rates = map(list, zip(*self._samples, strict=True))
        top, full = max(rates), self._largest("max_lr") or self._largest("initial_lr")
        late = [rate for step, rate in self._samples if 2 * step >= steps[0] + steps[-1]]
        if full and max(late) <= top * (1e-4 if self.by_epoch else 0.01):
            message = "the rate was next to nothing for the whole second half of the run."
            return self._finding(message, f"give its length and decay in {self.interval}s")
        if trainer.should_stop:  # the schedule was cut short, whatever its plan
            return None
        stepped = getattr(self.scheduler, "last_epoch", 0)
        if not self.automatic and stepped == self._began and len(set(rates)) == 1:
            fix = "under manual optimization, call self.lr_schedulers().step() yourself"
            return self._finding("it was never stepped.", fix)
        # A function, such as Noam's, may have peaked far below the rate that it multiplies.
        peaked = self._factor(2 * stepped + 2) <= self._factor(stepped + 1)
        if rates == sorted(rates) and rates[0] < top < full / 2 and not peaked:
            message = f"the run ended in its warm-up, at {top / full:.0%} of the full rate."
            return self._finding(message, _EACH_STEP if self.by_epoch else "shorten the warm-up")
        end = trainer.global_step
        ends_there = self._factor(end) < 0.01 and self._factor(end // 2) > 0.25
        if self.by_epoch and end >= 3 * trainer.current_epoch and ends_there:
            message = "its function ends at the run's length in steps, but it counts epochs."
            return self._finding(message, _EACH_STEP)
        return None

    def _largest(self, key: str) -> float:
        return max(float(group.get(key) or 0) for group in self.scheduler.optimizer.param_groups)

    def _factor(self, step: int) -> float:
        """What the scheduler's function gives, or NaN if it has none or that ends earlier."""
        try:
            return float(self.scheduler.lr_lambdas[0](step))
        except Exception:
            return math.nan

    def _finding(self, message: str, fix: str) -> Finding:
        name = type(self.scheduler).__name__
        return Finding("schedule-mismatch", "training", "warning", name, message, fix)


def _lengths(scheduler: Any) -> dict[str, int]:
    """The lengths that a scheduler states, counted from the start of the run."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        start = max(scheduler._milestones, default=0)
        return {key: start + n for key, n in _lengths(scheduler._schedulers[-1]).items()}
    keys = ("T_max", "total_steps", "total_iters")
    return {key: n for key in keys if type(n := getattr(scheduler, key, None)) is int}
