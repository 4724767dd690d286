"""Scores that a plain module only logs: their intervals, their curves, and a diagnosis by them."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAUROC

from heldout import recipe
from heldout.analysis.diagnose.measure import measure
from heldout.data.prepare import DataCache
from heldout.runs.train import train

CLASSES = 8  # more than a block of a dozen rows usually has


def loader(rows, seed):
    random = torch.Generator().manual_seed(seed)
    y = torch.randint(CLASSES, (rows,), generator=random)
    x = 3 * F.one_hot(y, CLASSES) + torch.randn(rows, CLASSES, generator=random)
    return DataLoader(TensorDataset(x, y), 20)


class OneLoader(LightningDataModule):
    def train_dataloader(self):
        return loader(200, 0)

    def val_dataloader(self):
        return loader(100, 1)


class TwoLoaders(OneLoader):
    def val_dataloader(self):
        return [loader(100, 1), loader(60, 2)]


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(CLASSES, CLASSES)

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y)

    def training_step(self, batch, batch_idx):
        self.log("epoch_seen", float(self.current_epoch), on_step=False, on_epoch=True)
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


class Ranked(Classifier):
    def __init__(self):
        super().__init__()
        self.auroc = MulticlassAUROC(CLASSES)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.auroc.update(self.net(batch[0]), batch[1])
        self.log("val_auroc", self.auroc)


class Denoiser(Classifier):
    def loss(self, x, y):
        return F.mse_loss(self.net(x + torch.randn_like(x)), x)


def fit(module, data=OneLoader, **keys):
    keys |= {"module": f"{__name__}.{module.__name__}", "datamodule": f"{__name__}.{data.__name__}"}
    return train(recipe.load([], keys | {"trainer.max_epochs": 3}), quiet=False)


@pytest.mark.filterwarnings("ignore:No positive samples")
def test_a_first_block_that_lacks_a_class_does_not_widen_the_interval():
    summary = fit(Ranked).summary
    low, high = summary["intervals"]["val"]["auroc"]
    assert 0.9 < low < summary["val"]["auroc"] < high


def test_the_first_of_two_loaders_has_a_gap_at_each_epoch():
    history = fit(Classifier, TwoLoaders).history
    name = "loss/dataloader_idx_0"
    gaps = [row[f"val_{name}"] - row[f"train/{name}"] for row in history]
    assert [row[f"gap/{name}"] for row in history] == pytest.approx(gaps)


def test_an_epochs_training_means_are_in_that_epochs_row():
    assert [row["epoch_seen"] for row in fit(Classifier).history] == [0, 1, 2]


def test_a_module_that_samples_and_ignores_the_label_is_not_compared_with_classifiers():
    details = measure(fit(Denoiser, **{"data.reserve": 0.2}), DataCache(), details=True).details
    assert (details.shuffled, details.references) == ({}, {})
