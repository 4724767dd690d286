"""Classes such as a user writes, for recipes to name."""

import os
import signal
from pathlib import Path

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Normed(nn.Sequential):
    def __init__(self, input_shape, outputs, width=8, dropout: float = 0.2):
        first = nn.Linear(input_shape[0], width)
        super().__init__(
            first, nn.BatchNorm1d(width), nn.Dropout(dropout), nn.Linear(width, outputs)
        )


class Leaky(nn.Linear):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape[0], outputs)

    def forward(self, x):
        return super().forward(F.dropout(x, 0.3))


class Autoencoder(LightningModule):
    def __init__(self, code: int = 2, notes: Path = Path("notes")):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Linear(6, code), nn.Dropout(0.1))
        self.decoder = nn.Linear(code, 6)

    def error(self, batch):
        return F.mse_loss(self.decoder(self.encoder(batch["point"])), batch["point"])

    def training_step(self, batch, batch_idx):
        return self.error(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.error(batch), batch_size=len(batch["point"]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.error(batch), batch_size=len(batch["point"]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


class Clouds(LightningDataModule):
    """Its split is drawn from the global generator, as many are."""

    def rows(self):
        points = torch.randn(302, 6, generator=torch.Generator().manual_seed(1))
        return [{"point": point} for point in points]

    def setup(self, stage):
        self.train, self.val, self.test = random_split(self.rows(), [200, 51, 51])

    def train_dataloader(self):
        return DataLoader(self.train, 20, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 20)

    def test_dataloader(self):
        return DataLoader(self.test, 20)


class Labelled(Clouds):
    def rows(self):
        x = torch.randn(302, 6, generator=torch.Generator().manual_seed(1))
        return TensorDataset(x, (x[:, :3] + x[:, 3:]).argmax(1))


class Stateful:
    """A loader that can start mid-epoch."""

    def __init__(self, rows):
        self.batches, self.done = list(DataLoader(rows, 20, generator=torch.Generator())), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        for index in range(self.done % len(self), len(self)):
            self.done = index + 1
            yield self.batches[index]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class StatefulLabelled(Labelled):
    def train_dataloader(self):
        return Stateful(self.train)


class At(Callback):
    """At one step, on one rank: send this process a signal, or without one, raise."""

    def __init__(self, step: int, send: str | None = None, rank: int = 0):
        self.step, self.send, self.rank = step, send, rank

    def on_train_batch_end(self, trainer, *_):
        if (trainer.global_step, trainer.global_rank) == (self.step, self.rank):
            if self.send is None:
                raise ZeroDivisionError("planted on one rank")
            os.kill(os.getpid(), getattr(signal, self.send))
