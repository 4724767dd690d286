"""Turn the `trainer.*` keys into a Trainer's arguments for this machine."""

import os
import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from torch import nn

from heldout.config import classes
from heldout.config.schema import Recipe
from heldout.errors import UserError
from heldout.runs.fit.devices import (
    accelerator_for,
    gpus_for,
    is_double,
    named_devices,
    scoring_device,
    why_no_gpu,
)
from heldout.runs.fit.strategies import DDP, FSDP

REHEARSAL_PROCESSES = 2  # on the CPU, when a strategy such as ddp is tried without a GPU
# On a CPU, the casts to bf16 cost a dense network below both these sizes more than they save.
BF16_PARAMETERS, BF16_BATCH = 2_000_000, 512


class SilentLogger(DummyLogger):
    """Takes whatever a module's hooks send to `self.logger` when its weights are scored again."""

    @property
    def save_dir(self) -> str:
        return os.curdir


def trainer_arguments(recipe: Recipe, module: nn.Module) -> dict[str, Any]:
    """The `trainer.*` keys, checked, with each `auto` settled and our strategies in place."""
    given = dict(recipe.trainer)
    strategy = given.get("strategy", "auto")
    gpus, world = gpus_for(recipe), processes(recipe)
    given["num_nodes"], given["devices"] = _layout(recipe)
    if given.get("precision") == "auto":
        precision = _precision(gpus, module, recipe.data.batch_size)
        if strategy == "fsdp" and precision == "16-mixed":
            precision = "32-true"  # loss scaling does not work on sharded weights
        given["precision"] = precision
    arguments = classes.checked("trainer", Trainer, given)

    if arguments.get("accelerator", "auto") == "auto":
        arguments["accelerator"] = accelerator_for(recipe) if world == 1 or gpus else "cpu"
        if not gpus and torch.cuda.device_count():
            warnings.warn(f"there is a GPU, but the CPU is used: {why_no_gpu()}", stacklevel=1)
    if strategy in ("auto", "ddp", "ddp_find_unused_parameters_true", "fsdp"):
        if world == 1:
            arguments["strategy"] = "auto"
        else:
            unused = strategy == "ddp_find_unused_parameters_true"
            ours = FSDP(world) if strategy == "fsdp" else DDP(find_unused_parameters=unused)
            ours.seed = recipe.seed
            if not launched()[1]:  # also in a SLURM job of one task
                ours.cluster_environment = LightningEnvironment()
            arguments["strategy"] = ours
            if strategy == "fsdp" and is_double(recipe):
                # Lightning refuses the flag for this strategy, yet the plugin works.
                ours.precision_plugin, arguments["precision"] = DoublePrecision(), None
    elif isinstance(strategy, str) and strategy.endswith(("spawn", "fork", "notebook")):
        raise UserError(f"trainer.strategy={strategy} loses the run's state.\n  Use ddp or fsdp.")
    if world > 1 and gpus:
        arguments.setdefault("sync_batchnorm", True)
    elif not gpus:
        arguments["sync_batchnorm"] = False  # it exists for GPUs only
    return arguments


def one_device(recipe: Recipe) -> dict[str, Any]:
    """A Trainer's arguments for scoring: one process, no logs, no files."""
    device = scoring_device(recipe)
    return {
        "accelerator": device.type,
        "devices": [device.index] if device.type == "cuda" else 1,
        "plugins": LightningEnvironment(),  # whatever launcher started this process
        "precision": "64-true" if is_double(recipe) else "32-true",
        "logger": SilentLogger(),
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }


def describe(trainer: Trainer) -> str:
    """The devices and the precision, for the first line that a run prints."""
    device, world = trainer.strategy.root_device, trainer.world_size
    if device.type == "cpu":
        where = "CPU" if world == 1 else f"no GPU: rehearsing on {world} CPU processes"
    else:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        where = name if world == 1 else f"{world} × {name}"
    return f"{where}, precision {trainer.precision}"


def launched() -> tuple[int, int]:
    """The nodes, and the processes on each, that torchrun or srun started. Else (1, 0)."""
    if TorchElasticEnvironment.detect():
        local = int(os.environ["LOCAL_WORLD_SIZE"])
        return int(os.environ["WORLD_SIZE"]) // local, local
    tasks = int(os.environ["SLURM_NTASKS"]) if SLURMEnvironment.detect() else 0
    if tasks > 1:
        nodes = int(os.environ["SLURM_NNODES"])
        if "SLURM_NTASKS_PER_NODE" not in os.environ:
            raise UserError(
                f"this SLURM job has --ntasks={tasks}, which does not say where each runs.\n"
                f"  Ask for --nodes={nodes} --ntasks-per-node={tasks // nodes} instead."
            )
        return nodes, tasks // nodes
    return 1, 0


def processes(recipe: Recipe) -> int:
    """How many processes train, over all nodes."""
    nodes, devices = _layout(recipe)
    try:
        count = len(named_devices(devices)) or int(devices)
        return int(nodes) * (max(gpus_for(recipe), 1) if count == -1 else count)
    except (TypeError, ValueError):
        raise UserError(
            f"trainer.devices is {devices!r} and trainer.num_nodes is {nodes!r}.\n"
            "  Give numbers, or auto."
        ) from None


def _layout(recipe: Recipe) -> tuple[Any, Any]:
    """Return (nodes, devices). Each defaults to 1, or to all there are if a strategy is named."""
    (nodes, local), gpus = launched(), gpus_for(recipe)
    if recipe.trainer.get("strategy", "auto") == "auto":
        nodes, local = 1, 1
    elif local > gpus > 0:
        raise UserError(
            f"{local} processes run on this node, and each sees only {gpus} GPU.\n"
            f"  Each must see them all: under SLURM, use --gpus-per-node={local}, not "
            "--gpus-per-task."
        )
    automatic = {"num_nodes": nodes, "devices": local or gpus or REHEARSAL_PROCESSES}
    chosen = automatic | {key: value for key, value in recipe.trainer.items() if value != "auto"}
    return chosen["num_nodes"], chosen["devices"]


def _precision(gpus: int, module: nn.Module, batch_size: int) -> str:
    if gpus:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16-mixed" if native else "16-mixed"
    capabilities = torch.cpu.get_capabilities()
    native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    convolves = any(isinstance(layer, nn.Conv2d) for layer in module.modules())
    sizes = (each.numel() for each in module.parameters() if not nn.parameter.is_lazy(each))
    large = sum(sizes) > BF16_PARAMETERS
    if native and (convolves or large or batch_size >= BF16_BATCH):
        return "bf16-mixed"
    return "32-true"
