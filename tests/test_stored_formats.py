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
SALES = {
    "data.source": "sales.csv",
    "data.target": "price",
    "data.drop": "churn",
    "data.time": "day",
}
PICTURES = {"data.source": "pictures"}
ONE_EPOCH = {"trainer.max_epochs": 1, "model.width": 12}
each_release = pytest.mark.parametrize("version", [1, 2])


# By release: the runs whose predictions were stored, with their inputs.
PREDICTED = {
    1: {"churn": "new.csv", "price": "new.csv", "pictures": "pictures", "texts": "texts.csv"},
    2: {"churn": "new.csv", "visits": "visits.csv", "sales": "new.csv", "refit": "new.csv"}
    | {"pictures": "pictures", "texts": "texts.csv"},
}
# By release: the runs whose test sets were scored, with the keys that split their data again.
SCORED = {
    1: {"churn": CHURN, "pictures": PICTURES},
    2: {"churn": CHURN, "visits": VISITS, "sales": SALES, "pictures": PICTURES},
}


@each_release
def test_runs_predict_as_they_did(version, monkeypatch):
    enter(version, monkeypatch, *PREDICTED[version])
    for name, source in PREDICTED[version].items():
        heldout.predict(f"runs/{name}", source, f"now-{name}.csv")
        then = pd.read_csv(f"predictions/{name}.csv").drop(columns="image", errors="ignore")
        now = pd.read_csv(f"now-{name}.csv")[then.columns]
        pd.testing.assert_frame_equal(now, then, rtol=1e-5, obj=name)


@pytest.mark.parametrize(("version", "names"), [(1, ["churn"]), (2, list(SCORED[2]))])
def test_scored_weights_get_the_same_scores_and_no_second_look(version, names, monkeypatch):
    enter(version, monkeypatch, *names)
    for name in names:
        before = Run.open(f"runs/{name}").summary["test"]
        again = heldout.final(f"runs/{name}").summary
        now = {score: again["test"][score] for score in before}
        assert now == pytest.approx(before, rel=1e-5), name
        assert again["looks"] == 1, name


@pytest.mark.parametrize(
    ("version", "paths"),
    [(1, ["study/baseline/seed-1"]), (2, ["continued", "refit", "after-edit"])],
)
def test_an_earlier_look_still_counts_against_other_stored_weights(version, paths, monkeypatch):
    enter(version, monkeypatch, *(Path(path).parts[0] for path in paths))
    for path in paths:
        with pytest.raises(GuardError, match="test-set-reused"):
            heldout.final(f"runs/{path}")


@pytest.mark.parametrize(
    ("version", "runs"),
    [(1, SCORED[1]), (2, SCORED[2] | {"after-edit": CHURN | {"data.source": "edited.csv"}})],
)
def test_a_new_run_keeps_the_recorded_split_and_its_look(version, runs, monkeypatch):
    enter(version, monkeypatch, *runs)
    for name, keys in runs.items():
        run = heldout.train("images" if keys is PICTURES else "table", seed=3, **ONE_EPOCH, **keys)
        assert run.splits["split"].equals(Run.open(f"runs/{name}").splits["split"]), name
        with pytest.raises(GuardError, match="test-set-reused"):
            heldout.final(run)


@pytest.mark.parametrize(("version", "name"), [(1, "price"), (2, "texts")])
def test_an_unscored_run_gets_its_look(version, name, monkeypatch):
    enter(version, monkeypatch, name)
    summary = heldout.final(f"runs/{name}").summary
    assert summary["looks"] == 1
    assert summary["test"]["loss"] > 0


@pytest.mark.parametrize(
    ("version", "stopped", "unbroken"),
    [(1, "stopped", "churn"), (2, "stopped", "churn"), (2, "stopped-muon", "pictures")],
)
def test_a_stopped_run_ends_where_the_unbroken_one_did(version, stopped, unbroken, monkeypatch):
    enter(version, monkeypatch, stopped, unbroken)
    resumed = heldout.resume(f"runs/{stopped}").summary
    expected = Run.open(f"runs/{unbroken}").summary["val"]["loss"]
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


def test_a_study_and_a_search_are_read_without_training_again(monkeypatch):
    enter(2, monkeypatch, "study", "search", "churn")
    for folder in (Path("runs/study"), Path("runs/search")):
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
