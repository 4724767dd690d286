"""Held-out rows on another scale or with other labels, and batches that hold one class."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from heldout_callbacks import LeakageCheck
from tests.guards.feeds import feed
from tests.guards.programs import Classifier, Data, alarms, draws, fit, mlp, table

SCALE, MISSING = "scale-differs", "class-missing"


def blobs(rows=384, classes=4, chances=None, seed=0):
    centres = 2 * torch.randn(classes, 8, generator=torch.Generator().manual_seed(seed))
    y = torch.multinomial(torch.tensor(chances or [1.0] * classes), rows, replacement=True)
    return centres[y] + torch.randn(rows, 8), y


def changed(train=lambda *row: row, val=lambda *row: row, make=blobs):
    return TensorDataset(*train(*make())), TensorDataset(*val(*(part[:128] for part in make())))


def images():
    y = torch.randint(2, (384,))
    return F.interpolate(torch.rand(384, 3, 4, 4), size=16, mode="bilinear") ** 2, y


def inputs(function):
    return lambda x, y: (function(x), y)


def prices():
    x = torch.randn(384, 8)
    return x, 200 + 50 * x[:, :4].sum(1)


def by_class(x, y):
    return x[y.argsort()], y.sort().values


def unshuffled(rows, **options):
    return DataLoader(TensorDataset(*rows), 32, **options), TensorDataset(*blobs(128))


def rebalanced():
    train, val = (blobs(rows, 2, [0.9, 0.1]) for rows in (384, 128))
    sampler = WeightedRandomSampler(1 / train[1].bincount()[train[1]], 384)
    return DataLoader(TensorDataset(*train), 32, sampler=sampler), TensorDataset(*val)


def undersampled():
    x, y = by_class(*blobs(2000, 2, [0.9, 0.1]))
    rows = torch.arange(-100, 100)
    return TensorDataset(x[rows], y[rows]), TensorDataset(*blobs(128, 2, [0.9, 0.1]))


def trend():
    x = torch.randn(512, 8).add(0.2).cumsum(0)
    return TensorDataset(x[:448], x[:448].sum(1)), TensorDataset(x[448:], x[448:].sum(1))


def four_of_each():
    """Metric learning's sampler: several classes a batch, and several rows of each."""
    y = torch.stack([torch.randperm(16)[:8] for _ in range(12)]).flatten().repeat_interleave(4)
    val = TensorDataset(torch.randn(128, 8), torch.arange(128) % 16)
    return DataLoader(TensorDataset(torch.randn(384, 8), y), 32), val


CASES = {
    "raw numbers": (lambda: changed(val=inputs(lambda x: 20 * x + 120)), SCALE),
    "not centred": (lambda: changed(val=inputs(lambda x: x + 30)), SCALE),
    "one column in cents": (
        lambda: changed(val=inputs(lambda x: x * (1 + 99 * torch.eye(8)[2]))),
        SCALE,
    ),
    "bytes": (lambda: changed(val=inputs(lambda x: x.mul(255).byte()), make=images), SCALE),
    "Normalize(0.5, 0.5) left out": (
        lambda: changed(inputs(lambda x: 2 * x - 1), make=images),
        SCALE,
    ),
    "raw targets": (lambda: changed(lambda x, y: (x, (y - 200) / 100), make=prices), SCALE),
    "noise in training": (lambda: changed(inputs(lambda x: x + torch.randn_like(x))), None),
    "padded crops": (
        lambda: changed(inputs(lambda x: F.pad(x, (4, 0, 4, 0))[..., :16, :16]), make=images),
        None,
    ),
    "brightness": (
        lambda: changed(inputs(lambda x: x * (0.5 + torch.rand(384, 1, 1, 1))), make=images),
        None,
    ),
    "a mild shift": (lambda: changed(val=inputs(lambda x: 1.3 * x + 1)), None),
    "a trend": (trend, None),
    "labels from one": (lambda: changed(val=lambda x, y: (x, y + 1)), MISSING),
    "other numbers": (lambda: changed(val=lambda x, y: (x, (y + 1) % 4)), "labels-swapped"),
    "yes and no swapped": (
        lambda: changed(val=lambda x, y: (x, 1 - y), make=table),
        "labels-swapped",
    ),
    "rare in both": (lambda: changed(make=lambda: blobs(384, 2, [0.9, 0.1])), None),
    "a sampler rebalances training": (rebalanced, None),
    "training is undersampled": (undersampled, None),
    "unlabelled training rows": (
        lambda: changed(lambda x, y: (x, y.where(x[:, 0] * 1e3 % 1 < 0.3, -1))),
        None,
    ),
    "validation in class order": (lambda: changed(val=by_class), None),
    "training in class order": (lambda: unshuffled(by_class(*blobs())), "one-class-batches"),
    "the same, shuffled": (lambda: unshuffled(by_class(*blobs()), shuffle=True), None),
    "unshuffled, in no order": (lambda: unshuffled(blobs()), None),
    "four of each class": (four_of_each, None),
}


@pytest.mark.parametrize("name", CASES)
def test_splits(name):
    make, check = CASES[name]
    found = alarms(lambda guards: feed(guards, *make(), max_epochs=1), LeakageCheck())
    assert {finding.check for finding in found} == {check} - {None}, found


@draws()
def test_the_training_step_scales_its_own_inputs(guards):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            return self.step((batch[0] / 255, batch[1]), "train")

    fit(
        guards,
        Model(mlp()),
        Data(*changed(inputs(lambda x: 255 * x), make=table), None),
        max_epochs=1,
    )


@draws()
def test_few_shot_classes_are_disjoint_by_design(guards):
    class Model(Classifier):
        def step(self, batch, stage):
            return super().step((batch[0], batch[1].unique(return_inverse=True)[1]), stage)

    rows = changed(val=lambda x, y: (x, y + 2), make=table)
    fit(guards, Model(), Data(*rows, None), max_epochs=1)
