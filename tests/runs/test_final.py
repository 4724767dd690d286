"""`final` and `predict`."""

import csv
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import heldout
from heldout import UserError, recipe
from heldout.runs import parts
from heldout_callbacks import GuardError
from tests.runs.samples import KEYS, fit, write_table


def read(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def rows_of(run, split):
    return np.array([side == split for side in run.splits["split"].to_pylist()])


def looks(project):
    entries = map(json.loads, (project / "test-ledger.jsonl").read_text().splitlines())
    return [entry for entry in entries if entry["event"] == "look"]


def test_the_data_module_holds_the_test_rows_back(project):
    write_table()
    data = parts.new_data(recipe.load(["table"], KEYS), project)
    with pytest.raises(UserError, match="heldout final"):
        data.test_dataloader()


def test_one_look_and_then_only_on_the_record(project, capsys):
    first, second = fit("runs/a"), fit("runs/b", {"seed": 1, "data.drop": "colour"})
    assert not (project / "test-ledger.jsonl").exists()
    score = heldout.final(first).summary["test"]
    assert heldout.final(first).summary["test"] == score
    assert len(looks(project)) == 1

    heldout.train("table", out="runs/c", **KEYS | {"trainer.max_epochs": 1, "data.known": "a,b"})
    assert "Next: heldout final runs/c --reason" in capsys.readouterr().out
    with pytest.raises(GuardError, match="--reason"):
        heldout.final(second)
    assert "test" not in second.summary

    capsys.readouterr()
    heldout.final(second, reason="a reviewer asked")
    assert "2 looks" in capsys.readouterr().out
    assert looks(project)[1]["reason"] == "a reviewer asked"
    for run in (first, second):
        assert "2 looks" in (run.path / "report.html").read_text()


def test_predictions_give_the_reported_scores():
    write_table(labels=("007", "NA", "high"))
    run = heldout.final(fit("run", {"data.columns.y": "na-label"}))
    heldout.predict(run, "rows.csv", "out.csv")
    right = np.array(
        [a["y"] == b["prediction"] for a, b in zip(read("rows.csv"), read("out.csv"), strict=True)]
    )
    for split in ("val", "test"):
        assert right[rows_of(run, split)].mean() == pytest.approx(run.summary[split]["accuracy"])


def test_regression_is_in_the_targets_units():
    write_table(labels=None)
    run = fit("run")
    truth = np.array([float(row["y"]) for row in read("rows.csv")])
    guess = heldout.predict(run, "rows.csv")["prediction"].to_numpy()
    val, mean = rows_of(run, "val"), truth[rows_of(run, "train")].mean()
    rmse = metrics.root_mean_squared_error
    assert run.summary["val"]["rmse"] == pytest.approx(rmse(truth[val], guess[val]), rel=1e-5)
    assert run.summary["trivial"]["mae"] == pytest.approx(abs(truth[val] - mean).mean(), rel=1e-5)


def test_predict_needs_the_run_folder_alone(project, tmp_path_factory, monkeypatch):
    expected = heldout.predict(fit("run"), "rows.csv")
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    shutil.move("run", elsewhere), shutil.move("rows.csv", elsewhere / "new.csv")
    shutil.rmtree("splits")
    monkeypatch.chdir(elsewhere)
    assert heldout.predict("run", "new.csv").equals(expected)
    with pytest.raises(UserError, match="input file"):
        heldout.predict("run", "new.csv", "new.csv")


def test_a_label_never_becomes_a_formula():
    write_table(labels=("=1+1", "-1"))
    heldout.predict(fit("run"), "rows.csv", "out.csv")
    assert {row["prediction"] for row in read("out.csv")} == {"'=1+1", "-1"}


def test_final_follows_a_project_that_has_moved(project, monkeypatch):
    (project / "old").mkdir(), (project / "old" / "pyproject.toml").touch()
    monkeypatch.chdir("old")
    fit("run")
    (project / "old").rename(project / "new")
    monkeypatch.chdir(project / "new")
    assert heldout.final("run").summary["test"]["auroc"] > 0.85


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_nothing_is_unpickled_from_a_run_folder():
    run = fit("run", {"trainer.max_epochs": 1})
    run.best.write_bytes(pickle.dumps(Planted(), protocol=2))
    with pytest.raises(UserError, match="not a heldout checkpoint"):
        heldout.predict(run, "rows.csv")
    assert not Path("unpickled").exists()


def test_a_newer_format_is_refused():
    run = fit("run", {"trainer.max_epochs": 1})
    run.write_summary(run.summary | {"format": 99})
    with pytest.raises(UserError, match="newer heldout"):
        heldout.final(run)
