"""A run gives the weights, scores and checkpoint of a plain Trainer, also when it is stopped."""

import pytest
import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch import callbacks as shipped

import heldout
from heldout import UserError, recipe
from heldout.runs.fit.signals import Interrupted
from heldout.runs.train import resume, train
from tests.runs import plain
from tests.runs.own import At
from tests.runs.samples import weights

SWA = {"swa_lrs": 0.02, "swa_epoch_start": 2, "annealing_epochs": 1}
PRUNING = {"pruning_fn": "l1_unstructured", "parameter_names": ["weight"], "amount": 0.1}
FINETUNING = {"unfreeze_backbone_at_epoch": 1, "backbone_initial_ratio_lr": 0.1}
BY_STEPS = {"max_steps": 20, "val_check_interval": 5, "check_val_every_n_epoch": None}
CASES = {
    "ema": {"callback": ("EMAWeightAveraging", {"decay": 0.7})},
    "mean": {"callback": ("WeightAveraging", {}), "net": {"norm": True}},
    "swa": {"callback": ("StochasticWeightAveraging", SWA)},
    "swa-batchnorm": {"callback": ("StochasticWeightAveraging", SWA), "net": {"norm": True}},
    "finetuning": {"callback": ("BackboneFinetuning", FINETUNING)},
    "pruning": {"callback": ("ModelPruning", PRUNING)},
    "growing-batches": {"callback": ("GradientAccumulationScheduler", {"scheduling": {1: 2}})},
    "early-stopping": {"callback": ("EarlyStopping", {"monitor": "val/loss", "min_delta": 9.0})},
    "accumulation": {"trainer": {"accumulate_grad_batches": 4, "gradient_clip_val": 0.1}},
    "manual": {"module": "Manual", "stop": 28},  # each batch steps two optimizers
    "plateau": {"net": {"plateau": "epoch"}, "data": "generator"},
    "plateau-at-an-epochs-end": {"net": {"plateau": "epoch"}, "data": "generator", "stop": 12},
    "steps": {"trainer": BY_STEPS, "net": {"plateau": "step"}, "stop": 10},
    "stream": {"data": "stream", "trainer": BY_STEPS, "stop": 3},
    "batch-sampler": {"data": "buckets"},
    "several-loaders": {"data": "several"},
}
STOPS = {"accumulation": 5, "growing-batches": 10}  # else at step 14, within the third epoch
pytestmark = pytest.mark.filterwarnings("ignore")


def keys_of(case):
    keys = {
        "module": f"tests.runs.plain.{case.get('module', 'Net')}",
        "datamodule": "tests.runs.plain.Sequences",
        "datamodule.kind": case.get("data", "shuffled"),
        "trainer": {"max_epochs": 4, "precision": "32-true"} | case.get("trainer", {}),
    }
    if "callback" in case:
        name, arguments = case["callback"]
        keys["trainer.callbacks"] = [{"class_path": name, "init_args": arguments}]
    return keys | {f"module.{name}": value for name, value in case.get("net", {}).items()}


def in_plain_lightning(case):
    """The last weights, and the ModelCheckpoint."""
    callbacks = [
        shipped.ModelCheckpoint("plain", monitor="val/loss", save_on_train_epoch_end=False)
    ]
    if "callback" in case:
        name, arguments = case["callback"]
        callbacks.append(getattr(shipped, name)(**arguments))
    seed_everything(0, verbose=False)
    module = getattr(plain, case.get("module", "Net"))(**case.get("net", {}))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(max_epochs=4, callbacks=callbacks, **quiet, **case.get("trainer", {}))
    trainer.fit(module, plain.Sequences(case.get("data", "shuffled")))
    return module.state_dict(), callbacks[0]


@pytest.fixture(autouse=True)
def no_seed_left_behind(monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")


@pytest.mark.parametrize("name", CASES)
def test_a_run_equals_plain_lightning_and_so_does_a_resumed_one(name):
    case = CASES[name]
    last, chosen = in_plain_lightning(case)
    keys = recipe.load([], keys_of(case))
    if name == "pruning":  # Lightning saves no masks, so a resumed fit prunes anew
        run = train(keys, "run", quiet=True)
    else:
        step = case.get("stop", STOPS.get(name, 14))
        with pytest.raises(Interrupted):
            train(keys, "run", quiet=True, callbacks=[At(step, "SIGTERM")])
        assert torch.load("run/last.ckpt", weights_only=True)["global_step"] == step
        run = resume("run", quiet=True)

    summary, best = run.summary, torch.load(chosen.best_model_path, weights_only=False)
    torch.testing.assert_close(weights(run.last), dict(last), rtol=0, atol=0)
    checks = {finding["check"] for finding in summary["findings"]}
    assert not checks & {"best-not-reproduced", "resumed-on-other-batches"}
    assert summary["reloaded"]["loss"] == pytest.approx(summary["val"]["loss"], rel=1e-5)
    # Weights that a callback leaves after the last validation are validated too, and may win.
    if name in ("swa", "pruning"):
        assert len(run.history) == 5
        if run.history[-1]["val/loss"] < chosen.best_model_score:
            best["state_dict"] = last
            chosen.best_model_score, best["global_step"] = run.history[-1]["val/loss"], 24
    assert summary["best_step"] == best["global_step"]
    assert summary["val"]["loss"] == pytest.approx(float(chosen.best_model_score), rel=1e-6)
    torch.testing.assert_close(heldout.load(run).state_dict(), dict(best["state_dict"]))
    if name != "stream":
        low, high = summary["intervals"]["val"]["loss"]
        assert 0 < low < summary["val"]["loss"] < high
        assert summary["gap"]["loss"] == summary["val"]["loss"] - summary["train"]["loss"]


@pytest.mark.parametrize("name", ["LearningRateFinder", "BatchSizeFinder"])
def test_a_callback_that_runs_fits_of_its_own_is_refused_by_name(name, project):
    with pytest.raises(UserError, match=f"{name} cannot be used"):
        train(recipe.load([], keys_of({"callback": (name, {})})), "run")
    assert not (project / "run").exists()
