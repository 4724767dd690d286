"""Drop-in guards for any PyTorch or Lightning project."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from heldout_callbacks.findings import Finding, GuardError, GuardWarning

if TYPE_CHECKING:
    from heldout_callbacks.decay.groups import decay_groups
    from heldout_callbacks.early_stopping import ValidationEarlyStopping
    from heldout_callbacks.guards import (
        Guards,
        LeakageCheck,
        ModeCheck,
        TestLockout,
        WeightDecayGroups,
    )

# Loaded on first use, so that reading findings or the ledger does not wait for torch.
_MODULES = {
    "Guards": "guards",
    "LeakageCheck": "guards",
    "ModeCheck": "guards",
    "TestLockout": "guards",
    "ValidationEarlyStopping": "early_stopping",
    "WeightDecayGroups": "guards",
    "decay_groups": "decay.groups",
}

__all__ = [
    "Finding",
    "GuardError",
    "GuardWarning",
    "Guards",
    "LeakageCheck",
    "ModeCheck",
    "TestLockout",
    "ValidationEarlyStopping",
    "WeightDecayGroups",
    "decay_groups",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
