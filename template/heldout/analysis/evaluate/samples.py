"""A run's own rows and a new source's, made ready to compare."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from heldout.analysis.evaluate.shifts import Sample
from heldout.data.io.names import target_columns
from heldout.data.rows import Rows
from heldout.data.splits.lineage import seen_by
from heldout.data.targets import known_targets
from heldout.errors import UserError
from heldout.results import RowResults, Supervised
from heldout.runs import reference
from heldout.runs.intervals import whole_groups
from heldout.runs.predict import Predictor, in_batches
from heldout.runs.trained import Trained
from heldout_callbacks import Finding

TIME_BLOCKS = 20
MOST_UNKNOWN = 0.2  # of the labels; any more, and they are spelt differently rather than new


class Samples:
    """`train` and `val` are what the run kept. `everything` is the source's rows that are new to
    it, and `new` as many of those as are worth comparing."""

    def __init__(self, predictor: Predictor, source: Any) -> None:
        self.predictor, self.module, self.task = predictor, predictor.module, predictor.task
        self.settings = predictor.run.recipe.data
        self.findings: list[Finding] = []
        self.left_out: dict[str, int] = {}
        if not isinstance(self.module, Supervised):
            raise UserError(
                f"{type(self.module).__name__} does not say how to score its outputs.\n"
                "  To evaluate a run, derive its module from heldout.Module."
            )
        self.rows = rows = predictor.read(source, all_columns=True)[0]
        self.findings += rows.findings
        self._load_reference()
        weights, usable = self._weights(self._unseen())
        targets, usable = self._targets(usable)
        index = np.flatnonzero(usable)
        outputs = self._outputs(rows, index)
        groups, self.in_time = self._groups(index)
        targets = None if targets is None else targets[index]
        self.everything = Sample(pd.DataFrame(), groups, weights[index], targets, None, outputs)

        some = whole_groups(groups, reference.most_rows(predictor.encoder, rows, outputs.shape[1]))
        columns = _frame(reference.compared_columns(predictor.encoder, rows, index[some]))
        # A text's words are described only where they are common.
        columns = columns.reindex(columns=self.val.columns.columns, fill_value=0.0)
        targets = None if targets is None else targets[some]
        new = Sample(columns, groups[some], weights[index[some]], targets)
        self.new = self._with_outputs(new, outputs[some])

    def rerun(self, sample: Sample) -> Sample:
        """With the model's answers to the sample's columns as they now are."""
        columns = [pa.array(sample.columns[field.name], from_pandas=True) for field in self.schema]
        columns = [
            c.cast(pa.int64(), safe=False).cast(f.type)
            if pa.types.is_timestamp(f.type)
            else c.cast(f.type)
            for c, f in zip(columns, self.schema, strict=True)
        ]
        rows = replace(self.rows, table=pa.table(columns, schema=self.schema))
        return self._with_outputs(sample, self._outputs(rows, np.arange(len(rows.table))))

    def results(self, sample: Sample, in_time: bool = False) -> RowResults:
        """What scores the sample."""
        target = torch.tensor(sample.targets)
        if not self.task.labels:
            target = (target - self.task.mean) / self.task.scale
        outputs, target = (x.to(self.module.device) for x in (torch.tensor(sample.outputs), target))
        weights = None if (sample.weights == 1).all() else sample.weights
        return RowResults(sample.groups, in_time, {}, self.module, outputs, target, weights)

    def _load_reference(self) -> None:
        run = self.predictor.run
        if (run.path / reference.FILE).exists():
            table = pq.ParquetFile(run.path / reference.FILE).read()
        else:
            try:
                trained = Trained(run)
                table = reference.build(trained.data.prepared, trained.results("val"))
            except UserError as error:
                raise UserError(
                    f"{run} must score its validation rows again, but {error}"
                ) from None
        self.val_in_time = bool(table.schema.metadata[b"in_time"])
        self.schema = pa.schema(table.schema.field("columns").type)
        self.train, self.val = (
            self._stored(table.filter(table["is_val"].to_numpy() == v)) for v in (False, True)
        )

    def _stored(self, table: pa.Table) -> Sample:
        def array(name: str) -> np.ndarray:
            column = table[name].combine_chunks()
            nested = pa.types.is_nested(column.type)
            return (
                column.flatten().to_numpy().reshape(len(table), -1) if nested else column.to_numpy()
            )

        columns = _frame(pa.Table.from_struct_array(table["columns"]))
        sample = Sample(columns, array("group"), array("weight"), array("target"))
        return self._with_outputs(sample, array("outputs"))

    def _unseen(self) -> np.ndarray:
        seen = seen_by(self.predictor.run.path, self.rows, self.settings.modality)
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
        targets, present = known_targets(table, names, self.task)
        if not (labelled := usable & present).any():
            return None, usable
        if self.task.labels and targets.ndim == 1 and (unknown := labelled & (targets < 0)).any():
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

    def _outputs(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        outputs = in_batches(self.module.evaluate, self.module, self.predictor.encoder, rows, index)
        return outputs.reshape(len(index), -1).cpu().float().numpy()

    def _with_outputs(self, sample: Sample, outputs: np.ndarray) -> Sample:
        results = RowResults(sample.groups, module=self.module, outputs=torch.tensor(outputs))
        return replace(sample, outputs=outputs, predictions=results.predictions)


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
