"""Recognizes dropout and batch normalization that are written out in plain arithmetic.

Noise, masks and batch means have honest uses in evaluation: a latent sample, a masked-token
task, a loss over the batch. So what counts is where such a tensor is applied.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from heldout_callbacks.observe.tensors import snapshot
from heldout_callbacks.observe.tracing import Call

Role = Literal["uniform", "normal", "mask", "mean"]

_DRAWS: dict[str, Role] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), "uniform"),
    **dict.fromkeys(("randn", "randn_like", "normal"), "normal"),
}
_THRESHOLDS = {"lt", "le", "gt", "ge", "floor", "round"}
_MASKING = {"mul", "rmul", "masked_fill", "where", "setitem"}
_DIVIDING = {"div", "truediv", "itruediv", "idiv"}
_CASTS = {"to", "type_as", "expand_as", "view_as"}  # their second tensor only lends its form


@dataclass(eq=False)
class Suspect:
    kind: Literal["dropout", "batchnorm"]
    module: nn.Module
    code: Any
    applied: list[Tensor] = field(default_factory=list)  # the mask or mean, at each application
    reached_layer: set[int] = field(default_factory=set)  # which applications fed further weights
    on_inputs: bool = False
    rescaled: bool = False  # by 1 / keep, the mark of dropout
    skips_layer: bool = False
    is_task: bool = False
    values: Tensor | None = None  # what it was applied to
    repeated: bool = False

    def is_confirmed(self) -> bool:
        in_layer = not isinstance(self.module, LightningModule)
        if self.skips_layer:
            return in_layer
        # A mask that is used with its complement swaps other values in: that is a task.
        if not self.applied or self.is_task or len(set(map(id, self.applied))) > 1:
            return False
        if len(self.reached_layer) < len(self.applied):  # it shapes the loss or the output
            return in_layer and self.rescaled and not self.on_inputs
        return self.kind == "batchnorm" or self.rescaled or (in_layer and not self.on_inputs)


class Handwritten:
    """Follows tensors from a random draw or a batch mean to where they are used."""

    def __init__(self, rows: int, locate: Callable[[Call], tuple[nn.Module, Any]]) -> None:
        self._rows, self._locate = rows, locate
        self._suspects: list[Suspect] = []
        self._sources = WeakIdKeyDictionary()  # -> (role, suspect)
        self._altered = WeakIdKeyDictionary()  # -> {(suspect, which application)}

    def confirmed(self) -> list[Suspect]:
        found: dict[tuple[int, str], Suspect] = {}
        for suspect in filter(Suspect.is_confirmed, self._suspects):
            first = found.setdefault((id(suspect.module), suspect.kind), suspect)
            if first is not suspect and first.values is not None and suspect.values is not None:
                first.repeated |= first.values.equal(suspect.values)
        return list(found.values())

    def hear(self, call: Call) -> None:
        weighted = any(isinstance(tensor, nn.Parameter) for tensor in call.tensors)
        hidden = any(flow.predicted for flow in call.flows)
        altered = set().union(*(self._altered.get(tensor, ()) for tensor in call.tensors))
        for suspect, application in altered:
            suspect.rescaled |= _rescales(call)
            if weighted:
                suspect.reached_layer.add(application)
        if weighted:
            altered = set()
        source = self._begin(call) or self._follow(call, hidden, altered)
        for output in call.outputs:
            if isinstance(output, nn.Parameter):
                continue
            if source:
                self._sources[output] = source
            elif altered:
                self._altered[output] = altered

    def _begin(self, call: Call) -> tuple[Role, Suspect] | None:
        role = _DRAWS.get(call.name)
        if call.name == "normal" and call.tensors and call.result is not call.tensors[0]:
            return None  # a sample around given means
        if call.name == "bernoulli":
            # Probabilities that the network computed give a sample from it, not dropout.
            computed = call.flows[0].predicted and len(call.args) + len(call.kwargs) == 1
            role = None if computed and len(snapshot(call.tensors[0]).unique()) > 1 else "mask"
        elif call.name in ("randint", "randint_like"):
            role = "mask" if [n for n in call.args if type(n) is int] in ([2], [0, 2]) else None
        elif call.name == "mean" and self._is_over_batch(call):
            role = "mean"
        if role is None:
            return None
        self._suspects.append(
            Suspect("batchnorm" if role == "mean" else "dropout", *self._locate(call))
        )
        return role, self._suspects[-1]

    def _follow(
        self, call: Call, hidden: bool, altered: set[tuple[Suspect, int]]
    ) -> tuple[Role, Suspect] | None:
        """What the result is a source of, if anything. Applying a source adds to `altered`."""
        source = next((tensor for tensor in call.tensors if tensor in self._sources), None)
        if source is None or call.name in ("any", "all", "sum") or call.name.endswith("_like"):
            return None
        role, suspect = self._sources[source]
        others = [t for t in call.tensors if t not in self._sources and t.numel() > 1]
        suspect.rescaled |= _rescales(call)
        if isinstance(call.result, bool):  # an `if` on it
            suspect.skips_layer |= role == "mask" and call.name == "bool"
        elif not others or call.name in _CASTS:
            around_one = (
                call.name in ("add", "radd") and len(call.tensors) == 1 and call.argument(1) == 1
            )
            if (role == "uniform" and call.name in _THRESHOLDS) or (
                role == "normal" and around_one
            ):
                role = "mask"
            return role, suspect
        elif _applies(role, call, suspect.module):
            suspect.applied.append(source)
            suspect.on_inputs |= role != "mean" and not hidden
            suspect.values = snapshot(others[0])
            if call.name in ("where", "masked_fill", "setitem"):  # dropout fills with zeros
                choices = [value for value in call.args if value is not source]
                suspect.is_task |= all(map(_is_nonzero, choices))
            altered.add((suspect, len(suspect.applied)))
        return None

    def _is_over_batch(self, call: Call) -> bool:
        values, dims = call.tensors[0], call.argument(1, "dim", "axis")
        dims = dims if isinstance(dims, list | tuple) else (dims,)
        is_batch = values.ndim > max(1, len(dims)) and len(values) == self._rows > 1
        return 0 in dims and is_batch and not isinstance(values, nn.Parameter)


def _applies(role: Role, call: Call, module: nn.Module) -> bool:
    if role == "normal":  # a layer that does nothing but add noise of a fixed size
        return call.name == "add" and next(module.parameters(), None) is None
    return call.name == "sub" if role == "mean" else role == "mask" and call.name in _MASKING


def _rescales(call: Call) -> bool:
    return call.name in _DIVIDING and type(number := call.argument(1)) is float and 0 < number < 1


def _is_nonzero(value: object) -> bool:
    return bool(value.any()) if isinstance(value, Tensor) else bool(value)
