"""What the pretrained networks with a new head share."""

import json
from typing import Any, Self

import torch
from torch import Tensor, nn

from heldout.data.transfer import sharded_like
from heldout.errors import UserError
from heldout.models import hub

# Adam moves each weight by about the learning rate, which is small for fine-tuning. Multiplying
# the new head's output lets it learn that much faster than the encoder, in one parameter group.
HEAD_GAIN = 10


class Pretrained(nn.Module):
    """A pretrained `encoder` and a linear head. A subclass gives `features`, and calls `add_head`.

    Args:
        pretrained: A Hub id or a `save_pretrained` folder.
        config: Given when a run is loaded: the weights then come from its checkpoint.
    """

    def __init__(self, pretrained: str | None, config: dict[str, Any] | None) -> None:
        super().__init__()
        if pretrained is None:
            raise UserError("this network needs an encoder.\n  Name one: --data.pretrained=ID")
        if config is None:
            self.encoder = hub.load("AutoModel", pretrained, dtype=torch.float32)
        else:
            transformers = hub.extra("transformers")
            settings = transformers.AutoConfig.for_model(**config)
            self.encoder = transformers.AutoModel.from_config(settings, trust_remote_code=False)
        if getattr(self.encoder.config, "is_encoder_decoder", False):
            raise UserError(f"{pretrained} also has a decoder.\n  Choose an encoder alone.")
        self.head_is_new = True

    def features(self, inputs: Tensor) -> Tensor:
        """One vector for each row."""
        raise NotImplementedError

    def add_head(self, width: int, outputs: int, dropout: float) -> None:
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(width, outputs)
        with torch.no_grad():
            self.head.weight /= HEAD_GAIN
            self.head.bias.zero_()
        self.train()  # Hugging Face loads in eval mode, and Lightning's `fit` would leave it so

    def forward(self, inputs: Tensor, features: bool = False) -> Tensor:
        pooled = self.features(inputs)
        return pooled if features else self.head(self.dropout(pooled)) * HEAD_GAIN

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but leave BatchNorm in eval mode, in which the head was fitted."""
        super().train(mode)
        for layer in self.encoder.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
        return self

    @torch.no_grad()
    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        for part in self.modules():
            if hasattr(part, "reshard"):  # FSDP would discard a change to a gathered weight
                part.reshard()  # type: ignore[operator]
        for own, value in ((self.head.weight, weight), (self.head.bias, bias)):
            own.copy_(sharded_like(own, value.to(own.device) / HEAD_GAIN))
        self.head_is_new = False

    def configure_callbacks(self) -> list[Any]:
        from heldout.models.head_first import HeadFirst  # predicting needs no Lightning

        return [HeadFirst()]

    def fitted_arguments(self) -> dict[str, Any]:
        return {"config": json.loads(self.encoder.config.to_json_string(use_diff=False))}

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self.head_is_new = False  # a run that resumes, or starts from another
        super()._load_from_state_dict(*arguments)
