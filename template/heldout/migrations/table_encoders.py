"""The table encoders of releases 0.1.0 and 0.2.0, so that their runs predict as they did."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from torch import Tensor

from heldout.data.encode.table import TableEncoder
from heldout.data.read.names import spelling
from heldout.migrations.profiles import profiles_from

CLIP = 6  # standard deviations, at which release 0.1.0 cut a number off


class TableEncoderV2(TableEncoder):
    """It knew an unseen category by `spelling` alone, so that `True` was not `yes`."""

    version = 2

    def _finder(self, name: str) -> Callable[[str], int | None]:
        places = list(enumerate(self.categories[name]))
        loose = {spelling(value): place for place, value in reversed(places) if value}
        return lambda cell: loose.get(spelling(cell))


class TableEncoderV1(TableEncoder):
    """It matched categories exactly, and held every number within the training range."""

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
    values["profiles"] = state.get("profiles") or profiles_from(state)
    kind = {1: TableEncoderV1, 2: TableEncoderV2, 3: TableEncoder}[state.get("version", 1)]
    return kind(**{field.name: values[field.name] for field in fields(TableEncoder)})
