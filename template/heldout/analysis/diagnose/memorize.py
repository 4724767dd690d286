"""The first step of debugging: can the network learn a few clean rows by heart?"""

import math
from contextlib import suppress
from itertools import repeat
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from heldout import recipe as recipes
from heldout.analysis.diagnose import anatomy
from heldout.analysis.diagnose.evidence import Anatomy, Attempt, Memorizing
from heldout.analysis.diagnose.faults import unlearnable
from heldout.analysis.diagnose.plan import UNREGULARIZED, other_rates
from heldout.config.schema import Recipe
from heldout.data.datamodule import Data
from heldout.data.prepare import Prepared
from heldout.errors import UserError
from heldout.runs import hardware, parts

ROWS, CANDIDATES, UPDATES = 16, 512, 200
MEMORIZED = 0.1  # of the loss of the best constant answer

Batch = tuple[Tensor, Tensor]


def memorize(recipe: Recipe, data: Data, weights: dict[str, Tensor] | None) -> Memorizing:
    """At the recipe's learning rate and, if that fails, at others. `weights` are to start from."""
    batch, contradictory = clean_batch(data.prepared)
    plain = {**UNREGULARIZED, "optimizer.warmup": 0, "optimizer.schedule": "constant"}
    watchers = []
    for lr in (recipe.optimizer.lr, *other_rates(recipe)):
        changed = recipes.changed(recipe, {**plain, "optimizer.lr": lr})
        module: Any = parts.new_module(changed, parts.shape_of(changed, data))
        if weights:
            parts.load_weights(module, weights, f"init_from={recipe.init_from}")
        trivial = _constant_loss(module, batch[1])
        watchers.append(_attempt(changed, module, batch, trivial))
        if watchers[-1].attempt["memorized"]:
            break
    return {
        "rows": len(batch[1]),
        "contradictory": contradictory,
        "trivial": trivial,
        "attempts": [watcher.attempt for watcher in watchers],
        "anatomy": watchers[0].anatomy,
    }


def clean_batch(prepared: Prepared) -> tuple[Batch, int]:
    """Distinct training rows, from each class in turn. And how many contradict another."""
    inputs, targets = prepared.tensors("train")
    order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))
    classes = targets.ndim == 1 and not targets.is_floating_point()
    if classes:
        turn = torch.zeros(len(order), dtype=torch.int64)
        for label in targets.unique():
            members = targets[order] == label
            turn[members] = torch.arange(int(members.sum()))
        order = order[turn.argsort(stable=True)]
    copies: dict[int, list[int]] = {}
    for row in order[:CANDIDATES]:
        copies.setdefault(hash(inputs.take(row[None]).numpy().tobytes()), []).append(int(row))
    torn = [rows for rows in copies.values() if (targets[rows] != targets[rows[0]]).any()]
    chosen = torch.tensor([rows[0] for rows in copies.values()][:ROWS])
    if len(chosen) < 2:
        raise UserError(
            "the training rows all have the same inputs, so there is nothing to learn from.\n"
            "  Check data.drop, and the columns of the source."
        )
    return (inputs.take(chosen), targets[chosen]), sum(map(len, torn))


def _constant_loss(module: Any, target: Tensor) -> float:
    answer = torch.zeros(module.task.outputs)  # the classes come in equal shares
    if target.is_floating_point():
        answer = target.mean(0) if module.task.kind == "regression" else target.mean(0).logit(1e-3)
    return float(module.loss(answer.expand(len(target), module.task.outputs), target))


class _Watcher(Callback):
    anatomy: Anatomy

    def __init__(self, lr: float, goal: float) -> None:
        self.goal = goal
        self.attempt: Attempt = {"lr": lr, "losses": [], "memorized": False, "dead": 0.0}

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        if index:
            return
        anatomy.without_dropout(module)
        self.anatomy = anatomy.examine(module, batch, trainer.optimizers)
        if unlearnable(self.anatomy):
            raise _Over  # there is no backward pass to make

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        loss = float(outputs["loss"])
        self.attempt["losses"].append(loss if math.isfinite(loss) else None)
        self.attempt["memorized"] = loss <= self.goal
        if self.attempt["memorized"] or not math.isfinite(loss) or index + 1 == UPDATES:
            self.attempt["dead"] = anatomy.watch(module, batch[0])[0].dead
            raise _Over


class _Over(Exception):
    """The attempt has its answer."""


def _attempt(recipe: Recipe, module: Any, batch: Batch, trivial: float) -> _Watcher:
    watcher = _Watcher(recipe.optimizer.lr, MEMORIZED * trivial)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        anatomy.without_dropout(module)
        watcher.anatomy = anatomy.examine(module, batch, [])  # no optimizer can even be built
        return watcher
    clipping = {k: v for k, v in recipe.trainer.items() if k.startswith("gradient_clip")}
    trainer = Trainer(**hardware.one_device(recipe), **clipping, max_epochs=1, callbacks=[watcher])
    with suppress(_Over):
        trainer.fit(module, repeat(batch))
    return watcher
