"""Healthy programs that resemble a fault in optimizers and weight decay."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.utils.data import DataLoader, TensorDataset

from tests.guards.programs import (
    BATCH,
    DECAY,
    FEATURES,
    LR,
    SIZES,
    WIDTH,
    Classifier,
    Layer,
    SteppedTogether,
    TakingTurns,
    TiedLanguageModel,
    Unfreezing,
    draws,
    fit,
    grouped_adamw,
    mlp,
    ndim_groups,
    table,
    token_data,
    with_backbone,
)


@draws()
def test_unfrozen_layer_added(guards):
    """A layer is unfrozen in the second epoch and joins the optimizer in new groups."""
    fit(guards, Unfreezing(tell_optimizer=True))


@draws()
def test_tied_embeddings(guards):
    """The tied matrix has two names but appears once in the optimizer."""
    fit(guards, Classifier(TiedLanguageModel()), token_data())


@draws()
def test_gradient_accumulation(guards):
    """Weights move only on every second batch."""
    fit(guards, accumulate_grad_batches=2)


@draws()
def test_gan_with_two_optimizers(guards):
    """Two hand-stepped optimizers own half of the weights each; there is no validation."""

    class Gan(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator = nn.Sequential(nn.Linear(4, FEATURES), nn.BatchNorm1d(FEATURES))
            self.critic = mlp(nn.Dropout(0.2))

        def update(self, optimizer, loss_of):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss_of(self.generator(torch.randn(BATCH, 4).to(self.device))))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

        def verdict(self, x, label):
            return F.cross_entropy(self.critic(x), torch.full((len(x),), label).to(x.device))

        def training_step(self, batch, batch_idx):
            for_generator, for_critic = self.optimizers()
            self.update(for_generator, lambda fake: self.verdict(fake, 1))
            self.update(for_critic, lambda fake: self.verdict(fake, 0) + self.verdict(batch[0], 1))

        def configure_optimizers(self):
            return [Adam(part.parameters(), lr=LR) for part in (self.generator, self.critic)]

    class Module(pl.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.rows = TensorDataset(table(SIZES[0])[0])

        def train_dataloader(self):
            return DataLoader(self.rows, BATCH, shuffle=True)

    fit(guards, Gan(), Module())


@draws()
def test_groups_carry_labels_and_scales(guards):
    def optimizer(module):
        labels = {"name": "all", "lr_scale": 0.5, "layer_id": 3, "decay": True, "base_lr": LR}
        labels["weight_decay_end"] = 0.4
        adamw = AdamW([{**group, **labels} for group in ndim_groups(module)], lr=LR)
        return [adamw], [torch.optim.lr_scheduler.OneCycleLR(adamw, LR, total_steps=2)]

    fit(guards, Classifier(optimizer=optimizer))


@draws()
def test_adam_with_decoupled_decay(guards):
    fit(guards, Classifier(optimizer=lambda m: Adam(ndim_groups(m), decoupled_weight_decay=True)))


@draws()
def test_frozen_biases_in_a_decayed_group(guards):
    net = mlp()
    for layer in (net[0], net[-1]):
        layer.bias.requires_grad_(False)
    fit(guards, Classifier(net, lambda module: AdamW(module.parameters())))


@draws()
def test_ridge_on_a_bare_vector(guards):
    weights = nn.Parameter(torch.randn(FEATURES))
    net = Layer(lambda s, x: torch.stack([x @ s.w, -x @ s.w], 1), w=weights)
    fit(guards, Classifier(net, lambda module: SGD(module.parameters(), weight_decay=DECAY)))


@draws()
def test_parameter_updated_by_hand(guards):
    class Model(Classifier):
        @torch.no_grad()
        def on_train_batch_end(self, *_):
            for parameter in self.net[1].parameters():
                parameter -= LR * parameter.grad
                parameter.grad = None

    fit(guards, Model(with_backbone(), lambda module: grouped_adamw(module.net[0])))


@draws()
def test_two_optimizers_split_one_gradient(guards):
    net = with_backbone()
    fit(guards, SteppedTogether(net, lambda module: [grouped_adamw(part) for part in net]))


@draws()
def test_closure_optimizer(guards):
    fit(guards, Classifier(mlp(), lambda m: torch.optim.LBFGS(m.parameters(), 0.1, max_iter=2)))


@draws()
def test_an_encoder_shared_by_optimizers_that_take_turns(guards):
    net = mlp(nn.Linear(WIDTH, WIDTH))
    parts = net[:2], net[:1], net[2:]
    fit(guards, TakingTurns(net, lambda module: [grouped_adamw(part) for part in parts]))


@draws()
def test_lr_scale_applied_by_a_hook(guards):
    """The rates are still alike when the first batch starts."""

    def optimizer(module):
        layers = zip((module.net[0], module.net[-1]), (0.1, 1.0), strict=True)
        return SGD([{"params": part.parameters(), "lr_scale": n} for part, n in layers], lr=LR)

    class Model(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = LR * group["lr_scale"]

    fit(guards, Model(mlp(), optimizer))
