"""What is learned. Edit any of it, and override any other Lightning hook.

Validation, the matched train/* scores and checkpoints come from heldout, and get its fixes.
"""

from typing import Any

from heldout import optim
from heldout.module import Module
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor


class ProjectModule(Module):
    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """The mean loss over the scored tokens of one whole update."""
        tokens, counts, *weights = batch  # counts: how many tokens of each row are scored
        row_losses = self(tokens)  # each row's mean over those
        if not weights:  # a batch on its own, as when `diagnose` has it memorized
            return self.loss(row_losses, counts)
        # A plain mean over rows would count a short response's tokens more. The weights undo
        # that, also across accumulated batches and devices.
        return (weights[0] * row_losses[:, 0]).mean()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Any optimizer and scheduler will do. These two follow the recipe's optimizer.* keys."""
        optimizer = optim.build_optimizer(self, self.settings, self.lr)
        steps = self.trainer.estimated_stepping_batches
        schedule = optim.build_scheduler(optimizer, self.settings, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
