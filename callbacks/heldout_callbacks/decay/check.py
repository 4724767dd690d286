"""Checks what the live optimizers do to each parameter, and regroups them on request."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from heldout_callbacks.catalogue import finding, of_kind
from heldout_callbacks.decay.gains import Gains
from heldout_callbacks.decay.groups import Described, describe
from heldout_callbacks.decay.optimizers import Known, Sharing, faults, ignored_scales, scale_keys
from heldout_callbacks.decay.regroup import regroup
from heldout_callbacks.decay.unapplied import decay_setting, decays, has_penalty, not_applied
from heldout_callbacks.findings import Finding, Reporter
from heldout_callbacks.observe.lightning_state import is_finetuning
from heldout_callbacks.observe.run import Check, Pass, RunView, Step
from heldout_callbacks.observe.tensors import held_by, is_trainable, moved, plain_name, sample_of
from heldout_callbacks.observe.watcher import ALWAYS_TOLD


class Decay(Check):
    """Reads the optimizers now and then. `groups` lists what they hold, by decay and role."""

    name, covers = "WeightDecayGroups", of_kind("decay")

    def __init__(
        self, reporter: Reporter, regroups: bool = False, exempt: tuple[str, ...] = ()
    ) -> None:
        super().__init__(reporter)
        self._regroups, self._exempt = regroups, exempt
        if regroups or exempt:  # raise if regrouping fails, or if a pattern matches nothing
            self.unshielded = ("prepare",)
        self.groups: list[dict[str, Any]] = []
        self._hooks: list[Any] = []

    def begin(self, run: RunView) -> None:
        self._decayed = False
        self._penalized: bool | None = None  # None until a step has been seen
        self._layout: list[Any] = []
        # The trainable parameters that are in no optimizer, each with its module and a sample.
        self._unheld: dict[int, tuple[Described, nn.Module, Tensor]] = {}
        self._flags: dict[int, bool] = {}
        self._sharing: Sharing | None = None
        self._gains: Gains | None = None
        self._follow(run, [])

    close = begin

    def prepare(self, run: RunView) -> None:
        # This lies between building the optimizers and restoring their state, so a checkpoint of
        # regrouped optimizers finds the same groups again.
        if self._regroups or self._exempt:
            known = describe(run.model, self._exempt)
            spared = {key for key, entry in known.items() if entry.role != "weight"}
            for optimizer in run.optimizers if self._regroups else ():
                regroup(optimizer, run.schedulers, spared)

    def progress(self, run: RunView) -> None:
        self._inspect(run)
        if self._gains:
            self._gains.add(run.steps)

    def end_step(self, run: RunView, step: Step) -> None:
        if step.phase == "train":
            self._flags = step.flags | {id(m): m.training for o in run.others for m in o.modules()}
            if step.trace and not self._decayed and not self._penalized:
                self._penalized = has_penalty(step.trace)

    def end_pass(self, run: RunView, source: Pass) -> None:
        if source.phase == "train":
            self._judge_updates(run)

    def end_training(self, run: RunView) -> None:
        self._judge_updates(run)
        # Judged only at the end, since a schedule may raise the decay from zero.
        if not self._decayed:
            setting = decay_setting(run.model) if self._penalized is False else None
            self.reporter.report_each([not_applied(run.optimizers, setting)])

    def _judge_updates(self, run: RunView) -> None:
        if self._gains:
            self.reporter.report_merged(self._gains.judge(run.model))
        self.reporter.report_merged(
            _not_optimized(entry, self._flags.get(id(owner), owner.training), owner, run)
            for key, (entry, owner, values) in self._unheld.items()
            if key in self._reached or entry.parameter.grad is not None
            if not moved(entry.parameter, values)  # else something else updates it
        )

    def _inspect(self, run: RunView) -> None:
        optimizers, module = run.optimizers, run.model
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        layout = [
            [(id(p), p.requires_grad) for p in module.parameters()],
            [(bool(g.get("weight_decay")), list(map(id, g["params"]))) for g in groups],
            len(run.others),
        ]
        if not groups or layout == self._layout:
            return
        shards = {id(p) for group in groups for p in group["params"] if hasattr(p, "to_local")}
        if shards - set(map(id, module.parameters())):
            return  # FSDP has left gathered copies in place since the last evaluation
        self._layout, known = layout, describe(module, self._exempt)
        holdings = [held_by([optimizer]) for optimizer in optimizers]
        anywhere = set().union(*holdings)
        if anywhere and not anywhere & known.keys():
            self.reporter.skip("exempt-decayed", "the optimizers hold no weights of a model")
        entries = list(_with_owners(module, known))
        for other in run.others:
            entries += _with_owners(nn.ModuleDict({type(other).__name__: other}), {})
        self._unheld = {
            id(entry.parameter): (entry, owner, sample_of(entry.parameter))
            for entry, owner in entries
            if id(entry.parameter) not in anywhere and is_trainable(entry.parameter)
        }
        shared = sum(map(len, holdings)) > len(anywhere)
        self._sharing = Sharing(known, anywhere) if shared else None
        in_doubt = self._unheld or self._sharing or any(map(scale_keys, optimizers))
        self._follow(run, optimizers if in_doubt else [])
        self._gains = Gains(groups, known, run.steps)
        self.groups = _rows(groups, known)
        self._decayed |= decays(optimizers)
        self.reporter.report_merged(faults(optimizers, known, module))

    def _follow(self, run: RunView, optimizers: list[Optimizer]) -> None:
        """Hook the steps of these optimizers and of no others: gradients exist only at a step."""

        def after_step(optimizer: Optimizer, *_: Any) -> None:
            with self.reporter.attempt(self.name):
                unheld = self._unheld.items()
                self._reached.update(k for k, (e, _, _) in unheld if e.parameter.grad is not None)
                if run.steps <= ALWAYS_TOLD:
                    self.reporter.report_each(ignored_scales(optimizer))
                    if self._sharing:
                        self.reporter.report_merged(self._sharing.after_step(optimizer))

        for hook in self._hooks:
            hook.remove()
        self._reached: set[int] = set()
        self._hooks = [each.register_step_post_hook(after_step) for each in optimizers]


def _with_owners(root: nn.Module, known: Known) -> Iterator[tuple[Described, nn.Module]]:
    """Each parameter with its module, also those that hide in a plain list or dict."""
    for path, owner in root.named_modules():
        for name, p in owner.named_parameters(path, recurse=False):
            yield known.get(id(p), Described(name, p, "weight")), owner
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


def _not_optimized(entry: Described, training: bool, owner: nn.Module, run: RunView) -> Finding:
    if not training:  # a teacher or a perceptual loss: meant to stay as it is
        message = "it is in eval mode and in no optimizer, yet its gradient is computed."
        fix = "save the time with requires_grad_(False)"
        return finding("gradient-unused", "note", entry.name, message, fix)
    message = "it gets gradients but is in no optimizer, so it never learns."
    fix = "add it to the optimizer (layers in a plain list need nn.ModuleList), "
    fix += "or freeze it with requires_grad_(False)"
    if is_finetuning(run.trainer) and isinstance(owner, _BatchNorm):
        fix = "Lightning's BaseFinetuning leaves BatchNorm trainable: pass train_bn=False to its "
        fix += "freeze(), or add the layer to the optimizer"
    return finding("parameter-not-optimized", "warning", entry.name, message, fix)


def _rows(groups: list[dict[str, Any]], known: Known) -> list[dict[str, Any]]:
    rows: dict[tuple[float, str], dict[str, Any]] = {}
    for group in groups:
        decay = float(group.get("weight_decay") or 0)
        for entry in (known[id(p)] for p in group["params"] if id(p) in known):
            if is_trainable(entry.parameter):
                kind = {"weight_decay": decay, "role": entry.role}
                row = rows.setdefault((decay, entry.role), {**kind, "names": [], "count": 0})
                row["names"].append(entry.name)
                row["count"] += entry.parameter.numel()
    return list(rows.values())
