"""Label new rows with a run's best weights and its own preprocessing."""

import warnings
from collections.abc import Callable
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import torch
from torch import Tensor

from heldout.data.encode.modalities import encoder_class
from heldout.data.loading import load_new
from heldout.data.read.columns import is_text
from heldout.data.read.frames import is_in_memory
from heldout.data.read.rows import Rows
from heldout.data.schema import Schema
from heldout.errors import UserError
from heldout.files import Place, writing
from heldout.models.building import build_net
from heldout.runs.fit.devices import scoring_device
from heldout.runs.store import checkpoints
from heldout.runs.store.folder import Run
from heldout.scoring.collected import Collected
from heldout.steps import full_precision, widened
from heldout.task import Task
from heldout_callbacks import GuardWarning

PROBABILITY_COLUMNS = 20  # with more classes, only the chosen one's probability is written
_DETAILS = ("confidence", "finished")  # columns that follow `prediction`, as the probabilities do


class Predictor:
    """A run, loaded once to answer many times.

    Args:
        run: The run's folder, or one of its checkpoints.
        module: Its LightningModule, if that is loaded already. It stays on its device.

    Example:
        >>> Predictor("runs/churn").predict({"tenure": 3, "plan": "basic"}).to_pylist()
    """

    def __init__(self, run: Place, module: Any = None) -> None:
        is_file = Path(run).suffix == ".ckpt"
        self.run, self._module = Run.open(Path(run).parent if is_file else run), module
        self._checkpoint = checkpoints.read(Path(run) if is_file else self.run.best)
        entry = self._checkpoint["heldout"]
        if entry["fitted"] is None:
            raise UserError(
                f"{self.run} has its own data module, so heldout cannot read rows for it.\n"
                f"  Load it in Python: heldout.load({str(self.run)!r})"
            )
        self.fitted, self.task = entry["fitted"], Task(**entry["shape"]["task"])
        self.encoder = encoder_class(self.fitted["modality"]).from_state(self.fitted["encoder"])
        self.schema = Schema.from_state(self.fitted["columns"])

    @cached_property
    def module(self) -> Any:
        from heldout.runs import parts

        if self._module is not None:
            return self._module
        return parts.restored(self._checkpoint, self.run).to(self._device)

    @cached_property
    def _device(self) -> torch.device:
        return scoring_device(self.run.recipe)

    def read(self, source: Any, all_columns: bool = False) -> tuple[Rows, pa.Table]:
        """The rows of a path or a table in memory, and the columns that identify them."""
        modality, reading = self.fitted["modality"], self.fitted["columns"]
        rows, names = load_new(source, modality, reading, all_columns)
        if not len(rows.table):
            name = "the table" if is_in_memory(source) else source
            raise UserError(f"{name} has no rows.\n  Give one with some rows.")
        return rows, names

    def predict(self, source: Any) -> pa.Table:
        """A row for each row of `source`: a path, a DataFrame, an Arrow table, a dict or dicts."""
        rows, names = self.read(source)
        for finding in (*rows.findings, *self.encoder.check_new(rows)):
            if not finding.waived_by(self._checkpoint["heldout"]["recipe"].get("allow", ())):
                warnings.warn(GuardWarning(finding), stacklevel=2)
        columns = self._answers(rows)
        return pa.table({name: names[name] for name in names.column_names} | columns)

    @cached_property
    def net(self) -> torch.nn.Module | None:
        """The bare network in eval mode, or None where the run has a module of its own.

        The built-in module adds nothing to its network here, and Lightning takes seconds to load.
        """
        entry, weights = self._checkpoint["heldout"], self._checkpoint["state_dict"]
        if entry["recipe"].get("module"):
            return None
        if self._module is not None:
            return self._module.net
        with torch.random.fork_rng([]):
            net = build_net(self.run.admit(entry["recipe"], entry["root"]), entry["shape"])
        net.load_state_dict(
            {k.removeprefix("net."): v.clone() for k, v in weights.items()}, assign=True
        )
        return net.eval().to(self._device)

    def _answers(self, rows: Rows) -> dict[str, Any]:
        """The columns of predictions for these rows."""
        if self.task.generative:
            from heldout.models.generation import answer_columns

            net = self.module.net if self.net is None else self.net
            return answer_columns(net, self.encoder, rows)
        prediction = in_batches(*self._step, self.encoder, rows, np.arange(len(rows.table)))
        return prediction_columns(self.task, prediction.cpu().numpy())

    @cached_property
    def _step(self) -> tuple[Callable[[Tensor], Tensor], torch.nn.Module]:
        """The function from inputs to predictions, and the network that it runs."""
        net = self.net if self._module is None else None
        if net is None:
            return _predict_step(self.module, self.task), self.module

        def step(inputs: Tensor) -> Tensor:
            with full_precision(inputs.device):
                return self.task.prediction(widened(net(inputs)))

        return step, net


def predict(path: Place, source: Any, out: Place | None = None) -> pa.Table:
    """One row for each row of `source`, in its order. With `out`, also as CSV or Parquet."""
    predictor = Predictor(path)
    if out is not None:
        _require_free(Path(out), source, predictor.schema.having("row id"))
    result = predictor.predict(source)
    if out is not None:
        with writing(Path(out)) as file:
            if Path(out).suffix == ".parquet":
                pyarrow.parquet.write_table(result, file)
            else:
                pyarrow.csv.write_csv(_inert(result), file)
    return result


@torch.no_grad()
def in_batches(
    step: Callable[[Tensor], Tensor],
    net: torch.nn.Module,
    encoder: Any,
    rows: Rows,
    index: np.ndarray,
) -> Tensor:
    """What `step` returns for these rows, encoded and put on the network's device."""
    inputs, outputs = encoder.inputs(rows, index), Collected()
    like = next((p for p in net.parameters() if p.is_floating_point()), torch.zeros(()))
    for positions in torch.arange(len(inputs)).split(encoder.scoring_batch):
        batch = inputs.take(positions).to(like.device)
        outputs.add(step(batch.to(like.dtype) if batch.is_floating_point() else batch))
    return outputs.take()


def prediction_columns(task: Task, prediction: np.ndarray) -> dict[str, Any]:
    """`prediction` in the target's own labels or units, and the probabilities behind it."""
    if not task.labels or prediction.dtype.kind == "i":
        return {"prediction": label_column(task, prediction)}
    if task.kind == "multiclass":
        chosen = prediction.argmax(1)
    else:
        chosen = (prediction > task.threshold).astype(np.int64)
    columns = {"prediction": label_column(task, chosen)}
    if task.kind == "binary":
        prediction = np.stack([1 - prediction, prediction], axis=1)
    if task.kind != "multilabel":
        columns["confidence"] = prediction[np.arange(len(chosen)), chosen]
    if len(task.labels) <= PROBABILITY_COLUMNS or task.kind == "multilabel":
        columns |= {f"p({label})": prediction[:, i] for i, label in enumerate(task.labels)}
    return columns


def label_column(task: Task, targets: np.ndarray) -> Any:
    """Class indices, or rows of 0 and 1, as the labels' names. Quantities stay as they are."""
    if targets.ndim > 1:
        return ["|".join(compress(task.labels, row)) for row in targets]
    return pa.array(task.labels).take(targets) if task.labels else targets


def _predict_step(module: Any, task: Task) -> Callable[[Tensor], Tensor]:
    """Wrap `predict_step` as a function from inputs to probabilities, class indices or values."""
    from heldout.module import Module

    owner = type(module).predict_step.__module__
    if owner == Module.__module__:  # the built-in step, in float64 so that no row is rounded to 1
        return lambda inputs: module.prediction(widened(module.evaluate(inputs)))
    wanted = "probabilities or a class index" if task.labels else "a value"
    refusal = UserError(
        f"{type(module).__name__} needs a predict_step that returns {wanted} for each row.\n"
        "  Give it one, or load the run in Python with heldout.load."
    )
    if owner.startswith(("lightning.", "pytorch_lightning.")):
        raise refusal

    def step(inputs: Tensor) -> Tensor:
        try:  # as in training, with a stand-in for the target
            answer = module.predict_step([inputs, inputs.new_zeros(len(inputs))], 0)
        except (TypeError, AttributeError):
            answer = module.predict_step(inputs, 0)
        if not torch.is_tensor(answer) or answer.shape[:1] != inputs.shape[:1]:
            raise refusal
        answer = answer.reshape(len(inputs), -1).squeeze(1)
        if task.labels and not answer.is_floating_point():
            return answer.long()
        if answer[0].numel() != task.outputs or (
            task.labels and (answer.clamp(0, 1) != answer).any()
        ):
            raise refusal
        # A module that was not given the task knows only the standardized targets.
        knows_units = task.labels or isinstance(getattr(module, "task", None), Task)
        return widened(answer) if knows_units else task.prediction(widened(answer))

    return step


def _require_free(out: Path, source: Any, ids: list[str]) -> None:
    """Raise UserError unless `out` is new, or holds predictions, perhaps beside these `ids`."""
    if not is_in_memory(source) and out.resolve().is_relative_to(Path(source).resolve()):
        raise UserError(f"--out, {out}, is the input file or lies inside it.\n  Name another file.")
    if out.is_dir() or (out.is_file() and out.stat().st_size and not _holds_predictions(out, ids)):
        raise UserError(
            f"{out} exists, and holds no earlier predictions.\n  Name another file with --out."
        )


def _holds_predictions(path: Path, ids: list[str]) -> bool:
    try:
        if path.suffix == ".parquet":
            names = pyarrow.parquet.read_schema(path).names
        else:
            names = pyarrow.csv.open_csv(path).schema.names
    except (pa.ArrowException, OSError, UnicodeError):
        return False
    others = [name for name in names if name not in _DETAILS and not name.startswith("p(")]
    # Another run's predictions may have an id of another name.
    return others[-1:] == ["prediction"] and (len(others) <= 2 or set(others[:-1]) <= set(ids))


def _inert(table: pa.Table) -> pa.Table:
    """The table with an apostrophe before any text that a spreadsheet would run as a formula.

    Labels such as -1, +5% or a bare + call nothing, and stay as they are.
    """

    def guard(column: pa.ChunkedArray) -> pa.ChunkedArray:
        # A DataFrame or a Parquet file may hold text in any of Arrow's types for it.
        stored = getattr(column.type, "value_type", column.type)
        if not (is_text(stored) or stored in (pa.binary(), pa.large_binary())):
            return column
        text = column.cast(stored).cast(pa.string())
        formula = pc.match_substring_regex(text, r"(?s)^\s*(=.|[-+@].*[(|!])")
        return pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text)

    columns = [guard(column) for column in table.columns]
    return pa.table(columns, names=guard(pa.chunked_array([table.column_names])).to_pylist())
