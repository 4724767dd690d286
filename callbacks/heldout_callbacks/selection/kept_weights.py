"""Checks that weights which a program keeps by itself, as its best, are the ones that it scores."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding
from heldout_callbacks.observe.run import Check, Pass, RunView
from heldout_callbacks.observe.tensors import is_trainable, moved, sample_of, sample_of_weights

_CHECK = "last-weights-tested"
_LOAD = "load the best weights before testing"


class KeptWeights(Check):
    """Outside Lightning it sees `state_dict` calls. Under it, it sees what the callbacks hold."""

    name, covers = "kept-weights", (_CHECK,)

    # The last weights, and what to report if they are tested, perhaps by another Trainer.
    _unloaded: tuple[bytes, Finding] | None = None

    def begin(self, run: RunView) -> None:
        self._taken = WeakIdKeyDictionary()  # a tensor of each state_dict: the step it was taken at
        self._began = WeakIdKeyDictionary()  # each pass: the step at which it began
        self._kept: list[int] = []  # the steps at which weights were taken
        self._validated: list[int] = []  # the steps at which the first evaluation loader was scored
        self._tested: int | None = None  # the last step at which a new loader was scored
        self._loaded = -1  # the last step at which weights were loaded
        self._held_at_first: set[str] | None = None
        self._held: dict[str, Any] = {}  # `_held_states` as the latest validation began

    close = begin

    def weights_taken(self, run: RunView, state: Mapping[str, Any]) -> None:
        self._kept.append(run.steps)
        for tensor in _aliases(state, run.model):
            self._taken[tensor] = run.steps

    def weights_loaded(self, run: RunView, state: Mapping[str, Any]) -> None:
        self._loaded = run.steps
        taken = [self._taken.get(tensor) for tensor in _aliases(state, run.model)]
        if taken and taken[0] is not None and taken[0] < run.steps:
            self.reporter.report(_by_reference("", f"at step {taken[0]} of {run.steps}"))

    def begin_pass(self, run: RunView, source: Pass) -> None:
        if not run.trainer:
            self._began[source] = run.steps

    def end_pass(self, run: RunView, source: Pass) -> None:
        if source.phase != "eval" or run.trainer:
            return
        if source.name == "eval":
            self._validated.append(self._began[source])
        elif source.number == 0:
            self._tested = self._began[source]

    def begin_evaluation(self, run: RunView, passes: list[Pass]) -> None:
        if run.stage == "test" and self._unloaded:
            if self._unloaded[0] == sample_of_weights(run.model):
                self.reporter.report(self._unloaded[1])
        elif run.stage == "fit" and not run.trainer.sanity_checking:
            self._held = dict(_held_states(run))
            if self._held_at_first is None:  # an average of the weights holds the live ones
                self._held_at_first = set(self._held)

    def end_fit(self, run: RunView) -> None:
        """Judge the weights that were kept after some validation, and not after the last."""
        self._unloaded, live = None, dict(run.model.named_parameters())
        for name, state in _held_states(run):
            is_earlier = self._held.get(name) is state
            if not is_earlier or name in (self._held_at_first or ()):
                continue
            if _aliases(state, run.model):
                self.reporter.report(_by_reference(name, "after an earlier validation"))
            elif any(moved(live[key], sample_of(state[key])) for key in live.keys() & state.keys()):
                message = "it kept earlier weights, but the model is tested with other ones."
                found = finding(_CHECK, "warning", name, message, _LOAD)
                self._unloaded = sample_of_weights(run.model), found

    def end_training(self, run: RunView) -> None:
        kept = [place for place, step in enumerate(self._validated) if step in self._kept]
        if self._tested != run.steps or self._loaded == run.steps or not kept:
            return
        # Checkpoints at a fixed interval are for resuming. Any others were chosen by a score.
        gaps = {later - earlier for earlier, later in pairwise(kept)}
        left = len(self._validated) - 1 - kept[-1]
        periodic = not gaps or (len(gaps) == 1 and left < max(gaps))
        if left and not periodic:
            message = (
                f"weights were last kept after validation {kept[-1] + 1} of "
                f"{len(self._validated)}, but the last weights were tested."
            )
            self.reporter.report(finding(_CHECK, "warning", "", message, _LOAD))


def _by_reference(where: str, when: str) -> Finding:
    message = (
        f"the weights that were kept {when} share their memory with the live ones, so they are "
        "the last weights and loading them restores nothing."
    )
    return finding(_CHECK, "warning", where, message, "keep copy.deepcopy(model.state_dict())")


def _aliases(state: Mapping[str, Any], model: nn.Module) -> list[Tensor]:
    """The tensors of a state_dict that share their memory with a trainable parameter."""
    tensors = [value for value in state.values() if type(value) is Tensor and not value.is_sparse]
    if not tensors:
        return []
    weights = filter(is_trainable, model.parameters())
    live = {p.data_ptr() for p in weights if type(p) is nn.Parameter} - {0}
    return [tensor for tensor in tensors if tensor.data_ptr() in live]


def _held_states(run: RunView) -> Iterator[tuple[str, Any]]:
    """The dicts of tensors that the module and the callbacks hold, in a run of one process."""
    for owner in (run.model, *run.trainer.callbacks) if run.world_size == 1 else ():
        for name, value in vars(owner).items():
            is_state = isinstance(value, dict) and type(next(iter(value.values()), None)) is Tensor
            if is_state and name != "_buffers":
                yield f"{type(owner).__name__}.{name}", value
