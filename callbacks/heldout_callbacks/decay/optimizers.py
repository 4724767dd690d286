"""What is wrong with a set of optimizers, as far as their groups show it."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn, optim
from torch.optim import Optimizer

from heldout_callbacks.catalogue import finding
from heldout_callbacks.decay.groups import Described
from heldout_callbacks.decay.unapplied import decay_setting
from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.observe.sources import library_of
from heldout_callbacks.observe.tensors import held_by, sample_of

Known = dict[int, Described]  # the model's parameters, by `id`

_ADAMS = (optim.Adam, optim.NAdam, optim.RAdam, optim.Adamax)
# From this size up a coupled decay outweighs the gradient of most weights. Below it, it is
# usually a deliberate L2 term.
_ADAMW_SIZED = 1e-3
_SCALE = re.compile(r"(lr|wd|decay|weight_decay)_(scale|mult|multiplier)")
_SYNONYMS = {
    "weight_decay": r"(weights?_?decay|wd|w_?decay|decay|l2)(_?(rate|factor|coef\w*|reg|value))?",
    "lr": r"learn(ing)?_?rate|lr_?rate|lr",
    "eps": r"(adam_)?epsilon",
    "betas": r"beta_?[12]?|momentum",
}


def faults(optimizers: Sequence[Optimizer], known: Known, module: nn.Module) -> Iterator[Finding]:
    for optimizer in optimizers:
        yield from _listed_twice(optimizer, known)
        # Decaying every parameter alike is the usual recipe. An incomplete exemption is a bug.
        severity: Severity = "warning" if _means_to_exempt(optimizer, known) else "note"
        for group in optimizer.param_groups:
            members, decay = _trainable(group, known), float(group.get("weight_decay") or 0)
            if members and _is_stock(optimizer):
                yield from _ignored_keys(optimizer, group)
            if members and decay:
                yield from _decayed_exempt(members, decay, severity, how_to_regroup(module, decay))
                yield from _coupled(optimizer, group)


def _means_to_exempt(optimizer: Optimizer, known: Known) -> bool:
    """Whether the optimizer has both a group with weight matrices and a group without."""
    groups = [_trainable(group, known) for group in optimizer.param_groups]
    kinds = {any(entry.role == "weight" for entry in members) for members in groups if members}
    return kinds == {True, False}


def how_to_regroup(module: nn.Module, decay: float) -> str:
    builder = getattr(type(module), "configure_optimizers", None)
    library = builder and library_of(builder)
    if not library:
        return f"give the optimizer decay_groups(model, {decay:g}) in place of the parameters"
    setting = decay_setting(module)
    return (
        f"{library} builds this optimizer: add the callback WeightDecayGroups(regroup=True), "
        f"or set {setting[0] if setting else 'its weight decay'} to 0"
    )


def _is_stock(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")  # others may read any key


def _trainable(group: dict[str, Any], known: Known) -> list[Described]:
    return [known[id(p)] for p in group["params"] if p.requires_grad and id(p) in known]


def _decayed_exempt(
    members: list[Described], decay: float, severity: Severity, fix: str
) -> Iterator[Finding]:
    for entry in members:
        scale = entry.role in ("vector", "embedding") and _is_scale(entry)
        if entry.role == "embedding" and not scale:
            message = f"an embedding is decayed ({decay:g}), which some recipes intend."
            yield finding("embedding-decayed", "note", entry.name, message, fix)
        elif entry.role == "declared":
            message = f"declared exempt from weight decay, but decayed by {decay:g}."
            yield finding("exemption-ignored", "warning", entry.name, message, fix)
        elif entry.role in ("bias", "gain") or scale:
            message = f"a weight decay of {decay:g} pulls a bias or a gain towards zero."
            yield finding("exempt-decayed", severity, entry.name, message, fix)


def _is_scale(entry: Described) -> bool:
    """Whether the values look like a gain or a bias, and not like a weight or a learned token."""
    values = sample_of(entry.parameter)
    if not len(values) or values.is_complex():
        return False
    low, high = values.min(), values.max()
    if entry.role == "embedding":
        return bool(0 < low == high)
    return bool(low > 0) if entry.parameter.ndim > 1 else not low < 0 < high


def _coupled(optimizer: Optimizer, group: dict[str, Any]) -> Iterator[Finding]:
    adam = isinstance(optimizer, _ADAMS) and _is_stock(optimizer)  # a subclass has its own step
    if adam and not group.get("decoupled_weight_decay"):
        decay = float(group["weight_decay"])
        message = (
            f"weight_decay={decay:g} is added to the gradient and rescaled with it, so it acts "
            "as an L2 penalty that is strongest where gradients are small."
        )
        fix = "use AdamW, or pass decoupled_weight_decay=True"
        severity: Severity = "warning" if decay >= _ADAMW_SIZED else "note"
        yield finding("coupled-decay", severity, type(optimizer).__name__, message, fix)


def _ignored_keys(optimizer: Optimizer, group: dict[str, Any]) -> Iterator[Finding]:
    """Misspelt options. A group may carry anything, so only numbers with a like name count."""
    for key in sorted(group.keys() - optimizer.defaults.keys() - {"params"}):
        value = group[key]
        if type(value) not in (int, float, tuple):
            continue
        meant = [name for name, other in _SYNONYMS.items() if re.fullmatch(other, key.lower())]
        close = difflib.get_close_matches(key.lower(), optimizer.defaults, cutoff=0.85)
        meant += [name for name in close if f"_{name}" not in key and f"{name}_" not in key]
        if key == "betas":
            meant.append("momentum")
        option = next((name for name in meant if name in optimizer.defaults), None)
        # A key that a schedule of the user's reads is a copy of its option at first.
        if option and group[option] != value and group.get(f"initial_{option}") != value:
            message = (
                f"{type(optimizer).__name__} ignores {key}={value} in a parameter group, "
                f"and uses {option}={group[option]}."
            )
            fix = f'set "{option}" in the group'
            yield finding("ignored-group-key", "warning", key, message, fix)


def scale_keys(optimizer: Optimizer) -> list[str]:
    """The groups' keys such as lr_scale, which torch's own optimizers do not read."""
    keys = {key for group in optimizer.param_groups for key in group if _SCALE.fullmatch(key)}
    return sorted(keys) if _is_stock(optimizer) else []


def ignored_scales(optimizer: Optimizer) -> Iterator[Finding]:
    """Scales that nothing has applied. Call it at a step, as a hook may apply them only then."""
    groups = optimizer.param_groups
    for key in scale_keys(optimizer):
        option = "lr" if key.startswith("lr") else "weight_decay"
        if len({group.get(key, 1) for group in groups}) > 1:
            values = {float(group.get(option, 0)) for group in groups}
            if len(values) == 1 and 0 not in values:
                message = (
                    f"the groups' {key} differs, but nothing applies it: {option} is the same."
                )
                fix = f'multiply it into each group\'s "{option}"'
                yield finding("ignored-group-key", "warning", key, message, fix)


def _listed_twice(optimizer: Optimizer, known: Known) -> Iterator[Finding]:
    members = [entry for group in optimizer.param_groups for entry in _trainable(group, known)]
    for name, times in Counter(entry.name for entry in members).items():
        if times > 1:
            message = f"listed {times} times in the optimizer, so each step updates it as often."
            fix = "collect from self.parameters(), which yields a tied weight once"
            yield finding("parameter-listed-twice", "error", name, message, fix)


class Sharing:
    """Follows the steps of optimizers that share parameters, to tell whether that is a mistake."""

    def __init__(self, known: Known, everything: set[int]) -> None:
        self._known, self._everything = known, everything
        self._last: Optimizer | None = None
        self._applied: dict[int, tuple[Tensor, int]] = {}
        self._turns = 0

    def after_step(self, optimizer: Optimizer) -> Iterator[Finding]:
        last, applied, own = self._last, self._applied, held_by([optimizer])
        gradients = {key: self._known[key].parameter.grad for key in own & self._known.keys()}
        self._last = optimizer
        self._applied = {k: (g, g._version) for k, g in gradients.items() if g is not None}
        if last is None or last is optimizer:
            return
        self._turns += 1
        # One change of optimizer may be a new phase of training, such as the end of a warm-up.
        swallows = self._turns > 2 and own == self._everything and held_by([last]) < own
        for key, entry in self._known.items():
            if key not in applied or key not in self._applied:
                continue
            (earlier, version), (gradient, now) = applied[key], self._applied[key]
            again = gradient is earlier and now == version
            if again or swallows:
                other = "applies the same gradient again" if again else "holds the whole model"
                message = f"one optimizer updates it, and another {other}."
                fix = "give each optimizer its own parameters"
                yield finding("parameter-in-two-optimizers", "warning", entry.name, message, fix)
