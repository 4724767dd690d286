"""Whole diagnoses, with real training. The reading of each cause is in test_diagnose_reading."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import heldout
from benchmarks import planted
from heldout import cli
from heldout import recipe as recipes
from heldout.analysis.diagnose.faults import faults
from heldout.analysis.diagnose.gather import Gathering
from heldout.analysis.diagnose.memorize import clean_batch, memorize
from heldout.data.datamodule import Data
from heldout.data.prepare import Prepared, prepare
from heldout.errors import UserError
from heldout.runs.quiet import no_chatter

QUICK = {"data.batch_size": 64, "trainer.max_epochs": 8, "model.width": 32, "optimizer.lr": 0.01}


@pytest.fixture(autouse=True)
def short_and_untracked(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr("heldout.analysis.diagnose.plan.LEAST_UPDATES", 0)


def saved(frame, name="rows.csv"):
    frame.to_csv(name, index=False)
    return {"data.source": name, "data.target": "y"}


def random():
    return np.random.default_rng(0)


def diagnosed(capfd, keys):
    cli.main(["diagnose", "table", *(f"--{k}={v}" for k, v in keys.items()), "--json"])
    return json.loads(capfd.readouterr().out)


def test_a_leak_is_reported_with_a_command_that_removes_it(capfd):
    frame = planted.linear(random(), 1000, 4, 4, noise=0.6)
    frame["<b>$paid"] = 3 * frame.y
    found = diagnosed(capfd, {**saved(frame), **QUICK})
    first = found["causes"][0]
    assert first.keys() == {"cause", "evidence", "next"}
    assert first["cause"] == "leakage"
    page = Path(found["folder"], "report.html").read_text()
    assert "&lt;b&gt;$paid" in page and "<b>$paid" not in page
    assert page.index("Leakage:") < page.index("<svg")

    program, *words = shlex.split(first["next"])
    assert program == "heldout"
    cli.main(words)
    assert "Leaks: none" in capfd.readouterr().out


def test_a_run_that_diverges_is_a_cause_and_its_next_command_mends_it(capfd):
    keys = {**saved(planted.curved(random(), 500)), **QUICK, "optimizer.lr": 1e5}
    first = diagnosed(capfd, keys)["causes"][0]
    assert first["cause"] == "optimization"
    cli.main([*shlex.split(first["next"])[1:], "--seeds=1", "--json"])
    baseline, mended = json.loads(capfd.readouterr().out)["arms"]
    assert baseline["verdict"] == "failed" and mended["mean"] > 0.1


def test_the_test_rows_are_never_encoded_or_scored(monkeypatch, project):
    tensors = Prepared.tensors

    def guarded(self, split):
        assert split != "test"
        return tensors(self, split)

    monkeypatch.setattr(Prepared, "tensors", guarded)
    frame = planted.parted(planted.linear(random(), 600), random())
    frame = planted.altered(frame, planted.unseen, y=planted.flipped)
    keys = {**saved(frame), **QUICK, "data.split": "part"}
    found = heldout.diagnose("table", out="shifted", **keys)
    assert found.causes[0]["cause"] == "shift"
    assert not any("failed" in doubt for doubt in found.doubts)
    assert not (project / "test-ledger.jsonl").exists()


def test_what_is_measured_before_training_ignores_the_test_targets():
    frame = planted.parted(planted.linear(random(), 300), random())
    measured = []
    for each in (frame, planted.altered(frame, lambda f: f.part == "test", y=planted.flipped)):
        keys = {**saved(each, f"{len(measured)}.csv"), "data.split": "part"}
        evidence = Gathering(recipes.load(["table"], keys), quiet=True).evidence
        errors = [arm["fits"][0]["kept"] for arm in evidence["arms"].values()]
        measured.append([evidence["samples"], evidence["association"], errors])
    assert measured[0] == measured[1]


def test_a_run_on_fewer_rows_is_scored_in_the_baselines_units():
    frame = planted.curved(random(), 300)
    frame["y"] = random().lognormal(0, 1.5, 300)  # so that half the rows have another spread
    recipe = recipes.load(["table"], {**saved(frame), **QUICK, "trainer.max_epochs": 1})
    evidence = Gathering(recipe, quiet=True).train(Path("runs"))
    kept = evidence["arms"]["half the rows"]["fits"][0]["kept"]
    rmse = np.mean(kept["errors"]["val"]) ** 0.5 * evidence["scale"]
    assert rmse == pytest.approx(kept["scores"]["val"]["rmse"], rel=1e-4)


class Noisy(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.hidden, self.head = nn.Linear(input_shape[0], 32), nn.Linear(32, outputs)

    def forward(self, x):
        return self.head(nn.functional.dropout(self.hidden(x).relu(), 0.2, training=True))


def test_a_network_that_a_guard_refuses_is_still_diagnosed(capfd):
    keys = {**saved(planted.linear(random(), 300)), "trainer.max_epochs": 2}
    heldout.diagnose("table", model=f"{__name__}.Noisy", **keys)
    assert "[dropout-in-eval]" in capfd.readouterr().out


def test_a_mistake_leaves_no_folder(project):
    with pytest.raises(UserError, match="heldout study"):
        heldout.diagnose("digits", module="lightning.pytorch.demos.boring_classes.BoringModel")
    with pytest.raises(UserError, match=r"model\.width"):
        heldout.diagnose("digits", **{"model.widht": 3})
    assert not (project / "runs").exists()


def memorized(project, frame, **keys):
    recipe = recipes.load(["table"], {**saved(frame), **keys})
    with no_chatter():
        return memorize(recipe, Data(prepare(recipe.data, project)), None)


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
        ("Squashed", "softmax"),
        ("Scrambled", "place in the batch"),
    ],
)
def test_memorizing_says_what_is_broken(project, network, said):
    found = faults(memorized(project, planted.blobs(random(), 200), model=planted.network(network)))
    assert any(said in fault.text for fault in found)


def test_memorizing_turns_regularization_off(project):
    keys = {"model.dropout": 0.99, "optimizer.weight_decay": 300, "optimizer.l1": 1}
    found = memorized(project, planted.blobs(random(), 200), **keys)
    assert [attempt["memorized"] for attempt in found["attempts"]] == [True]
    assert faults(found) == []


def test_a_narrow_network_is_not_called_broken(project):
    found = memorized(project, planted.blobs(random(), 200), **{"model.width": 1})
    assert not found["attempts"][-1]["memorized"]
    assert faults(found) == []


def test_the_tiny_batch_holds_no_contradiction(project):
    frame = planted.table(random().integers(2, size=(400, 2)), random().integers(2, size=400))
    (inputs, _), contradictory = clean_batch(prepare(recipes.load([], saved(frame)).data, project))
    assert len(inputs) == len(inputs.unique(dim=0)) <= 4
    assert contradictory > 100
