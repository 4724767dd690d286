"""Checks that dropout and BatchNorm behave as each phase requires, all through a run."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from heldout_callbacks.findings import Finding
from heldout_callbacks.modes import messages as say
from heldout_callbacks.modes.between_steps import BetweenSteps
from heldout_callbacks.modes.history import OPENING_STEPS, TrainingModes
from heldout_callbacks.modes.parts import Parts, Statistics, statistics
from heldout_callbacks.modes.uses import ModeUses, Use, declared_uses
from heldout_callbacks.observe.batches import batch_rows
from heldout_callbacks.observe.check import EARLY_PASSES, Check
from heldout_callbacks.observe.sources import is_stock
from heldout_callbacks.observe.tensors import moved, snapshot
from heldout_callbacks.observe.tracing import MOST_CALLS, is_compiled
from heldout_callbacks.selection.monitors import is_selecting

_TRAINING, _RATE = attrgetter("training"), attrgetter("p")


class _Schedule:
    """Picks the few steps of a phase that are watched, since watching slows a step down."""

    STEPS_BETWEEN, MOST_STATES = 1000, 32

    def __init__(self) -> None:
        self.passes = self.steps = self._last_step = 0
        self._states: set[tuple[Any, ...]] = set()

    def begin_pass(self, module: nn.Module, step: int) -> None:
        self.passes += 1
        young = self.passes <= 2 or (self.passes <= 12 and step < 200)
        self.due = young or step - self._last_step >= self.STEPS_BETWEEN
        if self.due:
            self._last_step = step
        self.modules = list(module.modules())
        self._dropouts = [m for m in self.modules if isinstance(m, _DropoutNd)]

    def picks(self, opening: bool) -> bool:
        """The opening steps of a pass that is due, and any step after a flag or rate changes."""
        self.steps += 1
        if not opening and self.steps > 64 and self.steps % 8:  # a change that matters lasts
            return False
        state = (*map(_TRAINING, self.modules), *map(_RATE, self._dropouts))
        if state in self._states or len(self._states) >= self.MOST_STATES:
            return opening and self.due
        self._states.add(state)
        return True


class ModeCheck(Check, tests_too=True):
    """Watches the operations of a few real steps, and names the module that misbehaves.

    Args:
        allow: Waivers, each a check's id or `id:place`.

    Example:
        Trainer(callbacks=[ModeCheck(allow=["dropout-in-eval:decoder.prenet"])])
    """

    fit_checks = (
        *("dropout-off-in-training", "batchnorm-off-in-training", "frozen-statistics-move"),
        *("mode-changed", "dropout-rate-changed"),
    )
    validation_checks = (
        *("dropout-in-eval", "batchnorm-learns-in-eval", "batch-statistics-in-eval"),
        *("autograd-in-eval", "weights-learn-in-eval"),
    )

    def _reset(self) -> None:
        self._step: ModeUses | None = None
        self._between: BetweenSteps | None = None
        self._forget()

    def _forget(self) -> None:
        self._stop()
        if self._between:
            self._between.close()
        self._between = None
        self._training, self._evaluation = _Schedule(), _Schedule()
        self._running: list[Statistics] | None = None
        self._weights: list[tuple[Tensor, Tensor]] = []
        self._history: TrainingModes | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._forget()
        self._history = TrainingModes(pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training.begin_pass(pl_module, trainer.global_step)
        if self._training.due and self._history:
            self.reporter.report_merged(self._history.judge_frozen(trainer))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int
    ) -> None:
        if self._between:
            self._judge_between(pl_module)
        if not self._training.passes:  # a resume in mid-epoch starts no epoch
            self.on_train_epoch_start(trainer, pl_module)
        if self._training.picks(index == 0 or self._training.steps < OPENING_STEPS):
            self._awaits_batch_end = True
            self._flags = {id(module): module.training for module in self._training.modules}
            self._start(trainer, ModeUses(pl_module, rows=None), batch, index)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._step and self._history:
            uses = self._finish(self._step)
            self.reporter.report_merged(self._history.judge_step(trainer, uses, self._flags))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        self._judge_between(pl_module)
        if self._history:
            self.reporter.report_merged(self._history.judge_frozen(trainer))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        self._evaluation.begin_pass(pl_module, trainer.global_step)
        self._running = None

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int, loader: int = 0
    ) -> None:
        twice = self._evaluation.passes <= 2 and not trainer.sanity_checking
        if self._evaluation.picks(opening=index == 0 or (index == 1 and twice)):
            early = is_selecting(trainer) and self._evaluation.passes <= EARLY_PASSES
            if early and index == 0 and not self._between and not is_compiled(pl_module):
                self._between = BetweenSteps(pl_module, batch)
            # Other ranks' statistics are overwritten by the first one's as the pass begins.
            if self._running is None and trainer.is_global_zero:
                self._running = list(statistics(Parts(pl_module)))
            weights = [p for p in pl_module.parameters() if not nn.parameter.is_lazy(p)]
            self._weights = [(p, snapshot(p)) for p in weights[-2:] + weights[:2]]
            self._start(trainer, ModeUses(pl_module, batch_rows(batch)), batch, index)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        index: int,
        loader: int = 0,
    ) -> None:
        step = self._step
        if step:
            uses = self._finish(step)
            self.reporter.report_merged(self._judge_evaluation(step, uses, _stage(trainer)))
        # Batches 1, 2, 4, 8...: later hooks may swap in averaged weights, statistics and all.
        if self._running and not index & (index + 1):
            drifted = [layer.module for layer in self._running if layer.buffers_moved()]
            self._report_learners(pl_module, drifted, _stage(trainer))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._forget()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._forget()

    def _start(self, trainer: Trainer, step: ModeUses, batch: Any, index: int) -> None:
        self._stop()
        self._step, self._seen = step, step.start(trainer, batch, index)
        scripted = any(isinstance(m, torch.jit.ScriptModule) for m in step.module.modules())
        if scripted or not self._seen:
            reason = "compiled code hides its operations, so only layers' flags are read"
            self.reporter.skip("modes-in-compiled-code", reason)

    def _stop(self) -> None:
        if self._step:
            self._step.stop()
        self._step = None

    def _finish(self, step: ModeUses) -> list[Use]:
        self._step = None
        step.finish()
        uses = step.uses()
        if self._seen and not step.module.trainer.training:
            return uses
        # An idle layer may make no call at all, and SyncBatchNorm makes others.
        heard = {id(use.module) for use in uses if use.rate != 0}
        unheard = (use for use in declared_uses(step.module) if id(use.module) not in heard)
        return uses + [use for use in unheard if not (self._seen and _always_calls(use.module))]

    def _judge_evaluation(self, step: ModeUses, uses: list[Use], stage: str) -> Iterator[Finding]:
        parts = Parts(step.module)
        idle = {use.site for use in uses if not use.active}
        sampling = step.is_sampling(uses)
        for use in (use for use in uses if use.active):
            where = parts.name(use.module)
            if use.kind == "dropout":
                yield say.dropout_in_eval(use, where, stage, sampling or use.site in idle)
            elif use.updates_statistics:
                yield say.statistics_learn_in_eval(where, stage, use)
            else:
                yield say.batch_statistics_in_eval(use, where, stage)
        if step.graph_at and not step.differentiates and step.calls < MOST_CALLS:
            yield say.autograd_in_eval(parts.name(step.module), stage, step.graph_at)
        if step.differentiates and any(moved(*pair) for pair in self._weights):
            yield say.weights_learn_in_eval(parts.name(step.module), stage)

    def _judge_between(self, module: LightningModule) -> None:
        between, self._between = self._between, None
        if between:
            between.close()
            self._report_learners(module, between.learners, "validation")

    def _report_learners(self, root: LightningModule, layers: list[nn.Module], stage: str) -> None:
        names = map(Parts(root).name, layers) if layers else ()
        self.reporter.report_merged(say.statistics_learn_in_eval(name, stage) for name in names)


def _stage(trainer: Trainer) -> str:
    return "testing" if trainer.testing else "validation"


def _always_calls(module: nn.Module) -> bool:
    """Torch's own layers, which were not used if nothing was heard of them."""
    hidden = isinstance(module, nn.SyncBatchNorm | nn.MultiheadAttention)
    return not hidden and is_stock(module)
