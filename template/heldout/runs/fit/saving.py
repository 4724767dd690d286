"""A run's history, its two checkpoints, and a stop at any step."""

import time
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from heldout import _lightning
from heldout.callbacks import Evaluation
from heldout.migrations.runs import catch_up_schedules
from heldout.runs.fit.position import DataPosition
from heldout.runs.fit.processes import SignalPoll
from heldout.runs.fit.signals import Interrupted, Signals
from heldout.runs.store import checkpoints
from heldout.runs.store.folder import FORMAT, Run
from heldout_callbacks import ValidationEarlyStopping
from heldout_callbacks.observe.lightning_state import logged
from heldout_callbacks.observe.loaders import from_all_ranks
from heldout_callbacks.selection.monitors import scores

STATE = "keeper"  # the key of RunCheckpointer's state in last.ckpt
# What only a resume needs, and best.ckpt leaves out.
TRAINING_STATE = ("optimizer_states", "lr_schedulers", "callbacks", "current_model_state")


class RunCheckpointer(Callback):
    """Writes best.ckpt when validation improves, and last.ckpt after each validation and epoch.

    Args:
        stopper: Says which validation is the best. Without one, the best weights are the last.
        about: The recipe and other facts for the "heldout" entry of each checkpoint.
        on_saved: Called after each save of last.ckpt.
        seconds_apart: The least time between saves of last.ckpt, except on a signal or at the end.
    """

    run: Run  # set by `restore` or by `Fit.setup`

    def __init__(
        self,
        stopper: ValidationEarlyStopping | None,
        about: dict[str, Any],
        on_saved: Callable[[], None],
        seconds_apart: float = 0.0,
    ) -> None:
        self.stopper, self.about = stopper, about
        self.on_saved, self.seconds_apart = on_saved, seconds_apart
        self.signals = Signals()
        self.history: list[dict[str, float]] = []
        self.best: dict[str, float] = {}  # the row of the history that best.ckpt holds
        self.epochs = self.batches = 0  # completed epochs, and batches in the current one
        self.steps = 0  # as of last.ckpt
        self._saved: dict[str, Any] = {}  # the state that is being resumed
        self._lr: Any = None  # of the latest update; the scheduler has since moved on
        self._earlier = {"seconds": 0.0, "cpu_seconds": 0.0}
        self._clocks = (time.perf_counter(), time.process_time())
        self._saved_at = time.perf_counter()
        self._has_validated = self._saves_best = self._is_over = False
        self._validated_weights = self._trained_weights = torch.empty(0)
        self._val_rows = 0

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
        return {"format": FORMAT, **self.about, "scores": scores, "val_rows": self._val_rows}

    def restore(self, run: Run) -> None:
        """Read what the run has saved. It is read now, so that the summary is never set back."""
        self.run = run
        if run.best.exists():
            self.best = checkpoints.read(run.best)["heldout"]["scores"]
        if run.last.exists():
            checkpoint = checkpoints.read(run.last)
            self._saved, self.steps = checkpoint[STATE], checkpoint["global_step"]
            self.history, self.epochs = self._saved["history"], self._saved["epochs"]
            self.batches, self._earlier = self._saved["batches"], self._saved["cost"]

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop = self._saved.get("over", False)
        self.position = DataPosition(trainer)
        self._poll = SignalPoll(self.signals, trainer)
        _lightning.skip_sigterm_broadcast(trainer)  # the poll does that job
        _lightning.after_each_batch(trainer, lambda: self._after_batch(trainer))
        _lightning.after_each_epoch(trainer, lambda: self._after_epoch(trainer))
        _lightning.after_training(trainer, lambda: self._after_training(trainer))

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.signals.listen()
        for optimizer in trainer.optimizers[:1]:
            optimizer.register_step_pre_hook(self._note_rate)
        if self._saved:
            self._resume(trainer, module)

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, index: int
    ) -> None:
        self.batches = index + 1
        if index == 0:
            self.position.note_first_batch(batch)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.max_steps != -1 and trainer.global_step >= trainer.max_steps:
            trainer.should_stop = True  # which has Lightning validate these last weights too

    def on_validation_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._validated_weights = _weight_sums(module)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._has_validated, self._val_rows = True, Evaluation.of(trainer).val_rows
            self._score(trainer, is_best=bool(self.stopper and self.stopper.improved))

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._saves_best:
            for key in TRAINING_STATE:
                checkpoint.pop(key, None)
            return
        checkpoint[STATE] = {
            "history": self.history,
            "epochs": self.epochs,
            "batches": self.batches,
            "over": self._is_over,
            "cost": self.cost(),
            "frozen": [name for name, p in module.named_parameters() if not p.requires_grad],
            "positions": from_all_ranks(self.position.state()),
        }

    def _resume(self, trainer: Trainer, module: LightningModule) -> None:
        saved = self._saved
        _lightning.start_epoch_afresh(trainer, self.epochs)
        if saved.get("lacks_schedules"):
            catch_up_schedules(trainer)
        if "frozen" in saved:  # Lightning does not thaw again what a callback had thawed
            frozen = set(saved["frozen"])
            for name, parameter in module.named_parameters():
                parameter.requires_grad_(name not in frozen and parameter.is_floating_point())
        for row in self.history[-1:]:  # a scheduler may ask for these before the next validation
            keys = row.keys() - {"epoch", "step", "lr"}
            trainer.callback_metrics.update({key: torch.tensor(row[key]) for key in keys})
        positions, rank = saved["positions"], trainer.global_rank
        self.position.resume(positions[rank] if rank < len(positions) else {}, self.batches)

    def _after_batch(self, trainer: Trainer) -> None:
        # Gradients that are being accumulated are not saved, and an epoch's end saves in any case.
        is_last = trainer.is_last_batch or self.batches >= trainer.num_training_batches
        if self.batches % trainer.accumulate_grad_batches or is_last:
            return
        if trainer.should_stop and trainer.fit_loop.done:
            return
        signal = self._poll.signal() if self._poll.is_due() else 0
        if signal or self._has_validated:
            self._save_last(trainer, signal)

    def _after_epoch(self, trainer: Trainer) -> None:
        self.epochs, self.batches = trainer.current_epoch, 0
        if self.stopper is None:
            self._score(trainer, is_best=True)
        elif self.history and self.history[-1]["step"] == trainer.global_step:
            self.history[-1] = self.history[-1] | _training_logs(trainer)
        if trainer.fit_loop.done:
            self._is_over, self._trained_weights = True, _weight_sums(trainer.lightning_module)
        else:
            self._save_last(trainer, self._poll.signal())

    def _after_training(self, trainer: Trainer) -> None:
        """A callback may put other weights in place at the end, as weight averaging does."""
        now = _weight_sums(trainer.lightning_module)
        known = (self._trained_weights, self._validated_weights)
        is_new = not any(torch.equal(now, other) for other in known)
        self._is_over = True
        if trainer.strategy.reduce_boolean_decision(is_new, all=False):
            if self.stopper is None:
                self._score(trainer, is_best=True)
            elif trainer.enable_validation:
                _lightning.validate_now(trainer)
        self._save_last(trainer)

    def _note_rate(self, optimizer: Any, *_: Any) -> None:
        self._lr = optimizer.param_groups[0].get("lr")

    def _score(self, trainer: Trainer, is_best: bool) -> None:
        has_ended = self._is_over or self.stopper is None
        epoch = self.epochs - 1 if has_ended else trainer.current_epoch
        row: dict[str, float] = scores(trainer) | Evaluation.of(trainer).scores  # in float64
        row |= {"epoch": epoch, "step": trainer.global_step}
        if self._lr is not None:
            row["lr"] = float(self._lr)
        self.history.append(row)
        if is_best:
            # `weights_only` skips the callbacks' hooks, one of which may supply averaged weights.
            is_edited = any(map(_edits_checkpoints, trainer.callbacks))  # type: ignore[attr-defined]
            self._saves_best = True
            trainer.save_checkpoint(self.run.best, weights_only=not is_edited)
            self.best, self._saves_best = row, False

    def _save_last(self, trainer: Trainer, signal: int = 0) -> None:
        """Write last.ckpt and, after a `signal`, stop the run."""
        self._has_validated = False
        # The clocks of several processes could disagree, and they must all save or none.
        is_soon = time.perf_counter() - self._saved_at < self.seconds_apart
        if is_soon and trainer.world_size == 1 and not (signal or self._is_over):
            return
        trainer.save_checkpoint(self.run.last, weights_only=False)
        self.steps, self._saved_at = trainer.global_step, time.perf_counter()
        self.on_saved()
        if signal:
            raise Interrupted(signal, str(self.run), trainer.global_rank)


def _training_logs(trainer: Trainer) -> dict[str, float]:
    """What the training loop has logged. An epoch's means come only after its last validation."""
    keys = {key for entry in logged(trainer) if entry.loop == "training" for key in entry.keys}
    keys -= Evaluation.of(trainer).scores.keys()
    return {key: score for key, score in scores(trainer).items() if key in keys}


def _edits_checkpoints(callback: Callback) -> bool:
    is_ours = type(callback).__module__.partition(".")[0] in ("heldout", "heldout_callbacks")
    hook = getattr(callback.on_save_checkpoint, "__func__", None)
    return not is_ours and hook is not Callback.on_save_checkpoint


@torch.no_grad()
def _weight_sums(module: LightningModule) -> torch.Tensor:
    """The sum of this process's part of each parameter, which shows whether any has changed."""
    parts: Any = [p.to_local() if hasattr(p, "to_local") else p for p in module.parameters()]
    sums = [part.sum().float() for part in parts if not torch.nn.parameter.is_lazy(part)]
    return torch.stack(sums).nan_to_num() if sums else torch.empty(0)
