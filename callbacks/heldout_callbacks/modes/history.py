"""Judges the watched training steps of one fit, each by itself and against the earlier ones."""

from collections import Counter
from collections.abc import Iterator

from lightning.pytorch import Trainer
from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from heldout_callbacks.findings import Finding
from heldout_callbacks.modes import messages as say
from heldout_callbacks.modes.parts import Parts, Statistics, statistics
from heldout_callbacks.modes.uses import Use
from heldout_callbacks.observe.lightning_state import is_finetuning

OPENING_STEPS = 3  # watched in a row as a fit begins, to learn what varies by design


class TrainingModes:
    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._held_in_eval = {id(m): part for part in _frozen_in_eval(root) for m in part.modules()}
        self._first_rates = {id(m): m.p for m in root.modules() if isinstance(m, _DropoutNd)}
        self._steps = 0
        self._trainable: list[bool] = []
        self._reached: set[int] = set()  # the parameters that have had a gradient
        self._earlier: dict[object, Use] = {}
        self._ever_active: set[object] = set()
        self._varies_by_design: set[object] = set()
        self._frozen: list[Statistics] = []

    def judge_step(
        self, trainer: Trainer, uses: list[Use], flags: dict[int, bool]
    ) -> list[Finding]:
        """`flags` holds each module's mode as the step began."""
        self._steps += 1
        self._reached |= {id(p) for p in self._root.parameters() if p.grad is not None}
        self._ever_active |= {use.site for use in uses if use.active}
        trainable = [p.requires_grad for p in self._root.parameters()]
        if trainable != self._trainable:  # freezing and unfreezing rightly change modes
            self._trainable, self._earlier = trainable, {}
        parts, epoch = Parts(self._root, trainer.optimizers, self._reached), trainer.current_epoch
        ways = Counter(use.site for use in uses)
        idle, changed = [], []
        for use in uses:
            # A step may switch modes itself: for one pass, or side by side as a GAN's does.
            switched = {flags.get(id(use.module)), use.module.training} != {use.in_train_mode}
            if switched and len(trainer.optimizers) > 1:
                self._varies_by_design.add(use.site)
            excused = switched and (use.site in self._ever_active or self._steps < OPENING_STEPS)
            if excused or ways[use.site] > 1 or use.site in self._varies_by_design:
                continue
            where = parts.name(use.module)
            if not use.active and use.rate != 0 and parts.is_trained(use):
                idle.append(say.idle_in_training(use, where, epoch))
            elif change := self._change(use, where, epoch):
                changed.append(change)
        return idle or changed  # an eval() that was not undone is one fault, not two

    def judge_frozen(self, trainer: Trainer) -> list[Finding]:
        """Call between epochs. Weights that move by averaging, as MoCo's do, are not frozen."""
        parts = Parts(self._root, trainer.optimizers, self._reached)
        earlier, self._frozen = self._frozen, list(statistics(parts, frozen_only=True))
        still = {id(layer.module) for layer in self._frozen}
        return [
            say.frozen_statistics_move(parts.name(layer.module), is_finetuning(trainer))
            for layer in earlier
            if trainer.global_step > 1 and id(layer.module) in still
            if layer.buffers_moved() and not layer.weights_moved()
        ]

    def _change(self, use: Use, where: str, epoch: int) -> Finding | None:
        earlier = self._earlier.setdefault(use.site, use)
        if use.after_trainable != earlier.after_trainable:  # frozen or released by no_grad
            earlier = self._earlier[use.site] = use
        flipped = use.in_train_mode != earlier.in_train_mode and (use.active or earlier.active)
        part = self._held_in_eval.get(id(use.module)) if use.kind == "dropout" else None
        woken = use.active and part is not None and _is_frozen(part)
        if flipped or woken:
            return say.mode_changed(use, where, epoch)
        before = earlier.rate or self._first_rates.get(id(use.module))
        if use.rate is None or not before or use.rate == before:
            return None
        if use.rate and self._steps <= OPENING_STEPS and epoch == 0:
            self._varies_by_design.add(use.site)
            return None
        return say.rate_changed(use, where, before, epoch)


def _frozen_in_eval(module: nn.Module) -> Iterator[nn.Module]:
    """Each whole part that arrives both frozen and in eval mode."""
    for part in module.children():
        if part.training:
            yield from _frozen_in_eval(part)
        elif _is_frozen(part):
            yield part


def _is_frozen(part: nn.Module) -> bool:
    return {weight.requires_grad for weight in part.parameters()} == {False}
