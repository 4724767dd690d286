"""A bounded record of the rows that went by in one pass over a loader."""

import functools
import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from heldout_callbacks.arrays import is_whole
from heldout_callbacks.hashing import combined, hash_rows
from heldout_callbacks.leakage.usage import Usage
from heldout_callbacks.observe.batches import TEXT, Fields, Flattened, fields_of

WIDEST = 4096  # wider rows are thinned to this many values
# These bound the cost of a pass to about a second, and its memory to about 10 MB.
MOST_BATCHES = 512
MOST_ROWS = 2**16
MOST_VALUES = 2**26  # values that are hashed
SAMPLE_VALUES = 2**21  # values that are kept in the sample
TARGET = re.compile(r"[.'_](y|labels?|targets?)('\])?$", re.IGNORECASE)


@dataclass
class Record:
    """A hash of each field of each row that was seen, and an evenly spaced sample of those rows.

    A field is one named array of a batch, such as its images or its labels.
    """

    hashes: Fields
    sample: Fields = field(default_factory=dict)
    sampled: np.ndarray = field(default_factory=lambda: np.zeros(0, np.intp))  # indices of `hashes`
    total: int = 0  # rows in the whole split, where that is known
    whole: bool = False  # every row went by, once
    even: bool = True  # no field changed its shape between batches
    batches: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # one per sampled row
    flattened: bool = False  # rows were laid end to end, so a column means nothing
    in_order: bool = False  # the loader does not shuffle
    usage: Usage = field(default_factory=Usage)  # how the first traced step used the fields
    watched: bool = False  # whether any step was traced
    drawn_anew: set[str] = field(default_factory=set)  # fields that differ at each read

    def __len__(self) -> int:
        return len(next(iter(self.hashes.values()), ()))

    def __post_init__(self) -> None:
        self.total = max(self.total, len(self))

    @functools.cached_property
    def inputs(self) -> list[str]:
        """The fields that describe a row, the widest first: not labels, masks, ids or targets."""
        wide = [name for name, rows in self.sample.items() if rows.ndim > 1]
        wide = [name for name in wide if self.sample[name].dtype != TEXT] or wide
        if not wide:
            return [name for name in self.sample if not TARGET.search(name)]
        by_shape: dict[tuple[int, ...], str] = {}
        for name in sorted(wide, key=lambda name: len(np.unique(self.sample[name][:16])) < 3):
            if not by_shape or not (TARGET.search(name) or _is_one_hot(self.sample[name])):
                by_shape.setdefault(self.sample[name].shape, name)
        return sorted(by_shape.values(), key=lambda name: -self.sample[name].size)

    @functools.cached_property
    def scalars(self) -> Fields:
        """The fields with one value a row, such as labels and ids."""
        scalars = {}
        for name, rows in self.sample.items():
            if name not in self.inputs and (rows.ndim == 1 or _is_one_hot(rows)):
                scalars[name] = rows if rows.ndim == 1 else rows.argmax(1)
        return scalars

    @functools.cached_property
    def content(self) -> list[str]:
        """The fields in which copies of a row agree: all but paths and row numbers."""
        return [
            name
            for name, rows in self.sample.items()
            if name in self.inputs or not (rows.dtype == TEXT or is_row_number(rows))
        ]

    @functools.cached_property
    def target(self) -> str:
        """The target's field, or "" where that would be a guess."""
        named = [name for name in self.scalars if TARGET.search(name)]
        scored = [name for name in self.scalars if name in self.usage.targets]
        candidates = scored or named or [name for name in self.scalars if name in self.content]
        return candidates[0] if len(candidates) == 1 else ""

    @functools.cached_property
    def labels(self) -> np.ndarray | None:
        """The sampled rows' targets, if the step uses them and they are class labels."""
        y = self.scalars.get(self.target)
        if y is None or not self.is_used(self.target) or not is_whole(y):
            return None
        if self.target in self.usage.targets:
            return y if self.target in self.usage.classes else None
        most = 2 if y.dtype.kind == "f" else min(100, len(y) / 8)
        return y if len(np.unique(y)) <= most else None

    @functools.cached_property
    def recombined(self) -> bool:
        """Whether rows are pairs drawn from a pool of parts, so that some pairs come up twice."""
        wide = [name for name, rows in self.sample.items() if rows.ndim > 1]
        parts = [len(np.unique(self.hashes[name])) for name in wide]
        return len(wide) > 1 and len(np.unique(self.identity(wide))) > 1.25 * max(parts)

    def is_used(self, name: str) -> bool:
        """False only if a traced step used other fields and ignored this one."""
        return name in self.usage.used or not self.usage.used

    def identity(self, names: list[str]) -> np.ndarray:
        """One hash for each row, made from these fields."""
        return combined([self.hashes[name] for name in names])


def _is_one_hot(rows: np.ndarray) -> bool:
    return rows.ndim == 2 and bool(((rows != 0).sum(1) == 1).all() and (rows.max(1) == 1).all())


def is_row_number(rows: np.ndarray) -> bool:
    """Whether each row holds a single value that is no float, and that no other row has."""
    return rows.ndim == 1 and rows.dtype.kind != "f" and len(np.unique(rows)) == len(rows)


class Recorder:
    """Takes the batches of one pass until it reaches a limit, and makes a `Record` of them."""

    def __init__(self, ranks: int = 1, most_batches: int = MOST_BATCHES) -> None:
        # The ranks share the limits, since what they saw is joined.
        self._most_rows, self._room = MOST_ROWS // ranks, SAMPLE_VALUES // ranks
        self._most_batches = most_batches
        self.usage: Usage | None = None  # how the first traced step used the fields
        self.batches = self.rows = self.first_rows = 0
        self.cut_short = False
        self._cost = self._kept_values = 0
        self._stride, self._flattened = 1, False
        self._names: list[str] = []
        self._hashes: list[Fields] = []
        self._kept: list[tuple[int, Fields]] = []  # each with the number of its first row

    def add(self, batch: Any) -> None:
        too_many = self.batches >= self._most_batches or self.rows > self._most_rows
        if too_many or self._cost > MOST_VALUES:
            self.cut_short = True
        else:
            self.add_fields(fields_of(batch, WIDEST))

    def add_fields(self, fields: Fields) -> None:
        self.batches += 1
        # A field that only some batches have is left out, unless that would leave too few.
        names = [name for name in self._names or fields if name in fields]
        if 2 * len(names) <= len(self._names) or not names:
            self.cut_short = True
            return
        self._names, self._flattened = names, isinstance(fields, Flattened)
        rows, values = len(next(iter(fields.values()))), sum(v.size for v in fields.values())
        self._cost += sum(v.size * (40 if v.dtype == TEXT else 1) for v in fields.values())
        if len(self._hashes) % self._stride == 0:
            room = max(1, min(rows, rows * self._room // values))
            self._kept.append((self.rows, {k: v[:room].copy() for k, v in fields.items()}))
            self._kept_values += values * room // rows
        if self._kept_values > self._room and len(self._kept) > 1:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
            self._kept_values = sum(v.size for _, kept in self._kept for v in kept.values())
        self._hashes.append({name: hash_rows(array) for name, array in fields.items()})
        self.first_rows = self.first_rows or rows
        self.rows += rows

    def record(self, total: int = 0, whole: bool = False) -> Record:
        if not self._hashes:
            return Record({})
        names, kept = self._names, [fields for _, fields in self._kept]
        places = [start + np.arange(len(next(iter(f.values())))) for start, f in self._kept]
        return Record(
            hashes={name: np.concatenate([each[name] for each in self._hashes]) for name in names},
            sample={name: _tidy(stack([each[name] for each in kept])) for name in names},
            sampled=np.concatenate(places),
            total=total,
            whole=whole and not self.cut_short,
            even=all(len({each[name].shape[1:] for each in kept}) == 1 for name in names),
            batches=np.repeat(np.arange(len(places)) * self._stride, list(map(len, places))),
            flattened=self._flattened,
        )


def stack(parts: list[np.ndarray]) -> np.ndarray:
    """Rows of several batches in one array, flattened and padded if their shapes differ."""
    parts = [part for part in parts if len(part)]
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    flat = [part.reshape(len(part), -1) for part in parts]
    width = min(max(p.shape[1] for p in flat), 2 * sum(p.size for p in flat) // sum(map(len, flat)))
    last, counts = np.unique(np.concatenate([part[:, -1] for part in flat]), return_counts=True)
    rows = np.full((sum(map(len, flat)), width), last[counts.argmax()])
    for part, end in zip(flat, np.cumsum([len(part) for part in flat]), strict=True):
        rows[end - len(part) : end, : part.shape[1]] = part[:, :width]
    return rows


def _tidy(rows: np.ndarray) -> np.ndarray:
    if rows.dtype == TEXT and rows.ndim == 2 and not rows[:, 1:].any():
        return rows[:, 0]  # single words are names or labels
    if rows.dtype.kind == "f":
        rows = np.nan_to_num(rows, copy=False, posinf=0, neginf=0)
    elif rows.dtype.kind == "b":
        rows = rows.view(np.uint8)
    return rows.reshape(len(rows)) if rows.size == len(rows) else rows


def join(shards: list[Record]) -> Record:
    """One record from the parts that the ranks saw."""
    shards = [shard for shard in shards if len(shard)]
    if len(shards) < 2:
        return shards[0] if shards else Record({})
    names = [name for name in shards[0].hashes if all(name in s.hashes for s in shards)]
    starts = np.cumsum([0, *map(len, shards)])
    return replace(
        shards[0],
        hashes={name: np.concatenate([s.hashes[name] for s in shards]) for name in names},
        sample={name: stack([s.sample[name] for s in shards]) for name in names},
        sampled=np.concatenate([s.sampled + at for s, at in zip(shards, starts, strict=False)]),
        total=sum(shard.total for shard in shards),
        whole=all(shard.whole for shard in shards),
        even=all(shard.even for shard in shards),
        batches=np.concatenate([shard.batches for shard in shards]),
    )
