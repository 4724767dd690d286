"""Train, validation and test: as the source gives them, as the project recorded them, or anew."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from heldout.data.io.names import plain, target_columns
from heldout.data.loading import Loaded
from heldout.data.splits import record
from heldout.data.splits.hashing import count_distinct, hash_rows
from heldout.data.splits.identity import (
    column_keys,
    find_copies,
    find_groups,
    is_counter,
    own_columns,
)
from heldout.data.splits.partition import LEFT_OUT
from heldout.data.splits.recall import Earlier, hash_contents
from heldout.data.splits.record import Entries, Header
from heldout.data.splits.splitter import Splitter, time_gap
from heldout.errors import UserError
from heldout_callbacks import Finding

SIDES = ("train", "val", "test")


@dataclass(frozen=True)
class FirstSplit:
    sides: np.ndarray  # of every row: a place in SIDES, or LEFT_OUT
    ids: np.ndarray
    splitter: Splitter
    path: Path | None  # of the record; there is none if the source decides everything
    findings: list[Finding]


def first_split(loaded: Loaded, root: Path) -> FirstSplit:
    settings = loaded.settings
    sides, fractions, findings = _given_sides(loaded)
    copies = find_copies(loaded)
    header = _new_header(loaded, root, fractions, natural=copies is None)
    path = record.record_path(root, header)
    headers = record.headers(root) if len(fractions) > 1 else {}
    if earlier := Earlier.find(loaded, path, header.scheme, headers):
        header = earlier.continued(header, loaded)
    if path not in headers and (
        others := [h for h in headers.values() if h.source == header.source]
    ):
        findings.append(_new_test_set(path, _difference(header, others)))

    ids, contents = hash_contents(loaded, header)
    named_by = settings.id or settings.group
    keys = column_keys(loaded, named_by, contents) if named_by else contents
    splitter = Splitter.of(loaded, find_groups(loaded, keys, copies))
    if len(fractions) == 1:
        return FirstSplit(sides, ids, splitter, None, findings)

    index = np.flatnonzero(sides == 0)
    now = Entries.of(contents[index], keys[index] if named_by else None)
    cuts = splitter.cuts(index, list(fractions.values()))
    if earlier and splitter.has_drifted(index, np.array(earlier.header.cuts), cuts):
        earlier = None
        findings.append(_new_test_set(path, "the data has changed so that the time cut has moved"))
    if earlier:
        cuts = np.array(earlier.header.cuts)
        now, gone = earlier.recall(header, now)
        # Under a split by time alone, an edited row keeps its side without being recognized.
        if earlier.path == path and (settings.group or not settings.time):
            findings += earlier.check_recognized(loaded, now, gone)
        if settings.id and header.key == earlier.header.key and not header.numbered:
            now = now._replace(contents=earlier.first_contents(now))
            ids[index] = now.contents

    fixed = now.side if earlier else None
    assigned, parts = splitter.divide(index, list(fractions.values()), cuts=cuts, fixed=fixed)
    splitter.require(index, parts, [f"{side} rows" for side in fractions])
    sides[index] = np.array([*map(SIDES.index, fractions), LEFT_OUT])[parts]
    findings += _left_out(int((parts == LEFT_OUT).sum()), loaded)
    entries = now._replace(side=assigned).where(assigned != LEFT_OUT)
    if earlier:
        entries = entries.joined(earlier.entries._replace(gone=gone).where(gone))
    record.write(path, replace(header, cuts=cuts.tolist()), entries)
    return FirstSplit(sides, ids, splitter, path, findings)


def _given_sides(loaded: Loaded) -> tuple[np.ndarray, dict[str, float], list[Finding]]:
    """What the source decides, and the fractions in which its training rows are to be divided."""
    settings, given = loaded.settings, loaded.rows.given
    sides = np.zeros(len(loaded.usable), np.int8)
    if given is not None:
        sides = np.select([given == side for side in SIDES], range(3), LEFT_OUT).astype(np.int8)
    sides[~loaded.usable] = LEFT_OUT
    if not (sides == 0).any():
        raise UserError(
            "no row is left to train on.\n  Check data.split, data.time and the target."
        )
    wanted = {"val": settings.val_share, "test": settings.test_share}
    carved = {s: share for s, share in wanted.items() if share and SIDES.index(s) not in sides}
    findings = []
    if given is not None and "test" in carved:
        message = "the source has no labelled test rows, so some were taken from its training rows."
        fix = "to have no test set, pass --data.test_share=0"
        findings.append(Finding("no-test-split", "data", "note", "", message, fix))
    return sides, {"train": 1 - sum(carved.values()), **carved}, findings


def _new_header(loaded: Loaded, root: Path, fractions: dict[str, float], natural: bool) -> Header:
    settings, source = loaded.settings, loaded.settings.source
    if isinstance(source, dict):
        source = source[min(source, key=lambda name: "train" not in name.casefold())]
    path = Path(source or "")
    scheme: dict[str, Any] = {
        "target": sorted(map(plain, target_columns(settings))),
        **{key: plain(getattr(settings, key) or "") for key in ("group", "time", "split")},
        "modality": settings.modality == "images",  # a table and its text share a test set
        "gap": time_gap(loaded),
        **{f"{side}_share": fractions.get(side, 0.0) for side in SIDES[1:]},
    }
    columns = own_columns(loaded)
    if not natural:
        columns = [name for name in columns if not is_counter(loaded.contents[name])] or columns
    repeats = natural and count_distinct(hash_rows(loaded.contents, columns)) < len(loaded.usable)
    return Header(
        source=(path.relative_to(root) if path.is_relative_to(root) else path).as_posix(),
        scheme=scheme,
        columns=columns,
        numbered=repeats,
        key=plain(settings.id or settings.group or "") or None,
        cuts=[],
    )


def _difference(header: Header, others: list[Header]) -> str:
    changes = [[k for k, v in header.scheme.items() if o.scheme.get(k) != v] for o in others]
    return " and ".join(f"data.{key}" for key in min(changes, key=len) or ["source"]) + " changed"


def _new_test_set(path: Path, reason: str) -> Finding:
    message = (
        f"{reason}, so a new test set was started, in {record.FOLDER}/{path.name}. "
        "Earlier runs have other validation and test rows, and may have trained on these."
    )
    return Finding("new-test-set", "data", "note", "", message, "")


def _left_out(count: int, loaded: Loaded) -> list[Finding]:
    reason = "tie together rows that are recorded on different sides"
    if loaded.settings.time:
        reason = "lie outside their group's period" if loaded.settings.group else "lie in a gap"
    message = f"{count:,} rows are left unused, since they {reason}."
    return [Finding("rows-left-out", "data", "note", "", message, "")] if count else []
