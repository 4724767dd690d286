"""The network. heldout fills in the constructor's arguments that describe the data.

The others are keys of the recipe, as in `--model.width=64`.
"""

from torch import Tensor, nn


class Network(nn.Module):
{%- if cookiecutter.task == "table" %}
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
{%- elif cookiecutter.task == "images" %}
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
{%- else %}
    def __init__(
        self, vocabulary: int, pad_id: int, outputs: int, width: int = 128, dropout: float = 0.3
    ) -> None:
        super().__init__()
        self.pad_id = pad_id
        self.words = nn.Embedding(vocabulary, width, padding_idx=pad_id)
        self.phrases = nn.Conv1d(width, width, 3, padding=1)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, outputs)

    def forward(self, ids: Tensor) -> Tensor:
        """From token ids, (batch, longest text in the batch), to logits, (batch, outputs)."""
        phrases = self.phrases(self.dropout(self.words(ids)).mT).relu()
        # Padding must count for nothing, or a text's score would depend on its batch.
        strongest = (phrases * (ids != self.pad_id)[:, None]).amax(dim=2)
        return self.head(self.dropout(strongest))
{%- endif %}
