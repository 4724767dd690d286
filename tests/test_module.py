"""The LightningModule template in a plain Trainer, and the worked numbers of the method."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback, Trainer
from sklearn import metrics as sk
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset
from torchmetrics.classification import BinaryRecall

from heldout import Module, Task, UserError
from heldout.callbacks import Evaluation
from heldout.config.schema import OptimizerSettings
from heldout.scoring.gathered import Gathered
from heldout.scoring.results import RowResults
from heldout_callbacks import GuardError, ValidationEarlyStopping

REGRESSION = Task("regression")
BINARY = Task("binary", ("no", "yes"))
both_optimizers = pytest.mark.parametrize("name", ["adamw", "sgd"])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


def plain_trainer(**options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(logger=False, enable_checkpointing=False, **quiet, **options)


def loader(x, y, size=None):
    return DataLoader(TensorDataset(x, y), size or len(x))


def fitted_weight(a, name, start=1.0, steps=400, **settings):
    """The w that training finds for the loss (w - a)² / 2."""
    net = nn.Linear(1, 1, bias=False)
    nn.init.constant_(net.weight, start)
    settings = {"lr": 0.05, "weight_decay": 0.0} | settings
    module = Module(net, REGRESSION, OptimizerSettings(name=name, **settings))
    batches = loader(torch.ones(2 * steps, 1), torch.full((2 * steps,), a), 2)
    plain_trainer(max_epochs=1, limit_val_batches=0).fit(module, batches)
    return net.weight.item()


@both_optimizers
def test_l1_gives_exactly_zero(name):
    assert fitted_weight(0.4, name, l1=0.5) == 0.0


@both_optimizers
@pytest.mark.parametrize("a", [1.2, -0.9])
def test_l1_moves_a_large_weight_by_lambda(name, a):
    torch.optim.SGD([torch.ones(1)])  # from then on, torch wraps SGD's own step with the hooks
    expected = a - 0.5 if a > 0 else a + 0.5
    assert fitted_weight(a, name, l1=0.5) == pytest.approx(expected, abs=2e-3)


@both_optimizers
def test_l2_divides_by_one_plus_lambda(name):
    assert fitted_weight(0.4, name, l2=0.5) == pytest.approx(0.267, abs=1e-3)


@both_optimizers
def test_decoupled_decay_is_not_l2(name):
    """With no gradient at all, each step multiplies w by 1 - lr * decay, whatever the momentum."""
    net = nn.Linear(1, 1)
    nn.init.ones_(net.weight), nn.init.ones_(net.bias)
    settings = OptimizerSettings(name, lr=0.1, weight_decay=0.5, warmup=0, schedule="constant")
    batches = loader(torch.zeros(6, 1), torch.ones(6), 2)
    plain_trainer(max_epochs=1, limit_val_batches=0).fit(Module(net, REGRESSION, settings), batches)
    assert net.weight.item() == pytest.approx(0.95**3)
    assert net.bias.item() == 1.0


@both_optimizers
def test_dropout_gives_32_in_training_and_16_when_matched(name):
    class Squared(Module):
        def loss(self, outputs, target):
            return outputs.square().mean()

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Dropout(0.5))
    nn.init.constant_(net[0].weight, 4.0)
    module = Squared(net, REGRESSION, OptimizerSettings(name, lr=0.0, l2=0.5))
    trainer = plain_trainer(max_epochs=1)
    rows = loader(torch.ones(4000, 1), torch.zeros(4000))
    trainer.fit(module, rows, rows)
    logged = trainer.callback_metrics
    assert logged["penalty"] == pytest.approx(0.5 * 4**2 / 2)
    assert logged["objective"] - logged["penalty"] == pytest.approx(32, abs=1.5)
    assert logged["train/loss"] == logged["val/loss"] == 16
    assert logged["gap/loss"] == 0


def test_the_schedule_warms_up_then_falls():
    class Rates(Callback):
        def __init__(self):
            self.seen = []

        def on_train_batch_start(self, trainer, *_):
            self.seen.append(trainer.optimizers[0].param_groups[0]["lr"])

    rates, settings = Rates(), OptimizerSettings(lr=1.0, warmup=0.2, schedule="linear")
    trainer = plain_trainer(max_epochs=2, limit_val_batches=0, callbacks=[rates])
    trainer.fit(
        Module(nn.Linear(1, 1), REGRESSION, settings), loader(torch.ones(10, 1), torch.ones(10), 2)
    )
    assert rates.seen == pytest.approx([1 / 3, 2 / 3, *(n / 8 for n in range(8, 0, -1))])


def validate(task, outputs, target, size, kind=Module):
    trainer = plain_trainer()
    scores = trainer.validate(
        kind(nn.Identity(), task), loader(outputs, target, size), verbose=False
    )
    return {key.removeprefix("val/"): value for key, value in scores[0].items()}


@pytest.mark.parametrize("size", [7, 101])
@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel", "regression"])
def test_scores_are_scikit_learns_at_any_batch_size(kind, size):
    torch.manual_seed(0)
    task = Task(kind, ("a", "b") if kind == "binary" else ("a", "b", "c"), mean=10.0, scale=3.0)
    outputs = torch.randn(101, task.outputs)
    noisy = outputs + torch.randn_like(outputs)
    if kind == "regression":
        target = noisy.flatten()
        truth, guess = 10 + 3 * target, 10 + 3 * outputs.flatten()
        expected = {
            "rmse": sk.root_mean_squared_error(truth, guess),
            "mae": sk.mean_absolute_error(truth, guess),
            "r2": sk.r2_score(truth, guess),
        }
    elif kind == "multiclass":
        target = noisy.argmax(1)
        expected = {
            "loss": sk.log_loss(target, outputs.softmax(1).numpy()),
            "accuracy": sk.accuracy_score(target, outputs.argmax(1)),
            "f1": sk.f1_score(target, outputs.argmax(1), average="macro"),
            "auroc": sk.roc_auc_score(target, outputs.softmax(1), multi_class="ovr"),
        }
    else:
        target, logits = (noisy > 0.5).float().squeeze(1), outputs.squeeze(1)
        expected = {
            "accuracy": sk.accuracy_score(target.flatten(), logits.flatten() > 0),
            "f1": sk.f1_score(
                target, logits > 0, average="binary" if kind == "binary" else "macro"
            ),
            "auroc": sk.roc_auc_score(target, logits),
        }
    scores = validate(task, outputs, target, size)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_auroc_survives_confident_outputs_and_a_missing_class():
    confident = validate(
        BINARY, torch.tensor([[20.0], [21], [22], [23]]), torch.tensor([0, 0, 1, 1]), 4
    )
    assert confident["auroc"] == 1
    three = Task("multiclass", ("a", "b", "rare"))
    assert validate(three, torch.eye(3)[:2], torch.tensor([0, 1]), 2)["auroc"] == 1


def test_a_subclass_adds_a_metric():
    class WithRecall(Module):
        def metrics(self):
            return super().metrics() | {"recall": BinaryRecall()}

    outputs, target = torch.tensor([[1.0], [-1], [-1]]), torch.tensor([1, 1, 0])
    assert validate(BINARY, outputs, target, 2, WithRecall)["recall"] == 0.5


def test_a_last_batch_of_one_row_trains_with_batchnorm():
    net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    trainer = plain_trainer(max_epochs=2, limit_val_batches=0)
    trainer.fit(Module(net, REGRESSION), loader(torch.randn(9, 2), torch.randn(9), 4))
    assert trainer.global_step == 6
    assert net[1].num_batches_tracked == 4


def test_a_nan_loss_fails_and_says_where():
    y = torch.zeros(12)
    y[9] = torch.nan
    with pytest.raises(UserError, match="nan in epoch 0, at batch 2"):
        plain_trainer(max_epochs=2, limit_val_batches=0).fit(
            Module(nn.Linear(1, 1), REGRESSION), loader(torch.ones(12, 1), y, 4)
        )


def test_a_network_of_the_wrong_width_is_named():
    rows = loader(torch.ones(4, 1), torch.tensor([0, 1, 0, 1]))
    with pytest.raises(UserError, match=r"shape \(4, 2\).*needs \(4, 1\)"):
        plain_trainer(max_epochs=1).fit(Module(nn.Linear(1, 2), BINARY), rows, rows)


def test_matched_rows_are_those_that_the_sampler_trains_on():
    y = torch.arange(20.0)
    everything = TensorDataset(torch.ones(20, 1), y)
    train = DataLoader(everything, 4, sampler=SubsetRandomSampler(range(5, 15)))
    module = Module(nn.Linear(1, 1), REGRESSION)
    trainer = plain_trainer(max_epochs=1)
    trainer.fit(module, train, loader(torch.ones(5, 1), y[:5]))
    assert Evaluation.of(trainer).latest["train"].target.tolist() == list(range(5, 15))


def test_augmented_rows_give_no_matched_score():
    class Noisy(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.randn(1), torch.tensor(0.0)

    trainer, val = plain_trainer(max_epochs=1), loader(torch.ones(4, 1), torch.arange(4.0))
    with pytest.warns(UserWarning, match="matched_dataloader"):
        trainer.fit(Module(nn.Linear(1, 1), REGRESSION), DataLoader(Noisy(), 4), val)
    assert "train/loss" not in trainer.callback_metrics


def test_the_matched_score_cannot_select():
    rows = loader(torch.randn(8, 1), torch.randn(8))
    trainer = plain_trainer(max_epochs=2, callbacks=[ValidationEarlyStopping("train/loss")])
    with pytest.raises(GuardError) as raised:
        trainer.fit(Module(nn.Linear(1, 1), REGRESSION), rows, rows)
    assert raised.value.finding.kind == "selection"


@given(scale=st.sampled_from([1e-9, 5e-4, 1.0, 1e7]), offset=st.sampled_from([0, -1e3, 1e12]))
def test_no_score_depends_on_the_targets_scale_or_offset(scale, offset):
    target, noise = torch.randn(2, 200, generator=torch.Generator().manual_seed(0))

    def scores(task):
        module = Module(nn.Identity(), task)
        return RowResults(
            np.arange(200), module=module, outputs=target + noise, target=target
        ).scores

    plain, moved = scores(REGRESSION), scores(Task("regression", (), offset * scale, scale))
    moved |= {name: moved[name] / scale for name in ("rmse", "mae")}
    assert moved == pytest.approx(plain, abs=1e-3)
    assert plain["r2"] == pytest.approx(sk.r2_score(target, target + noise), abs=1e-5)


def test_values_that_are_not_one_for_each_row_are_named():
    gathered = Gathered(nn.Identity())
    with pytest.warns(UserWarning, match=r"`losses` have shape \(4, 8, 8\)"):
        gathered.add({"losses": torch.ones(4, 8, 8)}, None)
    with pytest.raises(UserError, match=r"'iou' has shape \(\), beside 4 losses"):
        gathered.add({"losses": torch.ones(4), "scores": {"iou": torch.tensor(0.5)}}, None)
