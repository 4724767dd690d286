"""Records the torch operations of one real step, without changing what they compute."""

import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils.weak import WeakIdKeyDictionary

from heldout_callbacks.observe.batches import batch_rows, leaves
from heldout_callbacks.observe.sources import calling_line, is_stock
from heldout_callbacks.observe.tensors import is_freed, local_shard, modes_of, sample_of
from heldout_callbacks.observe.trace import (
    CLASS_LOSSES,
    COPIES,
    DRAWS,
    DROPOUTS,
    UNNAMED,
    Forward,
    Op,
    Trace,
    Value,
)

MOST_OPS = 30_000  # a step that generates text makes millions, but the first few are typical
MOST_FORWARDS = 8  # each holds on to its inputs until the step ends
CHANNELS = 64  # of a BatchNorm layer that are compared
# Their own forward communicates or moves data, so experiments call the module inside.
WRAPPERS = ("DistributedDataParallel", "DataParallel", "_FabricModule", "OptimizedModule")
_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_HOOKS_SEE_KWARGS = (
    "with_kwargs" in inspect.signature(hooks.register_module_forward_hook).parameters
)


class Tracer(TorchFunctionMode):
    """Fills `trace` from its construction until `stop`.

    Args:
        model: The model whose layers the operations are attributed to.
        batches: Batches whose tensors are followed by name.
        within_step: Says whether the user's step is running, and not some other hook. Without it
            the batch may be unknown, so that any tensor from outside counts as data.
        disposable: Whether the step's results are dropped, so that it may run other kernels.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        within_step: Callable[[], bool] | None = None,
        disposable: bool = False,
    ) -> None:
        super().__init__()
        self.trace = Trace()
        self.failure: Exception | None = None
        self._model, self._within_step, self._disposable = model, within_step, disposable
        self._thread: int | None = threading.get_ident()
        self._visits = dict.fromkeys(map(id, model.modules()), 0)
        self._storages = {_storage(weight) for weight in model.parameters()} - {0}
        self._values = WeakIdKeyDictionary()
        self._rows = 0
        for buffer in model.buffers():
            if not nn.parameter.is_lazy(buffer):
                self._values[buffer] = Value(tuple(buffer.shape), False)
        for batch in batches:
            self._rows = batch_rows(batch)
            for name, part in leaves(batch, tensors_only=True):
                self._values[part] = Value(tuple(part.shape), False, frozenset([name]))
        self._stack: list[nn.Module] = []
        self._buffers: list[dict[str, Tensor]] = []  # of each running layer, as it was entered
        self._first_op = 0  # the position in the trace at which the outermost forward began
        self._paused: tuple[nn.Module, Any] | None = None
        self._undo = ExitStack()
        if disposable and is_compiled(model):
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", message=".*global hooks")
        # The hooks are global because torch's transformers skip their fast path under local ones.
        self._undo.enter_context(hooks.register_module_forward_pre_hook(self.enter_module))
        options = {"with_kwargs": True} if _HOOKS_SEE_KWARGS else {}
        hook = hooks.register_module_forward_hook(self._leave_module, always_call=True, **options)
        self._undo.callback(_remove, hook)
        self.__enter__()

    @property
    def in_forward(self) -> bool:
        return bool(self._stack)

    def stop(self) -> Trace:
        self._thread = None
        self._undo.close()
        # Beneath a mode that the user has since entered, this one stays and passes calls on.
        if _get_current_function_mode() is self:
            self.__exit__(None, None, None)
        return self.trace

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.l1_loss:
            kwargs = _lost_weight() | kwargs
        result = func(*args, **kwargs)
        if self._is_recording():
            try:
                self._record(func, args, kwargs, result)
            except Exception as error:  # the user's step goes on, and the failure is listed
                self.failure = error
        return result

    def _is_recording(self) -> bool:
        if is_capturing_graph() or threading.get_ident() != self._thread:
            return False
        return self._within_step is None or self._within_step()

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        raw_name = getattr(func, "__name__", "")
        if raw_name == "__get__":  # an attribute, such as `x.shape` or `x.data`
            raw_name = getattr(func.__self__, "__name__", "")
            if raw_name not in COPIES:
                return
        tensors = [x for arg in (*args, *kwargs.values()) for x in _tensors_in(arg)]
        if any(nn.parameter.is_lazy(x) or x.is_nested or is_freed(x) for x in tensors):
            return
        name = raw_name.strip("_")
        in_place = raw_name.endswith("_") and not raw_name.endswith("__")
        if name in ("imul", "isub", "iadd", "idiv", "itruediv"):
            name, in_place = name[1:], True
        if len(self.trace.ops) >= MOST_OPS and name != "backward":
            self.trace.cut_short = True
            return
        layer = next((m for m in reversed(self._stack) if id(m) in self._visits), self._model)
        op = Op(
            name,
            tuple(map(self._described, args)),
            {key: self._described(value) for key, value in kwargs.items()},
            list(map(self._value_of, tensors)),
            tuple(self._stack),
            layer,
            self._visits[id(layer)],
            layer.training,
            calling_line(),
        )
        if tensors and (in_place or name in ("setitem", "set")):
            op.writes_weights = _storage(tensors[0]) in self._storages
        op.writes_weights |= kwargs.get("max_norm") is not None  # an embedding rescales its rows
        self.trace.ops.append(op)
        for value in op.inputs:
            value.users.append(op)
        for output in _tensors_in(args[0] if name == "setitem" else result):
            if not isinstance(output, nn.Parameter) and not output.is_nested:
                self._values[output] = _output_of(op, output)
                op.outputs.append(self._values[output])
        if tensors and not torch._C._are_functorch_transforms_active():
            _measure(op, tensors, result, self._rows)

    def _value_of(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            value = Value(tuple(tensor.shape), tensor.requires_grad)
            if isinstance(tensor, nn.Parameter):
                value.parameter, value.predicted = tensor, True
            elif tensor.grad_fn is not None:
                value.predicted = True
            elif self._within_step is None and tensor.ndim:
                value.fields = frozenset([UNNAMED])
            self._values[tensor] = value
        return self._values[tensor]

    def _described(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self._value_of(argument)
        if isinstance(argument, list | tuple) and _tensors_in(argument):
            return tuple(map(self._described, argument))
        return argument

    def enter_module(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        """The hook before each module's forward."""
        if not self._is_recording() or type(layer).__name__ in WRAPPERS:
            return
        if self._within_step and layer is self._model and "forward" in vars(layer):
            return  # under DDP, Lightning replaces `forward` with the whole step
        if not self._stack:
            self._first_op = len(self.trace.ops)
        self._stack.append(layer)
        if id(layer) in self._visits:
            self._visits[id(layer)] += 1
        with torch._C.DisableTorchFunction():
            self._buffers.append(_stored_buffers(layer))
            given = args[0] if len(args) == 1 else None
            if isinstance(given, Tensor) and not given.is_nested:
                if not layer.training:
                    self.trace.idle_layers.setdefault(layer, self._value_of(given))
                elif isinstance(layer, _BatchNorm) and _has_statistics(layer, given):
                    calls = self.trace.batch_statistics.setdefault(layer, [])
                    calls.append(_statistics(layer, given))
        # Tracing turns off torch's fused transformer kernels, which changes the numbers. So pause.
        fusable = isinstance(layer, _FAST_PATHS) and not self._disposable and not self._paused
        if fusable and all(is_stock(inner) and not inner.training for inner in layer.modules()):
            self._paused = layer, torch._C.DisableTorchFunction()
            self._paused[1].__enter__()

    def _leave_module(self, layer: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
        """The hook after each forward. `rest` is (kwargs, output), or (None,) after an error."""
        if not self._is_recording() or not self._stack or self._stack[-1] is not layer:
            return
        self._stack.pop()
        with torch._C.DisableTorchFunction():
            before, now = self._buffers.pop(), _stored_buffers(layer)
            for name in before.keys() & now.keys():
                # A buffer that changes its size is a cache.
                if len(before[name]) == len(now[name]) and not before[name].equal(now[name]):
                    self.trace.changed_buffers.setdefault(layer, {}).setdefault(name, before[name])
        if self._paused and self._paused[0] is layer:
            for part in _tensors_in(rest[-1]):
                if not part.is_nested:
                    self._values[part] = Value(tuple(part.shape), False, predicted=True)
            self._paused[1].__exit__(None, None, None)
            self._paused = None
        weight = next(layer.parameters(), None) if not self._stack else None
        if weight is None or len(rest) < 2 or len(self.trace.forwards) >= MOST_FORWARDS:
            return
        with torch._C.DisableTorchFunction():
            device = weight.device.type
        autocast = None
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            autocast = torch.get_autocast_dtype(device)
        flags, ops = modes_of(layer), self.trace.ops[self._first_op :]
        self.trace.forwards.append(Forward(layer, args, dict(rest[0]), flags, autocast, ops))


def _output_of(op: Op, tensor: Tensor) -> Value:
    """Describe an output, by the inputs whose values went into it."""
    sources = op.inputs[:1] if op.name in COPIES else op.inputs
    if op.name.endswith("_like") or op.name.startswith("new_"):
        sources = []
    # A view of a weight claims to require gradients even where none are recorded.
    value = Value(tuple(tensor.shape), tensor.requires_grad and torch.is_grad_enabled(), maker=op)
    value.fields = frozenset().union(*(source.fields for source in sources))
    value.predicted = any(source.predicted for source in sources)
    if not value.fields and not value.predicted:
        value.draw = op if op.name in DRAWS else next((s.draw for s in sources if s.draw), None)
    return value


def _measure(op: Op, tensors: list[Tensor], result: Any, rows: int) -> None:
    """Keep the few values that the checks need of this operation, as `Op` lists them."""
    first = tensors[0]
    if (op.is_loss or op.name == "mean") and isinstance(result, Tensor) and result.ndim == 0:
        op.result = float(sample_of(result).real.sum())
    if op.name in DROPOUTS and first is not result:  # in place, the input is gone by now
        op.sample = sample_of(first)
        if rows and first.ndim and len(first) > rows and len(first) % rows == 0:
            op.tiled = first[0].equal(first[1]) or first[0].equal(first[rows])
    elif op.name == "embedding" and not first.is_floating_point():
        op.sample = local_shard(first).detach().to("cpu", copy=True)
    elif op.name in CLASS_LOSSES and len(tensors) > 1 and not tensors[1].is_floating_point():
        op.sample = local_shard(tensors[1]).detach().to("cpu", copy=True)
    elif op.outputs and not op.outputs[0].draw:
        for tensor, value in zip(tensors, op.inputs, strict=True):
            if value.draw or (value.given and op.weights and tensor.is_floating_point()):
                op.sample = sample_of(tensor, 2048)


def _stored_buffers(layer: nn.Module) -> dict[str, Tensor]:
    """A sample of each of the layer's own real-valued buffers that a checkpoint would keep."""
    if torch._C._are_functorch_transforms_active():
        return {}
    return {
        name: sample_of(buffer)
        for name, buffer in layer.named_buffers(recurse=False)
        if name not in layer._non_persistent_buffers_set
        if not nn.parameter.is_lazy(buffer) and buffer.is_floating_point()
    }


def _has_statistics(layer: _BatchNorm, inputs: Tensor) -> bool:
    stored = layer.running_mean
    if stored is None or nn.parameter.is_lazy(stored):
        return False
    plain = not torch._C._are_functorch_transforms_active()
    return plain and inputs.ndim > 1 and inputs.shape[1] == len(stored) and len(inputs) > 0


def _statistics(layer: Any, inputs: Tensor) -> Tensor:
    """The batch's mean and variance, then the running ones, shaped (4, up to CHANNELS)."""
    values = inputs.detach()[:256, :CHANNELS].transpose(0, 1).flatten(1).float()
    rows = values.mean(1), values.var(1, correction=0), layer.running_mean, layer.running_var
    return torch.stack([row[:CHANNELS].float() for row in rows]).cpu()


def _lost_weight() -> dict[str, Tensor]:
    """The `weight` argument of a running `F.l1_loss`, which torch does not pass on to a mode."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not F.l1_loss.__code__:
        frame = frame.f_back
    weight = frame.f_locals.get("weight") if frame else None
    return {} if weight is None else {"weight": weight}


def _remove(handle: Any) -> None:
    handle.remove()
    # Torch leaves this entry behind, and compiled modules would then warn of global hooks.
    getattr(hooks, "_global_forward_hooks_with_kwargs", {}).pop(handle.id, None)


def _storage(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, ValueError):  # sparse, lazy or sharded
        return 0


def _tensors_in(value: Any) -> list[Tensor]:
    members = value[:64] if isinstance(value, list | tuple) else (value,)
    return [member for member in members if isinstance(member, Tensor)]


def is_capturing_graph() -> bool:
    """Whether `torch.compile` or `torch.jit.trace` is recording, and must see nothing of ours."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_compiled(root: nn.Module) -> bool:
    """Whether `torch.compile` wraps the model, a part of it, or a function that one holds."""
    holders = [*root.modules(), *{type(module) for module in root.modules()}]
    return any(
        callable(value)
        and not isinstance(value, nn.Module)
        and hasattr(value, "_torchdynamo_orig_callable")
        and not getattr(value, "_torchdynamo_disable", False)
        for holder in holders
        for value in vars(holder).values()
    )
