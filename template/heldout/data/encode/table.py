"""A table's rows as one float tensor, by rules fitted on training rows alone.

In order, a row becomes:
- each number, standardized. A missing one or an outlier is the median;
- bins, which each rise from 0 to 1 over one stretch of one number. They let a dense layer bend
  at a threshold, as a tree does (Gorishniy et al. 2022, piecewise-linear encoding);
- a flag for each number that was ever missing or an outlier in training;
- one-hot categories. A rare or unseen one gets each category's training share, and a flag;
- TF-IDF weights, for each column of sentences or tags.
A date counts as several numbers: the time itself, the month, day, weekday and hour.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor

from heldout.config.data import DataSettings
from heldout.data.encode import scaling, unfamiliar
from heldout.data.encode.base import Encoder
from heldout.data.encode.categories import ROW_WORDS, fit_categories, vectorizer, word_ids
from heldout.data.encode.ordinal import coded
from heldout.data.read.dates import date_part
from heldout.data.read.names import Spellings
from heldout.data.read.rows import Rows
from heldout.data.read.storage import MB, SLICE_CELLS, allocate, slices
from heldout.data.transfer import send
from heldout.errors import UserError
from heldout_callbacks import Finding

HUGE = 1e30  # stands for infinity, and leaves float32 room for sums
EXPANDED_ROWS = 4096  # rows that are expanded from the compact form at a time
# Where one of two classes has under about 15% of the rows, the hidden layers' learning rate is cut,
# to no less than SLOWEST of it. It is not cut once rows * `balance` reaches AMPLE_ROWS.
AMPLE_ROWS, SLOWEST = 2000, 0.1


@dataclass(frozen=True)
class TableEncoder(Encoder):
    """The statistics, bins, categories and words of a table's training rows."""

    columnar = True
    keys = ("keep",)
    version: ClassVar[int] = 4

    numbers: list[tuple[str, str]]  # a column, and which part of it if it holds dates
    median: Tensor  # these five in float64, and in the column's units
    mean: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    bin_of: Tensor  # the number that each bin reads
    bin_start: Tensor  # in standard deviations from the median
    bin_slope: Tensor
    bin_mean: Tensor
    flagged: Tensor
    balance: float  # 4p(1 - p), where the target has two classes
    categories: dict[str, list[str | None]]
    rare: dict[str, list[str]]  # rare training values that must not be respelt as a category
    shares: Tensor  # the share of training rows at each position of the one-hots
    crowded: list[str]  # columns with more recurring categories than there are places
    words: dict[str, dict[str, float]]
    profiles: dict[str, unfamiliar.Profile]
    time: str | None
    rows: int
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
        chosen = np.zeros(len(rows.table), bool)
        chosen[train] = True
        return cls(
            **scaling.fit_numbers(rows, chosen, settings),
            **fit_categories(rows, chosen),
            profiles=unfamiliar.profiles(rows.table.select(rows.features), train, settings.time),
            time=settings.time,
            rows=len(train),
            memory_mb=settings.memory_mb,
        )

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device | str = "cpu") -> Any:
        moved: Any = {k: v.to(device) if torch.is_tensor(v) else v for k, v in state.items()}
        if moved.get("version") != TableEncoder.version:
            from heldout.migrations.table_encoders import earlier_encoder

            return earlier_encoder(moved)
        return cls(**{field.name: moved[field.name] for field in fields(cls)})

    def state(self) -> dict[str, Any]:
        return {"version": self.version, **super().state()}

    def findings(self, rows: Rows, train: np.ndarray) -> list[Finding]:
        found = []
        for name in self.crowded:
            count = len(self.categories[name])
            message = f"only its {count:,} commonest categories are told apart. The rest are one."
            fix = "add a coarser column, or name it as data.group if new rows will have new values"
            found.append(Finding("many-categories", "data", "note", name, message, fix))
        for name, words in self.words.items():
            message = f"{len(words):,} of its words are used."
            found.append(Finding("text-column", "data", "note", name, message, ""))
        return found

    def check_new(self, rows: Rows) -> list[Finding]:
        return unfamiliar.findings(self.profiles, rows.table)

    @cached_property
    def width(self) -> int:
        words = sum(map(len, self.words.values()))
        return len(self.numbers) + len(self.bin_of) + len(self.flagged) + len(self.shares) + words

    @property
    def arguments(self) -> dict[str, Any]:
        lr_factor = max(SLOWEST, 2 * self.balance, self.balance * self.rows / AMPLE_ROWS)
        return {
            "input_shape": (self.width,),
            "bin_range": (len(self.numbers), len(self.numbers) + len(self.bin_of)),
            "hidden_lr_factor": min(1.0, lr_factor),
            "limits": (self._limits - self._landmarks[1]).tolist(),
        }

    @property
    def scoring_batch(self) -> int:
        return int(np.clip(SLICE_CELLS // self.width, 256, EXPANDED_ROWS))

    def describe(self, rows: Rows, index: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return coded(rows.table, rows.features, index), rows.features

    def inputs(self, rows: Rows, index: np.ndarray) -> "TableInputs":
        """The encoded rows if they fit in memory, else a compact form, expanded batch by batch."""
        whole = len(index) * self.width * 4 <= self.memory_mb * MB
        width = len(self.numbers) + len(self.categories) + ROW_WORDS * len(self.words)
        shape = (len(index), self.width if whole else width)
        values = torch.from_numpy(allocate(shape, np.float32, self.memory_mb))
        for positions, compact in self._compact(rows, index):
            pieces = zip(positions.split(EXPANDED_ROWS), compact.split(EXPANDED_ROWS), strict=True)
            for place, piece in pieces:
                values[place] = self.expand(piece) if whole else piece
        return TableInputs(values, None if whole else self, values.nbytes <= self.memory_mb * MB)

    def _compact(self, rows: Rows, index: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield positions in `index`, and their compact form: numbers, category codes, word ids."""
        order = np.argsort(index, kind="stable")
        ordered = index[order]
        for start, piece in slices(rows.table.select(rows.features)):
            first, last = np.searchsorted(ordered, [start, start + len(piece)])
            if first == last:
                continue
            wanted = ordered[first:last] - start
            numbers = np.empty((len(self.numbers), len(wanted)))
            for values, (name, part) in zip(numbers, self.numbers, strict=True):
                values[:] = date_part(piece[name], part)[wanted]
            # Measured from the median, values keep their digits in float32.
            with np.errstate(over="ignore"):
                numbers = (numbers - self.median.numpy()[:, None]) / self.scale.numpy()[:, None]
            codes = [self._codes(name, piece[name])[wanted] for name in self.categories]
            ids = [word_ids(piece[n].take(wanted), v).T for n, v in self._vectorizers.items()]
            compact = np.vstack([numbers.clip(-HUGE, HUGE), *codes, *ids], dtype=np.float32)
            yield torch.from_numpy(order[first:last]), torch.from_numpy(compact).T

    def _codes(self, name: str, cells: pa.ChunkedArray) -> np.ndarray:
        """Each cell's place among the column's categories, or the place after them.

        Only a value that training never had is looked up in another spelling.
        """
        seen, find = self._known[name]
        other = len(self.categories[name])
        codes = pc.index_in(cells, seen)
        if codes.null_count and other:
            unseen = pc.unique(cells.filter(codes.is_null())).drop_null()
            found = pa.array(map(find, unseen.to_pylist()), pa.int32())
            codes = pc.coalesce(codes, found.take(pc.index_in(cells, unseen)))
        return np.minimum(codes.fill_null(other).to_numpy(), other)

    def expand(self, compact: Tensor) -> Tensor:
        """The network's input, from rows in the compact form."""
        widths = [len(self.numbers), len(self.categories), *[ROW_WORDS] * len(self.words)]
        numbers, codes, *ids = compact.split(widths, 1)
        numbers, is_replaced = self._without_outliers(numbers)
        sizes, starts, column_of = self._places
        hot = (codes == sizes - 1).float().index_select(1, column_of).mul_(self.shares)
        hot.scatter_(1, starts + codes.long(), 1.0)
        words = []
        for each, idf in zip(ids, self._idf, strict=True):
            weights = idf.new_zeros(len(each), len(idf)).scatter_(1, each.long(), idf[each.long()])
            words.append(F.normalize(weights)[:, 1:])
        flags = is_replaced[:, self.flagged]
        return torch.cat([self._centred(numbers), self._bins(numbers), flags, hot, *words], 1)

    def _without_outliers(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers with the median for each missing one or outlier, and which those were."""
        low, _, high, _, held = self._landmarks
        edge = numbers.clamp(low, high)
        is_inlier = (numbers - edge).abs() <= scaling.OUTLIER * (high - low)
        return torch.where(is_inlier, numbers, edge * held).nan_to_num_(0.0), ~is_inlier

    def _centred(self, numbers: Tensor) -> Tensor:
        return numbers - self._landmarks[1]

    def _bins(self, numbers: Tensor) -> Tensor:
        """The centred bins. Past the training range, they extrapolate from the mean to the edge."""
        low, mean, high, at_mean, _ = self._landmarks
        bins = numbers.index_select(1, self.bin_of).sub_(self.bin_start).mul_(self.bin_slope)
        distance = numbers.clamp(*self._limits) - mean
        beyond = torch.maximum(distance / (high - mean), distance / (low - mean))
        bins = at_mean.lerp(bins.clamp_(0, 1), beyond.clamp_(min=1).index_select(1, self.bin_of))
        return bins.sub_(self.bin_mean)

    def _is_held(self, name: str) -> bool:
        """Whether outliers are clamped, not set to the median: a far-off time is still late."""
        return name == self.time

    def _finder(self, name: str) -> Callable[[str], int | None]:
        """The function that gives the category of a value that training never had, if any."""
        return Spellings(self.categories[name]).find

    @cached_property
    def _landmarks(self) -> tuple[Tensor, ...]:
        """Each number's lowest, mean and highest value, each bin at the mean, and `_is_held`."""
        marks = ((torch.stack([self.low, self.mean, self.high]) - self.median) / self.scale).float()
        at_mean = ((marks[1, self.bin_of] - self.bin_start) * self.bin_slope).clamp(0, 1)
        return *marks, at_mean, marks.new_tensor([self._is_held(name) for name, _ in self.numbers])

    @cached_property
    def _limits(self) -> Tensor:
        """The bounds of extrapolation for each number: the end of a long tail, or else none."""
        low, mean, high, _, held = self._landmarks
        ends = torch.stack([low, high])
        long = ((ends - mean).abs() > scaling.LONG_TAIL) & (held == 0)
        return torch.where(long, ends, ends.new_tensor([[-HUGE], [HUGE]]))

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor, Tensor]:
        """The size and start of each column's one-hot, and the column that each place is of."""
        sizes = self.flagged.new_tensor([len(values) + 1 for values in self.categories.values()])
        return sizes, sizes.cumsum(0) - sizes, torch.repeat_interleave(sizes)

    @cached_property
    def _known(self) -> dict[str, tuple[pa.Array, Callable[[str], int | None]]]:
        """For each column, its categories and then its rare values, and its `_finder`."""
        return {
            name: (pa.array([*values, *self.rare.get(name, ())], pa.string()), self._finder(name))
            for name, values in self.categories.items()
        }

    @cached_property
    def _vectorizers(self) -> dict[str, Any]:
        return {name: vectorizer(vocabulary=list(words)) for name, words in self.words.items()}

    @cached_property
    def _idf(self) -> list[Tensor]:
        return [self.shares.new_tensor([0, *words.values()]) for words in self.words.values()]


@dataclass(frozen=True)
class TableInputs:
    values: Tensor
    encoder: TableEncoder | None  # set if the values are still to be expanded
    resident: bool

    def __len__(self) -> int:
        return len(self.values)

    def take(self, positions: Tensor) -> Tensor:
        taken = self.values.index_select(0, send(positions, self.values.device))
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
