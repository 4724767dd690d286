"""The programs that heldout is timed against, as a competent user writes them.

Each validates and saves a checkpoint after every epoch, and prints one line of JSON for it.
"""

import json
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from benchmarks.fashion_data import DEBIAN, read_idx
from benchmarks.speed_nets import Dense
from heldout.models.cnn import CNN

BATCH, TRAINING_ROWS = 128, 54_000
MEAN, SPREAD = 0.286, 0.353


class Pictures(Dataset):
    """What torchvision's FashionMNIST, ToTensor and Normalize do for each sample."""

    def __init__(self, images, labels):
        self.images, self.labels = torch.tensor(images), torch.tensor(labels)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        picture = Image.fromarray(self.images[index].numpy())
        x = torch.from_numpy(np.array(picture)).view(28, 28, 1).permute(2, 0, 1).contiguous()
        mean, spread = (torch.tensor([value]).view(1, 1, 1) for value in (MEAN, SPREAD))
        return x.float().div(255).sub_(mean).div_(spread), int(self.labels[index])


def tensors(images, labels):
    x = (torch.tensor(images)[:, None] / 255 - MEAN) / SPREAD
    return TensorDataset(x, torch.tensor(labels).long())


def fashion(kind, rows=TRAINING_ROWS):
    images, labels = read_idx(DEBIAN, "train")
    parts = slice(rows), slice(TRAINING_ROWS, TRAINING_ROWS + rows // 9)
    return [kind(images[part], labels[part]) for part in parts]


class ContiguousCNN(CNN):
    """heldout's CNN, in PyTorch's default memory layout."""

    def __init__(self):
        super().__init__((1, 28, 28), 10)

    def forward(self, x):
        return self.head(self.body(x))


class Usual(pl.LightningModule):
    def __init__(self, net, classes=10, lr=4e-3, smoothing=0.0):
        super().__init__()
        self.net, self.lr, self.smoothing = net, lr, smoothing
        self.train_loss, self.val_loss = MeanMetric(), MeanMetric()
        self.train_acc, self.val_acc = (MulticlassAccuracy(classes, average="micro") for _ in "tv")

    def step(self, batch, stage):
        x, y = batch
        logits = self.net(x)
        loss = F.cross_entropy(logits, y, label_smoothing=self.smoothing * self.training)
        for name, arguments in (("loss", [loss]), ("acc", [logits.argmax(1), y])):
            metric = getattr(self, f"{stage}_{name}")
            metric(*arguments)
            self.log(f"{stage}/{name}", metric, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.step(batch, "val")

    def configure_optimizers(self):
        groups = [
            {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": 0.05},
            {"params": [p for p in self.parameters() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer, steps = torch.optim.AdamW(groups), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, steps, pct_start=0.15)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Clock(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        say(accuracy=trainer.callback_metrics["val/acc"].item())


def say(**values):
    print(json.dumps({"time": time.time(), **values}), flush=True)


def fit(module, sets, epochs, callbacks=(), batch=BATCH):
    trainer = pl.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        logger=CSVLogger("."),
        enable_progress_bar=False,
        callbacks=[*callbacks, ModelCheckpoint(monitor="val/loss", save_last=True)],
    )
    trainer.fit(module, DataLoader(sets[0], batch, shuffle=True), DataLoader(sets[1], batch))


def bare(epochs):
    (x, y), (val_x, val_y) = (rows.tensors for rows in fashion(tensors))
    net = Dense()
    optimizer = torch.optim.AdamW(net.parameters(), 4e-3, fused=True)
    for _ in range(epochs):
        net.train()
        for rows in torch.randperm(len(x)).split(BATCH):
            loss = F.cross_entropy(net(x.index_select(0, rows)), y.index_select(0, rows))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        net.eval()
        with torch.no_grad():
            accuracy = (net(val_x).argmax(1) == val_y).float().mean().item()
        torch.save([net.state_dict(), optimizer.state_dict()], "last.pt")
        say(accuracy=accuracy)


def study(keys, key, values, seeds):
    """The fits of a study, one after another, on heldout's own features, network and settings."""
    from heldout import recipe
    from heldout.data.prepare import prepare
    from heldout.runs import parts

    base = recipe.load(["table"], keys)
    prepared = prepare(base.data, Path.cwd())
    encoded = (prepared.tensors(split) for split in ("train", "val"))
    sets = [TensorDataset(x.take(torch.arange(len(y))), y) for x, y in encoded]
    shape = {"task": vars(prepared.task), "arguments": {**prepared.encoder.arguments, "outputs": 2}}
    for change in [{}, *({key: value} for value in values)]:
        for seed in range(seeds):
            arm = recipe.changed(base, change | {"seed": seed})
            module = Usual(parts.new_module(arm, shape).net, 2, arm.optimizer.lr)
            stop = EarlyStopping("val/loss", patience=arm.stopping.patience)
            fit(module, sets, arm.trainer["max_epochs"], [stop], prepared.settings.batch_size)


def guarded(net, rows, epochs, rounds):
    """Pairs of fits in one process, with and without Guards, in alternating order."""
    from heldout_callbacks import Guards, check, watch

    inside = 0.0

    def timed(method):
        def call(*args, **kwargs):
            nonlocal inside
            began = time.perf_counter()
            method(*args, **kwargs)
            inside += time.perf_counter() - began

        return call

    # Epochs vary by more than the guards cost, so their own code is timed as well.
    for owner, name in [(watch._Watch, "_tell"), *((Guards, hook) for hook in check.HOOKS)]:
        setattr(owner, name, timed(getattr(owner, name)))

    class Epochs(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            say(guards=guards, epoch=trainer.current_epoch, inside=inside)

    sets = fashion(tensors, rows)
    for turn in range(2 * rounds):
        guards = turn % 4 in (1, 2)
        module = Usual({"dense": Dense, "cnn": ContiguousCNN}[net]())
        fit(module, sets, epochs, [*[Guards()] * guards, Epochs()])


PROGRAMS = {
    "per-sample": lambda epochs: fit(Usual(Dense()), fashion(Pictures), epochs, [Clock()]),
    "tensors": lambda epochs: fit(Usual(Dense()), fashion(tensors), epochs, [Clock()]),
    "cnn": lambda epochs: fit(
        Usual(ContiguousCNN(), smoothing=0.1), fashion(Pictures), epochs, [Clock()]
    ),
    "bare": bare,
    "study": study,
    "guarded": guarded,
}

if __name__ == "__main__":
    PROGRAMS[sys.argv[1]](*json.loads(sys.argv[2]))
