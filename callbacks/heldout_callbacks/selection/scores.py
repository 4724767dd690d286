"""Checks what a logged score means: which way it improves, and whether its batches average."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from heldout_callbacks._internal.check import EARLY_PASSES, Check
from heldout_callbacks._internal.lightning_state import Logged, logged
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.selection import metric_names
from heldout_callbacks.selection.metric_names import Direction
from heldout_callbacks.selection.monitors import (
    Monitor,
    finding,
    is_selecting,
    monitors,
    scores,
    wrong_direction,
)
from heldout_callbacks.selection.origins import Origin, Origins

_TRACED_PASSES = 2
_TREND = 6  # validations in a row that must move with a known score to show a direction


class ScoreCheck(Check, tests_too=True):
    def __init__(self, allow: Iterable[str] = ()) -> None:
        super().__init__(allow)
        self._trace: Origins | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._passes = self._epochs = 0
        self._origins: dict[str | int, Origin] = {}
        self._listed: dict[tuple[str, Any], Origin] = {}  # what steps leave in the module's lists
        self._history: deque[dict[str, float]] = deque(maxlen=_TREND)
        self._undirected: list[Monitor] = []

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._passes += 1
        self._several_batches = False
        self._list_means: list[tuple[float, Origin]] = []

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int, loader: int = 0
    ) -> None:
        self._several_batches |= index > 0
        if index == 0 and self._passes <= _TRACED_PASSES:
            self._start(trainer, Origins(pl_module, batch))

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any
    ) -> None:
        if trace := self._trace:
            self._stop()
            for place, values in _lists(pl_module):
                if (origin := trace.of(values[-1])) and origin.averages is False:
                    self._listed[place] = origin

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for place, values in _lists(pl_module) if self._listed else ():
            if place in self._listed:
                mean = sum(map(float, values)) / len(values)
                self._list_means.append((mean, self._listed[place]))
        if self._passes <= _TRACED_PASSES and trainer.state.fn == "fit":
            unnamed = [m for m in monitors(trainer) if not metric_names.direction(m.key)]
            if unnamed:
                self._start(trainer, Origins(pl_module))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        active = monitors(trainer) if is_selecting(trainer) else []
        if self._passes <= EARLY_PASSES and not trainer.sanity_checking:
            if self._several_batches:
                self.reporter.report_each(self._batch_means(trainer, active))
            self.reporter.report_each(self._judge_directions(trainer, active))
        if active and self._undirected:
            self._history.append(scores(trainer))
            self.reporter.report_each(self._judge_trends())

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if 0 < self._epochs <= EARLY_PASSES:  # for keys that are logged as an epoch ends
            self.reporter.report_each(self._judge_directions(trainer, monitors(trainer)))
        self._epochs += 1

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._stop()

    def _start(self, trainer: Trainer, trace: Origins) -> None:
        self._stop()
        if trace.start(trainer):
            self._trace = trace
        elif not self._origins:
            reason = "compiled code or a profiler hides how scores are made, so only names are read"
            self.reporter.skip("batch-mean", reason)

    def _stop(self) -> None:
        trace, self._trace = self._trace, None
        if trace:
            trace.stop()
            self._origins |= trace.logged
            with self.reporter.attempt("ScoreCheck"):
                if trace.failure:
                    raise trace.failure

    def _judge_directions(self, trainer: Trainer, active: list[Monitor]) -> Iterator[Finding]:
        entries, values = logged(trainer), scores(trainer)
        for monitor in (monitor for monitor in active if monitor.key in values):
            key = monitor.key
            own = [entry for entry in entries if key in entry.keys]
            better, evidence, severity = self._direction(key, own, values[key])
            if better is None and monitor not in self._undirected:
                self._undirected.append(monitor)
                reason = f"nothing but a long trend can show which way {key} improves"
                self.reporter.skip("monitor-wrong-direction", reason)
            elif better and monitor.owner.mode not in (None, better):
                yield wrong_direction(monitor.who, key, better, evidence, severity)

    def _direction(
        self, key: str, own: list[Logged], value: float
    ) -> tuple[Direction | None, str, Severity]:
        for entry in own:
            if entry.metric is not None and (said := metric_names.declared_direction(entry.metric)):
                return said, f"it is a {type(entry.metric).__name__}", "error"
            origin = self._origins.get(id(entry.metric)) or self._origins.get(entry.name)
            if origin and origin.direction:
                return origin.direction, f"it is {origin.label}", "warning"
        # Below zero, it may be a score that was negated under its old name.
        return None if value < 0 else metric_names.direction(key), "its name says so", "warning"

    def _judge_trends(self) -> Iterator[Finding]:
        known = filter(metric_names.claims_validation, self._history[-1])
        improving = [k for k in known if (t := self._trend(k)) and t == metric_names.direction(k)]
        for monitor in self._undirected if improving else ():
            trend = self._trend(monitor.key)
            if trend and trend != monitor.owner.mode and monitor.key not in improving:
                evidence = f"it moved that way in {_TREND} validations as {improving[0]} improved"
                yield wrong_direction(monitor.who, monitor.key, trend, evidence, "warning")

    def _trend(self, key: str) -> Direction | None:
        series = [values.get(key, math.nan) for values in self._history]
        if len(series) < _TREND:
            return None
        if all(a < b for a, b in pairwise(series)):
            return "max"
        return "min" if all(a > b for a, b in pairwise(series)) else None

    def _averaged_over_batches(self, entry: Logged, values: dict[str, float]) -> Origin | None:
        if entry.metric is not None:
            return self._origins.get(id(entry.metric))
        if entry.batch_mean:
            origin = self._origins.get(entry.name)
            if origin is None or origin.averages is None:
                return Origin(entry.name, averages=metric_names.averages(entry.name))
            return origin
        value = values.get(entry.name, math.nan)
        return next((o for mean, o in self._list_means if mean and abs(mean - value) < 1e-6), None)

    def _batch_means(self, trainer: Trainer, active: list[Monitor]) -> Iterator[Finding]:
        values = scores(trainer)
        for entry in logged(trainer):
            origin = self._averaged_over_batches(entry, values)
            if origin is None or origin.averages is not False or entry.loop == "training":
                continue
            # A loss is defined by the batch, whatever its form.
            steers = any(monitor.key in entry.keys for monitor in active)
            steers = steers and "loss" not in metric_names.words(entry.name)
            yield finding(
                "batch-mean",
                "warning" if steers or (entry.loop == "test" and origin.from_library) else "note",
                entry.name,
                f"it is the mean over batches of {origin.label}, which is not its value on the "
                "whole set.",
                "update a torchmetrics object in each step and log the object",
            )


def _lists(module: LightningModule) -> Iterator[tuple[tuple[str, Any], list[Any]]]:
    """The module's lists of numbers, and each column of its lists of dicts."""
    for name, items in vars(module).items():
        if type(items) is list and items:
            columns = {None: items}
            if all(type(item) is dict for item in items):
                columns = {key: [item[key] for item in items if key in item] for key in items[-1]}
            for key, values in columns.items():
                if isinstance(values[-1], float) or getattr(values[-1], "shape", None) == ():
                    yield (name, key), values
