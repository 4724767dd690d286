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
MOSTLY_KNOWN = 0.8  # with fewer labels that the run knows, they are spelt differently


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
        targets, weights, index = self._usable()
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
                    f"{run} kept no validation results, and they cannot be made again: {error}"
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

    def _usable(self) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
        """All the rows' targets and weights, and which rows count."""
        table, names, targets = self.rows.table, target_columns(self.settings), None
        seen = seen_by(self.predictor.run.path, self.rows, self.settings.modality)
        usable = seen == ""
        if not usable.any():
            raise UserError(
                f"all {len(table):,} rows are among the run's own training, validation or test rows.\n"
                "  Give rows that it has not seen. For the test set, use `heldout final`."
            )
        if not usable.all():
            self.left_out = {
                split: int((seen == split).sum()) for split in ("train", "val", "test")
            }
            counts = ", ".join(f"{n:,} {split}" for split, n in self.left_out.items() if n)
            self._note(
                "own-rows",
                f"{(~usable).sum():,} rows are the run's own ({counts}), and are left out.",
            )
        weights = np.ones(len(table))
        if (name := self.settings.weight) in table.column_names:
            weights = np.nan_to_num(table[name].to_numpy().astype(float), posinf=0)
            usable = self._keep(usable, weights > 0, "missing-weight", f"have no positive {name}")
        elif name:
            self._note(
                "missing-weight",
                f"there is no column {name!r}, so all rows count alike.",
                "warning",
            )
        if set(names) <= set(table.column_names) and table[names[0]].null_count < len(table):
            targets, present = known_targets(table, names, self.task)
            known = targets >= 0 if self.task.labels and targets.ndim == 1 else present
            if (unknown := usable & present & ~known).any():
                example = table[names[0]][int(unknown.argmax())].as_py()
                message = (
                    f"{unknown.sum():,} rows have labels that the run lacks, such as {example!r}. "
                )
                if unknown.sum() > (1 - MOSTLY_KNOWN) * (usable & present).sum():
                    self._note("unknown-labels", message + "So no label is used.", "warning")
                    return None, weights, np.flatnonzero(usable)
                message += "The model gets them all wrong, and the scores leave them out."
                self._note("unknown-labels", message, "warning")
            if not (usable & present).any():
                return None, weights, np.flatnonzero(usable)
            usable = self._keep(usable & ~unknown, present, "missing-target", "have no target")
        return targets, weights, np.flatnonzero(usable)

    def _keep(self, usable: np.ndarray, kept: np.ndarray, check: str, reason: str) -> np.ndarray:
        if not (usable & kept).any():
            raise UserError(f"all the new rows {reason}.\n  Fill that column in, or remove it.")
        if count := int((usable & ~kept).sum()):
            self._note(check, f"{count:,} rows {reason}, and are left out.")
        return usable & kept

    def _note(self, check: str, message: str, severity: Any = "note") -> None:
        fix = "" if severity == "note" else "give the column as it was in training"
        self.findings.append(Finding(check, "data", severity, "", message, fix))

    def _groups(self, index: np.ndarray) -> tuple[np.ndarray, bool]:
        table, settings = self.rows.table, self.settings
        if settings.group in table.column_names:
            codes = pd.factorize(table[settings.group].take(index).to_pandas())[0]
            return np.where(codes < 0, len(index) + np.arange(len(index)), codes), False
        if settings.group:
            self._note(
                "missing-group",
                f"there is no column {settings.group!r}, so the intervals take rows as independent.",
            )
        elif settings.time in table.column_names:
            ranks = table[settings.time].take(index).to_pandas().rank(pct=True, method="min")
            if ranks.nunique() >= TIME_BLOCKS / 4:
                return np.ceil(ranks.fillna(0).to_numpy() * TIME_BLOCKS).astype(int), True
        return np.arange(len(index)), False

    def _outputs(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        outputs = in_batches(self.module.evaluate, self.module, self.predictor.encoder, rows, index)
        return outputs.reshape(len(index), -1).cpu().float().numpy()

    def _with_outputs(self, sample: Sample, outputs: np.ndarray) -> Sample:
        results = RowResults(sample.groups, module=self.module, outputs=torch.tensor(outputs))
        return replace(sample, outputs=outputs, predictions=results.predictions)


def _frame(table: pa.Table) -> pd.DataFrame:
    """Text stays text, and all else becomes floats."""
    frame = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not pa.types.is_string(column.type):
            column = column.cast(pa.int64()) if pa.types.is_timestamp(column.type) else column
            column = column.cast(pa.float64(), safe=False)
        frame[name] = column.to_pandas()
    return pd.DataFrame(frame)
