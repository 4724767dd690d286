"""Listing and naming a model's tensors, and telling whether they have moved."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

SAMPLED = 256  # values of a tensor: enough to tell later whether it has moved
_WRAPPERS = re.compile(r"(^|\.)(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\b")


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part under FSDP, and otherwise the tensor itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Tensor) -> Tensor:
    """The tensor, gathered from all ranks if FSDP has sharded it. Every rank must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def sample_of(tensor: Tensor, most: int = SAMPLED) -> Tensor:
    """A copy on the CPU of some values from all over a tensor, with 0 for NaN."""
    local = local_shard(tensor)
    if local.layout != torch.strided or local.is_nested or local.is_meta or is_freed(local):
        return torch.empty(0)
    flat = local.detach().flatten()
    stride = (len(flat) // most) | 1  # odd, so that it does not stay in one column
    return flat[::stride][: 2 * most].cpu().nan_to_num()


def moved(tensor: Tensor, earlier: Tensor) -> bool:
    """Whether a tensor differs from an earlier `sample_of` it."""
    return not torch.equal(sample_of(tensor), earlier)


def is_freed(tensor: Tensor) -> bool:
    """Whether FSDP has freed its memory, so that reading it would crash the process."""
    try:
        return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0
    except (RuntimeError, ValueError):  # sparse, lazy or within vmap: it has no storage of its own
        return False


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def modes_of(module: nn.Module) -> dict[int, bool]:
    """Whether each layer is in train mode, by its `id`."""
    return {id(layer): layer.training for layer in module.modules()}


def parameters_of(optimizers: Iterable[Optimizer]) -> list[nn.Parameter]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def held_by(optimizers: Iterable[Optimizer]) -> set[int]:
    """The `id` of each parameter in the optimizers."""
    return set(map(id, parameters_of(optimizers)))


def is_trainable(parameter: nn.Parameter) -> bool:
    """Whether it requires gradients and has values."""
    return parameter.requires_grad and not nn.parameter.is_lazy(parameter)


def sample_of_weights(module: nn.Module) -> bytes:
    """Some values of about five trained tensors: enough to tell that weights were changed."""
    weights = list(filter(is_trainable, module.parameters()))
    chosen = weights[:: -1 - len(weights) // 5]
    return b"".join(sample_of(p).view(torch.uint8).numpy().tobytes() for p in chosen)


def plain_name(name: str) -> str:
    """A module's or parameter's name without what compiling and sharding add to it."""
    return _WRAPPERS.sub("", name).lstrip(".")
