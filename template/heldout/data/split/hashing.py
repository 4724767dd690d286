"""Rows as 64-bit numbers. Projects store them, so a change here needs a new record format."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.read.columns import is_list, is_text
from heldout.data.read.names import keys
from heldout.data.read.numbers import NOTHING, matches
from heldout.data.read.storage import slices
from heldout_callbacks.hashing import mix as scatter

_NUMBER = r"-?(0|[1-9]\d*)(\.\d+)?"
_SHORT_INTEGER = r"-?(0|[1-9]\d{0,14})(\.0+)?"


def mix(values: np.ndarray, salt: int = 0) -> np.ndarray:
    """SplitMix64: scatters whole numbers, and maps no two to one. Each salt does so differently."""
    return scatter(values.astype(np.uint64) + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64))


def _digests(values: Iterable[bytes]) -> np.ndarray:
    joined = b"".join([hashlib.blake2b(value, digest_size=8).digest() for value in values])
    return np.frombuffer(joined, "<u8").copy()


def hash_numbers(values: np.ndarray) -> np.ndarray:
    """Hash floats, NaN as 0. The last digits are ignored, since saving a file can change them."""
    with np.errstate(over="ignore"):
        coarse, fine = values.astype(np.float32), np.rint(values * 1024) / 1024
    rounded = np.where(np.abs(values) < 2**20, coarse, fine) + 0.0  # the sum turns -0 into 0
    return np.where(np.isnan(values), np.uint64(0), rounded.view(np.uint64) + np.uint64(1))


def hash_cells(column: pa.ChunkedArray, exact: bool = False) -> np.ndarray:
    """Equal for equal cells, whether 7 is held as a number or as text. A missing cell is 0.

    With `exact`, text is never rounded as a number would be, which matters for long ids.
    """
    stored = column.type
    if stored == pa.uint64():  # hashed already
        return column.to_numpy()
    if pa.types.is_timestamp(stored):
        return mix(column.cast(pa.int64()).fill_null(0).to_numpy()) * column.is_valid().to_numpy()
    if pa.types.is_floating(stored) or pa.types.is_integer(stored):
        return hash_numbers(column.cast(pa.float64(), safe=False).to_numpy())
    if not is_text(stored):
        cells = column.to_pylist()
        if is_list(stored) and is_text(stored.value_type):  # labels, whose order means nothing
            cells = [cell and sorted(cell) for cell in cells]
        return _digests(repr(cell).encode() for cell in cells)
    coded = column.combine_chunks().cast(pa.string()).dictionary_encode()
    text = coded.dictionary
    numeric = matches(text, _SHORT_INTEGER if exact else _NUMBER)
    numbers = pc.if_else(numeric, text, NOTHING).cast(pa.float64())
    hashes = hash_numbers(numbers.to_numpy(zero_copy_only=False))
    words = numbers.is_null().to_numpy(zero_copy_only=False)
    hashes[words] = _digests(text.filter(words).cast(pa.binary()).to_pylist())
    return np.append(hashes, np.uint64(0))[coded.indices.fill_null(-1).to_numpy()]


def hash_rows(table: pa.Table, columns: Sequence[str], exact: bool = False) -> np.ndarray:
    """A hash of each row. The order of the columns and the case of their names do not count."""
    salts = _digests(key.encode() for key in keys(columns).values())
    hashes = np.zeros(len(table), np.uint64)
    for start, piece in slices(table.select(list(columns))):
        for column, salt in zip(piece.columns, salts, strict=True):
            hashes[start : start + len(piece)] += mix(hash_cells(column, exact) ^ salt)
    return hashes


def hash_column(column: pa.ChunkedArray | np.ndarray) -> np.ndarray:
    """A hash of each cell, whatever the column's name."""
    return hash_rows(pa.table({"": column}), [""], exact=True)


def occurrence(hashes: np.ndarray) -> np.ndarray:
    """For each value, how many equal ones come before it."""
    order = np.argsort(hashes, kind="stable")
    ordered = hashes[order]
    counts = np.empty(len(hashes), np.uint64)
    places = np.arange(len(hashes))
    is_first = np.append(True, ordered[1:] != ordered[:-1])[: len(hashes)]
    counts[order] = places - np.maximum.accumulate(np.where(is_first, places, 0))
    return counts


def numbered(hashes: np.ndarray) -> np.ndarray:
    """Hashes that tell repeats apart: the first of a kind, the second, and so on."""
    return mix(hashes + occurrence(hashes))


def look_up(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each wanted value first occurs among the known ones, or -1."""
    places = pc.index_in(pa.array(wanted), pa.array(known))
    return places.fill_null(-1).to_numpy().astype(np.intp)


def sample(index: np.ndarray, most: int, salt: int = 0) -> np.ndarray:
    """Up to `most` of the rows, at random but always the same."""
    if len(index) <= most:
        return index
    return np.sort(index[np.argpartition(mix(index, salt), most)[:most]])


def count_distinct(hashes: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(np.sort(hashes)))) + bool(len(hashes))
