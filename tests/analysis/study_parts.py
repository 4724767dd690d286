"""Small studies, and the classes that their recipes name."""

import os
import signal
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn
from torch.utils.data import DataLoader, Subset

from heldout import recipe
from heldout.analysis.study.run import study
from tests.runs.own import Clouds, Labelled
from tests.runs.samples import KEYS, write_table

HERE = "tests.analysis.study_parts"


def small_study(changes=(), keys=None, overlays=(), **options):
    if not Path("rows.csv").exists():
        write_table()
    baseline = recipe.load(["table", *overlays], KEYS | {"trainer.max_epochs": 2} | (keys or {}))
    return study(baseline, changes, **{"seeds": 2, "workers": 1, "quiet": True} | options)


class Brittle(nn.Linear):
    def __init__(self, input_shape, outputs, width=0, depth=0, dropout=0, fault="none"):
        super().__init__(input_shape[0], outputs)
        if fault == "raise" or (fault == "odd-seeds" and torch.initial_seed() % 2):
            raise ZeroDivisionError("planted <b>fault</b>")
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)


class Plain(LightningModule):
    """Logs its scores, and keeps no outputs."""

    def __init__(self, input_shape):
        super().__init__()
        self.layer = nn.Linear(input_shape[0], 1)

    def training_step(self, batch, batch_idx):
        return (self.layer(batch[0]).flatten() - batch[1]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.training_step(batch, batch_idx))
        self.log(
            "val/accuracy", ((self.layer(batch[0]).flatten() > 0.5) == batch[1]).float().mean()
        )

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class SignalTheStudy(Callback):
    """Once, in the middle of seed 1, and then waits for the study to pass the signal on."""

    def __init__(self, name: str = "SIGTERM"):
        self.name = name

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 13 and trainer.datamodule.seed == 1 and not Path("sent").exists():
            Path("sent").touch()
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            os.kill(os.getppid(), getattr(signal, self.name))
            signal.sigtimedwait([signal.SIGTERM], 10)
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            signal.raise_signal(signal.SIGTERM)


class FixedClouds(Clouds):
    def setup(self, stage):
        self.train, self.val = self.rows()[:200], self.rows()[200:]


class Fixed(Labelled):
    def __init__(self, held: int = 60, batch: int = 20):
        super().__init__()
        self.held, self.batch = held, batch

    def setup(self, stage):
        rows = self.rows()
        self.train, self.val = Subset(rows, range(200)), Subset(rows, range(200, 200 + self.held))

    def val_dataloader(self):
        return DataLoader(self.val, self.batch)
