"""Mistakes in what a loss is given, each beside a healthy look-alike."""

import pytest
import torch.nn.functional as F
from torch import nn

from tests.guards.programs import (
    FEATURES,
    Classifier,
    checks,
    fit,
)


class WithLoss(Classifier):
    def __init__(self, loss, outputs):
        super().__init__(nn.Linear(FEATURES, outputs))
        self.loss = loss

    def step(self, batch, stage):
        loss = self.loss(self(batch[0]), batch[1])
        self.record(f"{stage}_loss", loss, batch[1])
        return loss


def pairwise(scores, y):
    return F.softplus((scores - scores.T) * (y[:, None] - y).sign()).mean()


def focal(scores, y):
    return -F.nll_loss(scores.softmax(1), y, reduction="none").neg().log().mean()


BROADCAST, INPUT = {"loss-broadcasts"}, {"loss-wrong-input"}
LOSSES = {
    "a column less a row": (1, lambda s, y: (s - y).square().mean(), BROADCAST),
    "a row against a column": (1, lambda s, y: F.l1_loss(s[:, 0], y[:, None] * 1.0), BROADCAST),
    "cross-entropy by hand": (1, lambda s, y: -(y * F.logsigmoid(s)).mean(), BROADCAST),
    "squeezed": (1, lambda s, y: (s.squeeze(1) - y).square().mean(), set()),
    "quantiles": (3, lambda s, y: (s - y[:, None]).abs().mean(), set()),
    "pairs on purpose": (1, pairwise, set()),
    "energy distance": (1, lambda s, y: (s[:, 0][:, None] - y).abs().mean(), set()),
    "softmax twice": (2, lambda s, y: F.cross_entropy(s.softmax(1), y), INPUT),
    "sigmoid twice": (
        1,
        lambda s, y: F.binary_cross_entropy_with_logits(s.sigmoid().view(-1), y.float()),
        INPUT,
    ),
    "logits into nll_loss": (2, F.nll_loss, INPUT),
    "log_softmax twice": (2, lambda s, y: F.cross_entropy(s.log_softmax(1), y), set()),
    "log of softmax": (2, lambda s, y: F.nll_loss(s.softmax(1).log(), y), set()),
    "soft targets": (2, lambda s, y: F.cross_entropy(s, s.detach().mul(2).softmax(1)), set()),
    "nll_loss to pick": (2, focal, set()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    outputs, loss, found = LOSSES[name]
    assert checks(lambda guards: fit(guards, WithLoss(loss, outputs), max_epochs=1)) == found
