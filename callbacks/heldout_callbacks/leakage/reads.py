"""How a step uses its batch: a row that two loaders share need not be what either step scores."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from heldout_callbacks.observe.batches import as_array, leaves
from heldout_callbacks.observe.tracing import COPIES, Call, Listener

_CUTS = {"narrow", "unfold", "gather", "index_select", "masked_select", "split", "take_along_dim"}
_MOVES = _CUTS | {"getitem", "view", "reshape", "squeeze", "unsqueeze", "flatten", "permute"}
_MOVES |= {"transpose", "chunk", "select"}
_KEEPS = COPIES | {"abs", "square", "pow", "sub", "rsub", "div", "truediv", "add", "mul"}
_MOST_VALUES = 2**20  # of a field whose positions are followed


class Scored(NamedTuple):
    """The values of one field that went into a loss."""

    positions: np.ndarray  # in the flattened field
    values: np.ndarray  # the whole field


@dataclass
class Usage:
    """What one step did with each field of its batch."""

    used: set[str] = field(default_factory=set)  # met the weights or a prediction
    inputs: set[str] = field(default_factory=set)  # went into weights
    targets: set[str] = field(default_factory=set)  # went into a loss function
    classes: set[str] = field(default_factory=set)  # as classes
    subtracted: set[str] = field(default_factory=set)  # from a prediction, as in a loss by hand
    cuts: set[tuple[Any, ...]] = field(default_factory=set)  # how it picks parts out of rows
    scales: dict[str, tuple[float, float]] = field(default_factory=dict)  # at the first weights
    scored: dict[str, Scored] = field(default_factory=dict)

    def cuts_otherwise(self, other: "Usage | None") -> bool:
        """Whether this step cuts or masks its rows in a way that the other one does not."""
        return bool(self.cuts - (other.cuts if other else set()))

    def brings_to_scale_of(self, other: "Usage", name: str) -> bool:
        """Whether a field has one scale in both steps by the time that it reaches any weight."""
        if name not in self.scales or name not in other.scales:
            return False
        (mean, std), (other_mean, other_std) = self.scales[name], other.scales[name]
        return abs(mean - other_mean) < 0.3 * other_std and 0.7 * other_std < std < 1.4 * other_std

    def fraction_scored_by(self, other: "Usage", same_rows: bool) -> float:
        """The fraction of this step's targets that the other step's loss takes too.

        Two batches are compared if they are equal, or with `same_rows` by the places in a row.
        """
        for name in self.scored.keys() & other.scored.keys():
            (ours, values), (theirs, more) = self.scored[name], other.scored[name]
            if not np.array_equal(values, more, equal_nan=True):
                places = np.unique(ours % values[0].size)
                every_row_alike = len(places) * len(values) == len(ours)
                if not (same_rows and every_row_alike and values.shape[1:] == more.shape[1:]):
                    continue
                ours, theirs = places, theirs % values[0].size
            if len(ours):
                return float(np.isin(ours, theirs).mean())
        return 0.0


class Reads(Listener):
    def __init__(self, module: LightningModule, batch: Any) -> None:
        super().__init__(module)
        self.usage = Usage()
        self._fields = {
            name: part
            for name, part in leaves(batch, tensors_only=True)
            if part.ndim and 0 < part.numel() <= _MOST_VALUES and part.layout == torch.strided
        }
        # Beside each tensor that is made of one field's values: where in the field each lay.
        self._positions = WeakIdKeyDictionary()
        for name, part in self._fields.items():
            places = torch.arange(part.numel(), dtype=torch.int32, device=part.device)
            self._positions[part] = name, places.view(part.shape)

    def hear(self, call: Call) -> None:
        self._follow(call)
        usage, pairs = self.usage, zip(call.tensors, call.flows, strict=True)
        given = [(tensor, flow.fields) for tensor, flow in pairs if flow.given]
        if not given or call.name in COPIES:
            return
        if call.flows[0].given and (cut := _cut(call)):
            usage.cuts.add((call.flows[0].fields, call.name, cut))
        for tensor, fields in given if any(flow.predicted for flow in call.flows) else ():
            usage.used |= fields
            if call.is_loss:
                usage.targets |= fields
                if "cross_entropy" in call.name or call.name == "nll_loss":
                    usage.classes |= fields
            elif call.name in ("sub", "rsub"):
                usage.subtracted |= fields
            elif any(isinstance(other, nn.Parameter) for other in call.tensors):
                if fields - usage.inputs and tensor.is_floating_point() and not tensor.is_sparse:
                    values = tensor.detach().float()
                    scale = float(values.mean()), float(values.std(correction=0))
                    usage.scales |= dict.fromkeys(fields - usage.inputs, scale)
                usage.inputs |= fields
            elif call.name in ("mul", "masked_fill", "where", "getitem") and tensor.ndim > 1:
                usage.cuts.add((fields, "mask"))

    def _follow(self, call: Call) -> None:
        compares = call.is_loss or call.name in ("sub", "rsub")
        pairs = list(zip(call.tensors, call.flows, strict=True))
        predicted = [tensor for tensor, flow in pairs if flow.predicted]
        # A prediction takes on the positions of the target that it is compared with.
        sources = [t for t, flow in pairs if flow.given] if compares and predicted else call.tensors
        if not sources or not call.outputs or sources[0] not in self._positions:
            return
        (name, places), result = self._positions[sources[0]], call.outputs[0]
        if predicted and result.ndim == 0:
            if call.is_loss or call.name in ("mean", "sum"):
                if (
                    call.name in ("cross_entropy", "nll_loss")
                    and not sources[0].is_floating_point()
                ):
                    places = places[sources[0] != call.kwargs.get("ignore_index", -100)]
                scored = np.unique(as_array(places))
                self.usage.scored.setdefault(name, Scored(scored, as_array(self._fields[name])))
        elif (
            call.name in _MOVES
            and call.argument(0) is sources[0]
            and result.dtype == sources[0].dtype
        ):
            moved = call.function(places, *call.args[1:], **call.kwargs)
            parts = moved if isinstance(moved, tuple) else [moved]
            for output, part in zip(call.outputs, parts, strict=False):
                self._positions[output] = name, part
        elif result.shape == places.shape and (call.is_loss or call.name in _KEEPS):
            masks = call.name == "mul" and not all(bool(t.all()) for t in call.tensors[1:])
            if not masks:
                self._positions[result] = name, places


def _cut(call: Call) -> str:
    """The arguments of an operation that picks a part of a batch, or "" for any other."""
    if call.name in _CUTS:
        picks = (*call.args[1:], *call.kwargs.values())
    elif call.name == "getitem":
        picks = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
        # One row picked out, as to be shown, is no cut; nor is a new order or a new axis.
        if not picks or type(picks[0]) is int or call.result.numel() == call.tensors[0].numel():
            return ""
    else:
        return ""
    fields = {id(t): sorted(flow.fields) for t, flow in zip(call.tensors, call.flows, strict=True)}
    return repr([fields[id(x)] or id(x) if isinstance(x, Tensor) else x for x in picks])
