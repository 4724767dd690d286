"""Where a process is in its training batches, so that a resumed run goes on from there."""

import copy
import itertools
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning

from heldout import _lightning
from heldout.data.batches import TrainingBatches
from heldout.data.contents import digest
from heldout.runs.fit import randomness
from heldout_callbacks.observe.loaders import each_loader

State = dict[str, Any]


class DataPosition:
    """Saves and restores the random generators and the training loaders of one process.

    A loader goes on from its `state_dict` if it has one. Any other is started from the generators
    as they were at the start of the epoch, and the batches already seen are skipped. If its first
    batch is then not the one that was trained on, `is_replayed` becomes false.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.is_replayed = trainer, True
        self._epoch_start: State | None = None
        self._first_batch: str | None = None
        self._resumed: State | None = None  # until the first epoch has begun
        self._batches_done = 0
        self._before_hooks: State = {}
        _lightning.around_epoch_iterator(trainer, self._before_iterator, self._after_iterator)

    def state(self) -> State:
        stateful = self._stateful_loaders()
        return {
            "now": self._random_state(),
            "epoch_start": self._epoch_start,
            "first_batch": self._first_batch,
            "loaders": [loader.state_dict() for loader in stateful],
        }

    def resume(self, saved: State, batches_done: int) -> None:
        """In `on_train_start`, prepare to go on from `saved`, `batches_done` into the epoch."""
        self._resumed, self._batches_done = saved, batches_done
        self._first_batch = saved.get("first_batch")
        if batches_done:
            self._before_hooks = self._rates()
        else:
            self._restore(saved.get("now"))

    def note_first_batch(self, batch: Any) -> None:
        if not self._is_built_in():
            self._first_batch = digest(batch)

    def _before_iterator(self) -> None:
        if self._resumed is not None and self._batches_done:
            self._restore_rates(self._before_hooks)
            self._restore(self._resumed.get("epoch_start"))
        if not self._is_built_in():
            self._epoch_start = self._random_state()

    def _after_iterator(self, batches: _lightning.EpochBatches) -> None:
        saved, self._resumed = self._resumed, None
        if saved is None:
            return
        if self._stateful_loaders() and saved.get("loaders"):
            self._load_loaders(saved["loaders"], batches)
        elif self._batches_done and not self._is_built_in():
            self._skip(batches)
        if self._batches_done:
            batches.count_as_done(self._batches_done)
            self._restore(saved.get("now"))

    def _load_loaders(self, states: list[State], batches: _lightning.EpochBatches) -> None:
        def load() -> None:
            for loader, state in zip(self._stateful_loaders(), states, strict=True):
                loader.load_state_dict(copy.deepcopy(state))
            batches.restart()

        with randomness.kept():
            load()
            if self._batches_done:
                return
            # Saved after its last batch, a loader may begin the next epoch or only end that one.
            if list(itertools.islice(batches, 1)):
                load()
            else:
                batches.restart()

    def _skip(self, batches: _lightning.EpochBatches) -> None:
        first = list(itertools.islice(batches, 1))
        module = self.trainer.lightning_module
        seen = digest(_lightning.batch_as_stepped(module, first[0])) if first else None
        self.is_replayed = seen == self._first_batch
        # A loader of known length may only have augmented differently, so it still skips. A stream
        # that has moved on would lose new rows.
        if self.is_replayed or self.trainer.num_training_batches != float("inf"):
            for _ in itertools.islice(batches, self._batches_done - 1):
                pass

    def _is_built_in(self) -> bool:
        """Whether the batches are heldout's own, which `Data.resume_at` skips by their number."""
        return isinstance(self.trainer.train_dataloader, TrainingBatches)

    def _stateful_loaders(self) -> list[Any]:
        """All the training loaders if each can save its place, else none."""
        loaders = each_loader(self.trainer.train_dataloader)
        return loaders if all(hasattr(loader, "load_state_dict") for loader in loaders) else []

    def _generators(self) -> list[torch.Generator]:
        found = []
        for loader in each_loader(self.trainer.train_dataloader):
            batch_sampler = getattr(loader, "batch_sampler", None)
            for holder in (loader, batch_sampler, getattr(batch_sampler, "sampler", None)):
                generator = getattr(holder, "generator", None)
                if isinstance(generator, torch.Generator):
                    found.append(generator)
        return found

    def _random_state(self) -> State:
        state = randomness.state(self.trainer.strategy.root_device)
        return state | {"generators": [generator.get_state() for generator in self._generators()]}

    def _restore(self, state: State | None) -> None:
        if state is None:
            return
        randomness.restore(state, self.trainer.strategy.root_device)
        for generator, saved in zip(self._generators(), state.get("generators", ()), strict=False):
            generator.set_state(saved)

    # A resumed epoch calls `on_train_epoch_start` again, since modules set modes and make their
    # counters there. But fine-tuning callbacks also move learning rates in it, once an epoch.

    def _rates(self) -> State:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        groups = [group for each in self.trainer.optimizers for group in each.param_groups]
        finetuning = [callback for callback in callbacks if isinstance(callback, BaseFinetuning)]
        return {
            "groups": [(group, copy.copy(group["lr"])) for group in groups if "lr" in group],
            "callbacks": [(each, copy.deepcopy(each.state_dict())) for each in finetuning],
        }

    def _restore_rates(self, rates: State) -> None:
        for group, rate in rates["groups"]:
            group["lr"] = rate
        for callback, state in rates["callbacks"]:
            callback.load_state_dict(state)
