"""A table's rows as one float tensor, by rules fitted on training rows alone.

In order, a row becomes:
- each number, standardized. A missing or wild one is the median;
- ramps, which each rise from 0 to 1 over one stretch of one number. They let a dense layer bend
  at a threshold, as a tree does (Gorishniy et al. 2022, piecewise-linear encoding);
- a flag for each number that was ever missing or wild in training;
- one-hot categories. A rare or unseen one is the training mix of the others, and a flag;
- TF-IDF weights, for each column of sentences.
A date counts as several numbers: the time itself, the month, day, weekday and hour.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor

from heldout.config.data import DataSettings
from heldout.data.encode import scaling, unfamiliar
from heldout.data.encode.base import Encoder
from heldout.data.encode.ordinal import coded
from heldout.data.encode.words import ROW_WORDS, fit_words, has_sentences, vectorizer, word_ids
from heldout.data.read.dates import date_part
from heldout.data.read.names import spelling, target_columns
from heldout.data.read.rows import Rows
from heldout.data.read.storage import MB, allocate, slices
from heldout.data.transfer import send
from heldout.errors import UserError
from heldout.migrations.profiles import profiles_from
from heldout_callbacks import Finding

MAX_CATEGORIES, ALL_CATEGORIES, ALL_WORDS = 1024, 4096, 4096


@dataclass(frozen=True)
class TableEncoder(Encoder):
    columnar = True
    keys = ("keep",)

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
    # Release 0.1.0 stored none of the rest. It clipped numbers, and matched categories exactly.
    version: int = 1
    words: dict[str, dict[str, float]] = field(default_factory=dict)
    usual: Tensor | None = None  # the last three of `scaling.statistics`
    empty: dict[str, float] = field(default_factory=dict)  # each column's share of empty cells
    profiles: dict[str, unfamiliar.Profile] = field(default_factory=dict)
    time: str | None = None
    rows: int = 1000
    balance: float = 1.0  # 4p(1 - p), where the target has two classes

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
        table, chosen = rows.table, np.zeros(len(rows.table), bool)
        chosen[train] = True
        texts = [name for name in rows.features if pa.types.is_string(table[name].type)]
        statistics, flagged, found = [], [], []
        outcome = scaling.outcomes(table[target_columns(settings)[0]].filter(chosen))
        # Where a class is rare, it is that class's rows that limit what can be learnt.
        balance = 4 * float(outcome[:, 0].var()) if outcome.shape[1] == 2 else 1.0
        ramp_counts = scaling.ramp_counts(rows, chosen, outcome, balance, settings.time)
        for place, ((name, part), count) in enumerate(ramp_counts.items()):
            values = date_part(table[name], part)[chosen]
            present = np.sort(values[~np.isnan(values)]) if count else values[:0]
            statistics.append(scaling.statistics(present))
            median, _, scale, low, high, *_ = statistics[-1]
            standard = (present[(present >= low) & (present <= high)] - median) / scale
            flagged.append(0 < len(standard) < len(values))
            found += [(place, *ramp) for ramp in scaling.ramps(standard, count)]
        columns: Any = torch.from_numpy(np.reshape(statistics, (-1, 8))).T
        places, starts, slopes, levels = torch.tensor(found, dtype=torch.float32).reshape(-1, 4).T
        limit = min(MAX_CATEGORIES, max(16, ALL_CATEGORIES // max(1, len(texts))))
        common = {name: _common(table[name].filter(chosen), limit + 1) for name in texts}
        counts = {name: [*column.values()][:limit] for name, column in common.items()}
        prose = [n for n in texts if has_sentences(table[n].filter(chosen), sum(counts[n]))]
        words = {n: fit_words(table[n].filter(chosen), ALL_WORDS // len(prose)) for n in prose}
        empty = {name: table[name].is_null().filter(chosen) for name in rows.features}
        return cls(
            numbers=list(ramp_counts),
            **dict(zip(("median", "mean", "scale", "low", "high"), columns, strict=False)),
            ramp_of=places.long(),
            ramp_start=starts.contiguous(),
            ramp_slope=slopes.contiguous(),
            ramp_mean=levels.contiguous(),
            flagged=torch.tensor(np.flatnonzero(flagged)),
            categories={name: [*values][:limit] for name, values in common.items()},
            shares=torch.tensor([n for each in counts.values() for n in (*each, 0)]) / len(train),
            crowded=[n for n, values in common.items() if len(values) > limit and n not in prose],
            memory_mb=settings.memory_mb,
            version=2,
            words={name: weights for name, weights in words.items() if weights},
            usual=columns[5:],
            empty={name: pc.mean(cells).as_py() for name, cells in empty.items()},
            profiles=unfamiliar.profiles(table.select(rows.features), train, settings.time),
            time=settings.time,
            rows=len(train),
            balance=balance,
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
        ] + [
            Finding(
                "text-column", "data", "note", name, f"{len(words):,} of its words are used.", ""
            )
            for name, words in self.words.items()
        ]

    def check_new(self, rows: Rows) -> list[Finding]:
        return unfamiliar.findings(self.profiles or profiles_from(self.state()), rows.table)

    @cached_property
    def width(self) -> int:
        words = sum(map(len, self.words.values()))
        return len(self.numbers) + len(self.ramp_of) + len(self.flagged) + len(self.shares) + words

    @property
    def arguments(self) -> dict[str, Any]:
        ramps = (len(self.numbers), len(self.numbers) + len(self.ramp_of))
        pace = min(1.0, max(0.1, 2 * self.balance, self.balance * self.rows / 2000))
        limits = (self._limits - self._landmarks[1]).tolist()
        added = {"ramps": ramps, "pace": pace, "limits": limits} if self.version > 1 else {}
        return {"input_shape": (self.width,), **added}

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
        width = len(self.numbers) + len(self.categories) + ROW_WORDS * len(self.words)
        shape = (len(index), self.width if whole else width)
        values = torch.from_numpy(allocate(shape, np.float32, self.memory_mb))
        for positions, compact in self._compact(rows, index):
            for place, piece in zip(positions.split(4096), compact.split(4096), strict=True):
                values[place] = self.expand(piece) if whole else piece
        return TableInputs(values, None if whole else self, values.nbytes <= self.memory_mb * MB)

    def _compact(self, rows: Rows, index: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Places in `index`, and those rows' numbers, category codes and word ids."""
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
            compact = np.vstack([numbers.clip(-1e30, 1e30), *codes, *ids], dtype=np.float32)
            yield torch.from_numpy(order[first:last]), torch.from_numpy(compact).T

    def _codes(self, name: str, cells: pa.ChunkedArray) -> np.ndarray:
        """A category that is not known as it is written is looked up by its plain spelling."""
        exact, loose = self._known[name]
        codes = pc.index_in(cells, exact)
        if not codes.null_count or self.version == 1:
            return (codes.fill_null(len(exact)) if codes.null_count else codes).to_numpy()
        others = pc.unique(cells.filter(codes.is_null()))
        found = [loose.get(cell and spelling(cell), len(exact)) for cell in others.to_pylist()]
        return pc.coalesce(codes, pa.array(found).take(pc.index_in(cells, others))).to_numpy()

    def expand(self, compact: Tensor) -> Tensor:
        widths = [len(self.numbers), len(self.categories), *[ROW_WORDS] * len(self.words)]
        numbers, codes, *ids = compact.split(widths, 1)
        low, mean, high, at_mean, held = self._landmarks
        edge = numbers.clamp(low, high)
        reach = scaling.WILD * (high - low) * (self.version > 1)
        tame = (numbers - edge).abs() <= reach
        flags = (~tame if self.version > 1 else numbers.isnan())[:, self.flagged]
        numbers = torch.where(tame, numbers, edge * held).nan_to_num_(0.0)
        ramps = numbers.index_select(1, self.ramp_of).sub_(self.ramp_start).mul_(self.ramp_slope)
        # Beyond the training range, the ramps go on along the line from the mean to the edge.
        distance = numbers.clamp(*self._limits) - mean
        beyond = torch.maximum(distance / (high - mean), distance / (low - mean))
        ramps = at_mean.lerp(ramps.clamp_(0, 1), beyond.clamp_(min=1).index_select(1, self.ramp_of))
        standard = numbers - mean if self.version > 1 else (numbers - mean).clamp_(-6, 6)
        sizes, starts, column_of = self._places
        hot = (codes == sizes - 1).float().index_select(1, column_of).mul_(self.shares)
        hot.scatter_(1, starts + codes.long(), 1.0)
        words = [
            F.normalize(idf.new_zeros(len(i), len(idf)).scatter_(1, i.long(), idf[i.long()]))[:, 1:]
            for i, idf in zip(ids, self._idf, strict=True)
        ]
        return torch.cat([standard, ramps.sub_(self.ramp_mean), flags, hot, *words], 1)

    @cached_property
    def _landmarks(self) -> tuple[Tensor, ...]:
        """Each number's lowest, mean and highest value, each ramp's level at the mean, and which
        numbers are held at the edge of their range when wild: a far-off time is still a late one.
        """
        marks = ((torch.stack([self.low, self.mean, self.high]) - self.median) / self.scale).float()
        at_mean = ((marks[1, self.ramp_of] - self.ramp_start) * self.ramp_slope).clamp(0, 1)
        held = [self.version == 1 or name == self.time for name, _ in self.numbers]
        return *marks, at_mean, marks.new_tensor(held)

    @cached_property
    def _limits(self) -> Tensor:
        """A trend stops at the end of a long tail, where few rows bear it out and errors lie."""
        low, mean, high, _, held = self._landmarks
        ends = torch.stack([low, high])
        long = ((ends - mean).abs() > scaling.LONG_TAIL) & (held == 0)
        return torch.where(long, ends, ends.new_tensor([[-1e30], [1e30]]))

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor, Tensor]:
        """The size and start of each column's one-hot, and the column that each place is of."""
        sizes = self.flagged.new_tensor([len(values) + 1 for values in self.categories.values()])
        return sizes, sizes.cumsum(0) - sizes, torch.repeat_interleave(sizes)

    @cached_property
    def _known(self) -> dict[str, tuple[pa.Array, dict[str | None, int]]]:
        return {
            name: (
                pa.array(values, pa.string()),
                {spelling(v): code for code, v in reversed(list(enumerate(values))) if v},
            )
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


def _common(column: pa.ChunkedArray, limit: int) -> dict[str | None, int]:
    """The commonest values, counted. Those seen once show the network what unseen ones are like."""
    counts = pa.Table.from_struct_array(pc.value_counts(column))
    counts = counts.filter(pc.greater(counts["counts"], 1))
    ranked = counts.sort_by([("counts", "descending"), ("values", "ascending")])
    common: Counter[str | None] = Counter()
    usual: dict[str, str] = {}  # OSLO is Oslo, but A and a may well be two
    for value, count in zip(*ranked[:limit].to_pydict().values(), strict=True):
        key = spelling(value or "")
        common[usual.setdefault(key, value) if len(key) > 2 else value] += count
    return common
