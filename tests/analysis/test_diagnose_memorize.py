"""What memorizing a few rows shows of sound and of broken networks."""

from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks import own_modules, planted
from heldout import recipe as recipes
from heldout.analysis.diagnose.memorize import NoLeastLoss, clean_batch, memorize
from heldout.data.datamodule import Data
from heldout.data.prepare import prepare
from heldout.module import Module
from heldout.runs.fit.quiet import no_chatter
from tests.analysis.test_diagnose import random, saved


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr("heldout.analysis.diagnose.memorize.UPDATES", 20)


def memorized(frame, **keys):
    recipe = recipes.load(["table"], {**saved(frame), **keys})
    with no_chatter():
        return memorize(recipe, Data(prepare(recipe.data, Path.cwd())))


@pytest.mark.parametrize(
    ("network", "said"),
    [
        ("Detached", "no gradient"),
        ("Unregistered", "in no optimizer"),
        ("Frozen", "frozen"),
        ("Dead", "dead"),
        ("Zeros", "start equal"),
        ("Huge", "explode"),
        ("DeepSigmoid", "vanish"),
        ("Scrambled", "place in the batch"),
    ],
)
def test_memorizing_says_what_is_broken(network, said):
    tiny = memorized(planted.blobs(random(), 200), model=planted.network(network))
    assert any(said in fault.text for fault in tiny.faults)
    assert tiny.attempts[-1].rows == 16  # a broken network may learn two


def test_memorizing_turns_regularization_off():
    keys = {"model.dropout": 0.99, "optimizer.weight_decay": 300, "optimizer.l1": 1}
    found = memorized(planted.blobs(random(), 200), **keys)
    assert found.attempts[0].memorized and len(found.attempts) == 1
    assert found.faults == []


def test_a_narrow_network_is_not_called_broken():
    found = memorized(planted.blobs(random(), 200), model=planted.network("Bottleneck"))
    assert not found.attempts[-1].memorized
    assert found.faults == []


def test_a_small_segmenter_memorizes_two_noisy_masks(monkeypatch):
    monkeypatch.setattr("heldout.analysis.diagnose.memorize.UPDATES", 100)
    recipe = recipes.load([], own_modules.keys(own_modules.Segmenter, {"channels": 4}, {}))
    with no_chatter():
        found = memorize(recipe, own_modules.Data("masks", rows=16, noise=1.5))
    assert not found.attempts[0].memorized and found.attempts[-1].memorized
    assert "memorizes 2 rows" in str(found)


class Blind(nn.Linear):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape[0], outputs)

    def forward(self, x):
        return super().forward(torch.ones_like(x))


def test_a_network_that_ignores_its_inputs_fails_on_two_rows_too():
    found = memorized(planted.curved(random(), 200), model=f"{__name__}.Blind")
    assert not found.attempts[-1].memorized and "2 rows either" in str(found)


def test_the_tiny_batch_holds_no_contradiction():
    frame = planted.table(random().integers(2, size=(400, 2)), random().integers(2, size=400))
    inputs, _ = clean_batch(Data(prepare(recipes.load([], saved(frame)).data, Path.cwd())))
    assert len(inputs) == len(inputs.unique(dim=0)) <= 4


class Sized(nn.Sequential):
    def __init__(self, input_shape, outputs, l1: int = 120, l2: int = 84):
        first, last = nn.Linear(input_shape[0], l1), nn.Linear(l2, outputs)
        super().__init__(first, nn.ReLU(), nn.Linear(l1, l2), nn.ReLU(), last)


class BelowZero(Module):
    def loss(self, outputs, target):
        return super().loss(outputs, target) - 10


def test_widths_that_are_named_like_penalties_stay():
    assert memorized(planted.blobs(random(), 200), model=f"{__name__}.Sized").attempts[-1].memorized


def test_a_negative_loss_is_not_taken_for_memorizing():
    with pytest.raises(NoLeastLoss):
        memorized(planted.blobs(random(), 200), module=f"{__name__}.BelowZero")
