"""Weight decay that was asked for, and reaches no parameter."""

import inspect
from collections.abc import Sequence
from numbers import Real

from torch import nn
from torch.optim import Optimizer

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding
from heldout_callbacks.observe.tensors import is_trainable, parameters_of
from heldout_callbacks.observe.trace import Trace

_SHRINKING = {"pow", "square", "norm", "linalg_norm", "linalg_vector_norm", "mul", "rmul", "dot"}


def has_penalty(trace: Trace) -> bool:
    """Whether a step squares or scales a weight, as a hand-written penalty or decay does."""
    for op in trace.ops:
        weights_only = bool(op.inputs) and all(v.predicted and not v.fields for v in op.inputs)
        if weights_only and (op.name in _SHRINKING or op.name == "foreach_mul"):
            return True
        if "alpha" in op.kwargs and op.weights:
            return True
    return False


def decays(optimizers: Sequence[Optimizer]) -> bool:
    """Whether any trainable parameter is in a group with a nonzero `weight_decay` or `wd`."""
    return any(
        (group.get("weight_decay") or ("wd" in optimizer.defaults and group["wd"]))
        and any(parameter.requires_grad for parameter in group["params"])
        for optimizer in optimizers
        for group in optimizer.param_groups
    )


def decay_setting(module: nn.Module) -> tuple[str, float] | None:
    """The name and value of the module's weight decay hyperparameter or attribute, if above 0."""
    for name in ("weight_decay", "wd"):
        value = getattr(module, "hparams", {}).get(name, vars(module).get(name))
        if isinstance(value, Real) and float(value) > 0:
            return name, float(value)
    return None


def not_applied(
    optimizers: Sequence[Optimizer], setting: tuple[str, float] | None
) -> Finding | None:
    """For a run in which no parameter was decayed, return a finding if some were meant to be.

    `setting` is the module's `decay_setting`, if its step was seen to add no penalty.
    """
    if not any(is_trainable(p) and p.ndim > 1 for p in parameters_of(optimizers)):
        return None  # only biases and normalization scales are trained
    for optimizer in optimizers:
        name, given = type(optimizer).__name__, optimizer.defaults.get("weight_decay")
        usual = inspect.signature(type(optimizer)).parameters.get("weight_decay")
        decay = max((g.get("weight_decay") or 0 for g in optimizer.param_groups), default=0)
        if decay:
            message = f"the group with weight_decay={decay:g} holds no trainable parameter"
            return _finding(name, message, "build the groups with decay_groups(model, ...)")
        if given and usual and given != usual.default:
            message = f"{name} was given weight_decay={given:g}, but every group sets it to 0"
            return _finding(name, message, "set it in the group of the weights")
    if setting:
        message = (
            f"the module has {setting[0]}={setting[1]:g}, but no optimizer has a decay and the "
            "step adds no penalty"
        )
        return _finding(setting[0], message, "pass it to the optimizer")
    return None


def _finding(where: str, message: str, fix: str) -> Finding:
    message += ", so nothing is decayed."
    return finding("decay-not-applied", "warning", where, message, fix)
