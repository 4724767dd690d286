"""Whether BatchNorm's running statistics describe the batches that the layer trains on."""

from typing import Any

import torch
from torch import Tensor

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding

FAR = 1.0  # standard deviations: a batch of a few dozen rows lies well within this of the whole
KERAS_MOMENTUM = 0.9  # Keras weighs the old value, so its usual settings begin here
SETTLED = 300  # steps; before that, the statistics of a healthy run still lag behind its weights
WORSE, NEAR_ZERO = 1.5, 0.1  # one batch's loss varies less, except for a cross-entropy near 0


def is_far_worse(evaluation: dict[str, float], training: dict[str, float]) -> bool:
    """Whether any loss that both phases computed is much higher in evaluation."""
    return any(
        evaluation[name] > WORSE * loss + (NEAR_ZERO if "entropy" in name or "nll" in name else 0)
        for name, loss in training.items()
        if name in evaluation
    )


def judge_statistics(
    name: str, layer: Any, calls: list[Tensor], steps: int, worse: bool
) -> Finding | None:
    """Compare a layer's running statistics with those of the batches that it trained on.

    Each of `calls` stacks a batch's mean and variance, then the running mean and variance. `worse`
    says that the loss is far higher in evaluation than in training.
    """
    offset = float(torch.stack([_distance(call[:2], call[2:], layer.eps) for call in calls]).mean())
    scatter = max(float(_distance(call[:2], calls[0][:2], layer.eps)) for call in calls)
    momentum, updates = layer.momentum, max(steps, int(layer.num_batches_tracked))
    # What is left of the initial 0 and 1. The default momentum loses them soon enough.
    initial = (1 - momentum) ** updates if momentum is not None and momentum < 0.05 else 0.0
    what = f"lie {offset:.1f} standard deviations from its training batches'"
    if KERAS_MOMENTUM <= (momentum or 0) < 1:
        sure, what = True, "are those of the last batch alone"
        fix = f"momentum weighs the new batch, unlike in Keras: try {1 - momentum:.2g}"
    elif initial > 0.5 and (offset > FAR or momentum == 0):
        sure = worse or initial > 0.95
        fix = f"raise momentum={momentum:g}: {updates} updates have hardly moved them"
    elif offset > FAR and scatter > FAR:
        sure = worse
        fix = "mix the rows of each batch, or give each source of rows its own layer"
    elif offset > FAR:
        sure = worse and steps >= SETTLED
        fix = "recompute them with torch.optim.swa_utils.update_bn, or let the rate decay"
    else:
        return None
    message = f"its running statistics {what}, so evaluation differs from what was trained."
    return finding("batchnorm-stale", "warning" if sure else "note", name, message, fix)


def _distance(ours: Tensor, theirs: Tensor, eps: float) -> Tensor:
    """How far a typical channel's output moves, in standard deviations, under other statistics."""
    deviation = (theirs[1] + eps).sqrt()
    stretch = ((ours[1] + eps).sqrt() / deviation).log()
    return torch.hypot((ours[0] - theirs[0]) / deviation, stretch).median()
