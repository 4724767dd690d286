"""A source's rows."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from heldout_callbacks import Finding


@dataclass(frozen=True)
class Rows:
    """A source's rows, not yet split, imputed or scaled. They are typed once `kinds` is set."""

    # Possibly memory-mapped. Images are struct<bytes, path>, as `datasets` stores them.
    table: pa.Table
    features: list[str]  # the columns that the network sees
    origin: pa.Table  # for each row, its file (`source`) and its number there (`row`)
    given: np.ndarray | None = None  # the source's own split of each row: train, val, test or ""
    findings: list[Finding] = field(default_factory=list)  # what was read, and what was not
    kinds: dict[str, str] = field(default_factory=dict)  # of each column, once the schema is known
