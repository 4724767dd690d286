import copy

import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn

from heldout.config.schema import OptimizerSettings
from heldout.module import Module
from heldout.optim import Muon, build_optimizer
from heldout.task import Task
from heldout_callbacks import decay_groups


def small_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.Flatten(), nn.Linear(8, 1))


def built(net, **keys):
    module = Module(net, Task("binary", ("no", "yes")))
    module.trainer = Trainer(accelerator="cpu", logger=False)
    return build_optimizer(module, OptimizerSettings(**keys), 0.1)


def test_muon_evens_out_a_kernels_update_and_leaves_the_rest_to_adamw():
    ours, stock, before = small_net(), small_net(), small_net()[0].weight.detach()
    rows = torch.linalg.qr(torch.randn(36, 8)).Q.T * torch.linspace(1, 8, 8)[:, None]
    for net, kind in ((ours, Muon), (stock, torch.optim.AdamW)):
        for weight in net.parameters():
            weight.grad = rows.reshape(weight.shape) if weight.ndim == 4 else weight.detach() + 1
        kind(decay_groups(net, 0.5), 0.1).step()
    update = (before * (1 - 0.1 * 0.5) - ours[0].weight.detach()).flatten(1) / 0.1
    values = torch.linalg.svdvals(update)
    assert values.max() / values.min() < 2  # the gradient's ratio is 8
    assert update.square().mean().sqrt() == pytest.approx(0.2, rel=0.2)
    torch.testing.assert_close(list(ours.parameters())[1:], list(stock.parameters())[1:])


def test_l1_under_muon_stops_at_exactly_zero():
    net = small_net()
    optimizer = built(net, name="muon", l1=100.0)
    net(torch.randn(2, 4, 3, 3)).sum().backward()
    optimizer.step()
    assert not net[0].weight.any()


def test_a_submodule_may_learn_faster():
    net = small_net()
    net[2].lr_multiplier = 10.0
    groups = built(net, weight_decay=0.5).param_groups
    rates = [(group["lr"], group["weight_decay"], len(group["params"])) for group in groups]
    assert rates == [(0.1, 0.5, 1), (0.1, 0, 1), (1, 0.05, 1), (1, 0, 1)]
    assert groups[2]["params"][0] is net[2].weight


@pytest.mark.parametrize("name", ["adamw", "muon", "sgd"])
def test_an_optimizer_goes_on_from_its_saved_state(name):
    def step(net, optimizer):
        net.zero_grad()
        net(torch.ones(2, 4, 3, 3)).square().sum().backward()
        optimizer.step()

    net = small_net()
    optimizer = built(net, name=name)
    step(net, optimizer)
    again = copy.deepcopy(net)
    resumed = built(again, name=name)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(net, optimizer)
    step(again, resumed)
    torch.testing.assert_close(again.state_dict(), net.state_dict(), rtol=0, atol=0)
