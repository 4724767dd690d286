"""Checks what the live optimizers do to each parameter, and regroups them on request."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from heldout_callbacks.decay.groups import Described, describe
from heldout_callbacks.decay.optimizers import (
    Known,
    Sharing,
    faults,
    held,
    ignored_scales,
    scale_keys,
)
from heldout_callbacks.decay.regroup import regroup
from heldout_callbacks.decay.unapplied import Penalties, decay_setting, decays, not_applied
from heldout_callbacks.findings import Finding
from heldout_callbacks.observe.check import Check
from heldout_callbacks.observe.lightning_state import is_finetuning
from heldout_callbacks.observe.tensors import moved, plain_name, snapshot

_EARLY_STEPS, _STEPS_BETWEEN = 32, 256


class WeightDecayGroups(Check):
    """Reads the optimizers at each epoch. `groups` lists what they hold, by decay and role.

    With `regroup=True` it first takes the decay off all that `decay_groups` would exempt.

    Args:
        regroup: Whether to move exempt parameters into groups without decay.
        exempt: Shell-style patterns of further parameters or modules to exempt.
        allow: Waivers, each a check's id or `id:place`.

    Example:
        Trainer(callbacks=[WeightDecayGroups(regroup=True, exempt=["head.*"])])
    """

    fit_checks = (
        *("exempt-decayed", "exemption-ignored", "coupled-decay", "decay-not-applied"),
        *("ignored-group-key", "parameter-not-optimized", "parameter-listed-twice"),
        "parameter-in-two-optimizers",
    )
    observer = False  # a regrouping that fails, or a pattern that matches nothing, must be heard

    def __init__(
        self, regroup: bool = False, exempt: Iterable[str] = (), allow: Iterable[str] = ()
    ) -> None:
        super().__init__(allow)
        self.regroup = regroup
        self.exempt = (exempt,) if isinstance(exempt, str) else tuple(exempt)
        self.groups: list[dict[str, Any]] = []

    def _reset(self) -> None:
        self._hooks: list[Any] = []
        self._penalties: Penalties | None = None
        self._forget()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This hook lies between building the optimizers and restoring their state, so a
        # checkpoint of regrouped optimizers finds the same groups again.
        self._forget()
        if self.regroup or self.exempt:
            known = describe(pl_module, self.exempt)
            spared = {key for key, entry in known.items() if entry.role != "weight"}
            schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
            for optimizer in trainer.optimizers if self.regroup else ():
                regroup(optimizer, schedulers, spared)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int
    ) -> None:
        self._steps += 1
        # An epoch's second step too, as the module's own hook for the first runs after this one.
        if index < 2 or self._steps <= _EARLY_STEPS or not self._steps % _STEPS_BETWEEN:
            with self.reporter.attempt("WeightDecayGroups", self.fit_checks):
                self._inspect(trainer, pl_module)
                if self._steps == 2 and decay_setting(pl_module) and not decays(trainer.optimizers):
                    self._penalties, self._awaits_batch_end = Penalties(pl_module), True
                    self._penalties.start(trainer, batch)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._penalties and self._penalties.is_listening:
            with self.reporter.attempt("decay-not-applied"):
                self._penalties.finish()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not before, since a schedule may raise the decay from zero.
        with self.reporter.attempt("decay-not-applied"):
            if not self._decayed:
                self.reporter.report_each([not_applied(trainer.optimizers, self._penalties)])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with self.reporter.attempt("parameter-not-optimized"):
            self.reporter.report_merged(
                _not_optimized(entry, owner, is_finetuning(trainer))
                for key, (entry, owner, values) in self._unheld.items()
                if key in self._reached or entry.parameter.grad is not None
                if not moved(entry.parameter, values)  # else something else updates it
            )

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._forget()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._forget()

    def _forget(self) -> None:
        if self._penalties:
            self._penalties.stop()
        self._penalties = None
        self._steps, self._decayed = 0, False
        self._layout: list[Any] = []
        self._unheld: dict[int, tuple[Described, nn.Module, Tensor]] = {}
        self._sharing: Sharing | None = None
        self._follow([])

    def _inspect(self, trainer: Trainer, module: LightningModule) -> None:
        optimizers = trainer.optimizers
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        layout = [
            [(id(p), p.requires_grad) for p in module.parameters()],
            [(bool(g.get("weight_decay")), list(map(id, g["params"]))) for g in groups],
        ]
        if not groups or layout == self._layout:
            return
        shards = {id(p) for group in groups for p in group["params"] if hasattr(p, "to_local")}
        if shards - set(map(id, module.parameters())):
            return  # FSDP has left gathered copies in place since the last evaluation
        self._layout, known = layout, describe(module, self.exempt)
        holdings = [held(optimizer) for optimizer in optimizers]
        anywhere = set().union(*holdings)
        if anywhere and not anywhere & known.keys():
            self.reporter.skip("exempt-decayed", "the optimizers hold copies of the weights")
        self._unheld = {
            id(entry.parameter): (entry, owner, snapshot(entry.parameter))
            for entry, owner in _with_owners(module, known)
            if id(entry.parameter) not in anywhere
            and entry.parameter.requires_grad
            and not nn.parameter.is_lazy(entry.parameter)
        }
        self._sharing = (
            Sharing(known, anywhere) if sum(map(len, holdings)) > len(anywhere) else None
        )
        in_doubt = self._unheld or self._sharing or any(map(scale_keys, optimizers))
        self._follow(optimizers if in_doubt else [])
        self.groups = _rows(groups, known)
        self._decayed |= decays(optimizers)
        self.reporter.report_merged(faults(optimizers, known, _planned_steps(trainer), module))

    def _follow(self, optimizers: list[Optimizer]) -> None:
        """Gradients are there only around a step, so hook the steps while there is a doubt."""
        for hook in self._hooks:
            hook.remove()
        self._reached: set[int] = set()
        self._hooks = [each.register_step_post_hook(self._after_step) for each in optimizers]

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        with self.reporter.attempt("WeightDecayGroups"):
            unheld = self._unheld.items()
            self._reached.update(k for k, (e, _, _) in unheld if e.parameter.grad is not None)
            if self._steps <= _EARLY_STEPS:
                self.reporter.report_each(ignored_scales(optimizer))
                if self._sharing:
                    self.reporter.report_merged(self._sharing.after_step(optimizer))


def _with_owners(root: nn.Module, known: Known) -> Iterator[tuple[Described, nn.Module]]:
    """Each parameter with its module, also those that hide in a plain list or dict."""
    for path, owner in root.named_modules():
        yield from ((known[id(p)], owner) for p in owner.parameters(recurse=False))
        for attribute, value in vars(owner).items():
            if type(value) not in (list, tuple, dict) or attribute in ("_modules", "_parameters"):
                continue
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in islice(items, 100):
                place = plain_name(f"{path}.{attribute}.{key}")
                if isinstance(item, nn.Parameter):
                    yield known.get(id(item), Described(place, item, "weight")), owner
                elif isinstance(item, nn.Module):
                    for name, p in item.named_parameters(prefix=place):
                        yield known.get(id(p), Described(name, p, "weight")), item


def _planned_steps(trainer: Trainer) -> float:
    steps = trainer.estimated_stepping_batches
    return steps if 0 < steps < math.inf else 100_000


def _not_optimized(entry: Described, owner: nn.Module, finetuning: bool) -> Finding:
    if not owner.training:  # a teacher or a perceptual loss: meant to stay as it is
        message = "it is in eval mode and in no optimizer, yet its gradient is computed."
        fix = "save the time with requires_grad_(False)"
        return Finding("gradient-unused", "decay", "note", entry.name, message, fix)
    message = "it gets gradients but is in no optimizer, so it never learns."
    fix = "add it to the optimizer (layers in a plain list need nn.ModuleList), "
    fix += "or freeze it with requires_grad_(False)"
    if finetuning and isinstance(owner, _BatchNorm):
        fix = "Lightning's BaseFinetuning leaves BatchNorm trainable: pass train_bn=False to its "
        fix += "freeze(), or add the layer to the optimizer"
    return Finding("parameter-not-optimized", "decay", "warning", entry.name, message, fix)


def _rows(groups: list[dict[str, Any]], known: Known) -> list[dict[str, Any]]:
    rows: dict[tuple[float, str], dict[str, Any]] = {}
    for group in groups:
        decay = float(group.get("weight_decay") or 0)
        for entry in (known[id(p)] for p in group["params"] if id(p) in known):
            if entry.parameter.requires_grad and not nn.parameter.is_lazy(entry.parameter):
                blank: dict[str, Any] = {
                    "weight_decay": decay,
                    "role": entry.role,
                    "names": [],
                    "count": 0,
                }
                row = rows.setdefault((decay, entry.role), blank)
                row["names"].append(entry.name)
                row["count"] += entry.parameter.numel()
    return list(rows.values())
