"""The built-in dense network."""

import math

import torch
from torch import Tensor, nn


class InputGain(nn.Module):
    """A factor on each input, which lets the network turn a useless column off in a few steps.

    Adam moves every parameter at about the same rate. Stored at a tenth of their size, the
    factors move ten times as fast as the weights, and settle before those have fitted the noise.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.full((size,), 0.03))

    def forward(self, x: Tensor) -> Tensor:
        return x * (10 * self.gain)


class MLP(nn.Module):
    """`depth` hidden layers over the flattened input. With none, it is a plain linear model."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        outputs: int,
        width: int = 128,
        depth: int = 2,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        if width < 1 or depth < 0:
            raise ValueError(f"width must be 1 or more and depth 0 or more: {width=}, {depth=}")
        size = math.prod(input_shape)
        layers: list[nn.Module] = [InputGain(size)] if depth else []
        for _ in range(depth):
            layers += [nn.Linear(size, width), nn.ReLU(), nn.Dropout(dropout)]
            size = width
        self.layers = nn.Sequential(*layers, nn.Linear(size, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x.flatten(1))
