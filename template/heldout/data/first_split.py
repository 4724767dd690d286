"""Train, validation and test: as the source gives them, as the project recorded them, or anew."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from heldout.data import record
from heldout.data.hashing import count_distinct, hash_rows, look_up, numbered
from heldout.data.identity import column_keys, find_copies, find_units, is_counter, own_columns
from heldout.data.loading import Loaded
from heldout.data.names import match, plain, target_columns
from heldout.data.pool import Pool
from heldout.data.record import Header
from heldout.data.splitters import LEFT_OUT, at_random, by_time
from heldout.errors import UserError
from heldout_callbacks import Finding

SIDES = ("train", "val", "test")
UNRECOGNIZED = 0.2  # stop when this share of the test rows has gone, and as many others have come
DRIFT = 2  # time is cut anew once a side is this many times too large or too small


@dataclass(frozen=True)
class FirstSplit:
    sides: np.ndarray  # of every row: a place in SIDES, or LEFT_OUT
    ids: np.ndarray
    pool: Pool
    path: Path | None  # of the record
    findings: list[Finding]


def first_split(loaded: Loaded, root: Path) -> FirstSplit:
    settings = loaded.settings
    sides, shares, findings = _given_sides(loaded)
    index = np.flatnonzero(sides == 0)
    copies = find_copies(loaded)
    header = _new_header(loaded, root, shares, natural=copies is None)
    path = record.record_path(root, header.source, header.scheme)
    headers = record.headers(root) if len(shares) > 1 else {}
    source = path if path in headers else _same_rows(loaded, header, headers)
    earlier = headers[source] if source else None
    if earlier and len(match(earlier.columns, own_columns(loaded))) == len(earlier.columns):
        header = replace(header, columns=earlier.columns, numbered=earlier.numbered)
    ids, contents = _contents(loaded, header)
    named_by = settings.id or settings.group
    keys = column_keys(loaded, named_by, contents) if named_by else contents
    pool = Pool.of(loaded, find_units(loaded, keys, copies))
    if len(shares) == 1:
        return FirstSplit(sides, ids, pool, None, findings)

    now = {"contents": contents[index], "key": keys[index] * np.uint64(bool(named_by))}
    old = record.read_rows(source) if source else None
    fixed, cuts = None, pool.cuts(index, list(shares.values()))
    if old and earlier and _has_drifted(pool, index, earlier.cuts, cuts):
        old = None
        findings.append(_new_test_set(path, "the data has changed so much that the time cut moved"))
    elif not old and (others := [h for h in headers.values() if h.source == header.source]):
        findings.append(_new_test_set(path, _difference(header, others)))
    if old and earlier:
        by = "key" if header.key and header.key == earlier.key else "contents"
        found, gone = look_up(old[by], now[by]), look_up(now[by], old[by]) < 0
        fixed, cuts = np.where(found >= 0, old["side"][found], LEFT_OUT), np.array(earlier.cuts)
        if source == path and (settings.group or not settings.time):
            findings += _check_recognized(path, earlier, loaded, old, gone, now[by][found < 0])
        if by == "key" and settings.id and not header.numbered:
            # To the ledger, a corrected row is still the row that it was.
            now["contents"] = ids[index] = np.where(found >= 0, old["contents"][found], ids[index])

    dealt, parts = pool.divide(index, list(shares.values()), cuts=cuts, fixed=fixed)
    pool.require(index, parts, [f"{side} rows" for side in shares])
    sides[index] = np.array([*map(SIDES.index, shares), LEFT_OUT])[parts]
    if left := int((parts == LEFT_OUT).sum()):
        findings.append(_left_out(left, loaded))
    once = look_up(now["contents"] + now["key"], now["contents"] + now["key"]) == np.arange(
        len(index)
    )
    rows = {**now, "side": dealt, "gone": np.zeros(len(index), bool)}
    rows = {name: values[once & (dealt != LEFT_OUT)] for name, values in rows.items()}
    if old:
        kept = {**old, "gone": gone}
        rows = {name: np.append(values, kept[name][gone]) for name, values in rows.items()}
    header = replace(header, cuts=cuts.tolist())
    if source != path or header != earlier or not old or _digest(rows) != _digest(old):
        record.write(path, header, rows)
    return FirstSplit(sides, ids, pool, path, findings)


def _digest(rows: dict[str, np.ndarray]) -> list[int]:
    return [int(values.astype(np.uint64).sum()) for values in rows.values()]


def _given_sides(loaded: Loaded) -> tuple[np.ndarray, dict[str, float], list[Finding]]:
    """What the source decides, and the shares in which its training rows are to be divided."""
    settings, given = loaded.settings, loaded.rows.given
    sides = np.zeros(len(loaded.usable), np.int8)
    if given is not None:
        sides = np.select([given == side for side in SIDES], range(3), LEFT_OUT).astype(np.int8)
    sides[~loaded.usable] = LEFT_OUT
    if not (sides == 0).any():
        raise UserError("no row is both marked `train` and has a target.\n  Check the splits.")
    wanted = {"val": settings.val_share, "test": settings.test_share}
    carved = {s: share for s, share in wanted.items() if share and SIDES.index(s) not in sides}
    findings = []
    if given is not None and "test" in carved:
        message = "the source has no labelled test rows, so some were taken from its training rows."
        fix = "to have no test set, pass --data.test_share=0"
        findings.append(Finding("no-test-split", "data", "note", "", message, fix))
    return sides, {"train": round(1 - sum(carved.values()), 9), **carved}, findings


def _new_header(loaded: Loaded, root: Path, shares: dict[str, float], natural: bool) -> Header:
    settings = loaded.settings
    source = settings.source
    path = Path(
        source[min(source, key=lambda n: "train" not in n)]
        if isinstance(source, dict)
        else source or ""
    )
    scheme: dict[str, Any] = {
        "target": sorted(map(plain, target_columns(settings))),
        **{key: plain(getattr(settings, key) or "") for key in ("group", "time", "split")},
        "gap": Pool.gap_of(loaded),
        **{f"{side}_share": shares.get(side, 0.0) for side in SIDES[1:]},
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


def _contents(loaded: Loaded, header: Header) -> tuple[np.ndarray, np.ndarray]:
    """Each row's hash, and the same with natural repeats told apart."""
    columns = list(match(header.columns, own_columns(loaded)).values())
    ids = hash_rows(loaded.contents, columns)
    if not header.numbered:
        return ids, ids.copy()
    return ids, numbered(ids + hash_rows(loaded.contents, target_columns(loaded.settings)))


def _same_rows(loaded: Loaded, header: Header, headers: dict[Path, Header]) -> Path | None:
    """The record of these rows under another name: of a file that was moved, cut or added to."""
    shared, hashed = {}, {}
    for path, other in headers.items():
        covered = len(match(other.columns, own_columns(loaded))) == len(other.columns)
        if other.scheme == header.scheme and covered:
            recipe = (*other.columns, other.numbered)
            if recipe not in hashed:
                hashed[recipe] = np.unique(_contents(loaded, other)[1])
            known = record.read_rows(path)["contents"]
            count = (look_up(known, hashed[recipe]) >= 0).sum()
            if count > min(len(known), len(hashed[recipe])) / 2:
                shared[path] = count
    return max(shared, key=shared.__getitem__, default=None)


def _has_drifted(pool: Pool, index: np.ndarray, recorded: list[float], fresh: np.ndarray) -> bool:
    if pool.times is None:
        return False
    times = pool.times[index]
    old, new = (
        np.bincount(by_time(times, cuts, 0), minlength=len(fresh) + 1)
        for cuts in (np.array(recorded), fresh)
    )
    return bool(((old > DRIFT * new) | (new > DRIFT * old)).any())


def _check_recognized(
    path: Path,
    earlier: Header,
    loaded: Loaded,
    old: dict[str, np.ndarray],
    gone: np.ndarray,
    unknown: np.ndarray,
) -> list[Finding]:
    """Rows that went while others came may be the same rows, edited, and about to change sides."""
    held_out = (old["side"] == old["side"].max()) & ~old["gone"]
    if not (lost := int((held_out & gone).sum())) or not len(unknown):
        return []
    share = min(
        lost / held_out.sum(), len(unknown) / min((~old["gone"]).sum(), loaded.usable.sum())
    )
    message = (
        f"{lost:,} of the {held_out.sum():,} test rows recorded in {path} cannot be recognized, "
        f"and {len(unknown):,} rows are new. If those are the same rows, edited, "
    )
    if share <= UNRECOGNIZED:
        fix = "name a column of ids with --data.id, so that rows are known after an edit"
        message += "some have changed sides."
        return [Finding("test-rows-changed", "data", "warning", "", message, fix)]
    present = match(earlier.columns, own_columns(loaded))
    missing = [name for name in earlier.columns if name not in present]
    undo = (
        f"Put back the column {missing[0]!r} (data.drop leaves it out)"
        if missing
        else "Undo the change"
    )
    raise UserError(
        f"the data has changed: {message}they would be trained on.\n"
        f"  {undo}, or delete that file to start a new test set. With --data.id, rows are known "
        "after an edit."
    )


def _difference(header: Header, others: list[Header]) -> str:
    changes = [[k for k, v in header.scheme.items() if o.scheme.get(k) != v] for o in others]
    return " and ".join(f"data.{key}" for key in min(changes, key=len)) + " changed"


def _new_test_set(path: Path, reason: str) -> Finding:
    message = (
        f"{reason}, so a new test set was started, in {record.FOLDER}/{path.name}. "
        "Earlier runs have other validation and test rows, and may have trained on these."
    )
    return Finding("new-test-set", "data", "note", "", message, "")


def _left_out(count: int, loaded: Loaded) -> Finding:
    settings = loaded.settings
    reason = "they tie together rows that are recorded on different sides"
    if settings.time:
        reason = "they lie in a gap" + (
            ", or outside their group's period" if settings.group else ""
        )
    message = f"{count:,} rows are left unused, since {reason}."
    return Finding("rows-left-out", "data", "note", "", message, "")
