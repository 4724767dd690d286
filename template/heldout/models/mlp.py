"""The built-in dense network."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

# Adam moves every parameter by about the learning rate a step. These few have further to go than
# the hidden layers' weights, so they move this many times as fast.
FAST = 10.0
INITIAL_GAIN = 0.3  # inputs start scaled down, and training scales up those that help
UNLIMITED = 1e30  # a bound that clamps nothing


class InputGain(nn.Module):
    """A factor on each input, which lets the network turn a useless column off in a few steps.

    Stored at a fraction of their size, the factors move faster than the weights, and settle
    before those have fitted the noise.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.full((size,), INITIAL_GAIN / FAST))

    def forward(self, x: Tensor) -> Tensor:
        return x * (FAST * self.gain)


class FastDropout(nn.Dropout):
    """Dropout that is quicker on a CPU, where torch's own takes twice as long to draw its mask."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu and 0 < self.p < 1):
            return super().forward(input)
        return input * torch.rand(input.shape).ge_(self.p).div_(1 - self.p).to(input.dtype)


class Shortcut(nn.Linear):
    """A linear model of a table's inputs other than its binned ones. It starts from zero.

    At the hidden layers' learning rate, it would stop far short of the least-squares fit.
    """

    lr_multiplier = FAST

    def __init__(self, size: int, outputs: int, bins: Sequence[int], bias: bool = True) -> None:
        self.start, self.stop = bins
        super().__init__(size - (self.stop - self.start), outputs, bias)
        nn.init.zeros_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(torch.cat([input[:, : self.start], input[:, self.stop :]], 1))


class MLP(nn.Module):
    """Hidden layers over the flattened input, and for a table a linear model beside them.

    Args:
        input_shape: One row's shape. heldout fills in all but `width`, `depth` and `dropout`.
        width: The units in each hidden layer.
        depth: The number of hidden layers. With 0, this is linear or logistic regression.
        dropout: The share of hidden units that are dropped in training.
        outputs: The number of logits.
        bin_range: Where a table's piecewise-linear inputs start and stop.
        hidden_lr_factor: Multiplies the hidden layers' learning rate. It is below 1 where a class
            has so few rows that they would memorize those before the linear model is fitted.
        limits: The lower and upper bounds that a table's numbers are clamped to, if `depth` > 0.
        initial_bias: The logits of the base rates, which training starts from.

    Example:
        heldout train table --data.source=houses.csv --data.target=price --model.depth=0
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        outputs: int,
        width: int = 128,
        depth: int = 2,
        dropout: float = 0.1,
        bin_range: Sequence[int] | None = None,
        hidden_lr_factor: float = 1.0,
        limits: Sequence[Sequence[float]] | None = None,
        initial_bias: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if width < 1 or depth < 0:
            raise ValueError(f"width must be 1 or more and depth 0 or more: {width=}, {depth=}")
        size = inputs = math.prod(input_shape)
        # Without a table's bins, this is a plain stack of layers with torch's own dropout.
        drop = FastDropout if bin_range else nn.Dropout
        layers: list[nn.Module] = []
        if depth:
            layers.append(InputGain(size))
        for _ in range(depth):
            layers += [nn.Linear(size, width), nn.ReLU(), drop(dropout)]
            size = width
        last: nn.Linear
        if bin_range and not depth:
            last = Shortcut(size, outputs, bin_range)
        else:
            last = nn.Linear(size, outputs)
        self.layers = nn.Sequential(*layers, last)
        self.shortcut = None
        if bin_range and depth:
            self.shortcut = Shortcut(inputs, outputs, bin_range, bias=False)
        if depth and hidden_lr_factor < 1:
            for layer in [*layers[1:], last]:
                vars(layer)["lr_multiplier"] = hidden_lr_factor
        self.limits: Tensor | None
        self.register_buffer("limits", None, persistent=False)
        if limits and depth:
            self.limits = torch.tensor([[-UNLIMITED], [UNLIMITED]]).repeat(1, inputs)
            self.limits[:, : len(limits[0])] = torch.tensor(limits)
        if initial_bias is not None:
            last.bias.data.copy_(torch.as_tensor(initial_bias))

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.layers
        x = x if self.limits is None else x.clamp(*self.limits)
        x = gained = first(x.flatten(1))
        for layer in rest:
            x = layer(x)
        return x if self.shortcut is None else x + self.shortcut(gained)
