"""Programs in which only the data matters: any rows, of any shape, pass by an idle model."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.guards.programs import BATCH, DEVICE


class Idle(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2))

    def training_step(self, batch):
        return self.weight.square().sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pass

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Selector(pl.Callback):
    """Has what the guards know a monitor by."""

    monitor, mode, patience = "val_loss", "min", 100

    def on_validation_epoch_end(self, trainer, pl_module):
        pl_module.log("val_loss", 1.0, add_dataloader_idx=False)


def trainer(guards, **options):
    defaults = {"max_epochs": 2, "enable_checkpointing": False, **DEVICE}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(callbacks=list(guards), **quiet, **defaults | options)


def feed(guards, train, val, test=None, batch=BATCH, collate=None, selects=False, **options):
    """Fit, and test if there are test rows. Datasets get the usual loaders."""

    def loader(rows, shuffle=False):
        if rows is None or isinstance(rows, DataLoader) or not hasattr(rows, "__getitem__"):
            return rows
        if isinstance(rows, list) and isinstance(rows[0], DataLoader):
            return rows
        return DataLoader(rows, batch, shuffle=shuffle, collate_fn=collate)

    if selects:
        guards = [*guards, Selector()]
    run, model = trainer(guards, **options), Idle()
    run.fit(model, loader(train, shuffle=True), loader(val))
    if test is not None:
        run.test(model, loader(test), verbose=False)
    return run


def cut(*columns, shuffle=True):
    """Half for training and a quarter each for validation and test, as separate datasets."""
    rows = len(columns[0])
    order = torch.randperm(rows) if shuffle else torch.arange(rows)
    parts = order.tensor_split([rows // 2, rows * 3 // 4])
    return [TensorDataset(*(column[part] for column in columns)) for part in parts]


def listed(rows):
    """As `cut`, for a list of anything."""
    rows = [rows[i] for i in torch.randperm(len(rows))]
    half, rest = len(rows) // 2, len(rows) * 3 // 4
    return rows[:half], rows[half:rest], rows[rest:]
