"""Moved to hashing."""

from heldout_callbacks.hashing import mix

__all__ = ["mix"]
