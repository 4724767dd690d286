"""An experiment leaves nothing behind, or is not made."""

import itertools
import random
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from heldout_callbacks import Guards
from heldout_callbacks.observe.run import RunView, Step
from heldout_callbacks.observe.sandbox import CannotExperiment, Sandbox
from heldout_callbacks.observe.trace import Trace
from tests.guards.programs import Classifier, alarms, fit

HISTORY, BEST = [], 0.0


class Meter:
    total = 0


def sandbox_of(model):
    return Sandbox(RunView(model), Step("val", None, None, trace=Trace()))


def test_every_kind_of_state_is_put_back(capsys):
    model, seen = nn.BatchNorm1d(2), {"rows": [1]}
    model.meter, model.counts, model.array = Meter(), torch.zeros(2), np.zeros(2)
    model.generator, model.same_meter = np.random.default_rng(0), weakref.proxy(model.meter)

    def disturb():
        model(torch.randn(4, 2))
        model.eval()
        model.meter.total += 1
        model.counts += 1
        model.array[0], model.added = 1, model.generator.random() + random.random()
        seen["rows"].append(2)
        HISTORY.append(np.random.rand())
        print("a score")
        return model.added

    sandbox, state = sandbox_of(model), torch.get_rng_state()
    assert sandbox.call(disturb) == sandbox.call(disturb)
    assert model.training and not model.running_mean.any() and not hasattr(model, "added")
    assert model.meter.total == model.counts.sum() == model.array.sum() == 0
    assert (seen, HISTORY, capsys.readouterr().out) == ({"rows": [1]}, [], "")
    assert state.equal(torch.get_rng_state()) and sys.getprofile() is None


def test_a_value_that_became_nan_is_put_back():
    model = nn.Linear(1, 1)
    model.total = torch.zeros(())
    sandbox_of(model).call(lambda: model.total.div_(0))
    assert model.total == 0


def assign_global():
    global BEST
    BEST = 1.0


def swallow_errors():
    try:  # noqa: SIM105
        Path("out").write_text("")
    except Exception:
        pass


EFFECTS = {
    "a text file": lambda: Path("out").write_text(""),
    "a checkpoint": lambda: torch.save({}, "out"),
    "an array": lambda: np.save("out", np.zeros(1)),
    "a folder": lambda: Path("out").mkdir(),
    "a global": assign_global,
    "within a try": swallow_errors,
    "an exception": lambda: 1 / 0,
}


@pytest.mark.parametrize("name", EFFECTS)
def test_what_cannot_be_undone_is_stopped_first(name):
    with pytest.raises(CannotExperiment):
        sandbox_of(nn.Identity()).call(EFFECTS[name])
    assert not list(Path().glob("out*")) and BEST == 0 and sys.getprofile() is None


def test_an_iterator_is_not_advanced():
    model = nn.Identity()
    model.numbers = itertools.count()
    with pytest.raises(CannotExperiment, match="numbers"):
        sandbox_of(model).call(lambda: next(model.numbers))
    assert next(model.numbers) == 0


def test_hooks_that_save_are_run_only_by_lightning_and_are_listed_as_not_checked():
    class Model(Classifier):
        def on_validation_epoch_end(self):
            with Path("epochs.txt").open("a") as file:
                file.write("x")

    guards = Guards()
    assert alarms(lambda callbacks: fit(callbacks, Model(), num_sanity_val_steps=0), guards) == []
    assert Path("epochs.txt").read_text() == "xx" and "open()" in guards.not_checked["scores"]
