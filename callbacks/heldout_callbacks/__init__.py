"""Drop-in guards for any Lightning project."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from heldout_callbacks.findings import Finding, GuardError, GuardWarning

if TYPE_CHECKING:
    from heldout_callbacks.decay.callback import WeightDecayGroups
    from heldout_callbacks.decay.groups import decay_groups
    from heldout_callbacks.early_stopping import ValidationEarlyStopping
    from heldout_callbacks.guards import Guards
    from heldout_callbacks.leakage.callback import LeakageCheck
    from heldout_callbacks.lockout import TestLockout
    from heldout_callbacks.modes.callback import ModeCheck

# Loaded on first use, so that reading findings or the ledger does not wait for torch.
_MODULES = {
    "Guards": "guards",
    "LeakageCheck": "leakage.callback",
    "ModeCheck": "modes.callback",
    "TestLockout": "lockout",
    "ValidationEarlyStopping": "early_stopping",
    "WeightDecayGroups": "decay.callback",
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
