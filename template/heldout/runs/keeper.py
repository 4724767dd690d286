"""The callback that keeps a run: its history, its two checkpoints, and a stop at any step."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from heldout.data.batches import TrainingBatches
from heldout.data.datamodule import Data
from heldout.runs import checkpoints, randomness
from heldout.runs.folder import FORMAT, Run, writing
from heldout.runs.signals import Interrupted, Signals
from heldout_callbacks import ValidationEarlyStopping
from heldout_callbacks._internal.loaders import from_all_ranks

EPOCH_START = "epoch-start.ckpt"


def resume_point(run: Run) -> Path | None:
    """last.ckpt, unless that was saved mid-epoch with a loader that cannot start there."""
    if run.last.exists() and checkpoints.read(run.last)["heldout"]["resumable"]:
        return run.last
    return run.path / EPOCH_START if (run.path / EPOCH_START).exists() else None


class Keeper(Callback):
    run: Run  # known once the processes have met

    def __init__(
        self,
        stopper: ValidationEarlyStopping,
        seed: int,
        about: dict[str, Any],
        on_setup: Callable[[], None],
        on_saved: Callable[[], None],
    ) -> None:
        self.stopper, self.seed, self.about = stopper, seed, about
        self.on_setup, self.on_saved = on_setup, on_saved
        self.best: dict[str, float] = {}  # the row of the history that best.ckpt holds
        self.signals = Signals()
        self.history: list[dict[str, float]] = []
        self.epochs = self.batches = 0  # completed: in all, and in this epoch
        self.steps = 0  # as of last.ckpt
        self.resumed = False
        self._resumable, self._max_steps = True, -1
        self._earlier = {"seconds": 0.0, "cpu_seconds": 0.0}
        self._clocks = (time.perf_counter(), time.process_time())

    def cost(self) -> dict[str, float]:
        wall, cpu = self._clocks
        return {
            "seconds": self._earlier["seconds"] + time.perf_counter() - wall,
            "cpu_seconds": self._earlier["cpu_seconds"] + time.process_time() - cpu,
            "steps": self.steps,
        }

    def recall(self, checkpoint: dict[str, Any]) -> None:
        """Before the fit, so that the summary is never set back."""
        state = checkpoint["keeper"]
        self.history, self.epochs = state["history"], state["epochs"]
        self.batches, self._earlier = state["batches"], state["cost"]
        self.steps = checkpoint["global_step"]

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.on_setup()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        # With max_steps set, Lightning takes every checkpoint for a mid-epoch one and
        # miscounts the epochs. So the limit is hidden while it restores.
        loop = trainer.fit_loop.epoch_loop
        self._max_steps, loop.max_steps = loop.max_steps, -1

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.fit_loop.epoch_loop.max_steps = self._max_steps
        self.signals.listen()
        self._shared = trainer.world_size > 1
        if trainer.global_rank and not self.resumed:
            randomness.seed(self.seed, trainer.global_rank)  # each rank its own dropout masks

    def on_before_backward(
        self, trainer: Trainer, module: LightningModule, loss: torch.Tensor
    ) -> None:
        # DDP averages the ranks' means, which is the batch's mean only for equal shares.
        if self._shared and isinstance(loader := trainer.train_dataloader, TrainingBatches):
            weight = loader.weight(self.batches)
            loss.register_hook(lambda gradient: gradient * weight)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        self.batches = done = index + 1
        if self._max_steps != -1 and trainer.global_step >= self._max_steps:
            trainer.should_stop = True  # which has Lightning validate these last weights too
        if trainer.should_stop or not (self.signals.received or self._shared):
            return
        # Lightning skips a validation that was due when it resumes, so that comes first.
        due = trainer.is_last_batch or done % (trainer.val_check_batch or 1e99) == 0
        stepped = done % trainer.accumulate_grad_batches == 0
        if stepped and not due and (number := self._agreed_signal(trainer)):
            loader = trainer.train_dataloader
            self._resumable = isinstance(loader, TrainingBatches) or hasattr(loader, "state_dict")
            if not self._resumable and trainer.is_global_zero:
                self._set_aside()
            self._save_last(trainer)
            raise Interrupted(number, str(self.run), trainer.global_rank)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        row: dict[str, float] = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        row |= {k: float(v) for k, v in trainer.callback_metrics.items() if v.numel() == 1}
        if trainer.optimizers:
            row["lr"] = float(trainer.optimizers[0].param_groups[0]["lr"])
        self.history.append(row)
        if self.stopper.improved:
            trainer.save_checkpoint(self.run.best, weights_only=True)
            self.best = row

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.epochs, self.batches = trainer.current_epoch + 1, 0
        self._save_last(trainer)
        if (number := self._agreed_signal(trainer)) and not self._is_over(trainer):
            raise Interrupted(number, str(self.run), trainer.global_rank)

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["keeper"] = {
            "history": self.history,
            "epochs": self.epochs,
            "batches": self.batches,
            "over": self._is_over(trainer),
            "cost": self.cost(),
            "random": from_all_ranks(randomness.state(module.device)),
        }

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        state = checkpoint["keeper"]
        trainer.should_stop = state["over"]
        if isinstance(data := getattr(trainer, "datamodule", None), Data):
            data.resume_at = (self.epochs, self.batches)
        if trainer.global_rank < len(state["random"]):
            randomness.restore(state["random"][trainer.global_rank], trainer.strategy.root_device)
            self.resumed = True

    def entry(self) -> dict[str, Any]:
        """What every checkpoint carries, so that it is enough to predict with."""
        scores = self.history[-1] if self.history else {}
        return {"format": FORMAT, **self.about, "scores": scores, "resumable": self._resumable}

    def _save_last(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.run.last, weights_only=False)
        self.steps = trainer.global_step
        if trainer.is_global_zero:
            self.on_saved()
            if self._resumable:
                (self.run.path / EPOCH_START).unlink(missing_ok=True)

    def _set_aside(self) -> None:
        if resume_point(self.run) == self.run.last:
            with self.run.last.open("rb") as old, writing(self.run.path / EPOCH_START) as copy:
                shutil.copyfileobj(old, copy)

    def _agreed_signal(self, trainer: Trainer) -> int:
        if not self._shared:
            return self.signals.received
        number = torch.tensor(self.signals.received, device=trainer.strategy.root_device)
        return int(trainer.strategy.reduce(number, reduce_op="max"))

    def _is_over(self, trainer: Trainer) -> bool:
        return trainer.should_stop or self.epochs == trainer.max_epochs
