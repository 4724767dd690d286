"""The numbers, the recipe and the advice of a run whose module and data are the user's own."""

import pytest
import torch
import yaml
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import heldout
from heldout import UserError, recipe
from heldout.reports import terminal
from heldout.runs.fit.signals import Interrupted
from heldout.runs.reloaded import ReloadedRun
from heldout.runs.store.summaries import write_report
from heldout.runs.train import resume, train
from heldout_callbacks import GuardError
from tests.runs import own, plain, samples
from tests.runs.own import At
from tests.runs.samples import assert_same_run

PLAIN = "tests.runs.plain"
BY_STEPS = {"trainer.max_steps": 12, "trainer.val_check_interval": 4}


def fit(module="Net", keys=None, data="Sequences", out="run", **options):
    base = {"module": f"{PLAIN}.{module}", "datamodule": f"{PLAIN}.{data}", "trainer.max_epochs": 3}
    return train(recipe.load([], base | (keys or {})), out, **{"quiet": True} | options)


def found(run, check):
    return [finding for finding in run.summary["findings"] if finding["check"] == check]


@pytest.mark.parametrize("kind", ["shuffled", "buckets", "stream"])
@pytest.mark.filterwarnings("ignore:No train")
def test_per_row_losses_give_the_mean_over_tokens(kind):
    run = heldout.final(fit("PerToken", {"datamodule.kind": kind}))
    module, data = heldout.load(run), plain.Sequences()
    for split, rows in (("val", data.val), ("test", data.test)):
        errors = torch.cat([module.head(module.backbone(x)).flatten() - y for x, y in rows])
        expected = {"loss": errors.square().mean(), "close": (errors.abs() < 0.5).float().mean()}
        assert run.summary[split] == pytest.approx({k: v.item() for k, v in expected.items()})
        low, high = run.summary["intervals"][split]["loss"]
        assert low < expected["loss"] < high < 3 * low


def test_logged_scores_get_intervals_within_their_range_at_a_bounded_cost(capsys):
    plain.Scores.given.clear()
    run = fit("Scores", {"stopping.monitor": "val/auroc"}, quiet=False)
    assert sum(plain.Scores.given) <= 2.5 * 3 * 36
    summary, module = heldout.final(run).summary, heldout.load(run)
    inputs, target = plain.padded(plain.Sequences().val)
    guess = module.head(module.backbone(inputs.nanmean(1))).detach().flatten()
    assert summary["val"]["auroc"] == pytest.approx(roc_auc_score(target > 0, guess))
    assert summary["monitor_mode"] == "max"
    assert summary["train"].keys() == summary["val"].keys() == summary["start"].keys()
    for split in ("val", "test"):
        bounds = summary["intervals"][split]
        assert bounds.keys() == summary[split].keys()
        assert bounds["exact_match"] == pytest.approx([0, 0.08], abs=0.02)  # 0 of 36
        assert 0.4 < bounds["auroc"][0] < summary[split]["auroc"] <= bounds["auroc"][1] <= 1
        assert bounds["loss"][1] < 4 * bounds["loss"][0]
    page = (run.path / "report.html").read_text()
    assert all(f">{name}</text>" in page for name in summary["val"])
    assert "heldout predict" not in capsys.readouterr().out


def test_each_validation_loader_gets_its_intervals():
    keys = {"datamodule.kind": "several", "stopping.monitor": "val/other_loss"}
    summary = fit(keys=keys, quiet=False).summary
    for name in ("loss", "other_loss"):
        low, high = summary["intervals"]["val"][name]
        assert 0 < low < summary["val"][name] < high
    assert summary["reloaded"] == pytest.approx({"other_loss": summary["val"]["other_loss"]})
    assert "no-better-than-trivial" not in summary["not_checked"]


def test_the_matched_sample_can_be_turned_off():
    plain.Scores.given.clear()
    assert fit("Scores", {"matched_rows": 0}).summary["train"] == {}
    assert sum(plain.Scores.given) == (3 + 1.5 + 1) * 36  # the best and the starting weights


def test_weights_that_do_not_give_their_score_are_a_finding_with_both_numbers():
    run = fit(callbacks=[plain.SwapsBackTooSoon()])
    chose = min(row["val/loss"] for row in run.history)
    true = heldout.load(run).error(plain.padded(plain.Sequences().val)).item()
    (finding,) = found(run, "best-not-reproduced")
    assert finding["severity"] == "warning"
    assert f"{chose:.4f}"[:-1] in finding["message"]
    assert f"{true:.4f}"[:-1] in finding["message"]
    assert run.summary["val"]["loss"] == pytest.approx(true)
    assert run.summary["train"]["loss"] != pytest.approx(run.history[-1]["train/loss"])


def test_validation_that_draws_at_random_gets_only_a_note():
    (finding,) = found(fit("Noisy"), "best-not-reproduced")
    assert finding["severity"] == "note"
    assert "random" in finding["message"]


def test_a_limited_validation_is_proved_on_the_rows_that_it_scored():
    run = fit(keys={"trainer.limit_val_batches": 2})
    assert not found(run, "best-not-reproduced")
    assert len(ReloadedRun(run).results("val")) == 16


def test_starting_weights_stay_if_training_only_harms():
    run = fit("Pretrained", {"module.lr": 30.0})
    summary = run.summary
    assert summary["best_step"] == 0
    assert summary["trivial"] == summary["start"] == summary["val"]
    assert summary["train"]
    final = heldout.final(run).summary
    assert final["test_trivial"] == pytest.approx(final["test"])


def test_a_modules_own_guards_do_not_displace_the_runs():
    summary = heldout.final(fit("Guarded")).summary
    assert summary["decay_groups"]
    assert summary["looks"] == 1


def test_a_test_set_of_training_rows_is_refused():
    run = fit(data="TestedOnTrainingRows")
    with pytest.raises(GuardError, match="training") as raised:
        heldout.final(run)
    assert raised.value.finding.kind == "leakage"
    assert "test" not in run.summary


@pytest.mark.filterwarnings("ignore:No train")
def test_a_stream_that_has_moved_on_resumes_at_its_step_and_says_so(capsys):
    with pytest.raises(Interrupted):
        fit(keys=BY_STEPS, data="Queue", callbacks=[At(6, "SIGTERM")])
    run = resume("run")
    assert [row["step"] for row in run.history] == [4, 8, 12]
    assert found(run, "resumed-on-other-batches")[0]["where"] == "step 6"
    printed = capsys.readouterr().out
    assert "went on with new ones" in printed
    assert "(12 steps trained)" in printed
    assert "heldout diagnose" not in printed


def test_the_recipe_holds_what_acted_and_outlives_an_edit(monkeypatch):
    run = fit()
    stored = yaml.safe_load((run.path / "recipe.yaml").read_text())
    assert stored["module"]["init_args"] == {"lr": 0.05, "norm": False, "plateau": None}
    assert stored["datamodule"]["init_args"] == {"kind": "shuffled"}
    assert stored["optimizer"] == {"lr_scale": 1.0}
    assert stored["model"] is None
    assert "batch_size" not in stored["data"]
    monkeypatch.setattr(plain.Net.__init__, "__defaults__", (0.5, True, None))
    again = train(recipe.load([run.path / "recipe.yaml"]), "again", quiet=True)
    assert_same_run(again, run)
    assert again.summary["val_fingerprint"] == run.summary["val_fingerprint"] is not None


@pytest.mark.parametrize("flag", [{"optimizer.weight_decay": 0.1}, {"data.batch_size": 128}])
def test_a_flag_that_cannot_act_is_refused_whatever_its_value(flag):
    with pytest.raises(UserError, match="has no effect"):
        fit(keys=flag)


def test_a_model_checkpoint_writes_inside_the_run_and_frozen_weights_are_counted(project):
    callbacks = [
        {"class_path": "ModelCheckpoint"},
        {"class_path": "ModelCheckpoint", "init_args": {"dirpath": "mine", "monitor": "val/loss"}},
        {"class_path": "BackboneFinetuning"},
    ]
    run = fit(keys={"trainer.callbacks": callbacks})
    folders = {str(path.parent.relative_to(project)) for path in project.rglob("*.ckpt")}
    assert folders == {"run", "run/checkpoints", "run/mine"}
    write_report(run)
    assert "9 of 49 parameters trainable" in (run.path / "report.html").read_text()


@pytest.mark.parametrize(
    ("summary", "advice"),
    [
        ({}, "heldout final"),
        ({"refused": {"final": ""}}, "heldout predict"),
        ({"refused": {"final": "", "predict": ""}}, "heldout.load"),
        ({"test": {}, "refused": {"predict": ""}}, "heldout.load"),
    ],
)
def test_the_next_step_is_one_that_takes_the_run(summary, advice, project):
    assert advice in terminal.next_step(summary, project)


class Vectors(own.Clouds):
    def rows(self):
        return TensorDataset(torch.randn(302, 6), torch.randn(302, 3))


class Sampled(own.Labelled):
    def train_dataloader(self):
        return DataLoader(self.train, 20, sampler=WeightedRandomSampler([1] * 200, 60))


class Lazy(torch.nn.LazyLinear):
    def __init__(self, outputs):
        super().__init__(outputs)


def test_several_numbers_a_row_are_not_taken_for_labels():
    keys = {"datamodule": f"{__name__}.Vectors", "model": "heldout.models.mlp.MLP"}
    with pytest.raises(UserError, match="3 targets"):
        train(recipe.load([], keys), quiet=True)


def test_a_fraction_keeps_the_epoch_that_a_sampler_asks_for():
    keys = {"datamodule": f"{__name__}.Sampled", "model": "heldout.models.mlp.MLP"}
    keys |= {"data.fraction": 0.5, "trainer.max_epochs": 1}
    assert train(recipe.load([], keys), quiet=True).summary["cost"]["steps"] == 3


def test_a_lazy_network_trains():
    run = samples.fit("run", {"model": f"{__name__}.Lazy", "trainer.max_epochs": 1})
    assert run.summary["status"] == "finished"


def test_init_from_is_found_from_another_folder(project, monkeypatch):
    samples.fit("first", {"trainer.max_epochs": 1})
    samples.fit("warm", {"trainer.max_epochs": 1, "init_from": "first"})
    monkeypatch.chdir("first")
    assert heldout.refit(project / "warm", project / "again").summary["status"] == "finished"
