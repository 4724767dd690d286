"""A run loaded back from its folder: its module, subsets of its rows, and its results on them."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal

import numpy as np
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from heldout import _lightning
from heldout.config.schema import Recipe
from heldout.data.subsets import MATCHED_ROWS, Subsets, subsets_of
from heldout.runs import parts
from heldout.runs.fit import hardware
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.store import checkpoints
from heldout.runs.store.folder import Run
from heldout.scoring.loop import row_results, trivial_results
from heldout.scoring.results import RowResults

Weights = Literal["best", "last", "initial"]
# The `trainer.*` keys under which a fit validates only its first rows.
VALIDATION_LIMITS = ("limit_val_batches", "overfit_batches", "fast_dev_run")


class ReloadedRun:
    """A run's module and data, loaded from its folder when they are first asked for.

    Args:
        run: The folder.
        recipe: Its recipe, if the caller has it.
        data: Its data module, already set up, if the caller has it.
    """

    def __init__(
        self, run: Run, recipe: Recipe | None = None, data: LightningDataModule | None = None
    ) -> None:
        self.run, self.recipe, self._data = run, recipe or run.relocated({}), data
        self.matched_rows = self.recipe.matched_rows or MATCHED_ROWS
        self._results: dict[tuple[str, str], RowResults] = {}

    @cached_property
    def data(self) -> LightningDataModule:
        if self._data is not None:
            return self._data
        return parts.set_up(self.recipe, parts.data_of(self.run, self.recipe))

    @cached_property
    def subsets(self) -> Subsets:
        return subsets_of(self.data)

    @cached_property
    def entry(self) -> dict[str, Any]:
        """The "heldout" entry of best.ckpt: its recipe, preprocessing, scores and so on."""
        return checkpoints.read(self.run.best)["heldout"]

    @cached_property
    def module(self) -> LightningModule:
        """The module with the best weights."""
        return self.load("best")

    def load(self, weights: Weights) -> LightningModule:
        """A new module in eval mode, on the run's device and ready for `run_pass`."""
        checkpoint = checkpoints.read(self.run.last if weights == "last" else self.run.best)
        module = parts.restored(checkpoint, self.run, untrained=weights == "initial")
        return attach(module, self.recipe, self.data)

    def results(
        self, split: str, positions: np.ndarray | None = None, checkpoint: Weights = "best"
    ) -> RowResults:
        """The results on these rows of "train", "val" or "reserved". A whole split's are cached."""
        if positions is None and (split, checkpoint) in self._results:
            return self._results[split, checkpoint]
        rows = self._all_rows(split) if positions is None else positions
        module = self.module if checkpoint == "best" else self.load(checkpoint)
        # The starting weights' scores get no interval of their own.
        results = row_results(module, self.subsets, split, rows, rough=checkpoint == "initial")
        if positions is None:
            self._results[split, checkpoint] = results
        return results

    def unload(self) -> None:
        """Let go of every module, so that another of its size fits in memory."""
        vars(self).pop("module", None)
        for results in self._results.values():
            results.module = None
        self._results.clear()

    def keep(self, split: str, results: RowResults) -> None:
        """Cache these as the best weights' results on the whole split."""
        self._results[split, "best"] = results

    def matched(self) -> Iterable[Any]:
        """Batches of the fixed sample of training rows that gives the `train/*` scores."""
        return self.subsets.matched(self.matched_rows)

    def trivial(self, results: RowResults) -> RowResults | None:
        """The results, on the same rows, of always predicting the training class shares or mean."""
        return trivial_results(results, self.subsets)

    def _all_rows(self, split: str) -> np.ndarray:
        rows = np.arange(self.subsets.size(split))
        if split == "val" and self.recipe.trainer.keys() & set(VALIDATION_LIMITS):
            return rows[: self.entry.get("val_rows") or None]
        return rows


def attach(module: LightningModule, recipe: Recipe, data: LightningDataModule) -> LightningModule:
    """Give a module what its steps expect of a Trainer, without running one."""
    with no_chatter():
        trainer = Trainer(**hardware.one_device(recipe))
    _lightning.attach_data(trainer, module, data)
    trainer.validating = True
    trainer.precision_plugin.convert_module(module)
    return module.to(trainer.strategy.root_device).eval()
