"""Which of this machine's devices a recipe can use. No Lightning, so that `predict` starts soon."""

import re
from typing import Any

import torch

from heldout.config.schema import Recipe


def scoring_device(recipe: Recipe) -> torch.device:
    """The first GPU that the recipe names if this machine has it, else GPU 0, MPS or the CPU."""
    accelerator = accelerator_for(recipe)
    if accelerator != "cuda":
        return torch.device(accelerator)
    named = named_devices(recipe.trainer.get("devices"))
    return torch.device("cuda", named[0] if named and named[0] < gpus_for(recipe) else 0)


def gpus_for(recipe: Recipe) -> int:
    """How many GPUs the recipe may use. It is 0 if torch sees some but cannot run on them."""
    if recipe.trainer.get("accelerator") == "cpu" or not torch.cuda.device_count():
        return 0
    return 0 if why_no_gpu() else torch.cuda.device_count()


def why_no_gpu() -> str | None:
    """Why this build of torch cannot use the machine's GPU, and the fix, if it cannot."""
    build = f"this build of torch (CUDA {torch.version.cuda})"
    if not torch.cuda.is_available():
        return (
            f"its driver is too old for {build}. Update the driver, or install the build for the "
            "CUDA version that nvidia-smi shows: https://pytorch.org/get-started/locally"
        )
    # Such as sm_75, sm_90a and compute_120. AMD's, such as gfx90a, are not numbered by age.
    built_for = re.findall(r"(?:sm|compute)_(\d+)(\d)", _architectures())
    oldest = min(((int(major), int(minor)) for major, minor in built_for), default=None)
    if oldest and torch.cuda.get_device_capability(0) < oldest:
        return (
            f"{build} has no kernels for one so old. Install the cu126 build: pip install "
            "--force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
        )
    return None


def _architectures() -> str:
    try:
        return " ".join(torch.cuda.get_arch_list())
    except AttributeError:  # a build without CUDA does not say
        return ""


def accelerator_for(recipe: Recipe) -> str:
    if gpus_for(recipe):
        return "cuda"
    wanted = recipe.trainer.get("accelerator") != "cpu" and not is_double(recipe)
    return "mps" if wanted and torch.backends.mps.is_available() else "cpu"  # MPS has no float64


def named_devices(devices: Any) -> list[int]:
    if isinstance(devices, str) and "," in devices:
        devices = devices.strip(",").split(",")
    return list(map(int, devices)) if isinstance(devices, list) else []


def is_double(recipe: Recipe) -> bool:
    return recipe.trainer.get("precision") in (64, "64", "64-true")
