"""The first step of debugging: can the module's own training step learn a few rows by heart?"""

import math
from contextlib import suppress
from dataclasses import dataclass, field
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
from heldout.analysis.diagnose.samples import as_table, positions, tensors
from heldout.config.schema import Recipe
from heldout.data.subsets import Subsets, subsets_of
from heldout.runs import parts
from heldout.runs.fit import hardware

ROWS, CANDIDATES, UPDATES = 16, 512, 200
MEMORIZED = 0.1  # of the first loss
# The usual learning rates. A network with FINE_TUNED parameters is seldom trained from scratch.
ADAM_RATE, SGD_RATE, FINE_TUNING_RATE, FINE_TUNED = 3e-3, 0.03, 1e-4, 10**7
NEAR = 5  # a rate within this factor of the usual one is tried ten times lower and higher


@dataclass
class Attempt:
    """Training on the tiny batch at one learning rate."""

    factor: float  # on the recipe's own rate
    losses: list[float] = field(default_factory=list)  # at each update
    memorized: bool = False
    dead: float = 0.0  # at the end, the largest share of one layer's units that never fire


@dataclass
class Network:
    """What is seen of the network in its first updates."""

    lr: float = ADAM_RATE
    usual_lr: float = ADAM_RATE  # for its size and its kind of optimizer
    parameters: int = 0
    frozen: dict[str, int] = field(default_factory=dict)  # these two count values, by name
    unmoved: dict[str, int] = field(default_factory=dict)
    gradients: dict[str, float] = field(default_factory=dict)  # the norm of each weight matrix's
    narrowest: int = 0  # the fewest units in a hidden layer, or 0 if there is none
    dead: float = 0.0  # these three are those of `Activations`, before the first update
    saturated: float = 0.0
    output_spread: float = 0.0
    clones: list[str] = field(default_factory=list)  # layers whose units all start equal
    mixes_rows: bool = False  # the loss depends on the order of the rows in a batch

    @property
    def rate_factors(self) -> list[float]:
        """The factors on the rate that are worth trying."""
        to_usual = self.usual_lr / self.lr if self.lr else 1e3
        return [0.1, 10] if 1 / NEAR < to_usual < NEAR else [to_usual]


@dataclass
class TinyBatch:
    """What `memorize` returns. As text, it says what happened in a sentence or two."""

    rows: int
    attempts: list[Attempt]  # the recipe's own learning rate first
    network: Network

    @property
    def memorized(self) -> bool:
        """Whether the loss fell to a tenth at the recipe's own learning rate."""
        return self.attempts[0].memorized

    def __str__(self) -> str:
        (own, *others), lr = self.attempts, self.network.lr
        rows, losses = f"{self.rows} rows", own.losses
        if own.memorized:
            return (
                f"With regularization off, the network memorizes {rows} in {len(losses)} updates."
            )
        if not losses:
            return f"The network cannot memorize {rows}: no update can be made."
        change = f"goes from {losses[0]:.3g} to {losses[-1]:.3g}"
        text = (
            f"At a learning rate of {lr:.2g} the network does not memorize {rows} in {len(losses)} "
            f"updates: the loss {change if math.isfinite(losses[-1]) else 'is not finite'}."
        )
        if others and others[-1].memorized:
            return f"{text} At {lr * others[-1].factor:.2g} it does, in {len(others[-1].losses)}."
        tried = " or ".join(f"{lr * attempt.factor:.2g}" for attempt in others)
        return f"{text} Nor does it at {tried}." if others else text


def memorize(recipe: Recipe, data: LightningDataModule) -> TinyBatch:
    """Train on a few rows without regularization: at the recipe's rate, then if need be at others.

    `data` has been set up. Nothing is written to disk.
    """
    recipe = recipes.changed(recipe, Changes(recipe).looser())
    batch = clean_batch(subsets_of(data))
    first = _attempt(recipe, data, batch, 1)
    attempts = [first.attempt]
    for factor in first.network.rate_factors if first.attempt.losses else ():
        if not attempts[-1].memorized:
            attempts.append(_attempt(recipe, data, batch, factor).attempt)
    return TinyBatch(len(next(iter(tensors(batch)), range(ROWS))), attempts, first.network)


def clean_batch(subsets: Subsets) -> Any:
    """Training rows with distinct inputs, from each class in turn where there are classes."""
    rows = positions(subsets, "train", CANDIDATES)
    table = as_table(subsets.loader("train", rows))
    if table:
        x, y = table
        distinct = np.sort(np.unique(x, axis=0, return_index=True)[1])
        turn = np.tril(y[distinct] == y[distinct, None]).sum(1)
        rows = rows[distinct[np.argsort(turn, kind="stable")]]
    return next(iter(subsets.loader("train", rows[:ROWS])))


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
