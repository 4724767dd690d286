"""Faults in the loss, the updates, the schedule and BatchNorm, each beside a healthy look-alike."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.data import TensorDataset

from heldout_callbacks import Guards, decay_groups
from tests.guards.programs import (
    FEATURES,
    LR,
    WIDTH,
    Classifier,
    Data,
    Layer,
    alarms,
    draws,
    fit,
    fit_one_epoch,
    grouped_adamw,
    in_order,
    keep_best,
    mlp,
    ndim_groups,
    splits,
    table,
    with_backbone,
)

STEPS = 12  # of three epochs
SCHEDULE, IDLE, STALE = "schedule-mismatch", "parameter-never-learns", "batchnorm-stale"


def checks(program):
    return {finding.check for finding in alarms(program)}


# ---------------------------------------------------------------------------- losses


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


# --------------------------------------------------------------------------- updates


@draws(IDLE)
def test_a_stray_detach(guards):
    fit_one_epoch(guards, Classifier(mlp(Layer(lambda s, x: x.detach()))))


@draws(IDLE)
def test_a_layer_that_forward_skips(guards):
    fit_one_epoch(guards, Classifier(mlp(Layer(lambda s, x: x, hidden=nn.Linear(WIDTH, WIDTH)))))


@draws(IDLE)
def test_the_first_block_called_in_place_of_the_second(guards):
    first, second = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(2))
    blocks = Layer(lambda s, x: s.first(s.first(x)), first=first, second=second)
    fit_one_epoch(guards, Classifier(mlp(blocks)))


@draws(IDLE)
def test_dead_units_only_decay(guards):
    net = mlp()
    for parameter in net.parameters():
        nn.init.constant_(parameter, -1.0 if parameter.ndim == 1 else 0.01)
    fit_one_epoch(guards, Classifier(net))


@draws(IDLE)
def test_manual_optimization_without_a_step(guards):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.step(batch, "train"))

    model = Model(mlp())
    model.automatic_optimization = False
    fit_one_epoch(guards, model)


@draws(IDLE)
def test_a_temperature_read_as_a_number(guards):
    scale = Layer(lambda s, x: x * s.temperature.item(), temperature=nn.Parameter(torch.ones(())))
    fit_one_epoch(guards, Classifier(mlp(scale)))


@draws()
def test_the_last_blocks_residual_leads_nowhere(guards):
    def forward(layer, x):
        forecast = 0
        for block in layer.blocks:
            x, forecast = x - block["back"](x), forecast + block["fore"](x)
        return forecast

    blocks = nn.ModuleList(
        nn.ModuleDict({"back": nn.Linear(FEATURES, FEATURES), "fore": nn.Linear(FEATURES, 2)})
        for _ in range(2)
    )
    fit(guards, Classifier(Layer(forward, blocks=blocks)))


@draws()
def test_a_head_that_joins_in_the_last_epoch(guards):
    class Model(Classifier):
        def forward(self, x):
            return self.net(x) + (self.late(x) if self.current_epoch == 1 else 0)

    model = Model()
    model.late = nn.Sequential(nn.Linear(FEATURES, 64), nn.Linear(64, 2))
    fit(guards, model)


@draws()
def test_a_target_network_that_is_not_yet_synced(guards):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            target = self.target(batch[0]).detach()
            return self.step(batch, "train") + F.mse_loss(self(batch[0]), target)

    model = Model(mlp())
    model.target = copy.deepcopy(model.net)
    fit(guards, model)


# ----------------------------------------------------------------------------- decay


def with_setting(optimizer, penalty=0.0):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            loss = self.step(batch, "train")
            return loss + penalty * self.net[0].weight.square().sum() if penalty else loss

    model = Model(optimizer=optimizer)
    model.hparams.weight_decay = 0.05
    return model


@draws("decay-not-applied")
def test_decay_setting_never_passed_on(guards):
    fit(guards, with_setting(lambda module: Adam(module.parameters(), LR)), max_epochs=1)


@draws()
def test_decay_setting_used_as_a_penalty(guards):
    fit(guards, with_setting(lambda module: Adam(module.parameters(), LR), 0.05), max_epochs=1)


@draws("decay-not-applied")
def test_decayed_group_is_empty(guards):
    def optimizer(module):
        return AdamW([{"params": []}, {"params": module.parameters(), "weight_decay": 0}], LR)

    fit(guards, Classifier(optimizer=optimizer), max_epochs=1)


@draws()
def test_a_decay_too_small_to_matter(guards):
    fit(guards, Classifier(optimizer=lambda m: Adam(m.parameters(), LR, weight_decay=1e-8)))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_muon_beside_adamw():
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.step(batch, "train"))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            hidden = self.net[0].weight
            rest = (p for p in self.parameters() if p is not hidden)
            return torch.optim.Muon([hidden], LR), AdamW(decay_groups(self, 0.05, only=rest), LR)

    model, guards = Model(), Guards()
    model.automatic_optimization = False
    assert alarms(lambda callbacks: fit(callbacks, model), guards) == []
    decayed = {row["weight_decay"]: row["names"] for row in guards.decay_groups}
    assert (decayed[0.1], decayed[0.05]) == (["net.0.weight"], ["net.4.weight"])


# ------------------------------------------------------------------------- schedules


UNVALIDATED = {"max_epochs": 3, "limit_val_batches": 0}


def scheduled(make, interval):
    def optimizer(module):
        adamw = grouped_adamw(module)
        return [adamw], [{"scheduler": make(adamw), "interval": interval}]

    return Classifier(mlp(), optimizer)


def cosine(length):
    return lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, length)


def function(factor):
    return lambda optimizer: lr_scheduler.LambdaLR(optimizer, factor)


def warm_up_then_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), cosine(STEPS - 2)(optimizer)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


# Each schedule, and the interval that it is meant for.
SCHEDULES = {
    "cosine over steps": (cosine(STEPS), "step"),
    "cosine over epochs": (cosine(3), "epoch"),
    "one cycle": (lambda o: lr_scheduler.OneCycleLR(o, LR, total_steps=STEPS), "step"),
    "warm-up": (function(lambda step: min(1, step / 8)), "step"),
    "warm-up, then cosine": (warm_up_then_cosine, "step"),
    "a cosine function": (function(lambda n: (1 + math.cos(math.pi * n / STEPS)) / 2), "step"),
    "linear over epochs": (function(lambda epoch: max(0, 1 - epoch / 3)), "epoch"),
    "a tenth each epoch": (lambda o: lr_scheduler.StepLR(o, 1), "epoch"),
}


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_is_reported_at_the_wrong_interval_only(name, interval):
    make, meant = SCHEDULES[name]
    found = checks(lambda guards: fit(guards, scheduled(make, interval), **UNVALIDATED))
    assert found == (set() if interval == meant else {SCHEDULE})


@draws(SCHEDULE)
def test_a_length_in_batches_under_gradient_accumulation(guards):
    fit(guards, scheduled(cosine(STEPS), "step"), accumulate_grad_batches=2, **UNVALIDATED)


@draws()
def test_warm_restarts(guards):
    model = scheduled(lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3), "step")
    fit(guards, model, **UNVALIDATED)


@draws()
def test_the_start_of_a_longer_schedule(guards):
    fit(guards, scheduled(cosine(100), "epoch"), **UNVALIDATED)


@pytest.mark.parametrize(("first", "found"), [(2, {SCHEDULE}), (4, set())])
def test_a_resume_that_lengthens_the_schedule(first, found):
    data, saver = Data(*splits()), keep_best(None)
    fit([], scheduled(cosine(first), "epoch"), data, [saver], max_epochs=2)

    def program(guards):
        model = scheduled(cosine(4), "epoch")
        fit(guards, model, data, [keep_best(None)], saver.best_model_path, max_epochs=4)

    assert checks(program) == found


# ------------------------------------------------------------------------- BatchNorm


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
