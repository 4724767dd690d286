"""The record of one step: its torch operations, and how each tensor came from the others."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from heldout_callbacks.observe.sources import Line

UNNAMED = "data"  # the field of a tensor that came from outside the step, but from no known batch
# Operations whose result holds the values of their first tensor, whatever others they take.
COPIES = {
    *("float", "double", "half", "long", "int", "to", "type", "type_as", "cpu", "cuda", "detach"),
    *("view", "view_as", "reshape", "squeeze", "unsqueeze", "flatten", "contiguous", "expand_as"),
    *("clone", "permute", "transpose", "data", "T", "tensor", "as_tensor"),
}
DROPOUTS = {
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "native_dropout", "alpha_dropout"),
    *("feature_dropout", "feature_alpha_dropout"),
}
DRAWS = {
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "random"),
    *("uniform", "normal", "bernoulli", "multinomial", "poisson", "exponential", "gumbel_softmax"),
}
CLASS_LOSSES = ("cross_entropy", "nll_loss")
_PAIRWISE = {"matmul", "mm", "bmm", "einsum", "cdist", "cosine_similarity", "linear", "addmm"}


@dataclass(eq=False, slots=True)
class Value:
    """What is known of a tensor. The tensor itself is not kept."""

    shape: tuple[int, ...]
    requires_grad: bool
    fields: frozenset[str] = frozenset()  # the parts of the batch that went into it
    predicted: bool = False  # whether weights went into it
    draw: "Op | None" = None  # the random draw that it comes from, if nothing else went into it
    parameter: nn.Parameter | None = None
    maker: "Op | None" = None
    users: "list[Op]" = field(default_factory=list)

    @property
    def given(self) -> bool:
        """Whether it comes from the data alone."""
        return bool(self.fields) and not self.predicted

    def origin(self, through: set[str]) -> "Value":
        """Follow first inputs back through the named operations, and return the value reached."""
        value = self
        while value.maker and value.maker.name in through and value.maker.inputs:
            value = value.maker.inputs[0]
        return value


@dataclass(eq=False, slots=True)
class Op:
    """One call of a torch function. Among its arguments, a `Value` stands for each tensor."""

    name: str  # without dunder or in-place underscores: `x *= y` and `x.mul_(y)` are both "mul"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Value]
    modules: tuple[nn.Module, ...]  # those whose forward was running, the innermost last
    layer: nn.Module  # the innermost of them that is a part of the model, or else the model
    visit: int  # the same for all operations in one call of `layer`
    in_train_mode: bool  # `layer.training` at the time
    line: Line | None
    outputs: list[Value] = field(default_factory=list)
    # Values of one input: dropout's input, an embedding's ids or a classification loss's targets.
    # Otherwise the noise, where noise is applied to data, or the data, where weights are.
    sample: Tensor | None = None
    result: float | None = None  # of a loss, or of a mean to one number
    writes_weights: bool = False  # whether it changed a parameter in place
    tiled: bool = False  # whether dropout's input held several copies of the batch

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        """An argument, whether it was passed by position or under one of the names."""
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    @property
    def is_loss(self) -> bool:
        return self.name.endswith("_loss") or "cross_entropy" in self.name or self.name == "kl_div"

    @property
    def weights(self) -> list[nn.Parameter]:
        return [value.parameter for value in self.inputs if value.parameter is not None]

    @property
    def at(self) -> str:
        """The end of a finding's fix, which says where in the code this operation is."""
        return f" ({self.line})" if self.line else ""


@dataclass(eq=False)
class Forward:
    """An outermost call of a module, with all that it takes to make that call again."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    flags: dict[int, bool]  # each layer's mode at the time, by `id`
    autocast: torch.dtype | None
    ops: list[Op]


@dataclass(eq=False)
class Trace:
    ops: list[Op] = field(default_factory=list)
    forwards: list[Forward] = field(default_factory=list)
    # The input of each layer that was called in eval mode with one tensor.
    idle_layers: dict[nn.Module, Value] = field(default_factory=dict)
    # For each BatchNorm layer in train mode and each of its calls: the mean and the variance of
    # its first channels in the batch, then the same as the layer has them stored.
    batch_statistics: dict[nn.Module, list[Tensor]] = field(default_factory=dict)
    # For each layer whose forward changed stored buffers: a sample of each from before.
    changed_buffers: dict[nn.Module, dict[str, Tensor]] = field(default_factory=dict)
    cut_short: bool = False

    @property
    def differentiates(self) -> bool:
        return any(op.name in ("backward", "grad") for op in self.ops)

    @property
    def compares_rows(self) -> bool:
        """Whether outputs meet one another after the last layer, as in a contrastive loss."""
        for op in reversed(self.ops):
            if any(weight.ndim > 1 for weight in op.weights):
                return False
            if op.name in _PAIRWISE and sum(value.predicted for value in op.inputs) > 1:
                return True
        return False
