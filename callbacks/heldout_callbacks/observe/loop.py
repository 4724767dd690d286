"""Finds the runs in a script that uses no Lightning Trainer, and hands each its events.

A run is the training of one model by its optimizers.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from heldout_callbacks.findings import Reporter
from heldout_callbacks.observe.loop_run import LoopRun
from heldout_callbacks.observe.models import model_of
from heldout_callbacks.observe.run import Check, Pass, RunView, under_lightning
from heldout_callbacks.observe.tensors import held_by
from heldout_callbacks.observe.tracer import WRAPPERS, is_capturing_graph
from heldout_callbacks.observe.watcher import Watcher

MOST_RUNS = 16  # a sweep repeats its wiring, and finding each model takes a search of the heap


class LoopObserver:
    """Takes the events that `patches.install` sends, and tells the checks what they mean.

    Args:
        make_checks: Makes the checks for one run.
        reporter: Where they report.
    """

    def __init__(self, make_checks: Callable[[Reporter], list[Check]], reporter: Reporter) -> None:
        self._make_checks, self._reporter = make_checks, reporter
        self._thread = threading.get_ident()
        self.muted = False  # while the guards or a loader are at work
        self._compiled = False
        self._made: list[weakref.ref] = []  # optimizers and schedulers that no run has yet
        self._runs = 0
        self._hook: Any = None
        self._loop: LoopRun | None = None

    def notify(self, event: Callable[..., Any], *args: Any) -> Any:
        """Handle an event, unless it comes from the guards' own work. It never raises."""
        if is_capturing_graph() or self.muted or under_lightning:
            return None
        if threading.get_ident() != self._thread:
            return None
        self.muted = True
        try:
            return event(*args)
        except Exception as error:
            self._reporter.skip("loop", f"the check failed with {type(error).__name__}: {error}")
            return None
        finally:
            self.muted = False

    def unheard(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Call a function and ignore its events, as a dataset may call modules or other loaders."""
        before, self.muted = self.muted, True
        try:
            return function(argument)
        finally:
            self.muted = before

    def _listen(self, on: bool) -> None:
        """Add or remove the hook on module calls, which slows every layer while it is there."""
        on = on and not self._compiled
        if on and self._hook is None:
            self._hook = register_module_forward_pre_hook(self._before_forward)
        elif not on and self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _before_forward(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.notify(self._on_call, module, args)

    # ------------------------------------------------------------------------------ runs

    def on_made(self, made: Any) -> None:
        self._made.append(weakref.ref(made))
        loop = self._loop
        if isinstance(made, Optimizer) and loop and loop.in_batch and not loop.holds(made):
            self._made.pop()  # made within a batch, it trains a throwaway copy of the model
        self._listen(True)

    def on_compile(self) -> None:
        self._compiled = True
        self._listen(False)
        if self._loop:
            self._loop.end_step()
            self._loop.compiled = True

    def _current(self) -> LoopRun | None:
        """Assign any new optimizers and schedulers to a run, and return the run in progress."""
        if not self._made:
            return self._loop
        made, self._made = [reference() for reference in self._made], []
        optimizers = [thing for thing in made if isinstance(thing, Optimizer)]
        schedulers = [thing for thing in made if thing and not isinstance(thing, Optimizer)]
        loop = self._loop
        if loop and optimizers:
            run = loop.run
            replaces = bool(held_by(optimizers) & held_by(run.optimizers))
            if not replaces and all(map(loop.holds, optimizers)):  # for a part that was frozen
                run.optimizers += optimizers
                optimizers = []
            elif not replaces and not run.steps:  # the other side of a GAN, made late
                optimizers, schedulers = run.optimizers + optimizers, run.schedulers + schedulers
        if optimizers:
            self._begin_run(optimizers)
        if self._loop:
            self._loop.add_schedulers(schedulers)
        return self._loop

    def _begin_run(self, optimizers: list[Optimizer]) -> None:
        self.finish()
        self._runs += 1
        if self._runs > MOST_RUNS:
            self._reporter.skip("later-runs", f"only the first {MOST_RUNS} fits were watched")
            return
        run = RunView(model_of(optimizers), optimizers=optimizers)
        if dist.is_available() and dist.is_initialized():
            run.world_size, run.rank = dist.get_world_size(), dist.get_rank()
        self._reporter.begin_fit()
        self._loop = LoopRun(Watcher(run, self._make_checks(self._reporter), self._reporter))
        self._loop.compiled = self._compiled
        self._listen(True)

    def finish(self) -> None:
        loop, self._loop = self._loop, None
        self._listen(False)
        if loop:
            loop.finish()

    # ---------------------------------------------------------------------------- events

    def on_iterate(self, loader: Any) -> Pass | None:
        loop = self._current()
        return loop.begin_pass(loader) if loop else None

    def before_batch(self) -> None:
        if self._loop:
            self._loop.end_step()

    def on_batch(self, source: Pass, batch: Any) -> None:
        if self._loop and source in self._loop.passes:
            self._listen(self._loop.on_batch(source, batch))
        else:
            self._listen(self._loop is not None)

    def _on_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if type(module).__name__ not in WRAPPERS:
            loop = self._current()
            self._listen(loop is not None and loop.on_call(module, args))

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        loop = self._current()
        if loop and optimizer in loop.run.optimizers:
            loop.begin_training()

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._loop and optimizer in self._loop.run.optimizers:
            self._loop.on_optimizer_step(optimizer)
            self._listen(True)

    def on_state_dict(self, module: nn.Module, state: Any) -> None:
        if self._loop and module is self._loop.run.model:
            self._loop.watcher.tell("weights_taken", state)

    def on_load_state_dict(self, state: Any) -> None:
        if self._loop:
            self._loop.end_step()
            self._loop.watcher.tell("weights_loaded", state)
            self._listen(True)
