"""A table's columns as plain numbers, one each, for probe models and distances."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.split.hashing import hash_cells


def coded(table: pa.Table, names: list[str], index: np.ndarray) -> np.ndarray:
    """Columns as numbers: categories by their hash's rank, and a missing value below the rest."""
    wanted = np.zeros(len(table), bool)
    wanted[index] = True
    rows = table.select(names).filter(wanted)  # unlike `take`, this never joins the chunks
    codes = np.empty((len(names), len(rows)))
    for values, column in zip(codes, rows.columns, strict=True):
        if pa.types.is_timestamp(column.type):
            column = pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), 1e6)
        if not pa.types.is_floating(column.type):
            values[:] = np.unique(hash_cells(column), return_inverse=True)[1]
            continue
        values[:] = column.to_numpy()
        missing = ~np.isfinite(values)
        if missing.any():
            known = values[~missing] if not missing.all() else np.zeros(1)
            values[missing] = known.min() - (known.std() or 1)
    return codes.T[np.flatnonzero(wanted).searchsorted(index)]
