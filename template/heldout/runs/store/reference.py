"""What a run keeps of its rows, so that `evaluate` can compare new ones with them."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from heldout.data.encode.base import Encoder
from heldout.data.prepare import Prepared
from heldout.data.read.rows import Rows
from heldout.errors import UserError
from heldout.files import write_parquet
from heldout.runs.predict import label_column, prediction_columns
from heldout.runs.store.folder import Run
from heldout.runs.trained import Trained
from heldout.scoring.intervals import whole_groups
from heldout.scoring.results import RowResults

FILE = "reference.parquet"
CHECKPOINT = "reference.ckpt"  # in a refit: the earlier model, whose outputs that file holds


def most_rows(encoder: Encoder, rows: Rows, outputs: int) -> int:
    """How many rows of a set are compared. More would only find changes too small to matter."""
    width = len(rows.features) if encoder.columnar else 400
    return int(np.clip(2_000_000 // max(width, outputs), 1000, 20_000))


def compared_columns(encoder: Encoder, rows: Rows, index: np.ndarray) -> pa.Table:
    """A table's own features, or the numbers that describe a picture or a text."""
    if encoder.columnar:
        return rows.table.select(rows.features).take(index).replace_schema_metadata()
    values, names = encoder.describe(rows, index)
    repeats = pd.Series(names).groupby(names).cumcount()
    names = [f"{name} {n + 1}" if n else name for name, n in zip(names, repeats, strict=True)]
    return pa.table(list(values.T.astype(float)), names)


def build(prepared: Prepared, val: RowResults) -> pa.Table:
    """Some training rows, then some validation rows with the model's outputs."""
    outputs, weights = val.outputs.cpu().float().numpy(), prepared.loaded.weights
    most = most_rows(prepared.encoder, prepared.rows, outputs.shape[1])
    train = whole_groups(groups := prepared.group_ids("train"), most / 2)
    kept = whole_groups(val.groups, most)
    index = np.concatenate([prepared.index("train")[train], prepared.index("val")[kept]])
    columns = compared_columns(prepared.encoder, prepared.rows, index)
    outputs = np.pad(outputs[kept], ((len(train), 0), (0, 0)))
    return pa.table(
        {
            "columns": columns.to_struct_array(),
            "is_val": np.arange(len(index)) >= len(train),
            "group": np.concatenate([groups[train], val.groups[kept]]),
            "weight": np.ones(len(index)) if weights is None else weights[index],
            "target": _nested(prepared.targets[index]),
            "outputs": _nested(outputs),
        },
        metadata={"in_time": "yes" * val.in_time},
    )


def load(run: Run) -> pa.Table:
    """Runs of a study and of release 0.1.0 keep none, so theirs is made again from their data."""
    if (run.path / FILE).exists():
        return pq.ParquetFile(run.path / FILE).read()
    if not run.summary["val"]:
        raise UserError(f"{run} has no validation rows to compare with.\n  Use a run that has.")
    try:
        trained: Any = Trained(run)
        return build(trained.data.prepared, trained.results("val"))
    except UserError as error:
        raise UserError(f"{run} must score its validation rows again, but {error}") from None


def save(run: Run, prepared: Prepared, val: RowResults) -> None:
    """The reference, and validation.parquet with each validation row's prediction."""
    index, settings = prepared.index("val")[: len(val)], prepared.settings
    origin = prepared.rows.origin.take(index)
    columns = {name: origin[name] for name in origin.column_names}
    if settings.id:
        columns["id"] = prepared.rows.table[settings.id].take(index)
    task = val.module.task
    columns["target"] = label_column(task, val.targets)
    columns |= {**prediction_columns(task, val.predictions), "loss": val.losses}
    write_parquet(run.path / "validation.parquet", pa.table(columns))
    write_parquet(run.path / FILE, build(prepared, val))


def _nested(values: np.ndarray) -> pa.Array:
    flat = pa.array(values.ravel())
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
