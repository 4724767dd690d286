"""A training run as the checks see it, whichever framework drives it."""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from heldout_callbacks.findings import Reporter
from heldout_callbacks.observe.loaders import from_all_ranks
from heldout_callbacks.observe.trace import Trace

# "eval" is an evaluation that nothing has named as validation or test. "" is not yet known.
Phase = Literal["train", "val", "test", "eval", ""]
PHASE_NAMES = {"val": "validation", "test": "testing", "eval": "evaluation"}
# The callbacks whose Trainer is running. Meanwhile the observer of other loops stands aside.
under_lightning: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(eq=False)
class Pass:
    """One pass over a data loader."""

    phase: Phase
    name: str  # such as "train", "val", or "val.1" for a second loader
    loader: Any
    number: int  # how many passes over this loader came before, the sanity check aside
    length: float = math.inf  # the batches that it will take, where that is known
    sanity: bool = False  # whether it is Lightning's sanity check
    complete: bool = False  # whether it has reached the loader's end
    ended: bool = False  # whether no more batches will come, complete or not
    batches: int = 0
    # A check may add a function here, which is then given each batch.
    readers: list[Callable[[Any], None]] = field(default_factory=list)

    @property
    def is_sampled(self) -> bool:
        """Whether its number is 0, 1, 2, 4, 8 and so on: the passes that get the costly checks."""
        return self.number & (self.number - 1) == 0

    def add(self, batch: Any) -> None:
        self.batches += 1
        for read in self.readers:
            read(batch)


@dataclass(eq=False)
class Step:
    """One of the few steps that are watched closely."""

    phase: Phase
    source: Pass | None  # None if no loader gave its data
    batch: Any
    flags: dict[int, bool] = field(default_factory=dict)  # `modes_of` the model as the step began
    trace: Trace | None = None  # None if compiled code hides the operations
    optimizers: list[Optimizer] = field(default_factory=list)  # those that may have stepped
    rerun: Callable[[], Any] | None = None  # runs the user's whole step again


@dataclass(eq=False)
class RunView:
    """One call of Lightning's fit, validate or test, or one model's training in any other loop."""

    model: nn.Module
    trainer: Any = None  # Lightning's, if it drives the run
    stage: str = "fit"  # Lightning's stage, or "rescore" for a test on rows that the fit used
    optimizers: list[Optimizer] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)
    others: list[nn.Module] = field(default_factory=list)  # called in training, outside `model`
    training_pass: Pass | None = None  # the latest
    epoch: int = 0
    batches: int = 0  # of training, in this run
    batch_id: int = 0  # changes whenever training takes new data
    steps: int = 0  # of the optimizer, in this run
    accumulation: int = 1  # batches to a step
    world_size: int = 1
    rank: int = 0
    smoke_test: str | None = None  # the option that makes its scores meaningless, if one is on
    audited: bool = False  # whether the data module vouches for its splits
    # Whether it ended before its planned length. Outside Lightning that can be unknown.
    stopped_early: bool | None = False

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value. Outside Lightning, where ranks may be out of step, just this one's."""
        return from_all_ranks(value) if self.trainer else [value]


class Check:
    """Is told what happens in a run, and reports findings. Each event does nothing by default."""

    name = ""  # under which a failure of the check itself is listed
    covers: tuple[str, ...] = ()  # the ids that are then left unchecked
    unshielded: tuple[str, ...] = ()  # the events whose exceptions are raised, and not just listed

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter

    def begin(self, run: RunView) -> None:
        """The run is being set up. Under Lightning, the model is not yet on its device."""

    def prepare(self, run: RunView) -> None:
        """The optimizers exist. No checkpoint has been loaded into them, and no data was seen."""

    def begin_training(self, run: RunView) -> None:
        """The first training step is next."""

    def progress(self, run: RunView) -> None:
        """Called at each of the first training batches, and then ever more seldom."""

    def begin_evaluation(self, run: RunView, passes: list[Pass]) -> None:
        """Lightning begins to validate or test, with a pass for each loader."""

    def begin_pass(self, run: RunView, source: Pass) -> None:
        """A pass over a loader begins. Outside Lightning, its phase is not yet known."""

    def begin_step(self, run: RunView, step: Step) -> None:
        """A watched step begins. Outside Lightning, its phase is not yet known."""

    def end_step(self, run: RunView, step: Step) -> None:
        """A watched step has ended, and has its trace."""

    def end_pass(self, run: RunView, source: Pass) -> None:
        """The pass has ended, or was abandoned."""

    def end_evaluation(self, run: RunView, passes: list[Pass]) -> None:
        """Lightning has logged the scores of these passes."""

    def end_training(self, run: RunView) -> None:
        """The last training step is over."""

    def end_fit(self, run: RunView) -> None:
        """Lightning's fit is over. Callbacks may have put in better weights since its last step."""

    def close(self, run: RunView) -> None:
        """The run has ended, perhaps by an exception. Hooks must be removed here."""

    def weights_taken(self, run: RunView, state: Mapping[str, Any]) -> None:
        """The model's `state_dict` was called. This is seen only outside Lightning."""

    def weights_loaded(self, run: RunView, state: Mapping[str, Any]) -> None:
        """Some module's `load_state_dict` is being called. This is seen only outside Lightning."""

    def save(self, run: RunView, checkpoint: dict[str, Any]) -> None:
        """Lightning is about to write this checkpoint."""

    def load(self, run: RunView, checkpoint: dict[str, Any]) -> None:
        """Lightning has read this checkpoint."""
