"""Prompts and responses as token ids. Response tokens are "scored": only they count in the loss."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from heldout.config.data import DataSettings
from heldout.data.encode import conversations
from heldout.data.encode.conversations import PROMPT, RESPONSE
from heldout.data.encode.prose import ProseEncoder, TokenInputs
from heldout.data.encode.template import Template, Tokens
from heldout.data.read.names import match
from heldout.data.read.rows import Rows
from heldout.data.read.sources import place_of
from heldout.errors import UserError
from heldout.models import hub
from heldout.models.causal_lm import NOT_SCORED
from heldout.models.random_lm import located
from heldout.task import Task
from heldout_callbacks import Finding

CHUNK = 1024  # rows tokenized at once
MEASURED_ROWS = 10_000  # lengths are measured on a sample of this size, where there are more rows
SCORING_TOKENS = 4096  # in a batch: with 150,000 logits for each, 2.5 GB at most
SHOWN_CHARACTERS = 400  # the example row's prompts and responses are shortened to this


@dataclass(frozen=True, kw_only=True)
class ChatInputs(TokenInputs):
    """Batches shaped (rows, 2, width): each row's ids, and its labels as transformers has them."""

    least_width = 2  # a token, and the one that it predicts

    is_scored: Tensor  # for each token, whether it counts in the loss
    scored: Tensor  # for each row, its number of scored tokens

    def _batch(self, places: Tensor, real: Tensor) -> Tensor:
        ids = super()._batch(places, real)
        is_scored = torch.zeros_like(real).masked_scatter_(real, self.is_scored[places])
        return torch.stack([ids, torch.where(is_scored, ids, NOT_SCORED)], dim=1)


@dataclass(frozen=True)
class ChatEncoder(ProseEncoder):
    """A causal language model's tokenizer and chat template."""

    keys = ("input", "pretrained", "max_tokens")
    task = Task("sft")

    files: dict[str, str]  # the whole tokenizer, so that a run needs no download to predict
    pretrained: str
    revision: str | None  # the Hub's commit
    target: str
    max_tokens: int
    context: int  # the most tokens that the model takes
    longest_row: int = 0  # these two in tokens, among the training rows
    longest_response: int = 0
    response_indent: str = ""  # a space, if most training responses begin with one

    @classmethod
    def arrange(cls, rows: Rows, settings: DataSettings, new: bool = False) -> Rows:
        return conversations.arranged(rows, settings, new)

    @classmethod
    def recognizes(cls, table: pa.Table, feature: str) -> bool:
        return bool(match([feature, PROMPT, "messages", "instruction"], table.column_names))

    @classmethod
    def usual_target(cls, table: pa.Table) -> str:
        return RESPONSE

    @classmethod
    def select(
        cls, table: pa.Table, candidates: list[str], settings: DataSettings
    ) -> tuple[pa.Table, list[str]]:
        return table, [settings.input or PROMPT]

    @classmethod
    def split_keys(cls, rows: Rows) -> pa.Array:
        return conversations.openings(rows.table[rows.features[0]])

    @classmethod
    def texts(cls, rows: Rows) -> pa.ChunkedArray:
        return conversations.readable(rows.table[rows.features[0]], roles=("system", "user"))

    @classmethod
    def fit(cls, rows: Rows, train: np.ndarray, settings: DataSettings) -> Self:
        if not settings.pretrained:
            raise UserError("there is no model to fine-tune.\n  Name one: --data.pretrained=ID")
        name, revision = settings.pretrained, None
        place = located(name)
        if place == name:
            name, revision = hub.pin(name)
        config = hub.load("AutoConfig", place, revision=revision).get_text_config()
        tokenizer = hub.load("AutoTokenizer", place, revision=revision)
        if tokenizer.eos_token is None or not tokenizer.is_fast:
            raise UserError(
                f"{name} has no fast tokenizer with an end token.\n"
                "  Set data.pretrained to a causal language model."
            )
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            saved = [file for file in Path(folder).iterdir() if file.suffix in (".json", ".jinja")]
            files = {file.name: file.read_text("utf-8") for file in saved}
        context = getattr(config, "max_position_embeddings", None) or 2 * settings.max_tokens
        max_tokens = min(settings.max_tokens, context)
        encoder = cls(files, name, revision, str(settings.target), max_tokens, context)
        return encoder._measured(rows, _sample(train))

    def _measured(self, rows: Rows, index: np.ndarray) -> Self:
        """A copy whose longest lengths and `response_indent` are measured on these rows."""
        inputs = self.inputs(rows, index)
        if not inputs.scored.any():
            raise UserError(
                f"every response is cut away at data.max_tokens={self.max_tokens}, so there is "
                "nothing to learn.\n  Raise it, or shorten the prompts."
            )
        indented = pc.starts_with(self.responses(rows).take(index), " ").to_numpy()
        return replace(
            self,
            longest_row=int(inputs.lengths.max()),
            longest_response=int(inputs.scored.max()),
            response_indent=" " if indented.mean() > 0.5 else "",
        )

    @cached_property
    def tokenizer(self) -> Any:
        return hub.stored_tokenizer(tuple(self.files.items()))

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer)

    @property
    def arguments(self) -> dict[str, Any]:
        shape = (2, self.max_tokens)
        return {"input_shape": shape, "pretrained": self.pretrained, "revision": self.revision}

    @property
    def scoring_batch(self) -> int:
        return max(1, SCORING_TOKENS // self.longest_row)

    def responses(self, rows: Rows) -> pa.ChunkedArray:
        """Each row's last response, or null."""
        for name in (self.target, RESPONSE):
            if name in rows.table.column_names:
                return conversations.as_text(rows.table[name])
        return pa.chunked_array([pa.nulls(len(rows.table), pa.large_string())])

    def has_responses(self, rows: Rows) -> np.ndarray:
        return self.responses(rows).is_valid().to_numpy()

    def inputs(self, rows: Rows, index: np.ndarray) -> ChatInputs:
        """The rows' tokens, each cut after its last scored token within `max_tokens`."""
        ids, is_scored = [np.zeros(0, np.int32)], [np.zeros(0, bool)]
        for row, marks in self._tokenized(rows, index, self.responses(rows)):
            end = np.flatnonzero(marks[: self.max_tokens]).max(initial=0) + 1
            ids.append(row[:end])
            is_scored.append(marks[:end])
        lengths = torch.tensor([len(row) for row in ids[1:]], dtype=torch.long)
        return ChatInputs(
            tokens=torch.from_numpy(np.concatenate(ids)),
            is_scored=torch.from_numpy(np.concatenate(is_scored)),
            starts=lengths.cumsum(0) - lengths,
            lengths=lengths,
            pad_id=0,  # any id will do, since padding follows the row and is not scored
            scored=torch.tensor([marks.sum() for marks in is_scored[1:]], dtype=torch.long),
        )

    def prompts(self, rows: Rows, index: np.ndarray) -> list[list[int]]:
        """The tokens that each row's answer is to follow.

        They are those before a stand-in response, because a prompt alone may be tokenized
        otherwise than it was in training: a space at its end belongs to the next word.
        """
        stand_in = pa.repeat(self.response_indent + "A", len(rows.table))
        prompts = []
        for ids, is_scored in self._tokenized(rows, index, stand_in):
            starts = np.flatnonzero(is_scored[1:] & ~is_scored[:-1]) + 1
            prompts.append(ids[: starts.max(initial=1)].tolist())
        return prompts

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokens that end an answer: the tokenizer's own, and its chat template's."""
        example = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
        ids, is_scored = self.template.tokenize([self.template.render(example)])[0]
        return sorted({int(ids[is_scored][-1]), self.tokenizer.eos_token_id})

    def _tokenized(self, rows: Rows, index: np.ndarray, responses: Any) -> Iterator[Tokens]:
        from jinja2 import TemplateError

        prompts = rows.table[rows.features[0]]
        for start in range(0, len(index), CHUNK):
            rendered = []
            for row in index[start : start + CHUNK].tolist():
                messages = conversations.messages_of(prompts[row].as_py() or "")
                messages.append({"role": "assistant", "content": responses[row].as_py() or ""})
                try:
                    rendered.append(self.template.render(messages))
                except TemplateError as error:
                    raise UserError(
                        f"the chat template of {self.pretrained} refuses {place_of(rows, row)}: "
                        f"{error}\n  Mend or delete that row."
                    ) from None
            yield from self.template.tokenize(rendered)

    def findings(self, rows: Rows, train: np.ndarray) -> list[Finding]:
        answered = np.flatnonzero(self.has_responses(rows))
        return [self._example(rows, train), *self._cut_responses(rows, answered)]

    def check_new(self, rows: Rows) -> list[Finding]:
        index = _sample(np.arange(len(rows.table)))
        long = sum(len(prompt) > self.prompt_limit for prompt in self.prompts(rows, index))
        if not long:
            return []
        message = (
            f"{long:,} of {len(index):,} prompts are longer than {self.prompt_limit:,} tokens, "
            "and lose their start when they are answered."
        )
        fix = "shorten them, or fine-tune a model with a longer context"
        return [Finding("truncated-prompts", "data", "warning", rows.features[0], message, fix)]

    @property
    def answer_limit(self) -> int:
        """The most tokens of an answer: twice the longest response that was learned."""
        return min(2 * self.longest_response, self.max_tokens, self.context // 2)

    @property
    def prompt_limit(self) -> int:
        return self.context - self.answer_limit

    def _example(self, rows: Rows, train: np.ndarray) -> Finding:
        inputs = self.inputs(rows, train[:CHUNK])
        ids, labels = inputs.take((inputs.scored > 0).int().argmax()[None])[0].tolist()
        text = ""
        for is_scored, places in groupby(range(len(ids)), lambda at: labels[at] != NOT_SCORED):
            part = _shown(self.tokenizer.decode([ids[place] for place in places]))
            text += f"⟦{part}⟧" if is_scored else part
        message = (
            f"a training row as the model sees it. Only the ⟦marked⟧ part is scored.\n  {text}"
        )
        return Finding("example-row", "data", "note", "", message, "")

    def _cut_responses(self, rows: Rows, index: np.ndarray) -> list[Finding]:
        sample = _sample(index)
        short = away = total = longest = 0
        for _, is_scored in self._tokenized(rows, sample, self.responses(rows)):
            edges = np.flatnonzero(np.diff(is_scored, prepend=False, append=False))
            starts, ends = edges[::2], edges[1::2]
            short += int(np.sum((starts < self.max_tokens) & (ends > self.max_tokens)))
            away += int(np.sum(starts >= self.max_tokens))
            total += len(starts)
            longest = max(longest, int(ends.max(initial=0)))
        if not short + away:
            return []
        among = "" if len(sample) == len(index) else f" in a sample of {len(sample):,} rows"
        message = (
            f"of {total:,} responses{among}, {short:,} are cut short and {away:,} are cut away "
            f"at {self.max_tokens:,} tokens. What is cut, with its end token, is neither learned "
            "nor scored."
        )
        if longest <= self.context:
            fix = f"pass --data.max_tokens={longest} to keep all"
        else:
            fix = f"shorten the longest rows, since this model takes {self.context:,} tokens"
        return [Finding("truncated-responses", "data", "warning", self.target, message, fix)]


def _sample(index: np.ndarray) -> np.ndarray:
    return index[:: 1 + (len(index) - 1) // MEASURED_ROWS]


def _shown(text: str) -> str:
    """On one line, with line breaks and control characters spelt out."""
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]} … {text[-SHOWN_CHARACTERS // 2 :]}"
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
