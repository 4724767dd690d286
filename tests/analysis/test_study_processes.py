"""Failures, interruptions and several processes to a run."""

import contextlib
import io
import json
import signal
import threading
from pathlib import Path

import pytest
from lightning.pytorch import Callback

import heldout
from heldout import UserError
from heldout.analysis.executors import pool, worker
from heldout.analysis.study.publish import publish
from heldout.runs.fit.signals import Interrupted
from tests.analysis.study_parts import HERE, small_study
from tests.runs.samples import OWN, assert_same_run, finish, start

BRITTLE = {"model": f"{HERE}.Brittle"}


@pytest.fixture(autouse=True)
def _no_wandb(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")


def test_an_arm_that_raises_diverges_or_dies_does_not_sink_the_others():
    faults = [{"model.fault": fault} for fault in ("die", "odd-seeds")]
    result = small_study([*faults, {"optimizer.lr": 1e38}, {"optimizer.l2": 1}], BRITTLE, workers=2)
    baseline, died, partly, diverged, sound = result.arms
    assert [arm.verdict for arm in (died, partly, diverged)] == ["failed"] * 3
    assert "killed" in died.error
    assert partly.error.startswith("1 of 2 runs: ZeroDivisionError")
    assert partly.mean is None
    assert sound.interval
    assert result.final == baseline.runs[0]
    json.dumps(result.to_json(), allow_nan=False)
    page = (publish(result).folder / "report.html").read_text()
    assert "planted &lt;b&gt;fault" in page


def test_when_the_baseline_fails_the_arms_are_scored_but_not_judged():
    result = small_study([{"model.fault": "none"}], BRITTLE | {"model.fault": "raise"})
    baseline, arm = result.arms
    assert (baseline.verdict, arm.verdict, arm.difference) == ("failed", "unclear", None)
    assert arm.mean > 0.8
    assert result.final == arm.runs[0]
    with pytest.raises(UserError, match=r"every arm failed.*planted"):
        publish(small_study(keys=BRITTLE | {"model.fault": "raise"}, seeds=1))


def test_an_interrupted_study_continues_and_ends_as_an_unbroken_one(project):
    keys = {"trainer.callbacks": [{"class_path": f"{HERE}.SignalTheStudy"}]}
    with pytest.raises(Interrupted, match=r"heldout resume runs/\S+-study$") as stop:
        small_study([{"model.width": 4}], keys)
    assert stop.value.number == signal.SIGTERM
    (folder,) = (project / "runs").iterdir()
    first, second = (folder / f"baseline/seed-{seed}" for seed in (0, 1))
    assert json.loads((second / "summary.json").read_text())["status"] == "interrupted"
    written = (first / "last.ckpt").stat().st_mtime_ns

    continued = small_study([{"model.width": 4}], keys)  # the same command finds its folder
    assert continued.folder.resolve() == folder
    unbroken = small_study([{"model.width": 4}], keys)  # but never a finished one
    assert unbroken.folder != continued.folder
    assert continued.arms[1].interval == unbroken.arms[1].interval
    assert_same_run(continued.arms[0].runs[1], unbroken.arms[0].runs[1])
    assert heldout.resume(folder).arms[1].interval == unbroken.arms[1].interval
    assert (first / "last.ckpt").stat().st_mtime_ns == written


def test_a_folder_takes_more_seeds_and_arms_but_no_other_baseline_or_data(project):
    written = small_study(seeds=1, out="s").final.last.stat().st_mtime_ns
    wider = small_study([{"model.width": 4}], out="s", metric="accuracy")
    assert wider.arms[0].runs[0].last.stat().st_mtime_ns == written
    assert (wider.metric, len(wider.arms[1].runs)) == ("accuracy", 2)
    with pytest.raises(UserError, match=r"another optimizer\.lr"):
        small_study(keys={"optimizer.lr": 0.1}, out="s")
    with (project / "rows.csv").open("a") as file:
        file.writelines(f"{n},1,2,red,no\n" for n in range(20))
    with pytest.raises(UserError, match="data that has since changed"):
        small_study(out="s")


def test_the_ddp_overlay_gives_the_scores_of_one_process_and_survives_a_failed_rank():
    keys = {"model.dropout": 0}
    failing = [{"class_path": f"{OWN}.At", "init_args": {"step": 3, "rank": 1}}]
    changes = [{"trainer.callbacks": failing}, {"model.width": 4}]
    two = small_study(changes, keys, ["ddp"], seeds=1)
    one = small_study(changes[1:], keys, seeds=1)
    assert two.arms[0].runs[0].recipe.trainer["strategy"] == "ddp"
    assert "planted on one rank" in two.arms[1].error
    assert two.arms[0].scores == pytest.approx(one.arms[0].scores, abs=1e-3)
    assert two.arms[2].scores == pytest.approx(one.arms[1].scores, abs=1e-3)


SPAWNING = """
import os, pathlib
pathlib.Path(f"{__name__}.txt").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
if __name__ == "__main__":
    from heldout.analysis.executors import pool, worker
    from tests.analysis.study_parts import small_study
    worker.can_fork, pool.share_gpus = lambda: False, lambda *_: ["99"]
    print(small_study(keys={"trainer.accelerator": "cpu"}, seeds=1).arms[0].scores)
"""


def test_a_spawned_worker_has_its_gpu_before_the_script_and_scores_as_a_forked_one():
    Path("script.py").write_text(SPAWNING)
    code, output = finish(start(Path("script.py").resolve()))
    assert code == 0, output
    assert Path("__mp_main__.txt").read_text() == "99"
    assert str(small_study(seeds=1).arms[0].scores) in output


def test_workers_need_no_file_behind_standard_error():
    with contextlib.redirect_stderr(io.StringIO()) as said:
        result = small_study(seeds=1, quiet=False)
    assert result.arms[0].error is None
    assert "[1/1]" in said.getvalue()


def test_a_callback_that_cannot_reach_the_workers_is_refused():
    callback = Callback()
    callback.lock = threading.Lock()
    with pytest.raises(UserError, match="cannot be pickled"):
        small_study(callbacks=[callback])


def test_the_guards_watch_every_seed_of_own_code_and_the_first_of_the_rest():
    def watched(**options):
        runs = small_study(**options).arms[0].runs
        return ["guards" not in run.summary["not_checked"] for run in runs]

    assert watched() == [True, False]
    assert watched(keys=BRITTLE) == [True, True]


def test_gpus_are_shared_out_among_the_workers(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_arch_list", list)  # as in a build without CUDA
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,6,7")
    recipe = heldout.recipe.load(["digits"])
    assert pool.share_gpus(recipe, 1, None) == ["2", "3", "6", "7"]
    assert pool.share_gpus(recipe, 2, 3) == ["2,3", "6,7", "2,3"]
    assert not worker.can_fork()
