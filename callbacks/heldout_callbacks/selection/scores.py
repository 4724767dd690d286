"""Checks what a logged score means: which way it improves, and whether it covers every row."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torchmetrics import MeanMetric

from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.leakage.coverage import is_shuffled, rows_in
from heldout_callbacks.observe.batches import batch_rows
from heldout_callbacks.observe.check import EARLY_PASSES, Check
from heldout_callbacks.observe.lightning_state import Logged, debug_option, logged
from heldout_callbacks.observe.loaders import each_loader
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
from heldout_callbacks.selection.origins import Form, Origins, Sense

_TRACED_PASSES = 2
_TREND = 6  # validations in a row that must move with a known score to show a direction


class ScoreCheck(Check, tests_too=True):
    validation_checks = ("monitor-wrong-direction", "batch-mean", "monitor-partial")

    def _reset(self) -> None:
        self._trace: Origins | None = None
        self._passes = self._epochs = self._batches = 0
        self._senses: dict[str, Sense] = {}
        self._unaveraged: dict[str, str] = {}  # the names of scores that do not average, and why
        self._partial: dict[str, str] = {}  # the keys that cover a part of the rows, and which
        self._opaque: set[str] = set()  # the keys whose values were computed outside torch
        self._first: dict[str, float] = {}
        self._history: deque[dict[str, float]] = deque(maxlen=_TREND)
        self._undecided: list[Monitor] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._reset()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._passes, self._batches = self._passes + 1, 0
        self._trace = Origins(pl_module) if self._passes <= _TRACED_PASSES else None

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int, loader: int = 0
    ) -> None:
        self._batches = max(self._batches, index + 1)
        if not (trace := self._trace):
            return
        last = is_selecting(trainer) and list(trainer.num_val_batches) == [index + 1] != [1]
        if last:
            trace.begin_last_batch(batch)
        if index == 0 or last:
            trace.rows = batch_rows(batch)
            if not trace.start(trainer, batch, index) and self._passes == 1:
                reason = "compiled code hides how scores are made"
                self.reporter.skip("batch-mean", reason)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any
    ) -> None:
        if self._trace and self._trace.is_listening:
            self._trace.finish()
            if args[2] == 0:
                self._read(self._trace, [e for e in _evaluated(trainer) if e.per_batch])

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The module's own hook comes next, and may make its scores of what the steps have left.
        if not self._trace or trainer.sanity_checking:
            return
        self._trace.begin_epoch_end()
        self._trace.start(trainer)
        stepwise = (e for e in _evaluated(trainer) if e.per_batch and e.metric is None)
        for entry in stepwise if len(trainer.num_val_batches) == 1 else ():
            if 0 < 2 * entry.times <= self._batches:
                part = f"{entry.times} of the {self._batches} validation batches"
                self._partial |= dict.fromkeys(entry.keys, part)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trace, self._trace = self._trace, None
        if trace and trace.is_listening:
            trace.finish()
            self._read(trace, [entry for entry in _evaluated(trainer) if not entry.per_batch])
        if self._passes <= EARLY_PASSES:
            self._first = scores(trainer) | self._first
        if trainer.sanity_checking:
            return
        active = monitors(trainer) if is_selecting(trainer) else []
        if self._passes <= EARLY_PASSES:
            self.reporter.report_each(self._judge_coverage(trainer, active))
            self.reporter.report_each(self._judge_directions(trainer, active))
        if active and self._undecided:
            self._history.append(scores(trainer))
            self.reporter.report_each(self._judge_trends())

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if 0 < self._epochs <= EARLY_PASSES:  # for keys that are logged as an epoch ends
            self._first = scores(trainer) | self._first
            self.reporter.report_each(self._judge_directions(trainer, monitors(trainer)))
        self._epochs += 1

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._history.append(scores(trainer))
        self.reporter.report_each(self._judge_trends())
        for monitor in self._undecided:
            if named := metric_names.direction(monitor.key):
                evidence = "so its name suggests, though its values have not shown it"
                self.reporter.report(
                    wrong_direction(monitor.who, monitor.key, named, evidence, "note")
                )
            elif not self._trend(monitor.key):
                reason = f"nothing showed which way {monitor.key} improves"
                self.reporter.skip("monitor-wrong-direction", reason)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._trace:
            self._trace.stop()

    def _read(self, trace: Origins, entries: list[Logged]) -> None:
        for entry in entries:
            value = entry.metric.mean_value if type(entry.metric) is MeanMetric else entry.value
            if value is None:
                continue
            if sense := trace.senses.get(value):
                self._senses[entry.name] = sense
            if not entry.per_batch and trace.latest.get(value):
                self._partial |= dict.fromkeys(entry.keys, "the last validation batch alone")
            elif why := _why_unaveraged(entry, trace, value, sense):
                self._unaveraged[entry.name] = why
            elif entry.batch_mean and trace.exported and trace.forms.get(value) is None:
                self._opaque |= entry.keys

    def _judge_coverage(self, trainer: Trainer, active: list[Monitor]) -> Iterator[Finding]:
        for monitor in active:
            if part := self._partial.get(monitor.key):
                message = f"{monitor.who} monitors a value that covers {part}."
                fix = "log it in every validation_step, and let Lightning take the mean"
                yield finding("monitor-partial", "warning", monitor.key, message, fix)
            elif limited := _limited(trainer, monitor):
                yield limited
            if monitor.key in self._opaque and self._batches > 1:
                self.reporter.skip("batch-mean", f"{monitor.key} is computed outside torch")
        for entry in _evaluated(trainer) if self._batches > 1 else ():
            if why := self._unaveraged.get(entry.name):
                # A loss is defined by the batch, whatever its form.
                reported = entry.loop == "test" or any(m.key in entry.keys for m in active)
                matters = reported and "loss" not in metric_names.words(entry.name)
                message = f"it is a mean over batches of {why}, which is not its value on all rows."
                fix = "update a torchmetrics object in each step and log the object"
                severity: Severity = "warning" if matters else "note"
                yield finding("batch-mean", severity, entry.name, message, fix)

    def _judge_directions(self, trainer: Trainer, active: list[Monitor]) -> Iterator[Finding]:
        entries, values = logged(trainer), scores(trainer)
        for monitor in active:
            key, mode = monitor.key, monitor.owner.mode
            if key not in values or mode is None or monitor in self._undecided:
                continue
            better, evidence, severity = self._direction([e for e in entries if key in e.keys])
            if better and better != mode:
                yield wrong_direction(monitor.who, key, better, evidence, severity)
            elif not better and metric_names.direction(key) != mode:
                self._undecided.append(monitor)

    def _direction(self, own: list[Logged]) -> tuple[Direction | None, str, Severity]:
        for entry in own:
            if entry.metric is not None and (said := metric_names.declared_direction(entry.metric)):
                return said, f"it is a {type(entry.metric).__name__}", "error"
            if (sense := self._senses.get(entry.name)) and sense.better:
                return sense.better, f"it is {sense.label}", "warning"
        return None, "", "note"

    def _judge_trends(self) -> Iterator[Finding]:
        """A name needs only to be borne out by training. A key that says nothing needs a trend."""
        now = self._history[-1]
        known = filter(metric_names.claims_validation, now)
        improving = [k for k in known if (t := self._trend(k)) and t == metric_names.direction(k)]
        for monitor in list(self._undecided):
            key = monitor.key
            first, value = self._first.get(key, math.nan), now.get(key, math.nan)
            named, better = metric_names.direction(key), self._trend(key) if improving else None
            # Below zero, it may be a score that was negated under its old name.
            borne_out = value > first if named == "max" else value < first
            if named and borne_out and min(first, value) >= 0:
                better = named
                evidence = f"its name suggests so, and it went from {first:.3g} to {value:.3g}"
            elif better:
                evidence = f"it moved that way in {_TREND} validations as {improving[0]} improved"
            else:
                continue
            self._undecided.remove(monitor)
            if better != monitor.owner.mode:
                yield wrong_direction(monitor.who, key, better, evidence, "warning")

    def _trend(self, key: str) -> Direction | None:
        series = [values.get(key, math.nan) for values in self._history]
        if len(series) < _TREND:
            return None
        if all(a < b for a, b in pairwise(series)):
            return "max"
        return "min" if all(a > b for a, b in pairwise(series)) else None


def _evaluated(trainer: Trainer) -> list[Logged]:
    return [entry for entry in logged(trainer) if entry.loop != "training"]


def _limited(trainer: Trainer, monitor: Monitor) -> Finding | None:
    loader, batches = each_loader(trainer.val_dataloaders)[0], trainer.num_val_batches[0]
    if not rows_in(loader) or batches >= len(loader) or debug_option(trainer):
        return None
    message = f"{monitor.who} monitors {batches} of the {len(loader)} validation batches"
    if is_shuffled(loader):
        message += ", and other rows each time, so its scores cannot be compared."
        return finding("monitor-partial", "warning", monitor.key, message, "turn off shuffle")
    return finding("monitor-partial", "note", monitor.key, f"{message}.", "")


def _why_unaveraged(entry: Logged, trace: Origins, value: Any, sense: Sense | None) -> str | None:
    """What a batch's value is, if the mean of such values is not the value on all rows."""
    if entry.per_batch and not entry.batch_mean and entry.metric is None:
        return None
    form = trace.forms.get(value)
    names = f"{entry.name} {sense.label if sense else ''}"
    words, named = set(metric_names.words(names)), not metric_names.averages(names)
    if form == Form.NONLINEAR:
        return "a nonlinear function of the batch's totals"
    # Accuracy over the labelled rows has the form of a ratio, and averages well enough.
    ratio = form == Form.RATIO and not words & {"acc", "accuracy"}
    if ratio or (form == Form.PER_LABEL and named):
        return "a ratio of the batch's totals"
    if form is None and named and trace.exported and entry.per_batch:
        # Micro F1 is a count of rows over the number of rows, as accuracy is.
        hits = float(value)
        if not words & {"f1", "precision", "recall"} or abs(hits - round(hits)) > 1e-3:
            return "what its name suggests is a score of the whole batch"
    return None
