"""What is kept of rows in order to know them again: no cell, but a few bits about each."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.columns import is_text
from heldout.data.read.names import plain
from heldout.data.split.hashing import hash_cells, hash_column, hash_rows, mix

CELLS = 2**22  # a larger table is known by some of its columns, though never by fewer than 16
SLICES = 25


@dataclass(frozen=True)
class Column:
    """In both arrays, 0 is a missing cell."""

    name: str
    hashes: np.ndarray  # a byte for each cell, which survives whatever happens to other rows
    ranks: np.ndarray  # each cell's place in the column, which survives a change of units
    shape: list[float]  # the mean z-score in each slice of the sorted cells; none in a signature

    @classmethod
    def of(cls, name: str, column: pa.ChunkedArray, levels: int) -> Self:
        values, hashes = _comparable(column)
        present = ~np.isnan(values)
        order = np.flatnonzero(present)[np.argsort(values[present])]
        ordered = values[order]
        starts = np.flatnonzero(np.diff(ordered, prepend=-np.inf))
        if len(starts) > levels:
            edges = ordered[np.arange(levels) * len(ordered) // levels]
            starts = np.unique(np.searchsorted(ordered, edges))
        ranks = np.zeros(len(values), np.uint16)
        ranks[order] = np.arange(1, len(starts) + 1).repeat(np.diff(starts, append=len(order)))
        shape = np.zeros(SLICES)
        if len(starts) > 1:
            scaled = ordered / np.abs(ordered[[0, -1]]).max()
            sums = np.append(0, np.cumsum((scaled - scaled.mean()) / scaled.std())) / len(scaled)
            ends = np.linspace(0, len(scaled), SLICES + 1)
            shape = np.diff(np.interp(ends, np.arange(len(sums)), sums)) * SLICES
        codes = ((mix(hashes) % 255 + 1) * present).astype(np.uint8)
        return cls(name, codes, ranks, np.nan_to_num(shape).round(5).tolist())

    @cached_property
    def is_patterned(self) -> bool:
        """Whether it counts, is sorted or runs in cycles, which makes its steps compress well."""
        ranks = self.ranks[:4096]
        shuffled = ranks[np.argsort(mix(np.arange(len(ranks))))]
        sizes = [len(zlib.compress(np.diff(each).tobytes(), 1)) for each in (ranks, shuffled)]
        return bool(self.shape) and (sizes[0] < 0.7 * sizes[1] or not len(self.hashes))


@dataclass(frozen=True)
class Sketch:
    """Rows as `matching.match` compares them."""

    columns: list[Column]
    checksums: np.ndarray  # of whole rows
    families: np.ndarray  # equal for rows that are copies or near copies of each other

    def __len__(self) -> int:
        return len(self.checksums)

    @classmethod
    def of(
        cls,
        table: pa.Table,
        always: Sequence[str] = (),
        signatures: np.ndarray | None = None,
        families: np.ndarray | None = None,
    ) -> Self:
        """`always` names columns to keep however wide the table is. `signatures` adds columns."""
        names = table.column_names
        most = int(np.clip(CELLS // max(1, len(table)), 16, 128))
        if len(names) > most:
            # Half survive the renaming of all columns, and half their reordering.
            names = [name for name in names if _varies(table[name])]
            by_name = np.argsort(hash_cells(pa.chunked_array([[*map(plain, names)]], pa.string())))
            names = [*names[: most // 2], *(names[place] for place in by_name[:most])]
            names = list(dict.fromkeys([*always, *names]))[: max(most, len(always))]
        levels = 2 ** int(np.clip(128 // max(1, len(names)), 8, 16)) - 1
        columns = [Column.of(name, table[name], levels) for name in names]
        for place, codes in enumerate(() if signatures is None else signatures.T):
            columns.append(Column(f"<signature {place}>", codes.copy(), codes.copy(), []))
        checksums = hash_rows(table, table.column_names)
        families = np.arange(len(table)) if families is None else families
        varied = [c for c in columns if len(table) < 100 or c.ranks.min() < c.ranks.max()]
        return cls(varied, checksums, np.unique(families, return_inverse=True)[1].astype(np.int32))

    @cached_property
    def names(self) -> set[str]:
        return {plain(column.name) for column in self.columns if column.shape}

    @cached_property
    def varied(self) -> dict[str, Column]:
        """The columns by name, but for signatures and the constant ones that a few rows keep."""
        return {plain(c.name): c for c in self.columns if c.shape and np.ptp(c.ranks)}

    @cached_property
    def position(self) -> Column:
        """The order of the rows, as one more column."""
        places = np.arange(len(self)) * min(len(self), 2**16) // len(self) + 1
        return Column("<position>", places[:0], places, [0])

    def next_stranger(self, rows: np.ndarray) -> np.ndarray:
        """For each of these rows, the next one of another family."""
        starts = np.flatnonzero(np.diff(self.families)) + 1
        return np.append(starts, 0)[np.searchsorted(starts, rows, "right")]

    def stored(self) -> tuple[dict[str, np.ndarray], list[Any]]:
        """Arrays with an entry for each row, and a plain description of the columns."""
        arrays = {"checksum": self.checksums, "family": self.families}
        for place, column in enumerate(self.columns):
            arrays[f"hashes{place}"] = column.hashes
            if column.shape:
                arrays[f"ranks{place}"] = column.ranks
        return arrays, [[column.name, column.shape] for column in self.columns]

    @classmethod
    def restored(cls, arrays: dict[str, np.ndarray], described: list[Any]) -> Self:
        columns = [
            Column(
                name, arrays[f"hashes{n}"], arrays[f"{'ranks' if shape else 'hashes'}{n}"], shape
            )
            for n, (name, shape) in enumerate(described)
        ]
        return cls(columns, arrays["checksum"], arrays["family"])


def _varies(column: pa.ChunkedArray) -> bool:
    hashes = hash_cells(column[:2000])
    return bool((hashes != hashes[0]).mean() > 0.02)


def _comparable(column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Numbers in the cells' order, NaN where they are missing, and a hash of each cell."""
    kind = column.type
    if is_text(kind):
        coded = column.combine_chunks().cast(pa.string()).dictionary_encode()
        words = pc.utf8_lower(pc.utf8_trim_whitespace(coded.dictionary))
        try:  # ids and codes are numbers under one setting and text under another
            values, hashes = _comparable(pa.chunked_array([words.cast(pa.float64())]))
        except pa.ArrowInvalid:
            values = pc.rank(words, tiebreaker="dense").to_numpy().astype(float)
            hashes = hash_column(pa.chunked_array([words]))
        places = coded.indices.fill_null(-1).to_numpy()
        return np.append(values, np.nan)[places], np.append(hashes, np.uint64(0))[places]
    if pa.types.is_timestamp(kind):
        column = column.cast(pa.int64())
    elif kind == pa.uint64() or not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        hashes = hash_cells(column)
        return hashes.astype(float), hashes
    values = column.cast(pa.float64(), safe=False).to_numpy()
    values = np.where(np.isfinite(values), values, np.nan)
    # Eight binary digits of a fraction outlast an export with fewer decimals. Whole numbers, such
    # as ids, count in full. The odd offset keeps the steps away from round decimals.
    fraction, exponent = np.frexp(values)
    rough = np.ldexp(np.floor(fraction * 256 + 0.4871), exponent - 8) * 1.001
    return values, (np.where(values == np.floor(values), values, rough) + 0.0).view(np.uint64)
