"""Recognizes dropout and batch normalization that are written out in plain arithmetic.

Random masks and batch means have honest uses in evaluation: a masked-token task, a loss over
the batch. So a suspect counts only if it alters values on their way into a further layer.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from heldout_callbacks.parameters import glimpse
from heldout_callbacks.watch import Call

_UNIFORM = {"rand", "rand_like", "uniform"}
_THRESHOLDS = {"lt", "le", "gt", "ge", "floor", "round"}
_MASKING = {"mul", "rmul", "masked_fill", "where"}
_DIVIDING = {"div", "truediv", "itruediv", "idiv"}


@dataclass(eq=False)
class Suspect:
    kind: Literal["dropout", "batchnorm"]
    module: nn.Module
    line: str
    applied: int = 0
    reached_layer: set[int] = field(default_factory=set)  # which of its applications did
    on_inputs: bool = False
    rescaled: bool = False
    skips_layer: bool = False
    values: Tensor | None = None
    repeated: bool = False


class Handmade:
    """Follows tensors from a random draw or a batch mean to where they are used."""

    def __init__(self, rows: int, locate: Callable[[], tuple[nn.Module, str]]) -> None:
        self._rows, self._locate = rows, locate
        self._suspects: list[Suspect] = []
        self._hidden = WeakIdKeyDictionary()  # computed from weights
        self._sources = WeakIdKeyDictionary()  # -> ("uniform" | "mask" | "mean", suspect)
        self._altered = WeakIdKeyDictionary()  # -> {(suspect, which application)}

    def confirmed(self) -> list[Suspect]:
        found: dict[tuple[int, str], Suspect] = {}
        for suspect in self._suspects:
            # A mask that also picks out part of the loss is the task itself. So is one that
            # blanks inputs, unless it scales up the rest as dropout does.
            always = 0 < suspect.applied == len(suspect.reached_layer)
            if suspect.skips_layer or (always and (suspect.rescaled or not suspect.on_inputs)):
                first = found.setdefault((id(suspect.module), suspect.line), suspect)
                if first is not suspect and first.values is not None and suspect.values is not None:
                    first.repeated |= bool(first.values.any()) and first.values.equal(
                        suspect.values
                    )
        return list(found.values())

    def hear(self, call: Call) -> None:
        weighted = any(isinstance(tensor, nn.Parameter) for tensor in call.tensors)
        hidden = weighted or any(tensor in self._hidden for tensor in call.tensors)
        altered = set().union(*(self._altered.get(tensor, ()) for tensor in call.tensors))
        if weighted:
            for suspect, application in altered:
                suspect.reached_layer.add(application)
            altered = set()
        source = self._follow(call, hidden, altered)
        for output in call.result if isinstance(call.result, tuple) else (call.result,):
            if isinstance(output, Tensor) and not isinstance(output, nn.Parameter):
                if hidden and not source:
                    self._hidden[output] = True
                if source:
                    self._sources[output] = source
                elif altered:
                    self._altered[output] = altered

    def _follow(
        self, call: Call, hidden: bool, altered: set[tuple[Suspect, int]]
    ) -> tuple[str, Suspect] | None:
        """What the result is a source of, if anything. Applying a source adds to `altered`."""
        if call.name in _UNIFORM:
            return "uniform", self._suspect("dropout")
        if call.name == "bernoulli":
            # Probabilities that the network computed are a sample from it, not dropout.
            sampled = call.tensors[0] in self._hidden and not self._is_constant(call.tensors[0])
            filled = call.result is call.tensors[0] or len(call.args) > 1 or "p" in call.kwargs
            return None if sampled and not filled else ("mask", self._suspect("dropout"))
        if call.name == "mean" and self._over_batch(call):
            return "mean", self._suspect("batchnorm")
        sources = [self._sources[tensor] for tensor in call.tensors if tensor in self._sources]
        rescaling = call.name in _DIVIDING and type(call.argument(1)) is float
        for suspect, _ in altered if rescaling else ():
            suspect.rescaled = True
        if not sources:
            return None
        role, suspect = sources[0]
        others = [t for t in call.tensors if t not in self._sources and t.numel() > 1]
        suspect.rescaled |= rescaling
        if call.name == "bool" and isinstance(call.result, bool):
            suspect.skips_layer |= role == "mask" and not isinstance(
                suspect.module, LightningModule
            )
        elif not others or call.name in ("to", "type_as", "expand_as", "view_as"):
            if call.name in ("any", "all", "sum"):
                return None
            return ("mask" if role == "uniform" and call.name in _THRESHOLDS else role), suspect
        elif (role, call.name) == ("mean", "sub") or (role == "mask" and call.name in _MASKING):
            suspect.applied += 1
            suspect.on_inputs |= role == "mask" and not hidden
            suspect.values = glimpse(others[0])
            if call.name == "where" and len(others) > 1:
                suspect.applied += 1  # it swaps in other values: a task, never confirmed
            altered.add((suspect, suspect.applied))
        return None

    def _over_batch(self, call: Call) -> bool:
        values, dims = call.tensors[0], call.argument(1, "dim", "axis")
        dims = dims if isinstance(dims, list | tuple) else (dims,)
        is_batch = values.ndim > max(1, len(dims)) and len(values) == self._rows > 1
        return 0 in dims and is_batch and not isinstance(values, nn.Parameter)

    @staticmethod
    def _is_constant(tensor: Tensor) -> bool:
        return len(glimpse(tensor).unique()) == 1

    def _suspect(self, kind: Literal["dropout", "batchnorm"]) -> Suspect:
        self._suspects.append(Suspect(kind, *self._locate()))
        return self._suspects[-1]
