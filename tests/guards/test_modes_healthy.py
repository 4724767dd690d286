"""Healthy programs that resemble a fault in train and eval modes."""

import copy

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    StochasticWeightAveraging,
)
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.utils.checkpoint import checkpoint

from heldout_callbacks import decay_groups
from tests.guards.programs import (
    BATCH,
    DECAY,
    FEATURES,
    LR,
    WIDTH,
    Attention,
    Classifier,
    Layer,
    Preview,
    draws,
    fit,
    fit_and_test,
    frozen,
    keep_best,
    mlp,
    regularised,
    with_backbone,
)


@draws()
def test_no_dropout_or_norm(guards):
    """A plain network behaves alike in both modes, as it should."""
    fit(guards, Classifier(mlp()))


@draws()
def test_frozen_backbone_in_eval(guards):
    """The backbone is frozen on purpose: no gradients, no dropout, fixed statistics."""
    net = with_backbone()
    net[0].requires_grad_(False).eval()
    fit(guards, Classifier(net))


@draws()
def test_batchnorm_statistics_pinned(guards):
    """Only BatchNorm is held in eval mode while all weights train, a usual fine-tuning recipe."""
    net = with_backbone()
    net[0][1].eval()
    fit(guards, Classifier(net))


@draws()
def test_vae_samples_in_eval(guards):
    """A VAE draws its latent noise in every mode by design."""

    class Model(Classifier):
        def __init__(self):
            super().__init__(nn.Linear(FEATURES, 8))
            self.decoder = nn.Linear(4, FEATURES)

        def forward(self, x):
            mean, log_var = self.net(x).chunk(2, dim=1)
            latent = mean + (log_var / 2).exp() * torch.randn_like(mean)
            return self.decoder(latent), (mean**2 + log_var.exp() - log_var - 1).mean() / 2

        def step(self, batch, stage):
            x, y = batch
            rebuilt, divergence = self(x)
            loss = F.mse_loss(rebuilt, x) + divergence
            self.record(f"{stage}_loss", loss, y)
            return loss

    fit(guards, Model())


@draws()
def test_instance_and_group_norm(guards):
    """These norms keep no running statistics, yet treat every row on its own."""
    norms = nn.InstanceNorm1d(2, affine=True), nn.GroupNorm(1, 2)
    fit(guards, Classifier(mlp(nn.Unflatten(1, (2, -1)), *norms, nn.Flatten())))


@draws()
def test_ema_teacher_in_eval(guards):
    """A teacher copy stays in eval mode, outside the optimizer, and moves by averaging."""

    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.teacher = copy.deepcopy(self.net).requires_grad_(False).eval()

        def training_step(self, batch, batch_idx):
            agreement = F.mse_loss(self(batch[0]), self.teacher(batch[0]))
            return self.step(batch, "train") + 0.1 * agreement

        def on_train_batch_end(self, outputs, batch, batch_idx):
            student = self.net.state_dict()
            for name, value in self.teacher.state_dict().items():
                if value.is_floating_point():
                    value.lerp_(student[name], 0.1)

    fit(guards, Model())


@draws()
def test_functional_dropout_follows_mode(guards):
    """Functional and attention dropout are both switched off outside training."""

    class Block(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.3, training=self.training)

    fit(guards, Classifier(mlp(Block(), Attention(follows_mode=True))))


@draws()
def test_callback_restores_train_mode(guards):
    """A callback predicts in eval mode and switches back afterwards."""
    fit(guards, callbacks=[Preview(restore=True)])


@draws()
def test_transformer_and_lstm(guards):
    rnn = nn.LSTM(4, 4, num_layers=2, dropout=0.3, batch_first=True)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    middle = nn.Unflatten(1, (4, 4)), encoder, Layer(lambda s, x: s.rnn(x)[0], rnn=rnn)
    fit_and_test(guards, Classifier(mlp(*middle, nn.Flatten())))


@draws()
def test_monte_carlo_dropout_averaged_in_validation(guards):
    class Model(Classifier):
        def validation_step(self, batch, batch_idx):
            self.net[2].train()
            logits = torch.stack([self(batch[0]) for _ in range(4)]).mean(0)
            self.net[2].eval()
            self.record("val_loss", F.cross_entropy(logits, batch[1]), batch[1])

    fit(guards, Model())


@draws()
def test_callback_samples_with_dropout_between_validation_steps(guards):
    class Samples(pl.Callback):
        def on_validation_batch_end(self, trainer, pl_module, *_):
            pl_module.train()(torch.ones(4, FEATURES).to(pl_module.device))
            pl_module.eval()

    fit(guards, Classifier(mlp(nn.Dropout(0.2))), callbacks=[Samples()])


@draws()
def test_masked_inputs_are_the_task(guards):
    class Model(Classifier):
        def step(self, batch, stage):
            x, y = batch
            hidden = torch.rand_like(x) < 0.3
            loss = ((self(x * ~hidden) - x) ** 2 * hidden).sum() / hidden.sum()
            self.record(f"{stage}_loss", loss, y)
            return loss

    fit(guards, Model(nn.Linear(FEATURES, FEATURES)))


@draws()
def test_latent_bits_are_sampled(guards):
    block = Layer(lambda s, x: x * torch.bernoulli(x.sigmoid()))
    fit(guards, Classifier(mlp(block, Layer(lambda s, x: F.gumbel_softmax(x)))))


@draws()
def test_loss_centres_over_the_batch(guards):
    class Model(Classifier):
        def step(self, batch, stage):
            logits = self(batch[0])
            return super().step(batch, stage) + 0.01 * (logits - logits.mean(0)).square().mean()

    fit(guards, Model())


@draws()
def test_weight_standardization_through_batch_norm(guards):
    def forward(layer, x):
        weight = layer.linear.weight
        return F.linear(x, F.batch_norm(weight[None], None, None, training=True)[0])

    fit(guards, Classifier(mlp(Layer(forward, linear=nn.Linear(WIDTH, WIDTH, bias=False)))))


@draws()
def test_momentum_encoder_in_train_mode(guards):
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.keys = copy.deepcopy(self.net).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            with torch.no_grad():
                for key, query in zip(self.keys.parameters(), self.net.parameters(), strict=True):
                    key.lerp_(query, 0.001)
            return self.step(batch, "train") + F.mse_loss(self(batch[0]), self.keys(batch[0]))

    fit(guards, Model())


@draws()
def test_teacher_under_no_grad_but_not_frozen(guards):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            with torch.no_grad():
                target = self.teacher(batch[0])
            return self.step(batch, "train") + F.mse_loss(self(batch[0]), target)

    model = Model()
    model.teacher = regularised().eval()
    fit(guards, model)


@draws()
def test_pseudo_labels_from_a_pass_in_eval_mode(guards):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            with torch.no_grad():
                guessed = self.eval()(batch[0]).argmax(1)
            self.train()
            return self.step((batch[0], guessed), "train") if batch_idx % 2 == 0 else None

    fit(guards, Model())


@draws()
def test_adapter_in_a_frozen_base_that_stays_in_eval(guards):
    net = frozen(mlp(nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1)))
    adapter = nn.Sequential(nn.Dropout(0.1), nn.Linear(WIDTH, 1), nn.Linear(1, WIDTH))
    net[2] = Layer(lambda s, x: s.base(x) + s.adapter(x), base=net[2], adapter=adapter)
    fit(guards, Classifier(net))


@draws()
def test_first_layers_of_a_flat_network_frozen(guards):
    net = mlp(nn.BatchNorm1d(WIDTH), nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH))
    for layer in net[:3]:
        frozen(layer)
    fit(guards, Classifier(net))


@draws()
def test_head_on_a_frozen_backbone_in_a_network_that_came_in_eval(guards):
    net = frozen(nn.Sequential(*with_backbone()[0], nn.Identity()))
    net[-1] = nn.Linear(WIDTH, 2)
    fit(guards, Classifier(net))


@draws()
def test_backbone_released_with_its_mode(guards):
    class Model(Classifier):
        def on_train_epoch_start(self):
            released = self.current_epoch > 0
            self.net[0].requires_grad_(released).train(released)

    fit(guards, Model(with_backbone()))


@draws()
def test_backbone_frozen_midway_with_its_mode(guards):
    class Model(Classifier):
        def on_train_batch_end(self, *_):
            if self.global_step == 6:
                frozen(self.net[0])

    fit(guards, Model(with_backbone()), max_epochs=4)


@draws()
def test_lightnings_finetuning_callback(guards):
    model = Classifier(
        with_backbone(), lambda m: SGD([p for p in m.parameters() if p.requires_grad], lr=LR)
    )
    model.backbone = model.net[0]
    fit(guards, model, callbacks=[BackboneFinetuning(unfreeze_backbone_at_epoch=1)])


@draws()
def test_stochastic_weight_averaging(guards):
    callbacks = [StochasticWeightAveraging(LR, swa_epoch_start=2), keep_best()]
    trainer = fit(guards, callbacks=callbacks, max_epochs=3)
    trainer.test(trainer.lightning_module, datamodule=trainer.datamodule, verbose=False)


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="needs Lightning 2.6")
@draws()
def test_averaged_weights_swapped_in_for_validation(guards):
    fit_and_test(guards, callbacks=[pl.callbacks.WeightAveraging()])


@draws()
def test_gradient_checkpointing(guards):
    blocks = [
        Layer(
            lambda s, x: checkpoint(s.inner, x, use_reentrant=s.reentrant),
            inner=nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2)),
            reentrant=reentrant,
        )
        for reentrant in (True, False)
    ]
    fit(guards, Classifier(mlp(*blocks)))


@draws()
def test_validation_differentiates_by_its_inputs(guards):
    class Model(Classifier):
        @torch.enable_grad()
        def validation_step(self, batch, batch_idx):
            x = batch[0].requires_grad_()
            (slope,) = torch.autograd.grad(self(x).sum(), x)
            self.record("val_loss", slope.square().mean(), batch[1])

    fit(guards, Model())


@draws()
def test_lazy_layers(guards):
    net = mlp(nn.LazyBatchNorm1d(), nn.LazyLinear(WIDTH))
    fit(guards, Classifier(net, lambda m: AdamW(decay_groups(m, DECAY), lr=LR)))


@draws()
def test_gan_that_puts_the_resting_side_in_eval(guards):
    class Gan(Classifier):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            turn = int(batch_idx % 4 == 3)
            self.net.train(turn == 0)
            self.generator.train(turn == 1)
            optimizer = self.optimizers()[turn]
            optimizer.zero_grad()
            fake = self.generator(torch.randn(BATCH, 4).to(self.device))
            self.manual_backward(self(fake).mean() * (1 - 2 * turn) - self(batch[0]).mean())
            optimizer.step()

        def configure_optimizers(self):
            return [Adam(part.parameters(), lr=LR) for part in (self.net, self.generator)]

    model = Gan()
    model.generator = nn.Sequential(nn.Linear(4, FEATURES), nn.BatchNorm1d(FEATURES))
    fit(guards, model)


@draws()
def test_statistics_recomputed_on_training_rows_after_a_look_at_validation(guards):
    class Recomputes(pl.Callback):
        @torch.no_grad()
        def on_train_epoch_end(self, trainer, pl_module):
            pl_module.eval()(
                next(iter(trainer.datamodule.val_dataloader()))[0].to(pl_module.device)
            )
            torch.optim.swa_utils.update_bn(
                trainer.datamodule.train_dataloader(), pl_module.train(), pl_module.device
            )

    fit(guards, callbacks=[Recomputes()])


@draws()
def test_monte_carlo_dropout_over_copies_of_the_batch(guards):
    class Model(Classifier):
        def validation_step(self, batch, batch_idx):
            self.net[2].train()
            logits = self(batch[0].repeat(5, 1)).view(5, -1, 2).mean(0)
            self.net[2].eval()
            self.record("val_loss", F.cross_entropy(logits, batch[1]), batch[1])

    fit(guards, Model())


@draws()
def test_diffusion_drops_its_condition_at_random(guards):
    class Model(Classifier):
        def step(self, batch, stage):
            x, y = batch
            time, noise = torch.rand_like(x[:, :1]), torch.randn_like(x)
            condition = self.labels(y) * (torch.rand_like(x[:, :1]) > 0.1)
            loss = F.mse_loss(self(x * (1 - time) + noise * time + condition), noise)
            self.record(f"{stage}_loss", loss, y)
            return loss

    model = Model(nn.Linear(FEATURES, FEATURES))
    model.labels = nn.Embedding(2, FEATURES)
    fit(guards, model)


@draws()
def test_mask_token_swapped_in(guards):
    def forward(layer, x):
        mask = (torch.rand_like(x) < 0.3).float()
        return x * (1 - mask) + layer.token * mask

    fit(guards, Classifier(mlp(Layer(forward, token=nn.Parameter(torch.randn(WIDTH))))))


@draws()
def test_backbone_under_no_grad_for_a_warm_up(guards):
    class Model(Classifier):
        def forward(self, x):
            released = self.training and self.current_epoch > 0
            with torch.set_grad_enabled(released):
                features = self.net[0](x)
            return self.net[1](features)

        def on_train_epoch_start(self):
            self.net[0].train(self.current_epoch > 0)

    fit(guards, Model(with_backbone()))


@draws()
def test_rate_drawn_anew_at_each_step(guards):
    block = Layer(lambda s, x: F.dropout(x, float(torch.rand(())) / 2, s.training))
    fit(guards, Classifier(mlp(block)))


@draws()
def test_batchnorm_on_the_inputs_has_no_weights_to_freeze(guards):
    fit(guards, Classifier(nn.Sequential(nn.BatchNorm1d(FEATURES, affine=False), mlp())))


@draws()
def test_validation_adapts_a_throwaway_copy(guards):
    class Model(Classifier):
        def validation_step(self, batch, batch_idx):
            logits = copy.deepcopy(self.net).train()(batch[0])
            self.record("val_loss", F.cross_entropy(logits, batch[1]), batch[1])

    fit(guards, Model(mlp(nn.BatchNorm1d(WIDTH))), max_epochs=1)
