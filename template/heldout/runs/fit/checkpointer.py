"""A run's history, its two checkpoints, and a stop at any step."""

import shutil
import time
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from heldout.callbacks import Evaluation
from heldout.data.batches import TrainingBatches
from heldout.data.datamodule import Data
from heldout.files import writing
from heldout.runs.fit import randomness
from heldout.runs.fit.processes import SignalPoll
from heldout.runs.fit.signals import Interrupted, Signals
from heldout.runs.store import checkpoints
from heldout.runs.store.folder import FORMAT, Run
from heldout.scoring.results import RowResults
from heldout_callbacks import ValidationEarlyStopping
from heldout_callbacks._internal.loaders import from_all_ranks
from heldout_callbacks.selection.monitors import scores

EPOCH_START = "epoch-start.ckpt"
STATE = "keeper"  # its entry in a checkpoint


def resume_point(run: Run) -> Path | None:
    """last.ckpt, unless that was saved mid-epoch with a loader that cannot start there."""
    if run.last.exists() and checkpoints.read(run.last)["heldout"]["resumable"]:
        return run.last
    return run.path / EPOCH_START if (run.path / EPOCH_START).exists() else None


class RunCheckpointer(Callback):
    """`about` goes into each checkpoint. Without a `stopper`, the best weights are the last."""

    run: Run  # known once the processes have met

    def __init__(
        self, stopper: ValidationEarlyStopping | None, seed: int, about: dict[str, Any]
    ) -> None:
        self.stopper, self.seed, self.about = stopper, seed, about
        self.signals = Signals()
        self.history: list[dict[str, float]] = []
        self.best: dict[str, float] = {}  # the row of the history that best.ckpt holds
        self.best_results: RowResults | None = None  # and its outputs, if this process saw them
        self.epochs = self.batches = 0  # completed: in all, and in this epoch
        self.steps = 0  # as of last.ckpt
        self._saved: dict[str, Any] = {}  # the checkpoint that is being resumed
        self._resumable, self._max_steps = True, -1
        self._lr: Any = None  # of the latest update; the scheduler has since moved on
        self._earlier = {"seconds": 0.0, "cpu_seconds": 0.0}
        self._clocks = (time.perf_counter(), time.process_time())

    def cost(self) -> dict[str, float]:
        wall, cpu = self._clocks
        return {
            "seconds": self._earlier["seconds"] + time.perf_counter() - wall,
            "cpu_seconds": self._earlier["cpu_seconds"] + time.process_time() - cpu,
            "steps": self.steps,
        }

    def entry(self) -> dict[str, Any]:
        """What every checkpoint carries, so that it is enough to predict with."""
        scores = self.history[-1] if self.history else {}
        return {"format": FORMAT, **self.about, "scores": scores, "resumable": self._resumable}

    def restore(self, run: Run) -> Path | None:
        """The checkpoint to resume from. It is read now, so that the summary is never set back."""
        self.run, point = run, resume_point(run)
        if run.best.exists():
            self.best = checkpoints.read(run.best)["heldout"]["scores"]
        if point:
            saved = checkpoints.read(point)
            state, self.steps = saved[STATE], saved["global_step"]
            self.history, self.epochs = state["history"], state["epochs"]
            self.batches, self._earlier = state["batches"], state["cost"]
            self._saved = state | {"has_schedule": bool(saved["lr_schedulers"])}
        return point

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        # With max_steps set, Lightning takes every checkpoint for a mid-epoch one and
        # miscounts the epochs. So the limit is hidden while it restores.
        loop = trainer.fit_loop.epoch_loop
        self._max_steps, loop.max_steps = loop.max_steps, -1
        # Asking for the number of steps has started the loader, before its state was restored.
        trainer.fit_loop._combined_loader = None
        trainer.should_stop = self._saved.get("over", False)
        if isinstance(data := getattr(trainer, "datamodule", None), Data):
            data.resume_at = (self.epochs, self.batches)
        states, rank = self._saved.get("random", ()), trainer.global_rank
        if rank < len(states):
            randomness.restore(states[rank], trainer.strategy.root_device)
        else:
            randomness.seed(self.seed, rank)  # each rank draws its own dropout masks

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.fit_loop.epoch_loop.max_steps = self._max_steps
        self.signals.listen()
        for optimizer in trainer.optimizers[:1]:
            optimizer.register_step_pre_hook(self._note_rate)
        self._poll = SignalPoll(self.signals, trainer)
        # A checkpoint of format 1 may hold no scheduler: its rate followed from the step.
        for config in () if self._saved.get("has_schedule", True) else trainer.lr_scheduler_configs:
            config.scheduler.last_epoch = trainer.global_step - 1
            with warnings.catch_warnings(action="ignore"):
                config.scheduler.step()  # type: ignore[call-arg]

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        self.batches = done = index + 1
        if self._max_steps != -1 and trainer.global_step >= self._max_steps:
            trainer.should_stop = True  # which has Lightning validate these last weights too
        if trainer.should_stop or not self._poll.is_due():
            return
        # Lightning skips a validation that was due when it resumes, so that comes first.
        due = trainer.is_last_batch or done % (trainer.val_check_batch or 1e99) == 0
        stepped = done % trainer.accumulate_grad_batches == 0
        if stepped and not due and (number := self._poll.signal()):
            loader = trainer.train_dataloader
            self._resumable = isinstance(loader, TrainingBatches) or hasattr(loader, "state_dict")
            if not self._resumable and trainer.is_global_zero:
                self._set_aside()
            self._save_last(trainer)
            raise Interrupted(number, str(self.run), trainer.global_rank)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._score(trainer, is_best=bool(self.stopper and self.stopper.improved))

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.epochs, self.batches = trainer.current_epoch + 1, 0
        if self.stopper is None:
            self._score(trainer, is_best=True)
        self._save_last(trainer)
        if (number := self._poll.signal()) and not self._is_over(trainer):
            raise Interrupted(number, str(self.run), trainer.global_rank)

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[STATE] = {
            "history": self.history,
            "epochs": self.epochs,
            "batches": self.batches,
            "over": self._is_over(trainer),
            "cost": self.cost(),
            "random": from_all_ranks(randomness.state(module.device)),
        }

    def _note_rate(self, optimizer: Any, *_: Any) -> None:
        self._lr = optimizer.param_groups[0]["lr"]

    def _score(self, trainer: Trainer, is_best: bool) -> None:
        evaluation = Evaluation.of(trainer)
        row: dict[str, float] = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        row |= scores(trainer) | evaluation.scores  # Lightning rounds to float32
        if self._lr is not None:
            row["lr"] = float(self._lr)
        self.history.append(row)
        if is_best:
            trainer.save_checkpoint(self.run.best, weights_only=True)
            self.best, self.best_results = row, None

    def _save_last(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.run.last, weights_only=False)
        self.steps = trainer.global_step
        if trainer.is_global_zero and self._resumable:
            (self.run.path / EPOCH_START).unlink(missing_ok=True)

    def _set_aside(self) -> None:
        if resume_point(self.run) == self.run.last:
            with self.run.last.open("rb") as old, writing(self.run.path / EPOCH_START) as copy:
                shutil.copyfileobj(old, copy)

    def _is_over(self, trainer: Trainer) -> bool:
        return trainer.should_stop or self.epochs == trainer.max_epochs
