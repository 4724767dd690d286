"""Follows the arithmetic of validation to each logged value.

It shows which way a value improves, whether its batches can be averaged, and whether it rests on
the last batch alone.
"""

from enum import IntEnum
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import MeanMetric, Metric

from heldout_callbacks.observe.batches import leaves
from heldout_callbacks.observe.tracing import COPIES, Call, Listener
from heldout_callbacks.selection.metric_names import Direction, declared_direction

_HOOKS = ("validation_step", "test_step", "on_validation_epoch_end", "on_test_epoch_end")
_TOTALS = {"sum", "nansum", "mean", "nanmean", "bincount", "count_nonzero"}
_CURVES = {"sqrt", "exp", "exp2", "log", "log2", "log10"}  # all rising
_WHOLE_SET = {"median", "corrcoef", "cumsum", "std", "var"}
_DIVISIONS = {"div", "truediv", "true_divide"}


class Form(IntEnum):
    """How a value stands to the rows of its batch. A value for each row has no form."""

    ONE_ROW = 0
    TOTAL = 1  # a sum or mean, whose mean over batches is right
    PER_LABEL = 2  # a total over a total of the labels, as recall is, and a masked mean too
    RATIO = 3  # a total over one total of the predictions, as precision is
    NONLINEAR = 4


class Sense(NamedTuple):
    label: str
    better: Direction | None

    def flipped(self, how: str = "minus") -> "Sense":
        turned: dict[Direction | None, Direction] = {"min": "max", "max": "min"}
        return Sense(f"{how} {self.label}", turned.get(self.better))


_RESIDUAL = Sense("a difference from the batch", None)


class Origins(Listener):
    """Listens to a pass's first and last batch, and to its end."""

    def __init__(self, module: LightningModule) -> None:
        super().__init__(module, _HOOKS)
        self.senses, self.forms = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        # For each tensor that no earlier batch went into, whether the last one did.
        self.latest = WeakIdKeyDictionary()
        self.exported = False  # predictions, or a score that does not average, left torch
        self.rows = 0
        self._metrics = [m for m in module.modules() if isinstance(m, Metric)]

    def begin_last_batch(self, batch: Any) -> None:
        self.latest.update({part: True for _, part in leaves(batch, tensors_only=True)})

    def begin_epoch_end(self) -> None:
        """From here on totals are those of all rows, and any function of them is right."""
        self.rows = 0
        for metric in (m for m in self._metrics if not isinstance(m, MeanMetric)):
            states = (s for s in metric.metric_state.values() if isinstance(s, Tensor))
            self.forms.update(dict.fromkeys(states))

    def returned(self, layer: nn.Module, output: Any) -> None:
        if isinstance(layer, Metric) and isinstance(output, Tensor):
            self.senses[output] = _sense_of(layer)

    def hear(self, call: Call) -> None:
        for metric in self._metrics:
            if any(tensor is metric._computed for tensor in call.tensors):
                self.senses[metric._computed] = _sense_of(metric)
        sense, form = (self._sense(call), self._form(call)) if call.tensors else (None, None)
        if call.name in ("numpy", "array"):
            self.exported |= call.flows[0].predicted
        elif call.name in ("item", "float") and not call.outputs:
            self.exported |= (form or 0) > Form.TOTAL
        layer = call.modules[-1] if call.modules else self.module
        fixed = () if layer is self.module else set(layer.buffers(recurse=False))
        inputs = (t for t in call.tensors if not isinstance(t, nn.Parameter) and t not in fixed)
        latest = [self._is_latest(tensor) for tensor in inputs] if self.latest else []
        for output in call.outputs:
            self.senses[output], self.forms[output] = sense, form
            if self.latest:
                self.latest[output] = None if None in latest else any(latest)

    def _is_latest(self, tensor: Tensor) -> bool | None:
        if tensor not in self.latest and tensor.numel() <= 4096 and not tensor.any():
            return False  # a total that holds nothing yet
        return self.latest.get(tensor)

    def _form(self, call: Call) -> Form | None:
        name, first = call.name, call.tensors[0]
        count = 1 if name in COPIES else None
        pairs = list(zip(call.tensors[:count], call.flows, strict=False))
        forms = [self.forms.get(tensor) for tensor, _ in pairs]
        known = [form for form in forms if form is not None]
        per_row = any(
            form is None and tensor.numel() > 1 and any(flow)
            for form, (tensor, flow) in zip(forms, pairs, strict=True)
        )
        if not self.rows:
            return None if per_row else max(known, default=None)
        if not known or per_row:
            if not per_row or not first.ndim or len(first) % max(self.rows, 2):
                return None
            if call.is_loss:
                return Form.TOTAL if all(out.ndim == 0 for out in call.outputs) else None
            index = call.argument(1)
            index = index[0] if isinstance(index, tuple) and index else index
            if name == "unbind" or (name == "getitem" and type(index) is int):
                return Form.ONE_ROW
            if not _spans_rows(call):
                return None
            return Form.TOTAL if name in _TOTALS else Form.NONLINEAR if name in _WHOLE_SET else None
        form = max(known)
        if form == Form.ONE_ROW:
            return form
        if name in _CURVES or (name == "pow" and call.argument(1) != 1):
            return Form.NONLINEAR
        if name in _DIVISIONS and len(forms) == 2 and forms[1]:
            divisor = call.tensors[1]
            # Accuracy divides by a count of all rows, however that count was come by.
            if divisor.numel() == 1 and (total := float(divisor)) and not total % self.rows:
                return form
            if not call.flows[1].predicted:
                return max(form, Form.PER_LABEL)
            return max(form, Form.RATIO) if divisor.numel() == 1 else Form.NONLINEAR
        return form

    def _sense(self, call: Call) -> Sense | None:
        name, tensors = call.name, call.tensors
        senses = [self.senses.get(tensor) for tensor in tensors]
        if call.is_loss:
            return Sense(name, "min")
        if name in COPIES or name in ("getitem", "broadcast_to"):
            return senses[0]
        if name in ("stack", "cat"):  # what is unknown here comes from the batches in between
            known = {sense for sense in senses if sense}
            unheard = (not any(f) for f, s in zip(call.flows, senses, strict=True) if not s)
            return known.pop() if len(known) == 1 and all(unheard) else None
        if len(tensors) == 1:
            return _transformed(call, senses[0], call.argument(1))
        if len(tensors) > 2:
            return None
        if any(flow.predicted for flow in call.flows) and any(flow.given for flow in call.flows):
            if name in ("eq", "ne") and tensors[0].numel() == tensors[1].numel() > 1:
                hits = Sense("the fraction of correct predictions", "max")
                return hits if name == "eq" else Sense("the fraction of mistakes", "min")
            if name == "sub":
                return _RESIDUAL
        first, second = senses
        if name == "add" and first and second:
            return first if first.better == second.better else None
        if name == "add" and second and not any(call.flows[0]):  # onto a running total
            return second
        constant = first and not any(call.flows[1]) and bool((tensors[1] > 0).all())
        return _transformed(call, first, 1) if constant else None


def _sense_of(metric: Metric) -> Sense | None:
    better = declared_direction(metric)
    return Sense(f"a {type(metric).__name__}", better) if better else None


def _spans_rows(call: Call) -> bool:
    dims = call.argument(1, "dim", "axis")
    dims = dims if isinstance(dims, list | tuple) else [dims]
    rank = call.tensors[0].ndim
    return any(type(dim) is not int or dim % rank == 0 for dim in dims)


def _transformed(call: Call, sense: Sense | None, number: Any) -> Sense | None:
    """What an operation on one tensor, and perhaps a number, makes of its sense."""
    name = call.name
    if sense is _RESIDUAL:
        distance = name in ("abs", "square") or (name == "pow" and number == 2)
        return Sense("a prediction error", "min") if distance else None
    if sense is None or name in _TOTALS or name in _CURVES:
        return sense
    if name in ("reciprocal", "rdiv", "rtruediv"):
        return sense.flipped("the inverse of") if number is None or number > 0 else None
    if name != "neg" and type(number) not in (int, float):
        return None
    scaled = name in ("mul", "rmul") or name in _DIVISIONS
    if name in ("neg", "rsub") or (scaled and number < 0):
        return sense.flipped()
    return sense if scaled or name in ("add", "radd", "sub") else None
