"""A conversation as the text that a language model sees, and the parts of it that are scored."""

import re
from itertools import pairwise
from typing import Any

import numpy as np

from heldout.data.encode.conversations import Message
from heldout.errors import UserError

Span = tuple[int, int]  # a range of characters
Tokens = tuple[np.ndarray, np.ndarray]  # a row's ids, and whether each is scored

PLACEHOLDER = "\ue000response\ue000"  # in private-use characters, so that no text holds it


class Template:
    """Writes conversations out by a tokenizer's chat template, or plainly where it has none."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.end_token: str = tokenizer.eos_token
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special} | {self.end_token}
        longest_first = sorted(special, key=len, reverse=True)
        self._closing = re.compile(r"\s*(" + "|".join(map(re.escape, longest_first)) + ")")

    def render(self, messages: list[Message]) -> tuple[str, list[Span]]:
        """The text, and the span of each response with the token that ends it.

        The last message must be a response.
        """
        if self.tokenizer.chat_template:
            return self._templated(messages)
        return self._joined(messages)

    def tokenize(self, rendered: list[tuple[str, list[Span]]]) -> list[Tokens]:
        """Tokenize whole texts from `render`, since parts alone might be tokenized differently."""
        encoded = self.tokenizer(
            [text for text, _ in rendered],
            add_special_tokens=not self.tokenizer.chat_template,  # a template writes its own
            return_offsets_mapping=True,
            verbose=False,
        )
        tokens = []
        for number, (_, spans) in enumerate(rendered):
            first, last = np.array(encoded["offset_mapping"][number]).T
            is_scored = np.zeros(len(first), bool)
            for start, end in spans:
                is_scored |= (last > start) & (first < end)
            is_scored[0] = False  # nothing predicts it
            tokens.append((np.array(encoded["input_ids"][number], np.int32), is_scored))
        return tokens

    def _joined(self, messages: list[Message]) -> tuple[str, list[Span]]:
        text, spans = messages[0]["content"], []
        for before, message in pairwise(messages):
            content = message["content"]
            separated = before["role"] == "assistant" or text[-1:].isspace()
            if not separated and not content[:1].isspace():
                text += "\n"
            if message["role"] == "assistant":
                content = content.removesuffix(self.end_token) + self.end_token
                spans.append((len(text), len(text) + len(content)))
            text += content
        return text, spans

    def _templated(self, messages: list[Message]) -> tuple[str, list[Span]]:
        text = self._apply(messages)
        turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        spans = []
        for turn in turns:
            start, end = self._locate(messages, turn, text)
            closing = self._closing.match(text, end)
            if closing:
                end = closing.end()
            elif turn == turns[-1]:  # the template ends no response, so the model would never stop
                text = text[:end] + self.end_token
                end = len(text)
            spans.append((start, end))
        return text, spans

    def _locate(self, messages: list[Message], turn: int, text: str) -> Span:
        """Where the template put a response, which it may have trimmed or otherwise changed."""
        marked = list(messages)
        marked[turn] = {"role": "assistant", "content": PLACEHOLDER}
        before, found, after = self._apply(marked).partition(PLACEHOLDER)
        # The model must learn all that follows the prompt which it is given when it answers.
        prompt = self._apply(messages[:turn], add_generation_prompt=True)
        if text.startswith(prompt):
            before = prompt
        if not (found and text.startswith(before) and text.endswith(after)):
            raise UserError(
                "cannot tell where the chat template puts the responses.\n"
                "  Choose another data.pretrained, or save this one with a plainer template."
            )
        return len(before), len(text) - len(after)

    def _apply(self, messages: list[Message], **options: Any) -> str:
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
