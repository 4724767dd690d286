"""Text as token ids, stored end to end and padded a batch at a time."""

import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from heldout.config.data import DataSettings
from heldout.data.encode.prose import ProseEncoder, TokenInputs
from heldout.data.encode.text_columns import PAIR, text_column, with_pair
from heldout.data.read.rows import Rows
from heldout.data.split.appearance import Texts
from heldout.errors import UserError
from heldout.models.hub import extra, load
from heldout_callbacks import Finding

CHUNK = 4096  # texts tokenized at once
TOKEN_CHARACTERS = 32  # far above any tokenizer's average: what lies beyond would be cut anyway
NOTABLE_SHARE = 0.1  # the share of texts from which to warn: a few are cut or empty in any data
MEASURED_TEXTS = 1000  # enough to measure such a share to within 0.02
SCORING_TOKENS = 2**14  # in a batch
MOST_WORDS = 30_000  # the size limit of a learned vocabulary, about that of BERT's
# A language that a tokenizer knows takes 3 bytes a token or more. Digits and code take fewer in
# any, so only text that is mostly outside ASCII, with 1.5 bytes a character, is judged by this.
SPELT_BYTES_PER_TOKEN, NON_ASCII_BYTES = 2.5, 1.5
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# Ways in which a text's content is lost, not training losses: {check id: (message, fix)}.
LOSSES = {
    "empty-texts": ("are empty", "fill them in, or check data.input"),
    "unknown-language": (
        "are mostly unknown to the tokenizer, or spelt out letter by letter",
        f"train a model that knows their language, such as --data.pretrained={MULTILINGUAL}",
    ),
    "truncated-texts": ("lose their end at {} tokens", "train with a larger data.max_tokens"),
}


@dataclass(frozen=True)
class TextEncoder(ProseEncoder):
    """A pretrained model's tokenizer, or else a vocabulary of the training rows' words."""

    keys = ("input", "pretrained", "max_tokens")

    tokenizer: str  # all of it, as JSON, so that a run needs no download to predict
    pretrained: str | None
    pad_id: int
    vocabulary: int
    max_tokens: int
    pair: bool = False
    losses: dict[str, float] = field(default_factory=dict)  # each of LOSSES' share in training
    separator_id: int | None = None  # the token after which a pair's segment id is 1

    @classmethod
    def read(cls, source: str, settings: DataSettings, every_row: bool = False) -> Rows:
        first = settings.input and settings.input.split(",")[0]  # to recognize a header row by
        rows = super().read(source, replace(settings, input=first), every_row)
        table = with_pair(rows.table, settings.input) if settings.input else rows.table
        return replace(rows, table=table, features=table.column_names)

    @classmethod
    def select(
        cls, table: pa.Table, candidates: list[str], settings: DataSettings
    ) -> tuple[pa.Table, list[str]]:
        return table, [settings.input or text_column(table, candidates)]

    @classmethod
    def appearance(cls, rows: Rows, settings: DataSettings) -> Texts:
        return Texts(rows.table[rows.features[0]])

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
        pair = "," in rows.features[0] and PAIR in str(rows.table[rows.features[0]][0].as_py())
        fitted = cls(tokenizer.to_str(), name, pad_id, tokenizer.get_vocab_size(), max_tokens, pair)
        separator_id = _separator(tokenizer) if pair else None
        return replace(fitted, losses=fitted._losses(rows, train), separator_id=separator_id)

    @property
    def arguments(self) -> dict[str, Any]:
        return {
            "input_shape": (self.max_tokens,),
            "pretrained": self.pretrained,
            "pad_id": self.pad_id,
            "vocabulary": self.vocabulary,
            "separator_id": self.separator_id,
        }

    @property
    def scoring_batch(self) -> int:
        return max(8, SCORING_TOKENS // self.max_tokens)

    def inputs(self, rows: Rows, index: np.ndarray) -> TokenInputs:
        tokens, lengths = array("i"), array("i")
        for _, encoding in self._encoded(rows, index):
            tokens.extend(encoding.ids)
            lengths.append(len(encoding))
        counts = torch.from_numpy(np.asarray(lengths)).long()
        starts = counts.cumsum(0) - counts
        place = np.unique(index, return_inverse=True)[1]
        ids = torch.from_numpy(np.asarray(tokens))
        return TokenInputs(ids, starts[place], counts[place], self.pad_id)

    def findings(self, rows: Rows, train: np.ndarray) -> list[Finding]:
        name = rows.features[0]
        message, fix = "this is the text, and the only feature.", ""
        if rows.table.num_columns > 2 and not self.pair:
            fix = "to read another column, or a pair, add --data.input=FIRST,SECOND"
        note = Finding("text-column", "data", "note", name, message, fix)
        return [note, *self._lost(name, self.losses, {})]

    def check_new(self, rows: Rows) -> list[Finding]:
        shares = self._losses(rows, np.arange(len(rows.table)))
        return self._lost(rows.features[0], shares, self.losses)

    def _lost(self, name: str, shares: dict[str, float], usual: dict[str, float]) -> list[Finding]:
        found = []
        for check, share in shares.items():
            if share >= usual.get(check, 0) + NOTABLE_SHARE:
                what, fix = LOSSES[check]
                message = f"{share:.0%} of the texts {what.format(self.max_tokens)}."
                found.append(Finding(check, "data", "warning", name, message, fix))
        return found

    def _losses(self, rows: Rows, index: np.ndarray) -> dict[str, float]:
        """For each of `LOSSES`, the share of texts that it applies to, in a sample."""
        model = json.loads(self.tokenizer)["model"]
        unknown = model["unk_id"] if "unk_id" in model else model["vocab"].get(model["unk_token"])
        flags = []
        for text, encoding in self._encoded(rows, index[:: 1 + len(index) // MEASURED_TEXTS]):
            ids = np.array(encoding.ids)[np.equal(encoding.special_tokens_mask, 0)].tolist()
            size, cut = len(text.encode()), len(encoding) >= self.max_tokens
            spelt = size > NON_ASCII_BYTES * len(text) and size < SPELT_BYTES_PER_TOKEN * len(ids)
            flags.append([not ids, ids.count(unknown) > len(ids) / 2 or spelt, cut])
        return dict(zip(LOSSES, np.mean(flags, axis=0).tolist(), strict=True))

    def _encoded(self, rows: Rows, index: np.ndarray) -> Iterator[tuple[str, Any]]:
        tokenizer = extra("tokenizers").Tokenizer.from_str(self.tokenizer)
        tokenizer.encode_special_tokens = True  # a user's "[PAD]" is text, not padding
        for texts in _texts(rows, index, self.max_tokens, self.pair):
            halves = [text.partition(PAIR)[::2] for text in texts] if self.pair else texts
            yield from zip(texts, tokenizer.encode_batch_fast(halves), strict=True)


def _texts(
    rows: Rows, index: np.ndarray, max_tokens: int, pair: bool = False
) -> Iterator[list[str]]:
    """The texts at `index`, in the table's order, a few thousand at a time."""
    column = rows.table[rows.features[0]]
    wanted = np.zeros(len(column), bool)
    wanted[index] = True
    for start in range(0, len(column), CHUNK):
        texts = column[start : start + CHUNK].cast(pa.large_string()).fill_null("")
        texts = texts.filter(wanted[start : start + CHUNK])
        # A long first half must not crowd out the second.
        longest = 2**31 if pair else max_tokens * TOKEN_CHARACTERS
        yield pc.utf8_slice_codeunits(texts, 0, longest).to_pylist()


def _separator(tokenizer: Any) -> int | None:
    """The special token that ends a pair's first segment, if the tokenizer marks segments."""
    empty_pair = tokenizer.encode("", "")
    first = empty_pair.type_ids.count(0)
    return empty_pair.ids[first - 1] if 0 < first < len(empty_pair) else None


def _learn_words(texts: Iterator[list[str]]) -> Any:
    """Train a word tokenizer. Words seen once are unknown, so that the network learns [UNK]."""
    tokenizers = extra("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    trainer = tokenizers.trainers.WordLevelTrainer(
        vocab_size=MOST_WORDS,
        min_frequency=2,
        special_tokens=["[PAD]", "[UNK]"],
        show_progress=False,
    )
    spaced = ([text.replace(PAIR, " ") for text in chunk] for chunk in texts)
    tokenizer.train_from_iterator(spaced, trainer)
    return tokenizer
