"""Shows listeners the torch operations of one real step, without changing what they compute."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import fields, is_dataclass
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode

from heldout_callbacks._internal.lightning_state import running_hook

_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "heldout_callbacks", "contextlib")
_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
# A step that generates text makes millions of calls, and shows all it has in the first few.
MOST_CALLS = 30_000


class Call(NamedTuple):
    name: str  # without dunder or in-place underscores: `x *= y` and `x.mul_(y)` are both "mul"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    tensors: list[Tensor]  # among the arguments

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)


class Listener:
    """Hears the calls made inside the given Lightning hooks, from `start` until `stop`."""

    def __init__(self, module: LightningModule, hooks: tuple[str, ...]) -> None:
        self.module, self.hooks = module, hooks
        self.failure: Exception | None = None
        self.calls = 0

    def hear(self, call: Call) -> None:
        raise NotImplementedError

    def start(self, trainer: Trainer) -> bool:
        """False if compiled code hides this step."""
        watch = _open.get(id(self.module))
        if watch is None:
            compiled = is_compiled(self.module)
            # Run eagerly, a compiled model would give other numbers. Only the sanity check
            # drops its results, and its second batch compiles as the first would have.
            if compiled and not (
                trainer.sanity_checking and min(trainer.num_sanity_val_batches) > 1
            ):
                return False
            watch = _open[id(self.module)] = _Watch(self.module, compiled, trainer.sanity_checking)
        watch.listeners.append(self)
        return True

    def stop(self) -> None:
        watch = _open.get(id(self.module))
        if watch and self in watch.listeners:
            watch.listeners.remove(self)
            if not watch.listeners:
                _open.pop(id(self.module)).undo.close()


class _Watch(TorchFunctionMode):
    """One per model, shared by its listeners, which start and stop in no nested order."""

    def __init__(self, module: LightningModule, compiled: bool, disposable: bool) -> None:
        super().__init__()
        self.module = module
        self.listeners: list[Listener] = []
        self.undo = ExitStack()
        if compiled:
            self.undo.enter_context(torch.compiler.set_stance("force_eager"))
        if not disposable:
            self._spare_fast_paths()
        self.undo.enter_context(self)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # a compiled function that no module shows
            return func(*args, **kwargs)
        if func is F.l1_loss and "weight" not in kwargs:  # torch drops it on the way to a mode
            caller = next(frame for frame in frames() if frame.f_code is F.l1_loss.__code__)
            kwargs = {**kwargs, "weight": caller.f_locals.get("weight")}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name != "__get__":
            self._tell(name, args, kwargs, result)
        return result

    def _tell(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        hook = running_hook(self.module)
        listeners = [x for x in self.listeners if hook in x.hooks and x.calls < MOST_CALLS]
        if not listeners:
            return
        flat = [x for a in (*args, *kwargs.values()) for x in _members(a)]
        name = name[3:-2] if name in ("__imul__", "__isub__", "__iadd__") else name.strip("_")
        call = Call(name, args, kwargs, result, [x for x in flat if isinstance(x, Tensor)])
        for listener in listeners:
            listener.calls += 1
            try:
                listener.hear(call)
            except Exception as error:  # the user's step goes on; the listener's owner lists it
                listener.failure = error

    def _spare_fast_paths(self) -> None:
        """Torch's fused transformer kernels give other numbers, and shun any mode: step aside.

        The hooks are global because these layers also shun hooks of their own.
        """
        stock = {
            id(module)
            for module in self.module.modules()
            if isinstance(module, _FAST_PATHS) and all(map(is_stock, module.modules()))
        }
        pauses: list[ExitStack] = []

        def before(module: nn.Module, args: Any) -> None:
            if id(module) in stock:
                pauses.append(pause := ExitStack())
                if not any(inner.training for inner in module.modules()):
                    pause.enter_context(torch._C.DisableTorchFunction())

        def after(module: nn.Module, args: Any, output: Any) -> None:
            if id(module) in stock and pauses:
                pauses.pop().close()

        if stock:
            self.undo.enter_context(torch_module.register_module_forward_pre_hook(before))
            self.undo.enter_context(
                torch_module.register_module_forward_hook(after, always_call=True)
            )


_open: dict[int, _Watch] = {}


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


def is_stock(module: nn.Module) -> bool:
    """Whether its `forward` is torch's own."""
    author = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return author.__module__.startswith("torch.")


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def calling_modules() -> Iterator[nn.Module]:
    """The modules whose methods are running, innermost first."""
    for frame in frames():
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module):
                yield owner


def source_line() -> str:
    """The innermost line that is not torch's, Lightning's or ours."""
    for frame in frames():
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    return "unknown line"


def batch_tensors(batch: Any) -> list[Tensor]:
    if isinstance(batch, Tensor):
        return [batch] if batch.ndim and not batch.is_nested else []
    if is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in fields(batch)]
    if not isinstance(batch, Mapping | list | tuple):
        return []
    members = batch.values() if isinstance(batch, Mapping) else batch
    return [tensor for member in islice(members, 16) for tensor in batch_tensors(member)]


def batch_rows(batch: Any) -> int:
    return next(map(len, batch_tensors(batch)), 0)


def _members(value: Any) -> Any:
    return value[:64] if isinstance(value, list | tuple) else (value,)
