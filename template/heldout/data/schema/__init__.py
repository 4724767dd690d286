"""How each column of a source is read: decided once, shown to the user, and stored with the run."""

from heldout.data.schema.columns import Schema
from heldout.data.schema.loaded import Loaded

__all__ = ["Loaded", "Schema"]
