"""Look inside a network during one forward and backward pass."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from heldout.analysis.diagnose.evidence import NARROW, Anatomy
from heldout.module import Module

_RECTIFIERS = ("relu", "relu6", "gelu", "silu", "mish", "hardswish")
_BOUNDED = {"sigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0)}
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d")


class Units(TorchFunctionMode):
    """Sees activations, whether they are modules or bare functions."""

    def __init__(self) -> None:
        super().__init__()
        self.dead = self.saturated = 0.0
        self.widths: list[int] = []
        self.latest: tuple[str, Tensor] | None = None  # the last activation, and what it gave

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").rstrip("_")
        if not (isinstance(result, Tensor) and result.ndim > 1):
            return result
        # Channels come second in an image, and features last in a table or a sequence.
        values = result.detach().movedim(1 if result.ndim > 3 or name == "conv1d" else -1, 0)
        if name in _LAYERS:
            self.widths.append(len(values))
        if name in (*_RECTIFIERS, *_BOUNDED, "softmax"):
            self.latest = name, result
        if len(values) >= NARROW and name in _RECTIFIERS:
            silent = values.flatten(1).abs().amax(1) < 1e-6
            self.dead = max(self.dead, float(silent.float().mean()))
        if len(values) >= NARROW and name in _BOUNDED:
            low, high = _BOUNDED[name]
            flat = torch.minimum(values - low, high - values) < (high - low) / 100
            self.saturated = max(self.saturated, float(flat.float().mean()))
        return result


def without_dropout(module: nn.Module) -> None:
    """Eval mode also stops dropout that is a bare function. Batch statistics are still learnt."""
    for part in module.modules():
        # cuDNN has no backward pass for a recurrent layer in eval mode.
        if isinstance(part, nn.RNNBase):
            part.dropout = 0.0
        part.training = isinstance(part, _NormBase | nn.RNNBase)


@torch.no_grad()
def watch(module: Module, inputs: Tensor) -> tuple[Units, Tensor]:
    with Units() as units:
        return units, module(inputs)


def examine(
    module: Module, batch: tuple[Tensor, Tensor], optimizers: Sequence[torch.optim.Optimizer]
) -> Anatomy:
    inputs, target = batch
    units, outputs = watch(module, inputs)
    rolled = watch(module, inputs.roll(1, 0))[1]
    noisy = not torch.equal(watch(module, inputs)[1], outputs)
    steady = torch.allclose(rolled, outputs.roll(1, 0), rtol=0.02, atol=0.02 * float(outputs.std()))
    last, made = units.latest or ("", None)

    named = dict(module.named_parameters())
    loss = module.loss(module(inputs).reshape(len(target), -1), target)
    reached = set(_leaves(loss))
    if reached:
        loss.backward()
    strays = reached - set(named.values())
    stepped = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    trainable = {name: p for name, p in named.items() if p.requires_grad}
    unstepped = {n: p.numel() for n, p in trainable.items() if p in reached and p not in stepped}
    if strays:
        unstepped["layers that are no submodule (kept in a plain list?)"] = sum(
            p.numel() for p in strays
        )
    norms = {n: float(p.grad.norm()) for n, p in named.items() if p.grad is not None and p.ndim > 1}
    module.zero_grad()
    hidden = [(n, p) for n, p in trainable.items() if p.ndim > 1 and len(p) >= NARROW]
    return {
        "parameters": sum(p.numel() for p in (*named.values(), *strays)),
        "frozen": {n: p.numel() for n, p in named.items() if not p.requires_grad},
        "no_gradient": {n: p.numel() for n, p in trainable.items() if p not in reached},
        "no_optimizer": unstepped,
        "gradients": {name: norm if math.isfinite(norm) else None for name, norm in norms.items()},
        "narrowest": min(units.widths[:-1], default=0),
        "dead": units.dead,
        "saturated": units.saturated,
        "clones": [n for n, p in hidden if len(p) != module.task.outputs and (p == p[:1]).all()],
        "squashed": last if made is not None and made.data_ptr() == outputs.data_ptr() else None,
        "mixes_rows": not (steady or noisy),
    }


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    """The parameters that the loss depends on, registered or not."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
            yield leaf
        waiting += [following for following, _ in node.next_functions]
