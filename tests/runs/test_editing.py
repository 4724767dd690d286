"""The module is edited as any LightningModule is, and analysis reaches any module's rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.tuner import Tuner
from sklearn import metrics
from torch import nn

import heldout
from heldout import Module, Task
from heldout.runs.reloaded import ReloadedRun
from tests.runs import edits
from tests.runs.samples import KEYS, OWN, fit, fit_own, weights, write_table
from tests.test_module import loader, plain_trainer

EDITS = "tests.runs.edits"
CLASSIFIER = {"module": f"{EDITS}.Classifier", "datamodule": f"{OWN}.Labelled"}


def test_the_optimizer_and_scheduler_that_are_returned_run():
    run = fit("run", {"module": f"{EDITS}.Stepped"})
    assert [row["lr"] for row in run.history] == pytest.approx([0.5, 0.05, 0.005, 0.0005])
    unused = [found["where"] for found in run.summary["findings"] if found["check"] == "unused-key"]
    assert unused == ["optimizer.lr"]
    assert "penalty" not in run.summary
    read = {key for key in run.keys if key.startswith("optimizer.")}
    assert read == {"optimizer.lr_scale", "optimizer.label_smoothing"}


def test_a_score_that_the_module_logs_replaces_ours_for_both_splits():
    run = fit("run", {"module": f"{EDITS}.OwnValidation", "matched_rows": 4096})
    guess = heldout.predict(run, "rows.csv")["p(yes)"].to_numpy()
    errors = abs(guess - (pd.read_csv("rows.csv")["y"] == "yes"))
    for split in ("train", "val"):
        rows = run.splits["split"].to_numpy() == split
        assert run.summary[split]["loss"] == pytest.approx(errors[rows].mean(), abs=1e-5)
    assert run.summary["val"]["auroc"] > 0.85


def test_hooks_need_no_super_and_a_checkpoint_loads_as_in_lightning():
    plain = fit("plain")
    run = fit("run", {"module": f"{EDITS}.EveryHook", "module.strength": 1.0})
    torch.testing.assert_close(weights(run.last), weights(plain.last))
    assert run.summary["train"] == pytest.approx(plain.summary["train"])
    assert heldout.final(run).summary["test"]["auroc"] > 0.85
    for cls, each in ((Module, plain), (edits.EveryHook, run)):
        loaded = cls.load_from_checkpoint(each.best)
        assert type(loaded) is cls
        torch.testing.assert_close(loaded.state_dict(), weights(each.best))


def test_lr_find_sets_the_rate_that_is_used():
    torch.manual_seed(0)
    x = torch.randn(64, 2)
    rows, module = loader(x, x.sum(1), 8), Module(nn.Linear(2, 1), Task("regression"))
    trainer = plain_trainer(max_epochs=5)
    found = Tuner(trainer).lr_find(module, rows, rows, num_training=30).suggestion()
    trainer.fit(module, rows, rows)
    assert trainer.optimizers[0].param_groups[0]["initial_lr"] == found != 3e-3
    assert "gap/r2" in trainer.callback_metrics


def test_a_second_validation_loader_is_scored_apart():
    keys = {"module": "heldout.Module", "model": f"{OWN}.Normed"}
    one = fit_own("one", keys | {"datamodule": f"{OWN}.Labelled"}).summary["val"]
    two = fit_own("two", keys | {"datamodule": f"{EDITS}.TwoValidations"}).summary["val"]
    assert two["loss"] == pytest.approx(one["loss"], rel=0.1)
    assert two["loss/dataloader_idx_1"] != two["loss"]


def test_matched_scores_leave_a_modules_own_state_alone():
    run = fit_own("run", CLASSIFIER | {"matched_rows": 200})
    assert {row["val/rows"] for row in run.history} == {51}
    best = np.maximum.accumulate([row["val/accuracy"] for row in run.history])
    assert [row["val/best_accuracy"] for row in run.history] == pytest.approx(best)
    assert all("gap/accuracy" in row for row in run.history)
    assert run.summary["train"]["rows"] == 200


def test_what_a_module_logs_is_resolved_to_subsets_of_its_rows():
    run = fit_own("run", CLASSIFIER | {"data.reserve": 0.25, "data.fraction": 0.5})
    trained = ReloadedRun(run)
    assert [trained.subsets.size(split) for split in ("train", "reserved")] == [75, 50]
    assert run.summary["cost"]["steps"] == 4 * 8
    results = trained.results("val")
    assert results.scores["accuracy"] == pytest.approx(run.summary["val"]["accuracy"])
    block = results.groups == 0
    alone = trained.results("val", np.flatnonzero(block)).scores["loss"]
    assert results.score("loss", block)[0] == pytest.approx(alone, rel=1e-5)


def test_any_modules_learning_rate_is_scaled_from_outside():
    scaled = fit_own("scaled", CLASSIFIER | {"optimizer.lr_scale": 4})
    direct = fit_own("direct", CLASSIFIER | {"module.lr": 0.2})
    torch.testing.assert_close(weights(scaled.last), weights(direct.last))


def test_row_weights_act_on_ones_own_loss_and_metric():
    table = pd.read_csv(write_table(labels=None))
    heavy = np.arange(len(table)) % 4 == 0
    table = table.assign(w=np.where(heavy, 1000, 1), y=table["y"] + 3000 * heavy)
    table.to_csv("rows.csv", index=False)
    run = fit("run", {"module": f"{EDITS}.Huber", "data.weight": "w"})
    guess = heldout.predict(run, "rows.csv")["prediction"].to_numpy()
    assert abs((table["y"] - guess)[heavy].mean()) < 500
    val = run.splits["split"].to_numpy() == "val"
    expected = metrics.mean_squared_error(
        table["y"][val], guess[val], sample_weight=table["w"][val]
    )
    assert run.summary["val"]["rmse"] ** 2 == pytest.approx(expected, rel=1e-4)
    assert run.summary["val"]["mse"] == pytest.approx(expected, rel=0.02)


def test_a_frame_and_a_callback_instance_from_python():
    class Count(Callback):
        epochs = 0

        def on_train_epoch_end(self, *_):
            self.epochs += 1

    count, frame = Count(), pd.read_csv(write_table())
    run = heldout.train("table", **KEYS | {"data.source": frame, "trainer.callbacks": [count]})
    assert count.epochs == 4
    assert heldout.final(run).summary["test"]["auroc"] > 0.85


def test_a_step_that_runs_only_in_its_own_loop_costs_the_extras_and_not_the_run():
    with pytest.warns(UserWarning, match="No train/"):
        run = fit_own("run", {"module": f"{EDITS}.Pictured", "datamodule": f"{EDITS}.Paired"})
    assert run.summary["status"] == "finished"
    assert run.summary["train"] == {}
    assert "train-scores" in run.summary["not_checked"]
