"""The outputs of a whole split, gathered a batch at a time."""

import torch
from torch import Tensor


class Collected:
    def __init__(self) -> None:
        self.parts: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        # The rows are copied, since CUDA graphs overwrite them with the next batch's. Parts are
        # merged as they come, since many small live tensors would fragment the heap.
        parts = self.parts
        parts.append(rows.detach().clone())
        while len(parts) > 1 and len(parts[-1]) >= len(parts[-2]):
            parts[-2:] = [torch.cat(parts[-2:])]

    def take(self) -> Tensor:
        """Return all the rows in order, and forget them."""
        parts, self.parts = self.parts, []
        return torch.cat(parts)
