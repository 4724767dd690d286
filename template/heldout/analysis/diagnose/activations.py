"""Look inside a network as it scores one batch."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from heldout.analysis.diagnose.samples import rolled
from heldout.runs.fit import randomness
from heldout.scoring.loop import run_pass

NARROW = 8  # with fewer units than this, a layer may be dead by chance: a lack of capacity
_RECTIFIERS = ("relu", "relu6", "gelu", "silu", "mish", "hardswish")
_BOUNDED = {"sigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0)}
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d")


class Activations(TorchFunctionMode):
    """Measures activations while it is entered, whether they are modules or bare functions.

    Attributes:
        dead: The largest share of one layer's rectified units that never fire.
        saturated: The largest share of one layer's sigmoid or tanh values that are at their limits.
        output_spread: The standard deviation of the last layer's outputs.
        widths: The number of units in each linear or convolutional layer.
    """

    def __init__(self) -> None:
        super().__init__()
        self.dead = self.saturated = self.output_spread = 0.0
        self.widths: list[int] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").rstrip("_")
        if not (isinstance(result, Tensor) and result.ndim > 1 and result.numel() > 1):
            return result
        # Channels come second in an image, and features last in a table or a sequence.
        values = result.detach().movedim(1 if result.ndim > 3 or name == "conv1d" else -1, 0)
        if name in _LAYERS:
            self.widths.append(len(values))
            self.output_spread = float(values.float().std())
        if len(values) >= NARROW and name in _RECTIFIERS:
            silent = values.flatten(1).abs().amax(1) < 1e-6
            self.dead = max(self.dead, float(silent.float().mean()))
        if len(values) >= NARROW and name in _BOUNDED:
            low, high = _BOUNDED[name]
            flat = torch.minimum(values - low, high - values) < (high - low) / 100
            self.saturated = max(self.saturated, float(flat.float().mean()))
        return result


def without_dropout(module: nn.Module) -> None:
    """Put all but the normalization layers in eval mode, which stops functional dropout too."""
    for part in module.modules():
        # cuDNN has no backward pass for a recurrent layer in eval mode.
        if isinstance(part, nn.RNNBase):
            part.dropout = 0.0
        part.training = isinstance(part, _NormBase | nn.RNNBase)


def watch(module: LightningModule, batch: Any) -> Activations:
    """The activations of the module's validation step on one batch."""
    with Activations() as seen:
        run_pass(module, [batch], epoch_hooks=False)
    return seen


def mixes_rows(module: LightningModule, batch: Any) -> bool:
    """Whether the loss depends on the order of the rows, and on no random numbers."""
    losses = []
    for seed, each in enumerate((batch, batch, rolled(batch))):
        with randomness.kept():
            torch.manual_seed(seed)
            results, logged = run_pass(module, [each], epoch_hooks=False)
        losses.append(results.value("loss") if results else logged.get("loss", 0.0))
    return losses[0] == losses[1] and not math.isclose(*losses[1:], rel_tol=0.02, abs_tol=1e-4)


def leaves(loss: Tensor) -> Iterator[Tensor]:
    """The parameters that the loss depends on, registered or not."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter):
            yield leaf
        waiting += [following for following, _ in node.next_functions]
