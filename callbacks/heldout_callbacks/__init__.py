"""Drop-in guards for any Lightning project."""

from heldout_callbacks.early_stopping import ValidationEarlyStopping
from heldout_callbacks.findings import Finding, GuardError, GuardWarning
from heldout_callbacks.guards import Guards
from heldout_callbacks.leakage import LeakageCheck
from heldout_callbacks.lockout import TestLockout
from heldout_callbacks.modes import ModeCheck
from heldout_callbacks.parameters import decay_groups
from heldout_callbacks.weight_decay import WeightDecayGroups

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
