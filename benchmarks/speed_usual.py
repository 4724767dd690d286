"""The programs that heldout is timed against, as a competent user writes them.

Each validates and saves a checkpoint after every epoch, and prints one line of JSON for it.
"""

import json
import os
import sys
import time

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from benchmarks.fashion_data import DEBIAN, read_idx
from benchmarks.speed_nets import BaselineCNN, Dense

BATCH, TRAINING_ROWS = 128, 54_000
ACCELERATOR = os.environ.get("BENCH_ACCELERATOR", "cpu")  # set by speed.py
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


class LeanPictures(Pictures):
    """With no detour through Pillow."""

    def __getitem__(self, index):
        return (self.images[index, None] / 255 - MEAN) / SPREAD, int(self.labels[index])


def tensors(images, labels):
    x = (torch.tensor(images)[:, None] / 255 - MEAN) / SPREAD
    return TensorDataset(x, torch.tensor(labels).long())


def made_up(rows):
    x, y = torch.randn(rows + rows // 9, 1, 28, 28), torch.arange(rows + rows // 9) % 10
    return [TensorDataset(*part) for part in zip(x.split(rows), y.split(rows), strict=True)]


def fashion(kind, rows=TRAINING_ROWS):
    images, labels = read_idx(DEBIAN, "train")
    train, val = split_rows("fashion")
    return [kind(images[part], labels[part]) for part in (train[:rows], val[: rows // 9])]


def split_rows(name):
    """The rows that heldout trains and validates on, so that the accuracies compare."""
    return [np.load(f"{name}-{split}.npy") for split in ("train", "val")]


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


class Lean(pl.LightningModule):
    """The least that a user writes: no metric objects, no schedule, nothing logged in training."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        logits, y = self.net(batch[0]), batch[1]
        self.log("val/loss", F.cross_entropy(logits, y))
        self.log("val/acc", (logits.argmax(1) == y).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 4e-3)


class Clock(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        say(accuracy=trainer.callback_metrics["val/acc"].item())


def say(**values):
    print(json.dumps({"time": time.time(), **values}), flush=True)


def fit(module, sets, epochs, callbacks=(), batch=BATCH):
    trainer = pl.Trainer(
        max_epochs=epochs,
        accelerator=ACCELERATOR,
        devices=1,
        logger=CSVLogger("."),
        enable_progress_bar=False,
        callbacks=[*callbacks, ModelCheckpoint(monitor="val/loss", save_last=True)],
    )
    trainer.fit(module, DataLoader(sets[0], batch, shuffle=True), DataLoader(sets[1], batch))


def bare(epochs):
    x, y, val_x, val_y = (t.to(ACCELERATOR) for rows in fashion(tensors) for t in rows.tensors)
    net = Dense().to(ACCELERATOR)
    optimizer = torch.optim.AdamW(net.parameters(), 4e-3, fused=True)
    for _ in range(epochs):
        net.train()
        for rows in torch.randperm(len(x), device=x.device).split(BATCH):
            loss = F.cross_entropy(net(x.index_select(0, rows)), y.index_select(0, rows))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        net.eval()
        with torch.no_grad():
            accuracy = (net(val_x).argmax(1) == val_y).float().mean().item()
        torch.save([net.state_dict(), optimizer.state_dict()], "last.pt")
        say(accuracy=accuracy)


def text(path, epochs, max_steps=-1):
    """Banking77 under transformers' Trainer, padded by batch, with the first release's settings."""
    import datasets
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = datasets.Dataset.from_csv(path).class_encode_column("category")
    rows = rows.rename_column("category", "label")
    rows = rows.map(lambda part: tokenizer(part["text"], truncation=True), batched=True)
    train, val = map(rows.select, split_rows("text"))

    def accuracy(scored):
        say(accuracy=(right := float(np.mean(scored.predictions.argmax(1) == scored.label_ids))))
        return {"accuracy": right}

    settings = transformers.TrainingArguments(
        "trainer",
        num_train_epochs=epochs,
        max_steps=max_steps,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=128,
        learning_rate=1e-4,
        weight_decay=0.01,
        warmup_steps=0.1,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        use_cpu=ACCELERATOR == "cpu",
        disable_tqdm=True,
        report_to=[],
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=77)
    transformers.Trainer(
        model,
        settings,
        train_dataset=train,
        eval_dataset=val,
        processing_class=tokenizer,
        compute_metrics=accuracy,
    ).train()


PROGRAMS = {
    "per-sample": lambda epochs: fit(Usual(Dense()), fashion(Pictures), epochs, [Clock()]),
    "lean": lambda epochs: fit(Lean(Dense()), fashion(LeanPictures), epochs, [Clock()]),
    "tensors": lambda epochs: fit(Usual(Dense()), fashion(tensors), epochs, [Clock()]),
    "cnn": lambda epochs: fit(
        Usual(BaselineCNN(), smoothing=0.1), fashion(Pictures), epochs, [Clock()]
    ),
    "made-up": lambda rows: fit(Usual(Dense()), made_up(rows), 3),
    "bare": bare,
    "text": text,
}

if __name__ == "__main__":
    PROGRAMS[sys.argv[1]](*json.loads(sys.argv[2]))
