"""A real two-node SLURM on loopback, with a run, a search and a study on it: `make test-slurm`.

It needs root and Debian's slurmctld, slurmd and slurm-client. The file is not named test_*, so
`make test` leaves it out.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import heldout
from heldout.runs.store.folder import Run
from tests.runs.samples import FLAGS, IMPORT_PATH, KEYS, assert_same_run, fit, write_table
from tests.runs.two_processes import EXACT

# There is no authentication, so it listens on loopback only. Lightning takes rank 0's address
# from the first node's name, and these names are addresses. A requeued job waits cred_expire.
CONFIGURATION = """
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
StateSaveLocation={state}
SlurmdSpoolDir={state}/%n
SlurmctldPidFile={state}/ctld.pid
SlurmdPidFile={state}/%n.pid
SlurmctldLogFile={state}/ctld.log
SlurmdLogFile={state}/%n.log
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=127.0.0.1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=1
NodeName=127.0.0.2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=1
PartitionName=p Nodes=127.0.0.1,127.0.0.2 Default=YES State=UP Hidden=YES
"""
WHERE = {"cluster.partition": "p", "cluster.jobs": 2, "cluster.gpus": 0, "cluster.cpus": 1}


def shell(*words, check=True):
    return subprocess.run(words, capture_output=True, text=True, check=check).stdout.strip()


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        logs = "\n".join(path.read_text() for path in Path().glob("slurm-*.out"))
        assert time.monotonic() < deadline, shell("squeue") + logs
        time.sleep(0.2)


@pytest.fixture
def cluster(project, monkeypatch):
    assert shutil.which("slurmctld"), "apt-get install slurmctld slurmd slurm-client"
    (state := project / "slurm").mkdir()
    (state / "slurm.conf").write_text(CONFIGURATION.format(state=state))
    monkeypatch.setenv("SLURM_CONF", str(state / "slurm.conf"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", IMPORT_PATH)
    commands = [["slurmctld", "-D"], *(["slurmd", "-D", "-N", f"127.0.0.{n}"] for n in (1, 2))]
    daemons = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
    try:
        wait_for(lambda: shell("sinfo", "--all", "-h", "-o%D %t", check=False) == "2 idle", 60)
        yield
    finally:
        shell("scancel", "--partition=p", check=False)
        # A node's daemon does not leave while one of its jobs has yet to report its end.
        wait_for(lambda: not shell("squeue", "--all", "--noheader", check=False))
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()


def test_a_requeued_job_ends_at_the_weights_of_one_process(cluster):
    write_table(rows=405)
    keys = EXACT | {"trainer.max_epochs": 150, "stopping.patience": "null"}
    Path("train.sbatch").write_text(shell("heldout", "sbatch") + "\n")
    words = ["table", *FLAGS, *(f"--{key}={value}" for key, value in keys.items())]
    job = shell("sbatch", "--parsable", "--nodes=2", "--ntasks-per-node=1", "train.sbatch", *words)
    run = Run(Path(f"runs/slurm-{job}"))

    def state():
        return shell("scontrol", "show", "job", job)

    wait_for(run.last.exists)
    shell("scancel", "--signal=USR1", job)  # as SLURM does before the time limit
    wait_for(lambda: "JobState=PENDING" in state(), 90)
    assert run.summary["status"] == "interrupted"
    wait_for(lambda: "JobState=COMPLETED" in state())

    assert "Restarts=1" in state()
    assert list(Path("runs").iterdir()) == [run.path]
    assert_same_run(run, fit("one", keys), tolerance=1e-9)


def running_job():
    wait_for(lambda: shell("squeue", "--all", "--noheader", "--states=RUNNING"))
    return shell("squeue", "--all", "--array", "--noheader", "--states=RUNNING", "-o%i").split()[0]


def test_a_search_outlives_a_cancelled_job_and_its_own_command_and_equals_the_local_one(cluster):
    write_table()
    keys = {"trainer.max_epochs": 30, "stopping.patience": "null"}
    options = {"search": "optimizer.lr=log:1e-4:0.1", "trials": 4, "seeds": 2, "folds": 1}
    flags = (f"--{key}={value}" for key, value in (keys | options | WHERE).items())
    command = ["heldout", "tune", "table", "cluster", *FLAGS, *flags, "--out=there", "--json"]
    first = subprocess.Popen(command)
    wait_for(lambda: any(Path().glob("there/trials/*/*/best.ckpt")))
    shell("scancel", running_job())
    wait_for(lambda: len(list(Path().glob("there/cluster/logs/*_submitted.pkl"))) > 2)  # sent again
    wait_for(lambda: any(Path().glob("there/baseline/*/best.ckpt")))
    finished = {path: path.stat().st_mtime_ns for path in Path().glob("there/trials/*/*/*.ckpt")}
    first.kill()
    first.wait()
    there = json.loads(shell(*command))
    wait_for(lambda: not shell("squeue", "--all", "--noheader"))

    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    here = heldout.tune("table", out="here", **options, **KEYS | keys)
    assert [t["score"] for t in there["trials"]] == [t["score"] for t in here.trials]
    assert there["arms"][1]["interval"] == list(here.arms[1].interval)
    assert_same_run(Run(Path(there["trials"][0]["runs"][0])), Run(Path(here.trials[0]["runs"][0])))


def test_a_study_of_images_is_requeued_within_its_array_and_equals_the_local_one(cluster):
    keys = {"data.source": "digits", "trainer.max_epochs": 3, "model.width": 8}
    where = WHERE | {"cluster.jobs": 1, "cluster.runs_per_job": 1}
    flags = (f"--{key}={value}" for key, value in (keys | where).items())
    command = ["heldout", "study", "images", "cluster", *flags, "--seeds=2", "--out=there"]
    study = subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE)
    wait_for(lambda: any(Path().glob("there/baseline/*/best.ckpt")))
    assert len(shell("squeue", "--all", "--noheader", "--states=RUNNING").splitlines()) == 1
    job = running_job()
    shell("scancel", "--signal=USR2", job)  # as SLURM does before pre-emption or the time limit
    wait_for(lambda: "Restarts=1" in shell("scontrol", "--all", "show", "job", job))
    assert Run(Path("there/baseline/seed-0")).summary["status"] == "interrupted"
    there = json.loads(study.communicate(timeout=600)[0])

    assert len(list(Path().glob("there/cluster/logs/*_submitted.pkl"))) == 2  # none was sent again
    (here,) = heldout.study("images", seeds=2, out="here", **keys).arms
    assert there["arms"][0]["scores"] == here.scores
    assert_same_run(Run(Path(there["arms"][0]["runs"][0])), here.runs[0])
