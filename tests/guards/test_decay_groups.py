import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim import lr_scheduler as schedulers

from heldout_callbacks import Guards, WeightDecayGroups, decay_groups
from tests.guards.programs import (
    DECAY,
    LR,
    Classifier,
    Data,
    Layer,
    TiedLanguageModel,
    alarms,
    fit,
    regularised,
    splits,
    token_data,
)


def decayed(module, **options):
    groups = decay_groups(module, DECAY, **options)
    listed = [id(p) for group in groups for p in group["params"]]
    assert sorted(listed) == sorted(id(p) for p in module.parameters() if p.requires_grad)
    ids = {id(p) for group in groups if group["weight_decay"] for p in group["params"]}
    return {name for name, p in module.named_parameters() if id(p) in ids}


def bare(*shape):
    return Layer(None, weight=nn.Parameter(torch.randn(shape)))


def test_exempt_by_what_they_are_not_what_they_are_called():
    module = nn.ModuleDict(
        {
            "bias_norm_embedding": nn.Linear(4, 4),
            "one_output": nn.Linear(4, 1),
            "conv": nn.Conv1d(1, 1, 3),
            "rnn": nn.GRU(1, 2),
            "attention": nn.MultiheadAttention(4, 2, add_bias_kv=True),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "spectral": nn.utils.parametrizations.spectral_norm(nn.Linear(4, 1)),
            "matrix": bare(4, 4),
            "linear": nn.LayerNorm((4, 4)),
            "dense": nn.Embedding(4, 4),
            "slope": nn.PReLU(4),
            "token": bare(1, 1, 4),
            "positions": bare(1, 9, 4),
            "channel_gain": bare(1, 4, 1, 1),
            "frozen": nn.Linear(4, 4).requires_grad_(False),
        }
    )
    assert decayed(module) == {
        *("bias_norm_embedding.weight", "one_output.weight", "conv.weight", "matrix.weight"),
        *("rnn.weight_ih_l0", "rnn.weight_hh_l0"),
        *("attention.in_proj_weight", "attention.out_proj.weight"),
        *("normed.parametrizations.weight.original1", "spectral.parametrizations.weight.original"),
    }


def test_a_weight_tied_to_an_embedding_is_exempt_once_whichever_comes_first():
    tied = TiedLanguageModel()
    assert decayed(tied) == decayed(nn.Sequential(tied.head, tied.embed)) == set()


def test_no_weight_decay_is_honoured_at_any_depth():
    class Declaring(nn.Sequential):
        def no_weight_decay(self):
            return {"0.weight", "1", "absent_in_this_variant"}

    inner = Declaring(*(nn.Linear(2, 2) for _ in range(3)))
    assert decayed(nn.Sequential(inner, nn.Linear(2, 2))) == {"0.2.weight", "1.weight"}
    assert decayed(torch.compile(inner)) == {"_orig_mod.2.weight"}


def test_patterns_name_parameters_or_modules_and_must_match():
    net = regularised()
    assert decayed(net, exempt=["4"]) == decayed(net, exempt="4.w*") == {"0.weight"}
    with pytest.raises(ValueError, match=r"'4\.wieght' matches no parameter.*4\.weight"):
        decay_groups(net, DECAY, exempt=["0", "4.wieght"])
    with pytest.raises(ValueError, match="matches no parameter"):
        fit([WeightDecayGroups(exempt=["head"])])


def test_the_groups_are_listed_and_a_decayed_embedding_is_only_a_note():
    guards = Guards()
    assert alarms(lambda g: fit(g, Classifier(TiedLanguageModel()), token_data()), guards) == []
    assert [(f.check, f.severity) for f in guards.findings] == [("embedding-decayed", "note")]
    assert guards.decay_groups == [
        {"weight_decay": DECAY, "role": "embedding", "names": ["net.embed.weight"], "count": 800},
        {"weight_decay": 0.0, "role": "gain", "names": ["net.norm.weight"], "count": 16},
        {"weight_decay": 0.0, "role": "bias", "names": ["net.norm.bias"], "count": 16},
    ]


SCHEDULES = {
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "one_cycle": lambda o: schedulers.OneCycleLR(o, LR, total_steps=12),
    "cyclic": lambda o: schedulers.CyclicLR(o, LR / 9, LR, step_size_up=3),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, threshold=0.9, patience=0),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.CosineAnnealingWarmRestarts(o, 3)], [2]
    ),
    "chained": lambda o: schedulers.ChainedScheduler(
        [schedulers.ExponentialLR(o, 0.9), schedulers.CosineAnnealingLR(o, 5)]
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_regrouping_equals_grouping_from_the_start_also_after_a_resume(name):
    class InOrder(Data):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_set, 32)

    def weights(parameters, callbacks, **options):
        def optimizer(module):
            adamw = AdamW(parameters(module), lr=LR, weight_decay=DECAY)
            interval = "epoch" if name == "plateau" else "step"
            schedule = {"scheduler": SCHEDULES[name](adamw), "interval": interval}
            return {"optimizer": adamw, "lr_scheduler": {**schedule, "monitor": "val_loss"}}

        torch.manual_seed(0)
        model = Classifier(regularised(), optimizer)
        model.net[2].p = 0.0
        every = ModelCheckpoint(name, "{epoch}", save_top_k=-1, enable_version_counter=False)
        fit(callbacks, model, InOrder(*splits()), [every], max_epochs=3, **options)
        return model.state_dict()

    def regrouped(**options):
        callback = WeightDecayGroups(regroup=True)
        result = weights(nn.Module.named_parameters, [callback], **options)
        assert not callback.findings
        return result

    expected = weights(lambda module: decay_groups(module, DECAY), [])
    torch.testing.assert_close(regrouped(), expected, rtol=0, atol=0)
    if name != "plateau":  # Lightning saves before it steps this one, so any resume loses a step
        torch.testing.assert_close(
            regrouped(ckpt_path=f"{name}/epoch=0.ckpt"), expected, rtol=0, atol=0
        )


def test_regrouping_keeps_each_groups_options_and_names_apart():
    def optimizer(module):
        parts = {"first": module.net[0], "norm": module.net[1], "last": module.net[4]}
        groups = [
            {"params": p.parameters(), "name": k, "lr": len(k) / 100} for k, p in parts.items()
        ]
        return SGD(groups, weight_decay=DECAY)

    callbacks = [LearningRateMonitor(), WeightDecayGroups(regroup=True)]
    trainer = fit(callbacks, Classifier(optimizer=optimizer), logger=CSVLogger("logs"))
    assert [
        (g["name"], g["lr"], g["weight_decay"]) for g in trainer.optimizers[0].param_groups
    ] == [
        ("first", 0.05, DECAY),
        ("norm", 0.04, 0),
        ("last", 0.04, DECAY),
        ("first_no_decay", 0.05, 0),
        ("last_no_decay", 0.04, 0),
    ]
