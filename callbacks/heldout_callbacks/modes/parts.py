"""Which parts of a model are being trained, and which keep running statistics."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from heldout_callbacks.modes.uses import Use
from heldout_callbacks.observe.tensors import has_weights, moved, plain_name, sample_of


class Parts:
    """Names a model's layers, and says which of them the optimizers train.

    `reached` holds the `id` of each parameter that has had a gradient.
    """

    def __init__(
        self, root: nn.Module, optimizers: Sequence[Optimizer] = (), reached: Container[int] = ()
    ) -> None:
        self.root, self._optimizers, self._reached = root, optimizers, reached
        self.names = {id(module): plain_name(name) for name, module in root.named_modules()}
        self._parents = {id(child): m for m in root.modules() for child in m.children()}
        self._sizes: dict[int, list[tuple[bool, int]]] = {}
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        moving = [group for group in groups if group.get("lr") != 0] or groups  # all 0 is warm-up
        self._optimized = {id(parameter) for group in moving for parameter in group["params"]}

    def name(self, module: nn.Module) -> str:
        return self.names.get(id(module)) or type(module).__name__

    def nearest_with_weights(self, module: nn.Module) -> nn.Module:
        """The nearest module that has weights, the module itself included."""
        while id(module) in self._parents and not has_weights(module):
            module = self._parents[id(module)]
        return module

    def preceding_with_weights(self, module: nn.Module) -> nn.Module:
        """The module whose weights say whether a layer is frozen: itself, or the one before it."""
        siblings = list(self._parents.get(id(module), module).children())
        earlier = siblings[: siblings.index(module) + 1] if module in siblings else []
        return next(filter(has_weights, reversed(earlier)), self.nearest_with_weights(module))

    def learns(self, parameter: nn.Parameter) -> bool:
        """Whether it is optimized and has had a gradient. An unfrozen teacher never has one."""
        stepped = any(parameter in optimizer.state for optimizer in self._optimizers)
        reached = id(parameter) in self._reached or stepped
        return parameter.requires_grad and id(parameter) in self._optimized and reached

    def is_trained(self, use: Use) -> bool:
        """Whether an inactive dropout or BatchNorm is in a part of the model that is trained."""
        norm = isinstance(use.module, _BatchNorm)
        part = self.nearest_with_weights(
            self._parents.get(id(use.module), self.root) if norm else use.module
        )
        if id(part) not in self._sizes:
            weights = (p for p in part.parameters() if not is_lazy(p))
            self._sizes[id(part)] = [(self.learns(p), p.numel()) for p in weights]
        sizes = self._sizes[id(part)]
        learning = sum(size for learns, size in sizes if learns)
        mostly = 2 * learning > sum(size for _, size in sizes)
        if use.kind == "batchnorm":  # if it alone is in eval mode, that is on purpose
            return mostly and not part.training
        if part.training:
            return mostly and (use.after_trainable or all(learns for learns, _ in sizes))
        if use.feeds is not None and not use.after_trainable and self._owner(use.feeds).training:
            return False  # the tail of a frozen part, with a new head on it
        # An adapter is small beside the frozen layer that it adapts, but has its own dropout.
        adapter = use.feeds is not None and any(p is use.feeds for p in part.parameters())
        return mostly or (adapter and use.feeds is not None and self.learns(use.feeds))

    def _owner(self, parameter: nn.Parameter) -> nn.Module:
        owners = (m for m in self.root.modules() for p in m.parameters(False) if p is parameter)
        return next(owners, self.root)


@dataclass
class FrozenLayer:
    """A frozen layer's buffers and weights, as they stood at one moment."""

    module: nn.Module
    buffers: dict[str, Tensor]
    weights: list[tuple[nn.Parameter, Tensor]]

    def buffers_moved(self) -> bool:
        return any(moved(getattr(self.module, name), old) for name, old in self.buffers.items())

    def weights_moved(self) -> bool:
        return any(moved(weight, old) for weight, old in self.weights)


def frozen_layers(parts: Parts) -> Iterator[FrozenLayer]:
    """The layers that keep running statistics, beside weights of which none is being trained."""
    for module in parts.root.modules():
        buffers = {
            name: sample_of(buffer)
            for name, buffer in module.named_buffers(recurse=False)
            if name.startswith(("running", "moving")) and not is_lazy(buffer)
        }
        if not buffers or module is parts.root:
            continue
        # Only torch's norm layers surely belong to the weights before them. Any other layer
        # without weights may be a model of its own, fitted in closed form.
        owner = parts.preceding_with_weights(module) if isinstance(module, _NormBase) else module
        weights = [p for p in owner.parameters() if not is_lazy(p)]
        if weights and not any(map(parts.learns, weights)):
            ends = weights[:2] + weights[2:][-2:]
            yield FrozenLayer(module, buffers, [(weight, sample_of(weight)) for weight in ends])
