"""Subclasses as Lightning users write them: no hook calls super()."""

import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from heldout import Module
from tests.runs.own import Labelled


class Stepped(Module):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.1)]


class OwnValidation(Module):
    def validation_step(self, batch, batch_idx):
        inputs, target = batch
        self.log("val/loss", F.l1_loss(self(inputs).flatten().sigmoid(), target.float()))


class EveryHook(Module):
    def __init__(self, net, task, optimizer, strength: float = 1.0):
        super().__init__(net, task, optimizer)
        self.strength = strength

    def training_step(self, batch, batch_idx):
        inputs, target = batch
        loss = self.strength * self.loss(self(inputs), target)
        self.log("train/loss", loss + 100)
        return loss

    def on_train_start(self): ...

    def on_before_optimizer_step(self, optimizer): ...

    def on_validation_epoch_end(self): ...

    def on_test_epoch_end(self): ...

    def on_save_checkpoint(self, checkpoint): ...

    def configure_callbacks(self):
        return []


class Huber(Module):
    def loss(self, outputs, target):
        return F.huber_loss(outputs.flatten(), target)

    def metrics(self):
        return super().metrics() | {"mse": torchmetrics.MeanSquaredError()}


class TwoValidations(Labelled):
    def val_dataloader(self):
        return [DataLoader(self.val, 20), DataLoader(self.test, 20)]


class Paired(Labelled):
    """Its training batches are not what a validation step takes."""

    def train_dataloader(self):
        return DataLoader([{"x": x, "y": y} for x, y in self.train], 20)


class Classifier(LightningModule):
    """With the state that the usual templates keep between validations."""

    def __init__(self, lr: float = 0.05):
        super().__init__()
        self.lr, self.layer, self.seen = lr, nn.Linear(6, 3), []
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.best = torchmetrics.MaxMetric()

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.layer(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        logits = self.layer(batch[0])
        self.accuracy(logits, batch[1])
        self.seen.append(len(logits))
        self.log("val/loss", F.cross_entropy(logits, batch[1]))
        self.log("val/accuracy", self.accuracy)

    def on_validation_epoch_end(self):
        self.best(self.accuracy.compute())
        self.log("val/best_accuracy", self.best.compute())
        self.log("val/rows", float(sum(self.seen)))
        self.seen.clear()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Pictured(Classifier):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.layer(batch["x"]), batch["y"])

    def on_validation_epoch_end(self):
        self.logger.log_metrics({"pictures": 1})
