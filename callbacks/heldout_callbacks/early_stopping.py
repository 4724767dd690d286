"""Early stopping that only the validation loop can steer."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import GuardError
from heldout_callbacks.observe.callback import ReportingCallback
from heldout_callbacks.observe.lightning_state import Logged, logged
from heldout_callbacks.observe.tensors import whole
from heldout_callbacks.selection import metric_names, monitors
from heldout_callbacks.selection.metric_names import Direction

_FORMAT = 1
_USUAL_KEYS = ("val_loss", "val/loss", "val_loss/dataloader_idx_0", "val/loss/dataloader_idx_0")
_STATE = ("best_score", "best_epoch", "wait_count", "_reference", "_weights")


class ValidationEarlyStopping(ReportingCallback):
    """Stops after `patience` validations without a gain of over `min_delta`; None never stops.

    Args:
        monitor: A key that only validation logs; by default "val/loss" or "val_loss", of the
            first loader if there are several.
        patience: How many validations without a gain it waits for.
        min_delta: The gain that renews patience. A smaller one still counts as the best.
        mode: "min" or "max"; by default the metric object's direction, or the name's.
        restore_best: End the fit at the best weights, whether or not it stopped early. Without
            it no copy is held, and `improved` tells the caller when to save its own.
        allow: Waivers, each a check's id or `id:place`.

    Example:
        Trainer(callbacks=[Guards(), ValidationEarlyStopping("val/accuracy", patience=5)])
    """

    def __init__(
        self,
        monitor: str | None = None,
        patience: int | None = 10,
        min_delta: float = 0.0,
        mode: Direction | None = None,
        restore_best: bool = True,
        allow: Iterable[str] = (),
    ) -> None:
        if mode not in (None, "min", "max"):
            raise ValueError(f'mode is "min", "max" or None, not {mode!r}.')
        if min_delta < 0 or (patience or 0) < 0:
            raise ValueError(
                f"patience ({patience}) and min_delta ({min_delta}) cannot be negative."
            )
        super().__init__(allow)
        self.monitor, self.mode = self._given = monitor, mode
        self.patience, self.min_delta, self.restore_best = patience, min_delta, restore_best
        self._forget()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {k: v for k, v in vars(self).items() if k.startswith("_")}

    def _forget(self) -> None:
        self.monitor, self.mode = self._given
        self.best_score: float | None = None
        self.best_epoch: int | None = None
        self.wait_count = 0
        self.improved = self._settled = False
        self._reference: float | None = None  # the last score that renewed patience
        self._weights: dict[str, Any] | None = None

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}({self._given[0]})"  # Lightning asks at every hook

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A new Trainer starts afresh, unless it then loads a checkpoint.
        if stage == "fit" and trainer.global_step == 0:
            self._forget()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.limit_val_batches == 0 or getattr(trainer, "fast_dev_run", False):
            self.reporter.skip("ValidationEarlyStopping", "validation is switched off for this run")
        elif not trainer.enable_validation:
            self._refuse([])
        elif self._is_exhausted():  # resumed from the checkpoint at which it had stopped
            trainer.should_stop = True

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not monitors.is_selecting(trainer):
            return
        if not self._settled:
            self._settle(trainer)
        key = self.monitor or ""
        local_score = float(trainer.callback_metrics.get(key, math.nan))
        (ranks,) = monitors.on_each_rank(trainer, [local_score])
        score = ranks[0]
        differs = monitors.differs_between_ranks(key, ranks)
        if differs:
            self.reporter.report(differs)
            score = sum(ranks) / len(ranks)  # so that all ranks decide alike
        if not math.isfinite(score):
            self.reporter.report(monitors.not_finite(key, score, trainer.current_epoch))
        self.improved = self._beats(score, self.best_score, 0.0)
        if self.improved:
            self.best_score, self.best_epoch = score, trainer.current_epoch
            if self.restore_best:
                self._weights = {k: _whole_copy(v) for k, v in pl_module.state_dict().items()}
        # Small gains add up: each is measured from the last one that counted.
        if self._beats(score, self._reference, self.min_delta):
            self._reference, self.wait_count = score, 0
        else:
            self.wait_count += 1
        trainer.should_stop |= self._is_exhausted()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self.best_score is None and self.wait_count:
            key, last_epoch = self.monitor or "", trainer.current_epoch - 1
            self.reporter.report(monitors.not_finite(key, math.nan, last_epoch, "error"))
        if self._weights and self.restore_best:
            live = pl_module.state_dict()
            best = {k: _sharded_like(live.get(k), v) for k, v in self._weights.items()}
            pl_module.load_state_dict(best, strict=False)  # a module may leave parts out

    def state_dict(self) -> dict[str, Any]:
        return {"format": _FORMAT} | {name.lstrip("_"): getattr(self, name) for name in _STATE}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("format", _FORMAT) > _FORMAT:
            raise ValueError("This checkpoint's early stopping state needs a newer heldout.")
        for name in _STATE:
            setattr(self, name, state_dict.get(name.lstrip("_")))

    def _is_exhausted(self) -> bool:
        return self.patience is not None and self.wait_count >= max(self.patience, 1)

    def _beats(self, score: float, other: float | None, margin: float) -> bool:
        if other is None or not math.isfinite(score):
            return math.isfinite(score)
        gain = other - score if self.mode == "min" else score - other
        return gain > margin

    def _settle(self, trainer: Any) -> None:
        """Resolve `monitor` and `mode` from what has been logged, or report an error."""
        entries = logged(trainer)
        if self.monitor is None:
            keys = {key for entry in entries for key in entry.keys}
            self.monitor = next((key for key in _USUAL_KEYS if key in keys), "val/loss")
        key, who = self.monitor, type(self).__name__
        own = [entry for entry in entries if key in entry.keys]
        if {entry.loop for entry in own} != {"validation"}:
            self._refuse(entries)
        metric = next((entry.metric for entry in own if entry.metric is not None), None)
        declared = None if metric is None else metric_names.declared_direction(metric)
        self.mode = self.mode or declared or metric_names.direction(key)
        if self.mode is None:
            message = f"{who} cannot tell whether higher or lower is better."
            fix = 'pass mode="min" or mode="max"'
            raise GuardError(finding("monitor-direction-unknown", "error", key, message, fix))
        if declared and declared != self.mode:
            evidence = f"it is a {type(metric).__name__}"
            self.reporter.report(monitors.wrong_direction(who, key, declared, evidence, "error"))
        too_short = monitors.short_patience(trainer, monitors.Monitor("stop", self, key))
        self.reporter.report_each([too_short])
        self._settled = True

    def _refuse(self, entries: list[Logged]) -> None:
        who, key = type(self).__name__, self.monitor or "val/loss"
        self.reporter.report(monitors.not_from_validation(who, key, entries, "error"))


def _whole_copy(value: Any) -> Any:
    """Copy a tensor to the CPU, unsharded, so that it can go into any checkpoint."""
    return whole(value).detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _sharded_like(live: Any, value: Any) -> Any:
    if not hasattr(live, "device_mesh"):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, live.device_mesh, live.placements)
