"""Whether a weight decay that reaches the gains of normalization layers does shrink them."""

import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from heldout_callbacks.catalogue import finding
from heldout_callbacks.decay.optimizers import Known, how_to_regroup
from heldout_callbacks.findings import Finding
from heldout_callbacks.observe.tensors import is_trainable, sample_of

# Gradients alone move gains by several percent in a short run. So a gain must have lost this
# much, and the decay alone must be enough to account for it.
SHRINKAGE = 0.1


class Gains:
    """The decayed gains of some parameter groups, from the optimizer step `steps` on."""

    def __init__(self, groups: list[dict[str, Any]], known: Known, steps: int) -> None:
        self._steps = steps
        self._groups = []
        for group in groups:
            entries = (known[id(p)] for p in group["params"] if id(p) in known and is_trainable(p))
            gains = [entry for entry in entries if entry.role == "gain"]
            if gains and group.get("weight_decay"):
                self._groups.append((group, [(gain, _size(gain.parameter)) for gain in gains]))
        self._pulls = [0.0] * len(self._groups)  # rate × decay, summed over the steps

    def add(self, steps: int) -> None:
        """Add the decay applied since the last call. `steps` is the run's total of steps so far."""
        for number, (group, _) in enumerate(self._groups):
            # Under SGD the decay goes through the momentum, which multiplies it.
            rate = float(group.get("lr") or 0) / (1 - min(group.get("momentum") or 0, 0.99))
            self._pulls[number] += (steps - self._steps) * rate * float(group["weight_decay"])
        self._steps = steps

    def judge(self, model: nn.Module) -> Iterator[Finding]:
        for number, (group, gains) in enumerate(self._groups):
            if 1 - math.exp(-self._pulls[number]) < SHRINKAGE:
                continue
            decay = float(group["weight_decay"])
            for gain, size in gains:
                lost = 1 - _size(gain.parameter) / size if size else 0
                if lost >= SHRINKAGE:
                    message = f"under a weight decay of {decay:g}, a gain has shrunk by {lost:.0%}."
                    fix = how_to_regroup(model, decay)
                    yield finding("exempt-decayed", "warning", gain.name, message, fix)
                    gains.clear()  # one is enough, and measuring costs time in every epoch
                    break


def _size(parameter: nn.Parameter) -> float:
    return float(sample_of(parameter).float().abs().mean().nan_to_num())
