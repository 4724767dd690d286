"""A small convolutional network for images of any size."""

import torch
from torch import nn

from heldout.errors import UserError

LARGEST_MAP = 48  # strided convolutions first bring the longer side down to this
GRID = 3  # the head sees up to 3 × 3 cells, so that it can still tell left from right
NORM_MOMENTUM = 0.25  # at the usual 0.1, BatchNorm lags for many epochs of a small data set


class CNN(nn.Module):
    """Stages of convolutions, each with twice the channels of the last and half its resolution.

    It takes images shaped (rows, channels, height, width), and returns (rows, outputs).

    Args:
        input_shape: An image's channels, height and width.
        outputs: The number of logits.
        width: The channels of the first stage.
        depth: The number of stages, of two convolutions each.
        dropout: The dropout rate before the final linear layer.
        mirror: In eval mode, average the outputs for an image and its mirror. Set by `data.flip`.
        pretrained: Must be None. heldout passes `data.pretrained` here, and the CNN raises an
            error so that the key is not silently ignored.

    Example:
        heldout train images --data.source=photos/ --model.width=64
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        outputs: int,
        width: int = 32,
        depth: int = 3,
        dropout: float = 0.2,
        mirror: bool = False,
        pretrained: str | None = None,
    ) -> None:
        super().__init__()
        if len(input_shape) != 3:
            raise UserError("the CNN needs images.\n  Use the recipe `images`.")
        if pretrained:
            raise UserError(
                "data.pretrained has no effect on the CNN, which is trained from scratch.\n"
                "  Use the recipe `images` without a model, or `backbone`."
            )
        self.mirror = mirror
        channels, *size = input_shape
        layers = []
        while max(size) > LARGEST_MAP:
            layers.append(_unit(channels, width, stride=2))
            channels, size = width, [(side + 1) // 2 for side in size]
        for stage in range(depth):
            wide = width * 2**stage
            pool = [2 if side >= 4 else 1 for side in size]
            layers += [_unit(channels, wide), _unit(wide, wide, pool=(pool[0], pool[1]))]
            channels, size = wide, [side // step for side, step in zip(size, pool, strict=True)]
        rows, columns = (min(side, GRID) for side in size)
        # Average the feature map down to the grid, with windows that overlap if it doesn't divide
        # evenly. Unlike adaptive pooling, this has a deterministic gradient on a GPU.
        stride = (size[0] // rows, size[1] // columns)
        window = (size[0] - (rows - 1) * stride[0], size[1] - (columns - 1) * stride[1])
        layers.append(nn.Identity() if window == (1, 1) else nn.AvgPool2d(window, stride))
        self.body = nn.Sequential(*layers)
        self.head = nn.Sequential(
            nn.Flatten(), nn.Dropout(dropout), nn.Linear(channels * rows * columns, outputs)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # channels_last is faster, and converting the input is enough, since convolutions keep its
        # layout. The weights must stay contiguous for FSDP. Apple GPUs are left out, because there
        # channels_last gives BatchNorm wrong gradients.
        x = x.contiguous() if x.is_mps else x.to(memory_format=torch.channels_last)
        outputs = self.head(self.body(x))
        if self.mirror and not self.training:
            return (outputs + self.head(self.body(x.flip(3)))) / 2
        return outputs


def _unit(inputs: int, outputs: int, stride: int = 1, pool: tuple[int, int] = (1, 1)) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
        # Pooling first leaves a quarter of the values to normalize.
        nn.Identity() if pool == (1, 1) else nn.MaxPool2d(pool),
        nn.BatchNorm2d(outputs, momentum=NORM_MOMENTUM),
        nn.ReLU(inplace=True),
    )
