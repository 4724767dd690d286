"""Validation and training rows scored in the same way, so that their gap means something."""

import warnings
from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from heldout.data.subsets import MATCHED_ROWS, NoSubsets, subsets_in
from heldout.scoring.gathered import Gathered
from heldout.scoring.loop import row_results, run_pass, score_name
from heldout.scoring.results import RowResults
from heldout_callbacks.observe.lightning_state import logged
from heldout_callbacks.observe.loaders import each_loader


class Evaluation(Callback):
    """Gives any LightningModule `train/*` and `gap/*` scores at each validation.

    These "matched" scores come from its `validation_step` on a fixed sample of training rows, in
    eval mode and without augmentation or penalty. Where the step returns per-row results, as
    `heldout.Module` does, this callback also gathers them from all processes, drops the rows that
    DDP repeats, and logs `val/*` and `test/*`. Put it before a callback that averages weights.

    Args:
        matched_rows: The size of that sample; 0 turns it off. Unless given, it is up to 4,096
            rows, and for a `validation_step` of your own, half as many as validation has.

    Example:
        >>> Trainer(callbacks=[Evaluation()]).fit(module, train_loader, val_loader)
    """

    def __init__(self, matched_rows: int | None = None) -> None:
        self.matched_rows = matched_rows
        self.latest: dict[str, RowResults | None] = {}  # by split, where the step returns them
        self.scores: dict[str, float] = {}  # of the last validation, as we computed them
        self.val_rows = 0  # in the last validation's first loader; estimated if unknown
        self.unmatched: str | None = None  # why there are no train scores, if there are none
        self._gathered: dict[int, Gathered] = {}
        self._own: dict[str, str] = {}  # the keys that the module logs itself, by score
        self._batches = 0
        self._matched: Any = None
        self._train_scores: dict[str, float] = {}

    @classmethod
    def of(cls, trainer: Any) -> "Evaluation":
        return next(callback for callback in trainer.callbacks if isinstance(callback, cls))

    def results(self, trainer: Trainer) -> RowResults:
        """The last validation's per-row results. A module that logs its own scores is run again."""
        own = {name: float(trainer.callback_metrics[key]) for name, key in self._own.items()}
        whole = self.latest.get("val"), own
        module, subsets = trainer.lightning_module, subsets_in(trainer)
        return row_results(module, subsets, "val", whole=whole, rough=True)  # at every epoch

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._matched = self.unmatched = None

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
        if dataloader_idx == 0:
            self._batches = batch_idx + 1

    on_test_start, on_test_batch_end = on_validation_start, on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer, pl_module, "val", trainer.val_dataloaders)
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.val_rows = self._count_rows(trainer)
            # This cannot wait for `on_validation_end`: weight averaging swaps its average out here.
            self._train_scores = self._score_training_rows(trainer) if trainer.global_step else {}

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer, pl_module, "test", trainer.test_dataloaders)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        entries, metrics = logged(trainer), trainer.callback_metrics
        # An entry's shortest key is its name and, with several loaders, the loader's index.
        keys = [min(entry.keys, key=len) for entry in entries if entry.loop == "validation"]
        keys = [key for key in keys if key in metrics]
        self.scores = {key: score for key, score in self.scores.items() if keys.count(key) == 1}
        self._own = {score_name(key): key for key in keys if key not in self.scores}
        val = {score_name(key): score for key, score in self.scores.items()}
        val |= {name: float(metrics[key]) for name, key in self._own.items()}
        train = {name: score for name, score in self._train_scores.items() if name in val}
        matched = {f"train/{name}": score for name, score in train.items()}
        matched |= {f"gap/{name}": val[name] - score for name, score in train.items()}
        # These bypass `self.log`, so that nothing can select a model by them. Where the module logs
        # the same key in train mode, ours gets the suffix `_matched`.
        taken = {key for entry in entries for key in entry.keys}
        shown = {f"{key}_matched" if key in taken else key: x for key, x in matched.items()}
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
            if number == 0:
                self.latest[split] = results
            if results is None:
                continue
            suffix = f"/dataloader_idx_{number}" if number else ""
            for name in results.names:
                if name + suffix not in own:
                    self.scores[f"{split}/{name}{suffix}"] = results.value(name)
        # In a fit they go to the loggers in one row with the matched scores.
        pl_module.log_dict(self.scores, logger=trainer.state.fn != "fit", add_dataloader_idx=False)

    def _count_rows(self, trainer: Trainer) -> int:
        results = self.latest.get("val")
        if results is not None:
            return len(results)
        try:
            rows = subsets_in(trainer).size("val")
        except NoSubsets:
            rows = None
        loader = each_loader(trainer.val_dataloaders)[0]
        size = getattr(loader, "batch_size", None)
        if size:
            return min(self._batches * size, rows or self._batches * size)
        return rows or self._batches

    def _score_training_rows(self, trainer: Trainer) -> dict[str, float]:
        module = trainer.lightning_module
        rows = sample_size(module, self.matched_rows, self.val_rows // 2)
        if not rows or self.unmatched:
            return {}
        try:
            if self._matched is None:
                self._matched = subsets_in(trainer).matched(rows)
            # A module's epoch hooks may write files, so only its step sees the training rows.
            results, own = run_pass(module, self._matched, epoch_hooks=False)
        except Exception as error:  # a user's step may not take training batches at all
            self.unmatched = " ".join(str(error).split())
            warnings.warn(f"No train/* scores: {error}", stacklevel=1)
            return {}
        self.latest["train"] = results
        return (results.scores if results else {}) | own


def sample_size(module: Any, chosen: int | None, affordable: int) -> int:
    """Return how many training rows to score. The user's `chosen` number takes precedence.

    `heldout.Module`'s step is one forward pass, and gets `MATCHED_ROWS`. A custom step or a
    language model may be far slower, so it gets only as many rows as are `affordable`.
    """
    if chosen is not None:
        return chosen
    if getattr(module, "drops_padding", False) and not module.task.generative:
        return MATCHED_ROWS
    return min(max(affordable, 2), MATCHED_ROWS)
