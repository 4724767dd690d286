"""Moved to observe.tensors."""

from heldout_callbacks.observe.tensors import whole

__all__ = ["whole"]
