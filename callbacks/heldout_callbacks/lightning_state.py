"""The only file that reads Lightning's private state. One test pins each name used here."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torchmetrics import Metric


@dataclass(frozen=True)
class Logged:
    """What stands behind one `self.log` key."""

    keys: frozenset[str]  # its names in `trainer.callback_metrics`
    hook: str
    in_validation: bool
    metric: Metric | None  # the torchmetrics object, if one was logged
    batch_mean: bool  # the epoch's value is the mean of values logged batch by batch
    _entry: Any

    def totals(self) -> tuple[float, float]:
        """A batch mean's weighted sum so far, and its weight."""
        return float(self._entry.value), float(self._entry.cumulated_batch_size)


def logged(trainer: Trainer) -> list[Logged]:
    """Everything that the training and validation loops of a fit have logged so far."""
    loops = {False: trainer.fit_loop, True: trainer.fit_loop.epoch_loop.val_loop}
    found = []
    for in_validation, loop in loops.items():
        results = loop._results  # type: ignore[attr-defined]
        for entry in results.values():
            meta, hook = entry.meta, entry.meta.fx.partition(".")[0]
            names = [results._forked_name(entry, on_step) for on_step in (False, True)]
            per_batch = hook.endswith(("_step", "_batch_start", "_batch_end"))
            found.append(
                Logged(
                    keys=frozenset(name for pair in names for name in pair),
                    hook=hook,
                    in_validation=in_validation,
                    metric=None if entry.is_tensor else entry.value,
                    batch_mean=per_batch
                    and entry.is_tensor
                    and meta.on_epoch
                    and meta.reduce_fx is torch.mean,
                    _entry=entry,
                )
            )
    return found


def running_hook(module: LightningModule) -> str | None:
    """The name of the hook that Lightning is in, such as "validation_step"."""
    return module._current_fx_name
