"""Records each use of dropout and batch statistics in one step."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils.weak import WeakIdKeyDictionary

from heldout_callbacks.modes.handwritten import Handwritten
from heldout_callbacks.observe.lightning_state import running_hook
from heldout_callbacks.observe.sources import is_stock
from heldout_callbacks.observe.tensors import snapshot
from heldout_callbacks.observe.tracing import Call, Listener

_DROPOUTS = {
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "native_dropout", "alpha_dropout"),
    *("feature_dropout", "feature_alpha_dropout"),
}


@dataclass
class Use:
    kind: Literal["dropout", "batchnorm"]
    module: nn.Module  # the innermost registered one
    code: Any  # the function in which it happened, if that is known
    active: bool
    number: int = 0  # among the uses in one call of the module
    rate: float | None = None
    in_train_mode: bool = False  # the module's flag at the time
    remedy: str = ""  # how to make this operation follow the mode
    handwritten: bool = False
    updates_statistics: bool = False
    after_trainable: bool = True  # gradients flow through it
    feeds: nn.Parameter | None = None  # the trainable weight that takes its output
    repeated: bool = False  # it ran again on the same input
    tiled: bool = False  # its input held several copies of the batch

    @property
    def site(self) -> tuple[str, int, int]:
        return self.kind, id(self.module), self.number


class ModeUses(Listener):
    def __init__(self, module: LightningModule, rows: int | None) -> None:
        super().__init__(module)
        self._registered = set(map(id, module.modules()))
        self._counts: Counter[int] = Counter()
        self._first_inputs: dict[int, Tensor] = {}
        self.graph_at: Any = None  # the code in which autograd first recorded
        self.differentiates = False
        self._uses: dict[tuple[object, bool], Use] = {}
        self._rows = rows or 0
        self._weight_calls: Counter[int] = Counter()
        self._passes = 0  # through the last layer that ran
        self._outputs = WeakIdKeyDictionary()
        self._handwritten = None if rows is None else Handwritten(rows, self._locate)

    def uses(self) -> list[Use]:
        found = list(self._uses.values())
        for suspect in self._handwritten.confirmed() if self._handwritten else ():
            use = Use(suspect.kind, suspect.module, suspect.code, active=True, handwritten=True)
            use.remedy, use.repeated = "do it only if self.training", suspect.repeated
            found.append(use)
        return found

    def is_sampling(self, uses: list[Use]) -> bool:
        """Whether the step draws several predictions for each row, as Monte Carlo dropout does."""
        return any(use.tiled or (use.repeated and self._passes > 1) for use in uses)

    def entered(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        called_before = id(layer) in self._counts
        self._counts[id(layer)] = 0
        idle = self._handwritten is None and not layer.training and not called_before
        if idle and len(args) == 1 and getattr(args[0], "requires_grad", False):
            leaf = id(layer) in self._registered and next(layer.children(), None) is None
            if leaf and not is_stock(layer) and _is_random_in_training(layer, args):
                use = Use("dropout", layer, layer.forward, active=False, handwritten=True)
                self._uses[use.site, False] = use

    def hear(self, call: Call) -> None:
        self._match(call)
        weights = [tensor for tensor in call.tensors if isinstance(tensor, nn.Parameter)]
        if weights and len(weights) < len(call.tensors):
            self._weight_calls[id(weights[0])] += 1
            self._passes = self._weight_calls[id(weights[0])]
        weights = [weight for weight in weights if weight.requires_grad]
        if weights:
            for tensor in call.tensors:
                if tensor in self._outputs:
                    self._outputs[tensor].feeds = weights[0]
            if self.graph_at is None and getattr(call.result, "grad_fn", None) is not None:
                self.graph_at = self._locate(call)[1]
        self.differentiates |= call.name in ("backward", "grad")
        if self._handwritten:
            self._handwritten.hear(call)

    def _match(self, call: Call) -> None:
        name, at = call.name, call.argument
        if name in _DROPOUTS:
            active = at(2, "training", "train")
            self._dropout(call, at(1, "p"), active, "pass training=self.training")
        elif name == "scaled_dot_product_attention":
            rate = at(4, "dropout_p", default=0.0)
            self._dropout(call, rate, True, "pass dropout_p=p if self.training else 0.0")
        elif name == "multi_head_attention_forward":
            active = at(13, "training", default=True)
            self._dropout(call, at(10, "dropout_p"), active, "pass training=self.training")
        elif name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            # (..., layers, dropout, train, ...); a packed sequence shifts them by one.
            first = next(i for i, value in enumerate(call.args) if type(value) is int)
            layers, rate, active = call.args[first : first + 3]
            if layers > 1:  # it drops between layers only
                self._dropout(call, rate, active, "pass self.training")
        elif name == "rrelu" and at(3, "training"):
            self._dropout(call, None, True, "pass training=self.training")
        elif name == "batch_norm":
            self._batch_norm(call)

    def _dropout(self, call: Call, rate: float | None, active: bool, remedy: str) -> None:
        use = self._record(call, "dropout", bool(active) and rate != 0, remedy)
        use.rate = None if rate is None else float(rate)
        if isinstance(call.result, Tensor):
            self._outputs[call.result] = use
        given = call.tensors[0]
        # In place, the input is gone by now.
        if use.active and self._rows and given is not call.result and not given.is_nested:
            if id(use.module) in self._first_inputs:
                use.repeated |= snapshot(given).equal(self._first_inputs[id(use.module)])
                return
            self._first_inputs[id(use.module)] = snapshot(given)
            if given.ndim and len(given) > self._rows and not len(given) % self._rows:
                use.tiled = any(given[0].equal(given[row]) for row in (1, self._rows))

    def _batch_norm(self, call: Call) -> None:
        functional = "training" in call.kwargs  # torch.batch_norm has the weights first
        running = call.argument(1 if functional else 3, "running_mean")
        if running is None and len(call.tensors[0]) == 1:
            return  # a reshaping trick that standardizes weights, or each row by itself
        active = bool(call.argument(5, "training"))
        use = self._record(call, "batchnorm", active, "pass training=self.training")
        momentum = call.argument(6, "momentum")
        use.updates_statistics = active and running is not None and momentum != 0

    def _record(
        self, call: Call, kind: Literal["dropout", "batchnorm"], active: bool, remedy: str
    ) -> Use:
        module, code = self._locate(call)
        if call.modules and call.modules[-1] is not module:
            remedy = "make the layer once, in __init__, as an attribute or in an nn.ModuleList"
        self._counts[id(module)] += 1
        use = Use(kind, module, code, active, self._counts[id(module)], remedy=remedy)
        # A method other than forward runs unseen, and may belong to any module inside.
        use.in_train_mode = module.training or (
            active and any(m.training for m in module.modules())
        )
        use.after_trainable = call.tensors[0].requires_grad
        return self._uses.setdefault((use.site, active), use)

    def _locate(self, call: Call) -> tuple[nn.Module, Any]:
        """The innermost registered module that is running, and the innermost code not torch's."""
        running = call.modules[::-1]
        module = next((m for m in running if id(m) in self._registered), self.module)
        step = getattr(self.module, running_hook(self.module) or "forward")
        return module, next((m.forward for m in running if not is_stock(m)), step)


def declared_uses(root: nn.Module) -> Iterator[Use]:
    """What the layers' flags promise, for layers whose operations were not seen."""
    for module in root.modules():
        flag = module.training
        if isinstance(module, _BatchNorm):
            use = Use("batchnorm", module, None, flag or module.running_mean is None)
            use.updates_statistics = flag and module.track_running_stats
        elif rate := declared_rate(module):
            use = Use("dropout", module, None, flag, rate=rate)
        else:
            continue
        use.in_train_mode = flag
        use.after_trainable = False  # unknown, so not assumed
        yield use


def declared_rate(module: nn.Module) -> float | None:
    if isinstance(module, _DropoutNd):
        return module.p
    if isinstance(module, nn.MultiheadAttention):
        return module.dropout
    if isinstance(module, nn.RNNBase):
        return module.dropout if module.num_layers > 1 else None
    return None


def _is_random_in_training(layer: nn.Module, args: tuple[Any, ...]) -> bool:
    """Tries a copy of a layer that holds only settings, as stochastic depth does, in both modes."""
    settings = (value for name, value in vars(layer).items() if not name.startswith("_"))
    if layer.state_dict() or not all(np.isscalar(v) or v is None or callable(v) for v in settings):
        return False
    twin, varies = copy.copy(layer), []
    with contextlib.suppress(Exception), isolate_rng(torch.cuda.is_initialized()), torch.no_grad():
        for twin.training in (False, True):
            first, second = (twin.forward(args[0][:32].clone()) for _ in range(2))
            varies.append(not first.equal(second))
    return varies == [False, True]
