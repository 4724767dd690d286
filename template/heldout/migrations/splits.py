"""Upgrading a project's `splits/` from releases 0.1.0 and 0.2.0, whose records disclosed the data.

Each old record moves to `.heldout/earlier/`. Where its data can still be read, it becomes a
snapshot, which is a local copy of the rows with their splits. Otherwise the old file stands in for
one, as far as it can.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from heldout.config.data import DataSettings
from heldout.data.read.names import plain, target_columns
from heldout.data.split.record import FOLDER, SplitRecord, read_records
from heldout.data.split.snapshot import Snapshot, project_folder
from heldout.data.split.source import Source, source_name
from heldout.errors import UserError
from heldout.migrations import splits_format_1, splits_format_2
from heldout_callbacks import Finding, ledger
from heldout_callbacks.local_files import LOCAL_FOLDER

EARLIER = "earlier"
FORMATS = {1: splits_format_1, 2: splits_format_2}
Reader = Callable[[DataSettings], Source]


def upgrade(root: Path, present: Source, read: Reader) -> tuple[list[Snapshot], list[Finding]]:
    """Upgrade any old records. Returns the stand-ins for snapshots, and a note if any was upgraded.

    Args:
        root: The project.
        present: The data that is about to be split.
        read: Loads the data that some settings name, for the records of other sources.
    """
    news = []
    if _still_committed(root):
        with FileLock(project_folder(root, EARLIER) / ".lock"):  # the ranks of a job start together
            news = _move(root, present, read)
    kept = root / LOCAL_FOLDER / EARLIER
    stand_ins: list[Snapshot] = []
    records = read_records(root) if kept.exists() else {}
    for path in sorted(kept.glob("*.2.split")):
        snapshot = splits_format_2.coarse_snapshot(path)
        snapshot.record = records.get(snapshot.record.key, snapshot.record)
        stand_ins.append(snapshot)
    for path in sorted(kept.glob("*.1.split")):
        _retry_first_format(path, root, present)
    return stand_ins, news


def _still_committed(root: Path) -> list[Path]:
    """The old records, which are Parquet files and not JSON."""
    found = []
    for path in sorted((root / FOLDER).glob("*.split")):
        with suppress(OSError), path.open("rb") as file:  # another process may just have moved it
            if file.read(4) == b"PAR1":
                found.append(path)
    return found


def _move(root: Path, present: Source, read: Reader) -> list[Finding]:
    described = {path: splits_format_2.read_earlier(path)[0] for path in _still_committed(root)}
    if not described:
        return []
    print(
        f"Upgrading {root / FOLDER}, which reads the data of its {len(described)} records once. "
        "They could disclose that data, and earlier commits still hold them.",
        file=sys.stderr,
    )
    of_runs, compared = list(_settings_of_runs(root)), list[str]()
    numbers = {path: each.get("header", {}).get("number", 0) for path, each in described.items()}
    for path in sorted(numbers, key=numbers.__getitem__):
        version = described[path]["format"]
        record = FORMATS[version].record_of(path)
        sources = chain([present], _sources_of(record, root, of_runs, read))
        snapshots = (FORMATS[version].snapshot_of(path, record, source) for source in sources)
        snapshot = next(filter(None, snapshots), None)
        record = snapshot.record if snapshot else record
        record = replace(record, compared=sorted(set(compared) - {record.key}))
        compared.append(record.key)
        # The old file goes last, so that a kill loses nothing.
        folder, ending = project_folder(root, EARLIER), "done" if snapshot else "split"
        if snapshot:
            snapshot.record = record
            snapshot.save(root)
        else:
            record.write(root)
        path.replace(folder / f"{path.stem}.{version}.{ending}")
    with suppress(ledger.LedgerError, OSError):  # `final` says what is wrong with it
        ledger.upgrade(ledger.ledger_path(root))
    message = (
        f"the records in {FOLDER}/ came from an earlier release, and held enough to recover cells "
        "and labels. They now hold only digests, and the same rows stay test rows. Earlier commits "
        "still hold the old records."
    )
    fix = (
        f"commit {FOLDER}/ and the ledger. If the data is private and the repository is not, "
        "remove both from its history"
    )
    return [Finding("records-upgraded", "data", "note", "", message, fix)]


def _sources_of(
    record: SplitRecord, root: Path, of_runs: list[DataSettings], read: Reader
) -> Iterator[Source]:
    """The record's file as the project's runs read it, and then as the record describes it."""
    if not (root / record.source).exists():
        return  # nothing is downloaded for this
    scheme = record.scheme
    distinct = {
        repr(settings): settings
        for settings in of_runs
        if source_name(settings, root) == record.source
        and sorted(map(plain, target_columns(settings))) == scheme.target
    }
    roles: dict[str, Any] = {"id": scheme.id, "group": scheme.group, "time": scheme.time}
    described = DataSettings(record.source, scheme.modality, scheme.target, **roles)  # type: ignore[arg-type]
    for settings in [*distinct.values(), described]:
        with suppress(UserError):
            yield read(settings)


def _settings_of_runs(root: Path) -> Iterator[DataSettings]:
    known = {each.name for each in fields(DataSettings)}
    for path in sorted(root.glob("runs/*/recipe.yaml")):
        with suppress(OSError, yaml.YAMLError, LookupError, TypeError, ValueError):
            then = json.loads(path.with_name("summary.json").read_bytes())["root"]
            data = yaml.safe_load(path.read_text().replace(f"{then}/", ""))["data"]
            yield DataSettings(**{key: value for key, value in data.items() if key in known})


def _retry_first_format(path: Path, root: Path, present: Source) -> None:
    """Upgrade a format 1 record if `present` has its rows, which it knows only by whole-row hashes.

    Raises UserError if `present` is the record's file, but has changed too much to match.
    """
    record = splits_format_1.record_of(path)
    record = read_records(root).get(record.key, record)
    snapshot, ours = splits_format_1.snapshot_of(path, record, present), present.record(root)
    if snapshot:
        snapshot.save(root)
        path.replace(path.with_suffix(".done"))
    elif ours.source == record.source and not ours.scheme.test_set:
        raise UserError(
            f"the rows of {record.source} cannot be matched: an earlier release recorded them, "
            "and the file has since changed. Test rows might be trained on. Do one of these:\n"
            "  - run `heldout audit` once on the file as it was\n"
            "  - start a new test set, and accept that the old one may be trained on: "
            "--data.test_set=NAME"
        )
