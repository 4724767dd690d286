"""Data stays in memory while it fits, and in memory-mapped temporary files when it does not.

The files have no name, so they go when the process does, however it ends. TMPDIR says where.
"""

import contextlib
import errno
import math
import mmap
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from heldout.errors import UserError

MB = 2**20
GLANCE, SAMPLE = 200, 5000  # the sizes of a quick and of a thorough sample of a column's cells
SLICE_ROWS, SLICE_CELLS = 2**16, 2**22  # at most, so that a slice takes some tens of megabytes
TABLE_MB = 64  # a larger table is mapped, which is as fast since it is only read in order


@contextlib.contextmanager
def _scratch_file() -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise UserError(
            f"there is no room in {tempfile.gettempdir()} for data that does not fit in memory.\n"
            "  Set TMPDIR to a folder on a larger disk."
        ) from None


def allocate(shape: tuple[int, ...], dtype: npt.DTypeLike, memory_mb: float) -> np.ndarray:
    """An empty array: in memory if it is within `memory_mb`, else mapped from a temporary file."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= memory_mb * MB:
        return np.empty(shape, dtype)
    with _scratch_file() as file:
        if shutil.disk_usage(tempfile.gettempdir()).free < size:
            raise OSError(errno.ENOSPC, "")  # now, and not as a crash when a page is written
        return np.memmap(file, dtype, "w+", shape=shape)


def collect(pieces: Iterable[pa.Table], memory_mb: float) -> pa.Table:
    """One table from one or more pieces, of which at most `memory_mb` are held at a time."""
    pieces = iter(pieces)
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        size += piece.get_total_buffer_size()
        if size > min(memory_mb, TABLE_MB) * MB:
            break
    else:
        return pa.concat_tables(held)
    with _scratch_file() as file:
        with pa.ipc.new_stream(file, held[0].schema) as writer:
            while held:
                writer.write_table(held.pop(0))
            for piece in pieces:
                writer.write_table(piece)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()


def rows_at_once(columns: int, least: int = 4096) -> int:
    """How many rows of this width to work on at a time."""
    return max(least, min(SLICE_ROWS, SLICE_CELLS // max(1, columns)))


def slices(table: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    """Slices of rows that are small enough to work on at once, each with its first row's number."""
    size = rows_at_once(table.num_columns)
    for start in range(0, max(1, len(table)), size):
        yield start, table.slice(start, size)


def spread(column: pa.ChunkedArray, count: int) -> pa.Array:
    """About `count` evenly spaced values of a column, with at least one from each chunk."""
    step = max(1, math.ceil(len(column) / count))
    if step == 1:
        return column.combine_chunks()
    places = pa.array(np.arange(0, max(map(len, column.chunks)), step))
    chunks = [chunk.take(places[: math.ceil(len(chunk) / step)]) for chunk in column.chunks]
    return pa.concat_arrays(chunks)
