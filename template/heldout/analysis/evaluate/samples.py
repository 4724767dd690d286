"""A run's own rows and a new source's, made ready to compare."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from heldout.analysis.evaluate.shifts import Sample
from heldout.data.read.names import target_columns
from heldout.data.read.rows import Rows
from heldout.data.read.targets import known_targets
from heldout.data.split.lineage import seen_by
from heldout.errors import UserError
from heldout.runs.predict import Predictor, in_batches
from heldout.runs.store import reference
from heldout.runs.store.ancestry import records_of
from heldout.runs.store.folder import Run
from heldout.scoring.intervals import whole_groups
from heldout.scoring.results import RowResults, Supervised
from heldout_callbacks import Finding

TIME_BLOCKS = 20
MOST_UNKNOWN = 0.2  # of the labels; any more, and they are spelt differently rather than new


class Samples:
    """The sets of rows that are compared.

    `train` and `val` are what the run kept. `scored` is the run's answer to every row of the source
    that is new to it, and `new` holds as many of those rows as are worth comparing.
    """

    def __init__(self, run: Run, source: Any) -> None:
        self.run, self.settings = run, run.recipe.data
        self.model = current = Predictor(run)
        if (run.path / reference.CHECKPOINT).exists():
            self.model = Predictor(run.path / reference.CHECKPOINT)
        if not isinstance(current.module, Supervised):
            raise UserError(
                f"{type(current.module).__name__} does not say how to score its outputs.\n"
                "  To evaluate a run, derive its module from heldout.Module."
            )
        self.rows = rows = current.read(source, all_columns=True)[0]
        self.findings, self.left_out = list(rows.findings), dict[str, int]()
        self._load_reference()
        weights, usable = self._weights(self._unseen())
        targets, usable = self._targets(usable)
        index = np.flatnonzero(usable)
        groups, in_time = self._groups(index)
        targets, weights = None if targets is None else targets[index], weights[index]
        outputs = _outputs(current, rows, index)
        self.scored = _results(
            current, Sample(pd.DataFrame(), groups, weights, targets, None, outputs), in_time
        )

        some = whole_groups(groups, reference.most_rows(current.encoder, rows, outputs.shape[1]))
        columns = _frame(reference.compared_columns(self.model.encoder, rows, index[some]))
        # A text's words are described only where they are common.
        columns = columns.reindex(columns=self.val.columns.columns, fill_value=0.0)
        new = Sample(
            columns, groups[some], weights[some], None if targets is None else targets[some]
        )
        same = current is self.model
        self.new = self._with(
            new, outputs[some] if same else _outputs(self.model, rows, index[some])
        )

    def rerun(self, sample: Sample, edits: dict[str, pd.Series | None]) -> Sample:
        """With the model's answers when some columns are replaced, or emptied by None."""
        columns, edited = [], sample.columns.assign(**edits)
        for field in self.schema:
            column = pa.array(edited[field.name], from_pandas=True)
            column = column.cast(pa.int64(), safe=False) if field.name in self.dates else column
            columns.append(column.cast(field.type))
        rows = replace(self.rows, table=pa.table(columns, schema=self.schema))
        return self._with(sample, _outputs(self.model, rows, np.arange(len(rows.table))))

    def results(self, sample: Sample) -> RowResults:
        """What scores `val`, `new`, or a sample made from them."""
        return _results(self.model, sample, self._in_time)

    def _load_reference(self) -> None:
        table = reference.load(self.run)
        self._in_time = bool(table.schema.metadata[b"in_time"])
        self.schema = pa.schema(table.schema.field("columns").type)
        self.dates = [field.name for field in self.schema if pa.types.is_timestamp(field.type)]
        self.train, self.val = (
            self._stored(table.filter(table["is_val"].to_numpy() == v)) for v in (False, True)
        )

    def _stored(self, table: pa.Table) -> Sample:
        def array(name: str) -> np.ndarray:
            if pa.types.is_nested((column := table[name].combine_chunks()).type):
                return column.flatten().to_numpy().reshape(len(table), -1)
            return column.to_numpy()

        columns = _frame(pa.Table.from_struct_array(table["columns"]))
        sample = Sample(columns, array("group"), array("weight"), array("target"))
        return self._with(sample, array("outputs"))

    def _unseen(self) -> np.ndarray:
        seen = seen_by(records_of(self.run), self.rows, self.settings.modality)
        if (own := seen != "").all():
            raise UserError(
                f"all {len(own):,} rows are the run's own training, validation or test rows.\n"
                "  Give rows that it has not seen. For the test set, use `heldout final`."
            )
        if own.any():
            self.left_out = pd.Series(seen[own]).value_counts().to_dict()
            counts = ", ".join(f"{count:,} {split}" for split, count in self.left_out.items())
            message = f"{own.sum():,} rows are the run's own ({counts}), and are left out."
            self.findings.append(note("own-rows", message))
        return ~own

    def _weights(self, usable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        table, name = self.rows.table, self.settings.weight
        if name not in table.column_names:
            if name:
                message = f"there is no column {name!r}, so all rows count alike."
                self.findings.append(note("missing-weight", message, "add it"))
            return np.ones(len(table)), usable
        weights = np.nan_to_num(table[name].to_numpy().astype(float), posinf=0)
        return weights, self._keep(usable, weights > 0, "missing-weight", f"positive {name}")

    def _targets(self, usable: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        table, names = self.rows.table, target_columns(self.settings)
        if not all(n in table.column_names and table[n].null_count < len(table) for n in names):
            return None, usable
        targets, present = known_targets(table, names, self.model.task)
        if not (labelled := usable & present).any():
            return None, usable
        if (
            self.model.task.labels
            and targets.ndim == 1
            and (unknown := labelled & (targets < 0)).any()
        ):
            example = table[names[0]][int(unknown.argmax())].as_py()
            respelt = unknown.sum() > MOST_UNKNOWN * labelled.sum()
            message = f"{unknown.sum():,} rows have a label that the run lacks, as {example!r}. "
            message += "So no label is used." if respelt else "The scores leave these mistakes out."
            fix = "spell the labels as in training, or train a run that knows them"
            self.findings.append(note("unknown-labels", message, fix))
            if respelt:
                return None, usable
            usable = usable & ~unknown
        return targets, self._keep(usable, present, "missing-target", "target")

    def _keep(self, usable: np.ndarray, kept: np.ndarray, check: str, what: str) -> np.ndarray:
        if not (usable & kept).any():
            raise UserError(f"no new row has a {what}.\n  Fill that column in, or remove it.")
        if count := int((usable & ~kept).sum()):
            self.findings.append(note(check, f"{count:,} rows have no {what}, and are left out."))
        return usable & kept

    def _groups(self, index: np.ndarray) -> tuple[np.ndarray, bool]:
        """An id for each row, and whether the ids are successive periods."""
        table, group, time = self.rows.table, self.settings.group, self.settings.time
        if group in table.column_names:
            codes = pd.factorize(table[group].take(index).to_pandas())[0]
            return np.where(codes < 0, len(index) + np.arange(len(index)), codes), False
        if group:
            message = f"there is no column {group!r}, so the intervals take rows as independent."
            self.findings.append(note("missing-group", message))
        elif time in table.column_names:
            ranks = table[time].take(index).to_pandas().rank(pct=True, method="min").fillna(0)
            if ranks.nunique() >= TIME_BLOCKS / 4:
                return np.ceil(ranks.to_numpy() * TIME_BLOCKS).astype(int), True
        return np.arange(len(index)), False

    def _with(self, sample: Sample, outputs: np.ndarray) -> Sample:
        sample = replace(sample, outputs=outputs)
        return replace(sample, predictions=self.results(sample).predictions)


def _outputs(model: Predictor, rows: Rows, index: np.ndarray) -> np.ndarray:
    outputs = in_batches(model.module.evaluate, model.module, model.encoder, rows, index)
    return outputs.reshape(len(index), -1).cpu().float().numpy()


def _results(model: Predictor, sample: Sample, in_time: bool) -> RowResults:
    task, device, target = model.task, model.module.device, None
    if sample.targets is not None:
        target = torch.tensor(sample.targets)
        target = target if task.labels else (target - task.mean) / task.scale
        target = (target.float() if target.ndim > 1 else target).to(device)
    outputs = torch.tensor(sample.outputs, device=device)
    weights = None if (sample.weights == 1).all() else sample.weights
    return RowResults(sample.groups, in_time, {}, model.module, outputs, target, weights)


def note(check: str, message: str, fix: str = "") -> Finding:
    """With a `fix`, it is a warning."""
    return Finding(check, "data", "warning" if fix else "note", "", message, fix)


def _frame(table: pa.Table) -> pd.DataFrame:
    """Text stays text, and all else becomes floats."""
    frame = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not pa.types.is_string(column.type):
            column = column.cast(pa.int64()) if pa.types.is_timestamp(column.type) else column
            column = column.cast(pa.float64(), safe=False)
        frame[name] = column.to_pandas()
    return pd.DataFrame(frame)
