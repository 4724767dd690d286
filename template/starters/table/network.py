"""The network. heldout fills in the constructor's arguments that describe the data.

The others are keys of the recipe, as in `--model.width=64`.
"""

from torch import Tensor, nn


class Network(nn.Module):
    def __init__(
        self, input_shape: tuple[int], outputs: int, width: int = 256, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(input_shape[0], width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, outputs),
        )

    def forward(self, rows: Tensor) -> Tensor:
        """From encoded rows, (batch, features), to logits, (batch, outputs)."""
        return self.layers(rows)
