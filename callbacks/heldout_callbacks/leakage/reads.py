"""How a step uses its batch: a row that two loaders share need not be what either step scores."""

from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from heldout_callbacks._internal.tracing import COPIES, Call, Listener

_CUTS = {"narrow", "unfold", "gather", "index_select", "masked_select", "split", "take_along_dim"}
_CLASSIFYING = {
    "cross_entropy",
    "nll_loss",
    "binary_cross_entropy_with_logits",
    "binary_cross_entropy",
}


class Reads(Listener):
    def __init__(self, module: LightningModule) -> None:
        super().__init__(module)
        self.used: set[str] = set()  # the fields that met the weights or a prediction
        self.targets: set[str] = set()  # those that a loss function compared with a prediction
        self.classes: set[str] = set()  # those of them that it took for classes
        self.cuts: set[tuple[Any, ...]] = set()  # how it picks parts out of rows
        self.inputs: dict[str, tuple[float, float]] = {}  # mean and std, at the first weights

    def hear(self, call: Call) -> None:
        pairs = list(zip(call.tensors, call.flows, strict=True))
        given = [(tensor, flow.fields) for tensor, flow in pairs if flow.given]
        if not given or call.name in COPIES:
            return
        if call.flows[0].given and (cut := _cut(call)):
            self.cuts.add((call.flows[0].fields, call.name, cut))
        if not any(flow.predicted for flow in call.flows):
            return
        for tensor, fields in given:
            self.used |= fields
            if call.is_loss:
                self.targets |= fields
                self.classes |= fields if call.name in _CLASSIFYING else set()
            elif any(isinstance(t, nn.Parameter) for t in call.tensors):
                if (
                    tensor.is_floating_point()
                    and not tensor.is_sparse
                    and fields - self.inputs.keys()
                ):
                    values = tensor.detach().float()
                    self.inputs |= dict.fromkeys(
                        fields, (float(values.mean()), float(values.std()))
                    )
            elif call.name in ("mul", "masked_fill", "where", "getitem") and tensor.ndim > 1:
                self.cuts.add((fields, "mask"))


def _cut(call: Call) -> str:
    """The arguments of an operation that picks a part of each row, or "" for any other."""
    if call.name in _CUTS:
        picks = (*call.args[1:], *call.kwargs.values())
    elif call.name == "getitem":
        index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
        first = index[0] if index else None
        by_field = isinstance(first, Tensor) and call.flows[1].given
        whole = all(
            part in (None, ..., slice(None)) for part in index[1:] if not isinstance(part, Tensor)
        )
        if type(first) is int or (
            whole and len(call.tensors) - isinstance(first, Tensor) == 1 and not by_field
        ):
            return ""  # whole rows
        picks = index
    else:
        return ""
    flows = dict(zip(map(id, call.tensors), call.flows, strict=True))
    return repr(
        [sorted(flows[id(x)].fields) or id(x) if isinstance(x, Tensor) else x for x in picks]
    )
