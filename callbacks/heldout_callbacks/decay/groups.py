"""What each parameter is, and so whether weight decay should leave it alone."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.parametrize import ParametrizationList

from heldout_callbacks.observe.tensors import plain_name

# Only a "weight" is decayed. "declared" is the network's or the caller's own exemption.
Role = Literal["weight", "bias", "gain", "vector", "embedding", "declared"]

_LINEAR_MAPS = (nn.Linear, nn.Bilinear, _ConvNd, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_NORMS = (_NormBase, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)


@dataclass
class Described:
    name: str
    parameter: nn.Parameter
    role: Role


def describe(module: nn.Module, exempt: Iterable[str] = ()) -> dict[int, Described]:
    """Every parameter once, by `id`. A tied one is exempt if any of its uses is."""
    patterns = [exempt] if isinstance(exempt, str) else list(exempt)
    owners = dict(module.named_modules(remove_duplicate=False))
    declared = patterns + [
        plain_name(f"{prefix}.{name}")
        for prefix, owner in owners.items()
        if callable(getattr(type(owner), "no_weight_decay", None))
        for name in owner.no_weight_decay()
    ]
    found: dict[int, Described] = {}
    names = []
    for path, parameter in module.named_parameters(remove_duplicate=False):
        name = plain_name(path)
        names.append(name)
        entry = found.setdefault(id(parameter), Described(name, parameter, "weight"))
        if any(_matches(name, pattern) for pattern in declared):
            entry.role = "declared"
        elif entry.role == "weight":
            entry.role = _role(owners, path, parameter)
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in names):
            nearest = difflib.get_close_matches(pattern, names, n=3, cutoff=0)
            raise ValueError(
                f"The exempt pattern {pattern!r} matches no parameter. "
                f"The nearest names are {', '.join(nearest)}; * stands for any text."
            )
    return found


def decay_groups(
    module: nn.Module,
    weight_decay: float,
    exempt: Iterable[str] = (),
    only: Iterable[nn.Parameter] | None = None,
) -> list[dict[str, Any]]:
    """The trainable parameters as groups for any optimizer: the decayed, then the exempt.

    Biases, gains, embeddings and whatever a `no_weight_decay()` method lists are exempt.

    Args:
        module: The network.
        weight_decay: The decay of the first group.
        exempt: Shell-style patterns of further parameters or modules to exempt.
        only: The parameters that this optimizer is to hold, where another, such as Muon, takes
            the rest.

    Example:
        >>> [len(group["params"]) for group in decay_groups(nn.Linear(4, 2), 0.05)]
        [1, 1]
    """
    known = describe(module, exempt)
    chosen = known.keys() if only is None else set(map(id, only))
    trainable = [d for key, d in known.items() if key in chosen and d.parameter.requires_grad]
    decayed = [d.parameter for d in trainable if d.role == "weight"]
    spared = [d.parameter for d in trainable if d.role != "weight"]
    groups = [(decayed, weight_decay), (spared, 0.0)]
    return [{"params": params, "weight_decay": decay} for params, decay in groups if params]


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _role(owners: dict[str, nn.Module], path: str, parameter: nn.Parameter) -> Role:
    prefix, _, attribute = path.rpartition(".")
    owner = owners[prefix]
    if isinstance(owner, ParametrizationList):
        if attribute == "original0" and type(owner[0]).__name__ == "_WeightNorm":
            return "gain"
        # layer.parametrizations.weight.original stands for layer.weight.
        *layer, _, attribute = prefix.split(".")
        owner = owners[".".join(layer)]
    if attribute.endswith("_g") and hasattr(owner, f"{attribute[:-2]}_v"):
        return "gain"  # the older weight_norm
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return "embedding"
    # Torch's layers are told by type, because FSDP flattens shapes and a lazy layer has none.
    if isinstance(owner, _LINEAR_MAPS) and ("weight" in attribute or "bias" in attribute):
        return "bias" if "bias" in attribute else "weight"
    if isinstance(owner, _NORMS):
        return "bias" if attribute == "bias" else "gain"
    if nn.parameter.is_lazy(parameter):
        return "weight"
    shape = parameter.shape
    if len(shape) <= 1:
        return "bias" if attribute == "bias" else "vector"
    if len(shape) >= 3 and shape[0] == 1 and shape[-1] > 1:
        return "embedding"  # a class token (1, 1, d) or learned positions (1, n, d)
    if shape.numel() == max(shape):
        return "vector"  # one value a channel, shaped to broadcast
    return "weight"
