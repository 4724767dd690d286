"""Moved to heldout.data.schema.text_columns."""

from heldout.data.schema.text_columns import PAIR, text_column, with_pair

__all__ = ["PAIR", "text_column", "with_pair"]
