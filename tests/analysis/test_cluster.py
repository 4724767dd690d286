"""The cluster executor, on submitit's local jobs and on scripts that stand in for SLURM's programs.

`make test-slurm` has the real SLURM.
"""

import os
import threading
from pathlib import Path

import cloudpickle
import pytest

from heldout import UserError, recipe
from heldout.analysis.executors import cluster
from heldout.analysis.executors.jobs import Job, Outcome
from heldout.config.schema import ClusterSettings
from heldout.runs.store.folder import Run
from tests.analysis.study_parts import HERE, small_study
from tests.runs.samples import assert_same_run, start

# What submitit's local controller does, but in a process that has torch loaded already.
LOCAL_JOB = """
import os, pathlib, sys
from submitit.core.submission import process_job
from submitit.local.local import LOCAL_REQUEUE_RETURN_CODE
os.environ.update(SUBMITIT_EXECUTOR="local", SUBMITIT_LOCAL_JOB_ID=str(os.getpid()))
try:
    process_job(sys.argv[1])
except SystemExit as exit:
    if exit.code == LOCAL_REQUEUE_RETURN_CODE:
        pathlib.Path("requeued").touch()
        process_job(sys.argv[1])
"""
# The file `listed` holds the ids of the jobs, which lie in a hidden partition.
PROGRAMS = {
    "srun": "",
    "sbatch": """
        if [ -e refuse ]; then rm refuse; echo "error: Socket timed out" >&2; exit 1; fi
        cat "$1" >> scripts
        echo "Submitted batch job $(grep -c '^#!' scripts)"
    """,
    "squeue": '[ -z "$SQUEUE_PARTITION" ] && case "$*" in *--all*) cat listed;; esac; exit 0',
    "scancel": 'echo "$*" >> cancelled; : > listed',
}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr(cluster, "ASK_SECONDS", 0)
    monkeypatch.setattr(cluster, "POLL_SECONDS", 0.02)


@pytest.fixture
def slurm(project, monkeypatch):
    """Makes an executor whose jobs never run. A test writes their results."""
    (project / "bin").mkdir()
    for name, script in PROGRAMS.items():
        (project / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (project / "bin" / name).chmod(0o755)
    Path("listed").touch()
    monkeypatch.setenv("PATH", str(project / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    return lambda **keys: cluster.Cluster(ClusterSettings("slurm", **keys), project)


def jobs(count, *overlays):
    digits = recipe.load(["digits", *overlays])
    return [Job(digits, Path("arm", f"seed-{seed}")) for seed in range(count)]


def arrays():
    return Path("scripts").read_text().count("#!")


@pytest.mark.parametrize(("signal", "sent"), [("SIGTERM", 2), ("SIGUSR2", 1)])
def test_a_job_that_is_lost_or_requeued_goes_on_to_the_local_results(signal, sent, monkeypatch):
    def warm_job(folder, **_):
        return start("-c", LOCAL_JOB, folder)

    monkeypatch.setattr("submitit.local.local.start_controller", warm_job)
    stop = {"class_path": f"{HERE}.SignalTheStudy", "init_args": {"name": signal}}
    keys = {"trainer.callbacks": [stop], "trainer.max_epochs": 2}
    on_cluster = keys | {"cluster.executor": "submitit-local", "cluster.jobs": 1}
    (there,), (here,) = small_study([], on_cluster, out="there").arms, small_study([], keys).arms
    assert Path("sent").exists()
    assert Path("requeued").exists() == (signal == "SIGUSR2")
    assert len(list(Path().glob("there/cluster/logs/*_submitted.pkl"))) == sent
    assert there.scores == here.scores
    assert_same_run(there.runs[1], here.runs[1])


def test_runs_are_dealt_out_so_that_no_job_is_idle():
    def shares(runs, **keys):
        chunks = cluster.share_out(runs, 4, ClusterSettings(**keys))
        return [[runs.index(job) for job in chunk] for chunk in chunks]

    assert shares(jobs(6)) == [[0, 4], [1, 5], [2], [3]]
    assert shares(jobs(4), gpus=4) == [[0, 1, 2, 3]]
    assert shares(jobs(2, "ddp"), gpus=4) == [[0], [1]]
    assert len(shares(jobs(6), runs_per_job=1)) == 6


def test_jobs_in_a_hidden_partition_are_waited_for_and_cancelled_by_name(slurm):
    executor = slurm(jobs=2, runs_per_job=1, options={"clusters": "far"})
    Path("listed").write_text("CLUSTER: far\n1_0\n1_1\n1_2\n")
    for job in jobs(3):
        executor.submit(job)
    assert [executor.poll() for _ in range(3)] == [{}] * 3
    assert arrays() == 1
    assert "--array=0-2%2" in Path("scripts").read_text()
    executor.shutdown()
    assert Path("cancelled").read_text().split()[1] == "--clusters=far"


def test_the_jobs_of_a_killed_command_are_stopped_before_any_is_sent(slurm):
    Path("listed").write_text("7_0\n")
    slurm()
    assert Path("cancelled").read_text().startswith("--name=heldout-")


def test_a_refusal_is_outlived_and_a_job_that_never_progresses_fails_only_its_runs(slurm):
    executor, (sound, doomed) = slurm(jobs=2), jobs(2)
    Path("listed").write_text("1_0\n")
    executor.submit(sound)
    executor.submit(doomed)
    assert executor.poll() == {}
    Path("refuse").touch()
    with pytest.warns(UserWarning, match="sent again.*timed out"):
        assert executor.poll() == {}
    assert executor.poll() == {}
    ((folder, outcome),) = executor.poll().items()
    assert folder == doomed.folder
    assert "ended 3 times without progress" in outcome.error
    assert not Path("cancelled").exists()


def test_a_first_refusal_is_a_mistake_in_the_settings(slurm):
    Path("refuse").touch()
    with pytest.raises(UserError, match=r"SLURM refused the job: .*timed out"):
        slurm().run(jobs(1))


def test_a_result_waits_for_its_run_to_appear_on_a_slow_file_system(slurm):
    executor, (job,) = slurm(), jobs(1)
    Path("listed").write_text("1\n")
    executor.submit(job)
    executor.poll()
    result = ("success", [Outcome(None, measured=0.9)])
    (executor.logs / "1_0_result.pkl").write_bytes(cloudpickle.dumps(result))
    summary = {"status": "finished", "findings": [], "root": "."}
    threading.Timer(0.2, Run(job.folder).write_summary, [summary]).start()
    assert executor.poll() == {job.folder: Outcome(Run(job.folder), measured=0.9)}


def test_without_slurm_the_overlay_is_refused(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="no sbatch here"):
        small_study(overlays=["cluster"])
