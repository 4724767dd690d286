"""What release 0.1.0 stored still opens, in another place: see stored/make_version_1.py."""

import tarfile
from pathlib import Path

import pandas as pd
import pytest

import heldout
from heldout.runs.store.folder import Run
from heldout_callbacks import GuardError

CHURN = {"data.source": "customers.csv", "data.target": "churn", "data.drop": "price"}


@pytest.fixture(autouse=True)
def stored(project, monkeypatch):
    with tarfile.open(Path(__file__).parent / "stored/version_1.tar.xz") as archive:
        archive.extractall(project, filter="data")
    monkeypatch.chdir(project / "project")
    monkeypatch.delenv("HELDOUT_LEDGER")


@pytest.mark.parametrize(
    ("name", "source"),
    [("churn", "new.csv"), ("price", "new.csv"), ("pictures", "pictures"), ("texts", "texts.csv")],
)
def test_a_run_predicts_as_it_did(name, source):
    heldout.predict(f"runs/{name}", source, "now.csv")
    then = pd.read_csv(f"predictions/{name}.csv").drop(columns="image", errors="ignore")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv")[then.columns], then, rtol=1e-5)


def test_the_ledger_keeps_its_look():
    before = Run.open("runs/churn").summary["test"]
    again = heldout.final("runs/churn").summary
    assert {name: again["test"][name] for name in before} == pytest.approx(before, rel=1e-5)
    assert again["looks"] == 1
    with pytest.raises(GuardError, match="test-set-reused"):
        heldout.final("runs/study/baseline/seed-1")


@pytest.mark.parametrize(
    ("name", "recipe", "keys"),
    [("churn", "table", CHURN), ("pictures", "images", {"data.source": "pictures"})],
)
def test_a_new_run_keeps_the_recorded_split_and_its_look(name, recipe, keys):
    run = heldout.train(recipe, trainer={"max_epochs": 1}, seed=3, **keys)
    assert run.splits["split"].equals(Run.open(f"runs/{name}").splits["split"])
    with pytest.raises(GuardError, match="test-set-reused"):
        heldout.final(run)


def test_an_unscored_run_gets_its_look():
    summary = heldout.final("runs/price").summary
    assert summary["looks"] == 1
    assert summary["test"]["rmse"] > 0


def test_a_stopped_run_ends_where_the_unbroken_one_did():
    resumed, unbroken = heldout.resume("runs/stopped").summary, Run.open("runs/churn").summary
    assert resumed["val"]["loss"] == pytest.approx(unbroken["val"]["loss"], rel=1e-4)


def test_a_study_is_read_without_training_again():
    saved = Path("runs/study/baseline/seed-0/last.ckpt").read_bytes()
    study = heldout.resume("runs/study")
    assert [arm.mean for arm in study.arms] == pytest.approx([0.8607, 0.8249], abs=1e-4)
    assert Path("runs/study/baseline/seed-0/last.ckpt").read_bytes() == saved
    assert len(heldout.compare("runs/study", "runs/churn").runs) == 5


def test_a_study_takes_another_seed_and_trains_only_that():
    saved = Path("runs/study/model.dropout=0.3/seed-1/last.ckpt").read_bytes()
    recipe = "runs/study/baseline/seed-0/recipe.yaml"
    study = heldout.study(recipe, vary="model.dropout=0.3", seeds=3, out="runs/study", **CHURN)
    assert study.arms[1].runs[1].last.read_bytes() == saved
    assert len(list(Path("runs/study").glob("*/seed-*"))) == 6
