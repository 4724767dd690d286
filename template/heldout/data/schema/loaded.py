"""A source that has been read by its schema."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from heldout.config.data import DataSettings
from heldout.data.read.rows import Rows
from heldout.data.schema.columns import Schema
from heldout.task import Task
from heldout_callbacks import Finding


@dataclass(frozen=True)
class Loaded:
    """Typed rows with their targets, not yet split."""

    rows: Rows
    settings: DataSettings  # with the columns named as the data spells them
    task: Task  # not yet scaled
    targets: np.ndarray
    usable: np.ndarray  # the rows that have a target, and a time if the split needs one
    contents: pa.Table  # `rows.table`, with a hash in place of each image
    schema: Schema
    findings: list[Finding]
    weights: np.ndarray | None  # of all rows, if `data.weight` names a column
    # Some rows as they were written, and their places, from which examples are shown.
    written: pa.Table
    written_at: np.ndarray

    @property
    def reading(self) -> dict[str, Any]:
        """The schema as a run stores it, by which more rows are read in the same way."""
        return self.schema.state()
