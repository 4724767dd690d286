"""What a next-token model may see, and what it must be scored on."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Adam
from torch.utils.data import DataLoader

from tests.guards.feeds import Idle, trainer
from tests.guards.loops import alarms_of
from tests.guards.programs import LR, alarms

TOKENS, WIDTH, LENGTH = 20, 8, 10
FUTURE, COPY = {"future-tokens-seen"}, {"labels-not-shifted"}


class Decoder(nn.Module):
    def __init__(self, causal=lambda training: True, time_first=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        self.causal, self.time_first = causal, time_first

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x.transpose(0, 1) if self.time_first else x
        x = x + F.scaled_dot_product_attention(x, x, x, is_causal=self.causal(self.training))
        return self.head(x.transpose(0, 1) if self.time_first else x)


def shifted(net, tokens):
    return F.cross_entropy(net(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].contiguous().view(-1))


def shifted_time_first(net, tokens):
    return F.cross_entropy(net(tokens.T[:-1]).flatten(0, 1), tokens.T[1:].flatten())


def unshifted(net, tokens):
    return F.cross_entropy(net(tokens).flatten(0, 1), tokens.flatten())


def responses_only(net, tokens):
    targets = F.pad(tokens[:, 1:], (0, 1), value=-100)
    targets[:, :4] = -100
    return F.cross_entropy(net(tokens).flatten(0, 1), targets.flatten())


CASES = {
    "causal": (Decoder, shifted, set()),
    "responses only": (Decoder, responses_only, set()),
    "time first": (lambda: Decoder(time_first=True), shifted_time_first, set()),
    "an autoencoder": (lambda: Decoder(lambda _: False), unshifted, set()),
    "no mask": (lambda: Decoder(lambda _: False), responses_only, FUTURE),
    "no mask, time first": (lambda: Decoder(lambda _: False, True), shifted_time_first, FUTURE),
    "a mask in training only": (lambda: Decoder(lambda training: training), shifted, FUTURE),
    "targets not shifted": (Decoder, unshifted, COPY),
}


@pytest.mark.parametrize("name", CASES)
def test_in_a_loop_without_loaders(name):
    make, loss, found = CASES[name]

    def program():
        net = make()
        optimizer = Adam(net.parameters(), LR)
        for tokens in torch.randint(TOKENS, (6, 16, LENGTH)):
            optimizer.zero_grad()
            loss(net, tokens).backward()
            optimizer.step()
        with torch.no_grad():
            loss(net.eval(), torch.randint(TOKENS, (16, LENGTH)))

    assert alarms_of(program) == found


def test_targets_not_shifted_in_batches_of_one_row():
    def program():
        net = Decoder()
        optimizer = Adam(net.parameters(), LR)
        for tokens in torch.randint(TOKENS, (6, 1, 16 * LENGTH)):
            optimizer.zero_grad()
            unshifted(net, tokens).backward()
            optimizer.step()

    assert alarms_of(program) == COPY


@pytest.mark.parametrize("name", ["causal", "no mask", "targets not shifted"])
def test_in_a_lightning_step_that_calls_the_layers_one_by_one(name):
    make, loss, found = CASES[name]

    class Model(Idle):
        def training_step(self, batch):
            value = loss(self.net.forward, batch)
            self.log("loss", value)
            return value

        validation_step = training_step

    def program(guards):
        model = Model()
        model.net, model.weight = make(), None
        data = (DataLoader(torch.randint(TOKENS, (64, LENGTH)), 16) for _ in range(2))
        trainer(guards, max_epochs=1).fit(model, *data)

    assert {finding.check for finding in alarms(program)} == found
