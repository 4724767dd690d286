"""Parameters that an optimizer holds, and that training never changes."""

from collections.abc import Iterator

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from heldout_callbacks._internal.sources import library_of
from heldout_callbacks._internal.tensors import plain_name
from heldout_callbacks.findings import Finding, Severity


def checksums(optimizers: list[Optimizer]) -> dict[Tensor, int]:
    """A number for each trainable parameter, which changes with any of its values."""
    held = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    held = [p for p in held if p.requires_grad and not is_lazy(p) and p.is_floating_point()]
    return {p: int(_bits(p)) for p in held}


def _bits(parameter: Tensor) -> Tensor:
    local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    kind = torch.int16 if local.element_size() == 2 else torch.int32
    return local.detach().reshape(-1).view(kind).sum(dtype=torch.int32)


def idle_parameters(
    root: LightningModule, optimizers: list[Optimizer], before: dict[Tensor, int], steps: int
) -> Iterator[Finding]:
    """`before` holds the checksums from the start of the fit."""
    now = checksums(optimizers)
    tracked = [p for p in root.parameters() if p in before and p in now]
    states = {p: state for each in optimizers for p, state in each.state.items()}
    idle = {p for p in tracked if now[p] == before[p] or _only_decayed(states.get(p, {}))}
    if not idle:
        return
    if len(idle) == len(tracked):
        message = f"no weight has learned anything in {steps} steps."
        fix = "check the learning rate, that the loss depends on the weights, and optimizer.step()"
        yield Finding("parameter-never-learns", "training", "warning", "", message, fix)
        return
    total = sum(p.numel() for p in tracked)
    learning = {_shapes(m) for m in root.modules() if not idle.intersection(m.parameters())}
    for name, part, author in _idle_parts(root, "", root, idle):
        weights = [p for p in part.parameters() if p in idle]
        fraction = sum(p.numel() for p in weights) / total
        # A teacher or a target network is in eval mode, or is the twin of a network that learns.
        twin = next(part.children(), None) is not None and _shapes(part) in learning
        if twin or not part.training:
            continue
        reached = any(states.get(p) for p in weights)
        what = (
            "never moved"
            if reached and now[weights[0]] == before[weights[0]]
            else "got no gradient"
        )
        message = (
            f"it is in the optimizer but {what} in {steps} steps, so {fraction:.0%} of the "
            "trainable values stay as they were initialized."
        )
        fix = "look for a detach(), no_grad, a learning rate of 0 or a layer that forward skips; "
        fix += "if it is meant, freeze it with requires_grad_(False)"
        # Libraries carry layers for options that are not in use.
        least = 0.5 if library_of(type(author)) else 0.05
        severity: Severity = "warning" if fraction >= least else "note"
        yield Finding("parameter-never-learns", "training", severity, name, message, fix)


def _only_decayed(state: dict[str, Tensor]) -> bool:
    """Adam's second moment is zero only if every gradient was."""
    return type(state.get("exp_avg_sq")) is Tensor and not state["exp_avg_sq"].any()


def _shapes(module: nn.Module) -> tuple[torch.Size, ...]:
    return tuple(p.shape for p in module.parameters() if not is_lazy(p))


def _idle_parts(
    module: nn.Module, path: str, author: nn.Module, idle: set[Tensor]
) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """The largest modules that are wholly idle, each with the module whose code should use it."""
    for name, child in module.named_children():
        weights = [p for p in child.parameters() if p.requires_grad]
        if weights and idle.issuperset(weights):
            yield plain_name(f"{path}.{name}"), child, author
        elif idle.intersection(weights):
            inner = author if library_of(type(child)) == "torch" else child
            yield from _idle_parts(child, f"{path}.{name}", inner, idle)
