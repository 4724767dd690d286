"""Whether BatchNorm's running statistics describe the batches that the layer trains on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from heldout_callbacks._internal.batches import as_array
from heldout_callbacks.findings import Finding, Severity


class Mismatch(NamedTuple):
    """Each channel's mean and standard deviation in one batch, and in the running statistics."""

    batch: np.ndarray
    running: np.ndarray


def mismatch(layer: nn.Module, x: Tensor) -> Mismatch | None:
    if not isinstance(layer, _BatchNorm) or layer.running_var is None or layer.running_mean is None:
        return None
    channels = as_array(x.detach()[:256, :64].transpose(0, 1).flatten(1)[:, :16384])
    running = [
        as_array(layer.running_mean[:64]),
        np.sqrt(as_array(layer.running_var[:64]) + layer.eps),
    ]
    return Mismatch(
        np.stack([channels.mean(1), np.sqrt(channels.var(1) + layer.eps)]), np.stack(running)
    )


def _distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """How far a typical channel's output moves, in standard deviations, under other statistics."""
    return float(
        np.median(np.hypot((ours[0] - theirs[0]) / theirs[1], np.log(ours[1] / theirs[1])))
    )


def stale_statistics(
    mismatches: dict[nn.Module, list[Mismatch]],
    names: dict[nn.Module, str],
    steps: int,
    worse: bool | None,
) -> Iterator[Finding]:
    """`worse` says whether the loss is far higher in evaluation than in training, if known."""
    for layer, seen in mismatches.items():
        if layer not in names:
            continue
        off = float(np.median([_distance(*one) for one in seen]))
        scatter = float(np.median([_distance(one.batch, seen[-1].batch) for one in seen[:-1]] or 0))
        momentum = layer.momentum
        updates = max(steps, int(layer.num_batches_tracked))  # type: ignore[arg-type]
        # What is left of the initial 0 and 1. Without a momentum, all batches count alike.
        initial = 0.0 if momentum is None else (1 - momentum) ** updates  # type: ignore[operator]
        severity: Severity = "warning" if worse else "note"
        message = (
            f"its running statistics lie {off:.1f} standard deviations from its training batches'"
        )
        if momentum is not None and 0.9 <= momentum < 1:  # type: ignore[operator]
            severity, message = (
                "warning",
                "its running statistics are those of the last batch alone",
            )
            fix = (
                f"momentum is the weight of the new batch, unlike in Keras: try {1 - momentum:.2g}"  # type: ignore[operator]
            )
        elif initial > 0.5 and momentum < 0.05 and (off > 1 or momentum == 0):
            severity = "warning" if worse or initial > 0.95 else "note"
            fix = f"raise momentum={momentum:g}: {updates} updates have hardly moved the statistics"
        elif off > 1 and scatter > 1:
            fix = (
                "mix the rows of each batch, use larger batches, or give each source its own layer"
            )
        elif off > 1:  # they lag behind weights that still move fast, which mends itself
            severity = severity if steps >= 300 else "note"
            fix = "recompute them with torch.optim.swa_utils.update_bn, or let the rate decay"
        else:
            continue
        message += ", so evaluation runs another function than the one that was trained."
        yield Finding("batchnorm-stale", "training", severity, names[layer], message, fix)
