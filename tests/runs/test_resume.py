import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

import heldout
from heldout import UserError
from heldout.runs.fit.signals import Interrupted
from heldout.runs.store.folder import Run
from heldout.runs.train import resume
from tests.runs.own import At
from tests.runs.samples import FLAGS, OWN, assert_same_run, finish, fit, fit_own, start, write_table

NORMED = {"model": f"{OWN}.Normed"}  # with dropout and BatchNorm; an epoch has 9 steps


def stopped(step, keys=None, send="SIGTERM", fit=fit):
    with pytest.raises(Interrupted) as stop:
        fit("stopped", keys, callbacks=[At(step, send)])
    assert stop.value.number == getattr(signal, send)
    run = Run.open("stopped")
    assert run.summary["status"] == "interrupted"
    return run


def saved_step(run):
    return torch.load(run.last, weights_only=True)["global_step"]


@pytest.mark.parametrize(
    ("step", "send", "keys"),
    [
        (3, "SIGINT", {"trainer.precision": "64-true"}),
        (18, "SIGUSR1", {}),
        (22, "SIGTERM", {"optimizer.name": "sgd", "optimizer.l1": 0.001}),
        (7, "SIGTERM", {"trainer.accumulate_grad_batches": 2}),
        (9, "SIGTERM", {"trainer.max_steps": 31}),
        (14, "SIGTERM", {"trainer.max_steps": 31, "data.fraction": 0.3}),
        (14, "SIGTERM", {"trainer.val_check_interval": 4}),
        (9, "SIGTERM", {"trainer.check_val_every_n_epoch": 2}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(step, send, keys):
    run = stopped(step, NORMED | keys, send)
    assert saved_step(run) == step
    tracked_as = run.summary["wandb"]["id"]
    unbroken = fit("unbroken", NORMED | keys)
    assert_same_run(resume(run, quiet=True), unbroken)
    assert run.history == [pytest.approx(row) for row in unbroken.history]
    assert run.summary["wandb"]["id"] == tracked_as


def test_the_best_and_the_patience_survive_a_move():
    keys = {"optimizer.lr": 0.1, "trainer.max_epochs": 30, "stopping.patience": 3}
    unbroken = fit("unbroken", keys)
    shutil.move(stopped(unbroken.summary["best_step"] + 12, keys), "moved")
    assert_same_run(resume("moved", quiet=True), unbroken)


def test_a_run_killed_after_its_last_epoch_trains_no_further():
    run = fit("run", {"optimizer.lr": 0.1, "trainer.max_epochs": 30, "stopping.patience": 2})
    shutil.copytree("run", "killed")
    Run.open("killed").write_summary(run.summary | {"status": "interrupted"})
    assert_same_run(resume("killed", quiet=True), run)


def test_a_finished_run_is_left_alone(capsys):
    run = fit("run", {"trainer.max_epochs": 1})
    before = {path: path.read_bytes() for path in run.path.rglob("*.*")}
    heldout.resume(run)
    assert "nothing to resume" in capsys.readouterr().out
    assert before == {path: path.read_bytes() for path in run.path.rglob("*.*")}


def test_what_resume_refuses():
    run = stopped(12)
    with pytest.raises(UserError, match="has not finished"):
        heldout.final(run)
    with pytest.raises(UserError, match="cannot change"):
        heldout.resume(run, optimizer={"lr": 1})
    with run.locked(), pytest.raises(UserError, match="still writing"):
        heldout.resume(run)
    write_table(seed=1)
    with pytest.raises(UserError, match="changed"):
        heldout.resume(run)
    assert run.summary["status"] == "interrupted"


@pytest.mark.filterwarnings("ignore:No train")
def test_a_stateful_loader_goes_on_mid_epoch(capsys):
    keys = {"module": "heldout.Module", "datamodule": f"{OWN}.StatefulLabelled"} | NORMED
    assert_same_run(heldout.resume(stopped(14, keys, fit=fit_own)), fit_own("unbroken", keys))
    assert "starts again" not in capsys.readouterr().out


def test_a_write_that_fails_keeps_the_last_checkpoint():
    keys = {"model.width": 256}
    run = stopped(12, keys)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (run.last.stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(UserError, match="cannot write"):
            resume(run, quiet=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_step(run) == 12
    assert_same_run(resume(run, quiet=True), fit("unbroken", keys))


def test_kill_9_loses_nothing():
    keys = {"trainer.max_epochs": 25, "stopping.patience": None}
    unbroken, run = fit("unbroken", keys), Run(Path("killed"))
    words = ["train", "table", *FLAGS, "--trainer.max_epochs=25", "--stopping.patience=null"]
    words += ["--out", run]
    for delay in (0.0, 0.023):
        saved = run.last.exists() and saved_step(run)
        process = start("-m", "heldout", *words)
        while process.poll() is None and (run.last.exists() and saved_step(run)) == saved:
            time.sleep(0.02)
        time.sleep(delay)
        process.kill()
        assert finish(process)[0] == -signal.SIGKILL
        assert not heldout.load(run).training
        words = ["resume", run]
    assert_same_run(resume(run, quiet=True), unbroken)
