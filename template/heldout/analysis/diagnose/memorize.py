"""The first step of debugging: can the module's own training step learn a few rows by heart?"""

import math
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from torch import Tensor

from heldout import recipe as recipes
from heldout.analysis.diagnose import anatomy
from heldout.analysis.diagnose.changes import Changes
from heldout.analysis.diagnose.evidence import NARROW, Anatomy, Attempt, Memorizing
from heldout.analysis.diagnose.faults import other_scales
from heldout.analysis.diagnose.samples import as_table, positions, tensors
from heldout.config.schema import Recipe
from heldout.data.subsets import Subsets, subsets_of
from heldout.runs import parts
from heldout.runs.fit import hardware

ROWS, CANDIDATES, UPDATES = 16, 512, 200
MEMORIZED = 0.1  # of the first loss
LARGE = 10**7  # with so many parameters, a network is usually fine-tuned, at a low rate


def memorize(recipe: Recipe, data: LightningDataModule) -> Memorizing:
    """At the recipe's learning rate and, if that fails, at others."""
    recipe = recipes.changed(recipe, Changes(recipe).looser())
    batch = clean_batch(subsets_of(data))
    watchers = [_attempt(recipe, data, batch, 1)]
    for scale in other_scales(watchers[0].anatomy) if watchers[0].attempt["losses"] else ():
        if not watchers[-1].attempt["memorized"]:
            watchers.append(_attempt(recipe, data, batch, scale))
    return {
        "rows": len(next(iter(tensors(batch)), range(ROWS))),
        "attempts": [watcher.attempt for watcher in watchers],
        "anatomy": watchers[0].anatomy,
    }


def clean_batch(subsets: Subsets) -> Any:
    """Training rows with distinct inputs, from each class in turn where there are classes."""
    rows = positions(subsets, "train", CANDIDATES)
    if table := as_table(subsets.loader("train", rows)):
        distinct = np.sort(np.unique(table[0], axis=0, return_index=True)[1])
        y = table[1][distinct]
        turn = np.tril(y == y[:, None]).sum(1)
        rows = rows[distinct[np.argsort(turn, kind="stable")]]
    return next(iter(subsets.loader("train", rows[:ROWS])))


class _Over(Exception):
    """The attempt has its answer."""


class _Watcher(Callback):
    """Holds the rates constant, turns dropout and decay off, and looks at the first update."""

    def __init__(self, module: LightningModule, data: Any, scale: float, recipe: Recipe) -> None:
        self.data, self.factor = data, scale * recipe.optimizer.lr_scale
        self.attempt: Attempt = {"scale": scale, "losses": [], "memorized": False, "dead": 0.0}
        self.named, self.reached = dict(module.named_parameters()), set[Tensor]()
        hidden = [(n, p) for n, p in self.named.items() if p.ndim > 1 and p.requires_grad][:-1]
        clones = [n for n, p in hidden if len(p) >= NARROW and (p == p[:1]).all()]
        self.anatomy: Anatomy = {
            **dict.fromkeys(("lr", "usual_lr", "dead", "saturated", "largest"), 0.0),  # type: ignore[typeddict-item]
            "parameters": sum(p.numel() for p in self.named.values()),
            "frozen": {n: p.numel() for n, p in self.named.items() if not p.requires_grad},
            "unmoved": {},
            "gradients": {},
            "narrowest": 0,
            # One layer of zeros among others is a method, as in LoRA or a residual branch.
            "clones": clones if len(clones) > len(hidden) / 2 else [],
            "mixes_rows": False,
        }

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        trainer.datamodule = self.data  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.groups = [group for each in trainer.optimizers for group in each.param_groups]
        self.rates = [g.get("max_lr", g.get("initial_lr", g["lr"])) for g in self.groups]
        usual = 1e-4 if self.anatomy["parameters"] > LARGE else 3e-3
        plain = isinstance(trainer.optimizers[0], torch.optim.SGD)
        main = np.argmax([sum(p.numel() for p in group["params"]) for group in self.groups])
        self.anatomy["lr"] = float(self.rates[main]) * self.factor
        self.anatomy["usual_lr"] = 0.03 if plain else usual

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        for group, rate in zip(self.groups, self.rates, strict=True):
            group.update(lr=rate * self.factor, weight_decay=0.0)
        if not index:
            anatomy.without_dropout(module)
            units = anatomy.watch(module, batch)
            self.anatomy.update(dead=units.dead, saturated=units.saturated, largest=units.largest)  # type: ignore[call-arg]
            self.anatomy["narrowest"] = min(units.widths[:-1], default=0)

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        if len(self.attempt["losses"]) < 2:
            self.reached |= set(anatomy.leaves(loss))

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.attempt["losses"]:
            for name, p in self.named.items():
                if p.grad is not None and p.ndim > 1 and not p.grad.is_sparse:
                    norm = float(p.grad.norm())
                    self.anatomy["gradients"][name] = norm if math.isfinite(norm) else None

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        loss, losses = float(outputs["loss"]), self.attempt["losses"]
        losses.append(loss if math.isfinite(loss) else None)
        self.attempt["memorized"] = index > 0 and loss <= MEMORIZED * (losses[0] or 0)
        if self.attempt["memorized"] or not math.isfinite(loss) or index + 1 == UPDATES:
            self.attempt["dead"] = anatomy.watch(module, batch).dead
            self.anatomy["mixes_rows"] = anatomy.mixes_rows(module, batch)
            self._count_unmoved()
            raise _Over

    def _count_unmoved(self) -> None:
        moving = self.reached & {p for group in self.groups for p in group["params"]}
        unmoved = self.anatomy["unmoved"]
        unmoved |= {
            n: p.numel() for n, p in self.named.items() if p.requires_grad and p not in moving
        }
        if strays := sum(p.numel() for p in self.reached - set(self.named.values())):
            unmoved["layers that are no submodule (kept in a plain list?)"] = strays
            self.anatomy["parameters"] += strays


def _attempt(recipe: Recipe, data: LightningDataModule, batch: Any, scale: float) -> _Watcher:
    module = parts.new_module(recipe, parts.shape_of(recipe, data))
    parts.load_start(module, recipe, parts.starting_point(recipe)[0])
    watcher = _Watcher(module, data, scale, recipe)
    if len(watcher.anatomy["frozen"]) == len(watcher.named):
        return watcher  # no optimizer can even be built
    clipping = {k: v for k, v in recipe.trainer.items() if k.startswith("gradient_clip")}
    limits: dict[str, Any] = {"max_epochs": 1, "max_steps": 4 * UPDATES, "limit_val_batches": 0}
    trainer = Trainer(**hardware.one_device(recipe), **clipping, **limits, callbacks=[watcher])
    with suppress(_Over):
        trainer.fit(module, repeat(batch))
    return watcher
