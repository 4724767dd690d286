"""Follows each value that one step logs back to the arithmetic that made it."""

import re
import sys
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import MeanMetric, Metric

from heldout_callbacks._internal.tracing import (
    MOST_CALLS,
    Call,
    Listener,
    batch_rows,
    batch_tensors,
)
from heldout_callbacks.selection import metric_names
from heldout_callbacks.selection.metric_names import Direction

_HOOKS = ("validation_step", "test_step", "on_validation_epoch_end")
_METRIC_LIBRARIES = ("torchmetrics.", "sklearn.metrics.", "scipy.stats.")
_LOSSES = {"cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"}
_COPIES = {
    *("float", "double", "half", "long", "int", "to", "type", "type_as", "cpu", "detach", "clone"),
    *("item", "view", "reshape", "squeeze", "unsqueeze", "flatten", "contiguous", "getitem"),
}
_CURVES = {"sqrt", "exp", "exp2", "log", "log2", "log10"}  # all rising
_WHOLE_SET = {"median", "corrcoef"}
_DIVISIONS = {"div", "truediv", "true_divide"}


@dataclass(frozen=True)
class Origin:
    label: str
    direction: Direction | None = None
    averages: bool | None = None  # whether the mean over batches is the value for the whole set
    from_library: bool = False

    def flipped(self) -> "Origin":
        turned: dict[Direction | None, Direction] = {"min": "max", "max": "min"}
        return replace(self, label=f"minus {self.label}", direction=turned.get(self.direction))


_RESIDUAL = Origin("a difference from the batch")


class Origins(Listener):
    def __init__(self, module: LightningModule, batch: Any = None) -> None:
        super().__init__(module, _HOOKS)
        self.logged: dict[str | int, Origin] = {}  # by name, or by the id of a MeanMetric
        self._rows = batch_rows(batch)
        self._tensors = WeakIdKeyDictionary()
        self._numbers: dict[float, Origin] = {}
        self._predicted = WeakIdKeyDictionary()  # depends on the weights
        self._given = WeakIdKeyDictionary(dict.fromkeys(batch_tensors(batch), True))

    def start(self, trainer: Trainer) -> bool:
        # Calls to `self.log` and into metric libraries are no torch operations: a profile
        # function sees them. There is one slot for it, which a profiler may hold.
        if sys.getprofile() is not None or not super().start(trainer):
            return False
        sys.setprofile(self._profile)
        return True

    def stop(self) -> None:
        if sys.getprofile() == self._profile:
            sys.setprofile(None)
        super().stop()

    def _profile(self, frame: FrameType, event: str, value: Any) -> None:
        try:
            if self.calls >= MOST_CALLS:
                sys.setprofile(None)
            elif event == "return" and isinstance(value, Tensor | float | tuple):
                if frame.f_globals.get("__name__", "").startswith(_METRIC_LIBRARIES):
                    self._returned(frame, value[0] if isinstance(value, tuple) and value else value)
            elif event == "call" and frame.f_code.co_name in ("log", "update"):
                given = frame.f_locals
                owner, origin = given.get("self"), self.of(given.get("value"))
                if origin and owner is self.module:
                    self.logged[given["name"]] = origin
                elif origin and isinstance(owner, MeanMetric):
                    self.logged[id(owner)] = origin
        except Exception as error:  # raised from here, it would surface in the user's step
            self.failure = error

    def _returned(self, frame: FrameType, value: Any) -> None:
        """Outer functions return last, so the one that the user called has the last word."""
        owner, name = frame.f_locals.get("self"), frame.f_code.co_name
        if isinstance(owner, Metric):
            if name not in ("forward", "wrapped_func"):
                return
            name, better = type(owner).__name__, metric_names.declared_direction(owner)
        elif name.startswith(("_", "<")) or owner is not None:
            return
        else:
            better = metric_names.direction(name)
        options = frame.f_locals if owner is None else vars(owner)
        origin = Origin(name, better, _averages(name, options), from_library=True)
        if better is not None or not origin.averages:
            with torch._C.DisableTorchFunction():
                self._tag(value, origin)

    def hear(self, call: Call) -> None:
        predicted = any(isinstance(t, nn.Parameter) or t in self._predicted for t in call.tensors)
        origin = self._derive(call)
        for output in call.result if isinstance(call.result, tuple) else (call.result,):
            self._tag(output, origin)
            if isinstance(output, Tensor) and predicted:
                self._predicted[output] = True
            elif isinstance(output, Tensor) and any(t in self._given for t in call.tensors):
                self._given[output] = True

    def _derive(self, call: Call) -> Origin | None:
        name, tensors = call.name, call.tensors
        if name in _LOSSES or name.endswith("_loss"):
            return Origin(name, "min", averages=True)
        if name in ("tensor", "as_tensor"):
            return self.of(call.argument(0))
        if not tensors:
            return None
        first = self._tensors.get(tensors[0])
        if name in _COPIES:
            return first
        if len(tensors) == 1:
            return self._transform(call, first)
        if len(tensors) > 2:
            return None
        second = self._tensors.get(tensors[1])
        if any(t in self._predicted for t in tensors) and any(t in self._given for t in tensors):
            if name in ("eq", "ne") and tensors[0].numel() == tensors[1].numel() > 1:
                hits = Origin("a share of correct predictions", "max")
                return hits if name == "eq" else Origin("a share of mistakes", "min")
            if name == "sub":
                return _RESIDUAL
        if name in _DIVISIONS and tensors[1] in self._predicted and tensors[1].numel() == 1:
            # Precision divides by a count of predictions; accuracy by the count of all rows.
            every_row = self._rows and round(float(tensors[1])) % self._rows == 0
            return None if every_row else Origin("a ratio of batch totals", averages=False)
        if name == "add" and first and second and first.direction == second.direction:
            return replace(first, averages=first.averages if first == second else None)
        return None

    def _transform(self, call: Call, origin: Origin | None) -> Origin | None:
        name, values, number = call.name, call.tensors[0], call.argument(1)
        if origin is _RESIDUAL:
            distance = name in ("abs", "square") or (name == "pow" and number == 2)
            return Origin("a prediction error", "min") if distance else None
        if name in ("mean", "nanmean", "sum"):
            over_rows = values.numel() >= self._rows > 1 and (name != "sum" or origin is not None)
            averages = origin.averages if origin and origin.averages is not None else None
            base = origin or Origin("a mean")
            return replace(base, averages=True) if over_rows and averages is None else origin
        if name in _WHOLE_SET and values.numel() >= self._rows > 1:
            return (
                Origin(f"a {name}", averages=False)
                if len(call.args) + len(call.kwargs) == 1
                else None
            )
        if name in _CURVES or (name == "pow" and type(number) is float and number > 0):
            inner = origin or Origin("a batch total")
            curved = replace(inner, label=f"the {name} of {inner.label}", from_library=False)
            return replace(curved, averages=False if values.numel() == 1 else None)
        if origin and name in ("reciprocal", "rdiv", "rtruediv"):
            return replace(origin.flipped(), label=f"the inverse of {origin.label}", averages=None)
        if origin is None or not (name == "neg" or type(number) in (int, float)):
            return None
        scaled = name in ("mul", "rmul") or name in _DIVISIONS
        if name in ("neg", "rsub") or (scaled and number < 0):
            return origin.flipped()
        return origin if scaled or name in ("add", "radd", "sub") else None

    def _tag(self, value: Any, origin: Origin | None) -> None:
        if isinstance(value, Tensor):
            self._tensors[value] = origin
        elif type(value) is int and origin and self._rows:  # a count, soon divided by the rows
            self._tag(value / self._rows, origin)
        elif isinstance(value, float) and origin:
            # Plain numbers are known by value, so two that coincide say nothing.
            agrees = self._numbers.get(value, origin).direction == origin.direction
            self._numbers[value] = origin if agrees else Origin("a number")

    def of(self, value: Any) -> Origin | None:
        if isinstance(value, Tensor):
            return self._tensors.get(value)
        # A round figure such as 0.5 or 1.0 could be any score, or its complement.
        if not isinstance(value, float) or value in (0.0, 0.5, 1.0):
            return None
        turned = (
            origin for number, origin in self._numbers.items() if value in (-number, 1 - number)
        )
        return self._numbers.get(value) or next((origin.flipped() for origin in turned), None)


def _averages(name: str, options: dict[str, Any]) -> bool:
    """A library metric's options can change the answer that its name gives."""
    average, task = options.get("average"), f"{name} {options.get('task', '')}".lower()
    if "binary" not in task and average in ("macro", "weighted"):
        return average == "weighted" and "accuracy" in task
    if average == "samples" or options.get("multidim_average") == "samplewise":
        return True
    if average == "micro" and not re.search("binary|multilabel|auc|roc|jaccard|average", task):
        return True  # it is plain accuracy
    return options.get("squared") is not False and metric_names.averages(name)
