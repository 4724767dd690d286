"""Checks that what stops, schedules and keeps checkpoints is steered by a sound score."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from heldout_callbacks import metric_names
from heldout_callbacks import monitors as say
from heldout_callbacks.accumulators import (
    Levels,
    carried_over,
    levels,
    levels_left,
    metrics_of,
    never_reset,
)
from heldout_callbacks.check import Check
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.lightning_state import Logged, logged
from heldout_callbacks.metric_names import Direction
from heldout_callbacks.monitors import Monitor, monitors, on_each_rank, scores
from heldout_callbacks.origins import Origin, Origins

_EARLY_PASSES = 4  # how a program logs is settled by then; later passes check only the values
_TREND = 6  # validations in a row that must disagree with a known score to show a direction


class SelectionCheck(Check):
    """Traces each monitored key to the loop, and the arithmetic, that produced it."""

    def __init__(self, allow: Iterable[str] = ()) -> None:
        super().__init__(allow)
        self._trace: Origins | None = None
        self._left: Levels = {}
        self._forget()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._forget()
        self._left = levels(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.enable_validation and not trainer.fast_dev_run:
            self._report(say.short_patience(trainer, monitor) for monitor in monitors(trainer))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The module's own on_train_epoch_end runs after the callbacks', so look back from here.
        if self._epochs <= _EARLY_PASSES:
            self._after_epoch(trainer, pl_module)
        self._epochs += 1

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._after_epoch(trainer, pl_module, last=True)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._passes += 1
        self._batches = 0
        self._before: Levels = {}
        self._after_one: Levels = {}

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int, loader: int = 0
    ) -> None:
        self._batches = max(self._batches, index + 1)
        if index == 0 and self._passes <= _EARLY_PASSES:
            self._before = levels(pl_module) | self._before if loader else levels(pl_module)
            if self._passes <= 2:
                self._start(trainer, Origins(pl_module, batch))

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        index: int,
        loader: int = 0,
    ) -> None:
        if index == 0 and self._passes <= _EARLY_PASSES:
            self._stop()
            self._after_one = levels(pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        unnamed = (metric_names.direction(monitor.key) is None for monitor in monitors(trainer))
        if self._passes <= 2 and any(unnamed):
            self._start(trainer, Origins(pl_module))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        steering = trainer.state.fn == "fit" and not trainer.sanity_checking
        active = monitors(trainer) if steering else []
        values = scores(trainer)
        if self._passes <= _EARLY_PASSES:
            # First, while no finding or failure can keep one rank from the others.
            ranks = on_each_rank(trainer, [values.get(m.key, math.nan) for m in active])
            entries = logged(trainer)
            own = [entry for entry in entries if entry.loop != "training"]
            for monitor, seen in zip(active, ranks, strict=True):
                if any(monitor.key in entry.keys for entry in own):
                    self._report([say.differs_between_ranks(monitor.key, seen)])
            monitored = {m.key: values[m.key] for m in active if m.key in values}
            if not trainer.sanity_checking:
                stage = "test" if trainer.testing else "validation"
                stocks = self._before, self._after_one, self._left
                self.reporter.report_all(carried_over(pl_module, *stocks, own, monitored, stage))
                self._report(self._batch_means(own, monitored))
                self._judge(trainer, active, entries, values)
            self._left = levels_left(pl_module, own)
        if active:
            self._history.append(values)
            self._report(self._judge_values(trainer, active, values))

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._stop()

    def _forget(self) -> None:
        self._stop()
        self._passes = self._epochs = 0
        self._origins: dict[str, Origin] = {}
        self._history: deque[dict[str, float]] = deque(maxlen=_TREND)
        self._undirected: set[str] = set()
        self._counts: dict[str, int] = {}

    def _start(self, trainer: Trainer, trace: Origins) -> None:
        self._stop()
        if trace.start(trainer):
            self._trace = trace

    def _stop(self) -> None:
        trace, self._trace = self._trace, None
        if trace:
            trace.stop()
            self._origins |= trace.logged
            with self.reporter.attempt("SelectionCheck"):
                if trace.failure:
                    raise trace.failure

    def _report(self, findings: Iterable[Finding | None]) -> None:
        for finding in filter(None, findings):
            self.reporter.report(finding)

    def _after_epoch(self, trainer: Trainer, module: LightningModule, last: bool = False) -> None:
        values = scores(trainer)
        active = monitors(trainer) + _stepped_by_hand(trainer, values)
        if self._epochs:
            self._judge(trainer, active, logged(trainer), values)
        for monitor in active if last and self._history else ():
            if monitor.key not in values and not _is_counter(monitor.key):
                message = f"{monitor.who} monitors a key that nothing logs, so it never acts."
                fix = f"monitor one of {', '.join(sorted(values)[:8])}"
                self._report([say.finding("monitor-missing", "warning", monitor.key, message, fix)])
        for name, metric in metrics_of(module).items():
            earlier, self._counts[name] = self._counts.get(name, 0), metric.update_count
            grew = 0 < earlier < metric.update_count - 1  # by more than once an epoch
            read = metric._computed is not None and metric.update_count >= trainer.global_step
            if grew and read and all(finding.where != name for finding in self.findings):
                self._report([never_reset(name, "training")])

    def _judge(
        self,
        trainer: Trainer,
        active: list[Monitor],
        entries: list[Logged],
        values: dict[str, float],
    ) -> None:
        for monitor in active:
            if monitor.key not in values or _is_counter(monitor.key):
                continue
            own = [entry for entry in entries if monitor.key in entry.keys]
            if not own:
                reason = f"{monitor.key} was not logged with self.log, so its source is unknown"
                self.reporter.skip("monitor-not-validation", reason)
            elif any(_scores_training(entry, monitor.key, entries, values) for entry in own):
                severity = _severity(trainer, monitor)
                self._report([say.not_from_validation(monitor.who, monitor.key, entries, severity)])
            better, evidence, severity = self._direction(monitor.key, own, values[monitor.key])
            if better is None:
                self._undirected.add(monitor.key)
                reason = f"nothing says which way {monitor.key} improves, but for its trend"
                self.reporter.skip("monitor-wrong-direction", reason)
            elif monitor.owner.mode not in (None, better):
                self._report(
                    [say.wrong_direction(monitor.who, monitor.key, better, evidence, severity)]
                )

    def _direction(
        self, key: str, own: list[Logged], value: float
    ) -> tuple[Direction | None, str, Severity]:
        for entry in own:
            if entry.metric is not None and (said := metric_names.declared_direction(entry.metric)):
                return said, f"it is a {type(entry.metric).__name__}", "error"
            origin = self._origins.get(entry.name)
            if origin and origin.direction:
                return origin.direction, f"it is {origin.label}", "warning"
        # Below zero, it may be a score that was negated under its old name.
        return None if value < 0 else metric_names.direction(key), "its name says so", "warning"

    def _judge_values(
        self, trainer: Trainer, active: list[Monitor], values: dict[str, float]
    ) -> Iterator[Finding]:
        for monitor in active:
            key = monitor.key
            if not math.isfinite(values.get(key, 0.0)):
                yield say.not_finite(key, values[key], trainer.current_epoch)
            elif key in self._undirected and (trend := self._trend(key)):
                for other in filter(metric_names.claims_validation, values):
                    good = metric_names.direction(other)
                    if good and good == self._trend(other) and monitor.owner.mode != trend:
                        evidence = f"it moved that way in {_TREND} validations as {other} improved"
                        yield say.wrong_direction(monitor.who, key, trend, evidence, "warning")

    def _trend(self, key: str) -> Direction | None:
        series = [values.get(key, math.nan) for values in self._history]
        if len(series) < _TREND:
            return None
        if all(a < b for a, b in pairwise(series)):
            return "max"
        return "min" if all(a > b for a, b in pairwise(series)) else None

    def _batch_means(self, entries: list[Logged], monitored: dict[str, float]) -> Iterator[Finding]:
        for entry in entries if self._batches > 1 else ():
            origin = self._origins.get(entry.name)
            traced = origin is not None and origin.averages is not None
            averages = origin.averages if origin and traced else metric_names.averages(entry.name)
            if averages or not entry.batch_mean:
                continue
            what = origin.label if origin and traced else entry.name
            # A loss is defined by the batch, whatever its form.
            steers = entry.keys & monitored.keys() and "loss" not in metric_names.words(entry.name)
            reported = entry.loop == "test" and origin is not None and origin.from_library
            yield say.finding(
                "batch-mean",
                "warning" if steers or reported else "note",
                entry.name,
                f"it is the mean over batches of {what}, which is not its value on the whole set.",
                "update a torchmetrics object in each step and log the object",
            )


def _is_counter(key: str) -> bool:
    """Monitoring the step is Lightning's idiom for keeping the latest checkpoints."""
    counts = {"step", "steps", "epoch", "iteration", "iter", "global"}
    words = set(metric_names.words(key)) - {"train", "trainer", "current", "num"}
    return bool(words) and words <= counts


def _scores_training(
    entry: Logged, key: str, entries: list[Logged], values: dict[str, float]
) -> bool:
    if entry.loop != "training" or entry.per_batch:
        return entry.loop == "training"
    # An epoch's hook in the training loop may pass on, or smooth, a validation score.
    twins = {
        e.loop
        for e in entries
        if e is not entry
        for k in e.keys - {key}
        if values.get(k) == values[key]
    }
    return "validation" not in twins and (
        "training" in twins or not metric_names.claims_validation(key)
    )


def _severity(trainer: Trainer, monitor: Monitor) -> Severity:
    """Watching training is no fault where it selects nothing, or there is nothing else to watch."""
    owner = monitor.owner
    spare = monitor.job == "keep" and owner is not trainer.checkpoint_callback
    fuse = getattr(owner, "divergence_threshold", None) is not None
    fuse = fuse or (getattr(owner, "patience", None) or 0) >= 1000
    validates = trainer.enable_validation and any(trainer.num_val_batches)
    return "warning" if validates and not spare and not fuse else "note"


def _stepped_by_hand(trainer: Trainer, values: dict[str, float]) -> list[Monitor]:
    """A plateau scheduler that the module steps itself: its best value tells which key it gets."""
    found = []
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, ReduceLROnPlateau) and not config.monitor:
            keys = [key for key, value in values.items() if value == config.scheduler.best]
            found += [Monitor("schedule", config.scheduler, key) for key in keys if len(keys) == 1]
    return found
