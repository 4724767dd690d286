"""A pretrained Hugging Face image backbone, with a linear head on its pooled features."""

from typing import Any

import torch

from heldout.errors import UserError
from heldout.models.pretrained import Pretrained


class PretrainedImages(Pretrained):
    """A convolutional network or vision transformer. Its head is fitted before fine-tuning.

    Args:
        input_shape: An image's channels, height and width.
        outputs: The number of logits.
        pretrained: A Hub id or a `save_pretrained` folder.
        dropout: The dropout rate before the head.
        config: Given when a run is loaded: the weights then come from its checkpoint.

    Example:
        heldout train images --data.source=photos/ --data.pretrained=facebook/dinov2-small
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        outputs: int,
        pretrained: str | None,
        dropout: float = 0.0,
        config: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(pretrained, config)
        self.encoder.eval()
        try:
            with torch.enable_grad():
                example = self.features(torch.zeros(1, *input_shape))
                total = example.sum()
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(
                f"{pretrained} cannot take images of shape {tuple(input_shape)}: "
                f"{str(error).splitlines()[0]}\n"
                "  Choose an image backbone, and leave data.image_size unset."
            ) from None
        # DDP refuses parameters with no gradient, such as a pooler's or a mask token.
        weights = [weight for weight in self.encoder.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(total, weights, allow_unused=True)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.requires_grad_(gradient is not None)
        self.add_head(example.shape[1], outputs, dropout)

    def features(self, inputs: torch.Tensor) -> torch.Tensor:
        states = self.encoder(pixel_values=inputs).last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        return torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)  # the class token, the patches
