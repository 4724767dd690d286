"""The network. heldout fills in the constructor's arguments that describe the data.

The others are keys of the recipe, as in `--model.width=64`.
"""

from torch import Tensor, nn


class Network(nn.Module):
    def __init__(
        self, input_shape: tuple[int, int, int], outputs: int, width: int = 32, dropout: float = 0.2
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            block(input_shape[0], width, stride=1),
            block(width, 2 * width, stride=2),
            block(2 * width, 4 * width, stride=2),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(4 * width * 2 * 2, outputs),
        )

    def forward(self, images: Tensor) -> Tensor:
        """From standardized images, (batch, channels, height, width), to logits."""
        return self.layers(images)


def block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )
