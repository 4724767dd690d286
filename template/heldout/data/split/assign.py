"""Train, validation and test: as the source gives them, as the project recorded them, or anew."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from heldout.data.loading import Loaded
from heldout.data.read.names import plain, target_columns
from heldout.data.split import legacy
from heldout.data.split.hashing import count_distinct, hash_rows, look_up
from heldout.data.split.identity import column_keys, content_ids, find_groups, told_apart
from heldout.data.split.near_duplicates import tie
from heldout.data.split.partition import LEFT_OUT
from heldout.data.split.recall import Recall, nearness
from heldout.data.split.record import FOLDER, SPLITS, TEST, TRAIN, Header, Record, read_header
from heldout.data.split.relatives import Relatives
from heldout.data.split.splitter import Splitter, time_gap
from heldout.errors import UserError
from heldout_callbacks import Finding


@dataclass(frozen=True)
class FirstSplit:
    """The split before folds, fractions and reserved rows."""

    record: Record
    path: Path
    splitter: Splitter
    news: list[Finding]  # what happened when it was recorded, which is said once

    @property
    def findings(self) -> list[Finding]:
        return [Finding(**finding) for finding in self.record.header.findings]  # type: ignore[arg-type]


def first_split(loaded: Loaded, root: Path) -> FirstSplit:
    """Data that is just as recorded is not looked at again. Any other gets a record of its own."""
    header = _new_header(loaded, root)
    path = _record_path(loaded, root, header)
    news: list[Finding] = []
    if path.exists():
        record = Record.read(path)
    else:
        try:
            record, news = _record(loaded, header, path)
        except FileNotFoundError:  # another process has replaced a record meanwhile
            record, news = _record(loaded, header, path)
    return FirstSplit(record, path, Splitter.of(loaded, record.groups), news)


def _record(loaded: Loaded, header: Header, path: Path) -> tuple[Record, list[Finding]]:
    settings = loaded.settings
    given, fractions = _given_splits(loaded)
    relatives = Relatives.find(loaded)
    sketch, ids = relatives.sketch, content_ids(loaded, natural=relatives.copies is None)
    named_by = settings.id or settings.group
    keys = column_keys(loaded, named_by, ids) if named_by else np.zeros_like(ids)

    recall = Recall(header, sketch, ids, keys)
    stored = {file: read_header(file) for file in sorted(path.parent.glob("*.split"))}
    headers = {file: fields["header"] for file, fields in stored.items() if fields["format"] > 1}
    outgrown = []
    for file in sorted(headers, key=lambda file: nearness(header, headers[file])):
        if (recall.assigned[given != LEFT_OUT] == LEFT_OUT).any():
            recall.consult(file, earlier := Record.read(file))
            same = (earlier.header.source, earlier.header.scheme) == (header.source, header.scheme)
            if same and (look_up(sketch.checksums, earlier.sketch.checksums) >= 0).all():
                outgrown.append(file)
    for file in sorted(
        stored.keys() - headers, key=lambda f: (stored[f]["source"] != header.source, f)
    ):
        legacy.consult(recall, loaded, file, stored[file], [h["source"] for h in headers.values()])
    news, ids = recall.check(), recall.ids

    chance = ids
    if count_distinct(ids) < len(ids):  # equal rows that are no copies each get their own draw
        copies = relatives.copies
        copied = copies is not None and copies == copies[look_up(ids, ids)]
        chance = np.where(copied, ids, told_apart(loaded, ids))
    groups = column_keys(loaded, named_by, chance) if named_by else chance
    groups = find_groups(loaded, groups, relatives.copies)
    if not settings.group:  # which says better what belongs together
        groups = tie(groups, relatives.likely)
    assigned, splits, findings = _divide(Splitter.of(loaded, groups), given, fractions, recall)
    findings += relatives.findings(loaded, splits)
    header = replace(
        header,
        number=1 + max((fields["number"] for fields in headers.values()), default=0),
        findings=[asdict(finding) for finding in findings],
    )
    record = Record(header, sketch, ids, keys, groups, assigned, splits)
    record.write(path)
    for file in outgrown:
        if file != path:
            file.unlink(missing_ok=True)
    return record, news + recall.news(path, splits)


def _divide(
    splitter: Splitter, given: np.ndarray, fractions: dict[int, float], recall: Recall
) -> tuple[np.ndarray, np.ndarray, list[Finding]]:
    """The split that each row belongs to, and the one that it can be used in."""
    # A row that has no target for now keeps its place.
    assigned, splits = np.where(given == LEFT_OUT, recall.assigned, given), given.copy()
    if len(fractions) == 1:
        return assigned, splits, []
    index, sizes = np.flatnonzero(given == TRAIN), list(fractions.values())
    places = np.array([*fractions, LEFT_OUT], np.int8)
    fixed, periods = (
        look_up(places[:-1], known[index]) for known in (recall.assigned, recall.splits)
    )
    cuts = splitter.recorded_cuts(index, sizes, periods)
    # Test rows kept from another kind of split may have relatives everywhere.
    groups, kept = splitter.groups[index], fixed != LEFT_OUT
    tangled = TRAIN not in fixed and np.isin(groups, groups[kept]).sum() > 1.5 * kept.sum()
    anew = cuts is None or tangled or not kept.any()
    belongs, parts = splitter.divide(index, sizes, cuts=cuts, fixed=None if anew else fixed)
    splitter.require(index, parts, [f"{SPLITS[split]} rows" for split in fractions])
    assigned[index], splits[index] = places[belongs], places[parts]
    findings = _left_out(int((parts == LEFT_OUT).sum()), splitter.loaded)
    if splitter.loaded.rows.given is not None and TEST in fractions:
        message = "the source has no labelled test rows, so some were taken from its training rows."
        fix = "to have no test set, pass --data.test_share=0"
        findings.append(Finding("no-test-split", "data", "note", "", message, fix))
    return assigned, splits, findings


def _given_splits(loaded: Loaded) -> tuple[np.ndarray, dict[int, float]]:
    """What the source decides, and the fractions in which its training rows are to be divided."""
    settings, given = loaded.settings, loaded.rows.given
    splits = np.zeros(len(loaded.usable), np.int8)
    if given is not None:
        splits = np.select([given == name for name in SPLITS], range(3), LEFT_OUT).astype(np.int8)
    splits[~loaded.usable] = LEFT_OUT
    if TRAIN not in splits:
        raise UserError(
            "no row is left to train on.\n  Check data.split, data.time and the target."
        )
    wanted = enumerate((settings.val_share, settings.test_share), 1)
    taken = {split: share for split, share in wanted if share and split not in splits}
    return splits, {TRAIN: 1 - sum(taken.values()), **taken}


def _new_header(loaded: Loaded, root: Path) -> Header:
    settings, source = loaded.settings, loaded.settings.source
    if isinstance(source, dict):
        source = source[min(source, key=lambda name: "train" not in name.casefold())]
    path = Path(source or "")
    roles = {key: getattr(settings, key) for key in ("id", "group", "time")}
    scheme = {
        "target": sorted(map(plain, target_columns(settings))),
        **{key: [plain(name)] if name else [] for key, name in roles.items()},
        "split": loaded.rows.given is not None,
        "gap": time_gap(loaded),
        "val_share": settings.val_share,
        "test_share": settings.test_share,
    }
    return Header(
        (path.relative_to(root) if path.is_relative_to(root) else path).as_posix(), scheme
    )


def _record_path(loaded: Loaded, root: Path, header: Header) -> Path:
    described = [header.source, header.scheme, loaded.settings.input]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    digest.update(hash_rows(loaded.contents, loaded.contents.column_names, exact=True).data)
    digest.update(_given_splits(loaded)[0].data)
    name = re.sub(r"[^A-Za-z0-9_]+", "-", Path(header.source).stem)[:40].strip("-") or "data"
    return root / FOLDER / f"{name}-{digest.hexdigest()[:12]}.split"


def _left_out(count: int, loaded: Loaded) -> list[Finding]:
    reason = "tie together rows that are recorded in different splits"
    if loaded.settings.time:
        reason = "lie outside their group's period" if loaded.settings.group else "lie in a gap"
    message = f"{count:,} rows are left unused, since they {reason}."
    return [Finding("rows-left-out", "data", "note", "", message, "")] if count else []
