import json
import re

import pyarrow.parquet as pq
import pytest
import torch

import heldout
from heldout import UserError, recipe
from heldout.cli import main
from heldout.runs.store.folder import Run
from heldout.runs.store.summaries import write_report
from heldout.runs.train import train
from heldout_callbacks import GuardError
from tests.runs.samples import OWN, assert_same_run, fit, fit_own, weights, write_table


def test_digits_from_the_command_line(project, capsys):
    main(["train"])
    (folder,) = (project / "runs").iterdir()
    files = {
        "recipe.yaml",
        "best.ckpt",
        "last.ckpt",
        "metrics.csv",
        "report.html",
        "splits.parquet",
        "rows",
        "schema.json",
        "mistakes.json",
        "reference.parquet",
        "validation.parquet",
    }
    assert {path.name for path in folder.glob("[!.]*")} == files | {"summary.json"}
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["status"] == "finished"
    assert summary["val"]["accuracy"] >= 0.95
    assert summary["trivial"]["accuracy"] == pytest.approx(0.1, abs=0.01)
    assert [each["check"] for each in summary["findings"]] == ["strongest-columns"]
    assert "test" not in summary
    sides = pq.read_table(folder / "splits.parquet")["split"].to_pylist()
    assert summary["rows"] == {side: sides.count(side) for side in ("train", "val", "test")}
    printed = capsys.readouterr()
    assert "multiclass" in printed.out
    assert f"heldout final runs/{folder.name}" in printed.out
    assert len(printed.out.splitlines()) <= 14
    assert printed.err == ""


def test_the_summary_is_of_the_best_epoch_and_last_ckpt_of_the_last():
    run = fit("run", {"optimizer.lr": 0.1, "trainer.max_epochs": 30, "stopping.patience": 3})
    summary, history = run.summary, run.history
    best = min(history, key=lambda row: row["val/loss"])
    assert summary["best_epoch"] == best["epoch"] == summary["epochs"] - 4
    assert summary["val"]["loss"] == best["val/loss"]
    assert summary["gap"]["loss"] == pytest.approx(best["val/loss"] - best["train/loss"])
    steps = [torch.load(path, weights_only=True)["global_step"] for path in (run.best, run.last)]
    assert steps == [best["step"], history[-1]["step"]]


def test_a_seed_fixes_every_number():
    first, again, other = fit("a", {"seed": 0}), fit("b", {"seed": 0}), fit("c", {"seed": 1})
    assert_same_run(first, again)
    assert first.summary["val"] != other.summary["val"]


def test_a_run_is_made_again_from_its_recipe():
    run = fit("a", {"seed": 3, "model.dropout": 0.3})
    assert_same_run(run, train(recipe.load([run.path / "recipe.yaml"]), "b", quiet=True))


def test_an_earlier_run_is_never_overwritten():
    before = fit("run").last.read_bytes()
    with pytest.raises(UserError, match="not empty"):
        fit("run")
    assert Run.open("run").last.read_bytes() == before
    assert fit(None).path != fit(None).path


def test_one_row_left_over_joins_the_batch_before():
    rows = fit("a", {"trainer.max_epochs": 1}).summary["rows"]["train"]
    run = fit("b", {"model": f"{OWN}.Normed", "data.batch_size": rows - 1})
    assert run.summary["cost"]["steps"] == 4


def test_a_diverged_run_fails_and_says_where():
    write_table(labels=None)
    with pytest.raises(UserError, match=r"in epoch 0, at batch \d"):
        fit("run", {"optimizer.name": "sgd", "optimizer.lr": 1e9})
    assert Run.open("run").summary["status"] == "failed"


def test_own_callbacks_and_loggers_do_not_displace_the_guards(project):
    own = {
        "trainer.callbacks": [{"class_path": name} for name in ("Timer", "LearningRateMonitor")],
        "trainer.logger": [
            {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}},
            {"class_path": "WandbLogger", "init_args": {"project": "mine"}},
        ],
    }
    assert fit("healthy", own).summary["wandb"]["project"] == "mine"
    assert "val/loss" in next(project.glob("logs/**/metrics.csv")).read_text()
    with pytest.raises(GuardError, match="dropout"):
        fit("faulty", own | {"model": f"{OWN}.Leaky"})
    summary = Run.open("faulty").summary
    assert summary["status"] == "failed"
    assert "modes" in [finding["kind"] for finding in summary["findings"]]


def test_l1_leaves_exact_zeros_in_the_checkpoint():
    run = fit("run", {"model.depth": 1, "optimizer.l1": 0.02})
    matrix = next(w for w in weights(run.last).values() if w.ndim == 2)
    assert (matrix == 0).float().mean() > 0.2
    assert run.history[0]["penalty"] > 0


def test_clipping_works_under_mixed_precision():
    keys = {"trainer.precision": "bf16-mixed", "trainer.gradient_clip_val": 1.0}
    assert fit("run", keys).summary["val"]["auroc"] > 0.85


@pytest.mark.parametrize(
    ("key", "value", "steps"),
    [
        ("max_steps", 5, 5),
        ("overfit_batches", 2, 8),
        ("limit_train_batches", 3, 12),
        ("fast_dev_run", True, 1),
    ],
)
def test_a_deliberately_short_run_is_scored(key, value, steps):
    summary = fit("run", {f"trainer.{key}": value}).summary
    assert summary["status"] == "finished"
    assert summary["cost"]["steps"] == steps
    assert summary["val"]["loss"] > 0


def test_the_report_stands_alone_and_keeps_text_as_text():
    write_table(labels=("<script>alert(1)</script>", "$x^$"))
    run = fit("run")
    write_report(run)
    page = (run.path / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert not re.search(r'(src|href)="(?!#)', page)
    for words in ("train (matched)", "validation", "objective", "best: epoch", "bias"):
        assert words in page
    assert "f1, before the threshold was chosen" in page  # unlike the table's


def test_init_from_starts_at_that_runs_weights():
    first = fit("first")
    second = fit("second", {"init_from": "first", "optimizer.lr": 0, "trainer.max_epochs": 1})
    torch.testing.assert_close(weights(second.best), weights(first.best), rtol=0, atol=0)
    with pytest.raises(UserError, match="does not fit"):
        fit("wider", {"init_from": "first", "model.width": 32})
    with pytest.raises(GuardError, match="now held out"):
        fit("fold", {"init_from": "first", "data.folds": 3})


def test_a_module_and_data_module_of_ones_own():
    run = fit_own("run")
    summary = run.summary
    assert summary["rows"] == {"train": 200, "val": 51}
    assert summary["val"]["loss"] < run.history[0]["val_loss"]
    module = heldout.load(run)
    assert not module.training
    assert summary["gap"]["loss"] == summary["val"]["loss"] - summary["train"]["loss"]
    assert summary["train"]["loss"] != pytest.approx(summary["val"]["loss"])
    assert heldout.final(run).summary["test"]["loss"] == pytest.approx(0.9, abs=0.4)


def test_the_template_over_a_data_module_of_ones_own():
    keys = {"datamodule": f"{OWN}.Labelled", "trainer.max_epochs": 6, "model.width": 32}
    summary = train(recipe.load([], keys | {"optimizer.lr": 0.02}), "run", quiet=True).summary
    assert summary["task"] == "multiclass (3 labels)"
    assert min(summary["val"]["accuracy"], summary["train"]["accuracy"]) > 0.8
