"""A source's rows, and what each modality does to turn them into tensors."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa
import torch

from heldout.data.settings import DataSettings


@dataclass(frozen=True)
class Rows:
    """All that a source holds, typed but not yet split, filled in or scaled."""

    # Possibly memory-mapped. Images are struct<bytes, path>, as `datasets` stores them.
    table: pa.Table
    features: list[str]  # the columns that the network sees
    origin: pa.Table  # `source`, and `row` within it
    given: np.ndarray | None = None  # the source's own split of each row: train, val, test or ""


class Inputs(Protocol):
    """Encoded rows: resident where they fit, else read when asked for."""

    def __len__(self) -> int: ...

    def take(self, positions: torch.Tensor) -> torch.Tensor: ...

    def to(self, device: torch.device) -> Self:
        """The same rows, kept on `device` if they fit there."""


class Encoder(Protocol):
    """The preprocessing of one modality, fitted on training rows."""

    @classmethod
    def fit(cls, rows: Rows, train: np.ndarray, settings: DataSettings) -> Self: ...

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self: ...

    def state(self) -> dict[str, Any]:
        """Plain containers and tensors only, so that it loads with `weights_only=True`."""

    @property
    def arguments(self) -> dict[str, Any]:
        """`input_shape`, and whatever else a network's constructor may ask for by name."""

    @property
    def scoring_batch(self) -> int:
        """How many rows to score at once."""

    def inputs(self, rows: Rows, index: np.ndarray) -> Inputs: ...

    def augment(self, x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """A training batch, changed with numbers drawn from the CPU `generator` alone."""
