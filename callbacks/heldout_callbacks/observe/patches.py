"""What `heldout check` changes in torch, in the script's own processes, to follow any loop.

Torch has hooks for module calls and optimizer steps. It has none for the making of an optimizer or
a scheduler, for a loader's batches, or for compiling, so those functions are wrapped.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from heldout_callbacks.observe.loop import LoopObserver
from heldout_callbacks.observe.run import Pass
from heldout_callbacks.observe.sources import library_named


def install(observer: LoopObserver) -> ExitStack:
    """Connect the observer to torch. Closing the result ends its run and undoes the patches."""
    undo = ExitStack()

    def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)
        undo.callback(setattr, owner, name, original)

    def construct(original: Any, made: Any, /, *args: Any, **kwargs: Any) -> None:
        original(made, *args, **kwargs)
        observer.notify(observer.on_made, made)

    def iterate(original: Any, loader: DataLoader) -> Iterator[Any]:
        source = observer.notify(observer.on_iterate, loader)
        batches = observer.unheard(original, loader)
        return WatchedBatches(batches, observer, source) if source else batches

    def take_weights(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        state = original(module, *args, **kwargs)
        observer.notify(observer.on_state_dict, module, state)
        return state

    def load_weights(original: Any, module: Any, /, state_dict: Any, *args: Any, **kw: Any) -> Any:
        observer.notify(observer.on_load_state_dict, state_dict)
        return original(module, state_dict, *args, **kw)

    def compile_code(original: Any, /, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if isinstance(model, nn.Module) or library_named(caller) is None:
            observer.notify(observer.on_compile)  # a library's own compiled helper may never run
        return original(model, *args, **kwargs)

    schedulers = lr_scheduler.LRScheduler, lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler
    for kind in (Optimizer, *schedulers):
        wrap(kind, "__init__", construct)
    wrap(DataLoader, "__iter__", iterate)
    wrap(nn.Module, "state_dict", take_weights)
    wrap(nn.Module, "load_state_dict", load_weights)
    wrap(torch, "compile", compile_code)
    for register, event in (
        (register_optimizer_step_pre_hook, observer.before_optimizer_step),
        (register_optimizer_step_post_hook, observer.after_optimizer_step),
    ):
        undo.enter_context(register(functools.partial(_on_step, observer, event)))
    undo.callback(observer.notify, observer.finish)
    return undo


def _on_step(observer: LoopObserver, event: Any, optimizer: Optimizer, *_: Any) -> None:
    observer.notify(event, optimizer)


class WatchedBatches:
    """Stands in for a loader's iterator, and tells the observer of each batch and of the end."""

    def __init__(self, batches: Iterator[Any], observer: LoopObserver, source: Pass) -> None:
        self._batches, self._observer, self._source = batches, observer, source

    def __iter__(self) -> "WatchedBatches":
        return self

    def __next__(self) -> Any:
        observer = self._observer
        observer.notify(observer.before_batch)
        try:
            batch = observer.unheard(next, self._batches)
        except StopIteration:
            self._source.complete = self._source.ended = True
            raise
        observer.notify(observer.on_batch, self._source, batch)
        return batch

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__getattribute__("_batches"), name)

    def __del__(self) -> None:
        self._source.ended = True
