"""Plain Lightning classes that know nothing of heldout, with problems planted in them."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset


class Base(L.LightningModule):
    def __init__(self, net, lr, weight_decay=0.0, fault=""):
        super().__init__()
        self.net, self.lr, self.weight_decay, self.fault = net, lr, weight_decay, fault

    def training_step(self, batch, index):
        return self.scores(batch)["loss"]

    def validation_step(self, batch, index):
        self.log_dict({f"val_{name}": value for name, value in self.scores(batch).items()})

    def configure_optimizers(self):
        part = self.net[-1] if self.fault == "head only" else self
        return torch.optim.AdamW(part.parameters(), self.lr, weight_decay=self.weight_decay)


def mlp(inputs, hidden, outputs, dropout=0.0, fault=""):
    layers = []
    for size in (inputs, hidden):
        norm = [nn.BatchNorm1d(hidden, momentum=1e-5)] * (fault == "stale")
        activation = nn.Identity() if fault == "linear" else nn.ReLU()
        layers += [nn.Linear(size, hidden), *norm, activation, nn.Dropout(dropout)]
    if fault == "dead":
        nn.init.constant_(layers[0].bias, -20)
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


class Classifier(Base):
    def __init__(self, inputs=8, hidden=48, dropout=0.0, lr=3e-3, weight_decay=0.0, fault=""):
        super().__init__(mlp(inputs, hidden, 4, dropout, fault), lr, weight_decay, fault)

    def scores(self, batch):
        x, y = batch
        logits = self.net(x)
        return {"loss": F.cross_entropy(logits, y), "acc": (logits.argmax(1) == y).float().mean()}


class Regressor(Base):
    def __init__(self, inputs=8, hidden_dim=48, learning_rate=3e-3, decay=0.0, fault=""):
        super().__init__(mlp(inputs, hidden_dim, 1, 0, fault), learning_rate, decay, fault)

    def scores(self, batch):
        predicted = self.net(batch["x"])
        predicted = predicted if self.fault == "broadcast" else predicted[:, 0]
        return {"loss": (predicted - batch["y"]).square().mean()}


class Segmenter(Base):
    """Its learning rate is no argument, as in many a module."""

    def __init__(self, channels=8, fault=""):
        layers = [nn.Conv2d(1, channels, 3, padding=1), nn.ReLU()]
        layers += [
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(channels, 1, 1),
        ]
        lr = {"slow": 1e-6, "fast": 3.0}.get(fault, 1e-2)
        super().__init__(nn.Sequential(*layers), lr, 0, fault)

    def scores(self, batch):
        image, mask = batch
        hidden = self.net[:-1](image)
        logits = self.net[-1](hidden.detach() if self.fault == "detached" else hidden)
        found = (logits > 0).float()
        dice = (2 * (found * mask).sum((1, 2, 3)) / (found + mask).sum((1, 2, 3))).mean()
        return {"loss": F.binary_cross_entropy_with_logits(logits, mask), "dice": dice}


class Autoencoder(Base):
    def __init__(self, latent=8, hidden=48, lr=3e-3):
        super().__init__(nn.Sequential(mlp(32, hidden, latent), mlp(latent, hidden, 32)), lr)

    def scores(self, batch):
        return {"loss": F.mse_loss(self.net(batch[0]), batch[0])}


class Data(L.LightningDataModule):
    """`kind` is classes, numbers, masks or signals. `trouble` is what is done to them."""

    def __init__(self, kind="classes", rows=1000, columns=8, noise=0.1, trouble="", seed=0):
        super().__init__()
        self.kind, self.noise, self.columns = kind, noise, columns
        torch.manual_seed(seed)
        self.mixing = torch.randn(5, 32) / 5**0.5
        (x, y), (new_x, new_y) = self.draw(rows), self.draw(300)
        if trouble == "shuffled":
            y, new_y = y[torch.randperm(rows)], new_y[torch.randperm(300)]
        elif trouble == "copies":
            new_x[:150], new_y[:150] = x[:150], y[:150]
        elif trouble == "answer":
            x[:, -1], new_x[:, -1] = y, new_y
        elif trouble == "renumbered":
            new_y = (new_y + 1) % 4
        elif trouble == "other scale":
            new_x = 1 - new_x if kind == "masks" else 3 * new_x + 2
        self.train_set, self.val_set = self.dataset(x, y), self.dataset(new_x, new_y)

    def draw(self, rows):
        x = torch.randn(rows, self.columns)
        noisy = x + self.noise * torch.randn_like(x)
        if self.kind == "classes":
            return x, 2 * (noisy[:, 0] * noisy[:, 1] > 0) + (noisy[:, 2] + noisy[:, 3] > 0)
        if self.kind == "numbers":
            return x, noisy[:, 0] * noisy[:, 1] + noisy[:, 2] + noisy[:, 3].abs()
        if self.kind == "signals":
            return x[:, :5] @ self.mixing + self.noise * torch.randn(rows, 32), torch.arange(rows)
        grid, centre = torch.arange(12.0), 3 + 6 * torch.rand(2, rows, 1, 1, 1)
        mask = ((grid[:, None] - centre[0]) ** 2 + (grid - centre[1]) ** 2 < 9).float()
        return mask + self.noise * torch.randn_like(mask), mask

    def dataset(self, x, y):
        return StackDataset(x=x, y=y) if self.kind == "numbers" else TensorDataset(x, y)

    def train_dataloader(self):
        return DataLoader(self.train_set, 32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, 32)


KINDS = {Classifier: "classes", Regressor: "numbers", Segmenter: "masks", Autoencoder: "signals"}
FEW = {"rows": 200, "columns": 60}
# The cause, a name, the module, its arguments, those of the data, and the epochs if not 12.
PROBLEMS = [
    (None, "classifier", Classifier, {}, {}),
    (None, "noisy classes", Classifier, {"dropout": 0.1}, {"noise": 0.5, "rows": 2000}, 8),
    (None, "regressor", Regressor, {}, {}),
    (None, "noisy numbers", Regressor, {}, {"noise": 0.6, "rows": 2000}, 8),
    (None, "segmenter", Segmenter, {}, {"rows": 400, "noise": 0.3}),
    (None, "noisy masks", Segmenter, {}, {"rows": 400, "noise": 1.0}),
    (None, "autoencoder", Autoencoder, {}, {}),
    (None, "noisy signals", Autoencoder, {}, {"noise": 0.5}),
    ("optimization", "low rate", Classifier, {"lr": 1e-6}, {}),
    ("optimization", "high rate", Regressor, {"learning_rate": 2.0}, {}),
    ("optimization", "fixed low rate", Segmenter, {"fault": "slow"}, {"rows": 400}),
    ("optimization", "fixed high rate", Segmenter, {"fault": "fast"}, {"rows": 400}),
    ("optimization", "autoencoder's rate", Autoencoder, {"lr": 1e-5}, {}),
    ("optimization", "stale statistics", Classifier, {"fault": "stale"}, {}),
    ("optimization", "broadcast", Regressor, {"fault": "broadcast"}, {}),
    ("optimization", "head only", Classifier, {"fault": "head only"}, {}),
    ("optimization", "detached", Segmenter, {"fault": "detached"}, {"rows": 400, "noise": 0.7}),
    ("optimization", "dead units", Regressor, {"fault": "dead"}, {}),
    ("underfitting", "narrow", Classifier, {"hidden": 2}, {}),
    ("underfitting", "no activation", Regressor, {"fault": "linear"}, {}),
    ("underfitting", "dropout", Classifier, {"dropout": 0.9}, {}),
    ("underfitting", "bottleneck", Autoencoder, {"latent": 1}, {}),
    ("underfitting", "one epoch", Regressor, {}, {}, 1),
    ("overfitting", "few classes", Classifier, {"inputs": 60}, FEW, 40),
    ("overfitting", "few numbers", Regressor, {"inputs": 60}, FEW, 40),
    ("overfitting", "few signals", Autoencoder, {"hidden": 128}, {"rows": 40, "noise": 0.7}, 200),
    ("leakage", "copies", Classifier, {}, {"trouble": "copies", "noise": 0.5}),
    ("leakage", "answer", Regressor, {}, {"trouble": "answer"}),
    ("shift", "renumbered", Classifier, {}, {"trouble": "renumbered"}),
    ("shift", "other scale", Regressor, {}, {"trouble": "other scale"}),
    ("shift", "inverted", Segmenter, {}, {"trouble": "other scale", "rows": 400}),
    ("no_signal", "shuffled classes", Classifier, {}, {"trouble": "shuffled"}),
    ("no_signal", "shuffled numbers", Regressor, {}, {"trouble": "shuffled"}),
]


def keys(module, arguments, data, epochs=12, seed=0):
    """A problem's recipe."""
    data = {"kind": KINDS[module], "seed": seed, **data}
    return {
        "module": {"class_path": f"{__name__}.{module.__name__}", "init_args": arguments},
        "datamodule": {"class_path": f"{__name__}.Data", "init_args": data},
        "trainer.max_epochs": epochs,
        "seed": seed,
    }
