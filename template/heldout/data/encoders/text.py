"""Text as token ids, stored end to end and padded a batch at a time."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from heldout.config.data import DataSettings
from heldout.data.encoders.base import Encoder
from heldout.data.rows import Rows
from heldout.errors import UserError, unknown
from heldout.models.pretrained import load, text_extra

PROBE_CHARACTERS = 2000
WORDS = r"\w+|[^\w\s]|^\s*$"  # every text has one, so a vocabulary is never empty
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
class TextEncoder(Encoder):
    """A pretrained model's tokenizer, or else a vocabulary of the training rows' words."""

    keys = ("input", "pretrained", "max_tokens")

    tokenizer: str  # all of it, as JSON, so that a run needs no download to predict
    pretrained: str | None
    pad_id: int
    vocabulary: int
    max_tokens: int

    @classmethod
    def select(
        cls, table: pa.Table, candidates: list[str], settings: DataSettings
    ) -> tuple[pa.Table, list[str]]:
        return table, [text_column(table, candidates, settings.input)]

    @classmethod
    def fit(cls, rows: Rows, train: np.ndarray, settings: DataSettings) -> Self:
        name, max_tokens = settings.pretrained, settings.max_tokens
        if max_tokens < 4:
            raise UserError(f"data.max_tokens is {max_tokens}. Give 4 or more.")
        if name is None:
            tokenizer, pad_id = _learn_words(_texts(rows, train, max_tokens)), 0
        else:
            loaded = load("AutoTokenizer", name)
            if loaded.pad_token_id is None or not loaded.is_fast:
                raise UserError(
                    f"{name} has no fast tokenizer with a padding token.\n"
                    "  Set data.pretrained to a model of BERT's kind."
                )
            tokenizer, pad_id = loaded.backend_tokenizer, loaded.pad_token_id
            max_tokens = min(max_tokens, loaded.model_max_length)
        tokenizer.no_padding()
        tokenizer.enable_truncation(max_tokens)
        return cls(tokenizer.to_str(), name, pad_id, tokenizer.get_vocab_size(), max_tokens)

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
        tokens, lengths = array("i"), array("i")
        for texts in _texts(rows, index, self.max_tokens):
            for encoding in tokenizer.encode_batch_fast(texts):
                tokens.extend(encoding.ids)
                lengths.append(len(encoding))
        counts = torch.from_numpy(np.asarray(lengths)).long()
        starts = counts.cumsum(0) - counts
        place = np.unique(index, return_inverse=True)[1]
        ids = torch.from_numpy(np.asarray(tokens))
        return TextInputs(ids, starts[place], counts[place], self.pad_id)

    def describe(self, rows: Rows, index: np.ndarray) -> tuple[np.ndarray, list[str]]:
        from sklearn.feature_extraction.text import CountVectorizer

        texts = openings(rows, index)
        words = CountVectorizer(max_features=300, binary=True, token_pattern=WORDS)
        counts = words.fit_transform(texts).toarray()
        names = ["length", *(f"the word {word}" for word in words.get_feature_names_out())]
        return np.column_stack([list(map(len, texts)), counts]).astype(np.float32), names

    def embed(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.random_projection import GaussianRandomProjection

        words = TfidfVectorizer(ngram_range=(1, 2), max_features=50_000, token_pattern=WORDS)
        counts = words.set_params(dtype=np.float32).fit_transform(openings(rows, index))
        size = min(128, counts.shape[1])
        return GaussianRandomProjection(size, random_state=0).fit_transform(counts)


def openings(rows: Rows, index: np.ndarray) -> list[str]:
    column = rows.table[rows.features[0]]
    return [str(column[row].as_py() or "")[:PROBE_CHARACTERS] for row in index.tolist()]


def _texts(rows: Rows, index: np.ndarray, max_tokens: int) -> Iterator[list[str]]:
    """The texts at `index`, in the table's order, a few thousand at a time."""
    column = rows.table[rows.features[0]]
    wanted = np.zeros(len(column), bool)
    wanted[index] = True
    for start in range(0, len(column), CHUNK):
        texts = column[start : start + CHUNK].cast(pa.large_string()).fill_null("")
        texts = texts.filter(wanted[start : start + CHUNK])
        yield pc.utf8_slice_codeunits(texts, 0, max_tokens * TOKEN_CHARACTERS).to_pylist()


def _learn_words(texts: Iterator[list[str]]) -> Any:
    """Words seen once count as unknown, so that the network learns what an unknown word means."""
    tokenizers = text_extra("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    trainer = tokenizers.trainers.WordLevelTrainer(
        vocab_size=30_000, min_frequency=2, special_tokens=["[PAD]", "[UNK]"], show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer
