"""Label new rows with a run's best weights and its own preprocessing."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import torch

from heldout.collected import Collected
from heldout.data.prepare import encode, restore
from heldout.errors import UserError
from heldout.files import writing
from heldout.module import Module
from heldout.runs import checkpoints, parts
from heldout.runs.folder import Run
from heldout.task import Task

PROBABILITY_COLUMNS = 20  # with more classes, only the chosen one's probability is written


def predict(
    path: str | os.PathLike[str],
    source: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
) -> pa.Table:
    """One row for each row of `source`, in its order. With `out`, also written as CSV."""
    run = Run.open(path)
    if out is not None and Path(out).resolve() == Path(source).resolve():
        raise UserError(f"--out is the input file, {out}.\n  Name another file.")
    checkpoint = checkpoints.read(run.best)
    fitted, module = checkpoint["heldout"]["fitted"], parts.restored(checkpoint, run)
    if fitted is None or not isinstance(module, Module):
        raise UserError(
            f"{run} has its own module or data module, so heldout cannot read rows for it.\n"
            f"  Load it in Python: heldout.load({str(run)!r})"
        )
    inputs, table = encode(fitted, os.fspath(source))
    module.to("cuda" if torch.cuda.is_available() else "cpu")
    if not len(inputs):
        raise UserError(f"{source} has no rows.\n  Name a file with rows to label.")
    outputs = Collected()
    with torch.inference_mode():
        for positions in torch.arange(len(inputs)).split(restore(fitted)[1].scoring_batch):
            batch = inputs.take(positions).to(module.device)
            outputs.add(
                module.evaluate(batch.to(module.dtype) if batch.is_floating_point() else batch)
            )
        prediction = module.prediction(outputs.take().double()).cpu().numpy()
    columns = {name: table[name] for name in table.column_names} | _columns(module.task, prediction)
    result = pa.table(columns)
    if out is not None:
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        with writing(Path(out)) as file:
            pyarrow.csv.write_csv(_inert(result), file)
    return result


def _columns(task: Task, prediction: np.ndarray) -> dict[str, np.ndarray]:
    if task.kind == "regression":
        return {"prediction": prediction}
    labels = np.array(task.labels, dtype=object)
    if task.kind == "binary":
        prediction = np.stack([1 - prediction, prediction], axis=1)
    if task.kind == "multilabel":
        columns = {"prediction": np.array(["|".join(labels[row]) for row in prediction > 0.5])}
    else:
        columns = {"prediction": labels[prediction.argmax(1)], "confidence": prediction.max(1)}
    if len(labels) <= PROBABILITY_COLUMNS or task.kind == "multilabel":
        columns |= {f"p({label})": prediction[:, i] for i, label in enumerate(labels)}
    return columns


def _inert(table: pa.Table) -> pa.Table:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe.

    Labels such as -1, +5% or a bare + call nothing, and stay as they are.
    """

    def guard(text: pa.ChunkedArray) -> pa.ChunkedArray:
        formula = pc.match_substring_regex(text, r"(?s)^\s*(=.|[-+@].*[(|!])")
        return pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text)

    columns = [guard(c) if pa.types.is_string(c.type) else c for c in table.columns]
    return pa.table(columns, names=guard(pa.chunked_array([table.column_names])).to_pylist())
