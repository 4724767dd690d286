"""Data stays in memory while it fits, and in memory-mapped temporary files when it does not.

The files have no name, so they go when the process does, however it ends. TMPDIR says where.
"""

import itertools
import math
import mmap
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
import numpy.typing as npt
import pyarrow as pa

MB = 2**20


def allocate(shape: tuple[int, ...], dtype: npt.DTypeLike, memory_mb: float) -> np.ndarray:
    if math.prod(shape) * np.dtype(dtype).itemsize <= memory_mb * MB:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def collect(pieces: Iterable[pa.Table], memory_mb: float) -> pa.Table:
    """One table from one or more pieces, of which at most `memory_mb` are held at a time."""
    pieces = iter(pieces)
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        size += piece.nbytes
        if size > memory_mb * MB:
            break
    else:
        return pa.concat_tables(held)
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, held[0].schema) as writer:
            for piece in itertools.chain(held, pieces):
                writer.write_table(piece)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()


def slices(table: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    """Runs of rows that are small enough to work on at once, each with its first row's number."""
    size = max(4096, min(2**16, 2**22 // max(1, table.num_columns)))
    for start in range(0, max(1, len(table)), size):
        yield start, table.slice(start, size)


def spread(column: pa.ChunkedArray, count: int) -> pa.Array:
    """At most `count` values from all along a column."""
    step = max(1, math.ceil(len(column) / count))
    if step == 1:
        return column.combine_chunks()
    chunks = [chunk.take(np.arange(0, len(chunk), step)) for chunk in column.chunks]
    return pa.concat_arrays(chunks)
