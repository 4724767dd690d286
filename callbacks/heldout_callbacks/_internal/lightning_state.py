"""Moved to observe.lightning_state."""

from heldout_callbacks.observe.lightning_state import logged

__all__ = ["logged"]
