"""Checks what the live optimizers do to each parameter, and regroups them on request."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from heldout_callbacks.check import Check
from heldout_callbacks.findings import Finding
from heldout_callbacks.optimizer_faults import Known, faults, held, in_two_optimizers
from heldout_callbacks.parameters import Described, describe, glimpse, moved, plain_name
from heldout_callbacks.regroup import regroup


class WeightDecayGroups(Check):
    """Reads the optimizers at each epoch. `groups` lists what they hold, by decay and role.

    With `regroup=True` it first takes the decay off all that `decay_groups` would exempt.
    """

    observer = False  # a regrouping that fails, or a pattern that matches nothing, must be heard

    def __init__(
        self, regroup: bool = False, exempt: Iterable[str] = (), allow: Iterable[str] = ()
    ) -> None:
        super().__init__(allow)
        self.regroup = regroup
        self.exempt = (exempt,) if isinstance(exempt, str) else tuple(exempt)
        self.groups: list[dict[str, Any]] = []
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

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._due = True

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stepped = None

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        # An epoch's first step: by now every hook that unfreezes or adds a group has run.
        if self._due:
            self._due = False
            self._inspect(trainer, pl_module)
        for key, (entry, _, _) in self._unheld.items():
            if entry.parameter.grad is not None:  # Lightning clears these before validation
                self._reached.add(key)
        if self._shared:
            self._note_step(optimizer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._due:  # the module steps its optimizers without Lightning
            self._inspect(trainer, pl_module)
        with self.reporter.attempt("parameter-not-optimized"):
            stuck = [
                (entry, owner)
                for key, (entry, owner, values) in self._unheld.items()
                if (key in self._reached or entry.parameter.grad is not None)
                and not moved(entry.parameter, values)  # else something else updates it
            ]
            self.reporter.report_merged(_not_optimized(*pair) for pair in stuck)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._forget()

    def _forget(self) -> None:
        self._layout: list[Any] = []
        self._known: Known = {}
        self._unheld: dict[int, tuple[Described, nn.Module, Tensor]] = {}
        self._reached: set[int] = set()
        self._due = self._shared = False
        self._stepped: Optimizer | None = None

    def _inspect(self, trainer: Trainer, module: LightningModule) -> None:
        with self.reporter.attempt("WeightDecayGroups"):
            optimizers = trainer.optimizers
            groups = [group for optimizer in optimizers for group in optimizer.param_groups]
            layout = [
                [(id(p), p.requires_grad) for p in module.parameters()],
                [(bool(g.get("weight_decay")), list(map(id, g["params"]))) for g in groups],
            ]
            if layout == self._layout:
                return
            self._layout, self._known = layout, describe(module, self.exempt)
            shares = [held(optimizer) for optimizer in optimizers]
            anywhere = set().union(*shares)
            self._shared = sum(map(len, shares)) > len(anywhere)
            self._reached = set()
            self._unheld = {
                id(entry.parameter): (entry, owner, glimpse(entry.parameter))
                for entry, owner in _with_owners(module, self._known)
                if id(entry.parameter) not in anywhere
                and entry.parameter.requires_grad
                and not nn.parameter.is_lazy(entry.parameter)
            }
            if anywhere and not anywhere & self._known.keys():
                self.reporter.skip("exempt-decayed", "the optimizers hold copies of the weights")
            self.groups = _rows(groups, self._known)
            self.reporter.report_merged(faults(optimizers, self._known))

    def _note_step(self, optimizer: Optimizer) -> None:
        first, self._stepped = self._stepped, optimizer
        if first is not None and first is not optimizer:
            both = held(first) & held(optimizer)
            self.reporter.report_merged(
                in_two_optimizers(entry, "another then applies the same gradient again")
                for key, entry in self._known.items()
                if key in both and entry.parameter.grad is not None
            )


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


def _not_optimized(entry: Described, owner: nn.Module) -> Finding:
    if not owner.training:  # a teacher or a perceptual loss: meant to stay as it is
        message = "it is in eval mode and in no optimizer, yet its gradient is computed."
        fix = "save the time with requires_grad_(False)"
        return Finding("gradient-unused", "decay", "note", entry.name, message, fix)
    return Finding(
        "parameter-not-optimized",
        "decay",
        "warning",
        entry.name,
        "it gets gradients but is in no optimizer, so it never learns.",
        "add it to the optimizer (layers in a plain list need nn.ModuleList), "
        "or freeze it with requires_grad_(False)",
    )


def _rows(groups: list[dict[str, Any]], known: Known) -> list[dict[str, Any]]:
    rows: dict[tuple[float, str], dict[str, Any]] = {}
    for group in groups:
        decay = float(group.get("weight_decay") or 0)
        for entry in (known[id(p)] for p in group["params"] if id(p) in known):
            if entry.parameter.requires_grad and not nn.parameter.is_lazy(entry.parameter):
                blank = {"weight_decay": decay, "role": entry.role, "names": [], "count": 0}
                row = rows.setdefault((decay, entry.role), blank)
                row["names"].append(entry.name)
                row["count"] += entry.parameter.numel()
    return list(rows.values())
