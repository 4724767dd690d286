"""What a simulated device, or a stand-in for torch's answers, can show of running on a GPU."""

import json
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import heldout
from heldout import Module, Task, UserError, optim, recipe
from heldout.config.schema import OptimizerSettings
from heldout.runs.fit import devices, hardware, processes
from heldout.runs.fit.strategies import FSDP
from heldout.scoring.collected import Collected
from heldout.steps import full_precision
from tests.runs.samples import FLAGS, finish, fit, start, write_table
from tests.test_module import plain_trainer

NET = nn.Linear(1, 1)
SLURM = {"SLURM_JOB_NAME": "job", "SLURM_NNODES": "1", "SLURM_NTASKS": "4"}


def test_every_verb_runs_on_a_second_device_and_a_step_never_waits_for_it():
    code, output = finish(start("-m", "tests.devices.verbs", NO_FLOAT64="1"), 900)
    assert code == 0, output
    result = json.loads(next(line for line in output.splitlines() if line.startswith('{"failed')))
    assert not result["failed"], "\n".join(map(": ".join, result["failed"].items()))
    assert result["steps"] > 3
    assert result["waits"] == {}
    assert not [why for why in result["skipped"].values() if "failed" in why]


@pytest.fixture
def gpus(monkeypatch):
    def present(count, driver=True, bf16=True):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: driver)
        monkeypatch.setattr(torch.cuda, "get_arch_list", list)  # as in a build without CUDA
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: bf16)

    return present


def arguments(*overlays, **keys):
    return hardware.trainer_arguments(recipe.load(overlays, keys), NET)


def test_under_an_old_driver_the_cpu_trains_and_the_cause_is_named(gpus):
    gpus(2, driver=False)
    with pytest.warns(UserWarning, match="driver is too old"):
        assert fit("run", {"trainer.max_epochs": 1}).summary["status"] == "finished"


@pytest.mark.parametrize(("capability", "usable"), [((7, 0), 0), ((7, 5), 1), ((12, 1), 1)])
def test_a_gpu_older_than_torchs_kernels_is_not_used(gpus, monkeypatch, capability, usable):
    gpus(1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert devices.gpus_for(recipe.load([])) == usable
    assert usable or "cu126" in devices.why_no_gpu()


def test_cuda_graphs_with_accumulation_are_refused():
    with pytest.raises(UserError, match="cannot accumulate"):
        fit("run", {"compile": "reduce-overhead", "trainer.accumulate_grad_batches": 2})


def test_fsdp_takes_no_float16_and_syncs_batchnorm(gpus):
    gpus(2, bf16=False)
    assert arguments("ddp")["precision"] == "16-mixed"
    assert arguments("fsdp").items() >= {"precision": "32-true", "sync_batchnorm": True}.items()
    from lightning.pytorch.plugins import TorchSyncBatchNorm

    strategy, module = FSDP(2), Module(nn.Sequential(nn.BatchNorm1d(2)), Task("regression"))
    strategy._layer_sync, strategy._shard_part = TorchSyncBatchNorm(), lambda *_, **__: None
    strategy.connect(module)
    module.configure_model()
    assert isinstance(module.net[0], nn.SyncBatchNorm)


def test_scoring_uses_the_gpu_that_the_recipe_names_if_it_is_there(gpus):
    named = recipe.load([], {"trainer.devices": [3]})
    gpus(4)
    assert hardware.one_device(named)["devices"] == [3]
    gpus(1)
    assert devices.scoring_device(named) == torch.device("cuda", 0)


def test_float64_on_a_mac_runs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert arguments()["accelerator"] == "mps"
    assert arguments(**{"trainer.precision": "64-true"})["accelerator"] == "cpu"


def test_slurm_layouts(gpus, monkeypatch):
    for name, value in SLURM.items():
        monkeypatch.setenv(name, value)
    gpus(1)
    with pytest.raises(UserError, match="--ntasks-per-node=4"):
        arguments("slurm")
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "4")
    with pytest.raises(UserError, match="--gpus-per-node=4"):
        arguments("slurm")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    gpus(4)
    one_task = arguments("ddp")
    assert one_task["devices"] == 4
    assert not one_task["strategy"].cluster_environment.creates_processes_externally


def test_loading_a_run_seeds_no_gpu(monkeypatch):
    run, seeded = fit("run", {"trainer.max_epochs": 1}), []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeded.append)
    heldout.load(run)
    assert seeded == []


def test_outputs_outlive_the_buffer_that_a_cuda_graph_reuses():
    buffer, collected = torch.zeros(2), Collected()
    collected.add(buffer)
    collected.add(buffer.add_(1))
    assert collected.take().tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("switches", ["older", "newer"])
def test_scoring_turns_tf32_off_and_on_again(switches, request):
    convolutions, products = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    if switches == "newer":
        products.fp32_precision = "tf32"
        request.addfinalizer(lambda: setattr(products, "fp32_precision", "none"))
    with full_precision(torch.device("cuda")):
        assert "tf32" not in (convolutions.fp32_precision, products.fp32_precision)
        if switches == "older":
            assert not torch.backends.cudnn.allow_tf32  # as `cudnn.flags` reads it
    assert convolutions.fp32_precision == "tf32"
    assert (products.fp32_precision == "tf32") == (switches == "newer")


def test_an_optimizer_that_cannot_be_fused_still_takes_its_tensors_together():
    module = Module(NET, Task("regression"))
    module.trainer = plain_trainer(precision="bf16-mixed", gradient_clip_val=1)
    assert optim.build_optimizer(module, OptimizerSettings(), 0.1).defaults["foreach"]


def test_processes_agree_on_a_signal_far_less_often_than_they_step():
    reduced = []

    def reduce(value, reduce_op):
        reduced.append(value)
        return value

    strategy = SimpleNamespace(reduce=reduce, root_device="cpu")
    poll = processes.SignalPoll(
        SimpleNamespace(received=0), SimpleNamespace(strategy=strategy, world_size=2)
    )
    for _ in range(1000):
        if poll.is_due():
            poll.signal()
    assert 5 <= len(reduced) < 50


def test_no_rank_outlives_rank_0_at_start_up():
    write_table()
    process = start("-m", "heldout", "train", "table", "ddp", *FLAGS)
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")

    def commands():
        return [Path(f"/proc/{pid}/cmdline").read_bytes() for pid in children.read_text().split()]

    while not any(b"ddp" in command for command in commands()):
        time.sleep(0.2)
    time.sleep(0.5)
    process.kill()
    assert finish(process, 120)[0] == -signal.SIGKILL  # which waits for every child's output
