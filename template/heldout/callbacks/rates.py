"""Apply `optimizer.lr_scale` to any module, even one that builds its own optimizer."""

from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer


class ScaledLearningRate(Callback):
    """Multiplies each rate for the length of a step, so that any scheduler works as before."""

    def __init__(self, factor: float) -> None:
        self.factor = factor

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            rates: list[float] = []
            optimizer.register_step_pre_hook(partial(self._scale, rates))
            optimizer.register_step_post_hook(partial(self._restore, rates))

    def _scale(self, rates: list[float], optimizer: Optimizer, *_: Any) -> None:
        rates[:] = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * self.factor

    def _restore(self, rates: list[float], optimizer: Optimizer, *_: Any) -> None:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
