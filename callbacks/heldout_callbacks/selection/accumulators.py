"""Checks that whatever collects scores over a pass is empty when the pass begins."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torchmetrics import MaxMetric, Metric, MinMetric, SumMetric
from torchmetrics.metric import CompositionalMetric
from torchmetrics.wrappers import Running

from heldout_callbacks.findings import Finding
from heldout_callbacks.observe.batches import batch_rows
from heldout_callbacks.observe.check import EARLY_PASSES, Check
from heldout_callbacks.observe.lightning_state import Logged, logged
from heldout_callbacks.observe.tensors import plain_name
from heldout_callbacks.selection.monitors import finding, is_selecting, monitors

Levels = dict[str, float]
_SPAN_THE_RUN = (MaxMetric, MinMetric, SumMetric, Running)


class AccumulatorCheck(Check, tests_too=True):
    """What was carried over is a fault only if it is then read."""

    validation_checks = ("metric-shared", "metric-not-reset")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._passes = self._epochs = 0
        self._left = levels(pl_module)
        self._at_epoch_start: dict[str, int] = {}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._passes += 1
        self._carried: Levels = {}

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int, loader: int = 0
    ) -> None:
        self._before = None
        if index == loader == 0 and self._passes <= EARLY_PASSES:
            self._before = levels(pl_module)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any
    ) -> None:
        if self._before:
            now = levels(pl_module)
            self._filled = [k for k, level in now.items() if level > self._before.get(k, 0)]
            self._carried = {k: n for k, n in self._before.items() if 0 < n < now.get(k, 0)}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._passes <= EARLY_PASSES:
            entries = [entry for entry in logged(trainer) if entry.loop != "training"]
            if not trainer.sanity_checking:
                self.reporter.report_merged(self._judge(trainer, pl_module, entries))
            self._left = levels_left(pl_module, entries)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epochs += 1
        for name, metric in _metrics(pl_module).items() if self._epochs <= EARLY_PASSES else ():
            earlier, count = self._at_epoch_start.get(name, 0), metric.update_count
            self._at_epoch_start[name] = count
            grew = 0 < earlier < count - 1 and count >= trainer.global_step  # with every step
            if grew and _was_computed(metric) and all(f.where != name for f in self.findings):
                self.reporter.report(_never_reset(name, "training"))

    def _judge(
        self, trainer: Trainer, module: LightningModule, entries: list[Logged]
    ) -> Iterator[Finding]:
        stage = "test" if trainer.testing else "validation"
        metrics = _metrics(module)
        in_training = [entry for entry in logged(trainer) if entry.loop == "training"]
        for name, level in self._carried.items():
            if not self._is_read(name, metrics.get(name), trainer, entries):
                continue
            if level > self._left.get(name, 0):
                yield _shared(
                    name, f"training also feeds it, so the {stage} score includes its rows"
                )
            else:
                yield _never_reset(name, stage)
        for name, metric in metrics.items():
            own = [entry for entry in entries if entry.metric is metric]
            if own and any(entry.metric is metric for entry in in_training):
                yield _shared(
                    name, "training logs it too, so one stage's score has the other's rows"
                )
            if len({entry.keys for entry in own}) > len({entry.name for entry in own}):
                yield _shared(name, "several loaders feed it, so their scores are mixed")

    def _is_read(
        self, name: str, metric: Metric | None, trainer: Trainer, entries: list[Logged]
    ) -> bool:
        at_end = {key for entry in entries if not entry.per_batch for key in entry.keys}
        if metric is not None:  # one that only scores single batches may hold what it likes
            emptied = bool(at_end) and metric.update_count == 0
            return emptied or _was_computed(metric) or any(e.metric is metric for e in entries)
        steering = at_end & {m.key for m in monitors(trainer) if is_selecting(trainer)}
        steering -= {key for entry in entries if entry.metric is not None for key in entry.keys}
        # Beside something that is cleared, a list that grows is a history.
        now, lists = levels(trainer.lightning_module), _lists(trainer.lightning_module)
        if not steering or not all(now.get(other) for other in self._filled):
            return False
        # One counter counts steps. A score takes two: a sum, and what it is divided by.
        return name in lists or len(self._carried.keys() - lists.keys()) > 1


def levels(module: LightningModule) -> Levels:
    """How much each metric object, list of outputs and counter on the module holds."""
    found: Levels = {name: metric.update_count for name, metric in _metrics(module).items()}
    found |= {name: len(outputs) for name, outputs in _lists(module).items()}
    for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
        if isinstance(value, int | float) and not isinstance(value, bool):
            found[name] = value
        elif (
            type(value) is Tensor and value.ndim == 0 and not (value.is_complex() or value.is_meta)
        ):
            found[name] = value.item()
    return found


def levels_left(module: LightningModule, entries: list[Logged]) -> Levels:
    """The levels once a pass has ended, when Lightning resets the metric objects it logged."""
    parts = {id(part) for e in entries if e.metric is not None for part in e.metric.modules()}
    reset = [name for name, metric in _metrics(module).items() if id(metric) in parts]
    return levels(module) | dict.fromkeys(reset, 0)


def _in_dicts(module: LightningModule) -> list[tuple[str, Any]]:
    return [
        (f"{name}.{key}", item)
        for name, value in vars(module).items()
        if type(value) in (dict, defaultdict) and name != "_modules"
        for key, item in islice(value.items(), 32)
    ]


def _lists(module: LightningModule) -> dict[str, list[Any]]:
    return {
        name: value
        for name, value in (*vars(module).items(), *_in_dicts(module))
        if isinstance(value, list) and (not value or _is_output(value[-1]))
    }


def _metrics(module: LightningModule) -> dict[str, Metric]:
    found: dict[str, Metric] = {}
    exempt: set[int] = set()
    for name, metric in (*module.named_modules(), *_in_dicts(module)):
        if isinstance(metric, _SPAN_THE_RUN):
            exempt.update(map(id, metric.modules()))
        elif isinstance(metric, CompositionalMetric):
            continue  # `a + b` holds nothing but its parts
        elif isinstance(metric, Metric) and id(metric) not in exempt:
            found[plain_name(name)] = metric
    return found


def _was_computed(metric: Metric) -> bool:
    return metric._computed is not None  # scoring one batch leaves this cache empty


def _is_output(item: object) -> bool:
    return isinstance(item, Tensor | np.ndarray | Number | dict) or batch_rows(item) > 0


def _shared(name: str, reason: str) -> Finding:
    fix = "give each stage and loader an object of its own, as with metric.clone()"
    return finding("metric-shared", "warning", name, f"{reason}.", fix)


def _never_reset(name: str, stage: str) -> Finding:
    message = f"it is not emptied between passes, so the {stage} score includes earlier ones."
    fix = "reset or clear it at each epoch's end; Lightning resets a metric object that is logged"
    return finding("metric-not-reset", "warning", name, message, fix)
