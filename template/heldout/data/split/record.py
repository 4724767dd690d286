"""The committed record of a split: a small JSON file in a project's `splits/`.

It describes one version of some data by digests of all its rows together. Those let someone who has
the data check that they have the same split, and tell nothing to someone who lacks it.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from heldout.data.read.names import plain
from heldout.errors import UserError
from heldout.files import write_text

FORMAT = 3
FOLDER = "splits"
TRAIN, VAL, TEST = range(3)  # places in `read.split_names.SPLITS`
KEPT_NAMES = 32  # column-name hashes in a record: enough to tell if two tables share most names


@dataclass(frozen=True)
class Scheme:
    """The settings that a split followed. Column names are normalized by `plain`."""

    modality: str
    target: list[str]
    id: str | None
    group: str | None
    time: str | None
    split: bool  # whether the source has splits of its own
    gap: float
    val_share: float
    test_share: float
    test_set: str | None

    def differences(self, other: "Scheme") -> set[str]:
        names = (each.name for each in fields(self))
        return {name for name in names if getattr(self, name) != getattr(other, name)}

    def roles_in(self, names: Iterable[str]) -> dict[str, str]:
        """Which of a table's columns is the "target", the "id", the "group" and the "time"."""
        wanted = {"target": self.target[0], "id": self.id, "group": self.group, "time": self.time}
        spelt = {plain(name): name for name in names}
        return {role: spelt[name] for role, name in wanted.items() if name in spelt}


@dataclass(frozen=True)
class SplitRecord:
    """One version of some data under one scheme, and a digest of the split that it got."""

    source: str  # relative to the project, where it lies inside it
    scheme: Scheme
    rows: int
    columns: list[str]  # see `hashed_names`
    data_digest: str  # covers all cells, whatever the order of rows and columns
    split_digest: str = ""  # covers each row's split and id
    id_salt: str = ""  # mixed into new row ids, if they would equal those of another target
    compared: list[str] = field(default_factory=list)  # keys of the records it was matched with

    @cached_property
    def key(self) -> str:
        """A hash of the data and the scheme. It does not depend on the file's name."""
        described = json.dumps([asdict(self.scheme), self.data_digest], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[:12]

    @property
    def name(self) -> str:
        stem = re.sub(r"[^A-Za-z0-9_]+", "-", Path(self.source).stem)[:40].strip("-")
        return f"{stem or 'data'}-{self.key}"

    def is_unaware_of(self, other: "SplitRecord") -> bool:
        """Whether each was made without the other, as on two branches."""
        unaware = other.key not in self.compared and self.key not in other.compared
        return unaware and self.key != other.key

    def shares_columns_with(self, other: "SplitRecord") -> bool:
        """Whether over half of the narrower table's column names are in the wider one."""
        tables = [self.columns, other.columns]
        # Of a wide table only the lowest hashes are kept, so compare the range that both cover.
        limit = min((names[-1] for names in tables if len(names) == KEPT_NAMES), default="z")
        ours, theirs = ({name for name in names if name <= limit} for names in tables)
        return len(ours & theirs) > min(len(ours), len(theirs)) / 2

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    @classmethod
    def from_json(cls, stored: dict[str, Any], path: Path) -> Self:
        if stored["format"] > FORMAT:
            raise UserError(
                f"{path} has format {stored['format']}, and this release reads up to {FORMAT}.\n"
                "  Upgrade heldout."
            )
        values = {each.name: stored[each.name] for each in fields(cls)}
        values["scheme"] = Scheme(**stored["scheme"])
        return cls(**values)

    def write(self, root: Path) -> None:
        text = json.dumps(self.to_json(), indent=2, ensure_ascii=False)
        write_text(root / FOLDER / f"{self.name}.split", text + "\n")


def read_records(root: Path) -> dict[str, SplitRecord]:
    """The project's records, by key."""
    records = {}
    for path in sorted((root / FOLDER).glob("*.split")):
        try:
            record = SplitRecord.from_json(json.loads(path.read_bytes()), path)
        except (OSError, ValueError, LookupError, TypeError):
            raise UserError(
                f"the split record {path} is damaged.\n"
                "  Restore it from version control. After a merge conflict, keep either side."
            ) from None
        records[record.key] = record
    return records


def digest(hashes: np.ndarray) -> str:
    """A digest of row hashes in any order. Two digests do not reveal which row differs."""
    return hashlib.sha256(np.sort(hashes).astype("<u8").tobytes()).hexdigest()[:32]


def hashed_names(names: Iterable[str]) -> list[str]:
    """Short hashes of some column names. They are too short to confirm a guessed name."""
    hashes = {hashlib.sha256(plain(name).encode()).hexdigest()[:3] for name in names}
    return sorted(hashes)[:KEPT_NAMES]
