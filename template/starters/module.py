"""What is learned, and how it is judged. Edit any of it, and override any other Lightning hook.

Validation, the matched train/* scores and checkpoints come from heldout, and get its fixes.
"""

from typing import Any

from heldout import optim
from heldout.module import Module
from heldout.steps import row_losses
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import MulticlassRecall


class ProjectModule(Module):
    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, target, *weights = batch  # weights come with data.weight
        outputs = self(inputs)
        if weights:
            return (weights[0] * row_losses(self.loss, outputs, target)).mean()
        return self.loss(outputs, target)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """The mean over rows. Put class weights or another loss here, but no penalty."""
        smoothing = self.settings.label_smoothing if self.training else 0.0
        return self.task.loss(outputs, target, smoothing)  # cross-entropy, or squared error

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Any optimizer and scheduler will do. These two follow the recipe's optimizer.* keys."""
        optimizer = optim.build_optimizer(self, self.settings, self.lr)
        steps = self.trainer.estimated_stepping_batches
        schedule = optim.build_scheduler(optimizer, self.settings, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def metrics(self) -> dict[str, Metric]:
        """Each is reported as train/NAME, val/NAME and gap/NAME."""
        metrics = super().metrics()
        if self.task.kind == "multiclass":
            metrics["balanced_accuracy"] = MulticlassRecall(self.task.outputs, average="macro")
        return metrics
