"""Naming a model's tensors, and telling whether they have moved."""

import re

import torch
from torch import Tensor, nn

from heldout_callbacks.observe.batches import as_array

_WRAPPERS = re.compile(r"(^|\.)(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\b")


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part under FSDP, and otherwise the tensor itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Tensor) -> Tensor:
    """All ranks' parts together under FSDP. Every rank must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def snapshot(tensor: Tensor) -> Tensor:
    """A copy of a tensor's first few values: enough to tell later whether it has moved."""
    local = local_shard(tensor)
    if local.is_sparse or not local.untyped_storage().nbytes():  # or gathered, and since freed
        return torch.empty(0)
    return local.detach().flatten()[:256].cpu().nan_to_num()


def moved(tensor: Tensor, earlier: Tensor) -> bool:
    return not torch.equal(snapshot(tensor), earlier)


def sample_of_weights(module: nn.Module) -> bytes:
    """A few values of a few trained tensors: enough to tell that weights were changed."""
    weights = [p for p in module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]
    return b"".join(as_array(snapshot(p)).tobytes() for p in weights[:: -1 - len(weights) // 5])


def plain_name(name: str) -> str:
    """A module's or parameter's name without what compiling and sharding add to it."""
    return _WRAPPERS.sub("", name).lstrip(".")
