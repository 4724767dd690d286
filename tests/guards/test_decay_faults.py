"""Programs with a silent fault in optimizers and weight decay."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW

from heldout_callbacks import Guards
from tests.guards.programs import (
    DECAY,
    FEATURES,
    LR,
    WIDTH,
    Classifier,
    Layer,
    SteppedTogether,
    TakingTurns,
    TiedLanguageModel,
    Unfreezing,
    alarms,
    draws,
    fit,
    fit_one_epoch,
    grouped_adamw,
    mlp,
    ndim_groups,
    token_data,
    with_backbone,
)


@pytest.mark.parametrize(("decay", "severity"), [(0.01, "note"), (2.0, "warning")])
def test_a_decay_of_all_parameters_is_a_note_unless_it_shrinks_the_gains(decay, severity):
    guards, model = (
        Guards(),
        Classifier(optimizer=lambda m: AdamW(m.parameters(), LR, weight_decay=decay)),
    )
    alarms(lambda callbacks: fit(callbacks, model, max_epochs=3), guards)
    assert (guards.findings[-1].check, guards.findings[-1].severity) == ("exempt-decayed", severity)


@draws("exempt-decayed")
def test_name_filter_misses_rmsnorm(guards):
    """Exemptions are matched by name and miss the gain of a home-made RMS norm."""

    class Rescale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(WIDTH))

        def forward(self, x):
            return self.weight * x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    def optimizer(module):
        groups = [{"params": [], "weight_decay": DECAY}, {"params": [], "weight_decay": 0.0}]
        for name, parameter in module.named_parameters():
            groups["bias" in name or "LayerNorm" in name]["params"].append(parameter)
        return AdamW(groups, lr=LR)

    fit_one_epoch(guards, Classifier(mlp(Rescale()), optimizer))


@draws("exemption-ignored")
def test_exemption_lost_under_prefix(guards):
    """The network exempts its token by name, but wrapping adds a prefix that never matches."""

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.token = nn.Parameter(0.02 * torch.randn(1, 1, FEATURES))
            self.body = mlp()

        def no_weight_decay(self):
            return {"token"}

        def forward(self, x):
            return self.body(x + self.token[0])

    def optimizer(module):
        groups = [{"params": [], "weight_decay": DECAY}, {"params": [], "weight_decay": 0.0}]
        for name, parameter in module.named_parameters():
            exempt = parameter.ndim <= 1 or name in module.net.no_weight_decay()
            groups[exempt]["params"].append(parameter)
        return AdamW(groups, lr=LR)

    fit_one_epoch(guards, Classifier(Network(), optimizer))


@draws("ignored-group-key")
def test_misspelt_decay_key(guards):
    """The groups use a key that the optimizer ignores, so nothing is decayed at all."""

    def optimizer(module):
        groups = ndim_groups(module)
        for group in groups:
            group["weight_decay_rate"] = group.pop("weight_decay")
        return AdamW(groups, lr=LR, weight_decay=0.0)

    fit_one_epoch(guards, Classifier(optimizer=optimizer))


@draws("coupled-decay")
def test_adam_coupled_decay(guards):
    """A value sized for AdamW is given to Adam, where it is an L2 term in the gradient."""
    fit_one_epoch(guards, Classifier(optimizer=lambda module: Adam(ndim_groups(module), lr=LR)))


@draws("parameter-listed-twice")
def test_tied_weight_listed_twice(guards):
    """Collecting parameters module by module lists a tied matrix twice, so it steps twice."""

    def optimizer(module):
        groups = ndim_groups(module)
        groups[0]["params"] = [module.net.embed.weight, module.net.head.weight]
        return AdamW(groups, lr=LR)

    fit_one_epoch(guards, Classifier(TiedLanguageModel(), optimizer), token_data())


@draws("parameter-not-optimized")
def test_head_missing_from_optimizer(guards):
    """The optimizer holds only the backbone, so the head gets gradients but never moves."""
    fit_one_epoch(guards, Classifier(with_backbone(), lambda module: grouped_adamw(module.net[0])))


@draws("parameter-not-optimized")
def test_unfrozen_layer_never_optimized(guards):
    """A layer is unfrozen in the second epoch but never added to the optimizer."""
    fit(guards, Unfreezing(tell_optimizer=False))


@draws("exempt-decayed")
def test_weight_norm_gain_has_two_dimensions(guards):
    fit_one_epoch(
        guards, Classifier(mlp(nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))))
    )


@draws("exempt-decayed")
def test_layer_norm_over_two_dimensions(guards):
    fit_one_epoch(
        guards, Classifier(mlp(nn.Unflatten(1, (4, 4)), nn.LayerNorm((4, 4)), nn.Flatten()))
    )


@draws("exempt-decayed")
def test_gain_shaped_to_broadcast(guards):
    gain = nn.Parameter(torch.ones(1, WIDTH))
    fit_one_epoch(guards, Classifier(mlp(Layer(lambda s, x: s.g * F.normalize(x), g=gain))))


@draws("exempt-decayed")
def test_exempt_group_inherits_the_default(guards):
    def optimizer(module):
        groups = ndim_groups(module)
        del groups[1]["weight_decay"]
        return AdamW(groups, lr=LR)

    fit_one_epoch(guards, Classifier(optimizer=optimizer))


@draws("exempt-decayed")
def test_decay_schedule_reaches_every_group(guards):
    class Model(Classifier):
        def on_train_epoch_start(self):
            for group in self.trainer.optimizers[0].param_groups if self.current_epoch else ():
                group["weight_decay"] = 0.04 * self.current_epoch

    fit(guards, Model())


@draws("ignored-group-key")
def test_learning_rate_spelt_out(guards):
    def optimizer(module):
        return AdamW([{**group, "learning_rate": 1e-5} for group in ndim_groups(module)], lr=LR)

    fit_one_epoch(guards, Classifier(optimizer=optimizer))


@draws("parameter-not-optimized")
def test_layers_in_a_plain_list(guards):
    block = Layer(lambda s, x: s.layers[0].to(x)(x), layers=[nn.Linear(WIDTH, WIDTH)])
    fit_one_epoch(guards, Classifier(mlp(block)))


@draws("parameter-not-optimized")
def test_head_replaced_after_the_optimizer_was_built(guards):
    class Model(Classifier):
        def on_train_start(self):
            self.net[-1] = nn.Linear(WIDTH, 2).to(self.device)

    fit_one_epoch(guards, Model())


@draws("parameter-not-optimized")
def test_parameter_generator_used_up(guards):
    def optimizer(module):
        named = module.named_parameters()
        decayed = [p for _, p in named if p.ndim > 1]
        exempt = [p for _, p in named if p.ndim <= 1]
        return AdamW([{"params": decayed}, {"params": exempt, "weight_decay": 0.0}], lr=LR)

    fit_one_epoch(guards, Classifier(mlp(), optimizer))


@draws("parameter-in-two-optimizers")
def test_two_optimizers_apply_one_gradient(guards):
    net = mlp(nn.Linear(WIDTH, WIDTH))
    fit_one_epoch(
        guards, SteppedTogether(net, lambda m: [SGD(p.parameters()) for p in (net[:2], net[1:])])
    )


@draws("parameter-in-two-optimizers")
def test_one_optimizer_also_holds_the_others_part(guards):
    net = with_backbone()
    fit_one_epoch(
        guards, TakingTurns(net, lambda module: [grouped_adamw(net), grouped_adamw(net[1])])
    )


@draws("ignored-group-key")
def test_layer_scales_that_no_scheduler_reads(guards):
    def optimizer(module):
        groups = [{**group, "lr_scale": 0.5**i} for i, group in enumerate(ndim_groups(module))]
        return AdamW(groups, lr=LR)

    fit_one_epoch(guards, Classifier(optimizer=optimizer))


@draws("parameter-not-optimized")
def test_layer_unfrozen_within_the_last_epoch(guards):
    class Model(Classifier):
        def on_train_batch_end(self, *_):
            self.net[0].requires_grad_(self.global_step >= 6)

    net = mlp()
    net[0].requires_grad_(False)
    fit(guards, Model(net))
