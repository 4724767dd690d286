"""The files that say which split each row is in: in a project's `splits/`, and in a run folder.

A record is a Parquet file with a JSON header. It describes one version of some data.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from heldout.data.split.sketch import Sketch
from heldout.errors import UserError
from heldout.files import write_parquet

FORMAT = 2
FOLDER = "splits"
SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
_ARRAYS = ("ids", "keys", "groups", "assigned", "splits")


@dataclass(frozen=True)
class Header:
    source: str  # relative to the project, where it lies inside it
    scheme: dict[str, Any]  # the settings that the split followed
    number: int = 0  # higher for a later record
    findings: list[dict[str, str]] = field(default_factory=list)  # which hold for each run


@dataclass(frozen=True)
class Record:
    """The arrays have an entry for each row, in the source's order."""

    header: Header
    sketch: Sketch
    ids: np.ndarray  # a row's hash when it was first seen, by which the ledger knows it
    keys: np.ndarray  # the hash of its `data.id` or `data.group`, or 0
    groups: np.ndarray  # equal for rows that stay together
    assigned: np.ndarray  # its place in SPLITS, or LEFT_OUT
    splits: np.ndarray  # the same, but also LEFT_OUT if it cannot be used, as in a gap

    @classmethod
    def read(cls, path: Path) -> Self:
        fields, arrays = read_header(path), read_arrays(path)
        with _reading(path):
            sketch = Sketch.restored(arrays, fields["columns"])
            arrays["groups"] = arrays["groups"] ^ arrays["ids"]
            return cls(Header(**fields["header"]), sketch, *(arrays[name] for name in _ARRAYS))

    def write(self, path: Path) -> None:
        arrays, columns = self.sketch.stored()
        arrays |= {name: getattr(self, name) for name in _ARRAYS}
        arrays["groups"] = self.groups ^ self.ids  # 0 for most rows, which takes no room
        fields = {"format": FORMAT, "header": asdict(self.header), "columns": columns}
        table = pa.table(arrays, metadata={"heldout": json.dumps(fields)})
        small = [name for name, array in arrays.items() if array.itemsize < 4]
        write_parquet(path, table, compression="zstd", use_dictionary=small, write_statistics=False)


def read_header(path: Path) -> dict[str, Any]:
    with _reading(path):
        fields: dict[str, Any] = json.loads(pq.read_metadata(path).metadata[b"heldout"])
        if fields["format"] > FORMAT:
            raise UserError(
                f"{path} has format {fields['format']}, and this release reads up to {FORMAT}.\n"
                "  Upgrade heldout."
            )
        return fields


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with _reading(path):
        table = pq.ParquetFile(path, page_checksum_verification=True).read(use_threads=False)
        return {name: table[name].to_numpy() for name in table.column_names}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
        raise UserError(
            f"the record of rows {path} is damaged.\n"
            "  Restore it from a copy. If you delete it, the rows that it kept apart are forgotten."
        ) from None
