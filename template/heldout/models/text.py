"""A pretrained Hugging Face encoder, fine-tuned with a linear head on its mean token."""

import itertools
import json
from typing import Any

import torch
from torch import nn

from heldout.errors import UserError
from heldout.models.pretrained import load, text_extra

# Adam moves each weight by about the learning rate, which is small for fine-tuning. Multiplying
# the new head's output lets it learn that much faster than the encoder, in one parameter group.
HEAD_GAIN = 10


class PretrainedText(nn.Module):
    """`config` is given when a run is loaded: the weights then come from its checkpoint."""

    def __init__(
        self,
        outputs: int,
        pretrained: str | None,
        pad_id: int,
        dropout: float = 0.1,
        train_embeddings: bool = False,
        config: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if pretrained is None:
            raise UserError("this network needs an encoder.\n  Name one: --data.pretrained=ID")
        if config is None:
            self.encoder = load("AutoModel", pretrained, dtype=torch.float32)
        else:
            transformers = text_extra("transformers")
            settings = transformers.AutoConfig.for_model(**config)
            self.encoder = transformers.AutoModel.from_config(settings, trust_remote_code=False)
        if getattr(self.encoder.config, "is_encoder_decoder", False):
            raise UserError(f"{pretrained} also has a decoder.\n  Choose a model of BERT's kind.")
        # Often half of the weights, all updated at each step though a batch uses few of them.
        self.encoder.get_input_embeddings().requires_grad_(train_embeddings)
        if hasattr(self.encoder, "pooler"):
            self.encoder.pooler = None  # unused here, and DDP refuses parameters with no gradient
        self.pad_id = pad_id
        # Not every tokenizer knows its model's limit.
        self.longest = getattr(self.encoder.config, "max_position_embeddings", None)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(self.encoder.config.hidden_size, outputs)
        with torch.no_grad():
            self.head.weight /= HEAD_GAIN
            self.head.bias.zero_()
        self.train()  # Hugging Face loads in eval mode, and Lightning's `fit` would leave it so

    def fitted_arguments(self) -> dict[str, Any]:
        return {"config": json.loads(self.encoder.config.to_json_string(use_diff=False))}

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        ids = ids[:, : self.longest]
        # Under FSDP, every process must pass through the encoder the same number of times.
        in_parts = ids.is_cpu and not torch.distributed.is_initialized()
        pooled = self._by_length(ids) if in_parts else self._mean_token(ids)
        return self.head(self.dropout(pooled)) * HEAD_GAIN

    def _by_length(self, ids: torch.Tensor) -> torch.Tensor:
        """A CPU pays for every padding token, and a few long texts cause most of them."""
        lengths, order = (ids != self.pad_id).sum(dim=1).sort(stable=True)
        cuts = sorted({0, len(ids) // 2, len(ids) * 7 // 8, len(ids)})
        parts = [
            self._mean_token(ids[order[start:end], : max(1, int(lengths[end - 1]))])
            for start, end in itertools.pairwise(cuts)
        ]
        return torch.cat(parts)[order.argsort()]

    def _mean_token(self, ids: torch.Tensor) -> torch.Tensor:
        real = ids != self.pad_id
        tokens = self.encoder(input_ids=ids, attention_mask=real.long()).last_hidden_state
        return (tokens * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True).clamp(min=1)
