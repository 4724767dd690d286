"""What the encoders of text share: batches of tokens, and how a probe model sees their rows."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heldout.data.encode.base import Encoder
from heldout.data.read.rows import Rows
from heldout.data.transfer import send

# The audit's probe models must be quick, so they read only a text's start, and only common words.
PROBE_CHARACTERS, PROBE_WORDS = 2000, 300
WORDS = r"\w+|[^\w\s]|^\s*$"  # every text has one, so a vocabulary is never empty


@dataclass(frozen=True)
class TokenInputs:
    """Every row's token ids, stored end to end and padded a batch at a time."""

    least_width: ClassVar[int] = 1

    tokens: Tensor
    starts: Tensor
    lengths: Tensor
    pad_id: int
    # Batches are put together on the host, which thus knows their width without asking the GPU.
    device: torch.device | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, positions: Tensor) -> Tensor:
        positions = positions.cpu()
        lengths = self.lengths[positions, None]
        steps = torch.arange(max([self.least_width, *lengths.view(-1).tolist()]))
        real = steps < lengths
        batch = self._batch((self.starts[positions, None] + steps)[real], real)
        return send(batch, self.device) if self.device else batch

    def to(self, device: torch.device) -> Self:
        return replace(self, device=device)

    def _batch(self, places: Tensor, real: Tensor) -> Tensor:
        """The tokens at `places` wherever a batch is `real`, and padding elsewhere."""
        ids = torch.full(real.shape, self.pad_id)
        ids[real] = self.tokens[places].long()
        return ids


class ProseEncoder(Encoder):
    """An encoder whose one feature is text."""

    @classmethod
    def texts(cls, rows: Rows) -> pa.ChunkedArray:
        return rows.table[rows.features[0]]

    def describe(self, rows: Rows, index: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return self._word_flags(rows, index, max_features=PROBE_WORDS)

    def describe_as(self, rows: Rows, index: np.ndarray, names: list[str]) -> np.ndarray:
        known = [name.removeprefix("the word ") for name in names[1:]]
        return self._word_flags(rows, index, vocabulary=known)[0]

    def _word_flags(
        self, rows: Rows, index: np.ndarray, **choice: Any
    ) -> tuple[np.ndarray, list[str]]:
        """Each text's length and which of the chosen words it has, and those columns' names."""
        from sklearn.feature_extraction.text import CountVectorizer

        column = self.texts(rows)
        texts = [str(column[row].as_py() or "")[:PROBE_CHARACTERS] for row in index.tolist()]
        words = CountVectorizer(binary=True, token_pattern=WORDS, **choice)
        counts = words.fit_transform(texts).toarray()
        names = ["length", *(f"the word {word}" for word in words.get_feature_names_out())]
        return np.column_stack([list(map(len, texts)), counts]).astype(np.float32), names
