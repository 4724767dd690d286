"""`evaluate`, on changes planted in rows that a run has not seen."""

import contextlib
import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import heldout
from heldout import UserError
from heldout.cli import main
from heldout.data.read.image_files import stored_images
from tests.runs.samples import KEYS, finish, start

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


@pytest.fixture(scope="module", autouse=True)
def untracked_and_without_plots():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "disabled")
        patch.setattr("heldout.reports.run.plot", lambda draw: "")
        yield


def train_in(folder, rows, **keys):
    with contextlib.chdir(folder):
        (folder / "pyproject.toml").touch()
        rows.to_csv("rows.csv", index=False)
        heldout.train("table", out="run", **KEYS | {"data.batch_size": 128} | keys)
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("evaluate"), OLD)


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
        (NEW.assign(pay=NEW.pay * 1000), "broken_input", {"pay"}, "another scale"),
        (NEW.assign(pay=NEW.pay * 2.2), "broken_input", {"pay"}, "another scale"),
        (NEW.assign(pay=-1), "broken_input", {"pay"}, "holds -1"),
        (NEW.assign(plan="gold"), "broken_input", {"plan"}, "'gold' in every row"),
        (NEW.assign(plan=NEW.plan + " plan"), "broken_input", {"plan"}, "'gold' is gone"),
        (NEW.assign(plan=NEW.plan.str.upper()), "broken_input", {"plan"}, "reads both alike"),
        (NEW.assign(pay=NEW.noise, noise=NEW.pay), "broken_input", {"pay", "noise"}, "scale"),
        (NEW[(NEW.age > 55) | (CHANCE < 0.1)], "covariate_shift", {"age"}, "age >"),
        (NEW[NEW.plan == "gold"], "covariate_shift", {"plan"}, "plan = 'gold' in 100%"),
        (NEW[(NEW.y == "yes") | (CHANCE < 0.2)], "label_shift", set(), "'yes' from"),
        (NEW.assign(pay=NEW.pay[::-1].array), "concept_shift", None, "different targets"),
        (NEW.assign(y=NEW.y.mask(NEW.plan == "gold", "no")), "concept_shift", None, "'gold'"),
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


def test_the_expected_scores_never_depend_on_the_labels(run):
    rows = NEW[(NEW.y == "yes") | (CHANCE < 0.2)]
    blind = heldout.evaluate(run, rows.drop(columns="y"))
    assert blind.causes[0]["cause"] == "label_shift"
    for labels in (rows.y, "no", rows.y.mask(rows.age > 40)):
        assert heldout.evaluate(run, rows.assign(y=labels)).expected == blind.expected


def test_rows_without_a_like_get_no_estimate_and_no_column_is_blamed(run):
    rows = NEW.assign(age=NEW.age + 70, pay=NEW.pay + 35)
    found = heldout.evaluate(run, rows)
    assert found.expected is None
    assert [(c["cause"], c["share"]) for c in found.causes] == [("covariate_shift", None)]
    assert "no estimate" in str(heldout.evaluate(run, rows.drop(columns="y"))).splitlines()[0]


def test_a_new_category_is_shown_as_what_moved(run):
    found = heldout.evaluate(run, NEW.assign(plan=NEW.plan.mask(CHANCE < 0.3, "trial")))
    assert [cause["cause"] for cause in found.causes] == ["covariate_shift"]
    bars = {label: (before, after) for label, before, after in found.shifts[0]["histogram"]}
    assert bars["trial"] == (0, pytest.approx((CHANCE < 0.3).mean()))
    assert "cover only the others" in str(found)


def test_with_one_class_auroc_is_undefined_and_the_advice_keeps_the_old_rows(trained, monkeypatch):
    monkeypatch.chdir(trained)
    rows = NEW[(NEW.y == "no") & (NEW.pay > 45)]
    rows.to_csv("one class.csv", index=False)
    found = heldout.evaluate("run", "one class.csv")
    assert (found.to_json()["scores"]["auroc"], found.metric) == (None, "accuracy")
    assert "auroc and average_precision are undefined, since every row's class is" in str(found)
    words = shlex.split(found.causes[0]["next"], comments=True)
    assert not main([*words[1:], "--trainer.max_epochs=1", "--out", "again"])
    counts = json.loads((trained / "again" / "summary.json").read_text())["rows"]
    assert sum(counts.values()) == len(OLD) + len(rows)


@pytest.mark.parametrize("count", [1, 12])
def test_a_few_rows_are_scored_and_nothing_is_blamed(run, count):
    found = heldout.evaluate(run, NEW[:count])
    assert (found.rows, found.causes) == (count, [])
    assert f"only {count} new rows" in str(found)


def prices(rows, seed, first_shop=0):
    """The noise grows with `size`, which says nothing of the price itself."""
    random = np.random.default_rng(seed)
    age, size = random.normal(size=rows), random.uniform(0, 1, rows)
    price = 100 + 10 * age + random.normal(0, 1 + 9 * size)
    shop = [f"shop {first_shop + number}" for number in random.integers(0, 200, rows)]
    return pd.DataFrame({"shop": shop, "age": age, "size": size, "y": price}).round(4)


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regression")
    return train_in(folder, prices(4000, 0), **{"data.group": "shop"}) / "run"


def test_a_regressions_error_is_foreseen_where_its_noise_has_grown(regression):
    rows = prices(4000, 1, first_shop=200).query("size > 0.7")
    found = heldout.evaluate(regression, rows)
    assert found.scores["rmse"] > 1.3 * found.val["rmse"]
    for name in ("rmse", "mae", "r2"):
        assert found.expected[name] == pytest.approx(found.scores[name], rel=0.1)
    assert [cause["cause"] for cause in found.causes] == ["covariate_shift"]


def test_groups_that_were_trained_on_are_scored_apart(regression):
    rows = prices(1000, 2, first_shop=100)
    splits = pd.read_parquet(regression / "splits.parquet").sort_values("row")["split"].to_numpy()
    is_met = rows.shop.isin(prices(4000, 0).shop[splits == "train"])
    found = heldout.evaluate(regression, rows)
    errors = rows.y - heldout.predict(regression, rows)["prediction"].to_numpy()
    for part, mask in zip(found.parts, (is_met, ~is_met), strict=True):
        assert part["rows"] == mask.sum()
        assert part["scores"]["mae"] == pytest.approx(errors[mask].abs().mean(), rel=1e-4)
    assert f"trained on {rows.shop[is_met].nunique()} of this file's" in str(found)


def test_darkened_pictures_are_broken_and_turned_ones_have_moved():
    def pictures(seed, edit=lambda pixels: pixels):
        """Noise that is brighter at the top, and at the left or the right by its class."""
        random = np.random.default_rng(seed)
        labels, pixels = random.integers(0, 2, 300), random.integers(60, 140, (300, 8, 8))
        pixels[:, :4] += 50
        pixels += 40 * ((np.arange(8) < 4) == labels[:, None, None])
        stored = stored_images(np.ascontiguousarray(edit(pixels), np.uint8)).to_pylist()
        return pd.DataFrame({"image": stored, "label": np.array(["left", "right"])[labels]})

    pictures(0).to_parquet("pictures.parquet")
    keys = {"data.source": "pictures.parquet", "trainer.max_epochs": 1, "data.augment": False}
    run = heldout.train("images", out="run", **keys)
    assert heldout.evaluate(run, pictures(1)).causes == []
    dark = heldout.evaluate(run, pictures(1, lambda pixels: pixels // 8))
    assert (dark.causes[0]["cause"], dark.expected) == ("broken_input", None)
    turned = heldout.evaluate(run, pictures(1, lambda pixels: pixels[:, ::-1]))
    assert [cause["cause"] for cause in turned.causes] == ["covariate_shift"]


def test_a_built_in_module_is_evaluated_without_importing_lightning(run):
    NEW[:200].to_csv("new.csv", index=False)
    code = "import sys, heldout; heldout.evaluate('run', 'new.csv'); print(sorted(sys.modules))"
    status, modules = finish(start("-c", code, cold=True))
    assert (status, "'torch'" in modules) == (0, True)
    assert not [name for name in ("lightning", "torchmetrics", "sklearn") if f"'{name}'" in modules]


def test_the_runs_own_rows_are_no_back_door(run):
    found = heldout.evaluate(run, pd.concat([OLD, NEW[:500]]))
    assert found.rows == 500
    assert found.left_out == json.loads((run / "summary.json").read_text())["rows"]
    with pytest.raises(UserError, match="heldout final"):
        heldout.evaluate(run, OLD)


@pytest.mark.parametrize(
    "edit", [{"age": OLD.age + 1}, {"pay": OLD.pay * 1.1}, {"noise": OLD.noise.clip(lower=0)}]
)
def test_an_edited_column_does_not_open_the_back_door(run, edit):
    found = heldout.evaluate(run, pd.concat([OLD.assign(**edit), NEW[:500]]))
    assert found.rows == 500
    assert found.left_out == json.loads((run / "summary.json").read_text())["rows"]


def test_the_same_people_with_other_outcomes_are_scored_with_a_warning(run):
    later = OLD.assign(age=OLD.age + 1, y=OLD.y.mask(OLD.index % 20 == 0, "yes"))
    found = heldout.evaluate(run, later)
    assert found.rows == len(OLD)
    assert "own-rows-unknown" in [finding["check"] for finding in found.findings]


def test_final_mentions_test_rows_that_were_scored_again_under_their_ids(project):
    run = train_in(project, OLD[:600], **{"data.id": "number", "trainer.max_epochs": 1}) / "run"
    assert heldout.evaluate(run, OLD[:600].assign(age=OLD.age + 1)).rows == 600
    findings = {each["check"]: each["message"] for each in heldout.final(run).summary["findings"]}
    assert "has scored 90 of these 90 test rows" in findings["test-rows-evaluated"]


def test_the_f1_of_positive_rows_alone_has_a_narrow_interval(run):
    low, high = heldout.evaluate(run, NEW[NEW.y == "yes"]).intervals["f1"]
    assert high - low < 0.1


def test_the_headline_names_the_scores_that_fell_if_its_own_did_not(run, capsys):
    NEW.assign(pay=NEW.pay + 25).to_csv("new.csv", index=False)
    assert not main(["evaluate", str(run), "new.csv"])
    headline = capsys.readouterr().out.splitlines()[0]
    assert "not clearly different" in headline
    assert "clearly worse in loss" in headline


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
    assert "pay" in tables["Slices whose loss is clearly higher than the rest's"][1][0]
    assert sum(int(row[1]) for row in tables["Scores by subgroup"][1:]) == 3 * len(rows)
    assert tables["Columns that the model leans on"][1][0] == "pay"
    assert int(tables["The rows with the highest loss"][1][0]) == rows.row[rows.loss.idxmax()]
