"""Whether BatchNorm's running statistics describe the batches that the layer trains on."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from heldout_callbacks.findings import Finding, Severity
from heldout_callbacks.observe.batches import as_array

_CHANNELS = 64  # that are compared


@dataclass
class Statistics:
    """Each channel's mean and standard deviation: in a few training batches, and as stored."""

    layer: Any
    batches: list[np.ndarray] = field(default_factory=list)
    offsets: list[float] = field(default_factory=list)  # of each from the running statistics

    def add(self, x: Tensor) -> None:
        values = as_array(x.detach()[:256, :_CHANNELS].transpose(0, 1).flatten(1)[:, :16384])
        stored = (self.layer.running_mean[:_CHANNELS], self.layer.running_var[:_CHANNELS])
        batch, running = (
            np.stack([mean, np.sqrt(variance + self.layer.eps)])
            for mean, variance in ((values.mean(1), values.var(1)), map(as_array, stored))
        )
        self.batches.append(batch)
        self.offsets.append(_distance(batch, running))

    def judge(self, name: str, steps: int, worse: bool, settled: bool) -> Finding | None:
        """`worse`: the loss is far higher in evaluation. `settled`: the run is past its start."""
        momentum, offset = self.layer.momentum, np.median(self.offsets)
        scatter = np.median([_distance(batch, self.batches[-1]) for batch in self.batches])
        updates = max(steps, int(self.layer.num_batches_tracked))
        # What is left of the initial 0 and 1. Without a momentum, all batches count alike.
        initial = 0.0 if momentum is None or momentum >= 0.05 else (1 - momentum) ** updates
        what = f"lie {offset:.1f} standard deviations from its training batches'"
        if 0.9 <= (momentum or 0) < 1:
            sure, what = True, "are those of the last batch alone"
            fix = f"momentum weighs the new batch, unlike in Keras: try {1 - momentum:.2g}"
        elif initial > 0.5 and (offset > 1 or momentum == 0):
            sure = worse or initial > 0.95
            fix = f"raise momentum={momentum:g}: {updates} updates have hardly moved them"
        elif offset > 1 and scatter > 1:
            sure = worse
            fix = "mix the rows of each batch, or give each source of rows its own layer"
        elif offset > 1:  # they lag behind weights that move fast, which may yet mend itself
            sure = worse and settled
            fix = "recompute them with torch.optim.swa_utils.update_bn, or let the rate decay"
        else:
            return None
        message = f"its running statistics {what}, so evaluation differs from what was trained."
        severity: Severity = "warning" if sure else "note"
        return Finding("batchnorm-stale", "training", severity, name, message, fix)


def _distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """How far a typical channel's output moves, in standard deviations, under other statistics."""
    shift, stretch = (ours[0] - theirs[0]) / theirs[1], np.log(ours[1] / theirs[1])
    return float(np.median(np.hypot(shift, stretch)))
