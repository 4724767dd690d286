"""Drop-in guards for any Lightning project."""

from heldout_callbacks.findings import Finding, GuardError, GuardWarning

__all__ = ["Finding", "GuardError", "GuardWarning"]
