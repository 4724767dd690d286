"""Moved to runs.reloaded."""

from heldout.runs.reloaded import ReloadedRun as Trained
from heldout.runs.reloaded import attach

__all__ = ["Trained", "attach"]
