"""A run's two seams for analysis: subsets of its rows, and its results on them."""

from functools import cached_property
from typing import Any, Literal

import numpy as np
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from heldout.config.schema import Recipe
from heldout.data.subsets import Subsets, subsets_of
from heldout.runs import parts
from heldout.runs.fit import hardware
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.store import checkpoints
from heldout.runs.store.folder import Run
from heldout.scoring.loop import row_results, trivial_results
from heldout.scoring.results import RowResults

Weights = Literal["best", "last", "initial"]


class Trained:
    """Its parts are loaded when first asked for, unless the caller already has them."""

    def __init__(
        self,
        run: Run,
        recipe: Recipe | None = None,
        data: LightningDataModule | None = None,
        val: RowResults | None = None,
    ) -> None:
        self.run, self.recipe = run, recipe or run.relocated({})
        self._data, self._val = data, val
        self._results: dict[tuple[str, str], RowResults] = {}

    @cached_property
    def data(self) -> LightningDataModule:
        return self._data or parts.set_up(self.recipe, parts.data_of(self.run, self.recipe))

    @cached_property
    def subsets(self) -> Subsets:
        return subsets_of(self.data)

    @cached_property
    def module(self) -> LightningModule:
        return self.load("best")

    def load(self, weights: Weights) -> LightningModule:
        """A new module in eval mode, on the run's device and ready for `scoring.run_pass`."""
        checkpoint = checkpoints.read(self.run.last if weights == "last" else self.run.best)
        module = parts.restored(checkpoint, self.run, untrained=weights == "initial")
        return attach(module, self.recipe, self.data)

    def results(
        self, split: str, positions: np.ndarray | None = None, checkpoint: Weights = "best"
    ) -> RowResults:
        """On these rows of "train", "val" or "reserved", or on all of them."""
        if positions is None and (split, checkpoint) in self._results:
            return self._results[split, checkpoint]
        known = self._val if positions is None and (split, checkpoint) == ("val", "best") else None
        module = self.module if checkpoint == "best" else self.load(checkpoint)
        if known:
            known.module = module
        results = row_results(
            module, self.subsets, split, positions, (known, {}) if known else None
        )
        if positions is None:
            self._results[split, checkpoint] = results
        return results

    def trivial(self, results: RowResults) -> RowResults | None:
        """On the same rows, always answering with the training rows' class shares or mean."""
        return trivial_results(results, self.subsets)


def attach(module: LightningModule, recipe: Recipe, data: LightningDataModule) -> LightningModule:
    """Give a module what its steps expect of a Trainer, without running one."""
    with no_chatter():
        trainer: Any = Trainer(**hardware.one_device(recipe))
    trainer.strategy.connect(module)
    trainer._data_connector.attach_data(module, datamodule=data)
    trainer.validating = True
    return trainer.precision_plugin.convert_module(module).to(trainer.strategy.root_device).eval()
