import json
import shutil
from pathlib import Path

import optuna
import pytest
from optuna.distributions import FloatDistribution, IntDistribution
from optuna.trial import create_trial

import heldout
from heldout import UserError, cli
from heldout.analysis.study.folder import StudyFolder
from heldout.analysis.tune import search, space
from heldout.runs.store.folder import Run
from heldout_callbacks import GuardError
from tests.analysis.study_parts import HERE, small_study
from tests.runs.samples import FLAGS, KEYS, OWN, fit, write_table
from tests.test_stored_formats import enter


@pytest.fixture(autouse=True)
def _no_wandb(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")


def rows_in(run, *names):
    splits = Run.open(run).splits.to_pandas()
    return set(splits["row"][splits["split"].isin(names) | splits["reserved"]])


def test_a_search_never_sees_the_validation_rows_and_extends_to_the_unbroken_one(project, capfd):
    write_table(rows=600)
    words = ["tune", "table", *FLAGS, "--optimizer.lr=0", "--model.depth=0", "--json"]
    words += ["--search=optimizer.lr=log:1e-6:0.1", "--folds=1", "--seeds=2", "--out=s"]

    def tuned(trials):
        cli.main([*words, f"--trials={trials}"])
        return json.loads(capfd.readouterr().out.splitlines()[-1])

    result = tuned(8)
    (baseline, winner), trials = result["arms"], result["trials"]
    best = max((t for t in trials if t["state"] == "complete"), key=lambda t: t["score"])
    assert (len(trials), result["search"]["best_score"]) == (8, best["score"])
    assert (winner["change"], winner["verdict"]) == (best["change"], "better")
    assert result["final"] == winner["runs"][0]
    for trial in trials:
        assert rows_in(trial["runs"][0], "train", "val") <= rows_in(baseline["runs"][0], "train")
    assert Run.open(best["runs"][0]).recipe.seed not in range(3)
    pruned = [Run.open(t["runs"][0]).summary["epochs"] for t in trials if t["state"] == "pruned"]
    assert pruned
    assert max(pruned) < 4
    assert "partly luck" in (project / "s/report.html").read_text()

    # As a kill leaves it: the journal ends within a wave, and a trial's folder is gone.
    journal = project / "s/optuna.log"
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-2]))
    shutil.rmtree(trials[-1]["runs"][0])
    saved = Path(trials[0]["runs"][0], "last.ckpt").stat().st_mtime_ns
    assert heldout.resume("s").trials == trials
    assert tuned(9)["trials"][:8] == trials
    assert Path(trials[0]["runs"][0], "last.ckpt").stat().st_mtime_ns == saved
    with pytest.raises(SystemExit):
        cli.main([*words, "--search=model.width=4,8"])
    assert "another --search" in capfd.readouterr().err


def test_few_rows_get_folds_a_small_space_is_tried_once_and_a_failure_is_outlived():
    write_table()
    keys = KEYS | {"model": f"{HERE}.Brittle", "trainer.max_epochs": 1}
    result = heldout.tune("table", search={"model.fault": ["raise", "none"]}, seeds=1, **keys)
    failed, sound = sorted(result.trials, key=lambda trial: trial["score"] or 0)
    assert (failed["state"], sound["state"]) == ("failed", "complete")
    assert "planted" in failed["error"]
    folds = [rows_in(run) for run in sound["runs"]]
    assert set.union(*folds) == rows_in(result.final, "train")
    assert sum(map(len, folds)) == result.arms[0].train_rows


def test_own_classes_have_their_learning_rate_searched_from_outside():
    own = {"module": f"{OWN}.Autoencoder", "datamodule": f"{HERE}.FixedClouds"}
    result = heldout.tune(trials=3, seeds=2, folds=1, trainer={"max_epochs": 2}, **own)
    assert result.search["best_score"] == min(trial["score"] for trial in result.trials)
    assert list(result.arms[1].change) == ["optimizer.lr_scale"]
    assert result.arms[1].interval


def test_a_warm_start_is_tuned_unless_it_has_met_the_validation_rows():
    keys = KEYS | {"trainer.max_epochs": 1}
    options = {"search": {"optimizer.lr": [0.01]}, "seeds": 1, "folds": 1, "workers": 1}
    result = heldout.tune("table", init_from=fit("first", keys), **options, **keys)
    assert result.trials[0]["state"] == "complete"
    assert any("first was trained on rows that scored the trials" in note for note in result.notes)
    assert result.final.recipe.allow == []
    with pytest.raises(GuardError, match="init-from-leak"):
        heldout.tune("table", init_from=heldout.refit("first"), **options, **keys)


def test_each_arm_of_a_study_can_get_its_own_learning_rate(monkeypatch):
    monkeypatch.setattr("heldout.analysis.study.nested.FEW_ROWS", 0)
    keys = {"data.target": "a", "optimizer.lr": 3e-4, "trainer.max_epochs": 1}
    (arm,) = small_study(keys=keys, seeds=1, tune_lr=True).arms
    assert arm.runs[0].recipe.optimizer.lr_scale == arm.lr_scale > 3
    with pytest.raises(UserError, match="would undo"):
        small_study([{"optimizer.lr": 0.1}], tune_lr=True)


@pytest.mark.parametrize(
    ("text", "current", "expected"),
    [
        ("1:4", 2, IntDistribution(1, 4)),
        ("log:16:512", None, IntDistribution(16, 512, log=True)),
        ("0:1", 0, FloatDistribution(0, 1)),
        ("0:3", 0.1, FloatDistribution(0, 3)),
    ],
)
def test_whole_bounds_give_whole_numbers_where_the_key_takes_them(text, current, expected):
    assert space.distribution("key", text, current) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer.lr=log:0:1", "above 0"),
        ("optimizer.lr=0.1:0.01", "below HIGH"),
        ("optimizer.lr=lin:1:2", "no range"),
        ("optimizer.lr", "lacks a key or a value"),
        ("model.widht=4,8", "Did you mean 'model.width'"),
        ("data.val_share=0.1:0.3", "changes the evaluation rows"),
        ("seed=1:9", "--seeds"),
    ],
)
def test_a_mistake_in_the_space_is_refused_before_anything_is_trained(project, text, message):
    write_table()
    with pytest.raises(UserError, match=message):
        heldout.tune("table", search=text, **KEYS)
    Path("own.yaml").write_text(f"search: ['{text}']")
    with pytest.raises(UserError, match=message):
        heldout.tune("table", "own.yaml", **KEYS)
    assert not (project / "runs").exists()


def test_the_sampler_learns_and_the_key_that_matters_is_named():
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    keys, trials = dict.fromkeys(["idle", "key"], FloatDistribution(0, 1)), []
    for wave in search.waves(40):
        for values in search.propose(keys, trials, len(wave), False, seed=0):
            loss = abs(values["key"] - 0.8)
            trials.append(create_trial(value=loss, params=values, distributions=keys))
    assert sum(t.value for t in trials[-8:]) < sum(t.value for t in trials[:8]) / 2
    assert search.importances(trials, False)["key"] > 0.5


def test_a_search_of_an_earlier_release_takes_another_trial(monkeypatch):
    enter(2, monkeypatch, "search")
    folder = StudyFolder.open("runs/search")
    then = folder.record["result"]["trials"]
    folder.save(request=folder.record["request"] | {"trials": len(then) + 1})
    *kept, new = heldout.resume("runs/search").trials
    assert [trial["score"] for trial in kept] == [trial["score"] for trial in then]
    assert new["state"] != "failed"
