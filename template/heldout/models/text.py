"""A pretrained Hugging Face encoder, fine-tuned with a linear head on its mean-pooled tokens."""

from typing import Any

import torch

from heldout.models.by_length import in_parts
from heldout.models.pretrained import Pretrained


class PretrainedText(Pretrained):
    """A BERT-like encoder. Its head is fitted on the frozen encoder before fine-tuning.

    Args:
        outputs: The number of logits.
        pretrained: A Hub id or a `save_pretrained` folder.
        pad_id: The token that pads a batch on the right.
        dropout: The dropout rate before the head. The encoder keeps its own rates.
        train_embeddings: Whether the table of word embeddings is fine-tuned too.
        separator_id: The token that ends the first text of a pair, if the encoder tells the
            two apart by segment ids.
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
        separator_id: int | None = None,
    ) -> None:
        super().__init__(pretrained, config)
        # Often half of the weights, all updated at each step though a batch uses few of them.
        self.encoder.get_input_embeddings().requires_grad_(train_embeddings)
        if hasattr(self.encoder, "pooler"):
            self.encoder.pooler = None  # unused here, and DDP refuses parameters with no gradient
        self.pad_id = pad_id
        has_segments = getattr(self.encoder.config, "type_vocab_size", 0) > 1
        self.separator_id = separator_id if has_segments else None
        # Not every tokenizer knows its model's limit.
        self.longest = getattr(self.encoder.config, "max_position_embeddings", None)
        self.add_head(self.encoder.config.hidden_size, outputs, dropout)

    def features(self, inputs: torch.Tensor) -> torch.Tensor:
        ids = inputs[:, : self.longest]
        # Under FSDP, every process must pass through the encoder the same number of times.
        # And on a GPU, reading the lengths would make the host wait.
        if torch.distributed.is_initialized() or not ids.is_cpu:
            return self._mean_token(ids)
        return in_parts(self._mean_token, ids, (ids != self.pad_id).sum(dim=1).clamp(min=1))

    def _mean_token(self, ids: torch.Tensor) -> torch.Tensor:
        real = ids != self.pad_id
        given = {"input_ids": ids, "attention_mask": real.long()}
        if self.separator_id is not None:
            separators = (ids == self.separator_id).long()
            is_second = separators.cumsum(dim=1) > separators  # after the first separator
            given["token_type_ids"] = (is_second & real).long()
        tokens = self.encoder(**given).last_hidden_state
        return (tokens * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True).clamp(min=1)
