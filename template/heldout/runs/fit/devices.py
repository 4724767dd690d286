"""Which of this machine's devices a recipe can use. No Lightning, so that `predict` starts soon."""

from typing import Any

import torch

from heldout.config.schema import Recipe


def scoring_device(recipe: Recipe) -> torch.device:
    """The first GPU that the recipe names, if this machine has it."""
    if (accelerator := accelerator_for(recipe)) != "cuda":
        return torch.device(accelerator)
    named = named_devices(recipe.trainer.get("devices"))
    return torch.device("cuda", named[0] if named and named[0] < gpus_for(recipe) else 0)


def gpus_for(recipe: Recipe) -> int:
    """Under a driver that is too old, torch still counts the GPUs that it cannot use."""
    usable = recipe.trainer.get("accelerator") != "cpu" and torch.cuda.device_count()
    return usable if usable and torch.cuda.is_available() else 0


def accelerator_for(recipe: Recipe) -> str:
    if gpus_for(recipe):
        return "cuda"
    wanted = recipe.trainer.get("accelerator") != "cpu" and not is_double(recipe)
    return "mps" if wanted and torch.backends.mps.is_available() else "cpu"  # it has no float64


def named_devices(devices: Any) -> list[int]:
    if isinstance(devices, str) and "," in devices:
        devices = devices.strip(",").split(",")
    return list(map(int, devices)) if isinstance(devices, list) else []


def is_double(recipe: Recipe) -> bool:
    return recipe.trainer.get("precision") in (64, "64", "64-true")
