"""Learning-rate schedules that do not fit the run: by their stated length, or by what they did."""

import math
from typing import Any, NamedTuple

from torch.optim import lr_scheduler

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.observe.run import RunView

STEPS_TO_AN_EPOCH = 3  # with fewer, a count of steps cannot be told from a count of epochs
OVERRUN = 1.2  # a fifth past its end, a cosine is back at a tenth of the full rate
# A rate is next to nothing below these fractions of its peak. Decays by epoch go lower on purpose.
SPENT_BY_STEP, SPENT_BY_EPOCH = 0.01, 1e-4
_EACH_STEP = 'step it after each optimizer step (in Lightning, "interval": "step")'
_RUN_LENGTH = "give it the run's length: in Lightning, trainer.estimated_stepping_batches steps"


class Extent(NamedTuple):
    """The length of a run, as planned or as it was."""

    stepped: float  # how often the scheduler is stepped
    steps: float
    batches: float
    epochs: int

    @property
    def by_epoch(self) -> bool:
        return self.steps >= max(STEPS_TO_AN_EPOCH * self.stepped, 8)


class Schedule:
    """One scheduler, from before a checkpoint restores its state to the end of the run."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self._configured = _stated_length(scheduler)
        self._samples: list[tuple[int, float]] = []  # steps, and the rates at them

    @property
    def _stepped(self) -> int:
        return getattr(self.scheduler, "last_epoch", 0)

    def judge_plan(self, run: RunView) -> Finding | None:
        """Judge it as training starts: by its restored length, and by Lightning's plan."""
        self._began = self._stepped
        stated = _stated_length(self.scheduler)
        if stated and self._configured and stated != self._configured:
            message = f"the checkpoint restored {stated} in place of {self._configured.steps}."
            return self._finding(message, f"set {stated.key} again in on_train_start")
        if not run.trainer or not run.model.automatic_optimization:
            return None
        config = next(c for c in run.trainer.lr_scheduler_configs if c.scheduler is self.scheduler)
        steps, epochs = run.trainer.estimated_stepping_batches, run.trainer.max_epochs or -1
        stepped = (steps if config.interval == "step" else epochs) / config.frequency
        if not 0 < stepped < math.inf or steps == math.inf:
            return None
        return self._judge_length(Extent(stepped, steps, steps * run.accumulation, max(epochs, 1)))

    def sample(self, run: RunView) -> Finding | None:
        """Note the rate, and report a cosine that is past its end and so climbs back."""
        rate, stated = self._largest("lr"), _stated_length(self.scheduler)
        self._samples.append((run.steps, rate))
        if not stated or stated.key == "total_iters" or self._stepped <= OVERRUN * stated.steps:
            return None
        _, previous_rate = self._samples[max(len(self._samples) - 2, 0)]
        if math.isclose(rate, previous_rate):
            return None  # something else has taken over at the cosine's end
        message = f"it was stepped {self._stepped} times, past {stated}, so the rate climbs."
        return self._finding(message, f"set {stated.key} to the number of times that it is stepped")

    def judge_run(self, run: RunView) -> Finding | None:
        """Judge it by the rates that were sampled, once the run has ended."""
        if len(self._samples) < 3 or isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            return None
        steps = run.trainer.global_step if run.trainer else run.steps // len(run.optimizers)
        batches = steps * run.accumulation if run.trainer else run.batches
        extent = Extent(self._stepped, steps, batches, max(run.epoch, 1))
        rates = [rate for _, rate in self._samples]
        top, full = max(rates), self._largest("max_lr") or self._largest("initial_lr")
        late = max(rate for step, rate in self._samples if 2 * step >= self._samples[-1][0])
        if full and late <= top * (SPENT_BY_EPOCH if extent.by_epoch else SPENT_BY_STEP):
            message = "the rate was next to nothing for the whole second half of the run."
            fix = "give its length and decay in the unit in which it is stepped"
            return self._finding(message, fix)
        if run.stopped_early:  # the schedule was cut short, whatever its plan
            return None
        if self._stepped == self._began and len(set(rates)) == 1:
            if run.trainer and run.model.automatic_optimization:
                return None  # no epoch has ended
            return self._finding("it was never stepped.", "call its step() in the training loop")
        # A function, such as Noam's, may have peaked far below the rate that it multiplies.
        peaked = self._factor(2 * self._stepped + 2) <= self._factor(self._stepped + 1)
        if rates == sorted(rates) and rates[0] < top < full / 2 and not peaked:
            message = f"the run ended in its warm-up, at {top / full:.0%} of the full rate."
            return self._finding(message, _EACH_STEP if extent.by_epoch else "shorten the warm-up")
        for unit, count in (("steps", steps), ("batches", batches)):
            ends_there = self._factor(count) < SPENT_BY_STEP < self._factor(count // 2)
            if ends_there and self._stepped <= count / 2 and not _stated_length(self.scheduler):
                message = f"its function ends at the run's {count} {unit}, but it was stepped "
                message += f"{self._stepped} times."
                return self._finding(message, _EACH_STEP if extent.by_epoch else _RUN_LENGTH)
        return self._judge_length(extent, may_have_stopped=run.stopped_early is None)

    def _judge_length(self, extent: Extent, may_have_stopped: bool = False) -> Finding | None:
        """Report a schedule that states its length and is unfinished as the run ends."""
        stated = _stated_length(self.scheduler)
        if not stated or extent.stepped * OVERRUN >= stated.steps:
            return None
        near_end = extent.stepped > stated.steps / 2
        # A length may leave out each epoch's last, short batch.
        counts = extent.steps, extent.batches
        fits_run = any(abs(stated.steps - count) <= extent.epochs for count in counts)
        if extent.by_epoch and fits_run:
            message = f"{stated} is the run's length in steps, but it counts epochs."
            return self._finding(message, _EACH_STEP)
        message = f"it has {stated}, but the run steps it only {extent.stepped:g} times."
        # A few epochs of a longer plan are a trial run, and so may be a loop that a score ended.
        meant = not fits_run and (
            extent.by_epoch or may_have_stopped or extent.steps <= extent.epochs
        )
        return self._finding(message, _RUN_LENGTH, "note" if meant or near_end else "warning")

    def _largest(self, key: str) -> float:
        return max(float(group.get(key) or 0) for group in self.scheduler.optimizer.param_groups)

    def _factor(self, step: int) -> float:
        """The factor that a LambdaLR gives at this step. NaN for other schedulers, or on error."""
        try:
            return float(self.scheduler.lr_lambdas[0](step))
        except Exception:
            return math.nan

    def _finding(self, message: str, fix: str, severity: Severity = "warning") -> Finding:
        return finding("schedule-mismatch", severity, type(self.scheduler).__name__, message, fix)


class Length(NamedTuple):
    key: str
    steps: int

    def __str__(self) -> str:
        return f"{self.key}={self.steps}"


def _stated_length(scheduler: Any) -> Length | None:
    """The length that a scheduler was given, counted from the start of the run."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        last = _stated_length(scheduler._schedulers[-1])
        return last and Length(last.key, last.steps + max(scheduler._milestones, default=0))
    function = getattr(scheduler, "lr_lambdas", [None])[0]
    settings = vars(scheduler) | getattr(function, "keywords", {})  # transformers' are partials
    for key in ("T_max", "total_steps", "total_iters", "num_training_steps"):
        if type(settings.get(key)) is int:
            return Length(key, settings[key])
    return None
