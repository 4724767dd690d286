"""Run a module's scoring steps outside Lightning's loop, and leave the module as it was."""

import copy
import inspect
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor, nn
from torchmetrics import Metric

from heldout import _lightning
from heldout.scoring.gathered import Gathered


def score_name(key: str, split: str = "val") -> str:
    """`val/loss` or `val_loss` as `loss`."""
    return re.sub(rf"^{split}[/_]", "", key)


class StandIn:
    """A copy of a module that shares its networks, but has its own metrics, lists and log.

    Args:
        module: In eval mode, and attached to a Trainer.
        stage: "validation" or "test", which names the step and the hooks that are called.
        hooks: Whether to call the module's hooks around its step. They may write files.
        loader: The index of the loader that the batches come from. None if it is the only one.
    """

    def __init__(
        self, module: LightningModule, stage: str, hooks: bool, loader: int | None
    ) -> None:
        self.module, self.stage, self.hooks = module, stage, hooks
        self.gathered = Gathered(module)
        self.log = Log("" if loader is None else f"/dataloader_idx_{loader}")
        self.loader = () if loader is None else (loader,)
        self.copy = _copy_of(module, self.log, reset=True)
        self.batches = 0
        self.step = getattr(self.copy, f"{stage}_step")
        # As in Lightning, a step is given only the indices that it asks for.
        self.arguments = len(inspect.signature(self.step).parameters)
        self._hook(self.copy, "start")
        self._hook(self.copy, "epoch_start")

    def run(self, batches: Iterable[Any]) -> None:
        """Step through these batches, after those of any earlier call."""
        plugin = self.module.trainer.precision_plugin
        for loaded in batches:
            self.log.batch = batch = _lightning.batch_as_stepped(self.module, loaded)
            self._hook(self.copy, "batch_start", batch, self.batches, *self.loader)
            with plugin.val_step_context():
                returned = self.step(*(batch, self.batches, *self.loader)[: self.arguments])
                self.gathered.add(returned, batch)
            self._hook(self.copy, "batch_end", returned, batch, self.batches, *self.loader)
            self.batches += 1
        self.log.batch = None

    def scores(self) -> dict[str, float]:
        """What the module logs, by name, if the epoch ends here. The pass can still go on."""
        log = self.log.copy()
        with warnings.catch_warnings(action="ignore"):  # a few rows may lack a class
            if self._has_epoch_hook():
                self._hook(_copy_of(self.copy, log, reset=False), "epoch_end")
            return {self._name(key): entry.score() for key, entry in log.entries.items()}

    def totals(self) -> set[str]:
        """The names of the logged scores that are reduced by sum, maximum or minimum."""
        entries = self.log.entries.items()
        return {self._name(key) for key, entry in entries if entry.reduction != "mean"}

    def logs_only_means(self) -> bool:
        """Whether no score comes from a metric object or an epoch hook, which see all rows."""
        has_metrics = any(entry.metric is not None for entry in self.log.entries.values())
        return not (has_metrics or self._has_epoch_hook())

    def _has_epoch_hook(self) -> bool:
        end = f"on_{self.stage}_epoch_end"
        return getattr(type(self.module), end) is not getattr(LightningModule, end)

    def _name(self, key: str) -> str:
        return score_name(key, "test" if self.stage == "test" else "val")

    def _hook(self, module: Any, name: str, *arguments: Any) -> None:
        if self.hooks:
            getattr(module, f"on_{self.stage}_{name}")(*arguments)


@dataclass
class LogEntry:
    """The values that were logged under one key, reduced as they come."""

    reduction: str
    total: float = 0.0
    weight: float = 0.0
    metric: Metric | None = None

    def add(self, value: float, batch_size: float) -> None:
        if self.reduction == "mean":
            self.total += value * batch_size
        elif self.reduction == "sum" or not self.weight:
            self.total += value
        else:
            self.total = (max if self.reduction == "max" else min)(self.total, value)
        self.weight += batch_size

    def score(self) -> float:
        if self.metric is not None:
            return float(self.metric.compute())
        if self.reduction != "mean":
            return self.total
        return self.total / self.weight if self.weight else float("nan")


class Log:
    """Takes the place of `self.log`, and reduces over the pass as that would."""

    def __init__(self, suffix: str) -> None:
        self.suffix = suffix  # of the keys that a step logs, where there are several loaders
        self.batch: Any = None  # None outside a step
        self.entries: dict[str, LogEntry] = {}

    def __call__(self, name: str, value: Any, *_: Any, **options: Any) -> None:
        if self.batch is not None and options.get("add_dataloader_idx", True):
            name += self.suffix
        how = options.get("reduce_fx", "mean")
        how = getattr(how, "__name__", how)
        reduction = how if how in ("sum", "max", "min") else "mean"
        entry = self.entries.setdefault(name, LogEntry(reduction))
        if isinstance(value, Metric):
            entry.metric = value
        elif options.get("batch_size") is not None:
            entry.add(float(value), float(options["batch_size"]))
        elif self.batch is None or reduction != "mean":
            entry.add(float(value), 1)
        else:
            entry.add(float(value), extract_batch_size(self.batch))

    def copy(self) -> "Log":
        other = Log(self.suffix)
        other.entries = {name: copy.copy(entry) for name, entry in self.entries.items()}
        return other


def _copy_of(module: LightningModule, log: Log, reset: bool) -> Any:
    """The same networks, with copies of all that a step may fill. `reset` empties the metrics."""
    clone: Any = copy.copy(module)
    vars(clone).update({name: _own(value, reset) for name, value in vars(clone).items()})
    for holder in (clone._modules, clone._buffers):
        holder.update({name: _own(value, reset) for name, value in holder.items()})
    clone.trainer, clone.log = module.trainer, log
    return clone


def _own(value: Any, reset: bool) -> Any:
    """A copy of an attribute that a step may change. Anything else is returned as it is."""
    if isinstance(value, list | set):
        return copy.copy(value)
    if type(value) in (dict, defaultdict):
        own = copy.copy(value)
        own.update({key: list(part) for key, part in value.items() if type(part) is list})
        return own
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, nn.Module) and next(value.parameters(), None) is None:
        value = copy.deepcopy(value)
        for part in value.modules():
            if reset and isinstance(part, Metric):
                part.reset()
    return value
