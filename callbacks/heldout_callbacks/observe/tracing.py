"""Shows listeners the torch operations of one real step, without changing what they compute."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from heldout_callbacks.observe.batches import leaves
from heldout_callbacks.observe.lightning_state import running_hook
from heldout_callbacks.observe.sources import is_stock

STEPS = ("training_step", "validation_step", "test_step")
# A step that generates text makes millions of calls, and shows all it has in the first few.
MOST_CALLS = 30_000
# Operations whose result holds the values of their first tensor, whatever others they take.
COPIES = {
    *("float", "double", "half", "long", "int", "to", "type", "type_as", "cpu", "detach", "clone"),
    *("view", "view_as", "reshape", "squeeze", "unsqueeze", "flatten", "contiguous", "expand_as"),
    *("permute", "transpose", "data", "T", "tensor", "as_tensor"),
}
_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class Flow(NamedTuple):
    """What a tensor was computed from."""

    fields: frozenset[str] = frozenset()  # of the batch
    predicted: bool = False  # from the weights

    @property
    def given(self) -> bool:
        return bool(self.fields) and not self.predicted


class Call(NamedTuple):
    name: str  # without dunder or in-place underscores: `x *= y` and `x.mul_(y)` are both "mul"
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    tensors: list[Tensor]  # among the arguments
    flows: list[Flow]  # one for each of them
    modules: list[nn.Module]  # whose forward is running, the innermost last

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    @property
    def outputs(self) -> list[Tensor]:
        result = self.args[0] if self.name == "setitem" else self.result
        return [x for x in _members(result) if isinstance(x, Tensor)]

    @property
    def is_loss(self) -> bool:
        return self.name.endswith("_loss") or "cross_entropy" in self.name or self.name == "kl_div"


class Listener:
    """Hears the calls made inside the given Lightning hooks, or all, from `start` until `stop`."""

    def __init__(self, module: LightningModule, hooks: tuple[str, ...] | None = STEPS) -> None:
        self.module, self.hooks = module, hooks
        self.calls, self.is_listening = 0, False
        self._failure: Exception | None = None

    def hear(self, call: Call) -> None:
        raise NotImplementedError

    def entered(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        """A module's forward begins."""

    def returned(self, layer: nn.Module, output: Any) -> None:
        """A module's forward has ended."""

    def start(self, trainer: Trainer, batch: Any = None, index: int = -1) -> bool:
        """False if compiled code hides this step."""
        tracer = _Tracer.running.get(id(self.module))
        if tracer is None:
            compiled = is_compiled(self.module)
            # Run eagerly, a compiled model would give other numbers. Only the sanity check
            # drops its results, and its second batch compiles as the first would have.
            if compiled and not (
                trainer.sanity_checking
                and index == 0
                and min(trainer.num_sanity_val_batches) > 1
                and hasattr(torch.compiler, "set_stance")
            ):
                return False
            tracer = _Tracer(self.module, batch, compiled, trainer.sanity_checking)
        tracer.listeners.append(self)
        self.calls, self.is_listening = 0, True
        return True

    def stop(self) -> None:
        self.is_listening = False
        tracer = _Tracer.running.get(id(self.module))
        if tracer and self in tracer.listeners:
            tracer.listeners.remove(self)
            if not tracer.listeners:
                tracer.undo.close()

    def finish(self) -> None:
        """Stop, and raise what went wrong in listening, now that the user's step is over."""
        self.stop()
        if self._failure:
            raise self._failure


class _Tracer(TorchFunctionMode):
    """One for a model, shared by its listeners, which start and stop in no nested order."""

    running: ClassVar[dict[int, "_Tracer"]] = {}

    def __init__(
        self, module: LightningModule, batch: Any, compiled: bool, disposable: bool
    ) -> None:
        super().__init__()
        self.module, self.disposable = module, disposable
        self.listeners: list[Listener] = []
        self.flows = WeakIdKeyDictionary()
        for name, part in leaves(batch, tensors_only=True):
            self.flows[part] = Flow(self.flows.get(part, Flow()).fields | {name})
        self.stack: list[nn.Module] = []
        self.pauses: list[tuple[nn.Module, ExitStack]] = []
        self.undo = undo = ExitStack()
        if compiled:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", message=".*global hooks")
        # The hooks are global because torch's transformers shun their fast path under any other.
        undo.enter_context(torch_module.register_module_forward_pre_hook(self._before))
        undo.enter_context(torch_module.register_module_forward_hook(self._after, always_call=True))
        undo.enter_context(_l1_loss_keeping_its_weight())
        undo.enter_context(self)
        self.running[id(module)] = self
        undo.callback(self.running.pop, id(module))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():  # a compiled function that no module shows
            return result
        name = getattr(func, "__name__", "")
        if name == "__get__":  # an attribute, such as `x.shape` or `x.data`
            if not isinstance(result, Tensor):
                return result
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        if (listeners := self._listening()) and not any(map(nn.parameter.is_lazy, args)):
            call = self._call(name, func, args, kwargs, result)
            if not any(map(_is_freed, call.tensors)):
                self._tell(listeners, "hear", call)
        return result

    def _call(self, name: str, func: Any, args: Any, kwargs: Any, result: Any) -> Call:
        name = name[3:-2] if name in ("__imul__", "__isub__", "__iadd__") else name.strip("_")
        tensors = [
            x for a in (*args, *kwargs.values()) for x in _members(a) if isinstance(x, Tensor)
        ]
        flows = [
            Flow(predicted=True) if isinstance(x, nn.Parameter) else self.flows.get(x, Flow())
            for x in tensors
        ]
        call = Call(name, func, args, kwargs, result, tensors, flows, self.stack)
        sources = flows[:1] if name in COPIES else flows
        if sources and not name.endswith("_like") and not name.startswith("new_"):
            fields = frozenset().union(*(flow.fields for flow in sources))
            flow = Flow(fields, any(flow.predicted for flow in sources))
            for output in call.outputs:
                self.flows[output] = flow
        return call

    def _listening(self) -> list[Listener]:
        hook = running_hook(self.module)
        awake = (x for x in self.listeners if x.calls < MOST_CALLS)
        return [x for x in awake if x.hooks is None or hook in x.hooks]

    def _tell(self, listeners: list[Listener], method: str, *args: Any) -> None:
        for listener in listeners:
            listener.calls += 1
            try:
                getattr(listener, method)(*args)
            except Exception as error:  # the user's step goes on; the listener's owner lists it
                listener._failure = error

    def _before(self, layer: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self.stack.append(layer)
        with torch._C.DisableTorchFunction():
            self._tell(self._listening(), "entered", layer, args)
        # Torch's fused transformer kernels give other numbers, and shun any mode: step aside.
        fusable = isinstance(layer, _FAST_PATHS) and not self.disposable
        if fusable and all(is_stock(inner) and not inner.training for inner in layer.modules()):
            self.pauses.append((layer, pause := ExitStack()))
            pause.enter_context(torch._C.DisableTorchFunction())

    def _after(self, layer: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not self.stack or self.stack[-1] is not layer:
            return
        self.stack.pop()
        if self.pauses and self.pauses[-1][0] is layer:
            self.pauses.pop()[1].close()
            for part in _members(output):
                if isinstance(part, Tensor):
                    self.flows[part] = Flow(predicted=True)
        with torch._C.DisableTorchFunction():
            self._tell(self._listening(), "returned", layer, output)


@contextmanager
def _l1_loss_keeping_its_weight() -> Iterator[None]:
    """`F.l1_loss` leaves out its `weight` when it hands over to a mode, which changes the loss."""
    hand_over = F.handle_torch_function  # type: ignore[attr-defined]

    def with_weight(function: Any, tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is F.l1_loss and len(tensors) == 3:
            kwargs.setdefault("weight", tensors[2])
        return hand_over(function, tensors, *args, **kwargs)

    F.handle_torch_function = with_weight  # type: ignore[attr-defined]
    try:
        yield
    finally:
        F.handle_torch_function = hand_over  # type: ignore[attr-defined]


def is_compiled(root: nn.Module) -> bool:
    """Whether `torch.compile` wraps the model, a part of it, or a function that one holds."""
    return any(
        callable(value)
        and not isinstance(value, nn.Module)
        and hasattr(value, "_torchdynamo_orig_callable")
        and not getattr(value, "_torchdynamo_disable", False)
        for holder in {holder for m in root.modules() for holder in (m, type(m))}
        for value in vars(holder).values()
    )


def _is_freed(tensor: Tensor) -> bool:
    """FSDP frees a tensor's memory and keeps its shape. Reading it then ends the process."""
    try:
        return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0
    except (RuntimeError, ValueError):  # sparse, lazy or within vmap: it has no storage of its own
        return False


def _members(value: Any) -> Any:
    return value[:64] if isinstance(value, list | tuple) else (value,)
