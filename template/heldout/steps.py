"""What a training or scoring step needs now and then."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn


def row_losses(loss: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, target: Tensor) -> Tensor:
    """Each row's own loss, from a `loss` that gives the mean over rows."""
    rows = outputs[:, None], target[:, None]
    try:
        return torch.vmap(loss)(*rows)
    except RuntimeError:  # it branches on its values
        return torch.stack([loss(*row) for row in zip(*rows, strict=True)])


def batchnorm_for(rows: int, module: nn.Module) -> AbstractContextManager[None]:
    """One row has no variance, so BatchNorm1d uses its running statistics for such a step."""
    return _running_statistics(module) if rows == 1 else nullcontext()


@contextmanager
def _running_statistics(module: nn.Module) -> Iterator[None]:
    norms = [m for m in module.modules() if isinstance(m, nn.BatchNorm1d) and m.training]
    for norm in norms:
        norm.eval()
    yield
    for norm in norms:
        norm.train()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast and no TF32, so that a score is that of the saved weights on any machine."""
    settings: Any = torch.backends
    backends = settings.cudnn.conv, settings.cudnn.rnn, settings.cuda.matmul
    before = {backend: backend.fp32_precision for backend in backends if device.type == "cuda"}
    try:
        for backend in before:
            backend.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, precision in before.items():
            backend.fp32_precision = precision


def widened(outputs: Tensor) -> Tensor:
    """In float32, confident rows would all get a probability of 1. MPS has no float64."""
    return (outputs.cpu() if outputs.is_mps else outputs).double()
