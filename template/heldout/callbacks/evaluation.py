"""Validation and training rows scored in the same way, so that their gap means something."""

import warnings
from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from heldout.data.subsets import subsets_in
from heldout.scoring.loop import Gathered, row_results, run_pass, score_name
from heldout.scoring.results import RowResults
from heldout_callbacks._internal.lightning_state import logged
from heldout_callbacks._internal.loaders import each_loader


class Evaluation(Callback):
    """Gives any LightningModule `train/*` and `gap/*` scores at each validation.

    They come from its own `validation_step` on a fixed sample of training rows: in eval mode,
    without augmentation or penalty. For a `heldout.Module` this callback also gathers the outputs
    of all processes, drops the rows that DDP repeats, and logs `val/*` and `test/*`.

    Example:
        >>> Trainer(callbacks=[Evaluation()]).fit(module, train_loader, val_loader)
    """

    def __init__(self) -> None:
        self.latest: dict[str, RowResults | None] = {}  # by split, for a `Supervised` module
        self.scores: dict[str, float] = {}  # of the last validation, as we computed them
        self._gathered: dict[int, Gathered] = {}
        self._own: dict[str, str] = {}  # the keys that the module logs itself, by score
        self._matched: Any = None

    @classmethod
    def of(cls, trainer: Any) -> "Evaluation":
        return next(callback for callback in trainer.callbacks if isinstance(callback, cls))

    def results(self, trainer: Trainer) -> RowResults:
        """Of the validation that has just ended. What is only logged costs one more pass."""
        own = {name: float(trainer.callback_metrics[key]) for name, key in self._own.items()}
        whole = self.latest["val"], own
        return row_results(trainer.lightning_module, subsets_in(trainer), "val", whole=whole)

    def gathered_alone(self) -> RowResults | None:
        """The last validation's outputs, if they are all that its scores rest on."""
        return None if self._own else self.latest.get("val")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._matched = None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._gathered, self.scores = defaultdict(lambda: Gathered(pl_module)), {}

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._gathered[dataloader_idx].add(outputs, batch)

    on_test_start, on_test_batch_end = on_validation_start, on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer, pl_module, "val", trainer.val_dataloaders)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer, pl_module, "test", trainer.test_dataloaders)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        entries, metrics = logged(trainer), trainer.callback_metrics
        keys = [e.name for e in entries if e.loop == "validation" and e.name in metrics]
        self.scores = {key: score for key, score in self.scores.items() if keys.count(key) == 1}
        self._own = {score_name(key): key for key in keys if key not in self.scores}
        val = {score_name(key): score for key, score in self.scores.items()}
        val |= {name: float(metrics[key]) for name, key in self._own.items()}
        train = {name: score for name, score in self._train(trainer).items() if name in val}
        matched = {f"train/{name}": score for name, score in train.items()}
        matched |= {f"gap/{name}": val[name] - score for name, score in train.items()}
        # These bypass `self.log`, so that nothing can select a model by them. And a key that the
        # module logs in train mode keeps that meaning.
        taken = {key for entry in entries for key in entry.keys}
        shown = {key + "_matched" * (key in taken): score for key, score in matched.items()}
        metrics.update({key: torch.tensor(score) for key, score in shown.items()})
        shown |= {key: float(metrics[key]) for key in ("objective", "penalty") if key in metrics}
        row = {"epoch": trainer.current_epoch, **self.scores, **shown}
        for logger in trainer.loggers:
            logger.log_metrics(row, step=trainer.global_step)
        self.scores |= matched

    def _log(self, trainer: Trainer, pl_module: LightningModule, split: str, loaders: Any) -> None:
        own = {score_name(key, split) for e in logged(trainer) if e.per_batch for key in e.keys}
        gathered, self._gathered = self._gathered, {}
        for number, part in gathered.items():
            results = part.results(each_loader(loaders)[number])
            if not number:
                self.latest[split] = results
            suffix = f"/dataloader_idx_{number}" * bool(number)
            for name in results.names if results else ():
                if name + suffix not in own:
                    self.scores[f"{split}/{name}{suffix}"] = results.value(name)  # type: ignore[union-attr]
        # In a fit they go to the loggers in one row with the matched scores.
        pl_module.log_dict(self.scores, logger=trainer.state.fn != "fit", add_dataloader_idx=False)

    def _train(self, trainer: Trainer) -> dict[str, float]:
        try:
            if self._matched is None:
                self._matched = subsets_in(trainer).matched()
            # A module's epoch hooks may write files, so only its step sees the training rows.
            results, own = run_pass(trainer.lightning_module, self._matched, epoch_hooks=False)
        except Exception as error:  # a user's step may not take training batches at all
            warnings.warn(f"No train/* scores: {error}", stacklevel=1)
            self._matched = []
            return {}
        self.latest["train"] = results
        return (results.scores if results else {}) | own
