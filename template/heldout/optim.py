"""AdamW or SGD, its schedule, and three regularizers that are not the same thing."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from heldout.config.schema import OptimizerSettings
from heldout.errors import UserError
from heldout_callbacks import decay_groups


class SGDW(torch.optim.SGD):
    """SGD with decoupled decay. torch's own feeds the decay to the momentum, which is L2."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        decays = [group["weight_decay"] for group in self.param_groups]
        for group, decay in zip(self.param_groups, decays, strict=True):
            if decay and (weights := _stepped(group["params"])):
                with torch.no_grad():
                    torch._foreach_mul_(weights, 1 - group["lr"] * decay)
            group["weight_decay"] = 0.0
        with torch.no_grad():
            inspect.unwrap(torch.optim.SGD.step)(self)  # its wrapper would run the hooks again
        for group, decay in zip(self.param_groups, decays, strict=True):
            group["weight_decay"] = decay
        return loss


class Optimization:
    """Weight decay, L2 and L1 all act on the same parameters: those that are not exempt."""

    def __init__(self, module: nn.Module, settings: OptimizerSettings, fused: bool = True) -> None:
        self.settings = settings
        try:
            groups = decay_groups(module, 1.0, exempt=settings.exempt)
        except ValueError as error:
            raise UserError(f"optimizer.exempt: {error}") from None
        self.penalized = [p for group in groups if group["weight_decay"] for p in group["params"]]
        for group in groups:
            group["weight_decay"] *= settings.weight_decay
        lr, momentum = settings.lr, settings.momentum
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.AdamW(groups, lr, betas=(momentum, 0.999), fused=fused)
            if settings.name == "adamw"
            else SGDW(groups, lr, momentum=momentum, fused=fused)
        )
        if settings.l1:
            self.optimizer.register_step_post_hook(lambda *_: self._shrink())

    def before_step(self, step: int, steps: float) -> None:
        """Set the learning rate, and add the gradient of the L2 penalty."""
        factor = self._schedule(step, steps)
        for group in self.optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
        if self.settings.l2 and (weights := _stepped(self.penalized)):
            with torch.no_grad():
                gradients: list[Any] = [weight.grad for weight in weights]
                torch._foreach_add_(gradients, weights, alpha=self.settings.l2)

    @torch.no_grad()
    def penalty(self) -> float:
        l1, l2 = self.settings.l1, self.settings.l2
        if not (l1 or l2):
            return 0.0
        terms = [l2 / 2 * w.square().sum() + l1 * w.abs().sum() for w in self.penalized]
        # Under FSDP each term is only this process's part of the sum.
        return sum(float(t.full_tensor() if hasattr(t, "full_tensor") else t) for t in terms)

    def _schedule(self, step: int, steps: float) -> float:
        if not 0 < steps < math.inf:  # an endless run has no end to aim at
            return 1.0
        warmup = math.floor(self.settings.warmup * steps)
        if step < warmup:
            return (step + 1) / (warmup + 1)
        done = min((step - warmup) / (steps - warmup), 1.0)
        shapes = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return shapes[self.settings.schedule]

    @torch.no_grad()
    def _shrink(self) -> None:
        """L1 as a proximal step: move each weight towards zero, and stop at exactly zero.

        The move is l1 times the distance that a steady gradient of 1 would move that weight.
        Any other size would minimize some other penalty.
        """
        penalized = set(self.penalized)
        for group in self.optimizer.param_groups:
            for weight in _stepped([p for p in group["params"] if p in penalized]):
                if self.settings.name == "sgd":
                    reach = group["lr"] / (1 - group["momentum"])
                else:
                    state = self.optimizer.state[weight]
                    variance = state["exp_avg_sq"] / (1 - group["betas"][1] ** state["step"])
                    reach = group["lr"] / (variance.sqrt() + group["eps"])
                limit = self.settings.l1 * reach
                weight -= weight.clamp(-limit, limit)


def _stepped(parameters: list[Any]) -> list[Tensor]:
    return [parameter for parameter in parameters if parameter.grad is not None]
