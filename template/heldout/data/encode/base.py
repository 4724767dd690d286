"""What a modality must provide. Nothing outside its class asks which modality it is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import pyarrow as pa
import torch

from heldout.config.data import DataSettings
from heldout.data.read.names import match
from heldout.data.read.rows import Rows
from heldout.data.read.sources import read_source
from heldout.data.split.appearance import Appearance
from heldout.task import Task
from heldout_callbacks import Finding


class Inputs(Protocol):
    """Encoded rows, held in memory if they fit, and otherwise read when they are taken."""

    def __len__(self) -> int: ...

    def take(self, positions: torch.Tensor) -> torch.Tensor: ...

    def to(self, device: torch.device) -> Self:
        """The same rows, kept on `device` if they fit there."""


@dataclass(frozen=True)
class Encoder(ABC):
    """The class reads a source. An instance is the preprocessing, fitted on training rows."""

    # Whether the features are typed columns. If not, there is one, and it is left as it was saved.
    columnar: ClassVar[bool] = False
    # The `data.*` keys that act on this modality only. The other modalities refuse them.
    keys: ClassVar[tuple[str, ...]] = ()
    # The task, where the modality settles it. The target column is then text, left as it was saved.
    task: ClassVar[Task | None] = None

    # Reading

    @classmethod
    def read(cls, source: str, settings: DataSettings, every_row: bool = False) -> Rows:
        """Read one file, folder or Hub id. `every_row` keeps blank rows, as predicting needs."""
        return read_source(source, settings, every_row)

    @classmethod
    def arrange(cls, rows: Rows, settings: DataSettings, new: bool = False) -> Rows:
        """Rows as they were read, put into the modality's own columns.

        `new` rows are for a trained model, and need no target.
        """
        return rows

    @classmethod
    def usual_target(cls, table: pa.Table) -> str | None:
        """The target, if `data.target` names none."""
        classes = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
        named = list(match(["label", "labels"], table.column_names).values())
        return next(iter(named), classes[0] if len(classes) == 1 else None)

    @classmethod
    @abstractmethod
    def select(
        cls, table: pa.Table, candidates: list[str], settings: DataSettings
    ) -> tuple[pa.Table, list[str]]:
        """The table to use, and its features among the `candidates`, which have no other role."""

    @classmethod
    def reselect(cls, table: pa.Table, features: list[str], settings: DataSettings) -> pa.Table:
        """A new table, made ready to give a trained model's `features`."""
        return table

    @classmethod
    def row_names(cls, rows: Rows) -> dict[str, pa.Array]:
        """Columns to write beside predictions, where the rows have no `data.id`."""
        return {}

    @classmethod
    def contents(cls, rows: Rows) -> pa.Table:
        """The table with cells that can be hashed."""
        return rows.table

    @classmethod
    def appearance(cls, rows: Rows, settings: DataSettings) -> Appearance | None:
        """What recognizes a re-saved input and its near copies, or None if there is no need."""
        return None

    @classmethod
    def split_keys(cls, rows: Rows) -> pa.Array | None:
        """A string for each row, if rows with equal strings must stay in one split."""
        return None

    @classmethod
    def texts(cls, rows: Rows) -> pa.ChunkedArray | None:
        """Each row's input as plain text, in which to look for overlaps. None if it is no text."""
        return None

    @classmethod
    def recognizes(cls, table: pa.Table, feature: str) -> bool:
        """Whether `arrange` would find a trained model's `feature` in this table."""
        return bool(match([feature], table.column_names))

    # Preprocessing

    @classmethod
    @abstractmethod
    def fit(cls, rows: Rows, train: np.ndarray, settings: DataSettings) -> Self: ...

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state)

    def state(self) -> dict[str, Any]:
        """The fields as plain containers and tensors, which load with `weights_only=True`."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """`input_shape`, and whatever else a network's constructor may ask for by name."""

    @property
    @abstractmethod
    def scoring_batch(self) -> int:
        """How many rows to score at once."""

    @abstractmethod
    def inputs(self, rows: Rows, index: np.ndarray) -> Inputs: ...

    def augment(self, x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """A training batch, changed with numbers drawn from the CPU `generator` alone."""
        return x

    # Checks

    def findings(self, rows: Rows, train: np.ndarray) -> list[Finding]:
        """Notes and warnings on how the `train` rows are encoded, such as what is cut off."""
        return []

    def check_new(self, rows: Rows) -> list[Finding]:
        """How rows to predict are unlike the training rows: empty, in other units, or unknown."""
        return []

    def metadata(self, rows: Rows, index: np.ndarray) -> dict[str, np.ndarray]:
        """Facts about how the rows were stored, by name, which should say nothing of the target."""
        return {}

    @abstractmethod
    def describe(self, rows: Rows, index: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """A matrix of the rows and its column names, for the audit's quick probe models."""

    def describe_as(self, rows: Rows, index: np.ndarray, names: list[str]) -> np.ndarray:
        """The rows in the same columns, `names`, that `describe` gave for other rows."""
        return self.describe(rows, index)[0]
