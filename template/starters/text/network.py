"""The network. heldout fills in the constructor's arguments that describe the data.

The others are keys of the recipe, as in `--model.width=64`.
"""

from torch import Tensor, nn


class Network(nn.Module):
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
