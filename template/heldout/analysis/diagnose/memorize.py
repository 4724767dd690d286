"""The first step of debugging: can the module's own training step learn a few rows by heart?"""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from heldout import recipe as recipes
from heldout.analysis.diagnose.arms import Changes
from heldout.analysis.diagnose.faults import NARROW, Fault, Inspector
from heldout.analysis.diagnose.samples import as_table, positions, tensors
from heldout.config.schema import Recipe
from heldout.data.subsets import Subsets, subsets_of
from heldout.runs import parts
from heldout.runs.fit import hardware

ROWS, CANDIDATES, UPDATES = 16, 512, 200
MEMORIZED, STUCK = 0.1, 0.8  # of the first loss: the most if memorized, and the least if stuck
# The usual learning rates. A network with over FINE_TUNED parameters is taken to be fine-tuned.
ADAM_RATE, SGD_RATE, FINE_TUNING_RATE, FINE_TUNED = 3e-3, 0.03, 1e-4, 10**7
NEAR = 5  # a rate within this factor of the usual one is tried ten times lower and higher


class NoLeastLoss(ValueError):
    """Memorizing means bringing the loss near 0, which says nothing of one that starts below 0."""


@dataclass
class Attempt:
    """Training on one tiny batch at one learning rate."""

    rows: int
    lr: float = ADAM_RATE
    usual_lr: float = ADAM_RATE  # for the network's size and its kind of optimizer
    losses: list[float] = field(default_factory=list)  # at each update
    memorized: bool = False

    @property
    def rate_factors(self) -> list[float]:
        """The factors on this rate that are worth trying."""
        to_usual = self.usual_lr / self.lr if self.lr else 1e3
        return [0.1, 10] if 1 / NEAR < to_usual < NEAR else [to_usual]


@dataclass
class TinyBatch:
    """What `memorize` returns. As text, it says what happened in a sentence or two."""

    attempts: list[Attempt]  # the recipe's own learning rate first
    faults: list[Fault]

    def __str__(self) -> str:
        own, last = self.attempts[0], self.attempts[-1]
        rows, updates = f"{own.rows} rows", f"{len(own.losses)} updates"
        if own.memorized:
            return f"With regularization off, the network memorizes {rows} in {updates}."
        if not own.losses:
            return f"The network cannot memorize {rows}: no update can be made."
        change = f"goes from {own.losses[0]:.3g} to {own.losses[-1]:.3g}"
        text = (
            f"At a learning rate of {own.lr:.2g} the network does not memorize {rows} in "
            f"{updates}: the loss {change if math.isfinite(own.losses[-1]) else 'is not finite'}."
        )
        if last.memorized:
            return f"{text} At {last.lr:.2g} it memorizes {last.rows} rows in {len(last.losses)}."
        tried = " or ".join(f"{own.lr * factor:.2g}" for factor in own.rate_factors)
        text += f" Nor does it at {tried}."
        return text if last.rows == own.rows else f"{text} It does not memorize 2 rows either."


def memorize(recipe: Recipe, data: LightningDataModule) -> TinyBatch:
    """Train on a few rows without regularization: at the recipe's rate, then if need be at others.

    If all fail and show no fault, the network may only be too small for so many targets. The same
    rates are then tried on two rows, the fewest that the inputs must tell apart.

    `data` has been set up. Nothing is written to disk.
    """
    recipe = recipes.changed(recipe, Changes(recipe).looser())
    module, batch = _new_module(recipe, data), clean_batch(subsets_of(data))
    if not any(parameter.requires_grad for parameter in module.parameters()):
        fault = Fault("Every parameter is frozen", wiring=True)
        return TinyBatch([Attempt(_rows(batch))], [fault])
    inspector = Inspector(module)
    own = _train(module, recipe, data, batch, 1, inspector)
    if own.losses and own.losses[0] < 0:
        raise NoLeastLoss("the first loss is negative, so the least that it can be is not known")
    attempts = [own]

    def try_until_memorized(batch: Any, factors: list[float]) -> None:
        for factor in factors:
            if not attempts[-1].memorized:
                attempts.append(_train(_new_module(recipe, data), recipe, data, batch, factor))

    try_until_memorized(batch, own.rate_factors)
    faults = inspector.faults(own.memorized, attempts[-1].memorized)
    losses = [loss for attempt in attempts for loss in attempt.losses if math.isfinite(loss)]
    is_stuck = bool(losses) and min(losses) > STUCK * losses[0] > 0
    if not faults and is_stuck and min(inspector.first.widths[:-1], default=0) >= NARROW:
        faults = [Fault("The loss hardly falls, though no layer is narrow")]
    if not faults and not attempts[-1].memorized:
        try_until_memorized(clean_batch(subsets_of(data), pair=True), [1, *own.rate_factors])
    return TinyBatch(attempts, faults)


def clean_batch(subsets: Subsets, pair: bool = False) -> Any:
    """Training rows with distinct inputs, from each class in turn where there are classes.

    With `pair` there are two, whose targets are so far apart that no constant fits both.
    """
    rows = positions(subsets, "train", CANDIDATES)
    table = as_table(subsets.loader("train", rows))
    if table:
        x, y = table
        distinct = np.sort(np.unique(x, axis=0, return_index=True)[1])
        # Each row's rank within its class: 1 for the first row of each class, 2 for the second.
        turn = np.tril(y[distinct] == y[distinct, None]).sum(1)
        order = np.argsort(y[distinct])[[0, -1]] if pair else np.argsort(turn, kind="stable")
        rows = rows[distinct[order]]
    return next(iter(subsets.loader("train", rows[: 2 if pair else ROWS])))


class _Over(Exception):
    """Ends an attempt's fit at once. Lightning's own way to stop would run the epoch's hooks."""


class _Memorizing(Callback):
    """Holds the rates at `factor` times their own, and turns dropout and decay off."""

    def __init__(self, data: Any, rows: int, factor: float, inspector: Inspector | None) -> None:
        self.data, self.factor, self.inspector = data, factor, inspector
        self.attempt = Attempt(rows)

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        trainer.datamodule = self.data  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.groups = [group for each in trainer.optimizers for group in each.param_groups]
        self.rates = [g.get("max_lr", g.get("initial_lr", g["lr"])) for g in self.groups]
        largest = np.argmax([sum(p.numel() for p in group["params"]) for group in self.groups])
        self.attempt.lr = float(self.rates[largest]) * self.factor
        if isinstance(trainer.optimizers[0], torch.optim.SGD):
            self.attempt.usual_lr = SGD_RATE
        elif sum(parameter.numel() for parameter in module.parameters()) > FINE_TUNED:
            self.attempt.usual_lr = FINE_TUNING_RATE

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        for group, rate in zip(self.groups, self.rates, strict=True):
            group.update(lr=rate * self.factor, weight_decay=0.0)
        if index == 0:
            _stop_dropout(module)

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        loss, attempt = float(outputs["loss"]), self.attempt
        attempt.losses.append(loss)
        attempt.memorized = index > 0 and loss <= MEMORIZED * attempt.losses[0]
        if attempt.memorized or not math.isfinite(loss) or index + 1 == UPDATES:
            if self.inspector:
                self.inspector.finish(module, batch)
            raise _Over


def _stop_dropout(module: nn.Module) -> None:
    """Put all but the normalization layers in eval mode, which stops functional dropout too."""
    for part in module.modules():
        part.training = isinstance(part, _NormBase | nn.RNNBase)
        if isinstance(part, nn.RNNBase):  # cuDNN has no backward pass for one in eval mode
            part.dropout = 0.0


def _new_module(recipe: Recipe, data: LightningDataModule) -> LightningModule:
    module = parts.new_module(recipe, parts.shape_of(recipe, data))
    parts.load_start(module, recipe, parts.starting_point(recipe)[0])
    return module


def _train(
    module: LightningModule,
    recipe: Recipe,
    data: LightningDataModule,
    batch: Any,
    factor: float,
    inspector: Inspector | None = None,
) -> Attempt:
    memorizing = _Memorizing(data, _rows(batch), factor * recipe.optimizer.lr_scale, inspector)
    callbacks: list[Callback] = [memorizing, inspector] if inspector else [memorizing]
    clipping = {k: v for k, v in recipe.trainer.items() if k.startswith("gradient_clip")}
    # A module with several optimizers counts several steps for each batch.
    limits: dict[str, Any] = {"max_epochs": 1, "max_steps": 4 * UPDATES, "limit_val_batches": 0}
    trainer = Trainer(**hardware.one_device(recipe), **clipping, **limits, callbacks=callbacks)
    with suppress(_Over):
        trainer.fit(module, repeat(batch))
    return memorizing.attempt


def _rows(batch: Any) -> int:
    found = tensors(batch)
    return len(found[0]) if found else ROWS
