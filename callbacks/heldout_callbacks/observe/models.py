"""Finds the model that the optimizers train, when the user's loop has not passed one in."""

import gc
from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from heldout_callbacks.observe.tensors import held_by
from heldout_callbacks.observe.tracer import WRAPPERS


def model_of(optimizers: Iterable[Optimizer]) -> nn.Module:
    """The largest module that holds the parameters, or a `ModuleDict` of several, as for a GAN."""
    wanted = held_by(optimizers)
    modules = [found for found in gc.get_objects() if issubclass(type(found), nn.Module)]
    modules = [m for m in modules if "_modules" in vars(m) and type(m).__name__ not in WRAPPERS]
    inner = {id(child) for module in modules for child in module._modules.values()}
    outermost = [module for module in modules if id(module) not in inner]
    outermost.sort(key=lambda module: -sum(1 for _ in module.modules()))
    roots: dict[str, nn.Module] = {}
    for module in outermost:
        own = wanted.intersection(map(id, module.parameters()))
        if own:
            wanted -= own
            name = type(module).__name__
            roots[f"{name}_{len(roots)}" if name in roots else name] = module
    return next(iter(roots.values())) if len(roots) == 1 else nn.ModuleDict(roots)


def is_copy_of(module: nn.Module, model: nn.Module) -> bool:
    """Whether `module` has the class and parameter shapes of `model` or of a direct child."""
    return any(
        type(part) is type(module) and _shapes(part) == _shapes(module)
        for part in (model, *model.children())
    )


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(p.shape) for p in module.parameters() if not nn.parameter.is_lazy(p)]
