"""Whole diagnoses, with real training. The rules for each cause are in test_diagnose_verdict."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import heldout
from benchmarks import own_modules, planted
from heldout import cli
from heldout.analysis.diagnose import arms
from heldout.analysis.diagnose.collect import EvidenceCollector
from heldout.analysis.diagnose.reference_arms import ReferenceArms
from heldout.analysis.executors.jobs import perform
from heldout.analysis.executors.pool import Pool
from heldout.analysis.study.runner import StudyRunner
from heldout.config.data import DataSettings
from heldout.data.prepare import Prepared
from heldout.data.subsets import DatasetSubsets
from heldout.errors import UserError

QUICK = {"data.batch_size": 64, "trainer.max_epochs": 5, "model.width": 32, "optimizer.lr": 0.01}


@pytest.fixture(autouse=True)
def short_and_untracked(monkeypatch, request):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # one worker, as each takes time to warm up
    monkeypatch.setattr(arms, "LEAST_UPDATES", 0)
    monkeypatch.setattr("heldout.analysis.diagnose.memorize.UPDATES", 40)
    monkeypatch.setattr("heldout.analysis.diagnose.reference_arms.THOROUGH_ROUNDS", 12)
    if "every_arm" not in request.node.name:  # the one test that reads the plots
        monkeypatch.setattr("heldout.reports.diagnosis._plots", lambda shown: [])


@pytest.fixture
def only(monkeypatch):
    """Call it with the arms that a test needs besides the baseline, to train those in this process.

    The tiny batch is left out too, unless it has to choose another learning rate.
    """

    def keep(*names):
        def some(*arguments):
            return {name: each if name in names else {} for name, each in every(*arguments).items()}

        def here(pool, jobs, *options):
            return [perform(job, pool.cache) for job in jobs]

        monkeypatch.setattr(arms.Changes, "arms", some)
        monkeypatch.setattr(Pool, "run", here)
        if set(arms.RATES).isdisjoint(names):
            monkeypatch.setattr(EvidenceCollector, "_memorize", lambda collector: None)

    every = arms.Changes.arms
    return keep


def saved(frame, name="rows.csv"):
    frame.to_csv(name, index=False)
    return {"data.source": name, "data.target": "y"}


def random():
    return np.random.default_rng(0)


def diagnosed(capfd, keys):
    cli.main(["diagnose", "table", *(f"--{k}={v}" for k, v in keys.items()), "--json"])
    return json.loads(capfd.readouterr().out)


def test_a_leak_is_reported_with_a_command_that_removes_it(capfd, only):
    only()
    frame = planted.linear(random(), 300, 4, 4, noise=0.6)
    frame["<b>$paid"] = 3 * frame.y
    found = diagnosed(capfd, {**saved(frame), **QUICK, "trainer.max_epochs": 2})
    first = found["causes"][0]
    assert first.keys() == {"cause", "evidence", "next"}
    assert first["cause"] == "leakage" and "the network's AUROC goes from" in first["evidence"]
    page = Path(found["folder"], "report.html").read_text()
    assert "&lt;b&gt;$paid" in page and "<b>$paid" not in page

    program, *words = shlex.split(first["next"])
    assert program == "heldout"
    cli.main(["audit", *words[1:]])
    assert words[0] == "diagnose" and "No errors or warnings" in capfd.readouterr().out


def test_a_run_that_diverges_is_a_cause_and_its_next_command_mends_it(capfd, only):
    only(arms.LOWER_RATE)
    keys = {**saved(planted.curved(random(), 500)), **QUICK, "optimizer.lr": 1e5}
    first = diagnosed(capfd, keys | {"data.batch_size": 32, "trainer.max_epochs": 7})["causes"][0]
    assert first["cause"] == "optimization"
    cli.main([*shlex.split(first["next"])[1:], "--seeds=1", "--json"])
    baseline, mended = json.loads(capfd.readouterr().out)["arms"]
    assert baseline["verdict"] == "failed" and mended["mean"] > 0.1


def test_every_arm_trains_and_none_encodes_or_scores_the_test_rows(monkeypatch, project):
    tensors = Prepared.tensors

    def guarded(self, split):
        assert split != "test"
        return tensors(self, split)

    monkeypatch.setattr(Prepared, "tensors", guarded)
    frame = planted.parted(planted.linear(random(), 500), random())
    frame = planted.altered(frame, planted.unseen, y=planted.flipped)
    keys = {**saved(frame), **QUICK, "data.split": "part", "trainer.max_epochs": 1}
    found = heldout.diagnose("table", out="shifted", **keys)
    assert found.causes[0]["cause"] == "shift" and "same label" in found.causes[0]["evidence"]
    assert len(list(found.folder.glob("*/*/best.ckpt"))) == 8
    page = (found.folder / "report.html").read_text()
    assert page.index("Shift:") < page.index("<svg") and page.count("<svg") == 5
    assert not any("failed" in doubt for doubt in found.doubts)
    assert not (project / "test-ledger.jsonl").exists()


def own(name):
    return next(own_modules.keys(*each[2:]) for each in own_modules.PROBLEMS if each[1] == name)


def test_an_own_module_gets_the_usual_rate_and_is_told_what_was_not_tried(only):
    only(arms.HIGHER_RATE)
    found = heldout.diagnose(**own("fixed low rate") | {"trainer.max_epochs": 3})
    assert found.causes[0]["cause"] == "optimization"
    assert "optimizer.lr_scale" in found.causes[0]["evidence"]
    assert any("data.source" in each for each in found.untried)
    for name in (arms.LOOSER, arms.BUILT_IN, arms.DROPPED):
        assert any(each.startswith(name.capitalize()) for each in found.untried)
    assert "A lower learning rate, as 1e-06 is already far below the usual 0.003." in found.untried


def test_stale_statistics_are_recomputed(only):
    only()
    first = heldout.diagnose(**own("stale statistics") | {"trainer.max_epochs": 3}).causes[0]
    assert first["cause"] == "optimization"
    assert "BatchNorm's statistics recomputed" in first["evidence"]


def test_a_language_model_is_diagnosed_by_its_losses(only, capfd, monkeypatch):
    only(arms.HIGHER_RATE)
    monkeypatch.setattr("heldout.analysis.diagnose.memorize.UPDATES", 5)
    words = random().choice(["red", "green", "cat", "dog", "runs", "eats", "often"], (80, 5))
    frame = pd.DataFrame({"prompt": map(" ".join, words), "completion": words[:, -1]})
    frame["topic"] = np.resize(["a", "b"], len(frame))
    keys = {"data.pretrained": "tiny-random", "data.subgroups": "topic", "trainer.max_epochs": 1}
    found = heldout.diagnose("sft", **saved(frame) | {"data.target": "completion"}, **keys)
    assert (found.metric, found.causes[0]["cause"]) == ("loss", "optimization")
    assert found.causes[0]["next"].endswith("--vary optimizer.lr=0.003")
    assert "the network before training" in " ".join(capfd.readouterr().out.split())


def test_an_own_module_that_returns_weighted_losses_is_diagnosed(only):
    only(arms.HIGHER_RATE)
    keys = {"module": "tests.runs.plain.PerToken", "datamodule": "tests.runs.plain.Sequences"}
    found = heldout.diagnose(**keys, **{"trainer.max_epochs": 2, "optimizer.lr_scale": 1e-4})
    rows = {row["cause"]: row for row in found.table}
    assert rows["optimization"]["remedy"].startswith(("optimizer.lr_scale", "module.lr"))
    assert rows["optimization"]["interval"][0] > 0 and found.causes


def test_a_rare_event_has_signal(only):
    only()
    frame = planted.linear(random(), 8000, noise=2, positive=0.02)
    found = heldout.diagnose("table", **saved(frame), **{"trainer.max_epochs": 2})
    assert found.causes == []


def test_a_subgroup_fails_by_its_errors_and_not_by_its_wider_targets(only):
    only()
    frame = planted.tagged(planted.linear(random(), 1500), random())
    frame["y"] = frame.x0 * np.where(frame.site == "a", 3, 1) + frame.x1 / 2
    frame = planted.relabelled(frame, random(), 1, planted.in_c(frame))
    found = heldout.diagnose("table", **saved(frame), **QUICK, **{"data.subgroups": "site"})
    (cause,) = (each for each in found.causes if each["cause"] == "subgroup")
    assert "site = 'c'" in cause["evidence"] and "'a'" not in cause["evidence"]


def test_an_interrupted_diagnosis_continues_and_finds_the_bottleneck(monkeypatch, only):
    only(arms.CAPACITY)
    keys = own("bottleneck") | {"trainer.max_epochs": 3}
    execute = StudyRunner.execute

    def once(runner, jobs):
        execute(runner, jobs[:1])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StudyRunner, "execute", once)
        heldout.diagnose(**keys)
    (best,) = Path("runs").glob("*/*/*/best.ckpt")
    written = best.stat().st_mtime_ns
    found = heldout.diagnose(**keys)
    assert (found.folder.name, best.stat().st_mtime_ns) == (best.parents[2].name, written)
    assert found.causes[0]["cause"] == "underfitting"
    assert "module.latent=8" in found.causes[0]["evidence"]


class Noisy(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.hidden, self.head = nn.Linear(input_shape[0], 32), nn.Linear(32, outputs)

    def forward(self, x):
        return self.head(nn.functional.dropout(self.hidden(x).relu(), 0.2, training=True))


def test_a_network_that_a_guard_refuses_is_still_diagnosed(capfd, only):
    only()
    keys = {**saved(planted.linear(random(), 300)), "trainer.max_epochs": 1}
    heldout.diagnose("table", model=f"{__name__}.Noisy", **keys)
    printed = capfd.readouterr().out
    assert "[dropout-in-eval]" in printed and "Healthy" not in printed


def test_a_mistake_leaves_no_folder(project):
    with pytest.raises(UserError, match=r"model\.width"):
        heldout.diagnose("table", **saved(planted.linear(random(), 30)), **{"model.widht": 3})
    assert not (project / "runs").exists()


@pytest.mark.parametrize("has_lengths", [False, True])
def test_the_reference_models_never_guess_which_tensor_is_the_target(has_lengths):
    x, lengths, y = torch.randn(100, 4), torch.arange(100) % 5, torch.arange(100) % 2
    loader = DataLoader(TensorDataset(x, lengths, y) if has_lengths else TensorDataset(x, y), 50)
    hooks = dict.fromkeys(("train", "val"), lambda: loader)
    subsets = DatasetSubsets(hooks, settings=DataSettings(reserve=0.2))
    assert ReferenceArms(subsets, None).usable != has_lengths
