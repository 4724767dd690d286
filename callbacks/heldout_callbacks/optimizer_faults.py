"""What is wrong with a set of optimizers, as far as their groups show it."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch import optim
from torch.optim import Optimizer

from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.parameters import Described, glimpse

Known = dict[int, Described]

_ADAMS = (optim.Adam, optim.NAdam, optim.RAdam, optim.Adamax)
# From this size up a coupled decay outweighs the gradient of most weights. Below it, it is
# usually a deliberate L2 term.
_ADAMW_SIZED = 1e-3
_SYNONYMS = {
    "weight_decay": r"(weights?_?decay|wd|w_?decay|decay|l2)(_?(rate|factor|coef\w*|reg|value))?",
    "lr": r"learn(ing)?_?rate|lr_?rate|lr",
    "eps": r"(adam_)?epsilon",
    "betas": r"beta_?[12]?|momentum",
}


def faults(optimizers: Sequence[Optimizer], known: Known) -> Iterator[Finding]:
    for optimizer in optimizers:
        yield from _listed_twice(optimizer, known)
        for group in optimizer.param_groups:
            members = _trainable(group, known)
            if members:
                yield from _ignored_keys(optimizer, group)
            if members and group.get("weight_decay"):
                yield from _decayed_exempt(members, float(group["weight_decay"]))
                yield from _coupled(optimizer, group)
    yield from _held_by_two(optimizers, known)


def held(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _trainable(group: dict[str, Any], known: Known) -> list[Described]:
    return [known[id(p)] for p in group["params"] if p.requires_grad and id(p) in known]


def _finding(check: str, severity: Severity, where: str, message: str, fix: str) -> Finding:
    return Finding(check, "decay", severity, where, message, fix)


def _decayed_exempt(members: list[Described], decay: float) -> Iterator[Finding]:
    fix = f"give the optimizer decay_groups(self, {decay:g}) in place of the parameters"
    for entry in members:
        scale = entry.role in ("vector", "embedding") and _is_scale(entry)
        if entry.role == "embedding" and not scale:
            message = f"an embedding is decayed ({decay:g}), which some recipes intend."
            yield _finding("embedding-decayed", "note", entry.name, message, fix)
        elif entry.role == "declared":
            message = f"declared exempt from weight decay, but decayed by {decay:g}."
            yield _finding("exemption-ignored", "warning", entry.name, message, fix)
        elif entry.role in ("bias", "gain") or scale:
            message = f"a weight decay of {decay:g} pulls a bias or a gain towards zero."
            yield _finding("exempt-decayed", "warning", entry.name, message, fix)


def _is_scale(entry: Described) -> bool:
    """Outside torch's own layers, only its values tell a gain from a small weight or a token."""
    values = glimpse(entry.parameter)
    if not len(values) or values.is_complex():
        return False
    low, high = values.min(), values.max()
    if entry.role == "embedding":
        return bool(0 < low == high)
    return bool(low > 0) if entry.parameter.ndim > 1 else not low < 0 < high


def _coupled(optimizer: Optimizer, group: dict[str, Any]) -> Iterator[Finding]:
    if isinstance(optimizer, _ADAMS) and not group.get("decoupled_weight_decay"):
        decay = float(group["weight_decay"])
        yield _finding(
            "coupled-decay",
            "warning" if decay >= _ADAMW_SIZED else "note",
            type(optimizer).__name__,
            f"weight_decay={decay:g} is added to the gradient and rescaled with it, so it acts "
            "as an L2 penalty that is strongest where gradients are small.",
            "use AdamW, or pass decoupled_weight_decay=True",
        )


def _ignored_keys(optimizer: Optimizer, group: dict[str, Any]) -> Iterator[Finding]:
    """Groups may carry anything, so only a number that looks meant for an option counts."""
    for key in sorted(group.keys() - optimizer.defaults.keys() - {"params"}):
        value = group[key]
        if type(value) not in (int, float, tuple):
            continue
        meant = [name for name, other in _SYNONYMS.items() if re.fullmatch(other, key.lower())]
        meant += difflib.get_close_matches(key.lower(), optimizer.defaults, cutoff=0.85)
        meant += ["momentum"] * (key == "betas")
        option = next((name for name in meant if name in optimizer.defaults), None)
        # A key that a schedule of the user's reads is a copy of its option at first.
        if option and group[option] != value and group.get(f"initial_{option}") != value:
            yield _finding(
                "ignored-group-key",
                "warning",
                key,
                f"{type(optimizer).__name__} ignores {key}={value} in a parameter group, "
                f"and uses {option}={group[option]}.",
                f'set "{option}" in the group',
            )


def _listed_twice(optimizer: Optimizer, known: Known) -> Iterator[Finding]:
    members = [entry for group in optimizer.param_groups for entry in _trainable(group, known)]
    for name, times in Counter(entry.name for entry in members).items():
        if times > 1:
            message = f"listed {times} times in the optimizer, so each step updates it as often."
            fix = "collect from self.parameters(), which yields a tied weight once"
            yield _finding("parameter-listed-twice", "error", name, message, fix)


def _held_by_two(optimizers: Sequence[Optimizer], known: Known) -> Iterator[Finding]:
    """Optimizers may share a part on purpose. One that holds everything is a slip."""
    everything = {key for key, entry in known.items() if entry.parameter.requires_grad}
    shares = [held(optimizer) & everything for optimizer in optimizers]
    if everything in shares:
        parts = set().union(*(share for share in shares if share != everything))
        for key in known:
            if key in parts:
                yield in_two_optimizers(known[key], "another holds the whole model")


def in_two_optimizers(entry: Described, evidence: str) -> Finding:
    message = f"one optimizer updates it, and {evidence}."
    fix = "give each optimizer its own parameters"
    return _finding("parameter-in-two-optimizers", "warning", entry.name, message, fix)
