"""Learning-rate schedules that do not fit the run: by their stated length, or by what they did."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import lr_scheduler

from heldout_callbacks.findings import Finding

_LENGTHS = ("T_max", "total_steps", "total_iters")


def lengths(trainer: Trainer) -> list[dict[str, int]]:
    """The lengths that each scheduler states, those of its parts added up."""
    return [_lengths(config.scheduler) for config in trainer.lr_scheduler_configs]


def _lengths(scheduler: Any) -> dict[str, int]:
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        start = scheduler._milestones[-1] if scheduler._milestones else 0
        return {key: start + n for key, n in _lengths(scheduler._schedulers[-1]).items()}
    return {key: n for key in _LENGTHS if type(n := getattr(scheduler, key, None)) is int}


def judge_plan(trainer: Trainer, configured: list[dict[str, int]]) -> Iterator[Finding]:
    """As training starts. `configured` holds the lengths from before a checkpoint was restored."""
    steps, epochs = trainer.estimated_stepping_batches, trainer.max_epochs or -1
    for config, wanted, stated in zip(
        trainer.lr_scheduler_configs, configured, lengths(trainer), strict=False
    ):
        by_epoch = _by_epoch(trainer, config)
        for key, length in stated.items():
            if wanted.get(key, length) != length:
                message = f"the checkpoint restored {key}={length} in place of {wanted[key]}."
                fix = f"set the scheduler's {key} again in on_train_start, or load only the weights"
                yield _finding(config, message, fix)
            elif (
                by_epoch and 8 <= steps - epochs <= length <= steps + 1 and steps >= 3 * epochs > 0
            ):
                message = (
                    f"{key}={length} is the run's number of steps, but it is stepped once an epoch."
                )
                yield _finding(config, message, _EACH_STEP)


_EACH_STEP = 'return it with "interval": "step"'


class Rates:
    """The rates that one scheduler's optimizer ran at, sampled through the fit."""

    def __init__(self, config: Any) -> None:
        self.config, self.scheduler = config, config.scheduler
        self.began = getattr(self.scheduler, "last_epoch", None)
        self.samples: list[tuple[int, float]] = []
        groups = self.scheduler.optimizer.param_groups
        self.peak = max(float(g.get("max_lr") or g.get("initial_lr") or 0) for g in groups)

    def sample(self, step: int) -> None:
        rate = max(float(group["lr"] or 0) for group in self.scheduler.optimizer.param_groups)
        self.samples.append((step, rate))

    def overrun(self) -> Finding | None:
        """A cosine does not stop at its end: it climbs back."""
        length = _lengths(self.scheduler).get("T_max")
        if not length or len(self.samples) < 2:
            return None
        (_, before), (_, rate) = self.samples[-2:]
        if self.scheduler.last_epoch <= 1.2 * length + 1 or abs(rate - before) < 1e-3 * self.peak:
            return None
        message = (
            f"it has been stepped {self.scheduler.last_epoch} times, past its T_max={length}, "
        )
        message += "so the rate climbs back up."
        fix = f"set T_max to the run's length in {self.config.interval}s, or change the interval"
        return _finding(self.config, message, fix)

    def judge_run(self, trainer: Trainer) -> Finding | None:
        """When the fit has ended."""
        config, rates = self.config, [rate for _, rate in self.samples]
        if (
            len(rates) < 3
            or not self.peak
            or isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
        ):
            return None
        (first, _), (last, _) = self.samples[0], self.samples[-1]
        top, by_epoch = max(rates), _by_epoch(trainer, config)
        alive = max(
            step for step, rate in self.samples if rate >= top * (1e-4 if by_epoch else 0.01)
        )
        dead = next((step for step, _ in self.samples if step > alive), last)
        if not top or last - dead >= (last - first) / 2 > 0:
            message = (
                f"the rate was next to nothing from step {dead if top else first} to step {last}."
            )
            fix = f"its interval is {config.interval!r}: give its length and decay in that unit"
            return _finding(config, message, fix)
        if trainer.should_stop:  # the schedule was cut short, whatever its plan
            return None
        unmoved = self.began is not None and self.scheduler.last_epoch == self.began
        if unmoved and len(set(rates)) == 1 and not trainer.lightning_module.automatic_optimization:
            fix = "under manual optimization, call self.lr_schedulers().step() yourself"
            return _finding(config, "it was never stepped.", fix)
        if rates == sorted(rates) and rates[0] < top < self.peak / 2 and not self._has_peaked():
            message = f"the run ended in its warm-up, at {top / self.peak:.0%} of the full rate."
            return _finding(config, message, _EACH_STEP if by_epoch else "shorten the warm-up")
        if by_epoch and last >= 3 * trainer.current_epoch and self._ends_at(last + 1):
            message = (
                "its function ends at the run's number of steps, but it is stepped once an epoch."
            )
            return _finding(config, message, _EACH_STEP)
        return None

    def _factor(self, step: int) -> float | None:
        functions = getattr(self.scheduler, "lr_lambdas", None)
        return (
            float(functions[0](step))
            if isinstance(self.scheduler, lr_scheduler.LambdaLR) and functions
            else None
        )

    def _has_peaked(self) -> bool:
        """A function, such as Noam's, may peak far below the rate that it multiplies."""
        now, later = (self._factor(n * (self.scheduler.last_epoch + 1)) for n in (1, 2))
        return now is not None and later is not None and later <= now

    def _ends_at(self, steps: int) -> bool:
        half, end = self._factor(steps // 2), self._factor(steps)
        return half is not None and end is not None and end < 0.01 and half > 0.25


def _by_epoch(trainer: Trainer, config: Any) -> bool:
    return config.interval == "epoch" and trainer.lightning_module.automatic_optimization


def _finding(config: Any, message: str, fix: str) -> Finding:
    return Finding(
        "schedule-mismatch", "training", "warning", type(config.scheduler).__name__, message, fix
    )
