"""The built-in dense network."""

import math

from torch import Tensor, nn


class MLP(nn.Module):
    """`depth` hidden layers over the flattened input. With none, it is a linear model."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        outputs: int,
        width: int = 256,
        depth: int = 2,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        size = math.prod(input_shape)
        for _ in range(depth):
            layers += [nn.Linear(size, width), nn.ReLU(), nn.Dropout(dropout)]
            size = width
        self.layers = nn.Sequential(*layers, nn.Linear(size, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x.flatten(1))
