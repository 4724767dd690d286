"""The outputs of a whole split, gathered a batch at a time."""

import torch
from torch import Tensor


class Collected:
    def __init__(self) -> None:
        self.parts: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        # Copied, since CUDA graphs write the next batch's outputs over these. And merged as they
        # come: each small tensor that stays would pin a freed batch of inputs in the heap.
        parts = self.parts
        parts.append(rows.detach().clone())
        while len(parts) > 1 and len(parts[-1]) >= len(parts[-2]):
            parts[-2:] = [torch.cat(parts[-2:])]

    def take(self) -> Tensor:
        """Return all the rows in order, and forget them."""
        parts, self.parts = self.parts, []
        return torch.cat(parts)
