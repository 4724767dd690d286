"""Moves parameters exempt from weight decay into their own groups, in an existing optimizer."""

from collections.abc import Container, Iterable
from typing import Any

from torch.optim import Optimizer

# Where torch's schedulers keep one entry for each parameter group.
_PER_GROUP = (
    *("base_lrs", "lr_lambdas", "_last_lr", "min_lrs", "max_lrs"),
    *("base_momentums", "max_momentums"),
)


def regroup(optimizer: Optimizer, schedulers: Iterable[Any], exempt: Container[int]) -> None:
    """Give the parameters whose `id` is in `exempt` no decay, but the same options and schedule."""
    before = len(optimizer.param_groups)
    sources = []
    for index, group in enumerate(optimizer.param_groups[:before]):
        spared = [id(parameter) in exempt for parameter in group["params"]]
        if not group.get("weight_decay") or not any(spared):
            continue
        if all(spared):
            group["weight_decay"] = 0.0
            continue
        twin = {**group, "weight_decay": 0.0}
        for key in group.keys() & {"params", "param_names"}:
            pairs = list(zip(group[key], spared, strict=True))
            twin[key] = [item for item, spare in pairs if spare]
            group[key] = [item for item, spare in pairs if not spare]
        if "name" in group:  # LearningRateMonitor refuses two groups of one name
            twin["name"] = f"{group['name']}_no_decay"
        if hasattr(group["lr"], "clone"):  # schedulers update a tensor learning rate in place
            twin["lr"] = group["lr"].clone()
        optimizer.param_groups.append(twin)
        sources.append(index)
    for scheduler in schedulers:
        if scheduler.optimizer is optimizer:
            _extend(scheduler, before, sources)


def _extend(scheduler: Any, before: int, sources: list[int]) -> None:
    for name in _PER_GROUP:
        values = getattr(scheduler, name, None)
        if isinstance(values, list) and len(values) == before:
            setattr(scheduler, name, values + [values[index] for index in sources])
    for inner in getattr(scheduler, "_schedulers", ()):
        _extend(inner, before, sources)
