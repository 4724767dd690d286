"""Intervals, the threshold, row weights, `refit`, and a run loaded to predict."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningModule
from sklearn import metrics

import heldout
from benchmarks.coverage import WORLDS, coverage
from heldout import UserError
from heldout.scoring import threshold
from tests.runs.samples import KEYS, OWN, fit, write_table


@pytest.fixture(autouse=True)
def untracked(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")


@pytest.mark.parametrize("name", ["10 positives in 500", "40 groups of 10"])
def test_intervals_hold_the_truth(name):
    assert min(coverage(WORLDS[name], 100, module=None).values()) >= 0.88


def test_a_threshold_meets_its_aim():
    random = np.random.default_rng(0)
    scores, ones = random.random(300).round(2), np.ones(300)
    targets = 1 * (random.random(300) < scores**4)
    best = max(metrics.f1_score(targets, scores > cut) for cut in np.unique(scores))
    assert metrics.f1_score(targets, scores > threshold.choose("f1", scores, targets, ones)) == best
    for aim, score in (("recall", metrics.recall_score), ("precision", metrics.precision_score)):
        cut = threshold.choose(f"{aim}=0.8", scores, targets, ones)
        assert 0.8 <= score(targets, scores > cut) < 0.87


def test_the_trivial_answer_is_the_commoner_class_under_any_threshold():
    rows = pd.read_csv(write_table(labels=("yes", "no", "no")))
    run = heldout.final(fit("run", {"threshold": 0.1, "trainer.max_epochs": 1}))
    truth = rows.y[run.splits["split"].to_numpy() == "test"]
    assert run.summary["test_trivial"]["accuracy"] == pytest.approx((truth == "no").mean())


def weak_model(share, rows=4000):
    """Calibrated probabilities with an AUROC of about 0.7, and their targets."""
    random = np.random.default_rng(0)
    targets = 1 * (random.random(rows) < share)
    logits = 0.75 * (random.normal(size=rows) + 0.75 * targets) - 0.28 + np.log(share / (1 - share))
    return 1 / (1 + np.exp(-logits)), targets, np.ones(rows)


def test_the_default_threshold_has_no_cliff_at_any_share():
    recalls = []
    for share in np.arange(0.05, 0.96, 0.025):
        scores, targets, ones = weak_model(share)
        cut = threshold.choose("auto", scores, targets, ones)
        recalls.append(metrics.recall_score(targets, scores > cut))
        assert threshold.choose("auto", 1 - scores, 1 - targets, ones) == pytest.approx(1 - cut)
    assert min(recalls) > 0.25
    assert np.abs(np.diff(recalls)).max() < 0.1
    assert threshold.choose("auto", *weak_model(0.5)) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("aim", "severity", "words"),
    [
        ("recall=0.8", "note", "recall is 0.8"),
        ("precision=0.9", "warning", "too few rows"),
        ("precision=0.9", "warning", "no threshold reaches"),
    ],
)
def test_an_aim_that_validation_cannot_support_is_a_warning(aim, severity, words):
    scores, targets, ones = weak_model(0.1)
    targets[np.argsort(-scores)[:5]] = words != "no threshold reaches"
    cut = threshold.choose(aim, scores, targets, ones)
    finding = threshold.support(aim, cut, scores, targets, ones)
    assert (finding.severity, words in finding.message) == (severity, True)


def test_a_run_reports_an_aim_that_it_cannot_support():
    summary = fit("run", {"threshold": "recall=1", "data.val_share": 0.05}).summary
    assert ("threshold-aim", "warning") in [
        (f["check"], f["severity"]) for f in summary["findings"]
    ]


def test_a_threshold_chosen_on_noise_flatters_only_its_own_rows():
    random, ones, gains = np.random.default_rng(0), np.ones(200), []
    for _ in range(20):
        scores, targets = random.random(200), 1 * (random.random(200) < 0.1)
        own = threshold.choose("f1", scores, targets, ones)
        others = threshold.cross_fitted("f1", scores, targets, ones, np.arange(200))
        chance = metrics.f1_score(targets, ones)
        gains.append([metrics.f1_score(targets, scores > cut) - chance for cut in (own, others)])
    assert np.mean(gains, 0)[1] < 0 < 0.02 < np.mean(gains, 0)[0]


def test_a_rare_class_gets_a_threshold_that_weights_and_a_refit_follow():
    rows = pd.read_csv(write_table(rows=2000, labels=None))
    rows = rows.assign(y=1 * (rows.y > rows.y.quantile(0.95)), w=1 + 4 * (rows.a > 1))
    rows.to_csv("rows.csv", index=False)
    run = heldout.train("table", out="run", **KEYS | {"data.weight": "w", "data.batch_size": 128})
    summary = heldout.final(run).summary
    said = heldout.predict(run, rows).to_pandas()
    assert ((said["p(1)"] > summary["threshold"]["value"]) == (said.prediction == "1")).all()
    test = run.splits["split"].to_numpy() == "test"
    truth, weights = rows.y[test], rows.w[test]
    for name, score, answers in [
        ("f1", metrics.f1_score, said.prediction == "1"),
        ("average_precision", metrics.average_precision_score, said["p(1)"]),
        ("loss", metrics.log_loss, said["p(1)"]),
    ]:
        expected = score(truth, answers[test], sample_weight=weights)
        assert summary["test"][name] == pytest.approx(expected, rel=1e-4)
        assert (
            summary["intervals"]["test"][name][0] < expected < summary["intervals"]["test"][name][1]
        )
    assert summary["test"]["f1"] > 0.3
    assert summary["test_trivial"]["auroc"] == pytest.approx(0.5)
    assert summary["test_trivial"]["f1"] == 0
    assert summary["classes"]["test"]["1"] == truth.sum()

    again = heldout.refit(run, "again")
    assert again.summary["rows"]["train"] == summary["rows"]["train"] + summary["rows"]["val"]
    assert again.summary["epochs"] == summary["best_epoch"] + 1
    assert heldout.load(again).task.threshold == summary["threshold"]["value"]
    assert np.array_equal(again.splits["split"].to_numpy() == "test", test)
    new = pd.read_csv(write_table("new.csv", labels=None, seed=1)).drop(columns="y")
    assert heldout.evaluate(again, new.assign(w=1 + 4 * (new.a > 1))).causes == []


def test_a_studys_run_can_be_refitted_and_evaluated():
    again, new = heldout.refit(fit("run")), pd.read_csv(write_table("new.csv", seed=1))
    assert heldout.evaluate(again, new.assign(a=None)).causes[0]["columns"] == ["a"]


def test_a_misspelt_threshold_is_refused_before_training():
    with pytest.raises(UserError, match="balanced_accuracy"):
        fit("run", {"threshold": "recall"})


def test_a_module_that_only_logs_gets_intervals():
    own = {"module": f"{OWN}.Autoencoder", "datamodule": f"{OWN}.Clouds", "trainer.max_epochs": 1}
    summary = heldout.final(heldout.train(out="run", **own)).summary
    for split in ("val", "test"):
        low, high = summary["intervals"][split]["loss"]
        assert low < summary[split]["loss"] < high


def test_a_record_gets_the_files_answer_and_only_predictions_are_replaced():
    run = fit("run")
    whole = heldout.predict(run, "rows.csv", "out.parquet").to_pylist()
    record = pd.read_csv("rows.csv").iloc[7].to_dict()
    for loaded in (heldout.load(run), heldout.Predictor(run)):
        assert loaded.predict(record).to_pylist() == [pytest.approx(whole[7])]
    heldout.predict(run, [record], "out.parquet")
    assert len(pd.read_parquet("out.parquet")) == 1
    for out in ("rows.csv", "run/metrics.csv", "run/best.ckpt", "run/splits.parquet"):
        with pytest.raises(UserError, match="no earlier predictions"):
            heldout.predict(run, record, out)


class Plain(LightningModule):
    def __init__(self, input_shape):
        super().__init__()
        self.line = torch.nn.Linear(input_shape[0], 1)

    def training_step(self, batch, batch_idx):
        return (self.line(batch[0]).flatten() - batch[1]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Predicting(Plain):
    def predict_step(self, batch, batch_idx):
        inputs, _ = batch
        return self.line(inputs)


def test_an_own_module_predicts_by_its_predict_step_or_not_at_all():
    rows = pd.read_csv(write_table(labels=None))
    keys = {key: value for key, value in KEYS.items() if key.startswith(("data", "trainer"))}
    runs = [heldout.train(module=f"{__name__}.{name}", **keys) for name in ("Plain", "Predicting")]
    with pytest.raises(UserError, match="needs a predict_step"):
        heldout.predict(runs[0], rows)
    assert metrics.r2_score(rows.y, heldout.predict(runs[1], rows)["prediction"]) > 0.7
