"""Text as token ids, stored end to end and padded a batch at a time."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from heldout.data.rows import Rows
from heldout.data.settings import DataSettings
from heldout.errors import UserError, unknown
from heldout.pretrained import load, text_extra

CHUNK = 4096  # texts tokenized at once
TOKEN_CHARACTERS = 32  # far above any tokenizer's average: what lies beyond would be cut anyway


def text_column(table: pa.Table, candidates: list[str], wanted: str | None) -> str:
    """The column named, else the only one of strings, else the only one that has several words."""
    if wanted is not None:
        if wanted not in table.column_names:
            raise unknown("column", wanted, table.column_names)
        return wanted
    kinds = (pa.string(), pa.large_string(), pa.string_view())
    found = [name for name in candidates if table[name].type in kinds]
    if not found:
        raise UserError(f"found no text in: {', '.join(candidates)}.\n  Is the target right?")
    if len(found) > 1:
        found = [name for name in found if _mean_spaces(table[name]) >= 1.5] or found
    if len(found) > 1:
        raise UserError(
            f"several columns hold text: {', '.join(found)}.\n  Choose one: --data.input=COLUMN"
        )
    return found[0]


def _mean_spaces(column: pa.ChunkedArray) -> float:
    return pc.mean(pc.count_substring(column.cast(pa.large_string()), " ")).as_py() or 0


@dataclass(frozen=True)
class TextInputs:
    tokens: torch.Tensor  # every row's ids, end to end
    starts: torch.Tensor
    lengths: torch.Tensor
    pad_id: int
    # Batches are put together on the host, which thus knows their width without asking the GPU.
    device: torch.device | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, positions: torch.Tensor) -> torch.Tensor:
        positions = positions.cpu()
        lengths = self.lengths[positions, None]
        steps = torch.arange(max([1, *lengths.view(-1).tolist()]))
        real = steps < lengths
        ids = torch.full(real.shape, self.pad_id)
        ids[real] = self.tokens[(self.starts[positions, None] + steps)[real]].long()
        return ids.to(self.device, non_blocking=True)

    def to(self, device: torch.device) -> Self:
        return replace(self, device=device)


@dataclass(frozen=True)
class TextEncoder:
    """A pretrained tokenizer. Nothing is learned from the rows."""

    tokenizer: str  # all of it, as JSON, so that a run needs no download to predict
    pretrained: str
    pad_id: int
    vocabulary: int
    max_tokens: int

    @classmethod
    def fit(cls, rows: Rows, train: np.ndarray, settings: DataSettings) -> Self:
        name = settings.pretrained
        if name is None:
            raise UserError("text needs a pretrained encoder.\n  Name one: --data.pretrained=ID")
        tokenizer = load("AutoTokenizer", name)
        if tokenizer.pad_token_id is None or not tokenizer.is_fast:
            raise UserError(
                f"{name} is not an encoder with a fast tokenizer and a padding token.\n"
                "  Choose a model of BERT's kind with --data.pretrained=ID"
            )
        least, most = tokenizer.num_special_tokens_to_add() + 1, tokenizer.model_max_length
        if settings.max_tokens < least:
            raise UserError(
                f"data.max_tokens is {settings.max_tokens}. It must be {least} or more."
            )
        max_tokens = min(settings.max_tokens, most)
        backend = tokenizer.backend_tokenizer
        backend.no_padding()
        backend.enable_truncation(max_tokens)
        return cls(backend.to_str(), name, tokenizer.pad_token_id, len(tokenizer), max_tokens)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state)

    def state(self) -> dict[str, Any]:
        return dict(vars(self))

    @property
    def arguments(self) -> dict[str, Any]:
        return {
            "input_shape": (self.max_tokens,),
            "pretrained": self.pretrained,
            "pad_id": self.pad_id,
            "vocabulary": self.vocabulary,
        }

    @property
    def scoring_batch(self) -> int:
        return max(8, 2**14 // self.max_tokens)

    def inputs(self, rows: Rows, index: np.ndarray) -> TextInputs:
        tokenizer = text_extra("tokenizers").Tokenizer.from_str(self.tokenizer)
        tokenizer.encode_special_tokens = True  # a user's "[PAD]" is text, not padding
        column = rows.table[rows.features[0]]
        lengths = np.zeros(len(column), np.int64)
        wanted = np.isin(np.arange(len(column)), index)
        pieces = [np.zeros(0, np.int32)]
        for start in range(0, len(column), CHUNK):
            within = np.flatnonzero(wanted[start : start + CHUNK])
            texts = column[start : start + CHUNK].cast(pa.large_string()).take(within).fill_null("")
            texts = pc.utf8_slice_codeunits(texts, 0, self.max_tokens * TOKEN_CHARACTERS)
            ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts.to_pylist())]
            lengths[start + within] = [len(row) for row in ids]
            pieces.append(np.fromiter(itertools.chain.from_iterable(ids), np.int32))
        starts = lengths.cumsum() - lengths
        arrays = np.concatenate(pieces), starts[index], lengths[index]
        tokens, begins, counts = map(torch.from_numpy, arrays)
        return TextInputs(tokens, begins, counts, self.pad_id)

    def augment(self, x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        return x
