"""Parameters that an optimizer holds, and that training never changes."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.observe.run import Step
from heldout_callbacks.observe.sources import library_of
from heldout_callbacks.observe.tensors import is_trainable, local_shard, parameters_of, plain_name

SMALL_PART = 0.05  # of the trainable values: less is often a head or a bias for an unused option
_CHECK = "parameter-never-learns"
_FIX = (
    "look for a detach(), no_grad, a learning rate of 0 or a layer that forward skips; "
    "if it is meant, freeze it with requires_grad_(False)"
)


class Updates:
    """Takes a checksum of each parameter now, so that `judge` can report those that stay idle."""

    def __init__(self, root: nn.Module, optimizers: list[Optimizer]) -> None:
        self._root, self._optimizers, self._before = root, optimizers, _checksums(optimizers)
        self._cut_off: set[Tensor] = set()  # they took part in a step, and got no gradient
        self._flags: dict[int, bool] = {}  # by `id`, whether each module was in train mode

    def add(self, step: Step) -> None:
        """Take in a watched training step."""
        self._flags = step.flags
        for op in step.trace.ops if step.trace else ():
            if op.outputs or op.name in ("item", "float"):
                self._cut_off.update(weight for weight in op.weights if weight.grad is None)

    def judge(self, steps: int) -> Iterator[Finding]:
        root, before, now = self._root, self._before, _checksums(self._optimizers)
        tracked = [p for p in before if p in now]
        states = {p: state for each in self._optimizers for p, state in each.state.items()}
        idle: set[Tensor] = {
            p for p in tracked if now[p] == before[p] or _only_decayed(states.get(p, {}))
        }
        if not idle:
            return
        if len(idle) == len(tracked):
            message = f"no weight has learned anything in {steps} steps."
            fix = "check the learning rate, the loss, and that optimizer.step() is called"
            yield finding(_CHECK, "warning", "", message, fix)
            return
        total = sum(p.numel() for p in tracked)
        self._learning = {
            _shapes(m) for m in root.modules() if not idle.intersection(m.parameters())
        }
        for name, weights, author in self._idle_parts(root, "", root, idle):
            fraction = sum(p.numel() for p in weights) / total
            message = (
                f"it is in the optimizer, but has learned nothing in {steps} steps "
                f"({fraction:.0%} of the trainable values)."
            )
            matters = fraction >= SMALL_PART or self._cut_off.issuperset(weights)
            if library_of(type(author)) not in (None, "torch"):
                matters = False  # a library carries layers for options that are not in use
            severity: Severity = "warning" if matters else "note"
            yield finding(_CHECK, severity, plain_name(name), message, _FIX)

    def _idle_parts(
        self, module: nn.Module, path: str, author: nn.Module, idle: set[Tensor]
    ) -> Iterator[tuple[str, list[Tensor], nn.Module]]:
        """The largest parts that are wholly idle, each with the module whose code should use it."""
        for name, parameter in module.named_parameters(recurse=False) if module is author else ():
            if parameter in idle:
                yield f"{path}.{name}", [parameter], author
        in_a_row = isinstance(module, nn.Sequential | nn.ModuleList)
        for name, child in module.named_children():
            weights: list[Tensor] = [p for p in child.parameters() if p.requires_grad]
            is_teacher = not self._flags.get(id(child), child.training)
            if is_teacher or not idle.intersection(weights):
                continue
            twin = next(child.children(), None) is not None and _shapes(child) in self._learning
            if idle.issuperset(weights):
                # Spare a target network: it has a learning twin, and is in no Sequential or list.
                if not (twin and not in_a_row and self._cut_off.intersection(weights)):
                    yield f"{path}.{name}", weights, author
            elif not twin:  # a partly idle twin is a stack's last block, with unused outputs
                inner = author if library_of(type(child)) == "torch" else child
                yield from self._idle_parts(child, f"{path}.{name}", inner, idle)


def _checksums(optimizers: list[Optimizer]) -> dict[Tensor, int]:
    """A number for each trainable parameter, which changes with any of its values."""
    held = [p for p in parameters_of(optimizers) if is_trainable(p) and p.is_floating_point()]
    return {p: int(_bits(local_shard(p))) for p in held if local_shard(p).numel()}


def _bits(local: Tensor) -> Tensor:
    kind = torch.int16 if local.element_size() == 2 else torch.int32
    bits = local.detach().reshape(-1).view(kind)
    # Not a plain sum, in which two classes' equal and opposite updates would cancel.
    return (bits * (bits | 1)).sum(dtype=torch.int32)


def _only_decayed(state: dict[str, Tensor]) -> bool:
    """Whether every gradient was zero, as Adam's second moment shows."""
    return type(state.get("exp_avg_sq")) is Tensor and not state["exp_avg_sq"].any()


def _shapes(module: nn.Module) -> tuple[torch.Size, ...]:
    return tuple(p.shape for p in module.parameters() if not is_lazy(p))
