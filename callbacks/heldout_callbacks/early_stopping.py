"""Early stopping that can only be steered by the validation loop."""

import math
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from heldout_callbacks import metric_names
from heldout_callbacks.check import Check
from heldout_callbacks.findings import Finding, GuardError
from heldout_callbacks.lightning_state import logged
from heldout_callbacks.metric_names import Direction


class ValidationEarlyStopping(Check):
    """Stops after `patience` validations without a gain of over `min_delta`; None never stops.

    The fit ends at the best weights, whether or not it stopped early. With `restore_best=False`
    no copy of them is held, and `improved` tells the caller when to save its own.
    """

    observer = False

    def __init__(
        self,
        monitor: str | None = None,
        patience: int | None = 10,
        min_delta: float = 0.0,
        mode: Direction | None = None,
        restore_best: bool = True,
        allow: Iterable[str] = (),
    ) -> None:
        super().__init__(allow)
        self.monitor, self.patience, self.min_delta = monitor or "val/loss", patience, min_delta
        self.mode, self.restore_best = mode, restore_best
        self.best_score: float | None = None
        self.best_epoch: int | None = None
        self.improved = False
        self.wait_count = 0

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if not any(e.in_validation and self.monitor in e.keys for e in logged(trainer)):
            message = "the validation loop did not log this key."
            fix = "monitor a key that validation logs"
            raise GuardError(
                Finding("monitor-not-validation", "selection", "error", self.monitor, message, fix)
            )
        self.mode = self.mode or metric_names.direction(self.monitor)
        score = float(trainer.callback_metrics[self.monitor])
        sign = 1 if self.mode == "min" else -1
        gain = math.inf if self.best_score is None else sign * (self.best_score - score)
        self.improved = gain > 0
        self.wait_count = 0 if gain > self.min_delta else self.wait_count + 1
        if self.improved:
            self.best_score, self.best_epoch = score, trainer.current_epoch
        if self.patience is not None and self.wait_count >= self.patience:
            trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        return {k: getattr(self, k) for k in ("best_score", "best_epoch", "wait_count")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)
