"""A pretrained Hugging Face encoder, fine-tuned with a linear head on its mean token."""

import itertools
from typing import Any

import numpy as np
import torch

from heldout.models.pretrained import Pretrained

PASS_TOKENS = 100  # one more pass through the encoder costs about as much as this many tokens


class PretrainedText(Pretrained):
    """An encoder of BERT's kind. Its head is fitted first.

    Args:
        outputs: The number of logits.
        pretrained: A Hub id or a `save_pretrained` folder.
        pad_id: The token that pads a batch on the right.
        dropout: Before the head. The encoder keeps its own.
        train_embeddings: Whether the table of word embeddings is fine-tuned too.
        config: Given when a run is loaded: the weights then come from its checkpoint.

    Example:
        heldout train text --data.source=tickets.csv --data.pretrained=FacebookAI/roberta-base
    """

    def __init__(
        self,
        outputs: int,
        pretrained: str | None,
        pad_id: int,
        dropout: float = 0.1,
        train_embeddings: bool = False,
        config: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(pretrained, config)
        # Often half of the weights, all updated at each step though a batch uses few of them.
        self.encoder.get_input_embeddings().requires_grad_(train_embeddings)
        if hasattr(self.encoder, "pooler"):
            self.encoder.pooler = None  # unused here, and DDP refuses parameters with no gradient
        self.pad_id = pad_id
        # Not every tokenizer knows its model's limit.
        self.longest = getattr(self.encoder.config, "max_position_embeddings", None)
        self.add_head(self.encoder.config.hidden_size, outputs, dropout)

    def features(self, inputs: torch.Tensor) -> torch.Tensor:
        ids = inputs[:, : self.longest]
        # Under FSDP, every process must pass through the encoder the same number of times.
        in_parts = ids.is_cpu and not torch.distributed.is_initialized()
        return self._by_length(ids) if in_parts else self._mean_token(ids)

    def _by_length(self, ids: torch.Tensor) -> torch.Tensor:
        """A CPU pays for every padding token, and a few long texts cause most of them."""
        lengths, order = (ids != self.pad_id).sum(dim=1).sort(stable=True)
        cuts = [0, *_cuts(lengths.numpy(), 0, len(ids)), len(ids)]
        parts = [
            self._mean_token(ids[order[start:end], : max(1, int(lengths[end - 1]))])
            for start, end in itertools.pairwise(cuts)
        ]
        return torch.cat(parts)[order.argsort()]

    def _mean_token(self, ids: torch.Tensor) -> torch.Tensor:
        real = ids != self.pad_id
        tokens = self.encoder(input_ids=ids, attention_mask=real.long()).last_hidden_state
        return (tokens * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True).clamp(min=1)


def _cuts(lengths: np.ndarray, start: int, end: int) -> list[int]:
    """Where to cut rising lengths into parts, for as long as a cut saves more than it costs."""
    saved = np.arange(1, end - start + 1) * (lengths[end - 1] - lengths[start:end])
    if saved.max() <= PASS_TOKENS:
        return []
    cut = start + int(saved.argmax()) + 1
    return [*_cuts(lengths, start, cut), cut, *_cuts(lengths, cut, end)]
