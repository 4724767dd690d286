"""Parts for tiny Lightning programs, and the way to run one under the guards.

A program is a function of `guards`, a list of callbacks to add to each Trainer that it builds.
"""

import functools
import os
import socket
import warnings
import zlib

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.optim import AdamW
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, random_split
from torchmetrics.classification import BinaryAccuracy

from heldout_callbacks import GuardError, Guards, GuardWarning

FEATURES, WIDTH, BATCH = 8, 16, 32
SIZES = (128, 64, 64)
ROWS = sum(SIZES)
LR, DECAY = 0.02, 0.05
DEVICE = {"accelerator": "cpu"}  # benchmarks/faults.py may choose another


def alarms(program, *callbacks):
    """Run a program, seeded by its name, and return the errors and warnings that it drew."""
    callbacks = list(callbacks) or [Guards(unlock_test=True)]
    torch.manual_seed(zlib.crc32(program.__name__.encode()))
    raised = []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            program(callbacks)
        except GuardError as error:
            raised.append(error.finding)
    skipped = [why for c in callbacks for why in getattr(c, "not_checked", {}).values()]
    assert not [why for why in skipped if why.startswith("the check failed")], skipped
    return [w.message.finding for w in seen if isinstance(w.message, GuardWarning)] + raised


def checks(program, *callbacks):
    return {finding.check for finding in alarms(program, *callbacks)}


def draws(*expected, unchecked=()):
    """Make a test of a program: it draws exactly these checks, or none if it is healthy."""

    def make_test(program):
        def test():
            guards = Guards(unlock_test=True)
            found = alarms(program, guards)
            assert set(unchecked) <= guards.not_checked.keys()
            assert {f.check for f in found} == set(expected), (guards.findings, guards.not_checked)

        test.__doc__, test.program, test.checks = program.__doc__, program, expected
        test.unchecked = unchecked
        return test

    return make_test


# ---------------------------------------------------------------------------- data


def table(rows=ROWS, threshold=0.0):
    """Features and a noisy binary label that no single column determines."""
    x = torch.randn(rows, FEATURES)
    return x, (x[:, :4].sum(1) + 0.5 * torch.randn(rows) > threshold).long()


def in_order(dataset):
    return [Subset(dataset, part.tolist()) for part in torch.arange(ROWS).split(SIZES)]


def at_random(dataset):
    return random_split(dataset, SIZES, generator=torch.Generator().manual_seed(0))


class Data(pl.LightningDataModule):
    def __init__(self, train, val, test, batch_size=BATCH):
        super().__init__()
        self.train_set, self.val_set, self.test_set = train, val, test
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.batch_size)

    def test_dataloader(self):
        return DataLoader(self.test_set, self.batch_size)


class TwoLoaders(Data):
    def val_dataloader(self):
        return [
            DataLoader(rows, self.batch_size) for rows in (self.val_set, TensorDataset(*table(64)))
        ]


def splits():
    return in_order(TensorDataset(*table()))


class Jittered(Dataset):
    """Random augmentation, drawn again at every read."""

    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        x, y = self.source[index]
        return x + 0.5 * torch.randn_like(x), y


def visits():
    """Eight similar, consecutive rows per patient."""
    patient = torch.arange(ROWS) // 8
    x, y = (column[patient] for column in table(ROWS // 8))
    x = x + 0.1 * torch.randn_like(x)
    return [{"x": x[i], "y": y[i], "patient_id": patient[i]} for i in range(ROWS)]


def windows():
    """Stride-one windows over a series; the label is the sign of the next value."""
    rows = torch.randn(ROWS + FEATURES).unfold(0, FEATURES + 1, 1)
    return TensorDataset(rows[:, :-1].clone(), (rows[:, -1] > 0).long())


def standardised(fit_rows):
    x, y = table()
    x = 3 * x + 5
    return TensorDataset((x - x[fit_rows].mean(0)) / x[fit_rows].std(0), y)


# -------------------------------------------------------------------------- models


def ndim_groups(module):
    trainable = [p for p in module.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trainable if p.ndim > 1], "weight_decay": DECAY},
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
    ]


def grouped_adamw(module):
    return AdamW(ndim_groups(module), lr=LR)


def mlp(*middle):
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), *middle, nn.ReLU(), nn.Linear(WIDTH, 2))


def regularised():
    return mlp(nn.BatchNorm1d(WIDTH), nn.Dropout(0.2))


def with_backbone():
    backbone = nn.Sequential(
        nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(0.2)
    )
    return nn.Sequential(backbone, nn.Linear(WIDTH, 2))


class Layer(nn.Module):
    """A layer whose forward is `function(layer, x)`, holding the given attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def frozen(module):
    return module.requires_grad_(False).eval()


class Classifier(pl.LightningModule):
    def __init__(self, net=None, optimizer=grouped_adamw):
        super().__init__()
        self.net = regularised() if net is None else net
        self.make_optimizer = optimizer

    def forward(self, x):
        return self.net(x)

    def step(self, batch, stage):
        x, y = (batch["x"], batch["y"]) if isinstance(batch, dict) else batch
        logits = self(x)
        loss = F.cross_entropy(logits, y)
        self.report(stage, loss, logits, y)
        return loss

    def report(self, stage, loss, logits, y):
        if stage != "train":
            self.record(f"{stage}_loss", loss, y)

    def record(self, name, value, y):
        self.log(name, value, on_step=False, on_epoch=True, batch_size=len(y))

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        return self.step(batch, "val")

    def test_step(self, batch, batch_idx):
        return self.step(batch, "test")

    def configure_optimizers(self):
        return self.make_optimizer(self)


class Logging(Classifier):
    """Logs a loss and a score in every stage, which takes longer than the step itself."""

    def report(self, stage, loss, logits, y):
        self.record(f"{stage}_loss", loss, y)
        self.score(logits.argmax(1), y, stage)

    def score(self, predicted, y, stage):
        self.record(f"{stage}_acc", (predicted == y).float().mean(), y)


class Attention(nn.Module):
    def __init__(self, follows_mode):
        super().__init__()
        self.follows_mode = follows_mode

    def forward(self, x):
        tokens = x.view(len(x), 1, 4, -1)
        rate = 0.0 if self.follows_mode and not self.training else 0.3
        return F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=rate).flatten(1)


class TiedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens).mean(1)))


def token_data():
    tokens = torch.randint(50, (ROWS, FEATURES + 1))
    return Data(*in_order(TensorDataset(tokens[:, :-1], tokens[:, -1])))


class Unfreezing(Classifier):
    """Starts with a frozen first layer and releases it in the second epoch."""

    def __init__(self, tell_optimizer):
        super().__init__(mlp())
        self.net[0].requires_grad_(False)
        self.tell_optimizer = tell_optimizer

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)
            if self.tell_optimizer:
                for group in ndim_groups(self.net[0]):
                    self.trainer.optimizers[0].add_param_group(group)


class Worsening(Classifier):
    """Its second epoch is worse than its first, so the best and the last weights differ."""

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = 5.0


class Scored(Logging):
    """Logs `function(predicted, y)` batch by batch, under a name that tells nothing."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def score(self, predicted, y, stage):
        self.record(f"{stage}_figure", self.function(predicted, y), y)


class Accumulating(Logging):
    """Feeds `metric` in validation, and leaves it to subclasses to read and reset it."""

    def __init__(self):
        super().__init__()
        self.metric = BinaryAccuracy()

    def score(self, predicted, y, stage):
        if stage == "val":
            self.metric.update(predicted, y)


class SteppedTogether(Classifier):
    """One backward pass, then a step of each optimizer."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.step(batch, "train"))
        for optimizer in self.optimizers():
            optimizer.step()


class TakingTurns(Classifier):
    """A backward pass and a step for each optimizer."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.step(batch, "train"))
                optimizer.step()


class Preview(pl.Callback):
    """Predicts on a fixed input after every epoch."""

    def __init__(self, restore):
        self.restore = restore

    def on_train_epoch_end(self, trainer, pl_module):
        pl_module.eval()
        with torch.no_grad():
            pl_module(torch.ones(4, FEATURES, device=pl_module.device))
        if self.restore:
            pl_module.train()


# ------------------------------------------------------------------------- running


def keep_best(monitor="val_loss", mode="min", folder="checkpoints", **options):
    return ModelCheckpoint(folder, monitor=monitor, mode=mode, **options)


def fit(guards, model=None, data=None, callbacks=(), ckpt_path=None, **options):
    """Train for two epochs. Unless a callback stops or saves, one watches val_loss in vain."""
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    if not saves and not any(isinstance(callback, EarlyStopping) for callback in callbacks):
        callbacks = [*callbacks, EarlyStopping("val_loss", patience=100, strict=False)]
    trainer = pl.Trainer(
        callbacks=[*callbacks, *guards],
        enable_checkpointing=saves,
        enable_model_summary=False,
        enable_progress_bar=False,
        **{**DEVICE, "max_epochs": 2, "devices": 1, "logger": False, **options},
    )
    model = Classifier() if model is None else model
    data = Data(*splits()) if data is None else data
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
    return trainer


fit_one_epoch = functools.partial(fit, max_epochs=1)


def fit_and_test(guards, model=None, data=None, callbacks=(), **options):
    """Fit and test the best weights: by val_loss, unless a checkpoint is given."""
    if not any(isinstance(callback, ModelCheckpoint) for callback in callbacks):
        callbacks = [*callbacks, keep_best()]
    return evaluate_best(fit(guards, model, data, callbacks, **options))


def evaluate_best(trainer):
    trainer.test(datamodule=trainer.datamodule, ckpt_path="best", verbose=False)
    return trainer


def in_two_processes(function):
    """Call `function(rank)` in two forks of this process, set up as torchrun would."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def run_rank(rank):
        place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
        os.environ.update({name: str(value) for name, value in place.items()})
        function(rank)

    torch.multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")
