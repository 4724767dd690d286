"""Which rows of a new source are used, and their labels, weights and groups."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from heldout.config.data import DataSettings
from heldout.data.read.names import target_columns
from heldout.data.read.targets import known_targets
from heldout.data.split.lineage import OwnRows
from heldout.errors import UserError
from heldout.runs.predict import Predictor
from heldout.runs.store import ancestry
from heldout.runs.store.folder import Run
from heldout_callbacks import Finding

TIME_BLOCKS = 20  # the periods that intervals take as independent
FEWEST_PERIODS = 5  # with fewer distinct times, the rows themselves are resampled
MOST_UNKNOWN = 0.2  # if a larger share of labels is unknown, they are taken to be respelt, not new


def note(check: str, message: str) -> Finding:
    return Finding(check, "data", "note", "", message, "")


def warning(check: str, message: str, fix: str) -> Finding:
    return Finding(check, "data", "warning", "", message, fix)


class NewRows:
    """A source as the run reads it, less the run's own training, validation and test rows.

    Attributes:
        rows: All of the source.
        index: Which of its rows are used. The other arrays have an entry for each of these.
        labelled: Which have a label that can be scored. None if no row has.
        trained_group: Which belong to a group that the run trained on. None if that is not known.
        unfamiliar: The findings that `predict` would give on these rows.
        left_out: How many of the run's own rows the source holds, by split.
    """

    def __init__(self, run: Run, settings: DataSettings, predictor: Predictor, source: Any) -> None:
        self.settings, self._predictor = settings, predictor
        self.rows = predictor.read(source, all_columns=True)[0]
        self.findings = list(self.rows.findings)
        self.unfamiliar = predictor.encoder.check_new(self.rows)
        own = ancestry.own_rows(run, self.rows)
        weights = self._weights()
        self.left_out = self._count_own(own)
        self.index = np.flatnonzero(self._with_weight(own.split == "", weights))
        self.weights = weights[self.index]
        self.targets, self.labelled = self._targets()
        self.groups, self.in_time = self._groups()
        self.trained_group = None if own.trained_group is None else own.trained_group[self.index]

    def _count_own(self, known: OwnRows) -> dict[str, int]:
        own, undecided = known.split[known.split != ""], known.undecided
        if len(own) == len(known.split):
            raise UserError(
                f"all {len(own):,} rows are the run's own training, validation or test rows.\n"
                "  Give rows that it has not seen. For the test set, use `heldout final`."
            )
        counts = {name: int((own == name).sum()) for name in ("train", "val", "test")}
        counts = {name: count for name, count in counts.items() if count}
        if counts:
            listed = ", ".join(f"{count:,} {name}" for name, count in counts.items())
            message = f"{len(own):,} rows are the run's own ({listed}), and are left out."
            self.findings.append(note("own-rows", message))
        if undecided.any():
            message = (
                f"{undecided.sum():,} rows equal one of the run's own. This data repeats so much "
                "that new rows would too, so they are scored as new."
            )
            fix = "if they may be the run's own, train with an id column as data.id"
            self.findings.append(warning("own-rows-unknown", message, fix))
        if known.relabelled.any():
            message = (
                f"{known.relabelled.sum():,} rows equal one of the run's own in most columns. Some "
                "have other targets, so they are scored as new observations of the same things."
            )
            fix = "leave them out if they are corrections, or else train with data.group"
            self.findings.append(warning("own-rows-unknown", message, fix))
        return counts

    def _weights(self) -> np.ndarray:
        table, name = self.rows.table, self.settings.weight
        if name in table.column_names:
            return np.nan_to_num(table[name].to_numpy().astype(float), posinf=0)
        if name:
            message = f"there is no column {name!r}, so all rows count alike."
            self.findings.append(warning("missing-weight", message, "add it"))
        return np.ones(len(table))

    def _with_weight(self, is_new: np.ndarray, weights: np.ndarray) -> np.ndarray:
        kept, what = is_new & (weights > 0), f"positive {self.settings.weight}"
        if not kept.any():
            raise UserError(f"no new row has a {what}.\n  Fill that column in, or remove it.")
        if kept.sum() < is_new.sum():
            message = f"{is_new.sum() - kept.sum():,} rows have no {what}, and are left out."
            self.findings.append(note("missing-weight", message))
        return kept

    def _targets(self) -> tuple[Any, Any]:
        table, task = self.rows.table, self._predictor.task
        names = target_columns(self.settings)
        if task.generative:  # a row's target is its number of scored tokens
            encoder: Any = self._predictor.encoder
            targets = encoder.inputs(self.rows, self.index).scored.numpy()
            present = encoder.has_responses(self.rows)[self.index] & (targets > 0)
        elif all(name in table.column_names and _is_filled(table[name]) for name in names):
            targets, present = (each[self.index] for each in known_targets(table, names, task))
        else:
            return None, None
        if not present.any():
            return None, None
        if not present.all():
            message = f"{(~present).sum():,} rows have no target, and are left out of the scores."
            self.findings.append(note("missing-target", message))
        if task.labels and targets.ndim == 1:
            present = self._with_known_label(present, targets < 0, table[names[0]])
        return (targets, present) if present.any() else (None, None)

    def _with_known_label(
        self, present: np.ndarray, is_unknown: np.ndarray, cells: pa.ChunkedArray
    ) -> np.ndarray:
        unknown = present & is_unknown
        if not unknown.any():
            return present
        example = cells[int(self.index[unknown.argmax()])].as_py()
        are_respelt = unknown.sum() > MOST_UNKNOWN * present.sum()
        message = f"{unknown.sum():,} rows have a label that the run lacks, such as {example!r}. "
        if are_respelt:
            message += "So no label is used."
        else:
            message += "The model gets them all wrong, and the scores leave them out."
        fix = "spell the labels as in training, or train a run that knows them"
        self.findings.append(warning("unknown-labels", message, fix))
        return np.zeros_like(present) if are_respelt else present & ~unknown

    def _groups(self) -> tuple[np.ndarray, bool]:
        """An id for each row, and whether the ids are successive periods."""
        table, group, time = self.rows.table, self.settings.group, self.settings.time
        each_alone = np.arange(len(self.index))
        if group in table.column_names:
            codes = pd.factorize(table[group].take(self.index).to_pandas())[0]
            return np.where(codes < 0, len(codes) + each_alone, codes), False
        if group:
            message = (
                f"there is no column {group!r}. The intervals take the rows as independent, and "
                "it was not checked whether the run trained on their groups."
            )
            self.findings.append(note("missing-group", message))
        elif time in table.column_names:
            ranks = table[time].take(self.index).to_pandas().rank(pct=True, method="min").fillna(0)
            if ranks.nunique() >= FEWEST_PERIODS:
                return np.ceil(ranks.to_numpy() * TIME_BLOCKS).astype(int), True
        texts = self._predictor.encoder.texts(self.rows)
        if texts is not None:  # rows with the same text or prompt are not independent
            return pd.factorize(texts.take(self.index).to_pandas(), use_na_sentinel=False)[0], False
        return each_alone, False


def _is_filled(column: pa.ChunkedArray) -> bool:
    return column.null_count < len(column)
