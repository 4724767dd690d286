"""What must hold before a score means anything. These tests follow recipes/baseline.yaml."""

import itertools
from pathlib import Path

import heldout
import pytest
import torch
from heldout.data.prepare import prepare
from heldout.recipe import load

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def data():
    return prepare(load([ROOT / "recipes/baseline.yaml"]).data, ROOT)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A few steps of real training, which leave nothing in runs/ or in W&B."""
    folder = tmp_path_factory.mktemp("training")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_DIR", str(folder))
        brief = {"max_epochs": 2, "limit_train_batches": 3}
        return heldout.train("baseline", out=folder / "run", trainer=brief)


def test_the_model_memorizes_a_tiny_batch(run, data):
    """If it cannot, the fault is in the network or the loss, and more data will not help."""
    inputs, targets = data.tensors("train")
    rows = torch.linspace(0, len(inputs) - 1, 8).long()
    batch, target = inputs.take(rows), targets[rows]
    module = heldout.load(run)  # in eval mode, so dropout is off
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-3)
    for _ in range(500):
        loss = module.loss(module(batch), target)
        if loss < 0.01:
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.01


def test_the_guards_are_quiet(run):
    """Fix what they find, or waive it under `allow` in the recipe."""
    assert [found for found in run.summary["findings"] if found["severity"] != "note"] == []


@pytest.mark.parametrize("splits", list(itertools.combinations(["train", "val", "test"], 2)))
def test_the_splits_are_disjoint(data, splits):
    first, second = (set(data.row_ids(split)) for split in splits)
    assert not first & second
    if group := data.settings.group:
        groups = data.rows.table[group]
        first, second = (set(groups.take(data.index(split)).to_pylist()) for split in splits)
        assert not (first & second) - {None}
