"""A table's rows as one float tensor, by rules fitted on training rows alone.

In order, a row becomes:
- each number, standardized and held within its training range. A missing one is the median;
- ramps, which each rise from 0 to 1 over one stretch of one number. They let a dense layer bend
  at a threshold, as a tree does (Gorishniy et al. 2022, piecewise-linear encoding);
- a flag for each number that was ever missing in training;
- one-hot categories. A rare or unseen one is the training mix of the others, and a flag.
A date counts as several numbers: the time itself, the month, day, weekday and hour.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from heldout.config.data import DataSettings
from heldout.data.encoders.base import Encoder
from heldout.data.encoders.ordinal import coded
from heldout.data.io.storage import MB, allocate, slices
from heldout.data.rows import Rows
from heldout.errors import UserError
from heldout_callbacks import Finding

MAX_RAMPS, ALL_RAMPS = 32, 512  # for one number, and for all together
MAX_CATEGORIES, ALL_CATEGORIES = 1024, 4096
CLIP = 6.0  # standard deviations
_DATE_PARTS = {
    "time": lambda dates: dates.cast(pa.int64()),
    "month": pc.month,
    "day": pc.day,
    "weekday": pc.day_of_week,
    "hour": pc.hour,
}


@dataclass(frozen=True)
class TableEncoder(Encoder):
    columnar = True

    numbers: list[tuple[str, str]]  # a column, and which part of it if it holds dates
    median: Tensor  # these five in float64, and in the column's units
    mean: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    ramp_of: Tensor  # the number that each ramp reads
    ramp_start: Tensor  # in standard deviations from the median
    ramp_slope: Tensor
    ramp_mean: Tensor
    flagged: Tensor
    categories: dict[str, list[str | None]]
    shares: Tensor  # of the training rows, for each place of each column's one-hot
    crowded: list[str]  # columns with more recurring categories than there are places
    memory_mb: float

    @classmethod
    def usual_target(cls, table: pa.Table) -> None:
        return None

    @classmethod
    def select(
        cls, table: pa.Table, candidates: list[str], settings: DataSettings
    ) -> tuple[pa.Table, list[str]]:
        if not candidates:
            raise UserError("no column is left to learn from.\n  Check data.target and data.drop.")
        return table, candidates

    @classmethod
    def fit(cls, rows: Rows, train: np.ndarray, settings: DataSettings) -> Self:
        table = rows.table
        texts = [name for name in rows.features if pa.types.is_string(table[name].type)]
        numbers = [
            (name, part)
            for name in rows.features
            if not pa.types.is_string(table[name].type)
            for part in (_DATE_PARTS if pa.types.is_timestamp(table[name].type) else [""])
        ]
        ramps = int(min(MAX_RAMPS, len(train) ** 0.5 / 4, ALL_RAMPS / max(1, len(numbers))))
        statistics, flagged, found = [], [], []
        for place, (name, part) in enumerate(numbers):
            values = _values(table[name], part)[train]
            present = np.sort(values[~np.isnan(values)])
            statistics.append(_statistics(present))
            median, _, scale, _, _ = statistics[-1]
            flagged.append(0 < len(present) < len(values))
            found += [(place, *ramp) for ramp in _ramps((present - median) / scale, ramps)]
        medians, means, scales, lows, highs = torch.from_numpy(np.reshape(statistics, (-1, 5))).T
        places, starts, slopes, levels = torch.tensor(found, dtype=torch.float32).reshape(-1, 4).T
        chosen = np.zeros(len(table), bool)
        chosen[train] = True
        limit = min(MAX_CATEGORIES, max(16, ALL_CATEGORIES // max(1, len(texts))))
        common = {name: _common(table[name].filter(chosen), limit + 1) for name in texts}
        counts = [n for column in common.values() for n in [*[*column.values()][:limit], 0]]
        return cls(
            numbers=numbers,
            median=medians,
            mean=means,
            scale=scales,
            low=lows,
            high=highs,
            ramp_of=places.long(),
            ramp_start=starts.contiguous(),
            ramp_slope=slopes.contiguous(),
            ramp_mean=levels.contiguous(),
            flagged=torch.tensor(np.flatnonzero(flagged)),
            categories={name: [*values][:limit] for name, values in common.items()},
            shares=torch.tensor(counts, dtype=torch.float32) / len(train),
            crowded=[name for name, values in common.items() if len(values) > limit],
            memory_mb=settings.memory_mb,
        )

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device | str = "cpu") -> Self:
        moved: Any = {k: v.to(device) if torch.is_tensor(v) else v for k, v in state.items()}
        return cls(**moved)

    def state(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def findings(self, rows: Rows, train: np.ndarray) -> list[Finding]:
        message = "only its {:,} commonest categories are told apart. The others count as one."
        fix = "add a coarser column, or name it as data.group if new rows will have new values"
        return [
            Finding("many-categories", "data", "note", name, message.format(len(values)), fix)
            for name, values in self.categories.items()
            if name in self.crowded
        ]

    @property
    def width(self) -> int:
        return len(self.numbers) + len(self.ramp_of) + len(self.flagged) + len(self.shares)

    @property
    def arguments(self) -> dict[str, Any]:
        return {"input_shape": (self.width,)}

    @property
    def scoring_batch(self) -> int:
        return int(np.clip(2**22 // self.width, 256, 4096))

    def describe(self, rows: Rows, index: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return coded(rows.table, rows.features, index), rows.features

    def embed(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        return coded(rows.table, rows.features[:: 1 + len(rows.features) // 256], index)

    def inputs(self, rows: Rows, index: np.ndarray) -> "TableInputs":
        """Whole if that fits. Else a value for each column, to be expanded a batch at a time."""
        whole = len(index) * self.width * 4 <= self.memory_mb * MB
        width = self.width if whole else len(self.numbers) + len(self.categories)
        values = torch.from_numpy(allocate((len(index), width), np.float32, self.memory_mb))
        for positions, compact in self._compact(rows, index):
            for place, piece in zip(positions.split(4096), compact.split(4096), strict=True):
                values[place] = self.expand(piece) if whole else piece
        return TableInputs(values, None if whole else self, values.nbytes <= self.memory_mb * MB)

    def _compact(self, rows: Rows, index: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        order = np.argsort(index, kind="stable")
        ordered = index[order]
        known = {name: pa.array(values, pa.string()) for name, values in self.categories.items()}
        statistics = torch.stack([self.median, self.scale, self.low, self.high], 1).tolist()
        for start, piece in slices(rows.table.select(rows.features)):
            first, last = np.searchsorted(ordered, [start, start + len(piece)])
            if first == last:
                continue
            wanted = ordered[first:last] - start
            compact = np.empty((len(self.numbers) + len(known), len(wanted)), np.float32)
            # Measured from the median, values keep their digits in float32 even beside an outlier.
            for place, (name, part) in enumerate(self.numbers):
                median, scale, low, high = statistics[place]
                compact[place] = (
                    _values(piece[name], part)[wanted].clip(low, high) - median
                ) / scale
            for place, (name, values) in enumerate(known.items(), len(self.numbers)):
                codes = pc.index_in(piece[name], values).fill_null(len(values))
                compact[place] = codes.to_numpy()[wanted]
            yield torch.from_numpy(order[first:last]), torch.from_numpy(compact).T

    def expand(self, compact: Tensor) -> Tensor:
        numbers, codes = compact[:, : len(self.numbers)], compact[:, len(self.numbers) :].long()
        flags = numbers[:, self.flagged].isnan()
        numbers = numbers.nan_to_num(0.0)
        standard = (numbers + ((self.median - self.mean) / self.scale).float()).clamp_(-CLIP, CLIP)
        ramps = numbers.index_select(1, self.ramp_of).sub_(self.ramp_start).mul_(self.ramp_slope)
        sizes, starts, column_of = self._places
        hot = (codes == sizes - 1).float().index_select(1, column_of).mul_(self.shares)
        hot.scatter_(1, starts + codes, 1.0)
        return torch.cat([standard, ramps.clamp_(0, 1).sub_(self.ramp_mean), flags, hot], 1)

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor, Tensor]:
        """The size and start of each column's one-hot, and the column that each place is of."""
        sizes = self.flagged.new_tensor([len(values) + 1 for values in self.categories.values()])
        return sizes, sizes.cumsum(0) - sizes, torch.repeat_interleave(sizes)


@dataclass(frozen=True)
class TableInputs:
    values: Tensor
    encoder: TableEncoder | None  # set if the values are still to be expanded
    resident: bool

    def __len__(self) -> int:
        return len(self.values)

    def take(self, positions: Tensor) -> Tensor:
        taken = self.values.index_select(0, positions.to(self.values.device, non_blocking=True))
        return self.encoder.expand(taken) if self.encoder else taken

    def to(self, device: torch.device) -> Self:
        if not self.resident or device.type == "cpu":
            return self
        if device.type == "cuda" and self.values.nbytes > torch.cuda.mem_get_info(device)[0] / 4:
            return self
        if self.encoder and device.type == "mps":  # which has no float64
            return self
        encoder = self.encoder and TableEncoder.from_state(self.encoder.state(), device)
        return replace(self, values=self.values.to(device), encoder=encoder)


def _values(column: pa.ChunkedArray, part: str) -> np.ndarray:
    """With NaN where a value is missing."""
    return (_DATE_PARTS[part](column).cast(pa.float64(), safe=False) if part else column).to_numpy()


def _statistics(ordered: np.ndarray) -> tuple[float, float, float, float, float]:
    """The median, mean, standard deviation, lowest and highest of these sorted values."""
    if not len(ordered) or ordered[0] == ordered[-1]:
        constant = ordered[0] if len(ordered) else 0.0
        return constant, constant, 1.0, constant, constant
    return np.median(ordered), ordered.mean(), ordered.std(), ordered[0], ordered[-1]


def _ramps(ordered: np.ndarray, count: int) -> list[tuple[float, float, float]]:
    """The start, slope and mean of each ramp over these sorted values."""
    if count < 2 or not len(ordered):
        return []
    firsts = np.flatnonzero(np.diff(ordered, prepend=-np.inf))
    # Under plain quantiles, one very common value (as 0 often is) would use up most of the knots.
    mass = np.cumsum(np.sqrt(np.diff(firsts, append=len(ordered))))
    places = np.searchsorted(mass, np.linspace(0, mass[-1], count + 1)).clip(0, len(firsts) - 1)
    knots = np.unique(ordered[firsts[places]].astype(np.float32))
    if len(knots) < 3:
        return []
    starts, slopes = knots[:-1], 1 / np.maximum(np.diff(knots), 1e-30)
    sample = ordered[:: max(1, len(ordered) // 1000), None]
    means = ((sample - starts) * slopes).clip(0, 1).mean(0)
    return list(zip(starts.tolist(), slopes.tolist(), means.tolist(), strict=True))


def _common(column: pa.ChunkedArray, limit: int) -> dict[str | None, int]:
    """The commonest values, counted. Those seen once show the network what unseen ones are like."""
    counts = pa.Table.from_struct_array(pc.value_counts(column))
    counts = counts.filter(pc.greater(counts["counts"], 1))
    ranked = counts.sort_by([("counts", "descending"), ("values", "ascending")])
    return {row["values"]: row["counts"] for row in ranked[:limit].to_pylist()}
