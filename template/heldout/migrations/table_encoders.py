"""The table encoders of releases 0.1.0 and 0.2.0, so that their runs predict as they did."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
from torch import Tensor

from heldout.data.encode.table import TableEncoder
from heldout.data.encode.unfamiliar import LEVELS, Profile
from heldout.data.read.names import spelling

CLIP = 6  # standard deviations, at which release 0.1.0 cut a number off


class TableEncoderV2(TableEncoder):
    """Version 2 matched an unseen category by `spelling` alone, so that `True` was not `yes`."""

    version = 2

    def _finder(self, name: str) -> Callable[[str], int | None]:
        places = list(enumerate(self.categories[name]))
        loose = {spelling(value): place for place, value in reversed(places) if value}
        return lambda cell: loose.get(spelling(cell))


class TableEncoderV1(TableEncoder):
    """Version 1 matched categories exactly, and clamped every number to the training range."""

    version = 1

    @property
    def arguments(self) -> dict[str, Any]:
        return {"input_shape": (self.width,)}

    def _finder(self, name: str) -> Callable[[str], int | None]:
        return lambda cell: None

    def _is_held(self, name: str) -> bool:
        return True

    def _without_outliers(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        low, _, high, *_ = self._landmarks
        return numbers.clamp(low, high).nan_to_num_(0.0), numbers.isnan()

    def _centred(self, numbers: Tensor) -> Tensor:
        return super()._centred(numbers).clamp_(-CLIP, CLIP)


def earlier_encoder(state: dict[str, Any]) -> TableEncoder:
    """The encoder of a state whose version is 1, 2 or 3. Those called a bin a ramp."""
    absent: dict[str, Any] = {"words": {}, "rare": {}, "time": None, "rows": 1000, "balance": 1.0}
    values = absent | state | {key.replace("ramp_", "bin_"): state[key] for key in state}
    values["profiles"] = state.get("profiles") or _profiles_from(state)
    kind = {1: TableEncoderV1, 2: TableEncoderV2, 3: TableEncoder}[state.get("version", 1)]
    return kind(**{field.name: values[field.name] for field in fields(TableEncoder)})


def _profiles_from(state: dict[str, Any]) -> dict[str, Profile]:
    """The columns' profiles, which were not stored, roughly from their ranges and shares."""
    rows = state.get("rows", 1000)
    names = [*(name for name, _ in state["numbers"]), *state["categories"]]
    # Release 0.1.0 did not count empty cells, so there only a nearly empty column is a change.
    empty = state.get("empty") or dict.fromkeys(names, 0.8)
    found: dict[str, Profile] = {name: {"rows": rows, "empty": empty[name]} for name in names}

    for place, (name, date_part) in enumerate(state["numbers"]):
        if date_part or name == state.get("time"):
            continue
        low, median, high = (float(state[key][place]) for key in ("low", "median", "high"))
        levels, values = [0, 0.5, 1], [low, median, high]
        if state.get("usual") is not None:
            levels = [0, 0.05, 0.5, 0.95, 1]
            values = sorted([*values, *state["usual"][:2, place].tolist()])
        # Each stored value stands for its neighbours, so that a column of 0 and 1 keeps two values.
        nearest = np.abs(LEVELS[:, None] - np.array(levels)).argmin(1)
        quantiles = np.array(values)[nearest].tolist()
        found[name] |= {"quantiles": quantiles, "nonzero": [q for q in quantiles if q]}

    shares = state["shares"].tolist()
    for name, values in state["categories"].items():
        own, shares = shares[: len(values)], shares[len(values) + 1 :]
        pairs = list(zip(values, own, strict=True))
        filled = 1 - sum(share for value, share in pairs if value is None)
        if name not in state.get("words", {}):
            found[name]["shares"] = {v: share / filled for v, share in pairs if v is not None}
    return found
