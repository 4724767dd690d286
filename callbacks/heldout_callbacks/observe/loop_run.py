"""Tells training from evaluation in a loop that names neither.

A step is some calls of modules. It is training if it leads to gradients, and evaluation if it
runs the trained model and does not. A loader whose batches lead to training is a training loader.
A pass is one iteration over a loader. Only a few steps are watched, which means traced.
"""

import contextlib
import sys
import weakref
from collections import Counter, deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from heldout_callbacks import catalogue, journal
from heldout_callbacks.observe.batches import tensors_of
from heldout_callbacks.observe.models import is_copy_of
from heldout_callbacks.observe.run import Pass, Phase, Step
from heldout_callbacks.observe.samplers import batch_size_of, dataset_size, is_shuffled
from heldout_callbacks.observe.tensors import has_weights, held_by
from heldout_callbacks.observe.trace import Trace
from heldout_callbacks.observe.watcher import OPENING_STEPS, Watcher

MOST_CALLS = 32  # in one watched step, which generating text would otherwise never end
SAME_LOADERS = 8  # passes, after which new loaders with the same `_loader_key` count as one
KNOWN_DATASETS = 16  # how many recent datasets are kept alive, so that `_identify` knows them
COUNTED_STEPS = 16  # optimizer steps with every call hooked, to count batches without a loader
OPENING_CALLS = 24  # the most steps that are watched until the optimizer has made three


class LoopRun:
    """One run. `LoopObserver` calls it for each batch, outermost module call and optimizer step."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher, self.run = watcher, watcher.run
        self.compiled = False
        self.passes: list[Pass] = []  # those whose end the checks have not been told of
        self._layers = set(map(id, self.run.model.modules()))
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._pass_counts: Counter[tuple[Any, ...]] = Counter()  # by `_loader_key`
        self._names: dict[tuple[Any, ...], str] = {}  # of the evaluation loaders
        self._trained_on: set[int] = set()  # the training datasets, by `_identify`
        self._known: deque[tuple[Any, int]] = deque(maxlen=KNOWN_DATASETS)
        self._source: Pass | None = None  # of the latest batch, until an optimizer step uses it
        self._recent: deque[Any] = deque(maxlen=2)  # batches: Accelerate fetches one ahead
        self._calls: list[tuple[nn.Module, bool, bool]] = []  # module, training, grad enabled
        self._inputs: Tensor | None = None  # of the model's latest call with gradients
        self._passed_over = self._is_training = self._evaluated = self._had_gradients = False
        self._trains_in_train_mode = False
        self._watched = 0
        watcher.tell("begin")

    @property
    def in_batch(self) -> bool:
        return self._source is not None and not self._source.ended

    def holds(self, optimizer: Optimizer) -> bool:
        return held_by([optimizer]) <= set(map(id, self.run.model.parameters()))

    def add_schedulers(self, schedulers: list[Any]) -> None:
        """Keep the schedulers of this run's optimizers, except those inside another scheduler."""
        groups = [optimizer.param_groups for optimizer in self.run.optimizers]
        known = list(dict.fromkeys([*self.run.schedulers, *schedulers]))
        links = [link for scheduler in known for link in getattr(scheduler, "_schedulers", ())]
        self.run.schedulers = [
            scheduler
            for scheduler in known
            if scheduler not in links and any(scheduler.optimizer.param_groups is g for g in groups)
        ]

    # ---------------------------------------------------------------------------- passes

    def begin_pass(self, loader: Any) -> Pass:
        self.end_step()
        self.watcher.drop_step()  # a worker that is forked now must not inherit a tracer
        self._end_passes()
        key = self._loader_key(loader)
        number = self._numbers.get(loader, 0)
        if self._pass_counts[key] >= SAME_LOADERS:
            number = max(number, self._pass_counts[key])
        self._pass_counts[key] += 1
        source = Pass("", "", loader, number)
        with contextlib.suppress(TypeError):  # a stream has no length
            source.length = len(loader)
        self.passes.append(source)
        self.watcher.tell("begin_pass", source)
        return source

    def on_batch(self, source: Pass, batch: Any) -> bool:
        """Take a loader's batch, and return whether to hook the module calls that follow."""
        self._source, self._passed_over = source, False
        self._recent.append(batch)
        self.run.batch_id += 1
        source.add(batch)
        if self.compiled:
            if not source.phase and not self.run.model.training:
                source.phase = "eval"
        elif self._is_opening():  # from here, so that the batch is followed into the model
            self._begin_step()
        elif source.phase == "train" and self.watcher.training.passes_over():
            self._passed_over = self._had_gradients = True
        return not self._passed_over

    def _end_passes(self, everything: bool = False) -> None:
        """Tell the checks of ended passes. This waits, as a framework may fetch a batch ahead."""
        for source in [source for source in self.passes if source.ended or everything]:
            self.passes.remove(source)
            if source is self._source:
                self._source = None
            if source.phase == "eval" and not source.complete and source.batches <= 2:
                source.phase = ""  # a batch or two were only previewed
            if source.phase == "train":
                source.name = "train"
                self.run.epoch += 1
            elif source.phase == "eval":
                self._evaluated = True
                name = f"eval.{len(self._names)}" if self._names else "eval"
                source.name = self._names.setdefault(self._loader_key(source.loader), name)
            if source.phase:
                self._numbers[source.loader] = source.number + 1
                self.watcher.tell("end_pass", source)
            source.readers.clear()
            if source.phase == "train":
                self.run.batches += source.batches

    def _loader_key(self, loader: Any) -> tuple[Any, ...]:
        """A key that stays the same when a script builds its loader anew for each epoch."""
        rows = self._identify(loader.dataset), self._identify(getattr(loader.sampler, "indices", 0))
        return *rows, dataset_size(loader), is_shuffled(loader), batch_size_of(loader)

    def _identify(self, thing: Any) -> int:
        """A number for an object. Its `id` could pass to another once it has been freed."""
        for known, number in self._known:
            if known is thing:
                return number
        self._known.append((thing, self._known[-1][1] + 1 if self._known else 0))
        return self._known[-1][1]

    def _is_trained_on(self, source: Pass) -> bool:
        return source.phase == "train" or self._identify(source.loader.dataset) in self._trained_on

    def _mark_as_training(self) -> None:
        """Mark the latest batch's pass, and any other that is read in step with it."""
        for source in self.passes:
            if source.phase == "train":
                continue
            alongside = self._source and source.batches == self._source.batches > 1
            if source is self._source or (alongside and not source.phase and not source.ended):
                source.phase, self.run.training_pass = "train", source
                self._trained_on.add(self._identify(source.loader.dataset))
                self._trains_in_train_mode |= self.run.model.training

    # ----------------------------------------------------------------------------- steps

    def on_call(self, module: nn.Module, args: tuple[Any, ...]) -> bool:
        """Take the start of a module's forward, and return whether to hook later ones."""
        watcher, grad_on = self.watcher, torch.is_grad_enabled()
        if watcher.tracer and watcher.tracer.in_forward:
            return True
        if grad_on and self._source and self._source.ended and self._source.phase == "eval":
            self._source = None
        if module is self.run.model and grad_on and self._source is None:
            self._count_batch(args[0] if args else None)
        if self._passed_over:
            return self.run.steps < COUNTED_STEPS
        if not has_weights(module):
            return True
        if self._starts_another_step(module, grad_on):
            self.end_step()
        if watcher.step is None:
            picker = watcher.training if grad_on else watcher.evaluation
            opens = self._source.batches == 1 if self._source else grad_on != self._had_gradients
            self._had_gradients = grad_on
            if not picker.picks(opens, self.run.steps) and not self._is_opening():
                self._passed_over = True
                return self.run.steps < COUNTED_STEPS
            self._begin_step()
            if watcher.tracer:  # its own hook came too late for this call
                watcher.tracer.enter_module(module, args)
        self._calls.append((module, module.training, grad_on))
        return True

    def _count_batch(self, inputs: Any) -> None:
        """Without a loader, count new inputs as a batch, unless they are adversarial examples."""
        if isinstance(inputs, Tensor) and inputs is not self._inputs:
            if self._inputs is None or not self._inputs.requires_grad:
                self.run.batch_id += 1
            self._inputs = inputs

    def _is_opening(self) -> bool:
        """Whether this is among the first steps of an early pass, or of a run without a loader."""
        if self._source:
            return self._source.number < 2 and self._source.batches <= OPENING_STEPS
        return self.run.steps < OPENING_STEPS and self._watched < OPENING_CALLS

    def _starts_another_step(self, module: nn.Module, grad_on: bool) -> bool:
        tracer = self.watcher.tracer
        if len(self._calls) >= MOST_CALLS or (tracer and tracer.trace.differentiates):
            return True
        return id(module) in self._layers and any(
            had_grad != grad_on or (called is module and mode != module.training)
            for called, mode, had_grad in self._calls
            if id(called) in self._layers
        )

    def _begin_step(self) -> None:
        self._watched += 1
        batches = list(self._recent) if self._source else []
        step = Step("", self._source, batches[-1] if batches else None)
        self.watcher.begin_step(step, batches, compiled=self.compiled)

    def begin_training(self) -> None:
        if not self._is_training:
            self._is_training = True
            with torch._C.DisableTorchFunction():  # or the checks' own work would be traced
                self.watcher.tell("prepare")
                self.watcher.tell("begin_training")

    def on_optimizer_step(self, optimizer: Optimizer) -> None:
        run, watcher = self.run, self.watcher
        opens = self._source is not None and self._source.batches <= 2
        if self.compiled and watcher.training.picks(opens, run.steps):
            self._begin_step()
        if not self._is_in_held_out_pass():
            self._mark_as_training()
        run.steps += 1
        self.end_step(optimizer)
        self._source, self._passed_over = None, False
        watcher.tell_progress(run.steps, opens)

    def _is_in_held_out_pass(self) -> bool:
        """Whether the model was put in eval mode for a loader that it is not trained on."""
        source = self._source
        if not source or not self._trained_on or self._is_trained_on(source):
            return False
        return self._trains_in_train_mode and not self.run.model.training

    def end_step(self, optimizer: Optimizer | None = None) -> None:
        """End the watched step if anything has happened in it, and decide what it was."""
        if not self._calls and optimizer is None:
            return
        step, calls, self._calls = self.watcher.drop_step(), self._calls, []
        if step is None:
            return
        step.phase = "train" if optimizer else self._phase_of(step, calls)
        if optimizer and self._is_in_held_out_pass():
            step.phase, step.optimizers = "eval", [optimizer]
        if step.phase == "train":
            self.begin_training()
            self._mark_as_training()
            if optimizer:
                step.optimizers = [optimizer]
            else:  # with several optimizers, it is unknown which will step
                step.optimizers = [] if len(self.run.optimizers) > 1 else self.run.optimizers
            for module, _, _ in calls:
                if id(module) not in self._layers and module not in self.run.others:
                    self.run.others.append(module)
        elif step.phase == "eval":
            self._evaluated = True
            if step.source and not step.source.phase:
                step.source.phase = "eval"
        if step.phase:
            self.watcher.tell("end_step", step)

    def _phase_of(self, step: Step, calls: list[tuple[nn.Module, bool, bool]]) -> Phase:
        """The phase of a step that no optimizer ended, or "" for neither, as for a teacher."""
        own = [mode for module, mode, _ in calls if id(module) in self._layers]
        if step.trace is None:
            return ""
        if step.trace.differentiates:
            return "train" if any(own) else ""
        if step.source:
            own += [mode for module, mode, _ in calls if is_copy_of(module, self.run.model)]
        if not any(own):
            return "eval" if own else ""
        # In train mode, only held-out rows or a score show that this was meant as an evaluation.
        if not self.run.steps:
            return ""
        if step.source:
            return "" if self._is_trained_on(step.source) else "eval"
        given = [forward.args[0] for forward in step.trace.forwards if forward.args]
        trained_on = [self._inputs, *tensors_of(list(self._recent))]
        seen = any(x is known for x in given for known in trained_on)
        had_grad = any(grad_on for _, _, grad_on in calls)
        return "eval" if _is_scored(step.trace) and not seen and not had_grad else ""

    def finish(self) -> None:
        run, reporter = self.run, self.watcher.reporter
        self.end_step()
        self.watcher.drop_step()
        self._end_passes(everything=True)
        if self._is_training:
            # A score may have ended the loop, and an exception certainly did.
            run.stopped_early = hasattr(sys, "last_value") or (None if self._evaluated else False)
            reason = "scores, monitors and the test lock are seen only under Lightning's Trainer"
            reporter.skip("selection", reason)
            if not self._evaluated:
                reason = "the trained model was not seen to be evaluated"
                reporter.skip("evaluation", reason, catalogue.needing("evaluation"))
            self.watcher.tell("end_training")
            ran = catalogue.needing("training", "evaluation") - reporter.left_out
            journal.write(ran=sorted(ran))
        self.watcher.close()


def _is_scored(trace: Trace) -> bool:
    """Whether an output is compared with data, outside the model."""
    return any(
        any(value.predicted for value in op.inputs) and any(value.given for value in op.inputs)
        for op in trace.ops
        if (op.is_loss or op.name == "eq") and not op.modules[1:]
    )
