"""Turn the `trainer.*` keys into a Trainer's arguments for this machine."""

import os
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from torch import nn

from heldout.config import classes
from heldout.config.schema import Recipe
from heldout.errors import UserError
from heldout.runs.strategies import DDP, FSDP

REHEARSAL_PROCESSES = 2


def trainer_arguments(recipe: Recipe, module: nn.Module) -> dict[str, Any]:
    given = dict(recipe.trainer)
    strategy = given.get("strategy", "auto")
    gpus, world = gpus_for(recipe), processes(recipe)
    given["num_nodes"], given["devices"] = _layout(recipe)
    if given.get("precision") == "auto":
        given["precision"] = _precision(gpus, module, recipe.data.batch_size)
    arguments = classes.checked("trainer", Trainer, given)

    if world > 1 and not gpus:
        arguments.setdefault("accelerator", "cpu")  # Apple's GPU serves one process only
    if strategy in ("auto", "ddp", "ddp_find_unused_parameters_true", "fsdp"):
        if world == 1:
            arguments["strategy"] = "auto"
        else:
            unused = strategy == "ddp_find_unused_parameters_true"
            ours = FSDP(world) if strategy == "fsdp" else DDP(find_unused_parameters=unused)
            ours.seed = recipe.seed
            arguments["strategy"] = ours
            if strategy == "fsdp" and _is_double(recipe):
                # Lightning refuses the flag for this strategy, yet the plugin works.
                ours.precision_plugin, arguments["precision"] = DoublePrecision(), None
    elif isinstance(strategy, str) and strategy.endswith(("spawn", "fork", "notebook")):
        raise UserError(f"trainer.strategy={strategy} loses the run's state.\n  Use ddp or fsdp.")
    if world > 1 and gpus:
        arguments.setdefault("sync_batchnorm", True)
    elif not gpus:
        arguments["sync_batchnorm"] = False  # it exists for GPUs only
    return arguments


def one_device(recipe: Recipe, device: torch.device | None = None) -> dict[str, Any]:
    """A Trainer's arguments for scoring: one process, no logs, no files."""
    return {
        "accelerator": "cpu" if recipe.trainer.get("accelerator") == "cpu" else "auto",
        "devices": [device.index] if device and device.type == "cuda" else 1,
        "precision": "64-true" if _is_double(recipe) else "32-true",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }


def describe(trainer: Trainer) -> str:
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
    if SLURMEnvironment.detect():
        nodes = int(os.environ["SLURM_NNODES"])
        return nodes, int(os.environ["SLURM_NTASKS"]) // nodes
    return 1, 0


def gpus_for(recipe: Recipe) -> int:
    return 0 if recipe.trainer.get("accelerator") == "cpu" else torch.cuda.device_count()


def processes(recipe: Recipe) -> int:
    nodes, devices = _layout(recipe)
    try:
        if isinstance(devices, str) and "," in devices:
            devices = devices.strip(",").split(",")
        count = len(devices) if isinstance(devices, list) else int(devices)
        return int(nodes) * (max(gpus_for(recipe), 1) if count == -1 else count)
    except (TypeError, ValueError):
        raise UserError(
            f"trainer.devices is {devices!r} and trainer.num_nodes is {nodes!r}.\n"
            "  Give numbers, or auto."
        ) from None


def _layout(recipe: Recipe) -> tuple[Any, Any]:
    """Nodes and devices. Unless a strategy asks for all there are, one of each."""
    nodes, local = launched()
    if recipe.trainer.get("strategy", "auto") == "auto":
        nodes, local = 1, 1
    automatic = {"num_nodes": nodes, "devices": local or gpus_for(recipe) or REHEARSAL_PROCESSES}
    chosen = automatic | {key: value for key, value in recipe.trainer.items() if value != "auto"}
    return chosen["num_nodes"], chosen["devices"]


def _is_double(recipe: Recipe) -> bool:
    return recipe.trainer.get("precision") in (64, "64", "64-true")


def _precision(gpus: int, module: nn.Module, batch_size: int) -> str:
    if gpus:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16-mixed" if native else "16-mixed"
    # On a CPU the casts cost a small dense network on small batches more than they save.
    capabilities = torch.cpu.get_capabilities()
    native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    convolves = any(isinstance(layer, nn.Conv2d) for layer in module.modules())
    large = sum(parameter.numel() for parameter in module.parameters()) > 2_000_000
    return "bf16-mixed" if native and (convolves or large or batch_size >= 512) else "32-true"
