"""What releases 0.1.0 and 0.2.0 stored still opens, in another place: see stored/make_*.py."""

import json
from pathlib import Path

import pandas as pd
import pytest

import heldout
from heldout.runs.store.folder import Run
from heldout_callbacks import GuardError
from tests.stored.projects import enter

CHURN = {"data.source": "customers.csv", "data.target": "churn", "data.drop": "price"}
VISITS = CHURN | {"data.source": "visits.csv", "data.group": "patient", "data.id": "visit"}
SALES = {"data.source": "sales.csv", "data.target": "price", "data.drop": "churn"}
ONE_EPOCH = {"trainer.max_epochs": 1, "model.width": 12}
each_release = pytest.mark.parametrize("version", [1, 2])


@pytest.mark.parametrize(
    ("version", "name", "source"),
    [
        (1, "churn", "new.csv"),
        (1, "price", "new.csv"),
        (1, "pictures", "pictures"),
        (1, "texts", "texts.csv"),
        (2, "churn", "new.csv"),
        (2, "visits", "visits.csv"),
        (2, "sales", "new.csv"),
        (2, "pictures", "pictures"),
        (2, "texts", "texts.csv"),
        (2, "refit", "new.csv"),
    ],
)
def test_a_run_predicts_as_it_did(version, name, source, monkeypatch):
    enter(version, monkeypatch, name)
    heldout.predict(f"runs/{name}", source, "now.csv")
    then = pd.read_csv(f"predictions/{name}.csv").drop(columns="image", errors="ignore")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv")[then.columns], then, rtol=1e-5)


@pytest.mark.parametrize(
    ("version", "name"), [(1, "churn"), (2, "churn"), (2, "visits"), (2, "sales"), (2, "pictures")]
)
def test_scored_weights_get_the_same_scores_and_no_second_look(version, name, monkeypatch):
    enter(version, monkeypatch, name)
    before = Run.open(f"runs/{name}").summary["test"]
    again = heldout.final(f"runs/{name}").summary
    assert {score: again["test"][score] for score in before} == pytest.approx(before, rel=1e-5)
    assert again["looks"] == 1


@pytest.mark.parametrize(
    ("version", "path"),
    [(1, "study/baseline/seed-1"), (2, "continued"), (2, "refit"), (2, "after-edit")],
)
def test_an_earlier_look_still_counts_against_other_stored_weights(version, path, monkeypatch):
    enter(version, monkeypatch, Path(path).parts[0])
    with pytest.raises(GuardError, match="test-set-reused"):
        heldout.final(f"runs/{path}")


@pytest.mark.parametrize(
    ("version", "name", "recipe", "keys"),
    [
        (1, "churn", "table", CHURN),
        (1, "pictures", "images", {"data.source": "pictures"}),
        (2, "churn", "table", CHURN),
        (2, "visits", "table", VISITS),
        (2, "sales", "table", SALES | {"data.time": "day"}),
        (2, "after-edit", "table", CHURN | {"data.source": "edited.csv"}),
        (2, "pictures", "images", {"data.source": "pictures"}),
    ],
)
def test_a_new_run_keeps_the_recorded_split_and_its_look(version, name, recipe, keys, monkeypatch):
    enter(version, monkeypatch, name)
    run = heldout.train(recipe, seed=3, **ONE_EPOCH, **keys)
    assert run.splits["split"].equals(Run.open(f"runs/{name}").splits["split"])
    with pytest.raises(GuardError, match="test-set-reused"):
        heldout.final(run)


@pytest.mark.parametrize(("version", "name"), [(1, "price"), (2, "texts")])
def test_an_unscored_run_gets_its_look(version, name, monkeypatch):
    enter(version, monkeypatch, name)
    summary = heldout.final(f"runs/{name}").summary
    assert summary["looks"] == 1
    assert summary["test"]["loss"] > 0


@pytest.mark.parametrize(
    ("version", "stopped", "unbroken"), [(1, "stopped", "churn"), (2, "stopped", "churn")]
)
def test_a_stopped_run_ends_where_the_unbroken_one_did(version, stopped, unbroken, monkeypatch):
    enter(version, monkeypatch, stopped, unbroken)
    resumed = heldout.resume(f"runs/{stopped}").summary
    expected = Run.open(f"runs/{unbroken}").summary["val"]["loss"]
    assert resumed["val"]["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_run_stopped_under_muon_ends_where_the_unbroken_one_did(monkeypatch):
    enter(2, monkeypatch, "stopped-muon", "pictures")
    resumed = heldout.resume("runs/stopped-muon").summary
    expected = Run.open("runs/pictures").summary["val"]["loss"]
    assert resumed["val"]["loss"] == pytest.approx(expected, rel=1e-4)


def test_stored_weights_start_a_run_on_their_own_split_and_on_no_other(monkeypatch):
    enter(2, monkeypatch, "continued")
    keys = {"init_from": "runs/continued", **ONE_EPOCH, **CHURN}
    run = heldout.train("table", **keys)
    assert run.splits["split"].equals(Run.open("runs/continued").splits["split"])
    frame = pd.read_csv("customers.csv", dtype=str).assign(part=["train", "val", "test"] * 100)
    frame.to_csv("given.csv", index=False)
    with pytest.raises(GuardError, match="init-from-leak"):
        heldout.train("table", **keys | {"data.source": "given.csv", "data.split": "part"})


def test_a_stored_run_is_refitted(monkeypatch):
    enter(2, monkeypatch, "churn")
    run = heldout.refit("runs/churn")
    assert run.summary["rows"] == {"train": 255, "val": 0, "test": 45}


@pytest.mark.parametrize("name", ["churn", "refit"])
def test_a_run_is_evaluated_as_it_was_and_knows_its_own_rows(name, monkeypatch):
    enter(2, monkeypatch, name)
    own, new = (pd.read_csv(file, dtype=str) for file in ("customers.csv", "new.csv"))
    pd.concat([own, new]).to_csv("grown.csv", index=False)
    evaluated = heldout.evaluate(f"runs/{name}", "grown.csv")
    assert evaluated.rows == len(new)
    if name == "churn":
        then = json.loads(Path("predictions/evaluation.json").read_text())["scores"]
        assert {score: evaluated.scores[score] for score in then} == pytest.approx(then, rel=1e-5)


def test_a_study_of_the_first_release_is_read_without_training_again(monkeypatch):
    enter(1, monkeypatch, "study", "churn")
    saved = Path("runs/study/baseline/seed-0/last.ckpt").read_bytes()
    study = heldout.resume("runs/study")
    assert [arm.mean for arm in study.arms] == pytest.approx([0.8607, 0.8249], abs=1e-4)
    assert Path("runs/study/baseline/seed-0/last.ckpt").read_bytes() == saved
    assert len(heldout.compare("runs/study", "runs/churn").runs) == 5


@pytest.mark.parametrize("name", ["study", "search"])
def test_a_study_or_a_search_is_read_without_training_again(name, monkeypatch):
    enter(2, monkeypatch, name, "churn")
    folder = Path("runs", name)
    then = json.loads((folder / "study.json").read_text())["result"]["arms"]
    saved = {path: path.read_bytes() for path in folder.rglob("last.ckpt")}
    study = heldout.resume(folder)
    assert [arm.mean for arm in study.arms] == pytest.approx([arm["mean"] for arm in then])
    assert {path: path.read_bytes() for path in folder.rglob("last.ckpt")} == saved
    assert len(heldout.compare(folder / "baseline", "runs/churn").runs) == 3


def test_a_diagnosis_is_read_and_keeps_its_runs(monkeypatch):
    enter(2, monkeypatch, "diagnosis")
    saved = {path: path.read_bytes() for path in Path("runs/diagnosis").rglob("last.ckpt")}
    assert heldout.resume("runs/diagnosis").causes == []
    assert {path: path.read_bytes() for path in saved} == saved


@each_release
def test_a_study_takes_another_seed_and_trains_only_that(version, monkeypatch):
    enter(version, monkeypatch, "study")
    saved = Path("runs/study/model.dropout=0.3/seed-1/last.ckpt").read_bytes()
    recipe = "runs/study/baseline/seed-0/recipe.yaml"
    options = {"vary": "model.dropout=0.3", "seeds": 3, "workers": 1, "out": "runs/study"}
    study = heldout.study(recipe, **options, **CHURN)
    assert study.arms[1].runs[1].last.read_bytes() == saved
    assert len(list(Path("runs/study").glob("*/seed-*"))) == 6
