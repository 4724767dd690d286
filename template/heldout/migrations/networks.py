"""The constructor arguments of the MLP that release 0.2.0 stored under other names."""

from collections.abc import Container, Mapping
from typing import Any

RENAMED = {"ramps": "bin_range", "pace": "hidden_lr_factor"}


def with_current_names(arguments: Mapping[str, Any], accepted: Container[str]) -> dict[str, Any]:
    """The arguments, renamed for a constructor that accepts the new names."""
    current = dict(arguments)
    for old, new in RENAMED.items():
        if old in current and new in accepted:
            current[new] = current.pop(old)
    return current
