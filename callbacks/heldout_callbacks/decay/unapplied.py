"""Weight decay that was asked for, and reaches no parameter."""

import inspect
from collections.abc import Sequence
from numbers import Real

from lightning.pytorch import LightningModule
from torch import nn
from torch.optim import Optimizer

from heldout_callbacks.findings import Finding
from heldout_callbacks.observe.tracing import Call, Listener

_SHRINKING = {"pow", "square", "norm", "linalg_norm", "linalg_vector_norm", "mul", "rmul", "dot"}


class Penalties(Listener):
    """Hears whether a step squares or scales a weight, as a hand-written penalty or decay does."""

    def __init__(self, module: LightningModule) -> None:
        super().__init__(module, hooks=None)
        self.found = False

    def hear(self, call: Call) -> None:
        weights_only = all(flow.predicted and not flow.fields for flow in call.flows)
        shrinks = call.name in _SHRINKING or call.name == "foreach_mul"
        self.found |= bool(call.flows) and weights_only and shrinks
        self.found |= "alpha" in call.kwargs and isinstance(call.argument(1), nn.Parameter)


def decays(optimizers: Sequence[Optimizer]) -> bool:
    """Whether any trainable parameter is decayed, under the usual key or an optimizer's own."""
    return any(
        (group.get("weight_decay") or ("wd" in optimizer.defaults and group["wd"]))
        and any(parameter.requires_grad for parameter in group["params"])
        for optimizer in optimizers
        for group in optimizer.param_groups
    )


def decay_setting(module: LightningModule) -> tuple[str, float] | None:
    """The name and value of the module's hyperparameter or attribute for it, if above zero."""
    for name in ("weight_decay", "wd"):
        value = module.hparams.get(name, vars(module).get(name))
        if isinstance(value, Real) and float(value) > 0:
            return name, float(value)
    return None


def not_applied(optimizers: Sequence[Optimizer], penalties: Penalties | None) -> Finding | None:
    """For a run in which no parameter was decayed: the sign that some were meant to be."""
    held = (p for each in optimizers for group in each.param_groups for p in group["params"])
    if not any(p.requires_grad and not nn.parameter.is_lazy(p) and p.ndim > 1 for p in held):
        return None  # only biases and gains are trained
    for optimizer in optimizers:
        name, given = type(optimizer).__name__, optimizer.defaults.get("weight_decay")
        usual = inspect.signature(type(optimizer)).parameters.get("weight_decay")
        if decay := max((g.get("weight_decay") or 0 for g in optimizer.param_groups), default=0):
            message = f"the group with weight_decay={decay:g} holds no trainable parameter"
            return _finding(name, message, "build the groups with decay_groups(self, ...)")
        if given and usual and given != usual.default:
            message = f"{name} was given weight_decay={given:g}, but every group sets it to 0"
            return _finding(name, message, "set it in the group of the weights")
    setting = penalties and decay_setting(penalties.module)
    if penalties and setting and penalties.calls and not penalties.found:
        message = (
            f"the module has {setting[0]}={setting[1]:g}, but no optimizer has a decay and the "
            "step adds no penalty"
        )
        return _finding(setting[0], message, "pass it to the optimizer")
    return None


def _finding(where: str, message: str, fix: str) -> Finding:
    message += ", so nothing is decayed."
    return Finding("decay-not-applied", "decay", "warning", where, message, fix)
