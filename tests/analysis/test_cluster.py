"""The cluster's queue, with submitit's local executor. `make test-slurm` has the real SLURM."""

import pytest

from heldout import UserError
from heldout.analysis.executors import cluster
from tests.analysis.study_parts import HERE, small_study
from tests.runs.samples import assert_same_run


def test_a_lost_job_costs_only_its_unsaved_work_and_the_results_are_the_local_ones(
    project, monkeypatch
):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr(cluster, "ROLL_CALL_SECONDS", 0.5)
    keys = {"trainer.callbacks": [{"class_path": f"{HERE}.SignalTheStudy"}]}
    on_cluster = keys | {"cluster.executor": "submitit-local", "cluster.jobs": 1}
    there = small_study([{"model.width": 4}], on_cluster, out="there")
    here = small_study([{"model.width": 4}], keys, out="here")
    assert (project / "sent").exists()
    assert len(list(project.glob("there/cluster/logs/*_log.out"))) == 2  # for four runs
    assert there.arms[1].interval == here.arms[1].interval
    assert_same_run(there.arms[0].runs[1], here.arms[0].runs[1])


def test_without_slurm_the_overlay_is_refused(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="no sbatch here"):
        small_study(overlays=["cluster"])
