"""Judges the watched training steps of one fit, each by itself and against the earlier ones."""

from collections import Counter
from collections.abc import Iterator

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding
from heldout_callbacks.modes.evaluation import describe_dropout
from heldout_callbacks.modes.parts import FrozenLayer, Parts, frozen_layers
from heldout_callbacks.modes.uses import Use, training_uses
from heldout_callbacks.observe.lightning_state import is_finetuning
from heldout_callbacks.observe.run import RunView, Step
from heldout_callbacks.observe.watcher import OPENING_STEPS


class TrainingModes:
    def __init__(self, run: RunView) -> None:
        self._run = run
        self._root = root = run.model
        self._held_in_eval = {id(m): part for part in _frozen_in_eval(root) for m in part.modules()}
        self._first_rates = {id(m): m.p for m in root.modules() if isinstance(m, _DropoutNd)}
        self._steps = 0
        self._trainable: list[bool] = []
        self._reached: set[int] = set()  # the parameters that have had a gradient
        self._earlier: dict[object, Use] = {}
        self._ever_active: set[object] = set()
        self._varies_by_design: set[object] = set()
        self._frozen: list[FrozenLayer] = []

    def judge_step(self, step: Step) -> list[Finding]:
        run, flags = self._run, step.flags
        uses = training_uses(self._root, flags, step.trace)
        self._steps += 1
        self._reached |= {id(p) for p in self._root.parameters() if p.grad is not None}
        self._ever_active |= {use.site for use in uses if use.active}
        trainable = [p.requires_grad for p in self._root.parameters()]
        if trainable != self._trainable:  # freezing and unfreezing rightly change modes
            self._trainable, self._earlier = trainable, {}
        parts = Parts(self._root, step.optimizers, self._reached)
        if self._steps == 1:  # not before, since a checkpoint may be loaded into the layers
            self._frozen = list(frozen_layers(Parts(self._root, run.optimizers, self._reached)))
        states = Counter(use.site for use in uses)  # 2 where a site ran both active and inactive
        idle: list[Finding] = []
        changed: list[Finding] = []
        for use in uses:
            # A step may switch modes itself: for one forward pass, or for each side of a GAN.
            switched = {flags.get(id(use.module)), use.module.training} != {use.in_train_mode}
            if switched and len(run.optimizers) > 1:
                self._varies_by_design.add(use.site)
            excused = switched and (use.site in self._ever_active or self._steps < OPENING_STEPS)
            if excused or states[use.site] > 1 or use.site in self._varies_by_design:
                continue
            where = parts.name(use.module)
            if not use.active and use.rate != 0 and parts.is_trained(use):
                idle.append(_idle(use, where, run))
            elif len(step.optimizers) == len(run.optimizers):  # a GAN may switch its other side
                changed += filter(None, [self._change(use, where, run.epoch)])
        return idle or changed  # an eval() that was not undone is one fault, not two

    def judge_frozen(self) -> Iterator[Finding]:
        """Frozen layers whose statistics, but not weights, have moved since the last call."""
        parts = Parts(self._root, self._run.optimizers, self._reached)
        earlier, self._frozen = self._frozen, list(frozen_layers(parts))
        still = {id(layer.module) for layer in self._frozen}
        message = "its weights are frozen but its running statistics move, so its outputs drift."
        fix = "call eval() on the frozen part as well; requires_grad=False does not stop statistics"
        if is_finetuning(self._run.trainer):
            fix += "; for Lightning's BaseFinetuning, see the train_bn argument of freeze()"
        if not any(map(parts.learns, self._root.parameters())):
            return  # nothing is frozen beside anything else
        for layer in earlier if self._run.steps > 1 else ():
            if id(layer.module) in still and layer.buffers_moved() and not layer.weights_moved():
                where = parts.name(layer.module)
                yield finding("frozen-statistics-move", "warning", where, message, fix)

    def _change(self, use: Use, where: str, epoch: int) -> Finding | None:
        """Return a finding if the use's mode or dropout rate differs from an earlier step's."""
        earlier = self._earlier.setdefault(use.site, use)
        if use.after_trainable != earlier.after_trainable:  # frozen or unfrozen by no_grad
            earlier = self._earlier[use.site] = use
        flipped = use.in_train_mode != earlier.in_train_mode and (use.active or earlier.active)
        part = self._held_in_eval.get(id(use.module)) if use.kind == "dropout" else None
        woken = use.active and part is not None and _is_frozen(part)
        if flipped or woken:
            what = describe_dropout(use) if use.kind == "dropout" else "BatchNorm"
            was, now = ("eval", "train") if use.active else ("train", "eval")
            message = f"{what} was in {was} mode, and is in {now} mode in epoch {epoch}."
            fix = f"find the {now}() call that reaches it, and restore each module's mode after it"
            return finding("mode-changed", "warning", where, message, fix)
        before = earlier.rate or self._first_rates.get(id(use.module))
        if use.rate is None or not before or use.rate == before:
            return None
        if use.rate and self._steps <= OPENING_STEPS and epoch == 0:
            self._varies_by_design.add(use.site)
            return None
        message = f"the dropout rate was {before:g}, and is {use.rate:g} in epoch {epoch}."
        fix = "leave the rate alone, and switch dropout off with eval()"
        return finding("dropout-rate-changed", "warning", where, message, fix)


def _idle(use: Use, where: str, run: RunView) -> Finding:
    fix = "call train() on it: pretrained models arrive in eval mode, and nothing else wakes them"
    if use.in_train_mode:
        fix = use.remedy + use.at
    elif run.steps > OPENING_STEPS:
        fix = "find the eval() call that no train() follows"
    if use.kind == "dropout":
        what = describe_dropout(use)
        message = f"{what} is off in epoch {run.epoch}, in a part that is being trained."
        return finding("dropout-off-in-training", "warning", where, message, fix)
    message = f"its part is trained in eval mode in epoch {run.epoch}, so its statistics go stale."
    return finding("batchnorm-off-in-training", "warning", where, message, fix)


def _frozen_in_eval(module: nn.Module) -> Iterator[nn.Module]:
    """Each whole part that arrives both frozen and in eval mode."""
    for part in module.children():
        if part.training:
            yield from _frozen_in_eval(part)
        elif _is_frozen(part):
            yield part


def _is_frozen(part: nn.Module) -> bool:
    return {weight.requires_grad for weight in part.parameters()} == {False}
