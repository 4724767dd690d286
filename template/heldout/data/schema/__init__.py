"""How each column of a source is read: decided once, shown to the user, and stored with the run."""

from heldout.data.read.identifiers import is_identifier
from heldout.data.schema.columns import Column, Schema
from heldout.data.schema.loaded import Loaded

__all__ = ["Column", "Loaded", "Schema", "is_identifier"]
