"""Moved to observe.loaders."""

from heldout_callbacks.observe.loaders import each_loader, from_all_ranks

__all__ = ["each_loader", "from_all_ranks"]
