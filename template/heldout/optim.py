"""The optimizers, the learning-rate schedule, and decoupled weight decay, L2 and L1."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from heldout.config.schema import OptimizerSettings
from heldout.data.transfer import sharded_like
from heldout.errors import UserError
from heldout_callbacks import decay_groups
from heldout_callbacks.observe.tensors import whole

UPDATE_RMS = 0.2  # the usual size of an AdamW update, at a rate of 1
SECOND_BETA = 0.999  # torch's default
# The quintic iteration of Jordan et al. (2024), who take five steps; fewer cost less.
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 3


def build_optimizer(module: LightningModule, settings: OptimizerSettings, lr: float) -> Optimizer:
    """AdamW, Muon or SGD. Weight decay, L2 and L1 all act on the parameters not exempt.

    Args:
        module: Attached to its Trainer.
        settings: The recipe's `optimizer.*` keys.
        lr: The peak learning rate.

    Example:
        >>> optimizer = build_optimizer(self, self.settings, self.lr)
    """
    try:
        groups = decay_groups(module, 1.0, exempt=settings.exempt)
    except ValueError as error:
        raise UserError(f"optimizer.exempt: {error}") from None
    penalized = [p for group in groups if group["weight_decay"] for p in group["params"]]
    for group in groups:
        group["weight_decay"] *= settings.weight_decay
    if settings.name != "sgd":
        groups = _with_own_rates(groups, module, lr)
    kernel: dict[str, Any] = {"fused": True} if _can_fuse(module, settings) else {"foreach": True}
    betas = (settings.momentum, SECOND_BETA)
    optimizer: Any
    if settings.name == "sgd":
        optimizer = SGDW(groups, lr, momentum=settings.momentum, **kernel)
    elif settings.name == "muon":
        # bf16 is enough, but many times slower where the hardware lacks it.
        optimizer = Muon(groups, lr, bf16="bf16" in module.trainer.precision, betas=betas, **kernel)
    else:
        optimizer = torch.optim.AdamW(groups, lr, betas=betas, **kernel)
    optimizer.penalty = Penalty(optimizer, penalized, settings.l1, settings.l2)
    return optimizer


def _can_fuse(module: LightningModule, settings: OptimizerSettings) -> bool:
    """Whether torch's fused kernel, which is the fastest, gives the right update in this run."""
    precision, clips = module.trainer.precision, module.trainer.gradient_clip_val
    if precision == "16-mixed" or (clips and "mixed" in precision):
        return False  # it unscales the gradients itself, too late for clipping and for L2
    is_sharded = any(hasattr(weight, "device_mesh") for weight in module.parameters())
    return not (is_sharded and settings.name == "sgd")  # no fused SGD for sharded weights


def _with_own_rates(groups: list[Any], module: nn.Module, lr: float) -> list[Any]:
    """Split the groups to apply each submodule's `lr_multiplier`, keeping lr * decay the same."""
    factors: dict[Tensor, Any] = {}
    for part in module.modules():
        if hasattr(part, "lr_multiplier"):
            factors |= dict.fromkeys(part.parameters(), part.lr_multiplier)
    divided = []
    for factor in dict.fromkeys([1, *factors.values()]):
        for group in groups:
            weights = [weight for weight in group["params"] if factors.get(weight, 1) == factor]
            decay = group["weight_decay"] / (factor or 1)
            if weights:
                divided.append(
                    {**group, "params": weights, "lr": lr * factor, "weight_decay": decay}
                )
    return divided


def build_scheduler(optimizer: Optimizer, settings: OptimizerSettings, steps: float) -> LambdaLR:
    """A linear warm-up, then `settings.schedule` until the last step. Step it after every update.

    Args:
        optimizer: Any optimizer.
        settings: Gives `warmup` and `schedule`.
        steps: The number of updates in the whole run.

    Example:
        >>> build_scheduler(optimizer, self.settings, self.trainer.estimated_stepping_batches)
    """
    share, schedule = settings.warmup, settings.schedule

    def factor(step: int) -> float:
        if not 0 < steps < math.inf:  # an endless run has no end to aim at
            return 1.0
        warmup = math.floor(share * steps)
        if step < warmup:
            return (step + 1) / (warmup + 1)
        done = min((step - warmup) / (steps - warmup), 1.0)
        shapes = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return shapes[schedule]

    return LambdaLR(optimizer, factor)


class SGDW(torch.optim.SGD):
    """SGD with decoupled decay. torch's own feeds the decay to the momentum, which is L2."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        decays = [group["weight_decay"] for group in self.param_groups]
        for group, decay in zip(self.param_groups, decays, strict=True):
            weights = _stepped(group["params"])
            if decay and weights:
                with torch.no_grad():
                    torch._foreach_mul_(weights, 1 - group["lr"] * decay)
            group["weight_decay"] = 0.0
        with torch.no_grad():
            inspect.unwrap(torch.optim.SGD.step)(self)  # its wrapper would run the hooks again
        for group, decay in zip(self.param_groups, decays, strict=True):
            group["weight_decay"] = decay
        return loss


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al. 2024) for the kernels of 2-D convolutions, and AdamW for the rest.

    A kernel's update is its Nesterov momentum, made nearly orthogonal and then scaled to the size
    of an AdamW update (Liu et al. 2025). So one `lr` and one decoupled decay serve both.

    Args:
        groups: Parameter groups. Each one's kernels move to a copy of it, marked `muon`.
        lr: The learning rate.
        bf16: Whether to orthogonalize in bfloat16.
        options: AdamW's. The first of `betas` is the kernels' momentum too.

    Example:
        >>> Muon(decay_groups(net, 0.1), lr=0.01)
    """

    def __init__(self, groups: list[Any], lr: float, bf16: bool = False, **options: Any) -> None:
        parted = []
        for group in groups:
            for muon in (False, True):
                weights = [weight for weight in group["params"] if _is_kernel(weight) == muon]
                if weights:
                    parted.append(group | {"params": weights, "muon": muon})
        super().__init__(parted, lr, **options)
        self.bf16 = bf16

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            with torch.no_grad():
                inspect.unwrap(torch.optim.AdamW.step)(self)
                for group in groups:
                    if not group.get("muon"):
                        continue
                    for weight in _stepped(group["params"]):
                        self._step_kernel(weight, group)
        finally:
            self.param_groups = groups
        return loss

    def _step_kernel(self, weight: Any, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros(())  # AdamW loads no state that lacks one
            state["momentum_buffer"] = torch.zeros_like(weight)
        state["step"] += 1
        beta, lr = group["betas"][0], group["lr"]
        momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - beta)
        update = whole(weight.grad.lerp(momentum, beta)).flatten(1)
        size = UPDATE_RMS * max(update.shape) ** 0.5
        update = _orthogonalized(update.bfloat16() if self.bf16 else update).reshape(weight.shape)
        weight.mul_(1 - lr * group["weight_decay"])
        weight.sub_(sharded_like(weight, update.to(weight.dtype)), alpha=lr * size)


def _is_kernel(weight: Tensor) -> bool:
    return weight.ndim == 4 and len(weight) > 1


def _orthogonalized(matrix: Tensor) -> Tensor:
    """A few Newton-Schulz steps, which bring all but the smallest singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    a, b, c = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Penalty:
    """Adds l2 * w² / 2 + l1 * |w| to what an optimizer minimizes, and never to the loss."""

    def __init__(self, optimizer: Optimizer, weights: list[Tensor], l1: float, l2: float) -> None:
        self.weights, self.l1, self.l2 = weights, l1, l2
        if l2:
            optimizer.register_step_pre_hook(self._add_l2)
        if l1:
            optimizer.register_step_post_hook(self._shrink)

    @torch.no_grad()
    def value(self) -> float:
        if not (self.l1 or self.l2):
            return 0.0
        terms = [self.l2 / 2 * w.square().sum() + self.l1 * w.abs().sum() for w in self.weights]
        # Under FSDP each term is only this process's part of the sum.
        return sum(float(whole(term)) for term in terms)

    def _add_l2(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        """Wrap the step's closure, which runs the backward pass, to add L2's gradient after it."""
        backward = kwargs.get("closure") or next(iter(args[1:]), None)

        def closure() -> Any:
            loss = backward() if backward else None
            weights = _stepped(self.weights)
            if weights:
                with torch.no_grad():
                    gradients: list[Any] = [weight.grad for weight in weights]
                    torch._foreach_add_(gradients, weights, alpha=self.l2)
            return loss

        return (optimizer,), {"closure": closure}

    @torch.no_grad()
    def _shrink(self, optimizer: Optimizer, *_: Any) -> None:
        """L1 as a proximal step: move each weight towards zero, and stop at exactly zero.

        The move is l1 times the distance that a steady gradient of 1 would move that weight.
        Any other size would minimize some other penalty.
        """
        penalized = set(self.weights)
        for group in optimizer.param_groups:
            for weight in _stepped([p for p in group["params"] if p in penalized]):
                state = optimizer.state[weight]
                if "exp_avg_sq" in state:
                    variance = state["exp_avg_sq"] / (1 - group["betas"][1] ** state["step"])
                    step_size = group["lr"] / (variance.sqrt() + group["eps"])
                elif group.get("muon"):  # on average over the kernel
                    rms = whole(state["momentum_buffer"]).square().mean().sqrt()
                    step_size = group["lr"] * UPDATE_RMS / (float(rms) + group["eps"])
                else:
                    step_size = group["lr"] / (1 - group["momentum"])
                limit = self.l1 * step_size
                weight -= weight.clamp(-limit, limit)


def _stepped(parameters: list[Any]) -> list[Tensor]:
    return [parameter for parameter in parameters if parameter.grad is not None]
