"""Tells the checks what happens in a run, and picks the few steps that are worth tracing."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from heldout_callbacks.findings import Reporter
from heldout_callbacks.observe.run import Check, RunView, Step
from heldout_callbacks.observe.tensors import modes_of
from heldout_callbacks.observe.tracer import Tracer, is_compiled

# How a program is wired shows early. Tracing slows a step severalfold, so later ones are rare.
OPENING_STEPS = 3  # of each phase, traced in a row to learn what varies by design
EARLY_PASSES, EARLY_BATCHES = 12, 200  # within both, the first step of every pass is traced
BATCHES_BETWEEN = 1000  # training batches between the later traced steps
MOST_STATES = 32  # new combinations of train/eval modes and dropout rates that get a traced step
ALWAYS_READ, THEN_EVERY = 64, 8  # steps at which the modes are read: a change that matters lasts
ALWAYS_TOLD = 32  # `progress` is called for each of this many first training batches

_TRACED = (  # the checks that need a trace
    *("random-in-eval", "rows-interact", "autograd-in-eval", "loss-broadcasts"),
    *("loss-wrong-input", "labels-not-shifted", "future-tokens-seen", "batchnorm-stale"),
)
_TRAINING, _RATE = attrgetter("training"), attrgetter("p")


class StepPicker:
    """Picks a phase's first steps, a step now and then, and any after a mode or rate changes."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._passes = self._steps = self._last_picked = 0
        self._states: set[tuple[Any, ...]] = set()
        self._read_layers()

    def _read_layers(self) -> None:
        self._layers = list(self._model.modules())
        self._dropouts = [layer for layer in self._layers if isinstance(layer, _DropoutNd)]

    def passes_over(self) -> bool:
        """Whether to skip the next step without reading the modes. If so, it has been counted."""
        if self._steps < ALWAYS_READ or (self._steps + 1) % THEN_EVERY == 0:
            return False
        self._steps += 1
        return True

    def picks(self, opens_pass: bool, trained: int) -> bool:
        """Whether to trace this step. Call once a step; `trained` is the batches trained so far."""
        if opens_pass:
            self._passes += 1
            self._read_layers()
        elif self.passes_over():
            return False
        self._steps += 1
        early = self._passes <= 2 or (self._passes <= EARLY_PASSES and trained < EARLY_BATCHES)
        due = self._steps <= OPENING_STEPS or (opens_pass and early)
        due |= trained - self._last_picked >= BATCHES_BETWEEN
        state = (*map(_TRAINING, self._layers), *map(_RATE, self._dropouts))
        if state not in self._states and len(self._states) < MOST_STATES:
            self._states.add(state)
            due = True
        if due:
            self._last_picked = trained
        return due


class Watcher:
    """Passes one run's events to its checks, and starts and stops the tracing of steps."""

    def __init__(self, run: RunView, checks: list[Check], reporter: Reporter) -> None:
        self.run, self.checks, self.reporter = run, checks, reporter
        self.training, self.evaluation = StepPicker(run.model), StepPicker(run.model)
        self.step: Step | None = None
        self.tracer: Tracer | None = None
        self._next_progress = 0

    def tell(self, event: str, *args: Any) -> None:
        """Call one of `Check`'s methods on each check. A failure is listed, and the run goes on."""
        for check in self.checks:
            try:
                getattr(check, event)(self.run, *args)
            except Exception:
                if event in check.unshielded:
                    raise
                with check.reporter.attempt(check.name, check.covers):
                    raise

    def tell_progress(self, count: int, opens_pass: bool) -> None:
        """Send `progress` if it is due. Call at each training batch or step, with their count."""
        if opens_pass or count <= ALWAYS_TOLD or count >= self._next_progress:
            self._next_progress = count + count // 16
            self.tell("progress")

    def begin_step(
        self,
        step: Step,
        batches: Iterable[Any],
        within_step: Callable[[], bool] | None = None,
        disposable: bool = False,
        compiled: bool = False,
    ) -> None:
        """Watch a step. The other arguments are `Tracer`'s, and whether to expect compiled code."""
        self.drop_step()
        self.step, model = step, self.run.model
        step.flags = modes_of(model)
        self.tell("begin_step", step)
        with self.reporter.attempt("tracing", _TRACED):
            # Run eagerly, a compiled model would give other numbers.
            compiled = compiled or is_compiled(model)
            scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules())
            if scripted or (compiled and not disposable):
                reason = "compiled code hides its operations, so only layers' flags are read"
                self.reporter.skip("modes-in-compiled-code", reason, _TRACED)
            if disposable or not compiled:
                self.tracer = Tracer(model, batches, within_step, disposable)

    def drop_step(self) -> Step | None:
        """Stop watching, and return the step with its trace."""
        step, tracer, self.step, self.tracer = self.step, self.tracer, None, None
        if step and tracer:
            step.trace = tracer.stop()
            if tracer.failure:
                with self.reporter.attempt("tracing"):
                    raise tracer.failure
        return step

    def close(self) -> None:
        self.drop_step()
        self.tell("close")
