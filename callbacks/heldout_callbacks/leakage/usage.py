"""How a step uses its batch: a row that two loaders share need not be what either step scores."""

import math
from dataclasses import dataclass, field
from typing import Any

from heldout_callbacks.observe.trace import COPIES, UNNAMED, Op, Trace, Value

_CUTS = {"narrow", "unfold", "gather", "index_select", "masked_select", "split", "take_along_dim"}
# Two batches of one split lie within these of each other: in standard deviations, and as a factor.
SAME_MEAN, SAME_SPREAD = 0.3, 1.4


@dataclass
class Usage:
    """What one step did with each field of its batch."""

    used: set[str] = field(default_factory=set)  # were combined with weights or a prediction
    inputs: set[str] = field(default_factory=set)  # went into a layer with weights
    targets: set[str] = field(default_factory=set)  # went into a loss function
    classes: set[str] = field(default_factory=set)  # went into a loss as unaltered class labels
    subtracted: set[str] = field(default_factory=set)  # from a prediction, in a hand-written loss
    cuts: set[tuple[Any, ...]] = field(default_factory=set)  # how the step slices or masks rows
    # Each field's mean and standard deviation as it reaches its first layer with weights.
    scales: dict[str, tuple[float, float]] = field(default_factory=dict)

    def cuts_otherwise(self, other: "Usage") -> bool:
        """Whether this step cuts or masks its rows in a way that the other one does not."""
        return bool(self.cuts - other.cuts)

    def brings_to_scale_of(self, other: "Usage", name: str) -> bool:
        """Whether a field has one scale in both steps by the time that it reaches any weight."""
        if name not in self.scales or name not in other.scales:
            return False
        (mean, std), (other_mean, other_std) = self.scales[name], other.scales[name]
        same_spread = other_std / SAME_SPREAD < std < other_std * SAME_SPREAD
        return same_spread and abs(mean - other_mean) < SAME_MEAN * other_std


def usage_of(trace: Trace) -> Usage:
    usage = Usage()
    for op in trace.ops:
        given = [value for value in op.inputs if value.given and UNNAMED not in value.fields]
        if not given or op.name in COPIES:
            continue
        if op.inputs[0] is given[0] and _cut(op):
            usage.cuts.add((given[0].fields, op.name, _cut(op)))
        if any(value.predicted for value in op.inputs):
            for value in given:
                _add_use(usage, op, value)
    return usage


def _add_use(usage: Usage, op: Op, value: Value) -> None:
    fields = value.fields
    usage.used |= fields
    if op.is_loss:
        usage.targets |= fields
        # A few-shot episode numbers its classes anew.
        as_they_came = value.origin(COPIES | {"getitem"}).maker is None
        if as_they_came and ("cross_entropy" in op.name or op.name == "nll_loss"):
            usage.classes |= fields
    elif op.name in ("sub", "rsub"):
        usage.subtracted |= fields
    elif op.weights:
        if op.sample is not None and op.sample.is_floating_point() and len(op.sample):
            scale = float(op.sample.float().mean()), float(op.sample.float().std(correction=0))
            usage.scales |= dict.fromkeys(fields - usage.inputs, scale)
        usage.inputs |= fields
    elif op.name in ("mul", "masked_fill", "where", "getitem") and len(value.shape) > 1:
        usage.cuts.add((fields, "mask"))


def _cut(op: Op) -> str:
    """The arguments of an operation that picks a part of a batch, or "" for any other."""
    if op.name in _CUTS:
        picks = (*op.args[1:], *op.kwargs.values())
    elif op.name == "getitem" and op.outputs:
        picks = op.args[1] if isinstance(op.args[1], tuple) else (op.args[1],)
        # Picking one row, perhaps to display it, is no cut. Nor is a new order or a new axis.
        whole = math.prod(op.outputs[0].shape) == math.prod(op.inputs[0].shape)
        if not picks or type(picks[0]) is int or whole:
            return ""
    else:
        return ""
    return repr([sorted(x.fields) or id(x) if isinstance(x, Value) else x for x in picks])
