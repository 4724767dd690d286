"""Each use of dropout and of batch statistics in one step."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from heldout_callbacks.observe.loaders import same_randomness
from heldout_callbacks.observe.sources import is_stock
from heldout_callbacks.observe.tensors import has_weights
from heldout_callbacks.observe.trace import DROPOUTS, Op, Trace

_FOLLOW_MODE = "pass training=self.training"


@dataclass
class Use:
    """One call of dropout or BatchNorm. It is `active` if it drops, or uses batch statistics."""

    kind: Literal["dropout", "batchnorm"]
    module: nn.Module  # the innermost one that is a part of the model
    active: bool
    rate: float | None = None
    op: Op | None = None  # None if only the layer's mode was seen
    number: int = 0  # among the uses in one call of the module
    in_train_mode: bool = False  # `module.training` at the time
    remedy: str = _FOLLOW_MODE

    @property
    def site(self) -> tuple[str, int, int]:
        """A key that is the same for this use in every step."""
        return self.kind, id(self.module), self.number

    @property
    def at(self) -> str:
        return self.op.at if self.op else ""

    @property
    def after_trainable(self) -> bool:
        """Whether gradients were seen to flow through it."""
        return self.op is not None and self.op.inputs[0].requires_grad

    @property
    def feeds(self) -> nn.Parameter | None:
        """The trainable weight that takes its output."""
        users = self.op.outputs[0].users if self.op and self.op.outputs else []
        return next((w for user in users for w in user.weights if w.requires_grad), None)

    @property
    def in_other_model(self) -> bool:
        """Whether it ran in a network that is no part of the model, such as a throwaway copy."""
        running = self.op.modules if self.op else ()
        return self.module not in running and any(map(has_weights, running))


def traced_uses(trace: Trace) -> Iterator[Use]:
    """The uses among a step's operations, one for each time that they ran."""
    counts: Counter[tuple[int, int]] = Counter()
    for op in trace.ops:
        use = _use_by(op)
        if use is None:
            continue
        counts[id(op.layer), op.visit] += 1
        use.op, use.number, use.in_train_mode = op, counts[id(op.layer), op.visit], op.in_train_mode
        if use.in_other_model:
            use.in_train_mode = op.modules[0].training
        elif op.modules and op.modules[-1] is not op.layer:
            use.remedy = "make the layer once, in __init__, as an attribute or in an nn.ModuleList"
        elif use.active:  # a method other than forward runs unseen, and may be any inner module's
            use.in_train_mode |= any(
                inner.training for inner in op.layer.modules() if inner is not op.layer
            )
        yield use


def _use_by(op: Op) -> Use | None:
    if op.name == "batch_norm":
        running_mean = op.argument(1 if "training" in op.kwargs else 3, "running_mean")
        if running_mean is None and op.inputs[0].shape[0] == 1:
            return None  # a reshaping trick that standardizes weights, or each row by itself
        return Use("batchnorm", op.layer, bool(op.argument(5, "training")))
    remedy = _FOLLOW_MODE
    if op.name in DROPOUTS:
        rate, active = op.argument(1, "p"), op.argument(2, "training", "train")
    elif op.name == "scaled_dot_product_attention":
        rate, active = op.argument(4, "dropout_p", default=0.0), True
        remedy = "pass dropout_p=p if self.training else 0.0"
    elif op.name == "multi_head_attention_forward":
        rate, active = op.argument(10, "dropout_p"), op.argument(13, "training", default=True)
    elif op.name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        # (..., layers, dropout, train, ...); a packed sequence shifts them by one.
        first = next(i for i, value in enumerate(op.args) if type(value) is int)
        layers, rate, active = op.args[first : first + 3]
        if layers == 1:  # it drops between layers only
            return None
    elif op.name == "rrelu" and op.argument(3, "training"):
        rate, active = None, True
    else:
        return None
    rate = float(rate) if isinstance(rate, int | float | np.number) else None
    return Use("dropout", op.layer, bool(active) and rate != 0, rate, remedy=remedy)


def declared_uses(root: nn.Module, flags: dict[int, bool]) -> Iterator[Use]:
    """The uses that the layers' modes imply. `flags` holds each layer's `training`, by `id`."""
    for module in root.modules():
        flag = flags.get(id(module), module.training)
        if isinstance(module, _BatchNorm):
            yield Use("batchnorm", module, flag or module.running_mean is None, in_train_mode=flag)
        elif _declared_rate(module):
            yield Use("dropout", module, flag, _declared_rate(module), in_train_mode=flag)


def _declared_rate(module: nn.Module) -> float | None:
    if isinstance(module, _DropoutNd):
        return module.p
    if isinstance(module, nn.MultiheadAttention):
        return module.dropout
    if isinstance(module, nn.RNNBase) and module.num_layers > 1:
        return module.dropout
    return None


def training_uses(root: nn.Module, flags: dict[int, bool], trace: Trace | None) -> list[Use]:
    """The distinct uses of a training step, with those that the trace cannot show."""
    if trace is None:
        return list(declared_uses(root, flags))
    traced = [use for use in traced_uses(trace) if not use.in_other_model]
    uses = list({(use.site, use.active): use for use in reversed(traced)}.values())[::-1]
    heard = {id(use.module) for use in uses if use.rate != 0}
    for use in declared_uses(root, flags):
        # Any other layer of torch's own was not used at all, if it is not in the trace.
        hidden = isinstance(use.module, nn.SyncBatchNorm | nn.MultiheadAttention)
        if id(use.module) not in heard and (hidden or not is_stock(use.module)):
            uses.append(use)
    for layer, given in trace.idle_layers.items():
        is_trained = id(layer) in flags and given.requires_grad
        if is_trained and _is_random_in_training(layer, given.shape):
            uses.append(Use("dropout", layer, active=False))
    return uses


def _is_random_in_training(layer: nn.Module, shape: tuple[int, ...]) -> bool:
    """Whether a stateless layer, such as stochastic depth, is random in train mode and only so."""
    if is_stock(layer) or next(layer.children(), None) is not None or layer.state_dict():
        return False
    settings = (value for name, value in vars(layer).items() if not name.startswith("_"))
    if not all(np.isscalar(value) or value is None or callable(value) for value in settings):
        return False
    twin, varies = copy.copy(layer), []
    with contextlib.suppress(Exception), same_randomness(), torch.no_grad():
        for mode in (False, True):
            twin.training = mode
            first, second = (twin.forward(torch.ones(32, *shape[1:])) for _ in range(2))
            varies.append(not first.equal(second))
    return varies == [False, True]
