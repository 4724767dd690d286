"""The first step of debugging: can the module's own training step learn a few rows by heart?"""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from torch import Tensor

from heldout import recipe as recipes
from heldout.analysis.diagnose import activations
from heldout.analysis.diagnose.activations import NARROW
from heldout.analysis.diagnose.arms import Changes
from heldout.analysis.diagnose.faults import tiny_batch_faults
from heldout.analysis.diagnose.samples import as_table, positions, tensors
from heldout.analysis.diagnose.tiny_batch import (
    FINE_TUNED,
    FINE_TUNING_RATE,
    SGD_RATE,
    Attempt,
    Network,
    TinyBatch,
)
from heldout.config.schema import Recipe
from heldout.data.subsets import Subsets, subsets_of
from heldout.runs import parts
from heldout.runs.fit import hardware

ROWS, CANDIDATES, UPDATES = 16, 512, 200
MEMORIZED = 0.1  # of the first loss


def memorize(recipe: Recipe, data: LightningDataModule) -> TinyBatch:
    """Train on a few rows without regularization: at the recipe's rate, then if need be at others.

    If all fail and show no fault, the network may only be too small for so many targets. The same
    rates are then tried on two rows, the fewest that the inputs must tell apart.

    `data` has been set up. Nothing is written to disk.
    """
    recipe = recipes.changed(recipe, Changes(recipe).looser())
    batch = clean_batch(subsets_of(data))
    first = _attempt(recipe, data, batch, 1)
    attempts = [first.attempt]
    for factor in first.network.rate_factors if first.attempt.losses else ():
        if not attempts[-1].memorized:
            attempts.append(_attempt(recipe, data, batch, factor).attempt)
    tiny = TinyBatch(len(next(iter(tensors(batch)), range(ROWS))), attempts, first.network)
    if first.attempt.losses and not attempts[-1].memorized and not tiny_batch_faults(tiny):
        pair = clean_batch(subsets_of(data), pair=True)
        for factor in (1, *first.network.rate_factors):
            if not tiny.attempts[-1].memorized:
                attempt = _attempt(recipe, data, pair, factor).attempt
                tiny.attempts.append(replace(attempt, on_pair=True))
    return tiny


def clean_batch(subsets: Subsets, pair: bool = False) -> Any:
    """Training rows with distinct inputs, from each class in turn where there are classes.

    With `pair` there are two, whose targets are so far apart that no constant fits both.
    """
    rows = positions(subsets, "train", CANDIDATES)
    table = as_table(subsets.loader("train", rows))
    if table:
        x, y = table
        distinct = np.sort(np.unique(x, axis=0, return_index=True)[1])
        turn = np.tril(y[distinct] == y[distinct, None]).sum(1)
        order = np.argsort(y[distinct])[[0, -1]] if pair else np.argsort(turn, kind="stable")
        rows = rows[distinct[order]]
    return next(iter(subsets.loader("train", rows[: 2 if pair else ROWS])))


class _Over(Exception):
    """The attempt has its answer."""


class _Watcher(Callback):
    """Holds the rates constant, turns dropout and decay off, and looks at the first update."""

    def __init__(self, module: LightningModule, data: Any, factor: float, recipe: Recipe) -> None:
        self.data, self.factor = data, factor * recipe.optimizer.lr_scale
        self.attempt = Attempt(factor)
        self.named, self.reached = dict(module.named_parameters()), set[Tensor]()
        hidden = [(n, p) for n, p in self.named.items() if p.ndim > 1 and p.requires_grad][:-1]
        clones = [n for n, p in hidden if len(p) >= NARROW and (p == p[:1]).all()]
        self.network = Network(
            parameters=sum(p.numel() for p in self.named.values()),
            frozen={n: p.numel() for n, p in self.named.items() if not p.requires_grad},
            # Some layers of zeros among others are a method, as in LoRA or a residual branch.
            clones=clones if len(clones) > len(hidden) / 2 else [],
        )

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        trainer.datamodule = self.data  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.groups = [group for each in trainer.optimizers for group in each.param_groups]
        self.rates = [g.get("max_lr", g.get("initial_lr", g["lr"])) for g in self.groups]
        largest = np.argmax([sum(p.numel() for p in group["params"]) for group in self.groups])
        self.network.lr = float(self.rates[largest]) * self.factor
        if isinstance(trainer.optimizers[0], torch.optim.SGD):
            self.network.usual_lr = SGD_RATE
        elif self.network.parameters > FINE_TUNED:
            self.network.usual_lr = FINE_TUNING_RATE

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        for group, rate in zip(self.groups, self.rates, strict=True):
            group.update(lr=rate * self.factor, weight_decay=0.0)
        if index == 0:
            activations.without_dropout(module)
            seen, network = activations.watch(module, batch), self.network
            network.dead, network.saturated = seen.dead, seen.saturated
            network.output_spread = seen.output_spread
            network.narrowest = min(seen.widths[:-1], default=0)

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        if len(self.attempt.losses) < 2:
            self.reached |= set(activations.leaves(loss))

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.attempt.losses:
            for name, p in self.named.items():
                if p.grad is not None and p.ndim > 1 and not p.grad.is_sparse:
                    self.network.gradients[name] = float(p.grad.norm())

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        loss, attempt = float(outputs["loss"]), self.attempt
        attempt.losses.append(loss)
        attempt.memorized = index > 0 and loss <= MEMORIZED * attempt.losses[0]
        if attempt.memorized or not math.isfinite(loss) or index + 1 == UPDATES:
            attempt.dead = activations.watch(module, batch).dead
            self.network.mixes_rows = activations.mixes_rows(module, batch)
            self._count_unmoved()
            raise _Over

    def _count_unmoved(self) -> None:
        moving = self.reached & {p for group in self.groups for p in group["params"]}
        for name, parameter in self.named.items():
            if parameter.requires_grad and parameter not in moving:
                self.network.unmoved[name] = parameter.numel()
        strays = sum(p.numel() for p in self.reached - set(self.named.values()))
        if strays:
            self.network.unmoved["layers that are no submodule (kept in a plain list?)"] = strays
            self.network.parameters += strays


def _attempt(recipe: Recipe, data: LightningDataModule, batch: Any, factor: float) -> _Watcher:
    module = parts.new_module(recipe, parts.shape_of(recipe, data))
    parts.load_start(module, recipe, parts.starting_point(recipe)[0])
    watcher = _Watcher(module, data, factor, recipe)
    if len(watcher.network.frozen) == len(watcher.named):
        return watcher  # no optimizer can even be built
    clipping = {k: v for k, v in recipe.trainer.items() if k.startswith("gradient_clip")}
    # A module with several optimizers counts several steps for each batch.
    limits: dict[str, Any] = {"max_epochs": 1, "max_steps": 4 * UPDATES, "limit_val_batches": 0}
    trainer = Trainer(**hardware.one_device(recipe), **clipping, **limits, callbacks=[watcher])
    with suppress(_Over):
        trainer.fit(module, repeat(batch))
    return watcher
