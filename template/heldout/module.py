"""The LightningModule template: any network, scored so that train and validation compare.

To change what is learned or how it is judged, subclass `Module` and override `loss`, `metrics`
or `prediction`. A batch is `(inputs, target)`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from heldout import metrics
from heldout.callbacks.matched import matched_batches
from heldout.callbacks.objective import Objective
from heldout.collected import Collected
from heldout.config.schema import OptimizerSettings
from heldout.errors import UserError
from heldout.optim import Optimization
from heldout.task import Task


class Module(LightningModule):
    drops_padding = True  # tells the guards that rows repeated for DDP are not scored

    def __init__(
        self, net: nn.Module, task: Task, optimizer: OptimizerSettings | None = None
    ) -> None:
        super().__init__()
        self.net = net
        self.task = task
        self.settings = optimizer or OptimizerSettings()
        # The outputs and targets behind the latest scores, by split, row for row.
        self.scored: dict[str, tuple[Tensor, Tensor]] = {}
        self._outputs, self._targets = Collected(), Collected()
        self._metrics: dict[str, Metric] = {}
        self._matched: Iterable[Any] | None = None

    # What to override

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """The mean over rows, without any penalty."""
        self._require_width(outputs, len(target))
        smoothing = self.settings.label_smoothing if self.training else 0.0
        if self.task.kind == "multiclass":
            return F.cross_entropy(outputs, target, label_smoothing=smoothing)
        target = target.to(outputs.dtype).reshape(outputs.shape)
        if self.task.kind == "regression":
            return F.mse_loss(outputs, target) / 2
        if smoothing:
            target = target * (1 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(outputs, target)

    def metrics(self) -> dict[str, Metric]:
        """Each is reset, then given the predictions and targets of a whole split."""
        return metrics.default_metrics(self.task)

    def prediction(self, outputs: Tensor) -> Tensor:
        """Probabilities, or values in the target's units."""
        if self.task.kind == "multiclass":
            return outputs.softmax(1)
        if self.task.kind == "multilabel":
            return outputs.sigmoid()
        if self.task.kind == "binary":
            return outputs.sigmoid().flatten()
        return outputs.flatten() * self.task.scale + self.task.mean

    # Training

    def forward(self, inputs: Any) -> Tensor:
        return self.net(inputs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, target = batch
        if len(target) == 1:
            with _running_statistics(self):
                return self.loss(self(inputs), target)
        return self.loss(self(inputs), target)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Fused optimizers unscale gradients themselves, too late for clipping and for L2.
        precision, clips = self.trainer.precision, self.trainer.gradient_clip_val
        fused = precision != "16-mixed" and not (clips and "mixed" in precision)
        self.optimization = Optimization(self, self.settings, fused)
        return self.optimization.optimizer

    def configure_callbacks(self) -> list[Callback]:
        present = any(isinstance(each, Objective) for each in self.trainer.callbacks)  # type: ignore[attr-defined]
        return [] if present else [Objective()]

    def on_train_start(self) -> None:
        self._steps = self.trainer.estimated_stepping_batches
        self._matched = None

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimization.before_step(self.global_step, self._steps)

    def penalty(self) -> float:
        return self.optimization.penalty()

    # Scoring

    def evaluate(self, inputs: Any) -> Tensor:
        """The outputs without autocast, so that a score is that of the saved weights anywhere."""
        with torch.autocast(self.device.type, enabled=False):
            outputs = self(inputs)
        outputs = outputs[:, None] if outputs.ndim == 1 else outputs
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32))

    def scores(self, outputs: Tensor, target: Tensor, only: str = "") -> dict[str, Tensor]:
        """The loss and the metrics over all these rows at once, so batch sizes cannot matter."""
        loss = self.loss(outputs, target)
        # In float32, confident rows all round to a probability of 1, and tie.
        wide = outputs if outputs.is_mps else outputs.double()
        prediction = self.prediction(wide)
        if self.task.kind == "regression":
            truth = target.to(wide.dtype).flatten() * self.task.scale + self.task.mean
        else:
            truth = (target if self.task.kind == "multilabel" else target.flatten()).long()
        self._metrics = self._metrics or self.metrics()
        wanted = {name: metric for name, metric in self._metrics.items() if only in ("", name)}
        return {"loss": loss, **metrics.compute(wanted, prediction, truth)}

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        inputs, target = batch
        self._outputs.add(self.evaluate(inputs))
        self._targets.add(target)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs = batch[0] if isinstance(batch, tuple | list) else batch
        return self.prediction(self.evaluate(inputs))

    def on_validation_epoch_end(self) -> None:
        val = self._score("val", self.trainer.val_dataloaders)
        fitting = self.trainer.state.fn == "fit"
        self.log_dict(val, logger=not fitting)  # in a fit, they go out in one row with the rest
        if self.trainer.sanity_checking or not fitting:
            return
        # These bypass `self.log`, so that nothing can select a model by them.
        rest = self._matched_scores(val)
        latest = self.trainer.callback_metrics
        latest.update(rest)
        rest |= {key: latest[key] for key in ("objective", "penalty") if key in latest}
        row = {key: float(value) for key, value in (val | rest).items()}
        for logger in self.loggers:
            logger.log_metrics({"epoch": self.current_epoch, **row}, step=self.global_step)

    def on_test_epoch_end(self) -> None:
        self.log_dict(self._score("test", self.trainer.test_dataloaders))

    def _matched_scores(self, val: dict[str, Tensor]) -> dict[str, Tensor]:
        """`train/*`: training rows in eval mode, without augmentation or penalty. And `gap/*`."""
        trainer = self.trainer
        if self._matched is None:
            datamodule = getattr(trainer, "datamodule", None)
            self._matched = matched_batches(datamodule, trainer.train_dataloader)
        for index, batch in enumerate(self._matched):
            batch = trainer.precision_plugin.convert_input(batch)
            self.validation_step(trainer.strategy.batch_to_device(batch), index)
        if not self._outputs.parts:
            return {}
        train = self._score("train", self._matched)
        names = [key.removeprefix("val/") for key in val]
        return train | {
            f"gap/{name}": val[f"val/{name}"] - train[f"train/{name}"] for name in names
        }

    def _score(self, split: str, loader: Any) -> dict[str, Tensor]:
        outputs, target = self._outputs.take(), self._targets.take()
        sampler = getattr(loader, "shard", None) or getattr(loader, "sampler", None)
        if getattr(sampler, "num_replicas", 1) > 1:
            # Row k of rank r is row k * world + r. Those beyond the last only even out the ranks.
            rows = len(sampler.dataset)  # type: ignore[union-attr]
            gathered: Any = self.all_gather([outputs, target])
            outputs, target = (part.transpose(0, 1).flatten(0, 1)[:rows] for part in gathered)
        self.scored[split] = (outputs, target)
        return {f"{split}/{name}": value for name, value in self.scores(outputs, target).items()}

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning notes the running hook here 44 times a step, and nn.Module's way is slow.
        if (value is None or type(value) is str) and name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def _require_width(self, outputs: Tensor, rows: int) -> None:
        width = self.task.outputs
        if outputs.shape != (rows, width) and not (width == 1 and outputs.numel() == rows):
            raise UserError(
                f"the network returned shape {tuple(outputs.shape)}, but this {self.task.kind} "
                f"task needs {(rows, width)}.\n  Size its last layer by an argument `outputs`."
            )


@contextmanager
def _running_statistics(module: nn.Module) -> Iterator[None]:
    """One row has no variance, so BatchNorm1d uses its running statistics for that step."""
    norms = [m for m in module.modules() if isinstance(m, nn.BatchNorm1d) and m.training]
    for norm in norms:
        norm.eval()
    yield
    for norm in norms:
        norm.train()
