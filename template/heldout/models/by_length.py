"""A padded batch, passed through a network in parts of similar length.

A few long rows cause most of a batch's padding. Sorting within the batch saves that work, and
unlike batches that are drawn by length, it changes no gradient.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

# One more pass through a transformer costs about as much as this many tokens. A CPU reads all the
# weights again. A GPU must be given this much at once to be kept busy.
CPU_PASS_TOKENS, GPU_PASS_TOKENS = 100, 2000


def in_parts(function: Callable[[Tensor], Tensor], batch: Tensor, lengths: Tensor) -> Tensor:
    """`function(batch)`, where rows are independent and padded on the right of the last axis."""
    lengths, order = lengths.sort(stable=True)
    rising = lengths.cpu().numpy()
    pass_tokens = CPU_PASS_TOKENS if batch.is_cpu else GPU_PASS_TOKENS
    edges = [0, *_cuts(rising, 0, len(batch), pass_tokens), len(batch)]
    parts = [
        function(batch[order[start:end], ..., : rising[end - 1]]) for start, end in pairwise(edges)
    ]
    return torch.cat(parts)[order.argsort()]


def _cuts(lengths: np.ndarray, start: int, end: int, pass_tokens: int) -> list[int]:
    """Where to cut rising lengths into parts, for as long as a cut saves more than it costs."""
    saved = np.arange(1, end - start + 1) * (lengths[end - 1] - lengths[start:end])
    if saved.max() <= pass_tokens:
        return []
    cut = start + int(saved.argmax()) + 1
    return [*_cuts(lengths, start, cut, pass_tokens), cut, *_cuts(lengths, cut, end, pass_tokens)]
