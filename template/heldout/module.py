"""The LightningModule template. Override any hook: none of them needs `super()`."""

from typing import Any, Self

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from heldout import optim
from heldout.callbacks import Evaluation, Objective
from heldout.config.schema import OptimizerSettings
from heldout.models.building import stored_arguments
from heldout.scoring.metrics import default_metrics
from heldout.steps import batchnorm_for, full_precision, row_losses
from heldout.task import Task


class Module(LightningModule):
    """Any network, trained on `(inputs, target)` batches. `data.weight` adds row weights to them.

    The `Evaluation` callback gathers what the scoring steps return, and logs `val/*`, `train/*`
    and `gap/*` from `loss` and `metrics`. A score that you log yourself takes the place of ours.

    Args:
        net: From a batch's inputs to `task.outputs` logits or values for each row.
        task: What is being predicted.
        optimizer: The recipe's `optimizer.*` keys, kept as `self.settings`.

    Example:
        >>> module = Module(nn.Linear(8, 1), Task("binary", ("no", "yes")))
        >>> Trainer(max_epochs=5).fit(module, train_loader, val_loader)
    """

    def __init__(
        self, net: nn.Module, task: Task, optimizer: OptimizerSettings | None = None
    ) -> None:
        super().__init__()
        self.net = net
        self.task = task
        self.settings = optimizer or OptimizerSettings()
        self.lr = self.settings.lr  # where Lightning's `lr_find` puts its suggestion

    def forward(self, inputs: Any) -> Tensor:
        return self.net(inputs)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """The mean over rows, without any penalty."""
        smoothing = self.settings.label_smoothing if self.training else 0.0
        return self.task.loss(outputs, target, smoothing)

    def prediction(self, outputs: Tensor) -> Tensor:
        """Probabilities, or values in the target's units."""
        return self.task.prediction(outputs)

    def metrics(self) -> dict[str, Any]:
        """The metrics by name. Add torchmetrics objects here: each is given a whole split."""
        return default_metrics(self.task)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, target, *weights = batch
        with batchnorm_for(len(target), self):
            outputs = self(inputs)
        if weights:
            return (weights[0] * row_losses(self.loss, outputs, target)).mean()
        return self.loss(outputs, target)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self.task.row_results(self.evaluate(batch[0]), batch[1])

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self.task.row_results(self.evaluate(batch[0]), batch[1])

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        inputs = batch[0] if isinstance(batch, tuple | list) else batch
        return self.prediction(self.evaluate(inputs))

    def evaluate(self, inputs: Any) -> Tensor:
        """The forward pass for validation, testing and prediction, without autocast or TF32."""
        with full_precision(self.device):
            return self(inputs)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = optim.build_optimizer(self, self.settings, self.lr)
        steps = self.trainer.estimated_stepping_batches
        scheduler = optim.build_scheduler(optimizer, self.settings, steps)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def configure_callbacks(self) -> list[Callback]:
        """Add `Objective` and `Evaluation` if the Trainer lacks them, and the net's callbacks."""
        given = self.trainer.callbacks  # type: ignore[attr-defined]
        callbacks: list[Callback] = []
        for kind in (Objective, Evaluation):
            if not any(isinstance(callback, kind) for callback in given):
                callbacks.append(kind())
        network_callbacks = getattr(self.net, "configure_callbacks", list)
        return callbacks + list(network_callbacks())

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Load as Lightning does. A run's checkpoint supplies the arguments that are not given."""
        stored = stored_arguments(cls, checkpoint_path, given=kwargs)
        return super().load_from_checkpoint(checkpoint_path, *args, **stored | kwargs)

    @property
    def drops_padding(self) -> bool:
        """Whether the rows that DDP repeats are left out of every validation score."""
        return type(self).validation_step is Module.validation_step
