"""The train-mode loss, kept apart from the scores and read once per validation."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from heldout.errors import UserError


class NonFiniteLoss(UserError):
    """Training diverged."""


class Objective(Callback):
    """Keeps each step's loss on its device, so that no step waits for a number.

    It puts `objective` (the mean loss since the last validation, plus the penalty) and `penalty`
    among the trainer's metrics, and fails the run on a loss that is not finite.

    Example:
        >>> Trainer(callbacks=[Objective()])
    """

    def __init__(self) -> None:
        self.losses: list[Tensor] = []
        self.total, self.count = 0.0, 0
        self.batch = 0

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        if isinstance(loss, Tensor):
            self.losses.append(loss.detach())
            self.batch = index

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._add_up_losses(trainer)
        if self.count:
            penalty = sum(o.penalty.value() for o in trainer.optimizers if hasattr(o, "penalty"))
            trainer.callback_metrics["objective"] = torch.tensor(self.total / self.count + penalty)
            trainer.callback_metrics["penalty"] = torch.tensor(float(penalty))
            self.total, self.count = 0.0, 0

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._add_up_losses(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._add_up_losses(trainer)
        checkpoint["objective"] = [self.total, self.count]

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.total, self.count = checkpoint.get("objective", (0.0, 0))

    def _add_up_losses(self, trainer: Trainer) -> None:
        if not self.losses:
            return
        # Lightning hands over each loss divided by the number of batches that it accumulates.
        losses = torch.stack(self.losses).float().flatten() * trainer.accumulate_grad_batches
        losses, self.losses = trainer.strategy.reduce(losses).cpu(), []
        if not losses.isfinite().all():
            first = int((~losses.isfinite()).nonzero()[0])
            batch = self.batch - (len(losses) - 1 - first)
            raise NonFiniteLoss(
                f"the training loss became {losses[first]} in epoch {trainer.current_epoch}, "
                f"at batch {batch}.\n  Lower optimizer.lr, set trainer.gradient_clip_val=1, "
                "or look for inf and NaN in the inputs and in the loss."
            )
        self.total += float(losses.sum())
        self.count += len(losses)
