"""`evaluate`, on changes planted in rows that a run has not seen."""

import contextlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import heldout
from heldout import UserError
from heldout.cli import main
from tests.runs.samples import KEYS

SCRIPT = "<script>alert(1)</script>"


def people(rows, seed, start=0):
    random = np.random.default_rng(seed)
    age = random.uniform(18, 80, rows).round(2)
    pay = (20 + age / 2 + random.normal(0, 6, rows)).round(2)
    plan = np.where(random.random(rows) < age / 100, "gold", random.choice(["basic", SCRIPT], rows))
    odds = (pay - 45) / 5 + (plan == "gold") + random.logistic(size=rows)
    return pd.DataFrame(
        {
            "number": start + np.arange(rows),
            "day": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(start // 20 + np.arange(rows) // 20, "D"),
            "age": age,
            "pay": pay,
            "plan": plan,
            "noise": random.normal(size=rows).round(4),
            "y": np.where(odds > 1, "yes", "no"),
        }
    )


OLD, NEW = people(4000, 0), people(3000, 1, start=4000)  # with later days and new numbers
CHANCE = np.random.default_rng(2).random(len(NEW))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "disabled")
        (folder / "pyproject.toml").touch()
        OLD.to_csv("rows.csv", index=False)
        heldout.train("table", out="run", **KEYS | {"data.batch_size": 128})
    return folder


@pytest.fixture
def run(trained, project):
    return shutil.copytree(trained / "run", project / "run")  # the folder alone must do


def test_later_days_and_new_ids_are_no_change(run):
    found = heldout.evaluate(run, NEW)
    assert (found.rows, found.causes, found.findings) == (len(NEW), [], [])
    truth = metrics.roc_auc_score(NEW.y, heldout.predict(run, NEW)["p(yes)"])
    assert found.scores["auroc"] == pytest.approx(truth)
    assert found.intervals["auroc"][0] < truth < found.intervals["auroc"][1]


@pytest.mark.parametrize(
    ("rows", "cause", "columns", "words"),
    [
        (NEW.assign(pay=None), "broken_input", {"pay"}, "empty"),
        (NEW.assign(pay=NEW.pay * 1000), "broken_input", {"pay"}, "units"),
        (NEW.assign(pay=-1), "broken_input", {"pay"}, "holds -1"),
        (NEW.assign(pay=NEW.pay[::-1].array), "broken_input", {"pay"}, "no longer fits"),
        (NEW.assign(plan=NEW.plan + " plan"), "broken_input", {"plan"}, "recoded"),
        (NEW.assign(pay=NEW.noise, noise=NEW.pay), "broken_input", {"pay", "noise"}, "swapped"),
        (NEW[(NEW.age > 55) | (CHANCE < 0.1)], "covariate_shift", {"age"}, "age >"),
        (NEW[(NEW.y == "yes") | (CHANCE < 0.2)], "label_shift", set(), "'yes' from"),
        (
            NEW.assign(y=NEW.y.mask(NEW.plan == "gold", "no")),
            "concept_shift",
            None,
            "plan = 'gold'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_first_cause_is_the_planted_one(run, rows, cause, columns, words):
    first = heldout.evaluate(run, rows).causes[0]
    assert first["cause"] == cause
    assert words in first["evidence"]
    assert columns in (None, set(first["columns"]))
    assert first["next"].startswith("heldout ")


@pytest.mark.parametrize("rows", [NEW[NEW.age.between(45, 60)], NEW.assign(pay=None)])
def test_without_labels_the_score_is_foreseen(run, rows):
    blind, seen = heldout.evaluate(run, rows.drop(columns="y")), heldout.evaluate(run, rows)
    assert blind.scores is None
    assert "cannot be seen" in str(blind)
    assert blind.causes[0]["cause"] == seen.causes[0]["cause"]
    assert blind.intervals["accuracy"][0] < seen.scores["accuracy"] < blind.intervals["accuracy"][1]
    assert seen.changes["auroc"]["verdict"] == "worse"
    assert seen.causes[0]["share"] > 0.7


def test_the_runs_own_rows_are_no_back_door(run):
    found = heldout.evaluate(run, pd.concat([OLD, NEW[:500]]))
    assert found.rows == 500
    assert found.left_out == json.loads((run / "summary.json").read_text())["rows"]
    with pytest.raises(UserError, match="heldout final"):
        heldout.evaluate(run, OLD)


def test_labels_spelt_otherwise_are_not_scored(run):
    found = heldout.evaluate(run, NEW.assign(y=NEW.y.replace("yes", "maybe")))
    assert found.scores is None
    assert "unknown-labels" in [finding["check"] for finding in found.findings]


def test_the_command_prints_json_and_its_pages_keep_text_as_text(run, capsys):
    NEW[NEW.plan == SCRIPT].to_csv("new.csv", index=False)
    assert not main(["evaluate", str(run), "new.csv", "--out", "out", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert {"rows", "scores", "intervals", "expected", "causes", "findings"} <= found.keys()
    for page in (run.parent / "out" / "report.html", run / "report.html"):
        assert "&lt;script&gt;" in page.read_text()
        assert "<script>" not in page.read_text()
    with pytest.raises(UserError, match="another report"):
        heldout.evaluate(run, "new.csv", run)


def test_the_run_says_where_it_errs(run):
    summary, rows = (
        json.loads((run / "summary.json").read_text()),
        pd.read_parquet(run / "validation.parquet"),
    )
    assert rows.target.tolist() == OLD.y[rows.row].tolist()
    assert (rows.target == rows.prediction).mean() == pytest.approx(summary["val"]["accuracy"])
    assert rows.target.value_counts().to_dict() == summary["classes"]["val"]
    tables = json.loads((run / "mistakes.json").read_text())["tables"]
    counts = [[int(cell) for cell in row[1:]] for row in tables["Confusion matrix"][1:]]
    assert counts == metrics.confusion_matrix(rows.target, rows.prediction).tolist()
    assert tables["Columns that the model leans on"][1][0] == "pay"
    assert int(tables["The rows with the highest loss"][1][0]) == rows.row[rows.loss.idxmax()]
