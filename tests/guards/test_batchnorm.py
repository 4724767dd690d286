"""Running statistics that do not describe the training batches, and some that do."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD
from torch.utils.data import TensorDataset

from tests.guards.programs import (
    WIDTH,
    Classifier,
    Data,
    checks,
    draws,
    fit,
    in_order,
    mlp,
    ndim_groups,
    table,
    with_backbone,
)

STALE = "batchnorm-stale"


def normalized(guards, momentum, **options):
    x, y = table()
    model = Classifier(mlp(nn.BatchNorm1d(WIDTH, momentum=momentum)))
    fit(guards, model, Data(*in_order(TensorDataset(3 * x + 20, y))), **options)


@pytest.mark.parametrize(
    ("momentum", "found"),
    [(0.0, {STALE}), (0.001, {STALE}), (0.99, {STALE}), (0.1, set()), (None, set())],
)
def test_batchnorm_momentum(momentum, found):
    assert checks(lambda guards: normalized(guards, momentum)) == found


@draws(STALE)
def test_a_batchnorm_that_calls_other_kernels_in_training_as_syncbatchnorm_does(guards):
    class Synced(nn.SyncBatchNorm):
        def forward(self, x):
            if not self.training:
                return super().forward(x)
            return (x - x.mean(0)) / x.std(0) * self.weight + self.bias

    fit(guards, Classifier(mlp(Synced(WIDTH, momentum=0.0))))


@pytest.mark.parametrize(("together", "found"), [(False, {STALE}), (True, set())])
def test_one_batchnorm_for_two_sources(together, found):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            x, y = batch
            both = [self(torch.cat([x, x + 9]))] if together else [self(x), self(x + 9)]
            return F.cross_entropy(torch.cat(both), y.repeat(2))

    def program(guards):
        fit(guards, Model(with_backbone(), lambda m: SGD(ndim_groups(m), 0.2)), max_epochs=8)

    assert checks(program) == found
