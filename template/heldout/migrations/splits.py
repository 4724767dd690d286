"""Upgrading a project's `splits/` from releases 0.1.0 and 0.2.0, whose records disclosed the data.

Each old record moves to `.heldout/earlier/`. Where its data can still be read, it becomes a
snapshot with that data's cells. Otherwise the old file stands in for one, as far as it can.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from filelock import FileLock

from heldout.config.data import DataSettings
from heldout.data.read.names import match, plain, target_columns
from heldout.data.split.hashing import hash_column, hash_rows, look_up, numbered
from heldout.data.split.identity import own_columns, told_apart
from heldout.data.split.partition import LEFT_OUT
from heldout.data.split.record import (
    FOLDER,
    TEST,
    TRAIN,
    VAL,
    Scheme,
    SplitRecord,
    digest,
    hashed_names,
    read_records,
)
from heldout.data.split.snapshot import Snapshot, project_folder
from heldout.data.split.source import Source, source_name
from heldout.errors import UserError
from heldout.migrations.split_records import coarse_snapshot, is_earlier, read_earlier
from heldout_callbacks import Finding, ledger
from heldout_callbacks.local_files import LOCAL_FOLDER

EARLIER = "earlier"
RECOGNIZED = 0.8  # of the rows: with fewer, a record of format 1 is not of this data
Reader = Callable[[DataSettings], Source]


def upgrade(root: Path, present: Source, read: Reader) -> tuple[list[Snapshot], list[Finding]]:
    """Upgrade any old records. Returns the stand-ins for snapshots, and a note if any was upgraded.

    Args:
        root: The project.
        present: The data that is about to be split.
        read: Reads other data.
    """
    news = []
    if _still_committed(root):
        with FileLock(project_folder(root, EARLIER) / ".lock"):  # the ranks of a job start together
            news = _move(root, present, read)
    kept = root / LOCAL_FOLDER / EARLIER
    stand_ins: list[Snapshot] = []
    records = read_records(root) if kept.exists() else {}
    for path in sorted(kept.glob("*.2.split")):
        snapshot = coarse_snapshot(path)
        snapshot.record = records.get(snapshot.record.key, snapshot.record)
        stand_ins.append(snapshot)
    for path in sorted(kept.glob("*.1.split")):
        _retry_first_format(path, root, present)
    return stand_ins, news


def _still_committed(root: Path) -> list[Path]:
    found = []
    for path in sorted((root / FOLDER).glob("*.split")):
        with suppress(OSError):  # another process has just moved it
            found += [path] if is_earlier(path) else []
    return found


def _move(root: Path, present: Source, read: Reader) -> list[Finding]:
    described = {path: read_earlier(path)[0] for path in _still_committed(root)}
    if not described:
        return []
    print(
        f"Upgrading {root / FOLDER}, which reads the data of its {len(described)} records once. "
        "They could disclose that data, and earlier commits still hold them.",
        file=sys.stderr,
    )
    sources, compared = _Sources(root, present, read), list[str]()
    for path in sorted(
        described, key=lambda path: described[path].get("header", {}).get("number", 0)
    ):
        version = described[path]["format"]
        convert = _from_first_format if version == 1 else _from_second_format
        snapshot, record = convert(path, sources)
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


class _Sources:
    """The data that old records may describe, each read once."""

    def __init__(self, root: Path, present: Source, read: Reader) -> None:
        self.root, self.present, self.read = root, present, read
        self.of_runs = list(_settings_of_runs(root))
        self._latest: tuple[str, Source | None] = ("", None)

    def candidates(self, name: str, scheme: Scheme) -> Iterator[Source]:
        """The present data, then that file as runs read it, and then as the record describes it."""
        yield self.present
        of_runs = [
            settings
            for settings in self.of_runs
            if source_name(settings, self.root) == name
            and sorted(map(plain, target_columns(settings))) == scheme.target
        ]
        roles: dict[str, Any] = {"id": scheme.id, "group": scheme.group, "time": scheme.time}
        described = DataSettings(name, scheme.modality, scheme.target, **roles)  # type: ignore[arg-type]
        for settings in [*{repr(each): each for each in of_runs}.values(), described]:
            if not (self.root / name).exists():
                return  # nothing is downloaded for this
            if self._latest[0] != repr(settings):
                self._latest = repr(settings), None
                with suppress(UserError):
                    self._latest = repr(settings), self.read(settings)
            if self._latest[1]:
                yield self._latest[1]


def _settings_of_runs(root: Path) -> Iterator[DataSettings]:
    known = {each.name for each in fields(DataSettings)}
    for path in sorted(root.glob("runs/*/recipe.yaml")):
        with suppress(OSError, yaml.YAMLError, LookupError, TypeError, ValueError):
            then = json.loads(path.with_name("summary.json").read_bytes())["root"]
            data = yaml.safe_load(path.read_text().replace(f"{then}/", ""))["data"]
            yield DataSettings(**{key: value for key, value in data.items() if key in known})


def _from_second_format(path: Path, sources: _Sources) -> tuple[Snapshot | None, SplitRecord]:
    """The snapshot of the very rows that were recorded, if they can be read, and the record."""
    old = coarse_snapshot(path)
    for source in sources.candidates(old.record.source, old.record.scheme):
        cells = source.loaded.contents
        if len(cells) != len(old.ids):
            continue
        found = look_up(numbered(old.checksums), numbered(hash_rows(cells, cells.column_names)))
        scheme = source.record(sources.root).scheme
        if (found < 0).any() or scheme.target != old.record.scheme.target:
            continue
        scheme = replace(old.record.scheme, modality=scheme.modality)
        record = replace(source.record(sources.root), source=old.record.source, scheme=scheme)
        ids, groups, assigned, splits = (
            each[found] for each in (old.ids, old.groups, old.assigned, old.splits)
        )
        snapshot = source.snapshot(record, ids, groups, assigned, splits, source.signatures())
        snapshot.findings = old.findings
        return snapshot, snapshot.record
    return None, replace(old.record, split_digest=old.split_digest())


def _from_first_format(path: Path, sources: _Sources) -> tuple[Snapshot | None, SplitRecord]:
    record = _first_format_record(path)
    for source in sources.candidates(record.source, record.scheme):
        snapshot = _first_format_snapshot(path, record, source)
        if snapshot:
            return snapshot, record
    return None, record


def _retry_first_format(path: Path, root: Path, present: Source) -> None:
    """Such a record knows a row only by a hash of all its cells, so it waits for that data."""
    record = _first_format_record(path)
    record = read_records(root).get(record.key, record)
    snapshot, ours = _first_format_snapshot(path, record, present), present.record(root)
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


def _first_format_record(path: Path) -> SplitRecord:
    described, arrays = read_earlier(path)
    then, defaults = described["scheme"], DataSettings()
    group, time = ("".join(then[role]) or None for role in ("group", "time"))
    scheme = Scheme(
        "images" if then["modality"] else "table",
        sorted(map(plain, then["target"])),
        None,
        group,
        time,
        split=bool(then["split"]),
        gap=0.0,
        val_share=float(then["val_share"] or defaults.val_share),
        test_share=float(then["test_share"] or defaults.test_share),
        test_set=None,
    )
    names, rows = hashed_names(described["columns"]), int((~arrays["gone"]).sum())
    return SplitRecord(described["source"], scheme, rows, names, digest(arrays["contents"]))


def _first_format_snapshot(path: Path, record: SplitRecord, source: Source) -> Snapshot | None:
    """The rows of this source that the record knows, or None if they are too few."""
    (described, old), loaded = read_earlier(path), source.loaded
    if sorted(map(plain, target_columns(loaded.settings))) != record.scheme.target:
        return None
    columns = match(described["columns"], own_columns(loaded))
    ids = hash_rows(loaded.contents, list(columns.values()))
    found = look_up(old["contents"], told_apart(loaded, ids) if described["numbered"] else ids)
    key = match([described["key"] or ""], loaded.contents.column_names)
    if key and loaded.settings.id in key.values() and not described["numbered"]:
        by_id = look_up(old["key"], hash_column(loaded.contents[loaded.settings.id]))
        found = np.where(found >= 0, found, by_id)
        ids = np.where(found >= 0, old["contents"][found], ids)
    if (found >= 0).sum() <= RECOGNIZED * min(len(found), record.rows):
        return None
    places = np.array([TRAIN, VAL, TEST] if described["scheme"]["val_share"] else [TRAIN, TEST])
    # Rows that the source put into a split of its own were not recorded.
    splits = np.where(source.given > TRAIN, source.given, LEFT_OUT).astype(np.int8)
    splits[found >= 0] = places[old["side"][found[found >= 0]]]
    rows, signatures = np.flatnonzero(splits != LEFT_OUT), source.signatures()
    return Snapshot(
        record,
        lambda: loaded.contents.take(rows),
        source.checksums[rows],
        ids[rows],
        ids[rows],
        splits[rows],
        splits[rows],
        None if signatures is None else signatures[rows],
    )
