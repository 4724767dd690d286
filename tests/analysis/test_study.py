import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import heldout
from heldout import UserError, cli, recipe
from heldout.analysis.study import arms
from heldout.analysis.study.run import study
from tests.analysis.study_parts import HERE, small_study
from tests.runs.samples import FLAGS, OWN, write_table


@pytest.fixture(autouse=True)
def _no_wandb(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")


def test_the_command_judges_each_arm_and_names_a_run_for_final(project, capfd):
    write_table(rows=800)
    words = ["study", "table", *FLAGS, "--optimizer.lr=1e-6", "--seed=7", "--seeds", "3", "--json"]
    cli.main([*words, "--vary", "optimizer.lr=0.02,1e-6", "--vary=data.fraction=0.5", "--out=s"])
    out, said = capfd.readouterr()
    result = json.loads(out)
    baseline, faster, same, less = result["arms"]
    assert result["metric"] == "auroc"
    assert [arm["change"] for arm in result["arms"]] == [
        {},
        {"optimizer.lr": 0.02},
        {"optimizer.lr": 1e-6},
        {"data.fraction": 0.5},
    ]
    assert [arm["verdict"] for arm in result["arms"]] == [None, "better", "unclear", "unclear"]
    assert faster["difference"] == pytest.approx(faster["mean"] - baseline["mean"])
    assert 0 < faster["interval"][0] < faster["difference"] < faster["interval"][1]
    assert faster["spread"] == pytest.approx(np.std(faster["scores"], ddof=1))
    assert (same["runs"], same["difference"]) == (baseline["runs"], 0)
    assert less["train_rows"] == pytest.approx(baseline["train_rows"] / 2, abs=1)
    assert less["cost"]["steps"] == baseline["cost"]["steps"] > 0
    assert "[9/9]" in said
    assert f"heldout final {faster['runs'][0]}" in said

    alone = heldout.train("s/optimizer.lr=0.02/seed-8/recipe.yaml").summary
    assert alone["val"] == json.loads(Path(faster["runs"][1], "summary.json").read_text())["val"]
    assert [path.parent for path in Path("s").glob("*/*/report.html")] == [Path(result["final"])]
    assert not (project / "test-ledger.jsonl").exists()
    assert heldout.final(result["final"]).summary["looks"] == 1

    page = (project / "s/report.html").read_text()
    assert page.index("optimizer.lr=0.02 is better") < page.index("<svg")
    assert "Learning curve" in page
    assert not re.search(r'<script|(src|href)="[^#]', page)


def test_values_are_split_at_commas_outside_brackets():
    assert arms.changes_of(["data.drop=[a,b],[]", "model.width=8"]) == [
        {"data.drop": "[a,b]"},
        {"data.drop": "[]"},
        {"model.width": "8"},
    ]
    assert arms.changes_of({"model.width": range(1, 3)}) == [{"model.width": 1}, {"model.width": 2}]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vary data.val_share=0.3", "changes the evaluation rows"),
        ("--vary data.group=colour", "changes the evaluation rows"),
        ("--vary data.target=a", "changes the evaluation rows"),
        ("--vary data.source=other.csv", "changes the evaluation rows"),
        ("--vary trainer.limit_val_batches=1", "changes the evaluation rows"),
        ("--vary seed=1,2", "--seeds"),
        ("--vary model.widht=8", "Did you mean 'model.width'"),
        ("--vary trainer.max_epoch=8", "Did you mean 'trainer.max_epochs'"),
        ("--vary optimizer.lr=fast", "optimizer.lr cannot be"),
        ("--vary optimizer.lr", "lacks a key or a value"),
        ("--vary data.fraction=2", "at most 1"),
        ("--seeds 0", "1 or more"),
        ("--folds 1", "2 or more"),
        ("--workers 0", "1 or more"),
        ("--metric acuracy", "Did you mean 'accuracy'"),
        ("--data.target=a --metric loss --vary data.fraction=0.5", "losses do not compare"),
        ("--sedes 3", "Did you mean '--seeds'"),
        ("--out rows.csv", "holds no study"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_trained(project, capsys, flags, message):
    write_table()
    write_table("other.csv", seed=1)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["study", "table", *FLAGS, *flags.split()])
    assert message in capsys.readouterr().err
    assert not (project / "runs").exists()


def test_dropping_a_column_keeps_the_rows_and_one_seed_is_unclear():
    result = small_study([{"data.drop": "[a,b,c]"}], seeds=1)
    baseline, blind = result.arms
    assert blind.runs[0].splits["split"] == baseline.runs[0].splits["split"]
    assert blind.difference < -0.1
    assert (blind.verdict, blind.interval, blind.spread) == ("unclear", None, None)
    assert result.final == baseline.runs[0]
    (trivial,) = (f for f in result.findings if f["check"] == "no-better-than-trivial")
    assert trivial["message"].startswith("in data.drop=[a,b,c]: ")


def panel():
    rows = pd.read_csv(write_table(rows=600))
    rows["patient"], rows["day"] = np.arange(600) % 30, np.arange(600)
    rows.to_csv("rows.csv", index=False)
    return rows


def sides(run, rows):
    splits = run.splits.to_pandas().sort_values("row")
    side = np.where(splits["reserved"], "fold", splits["split"])
    return {name: rows[side == name] for name in ("train", "val", "fold", "test")}


def test_folds_keep_groups_whole_stop_elsewhere_and_end_in_a_refit():
    rows = panel()
    result = small_study(keys={"data.group": "patient", "data.drop": ["day"]}, folds=3, seeds=1)
    (arm,), refit = result.arms, sides(result.final, rows)
    scores, scored = [], []
    for run in arm.runs:
        parts = sides(run, rows)
        assert sum(part["patient"].nunique() for part in parts.values()) == 30
        assert parts["test"].equals(refit["test"])
        parts["fold"].to_csv("fold.csv", index=False)
        probability = heldout.predict(run, "fold.csv").to_pandas().iloc[:, -1]
        scores.append(roc_auc_score(parts["fold"]["y"] == "yes", probability))
        scored += list(parts["fold"].index)
    assert sorted(scored) == sorted({*rows.index} - {*refit["test"].index})
    assert arm.mean == pytest.approx(np.mean(scores), abs=1e-4)
    assert result.final not in arm.runs
    assert len(refit["train"]) > arm.train_rows


def test_folds_in_time_only_look_back_and_get_an_interval():
    rows = panel()
    result = small_study([{"optimizer.lr": 0}], {"data.time": "day"}, folds=2)
    for run in result.arms[0].runs:
        days = [part["day"] for part in sides(run, rows).values()]
        assert all(days[n].max() < days[n + 1].min() for n in range(3))
    assert len(result.arms[1].runs) == 4
    assert result.arms[1].interval[0] < result.arms[1].difference < 0


def test_copies_of_rows_do_not_narrow_the_interval():
    rows = pd.read_csv(write_table(rows=150, labels=None))
    widths = []
    for copies in (1, 8):
        pd.concat([rows] * copies).to_csv(f"{copies}.csv", index=False)
        keys = {"data.source": f"{copies}.csv", "data.batch_size": 16 * copies}
        result = small_study([{"data.drop": "c"}], keys | {"allow": ["duplicate-rows"]}, seeds=3)
        widths.append(np.ptp(result.arms[1].interval))
    assert widths[1] > widths[0] / 2  # rows taken as independent would give 1 / √8


def test_a_module_that_only_logs_gets_an_interval_over_rows_and_a_learning_curve():
    own = {"module": f"{OWN}.Autoencoder", "datamodule": f"{HERE}.FixedClouds"}
    baseline = recipe.load([], own | {"trainer.max_epochs": 4})
    changes = [{"module.code": 6}, {"data.fraction": 0.5}]
    result = study(baseline, changes, seeds=3, workers=1, quiet=True)
    _, wider, half = result.arms
    assert (result.metric, wider.verdict, half.train_rows) == ("loss", "better", 100)
    assert wider.mean == pytest.approx(np.mean([r.summary["val"]["loss"] for r in wider.runs]))
    assert wider.train is not None
    assert [note for note in result.notes if "seeds" not in note] == [
        "The scored rows make only 8 blocks, so the intervals are rough.",
        "If an arm changes how loss is computed, it won't compare.",
    ]


def test_a_language_model_is_judged_by_its_tokens_and_only_against_the_same_tokens():
    random, words = np.random.default_rng(0), ["red", "green", "blue", "one", "two", "three"]
    prompts = [" ".join(random.choice(words, 8)) for _ in range(80)]
    answers = [" ".join(["yes indeed"] * random.integers(1, 6)) for _ in prompts]
    pd.DataFrame({"prompt": prompts, "completion": answers}).to_csv("pairs.csv", index=False)
    keys = {"data.source": "pairs.csv", "data.pretrained": "tiny-random", "optimizer.lr": 0.01}
    baseline = recipe.load(["sft"], keys | {"trainer.max_epochs": 1})
    result = study(baseline, [{"optimizer.lr": 1e-6}], seeds=2, workers=1, quiet=True)
    trained, idle = result.arms
    assert (result.metric, idle.verdict, result.notes) == ("loss", "worse", [])
    assert trained.mean == pytest.approx(np.mean([r.summary["val"]["loss"] for r in trained.runs]))
    assert idle.mean == pytest.approx(result.trivial, rel=0.01)


def test_a_split_that_is_drawn_from_the_seed_is_pointed_out():
    own = {"module": f"{OWN}.Autoencoder", "datamodule": f"{OWN}.Clouds", "trainer.max_epochs": 1}
    result = study(recipe.load([], own), [{"module.code": 6}], seeds=2, workers=1, quiet=True)
    assert any("differ from seed to seed" in note for note in result.notes)


def test_two_seeds_give_no_estimate_of_the_seeds_that_are_needed():
    result = small_study([{"optimizer.l2": 1e-3}], {"data.target": "a", "trainer.max_epochs": 1})
    assert (result.arms[1].verdict, result.arms[1].seeds_needed) == ("unclear", None)
    assert [note.split()[:2] for note in result.notes] == [["Two", "seeds"]]


def test_such_a_module_is_cross_validated_by_its_own_validation_step():
    keys = {"data.source": write_table(), "data.target": "y", "trainer.max_epochs": 3}
    baseline = recipe.load(["table"], keys | {"module": f"{HERE}.Plain"})
    result = study(baseline, folds=2, seeds=1, workers=1, quiet=True)
    (arm,) = result.arms
    assert result.metric == "accuracy"
    assert 0.7 < arm.mean != np.mean([run.summary["val"]["accuracy"] for run in arm.runs])


def test_a_users_data_module_is_held_to_the_same_rows():
    baseline = recipe.load([], {"datamodule": f"{HERE}.Fixed", "trainer.max_epochs": 2})
    with pytest.raises(UserError, match="changes the evaluation rows"):
        study(baseline, [{"datamodule.held": 40}])
    assert study(baseline, folds=2, seeds=1, workers=1, quiet=True).arms[0].train_rows == 100
    result = study(baseline, [{"datamodule.batch": 7}], seeds=2, workers=1, quiet=True)
    assert result.arms[1].difference == 0
    assert any("exactly as the baseline" in note for note in result.notes)
