"""Parameters that never learn, each beside a healthy look-alike."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.guards.programs import (
    FEATURES,
    WIDTH,
    Classifier,
    Layer,
    draws,
    fit,
    fit_one_epoch,
    mlp,
)

IDLE = "parameter-never-learns"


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
