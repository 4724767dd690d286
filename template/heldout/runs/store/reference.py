"""What a run keeps of its rows, so that `evaluate` can compare new ones with them."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from heldout.data.encode.base import Encoder
from heldout.data.read.rows import Rows
from heldout.errors import UserError
from heldout.files import write_parquet
from heldout.runs.predict import label_column, prediction_columns
from heldout.runs.store.folder import Run
from heldout.scoring.intervals import whole_groups
from heldout.scoring.results import RowResults

if TYPE_CHECKING:
    from heldout.data.prepare import Prepared

FILE = "reference.parquet"
CHECKPOINT = "reference.ckpt"  # in a refit: the earlier model, whose outputs that file holds
# Limits on the rows that are compared. More would only find changes too small to matter.
MOST_CELLS, FEWEST_ROWS, MOST_ROWS = 2_000_000, 1000, 20_000
DESCRIBED_WIDTH = 400  # about the most numbers that describe a picture or a text


def most_rows(encoder: Encoder, rows: Rows, outputs: int) -> int:
    """How many rows of a set are compared, for a network with so many outputs."""
    width = len(rows.features) if encoder.columnar else DESCRIBED_WIDTH
    return int(np.clip(MOST_CELLS // max(width, outputs), FEWEST_ROWS, MOST_ROWS))


def compared_columns(
    encoder: Encoder, rows: Rows, index: np.ndarray, like: pa.Schema | None = None
) -> pa.Table:
    """A table's own features, or the numbers that describe a picture or a text.

    With `like`, the schema of an earlier result, these are the same columns as there.
    """
    if encoder.columnar:
        table = rows.table.select(rows.features).take(index).replace_schema_metadata()
        return table.select(like.names).cast(like) if like else table
    if like:
        values = encoder.describe_as(rows, index, like.names)
        return pa.table(list(values.T.astype(float)), like.names)
    values, names = encoder.describe(rows, index)
    repeats = pd.Series(names).groupby(names).cumcount()
    names = [f"{name} {n + 1}" if n else name for name, n in zip(names, repeats, strict=True)]
    return pa.table(list(values.T.astype(float)), names)


def build(prepared: "Prepared", val: RowResults) -> pa.Table:
    """Build the table to store: a sample of training rows, then of validation rows with outputs.

    If a model gives only each row's loss, `outputs` holds the loss and `target` the row's weight.
    """
    targets, weights = prepared.targets, prepared.loaded.weights
    if val.outputs is None:
        outputs, targets = val.losses[:, None], np.zeros(len(targets))
        targets[prepared.index("val")[: len(val)]] = 1 if val.weights is None else val.weights
    else:
        outputs = val.outputs.cpu().float().numpy().reshape(len(val), -1)
    most = most_rows(prepared.encoder, prepared.rows, outputs.shape[1])
    train_groups = prepared.group_ids("train")
    train, kept = whole_groups(train_groups, most / 2), whole_groups(val.groups, most)
    index = np.concatenate([prepared.index("train")[train], prepared.index("val")[kept]])
    columns = compared_columns(prepared.encoder, prepared.rows, index)
    return pa.table(
        {
            "columns": columns.to_struct_array(),
            "is_val": np.arange(len(index)) >= len(train),
            "group": np.concatenate([train_groups[train], val.groups[kept]]),
            "weight": np.ones(len(index)) if weights is None else weights[index],
            "target": _nested(targets[index]),
            "outputs": _nested(np.pad(outputs[kept], ((len(train), 0), (0, 0)))),
        },
        metadata={"in_time": "yes" if val.in_time else ""},
    )


def load(run: Run) -> pa.Table:
    """Read the stored table, or rebuild it from the data if the run kept none, as in a study."""
    if (run.path / FILE).exists():
        return pq.ParquetFile(run.path / FILE).read()
    if not run.summary["val"]:
        raise UserError(f"{run} has no validation rows to compare with.\n  Use a run that has.")
    from heldout.runs.reloaded import ReloadedRun  # which imports Lightning

    try:
        trained: Any = ReloadedRun(run)
        return build(trained.data.prepared, trained.results("val"))
    except UserError as error:
        raise UserError(f"{run} must score its validation rows again, but {error}") from None


def rows_of(run: Run) -> tuple[pa.Table, dict[str, Any]]:
    """The compared columns of all the stored rows, and what is known of the validation rows."""
    stored = load(run)
    val = stored.filter(stored["is_val"])
    return pa.Table.from_struct_array(stored["columns"]), {
        "table": pa.Table.from_struct_array(val["columns"]),
        "groups": _array(val["group"]),
        "in_time": bool(stored.schema.metadata[b"in_time"]),
        "weights": _array(val["weight"]),
        "outputs": _array(val["outputs"]),
        "targets": _array(val["target"]),
    }


def save(run: Run, prepared: "Prepared", val: RowResults) -> None:
    """Write reference.parquet, and validation.parquet with each row's prediction and loss."""
    index, settings = prepared.index("val")[: len(val)], prepared.settings
    origin = prepared.rows.origin.take(index)
    columns = {name: origin[name] for name in origin.column_names}
    if settings.id:
        columns["id"] = prepared.rows.table[settings.id].take(index)
    if val.outputs is not None:
        columns["target"] = label_column(val.module.task, val.targets)
        columns |= prediction_columns(val.module.task, val.predictions)
    write_parquet(run.path / "validation.parquet", pa.table(columns | {"loss": val.losses}))
    write_parquet(run.path / FILE, build(prepared, val))


def _nested(values: np.ndarray) -> pa.Array:
    flat = pa.array(values.ravel())
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def _array(column: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_nested(column.type):
        return column.combine_chunks().flatten().to_numpy().reshape(len(column), -1)
    return column.to_numpy()
