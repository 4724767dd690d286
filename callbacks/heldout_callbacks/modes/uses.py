"""Records each use of dropout and batch statistics in one step."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils.weak import WeakIdKeyDictionary

from heldout_callbacks._internal.tensors import plain_name, snapshot
from heldout_callbacks._internal.tracing import (
    Call,
    Listener,
    calling_modules,
    is_stock,
    source_line,
)
from heldout_callbacks.modes.handwritten import Handmade

STEPS = ("training_step", "validation_step", "test_step")
_DROPOUTS = {
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "native_dropout", "alpha_dropout"),
    *("feature_dropout", "feature_alpha_dropout"),
}
_RANDOM_CALLS = _DROPOUTS | {
    "scaled_dot_product_attention",
    "bernoulli",
    "bernoulli_",
    "rand",
    "rand_like",
}
_RATE_NAME = re.compile(r"^p$|drop|keep|survival")


@dataclass
class Use:
    kind: Literal["dropout", "batchnorm"]
    module: nn.Module  # the innermost registered one
    line: str
    active: bool
    rate: float | None = None
    in_train_mode: bool = False  # the module's flag at the time
    remedy: str = ""  # how to make this operation follow the mode
    handmade: bool = False
    updates_statistics: bool = False
    after_trainable: bool = True  # gradients flow through it
    feeds: nn.Parameter | None = None  # the trainable weight that takes its output
    first_input: Tensor | None = None
    repeated: bool = False  # it ran again on the same input
    tiled: bool = False  # its input held several copies of the batch

    @property
    def site(self) -> tuple[str, int, str]:
        return self.kind, id(self.module), self.line


class ModeUses(Listener):
    def __init__(self, module: LightningModule, rows: int | None) -> None:
        super().__init__(module, STEPS)
        self.names = {id(m): plain_name(name) for name, m in module.named_modules()}
        self.graph_at: tuple[nn.Module, str] | None = None  # where autograd first recorded
        self.differentiates = False
        self._uses: dict[tuple[object, bool], Use] = {}
        self._rows = rows or 0
        self._weight_calls: Counter[int] = Counter()
        self._passes = 0  # through the last layer that ran
        self._outputs = WeakIdKeyDictionary()
        self._handmade = None if rows is None else Handmade(rows, self._locate)

    def uses(self) -> list[Use]:
        found = list(self._uses.values())
        for suspect in self._handmade.confirmed() if self._handmade else ():
            use = Use(suspect.kind, suspect.module, suspect.line, active=True, handmade=True)
            use.remedy, use.repeated = "do it only if self.training", suspect.repeated
            found.append(use)
        return found

    def is_sampling(self, uses: list[Use]) -> bool:
        """Whether the step draws several predictions for each row, as Monte Carlo dropout does."""
        return any(use.tiled or (use.repeated and self._passes > 1) for use in uses)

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
                self.graph_at = self._locate()
        self.differentiates |= call.name in ("backward", "grad")
        if self._handmade:
            self._handmade.hear(call)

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
            if use.first_input is not None:
                use.repeated |= snapshot(given).equal(use.first_input)
                return
            use.first_input = snapshot(given)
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
        module, line = self._locate()
        if next(calling_modules(), module) is not module:
            remedy = "make the layer once, in __init__, as an attribute or in an nn.ModuleList"
        use = Use(kind, module, line, active, in_train_mode=module.training, remedy=remedy)
        use.after_trainable = call.tensors[0].requires_grad
        return self._uses.setdefault((use.site, active), use)

    def _locate(self) -> tuple[nn.Module, str]:
        registered = (module for module in calling_modules() if id(module) in self.names)
        return next(registered, self.module), source_line()


def declared_uses(root: nn.Module) -> Iterator[Use]:
    """What the layers' flags promise, for layers whose operations were not seen."""
    for module in root.modules():
        flag = module.training
        if isinstance(module, _BatchNorm):
            use = Use("batchnorm", module, "", flag or module.running_mean is None)
            use.updates_statistics = flag and module.track_running_stats
        elif rate := declared_rate(module):
            use = Use("dropout", module, "", flag, rate)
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
    # Any other layer that asks for its mode and holds a rate, as stochastic depth does.
    code = None if is_stock(module) else getattr(inspect.unwrap(module.forward), "__code__", None)
    if code is None or "training" not in code.co_names:
        return None
    numbers = {name: value for name, value in vars(module).items() if type(value) in (int, float)}
    rates = [value for name, value in numbers.items() if _RATE_NAME.search(name)]
    if not rates and _RANDOM_CALLS & set(code.co_names):
        rates = [*(numbers[name] for name in code.co_names if name in numbers), *code.co_consts]
    return next((rate for rate in rates if type(rate) is float and 0 < rate < 1), None)
