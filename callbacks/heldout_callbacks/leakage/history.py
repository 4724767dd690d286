"""Which rows a model's weights were trained on and chosen by, across fits and checkpoints."""

import weakref
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from heldout_callbacks.leakage.recorder import Record
from heldout_callbacks.leakage.splits import Split
from heldout_callbacks.observe.tensors import sample_of_weights

STORED_ROWS = 2048  # per split in a checkpoint: 16 kB a field, and enough to find a 1% overlap


@dataclass
class History:
    """The splits that one fit trained and validated on."""

    train: Split | None = None
    vals: list[Split] = field(default_factory=list)
    selected: bool = False  # whether a monitor acted on validation
    weights: bytes = b""  # a sample of the weights when the fit ended
    stored: dict[str, Any] = field(default_factory=dict)  # the form that a checkpoint keeps

    def record(self, train: Split, vals: list[Split], selected: bool) -> None:
        """Take a fit's splits. A checkpoint gets some of their row hashes, and no values."""
        self.train, self.vals, self.selected = train, vals, selected
        splits = [train, *vals]
        sums = [int(values.sum()) for split in splits for values in split.record.hashes.values()]
        self.stored = {"format": 1, "id": str(sums), "sides": list(map(_stored, splits))}
        self.stored["selected"] = selected

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        train, *vals = map(_restored, stored["sides"])
        return cls(train, vals, stored.get("selected", True), stored=stored)


def _stored(split: Split) -> dict[str, Any]:
    hashes = {
        name: torch.from_numpy(values[:STORED_ROWS].view(np.int64).copy())
        for name, values in split.record.hashes.items()
    }
    return {"name": split.name, "total": split.record.total, "hashes": hashes}


def _restored(state: dict[str, Any]) -> Split:
    hashes = {k: v.cpu().numpy().view(np.uint64) for k, v in state["hashes"].items()}
    return Split(state["name"], Record(hashes, total=state["total"]))


class Histories:
    """The `History` of each module that one callback has seen fitted."""

    def __init__(self) -> None:
        self.of: weakref.WeakKeyDictionary[nn.Module, History] = weakref.WeakKeyDictionary()
        self._fits = 0
        self._only: History | None = None  # if there was one fit, a reloaded model came from it

    def begin(self, module: nn.Module, history: History, restored: History | None) -> Split | None:
        """Starts a fit, and returns what its weights were trained on before, if anything."""
        before = self.of.get(module)
        goes_on = restored or (before and before.weights == sample_of_weights(module) != b"")
        earlier = self.known(module, restored).train if goes_on else None
        self._fits += 1
        self.of[module] = history
        self._only = history if self._fits == 1 else None
        return earlier

    def known(self, module: nn.Module, restored: History | None) -> History:
        """The fullest account there is of where the module's weights come from."""
        if restored:
            seen = filter(None, [*self.of.values(), self._only])
            return next((h for h in seen if h.stored.get("id") == restored.stored["id"]), restored)
        own = self.of.get(module)
        if own and own.train and self._fits > 1 and own.weights != sample_of_weights(module):
            return History()  # they may have been loaded from any of the fits
        return own or self._only or History()
