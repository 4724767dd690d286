"""Putting a tensor where it is needed: on a device, or in shards over several."""

import torch


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor` on `device`, without waiting for the copy where that is safe.

    Before torch 2.13, an Apple GPU may read the source after it has been freed.
    """
    return tensor.to(device, non_blocking=device.type not in ("mps", "cpu"))


def sharded_like(weight: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """`whole`, or under FSDP the same part of it that this process holds of `weight`."""
    if not hasattr(weight, "device_mesh"):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)  # type: ignore[attr-defined]
