"""Programs with a silent fault in train and eval modes."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

from tests.guards.programs import (
    WIDTH,
    Attention,
    Classifier,
    Layer,
    Preview,
    draws,
    fit,
    fit_and_test,
    fit_one_epoch,
    frozen,
    mlp,
    with_backbone,
)


@draws("batchnorm-off-in-training", "dropout-off-in-training")
def test_pretrained_left_in_eval(guards):
    """A trainable backbone arrives in eval mode, so its dropout and BatchNorm never engage."""
    net = with_backbone()
    net[0].eval()
    fit_one_epoch(guards, Classifier(net))


@draws("dropout-in-eval")
def test_functional_dropout_in_eval(guards):
    """F.dropout is called without the training flag and also drops during validation."""

    class Block(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.3)

    fit_one_epoch(guards, Classifier(mlp(Block())))


@draws("dropout-in-eval")
def test_dropout_built_in_forward(guards):
    """A new nn.Dropout is made on every call, and a new module is always in train mode."""

    class Block(nn.Module):
        def forward(self, x):
            return nn.Dropout(0.3)(x)

    fit_one_epoch(guards, Classifier(mlp(Block())))


@draws("dropout-in-eval")
def test_dropout_in_plain_list(guards):
    """Layers kept in a Python list are not registered, so eval() never reaches them."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [nn.Tanh(), nn.Dropout(0.3)]

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x

    fit_one_epoch(guards, Classifier(mlp(Block())))


@draws("dropout-in-eval")
def test_attention_dropout_in_eval(guards):
    """Scaled dot-product attention gets a non-zero dropout_p in every mode."""
    fit_one_epoch(guards, Classifier(mlp(Attention(follows_mode=False))))


@draws("dropout-in-eval")
def test_drop_path_ignores_mode(guards):
    """Hand-written stochastic depth skips its branch at random during validation too."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch = nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            keep = torch.rand_like(x[:, :1]) < 0.7
            return x + self.branch(x) * keep / 0.7

    fit_one_epoch(guards, Classifier(mlp(Block())))


@draws("frozen-statistics-move")
def test_frozen_batchnorm_still_updates(guards):
    """The backbone is frozen by requires_grad alone, so its running statistics keep moving."""
    net = with_backbone()
    net[0].requires_grad_(False)
    fit(guards, Classifier(net))


@draws("batchnorm-learns-in-eval")
def test_validation_updates_batchnorm(guards):
    """validation_step briefly enters train mode, so BatchNorm learns from validation rows."""

    class Model(Classifier):
        def validation_step(self, batch, batch_idx):
            self.net.train()
            loss = self.step(batch, "val")
            self.net.eval()
            return loss

    fit_one_epoch(guards, Model(mlp(nn.BatchNorm1d(WIDTH))))


@draws("batch-statistics-in-eval")
def test_batchnorm_without_running_stats(guards):
    """With track_running_stats=False a prediction depends on the rest of its batch."""
    fit_one_epoch(guards, Classifier(mlp(nn.BatchNorm1d(WIDTH, track_running_stats=False))))


@draws("batchnorm-off-in-training", "dropout-off-in-training")
def test_callback_leaves_eval_mode(guards):
    """A callback calls eval() after the first epoch and all later training stays in it."""
    fit(guards, callbacks=[Preview(restore=False)])


def recurrent(layer, x):
    return layer.rnn(x.view(len(x), 4, -1))[0].flatten(1)


@draws("dropout-in-eval")
def test_lstm_hidden_in_a_list(guards):
    rnn = nn.LSTM(4, 4, num_layers=2, dropout=0.3, batch_first=True).requires_grad_(False)
    block = Layer(lambda s, x: s.rnns[0].to(x)(x.view(len(x), 4, -1))[0].flatten(1), rnns=[rnn])
    fit_one_epoch(guards, Classifier(mlp(block)))


@draws("dropout-in-eval")
def test_packed_gru_forced_into_train_mode(guards):
    def forward(layer, x):
        packed = nn.utils.rnn.pack_sequence(list(x.view(len(x), 4, -1)))
        return layer.rnn.train()(packed)[0].data.view(4, len(x), 4).transpose(0, 1).flatten(1)

    fit_one_epoch(
        guards, Classifier(mlp(Layer(forward, rnn=nn.GRU(4, 4, num_layers=2, dropout=0.3))))
    )


@draws("dropout-in-eval")
def test_transformer_whose_train_method_ignores_eval(guards):
    class Stubborn(nn.Sequential):
        def train(self, mode=True):
            return super().train(True)

    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    net = mlp(nn.Unflatten(1, (4, 4)), Stubborn(encoder), nn.Flatten())
    fit_one_epoch(guards, Classifier(net), num_sanity_val_steps=0)


@draws("dropout-in-eval")
def test_mode_captured_at_construction(guards):
    block = Layer(lambda s, x: torch.dropout(x, 0.3, s.is_training), is_training=True)
    fit_one_epoch(guards, Classifier(mlp(block)))


@draws("dropout-in-eval")
def test_bernoulli_mask_in_every_mode(guards):
    block = Layer(lambda s, x: x * x.new_empty(len(x), 1).bernoulli_(0.8).div_(0.8))
    fit_one_epoch(guards, Classifier(mlp(block)))


@draws("dropout-in-eval")
def test_floored_mask_in_every_mode(guards):
    block = Layer(lambda s, x: x.div(0.8) * (0.8 + torch.rand_like(x[:, :1])).floor_())
    fit_one_epoch(guards, Classifier(mlp(block)))


@draws("dropout-in-eval")
def test_mask_from_a_distribution_on_the_inputs(guards):
    block = Layer(lambda s, x: x * torch.distributions.Bernoulli(0.8).sample(x.shape).to(x) / 0.8)
    fit_one_epoch(guards, Classifier(nn.Sequential(block, mlp())))


@draws("dropout-in-eval")
def test_drop_connect_in_every_mode(guards):
    def forward(layer, x):
        weight = layer.linear.weight
        return F.linear(x, weight * torch.bernoulli(torch.full_like(weight, 0.7)))

    fit_one_epoch(
        guards, Classifier(mlp(Layer(forward, linear=nn.Linear(WIDTH, WIDTH, bias=False))))
    )


@draws("dropout-in-eval")
def test_layer_drop_in_every_mode(guards):
    block = Layer(lambda s, x: x if torch.rand(1) < 0.3 else s.inner(x), inner=nn.Tanh())
    fit_one_epoch(guards, Classifier(mlp(block)))


@draws("dropout-in-eval")
def test_eval_hook_overridden_to_do_nothing(guards):
    class Model(Classifier):
        def on_validation_model_eval(self):
            pass

    fit_one_epoch(guards, Model(mlp(nn.Dropout(0.2))))


@draws("dropout-in-eval")
def test_callback_restores_train_mode_inside_a_late_validation(guards):
    class Samples(pl.Callback):
        def on_validation_batch_end(self, trainer, pl_module, *_):
            if trainer.current_epoch == 5:
                pl_module.train()

    fit(guards, Classifier(mlp(nn.Dropout(0.2))), callbacks=[Samples()], max_epochs=6)


@draws("dropout-in-eval")
def test_dropout_left_on_for_the_test_only(guards):
    class Model(Classifier):
        def on_test_start(self):
            self.train()

    fit_and_test(guards, Model(mlp(nn.Dropout(0.2))), max_epochs=1)


@draws("dropout-off-in-training")
def test_training_flag_hard_coded_off(guards):
    fit_one_epoch(guards, Classifier(mlp(Layer(lambda s, x: F.dropout(x, 0.3, training=False)))))


@draws("dropout-off-in-training")
def test_lstm_left_in_eval(guards):
    rnn = nn.LSTM(4, 4, num_layers=2, dropout=0.3, batch_first=True)
    fit_one_epoch(guards, Classifier(mlp(Layer(recurrent, rnn=rnn).eval())))


@draws("dropout-off-in-training")
def test_stochastic_depth_left_in_eval(guards):
    class DropPath(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop_prob = 0.2

        def forward(self, x):
            return x * (torch.rand_like(x[:, :1]) > self.drop_prob) if self.training else x

    fit_one_epoch(guards, Classifier(mlp(DropPath()).eval()))


@draws("dropout-off-in-training")
def test_adapter_left_in_eval_with_its_frozen_base(guards):
    adapter = nn.Sequential(nn.Dropout(0.1), nn.Linear(WIDTH, 1), nn.Linear(1, WIDTH))
    base = frozen(nn.Linear(WIDTH, WIDTH))
    block = Layer(lambda s, x: s.base(x) + s.adapter(x), base=base, adapter=adapter)
    fit_one_epoch(guards, Classifier(mlp(block).eval()))


@draws("dropout-off-in-training")
def test_step_switches_to_eval_for_good_late_in_an_epoch(guards):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            if self.global_step == 25:
                self.eval()
            return self.step(batch, "train")

    fit(guards, Model(mlp(nn.Dropout(0.2))), max_epochs=7)


@draws("dropout-off-in-training", "batchnorm-off-in-training")
def test_unfrozen_but_still_in_eval(guards):
    class Model(Classifier):
        def on_train_epoch_start(self):
            self.net[0].requires_grad_(self.current_epoch > 0)

    net = with_backbone()
    net[0].eval()
    fit(guards, Model(net))


@draws("batchnorm-off-in-training")
def test_network_without_dropout_left_in_eval(guards):
    fit_one_epoch(guards, Classifier(mlp(nn.BatchNorm1d(WIDTH)).eval()))


@draws("batchnorm-learns-in-eval")
def test_functional_batchnorm_always_training(guards):
    block = Layer(lambda s, x: F.batch_norm(x, s.a, s.b, training=True))
    block.register_buffer("a", torch.zeros(WIDTH))
    block.register_buffer("b", torch.ones(WIDTH))
    fit_one_epoch(guards, Classifier(mlp(block)))


@draws("batchnorm-learns-in-eval")
def test_home_made_running_mean_ignores_mode(guards):
    def forward(layer, x):
        layer.running_mean = 0.9 * layer.running_mean + 0.1 * x.detach().sum(0) / len(x)
        return x - layer.running_mean

    block = Layer(forward)
    block.register_buffer("running_mean", torch.zeros(WIDTH))
    fit_one_epoch(guards, Classifier(mlp(block)))


@draws("rows-interact")
def test_home_made_batch_standardization(guards):
    fit_one_epoch(guards, Classifier(mlp(Layer(lambda s, x: (x - x.mean(0)) / (x.std(0) + 1e-5)))))


@draws("frozen-statistics-move", "parameter-never-learns")
def test_backbone_frozen_by_no_grad_alone(guards):
    class Model(Classifier):
        def forward(self, x):
            with torch.no_grad():
                features = self.net[0](x)
            return self.net[1](features)

    fit(guards, Model(with_backbone()))


@draws("frozen-statistics-move", "mode-changed")
def test_blanket_train_call_wakes_a_frozen_backbone(guards):
    net = with_backbone()
    frozen(net[0])
    fit(guards, Classifier(net), callbacks=[Preview(restore=True)])


@draws("mode-changed")
def test_blanket_train_call_wakes_a_teacher_before_the_first_step(guards):
    class Model(Classifier):
        def on_train_start(self):
            self.train()

        def training_step(self, batch, batch_idx):
            return self.step(batch, "train") + F.mse_loss(self(batch[0]), self.teacher(batch[0]))

    model = Model()
    model.teacher = frozen(mlp(nn.Dropout(0.3)))
    fit_one_epoch(guards, model)


@draws("mode-changed")
def test_blanket_train_call_unpins_batchnorm(guards):
    net = with_backbone()
    net[0][1].eval()
    fit(guards, Classifier(net), callbacks=[Preview(restore=True)])


@draws("dropout-rate-changed")
def test_rate_zeroed_for_validation_and_never_put_back(guards):
    class Model(Classifier):
        def on_validation_start(self):
            self.net[2].p = 0.0

    fit(guards, Model(), num_sanity_val_steps=0)


@draws("dropout-rate-changed")
def test_rate_zeroed_by_the_sanity_check(guards):
    class Model(Classifier):
        def on_validation_start(self):
            self.net[2].p = 0.0

    fit(guards, Model())


@draws("autograd-in-eval")
def test_autograd_left_on(guards):
    class Model(Classifier):
        def validation_step(self, batch, batch_idx):
            with torch.enable_grad():
                return self.step(batch, "val")

    fit_one_epoch(guards, Model())


@draws("weights-learn-in-eval")
def test_shared_step_also_optimizes_in_validation(guards):
    class Model(Classifier):
        automatic_optimization = False

        @torch.enable_grad()
        def step(self, batch, stage):
            optimizer = self.optimizers(use_pl_optimizer=False)
            optimizer.zero_grad()
            super().step(batch, stage).backward()
            optimizer.step()

    fit_one_epoch(guards, Model())


@draws("batchnorm-learns-in-eval")
def test_callback_scores_validation_rows_in_train_mode(guards):
    class Scores(pl.Callback):
        @torch.no_grad()
        def on_train_epoch_end(self, trainer, pl_module):
            self.logits = [
                pl_module(x.to(pl_module.device)) for x, _ in trainer.datamodule.val_dataloader()
            ]

    fit(guards, callbacks=[Scores()])


@draws("dropout-in-eval")
def test_dropout_repeated_in_a_recurrent_loop_is_not_sampling(guards):
    def forward(layer, x):
        state = torch.zeros_like(x)
        for _ in range(3):
            state = layer.cell(F.dropout(x, 0.3), state)
        return state

    fit_one_epoch(guards, Classifier(mlp(Layer(forward, cell=nn.GRUCell(WIDTH, WIDTH)))))


@draws("dropout-in-eval")
def test_gaussian_dropout_in_every_mode(guards):
    fit_one_epoch(guards, Classifier(mlp(Layer(lambda s, x: x * (1 + 0.3 * torch.randn_like(x))))))


@draws("dropout-in-eval")
def test_noise_layer_in_every_mode(guards):
    fit_one_epoch(guards, Classifier(mlp(Layer(lambda s, x: x + 0.3 * torch.randn_like(x)))))


@draws("dropout-in-eval")
def test_mask_applied_with_where(guards):
    block = Layer(lambda s, x: torch.where(torch.rand_like(x) > 0.3, x, torch.zeros_like(x)))
    fit_one_epoch(guards, Classifier(mlp(block)))


@draws("dropout-off-in-training")
def test_attention_left_in_eval(guards):
    fit_one_epoch(guards, Classifier(mlp(Attention(follows_mode=True)).eval()))


@draws("dropout-off-in-training")
def test_multi_head_attention_left_in_eval(guards):
    def forward(layer, x):
        tokens = x.view(len(x), 4, 4)
        return layer.attention(tokens, tokens, tokens)[0].flatten(1)

    attention = nn.MultiheadAttention(4, 2, dropout=0.3, batch_first=True).eval()
    fit_one_epoch(guards, Classifier(mlp(Layer(forward, attention=attention))))


@draws("frozen-statistics-move", "parameter-never-learns")
def test_backbone_frozen_by_a_zero_rate(guards):
    def optimizer(module):
        backbone, head = (part.parameters() for part in module.net)
        return SGD([{"params": backbone, "lr": 0.0}, {"params": head}], lr=0.02)

    fit(guards, Classifier(with_backbone(), optimizer))
