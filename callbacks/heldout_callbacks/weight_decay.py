"""Checks what the live optimizers do to each parameter."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from heldout_callbacks.check import Check
from heldout_callbacks.parameters import describe


class WeightDecayGroups(Check):
    def __init__(self, allow: Iterable[str] = ()) -> None:
        super().__init__(allow)
        self.groups: list[dict[str, Any]] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        known = describe(pl_module)
        rows: dict[tuple[float, str], dict[str, Any]] = {}
        for optimizer in trainer.optimizers:
            for group in optimizer.param_groups:
                decay = float(group.get("weight_decay", 0))
                for entry in (known[id(p)] for p in group["params"]):
                    blank = {"weight_decay": decay, "role": entry.role, "names": [], "count": 0}
                    row = rows.setdefault((decay, entry.role), blank)
                    row["names"].append(entry.name)
                    row["count"] += entry.parameter.numel()
        self.groups = list(rows.values())
