"""The outputs of a whole split, gathered a batch at a time."""

import torch
from torch import Tensor


class Collected:
    def __init__(self) -> None:
        self.parts: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        # Merged as they come. Each small tensor that stays would pin a freed batch of inputs in
        # the heap, and memory would grow by the size of the whole split.
        parts = self.parts
        parts.append(rows)
        while len(parts) > 1 and len(parts[-1]) >= len(parts[-2]):
            parts[-2:] = [torch.cat(parts[-2:])]

    def take(self) -> Tensor:
        """All the rows in order, which leaves it empty."""
        parts, self.parts = self.parts, []
        return torch.cat(parts)
