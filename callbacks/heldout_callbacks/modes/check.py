"""Checks that dropout and BatchNorm behave as each phase requires, all through a run."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from heldout_callbacks.catalogue import finding, of_kind
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.modes.between_steps import BetweenSteps
from heldout_callbacks.modes.evaluation import BACK_TO_EVAL, judge_evaluation
from heldout_callbacks.modes.experiments import run_experiments
from heldout_callbacks.modes.history import TrainingModes
from heldout_callbacks.modes.parts import Parts
from heldout_callbacks.observe.run import PHASE_NAMES, Check, Pass, RunView, Step
from heldout_callbacks.observe.sandbox import experiment
from heldout_callbacks.observe.tensors import moved, sample_of_weights
from heldout_callbacks.observe.tracer import is_compiled

EARLY_VALIDATIONS = 3  # `BetweenSteps` watches the hooks that run around this many first ones


class Modes(Check):
    name, covers = "ModeCheck", of_kind("modes")

    def begin(self, run: RunView) -> None:
        self._history: TrainingModes | None = None
        self._between: BetweenSteps | None = None
        self._experimented = False
        self._weights = b""  # a sample of the weights as the traced evaluation step began
        # What evaluation has changed. It is a fault only if nothing puts it back.
        self._changed_buffers: dict[nn.Module, tuple[str, dict[str, Tensor]]] = {}
        self._changed_weights: tuple[str, bytes] | None = None

    def prepare(self, run: RunView) -> None:
        self._history = TrainingModes(run)

    def progress(self, run: RunView) -> None:
        if self._between or self._changed_buffers or self._changed_weights:
            self._judge_changes(run)

    def begin_step(self, run: RunView, step: Step) -> None:
        source = step.source
        if not run.trainer or step.phase == "train" or source is None:
            return
        self._weights = sample_of_weights(run.model)
        early = run.stage == "fit" and not source.sanity and source.number < EARLY_VALIDATIONS
        if early and source.batches == 1 and not self._between and not is_compiled(run.model):
            self._between = BetweenSteps(run.model, step.batch)

    def end_step(self, run: RunView, step: Step) -> None:
        if step.phase == "train":
            if self._history:
                self.reporter.report_merged(self._history.judge_step(step))
            return
        found = list(judge_evaluation(run, step))
        self.reporter.report_merged(found)
        if step.trace:
            for layer, buffers in step.trace.changed_buffers.items():
                if id(layer) in step.flags:
                    self._changed_buffers.setdefault(layer, (step.phase, buffers))
            if step.trace.differentiates and self._weights:
                self._changed_weights = self._changed_weights or (step.phase, self._weights)
        if not run.trainer:
            if step.optimizers:
                self._changed_weights = step.phase, b""
            self._judge_changes(run)
        trained = run.batches > 0 or run.steps > 0 or run.stage != "fit"
        if trained and not self._experimented:
            self._experimented = True
            # Dropout or batch statistics would explain whatever the experiments show.
            explained = any(f.check.startswith(("dropout", "batch")) for f in found)
            if not explained and not (step.trace and step.trace.changed_buffers):
                with experiment(self.reporter, "rows-interact", ()):
                    self.reporter.report_merged(run_experiments(run, step))

    def end_pass(self, run: RunView, source: Pass) -> None:
        if source.phase == "train" and self._history and source.is_sampled:
            self.reporter.report_merged(self._history.judge_frozen())

    def end_training(self, run: RunView) -> None:
        self._judge_changes(run)
        if self._history:
            self.reporter.report_merged(self._history.judge_frozen())

    def close(self, run: RunView) -> None:
        self._history = None
        if self._between:
            self._between.close()
        if run.stage != "fit":
            self._judge_changes(run)
        self._changed_buffers, self._between = {}, None

    def _judge_changes(self, run: RunView) -> None:
        between, buffers, weights = self._between, self._changed_buffers, self._changed_weights
        self._between, self._changed_buffers, self._changed_weights = None, {}, None
        found = []
        if between:
            between.close()
            found += [_learns(run, layer, "val", "warning") for layer in between.learners]
        for layer, (phase, before) in buffers.items():
            if any(moved(getattr(layer, name), values) for name, values in before.items()):
                # Test-time adaptation may be intended, but during a fit it is a leak.
                certain = isinstance(layer, _BatchNorm) and phase == "val" and run.stage == "fit"
                found.append(_learns(run, layer, phase, "error" if certain else "warning"))
        if weights and weights[1] != sample_of_weights(run.model):
            message = (
                f"{PHASE_NAMES[weights[0]]} updated the weights, so its rows are not held out."
            )
            fix = "step the optimizer in training only, or adapt a copy of the model"
            where = type(run.model).__name__
            found.append(finding("weights-learn-in-eval", "warning", where, message, fix))
        self.reporter.report_merged(found)


def _learns(run: RunView, layer: nn.Module, phase: str, severity: Severity) -> Finding:
    is_norm = isinstance(layer, _BatchNorm)
    what = "running statistics" if is_norm else "buffers"
    message = f"its {what} are updated from {PHASE_NAMES[phase]} rows, which leak into the model."
    fix = BACK_TO_EVAL if is_norm else "update them only if self.training, and call eval()"
    return finding("batchnorm-learns-in-eval", severity, Parts(run.model).name(layer), message, fix)
