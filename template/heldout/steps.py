"""Helpers for training and scoring steps: per-row losses, one-row batches and full precision."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn


def row_losses(loss: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, target: Tensor) -> Tensor:
    """Each row's own loss, from a `loss` that gives the mean over rows."""
    rows = outputs[:, None], target[:, None]
    try:
        return torch.vmap(loss)(*rows)
    except RuntimeError:  # vmap cannot run a loss that branches on its values
        return torch.stack([loss(*row) for row in zip(*rows, strict=True)])


def batchnorm_for(rows: int, module: nn.Module) -> AbstractContextManager[None]:
    """A context in which BatchNorm1d uses its running statistics if the batch has only one row."""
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
    """Turn off autocast and TF32, so that a score is that of the saved weights on any machine."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(no_tf32())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextmanager
def no_tf32() -> Iterator[None]:
    """Turn TF32 off by whichever of torch's two sets of switches the program is using.

    torch refuses to read the older switches once the newer ones disagree with them, and
    `torch.backends.cudnn.flags` reads the older.
    """
    backends: Any = torch.backends
    with ExitStack() as restore:
        try:
            allowed, precision = backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
        except RuntimeError:
            for backend in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul):
                restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        else:
            restore.callback(setattr, backends.cudnn, "allow_tf32", allowed)
            backends.cudnn.allow_tf32 = False
            if precision != "highest":
                restore.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        yield


def widened(outputs: Tensor) -> Tensor:
    """The outputs in float64, where confident rows do not all get a probability of 1.

    MPS has no float64, so its tensors move to the CPU.
    """
    return (outputs.cpu() if outputs.is_mps else outputs).double()
