"""The record of every look at a test set, that is, of each set of weights scored on it.

The file has one JSON object a line, and is only appended to. `weights` is a hash of the weights.
The ledger is meant to be committed, so it names a test set by one digest. The row hashes that show
how far two test sets overlap lie beside it, in a folder that git ignores.
"""

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from heldout_callbacks.findings import Finding
from heldout_callbacks.fingerprints import Digest, Fingerprint, SketchStore
from heldout_callbacks.local_files import LOCAL_FOLDER, replace_file

FORMAT = 2
NAME = "test-ledger.jsonl"
LOCK_SECONDS = 60
_KEYS = {"look": {"time", "reason", "partial"}, "scores": {"scores"}}
_MARKERS = ("pyproject.toml", ".git", NAME, "splits/*.split")
Entry = dict[str, Any]


class LedgerError(RuntimeError):
    """The ledger cannot be read or written."""


def project_root(start: str | Path | None = None) -> Path:
    """The nearest folder upward with a pyproject.toml, .git, a ledger or a recorded split.

    Args:
        start: Where to begin, such as a run folder. If it lies in no project, or is not given,
            the search begins at the working directory, which is also the last resort.

    Example:
        project_root("runs/first") / "splits"
    """
    for here in (Path(start or ".").resolve(), Path.cwd()):
        for folder in (here, *here.parents):
            if any(any(folder.glob(marker)) for marker in _MARKERS):
                return folder
    return Path.cwd()


def ledger_path(root: str | Path | None = None) -> Path:
    """The file that `HELDOUT_LEDGER` names, else the ledger of the project at `root`."""
    named = os.environ.get("HELDOUT_LEDGER")
    if named:
        return Path(named).absolute()
    return Path(root or project_root()) / NAME


def read(path: Path) -> list[Entry]:
    """Return every entry. A damaged line raises `LedgerError`, since it could hide a look."""
    entries: list[Entry] = []
    looked = set()
    for number, line in enumerate(_intact(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
            if entry["format"] > FORMAT:
                raise LedgerError(
                    f"{path} has format {entry['format']}, and this release reads up to {FORMAT}; "
                    "upgrade heldout"
                )
            if entry["event"] == "look":
                SketchStore.validate(entry["test_set"])
                looked.add(entry["weights"])
            if entry["weights"] not in looked or not _KEYS[entry["event"]] <= entry.keys():
                raise ValueError
        except (ValueError, LookupError, TypeError):
            raise LedgerError(
                f"line {number} of {path} is damaged; restore the file from version control, "
                "or repair it so that each line is one whole entry"
            ) from None
        entries.append(entry)
    return entries


def _intact(path: Path) -> bytes:
    """The file's bytes, without a last line that a killed process left half written.

    Dropping that line hides no look, because a look is written before scoring starts.
    """
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return b""
    last = content[content.rfind(b"\n") + 1 :]
    try:
        json.JSONDecoder().raw_decode(last.decode())
    except ValueError:
        start = b'{"format": '
        if last[: len(start)] == start[: len(last)] and not last.endswith(b"}}"):
            return content[: len(content) - len(last)]
    return content


def looks_at(test_set: Fingerprint | Digest, path: Path) -> list[Entry]:
    """An entry for each set of weights that was scored on this test set, the earliest first."""
    store = _store(path)
    sketch, digest = store.find(test_set), store.digest_of(test_set)
    looks: dict[str, Entry] = {}
    for entry in _looks(path):
        theirs = store.find(entry["test_set"])
        if sketch and theirs:
            same = sketch.is_same_set(theirs)
        else:
            same = digest == store.digest_of(entry["test_set"])
        # A full entry replaces a partial one, which knew only the first batch of a stream.
        if same and looks.setdefault(entry["weights"], entry)["partial"]:
            looks[entry["weights"]] = entry
    return list(looks.values())


def count_looks(fingerprint: Fingerprint | Digest, path: str | Path | None = None) -> int:
    """How many sets of weights have been scored on a test set.

    Args:
        fingerprint: The test set, as `Guards.test_set` gives it after a test.
        path: The ledger, if it is not the present project's.

    Example:
        count_looks(guards.test_set)
    """
    return len(looks_at(fingerprint, Path(path or ledger_path())))


def caveats(test_set: Fingerprint | Digest, weights: str, path: Path) -> list[Finding]:
    """Return notes on earlier looks, with other weights, that `count_looks` does not count.

    Their test set either overlaps this one, or has no row hashes on this machine to compare.
    """
    store = _store(path)
    sketch = store.find(test_set)
    counted = {weights, *(look["weights"] for look in looks_at(test_set, path))}
    unknown, overlaps = [], []
    for look in _looks(path):
        if look["weights"] in counted or look["partial"]:
            continue
        theirs = store.find(look["test_set"])
        if not theirs:
            unknown.append(look)
        elif sketch and sketch.overlaps(theirs):
            overlaps.append((sketch.share_in(theirs), look["time"]))
    notes = []
    if overlaps:
        share, time = max(overlaps)
        message = (
            f"{share:.1%} of these test rows were in another test set, which was scored at {time}. "
            "A choice that followed from that score has made this one a little optimistic."
        )
        notes.append(Finding("test-rows-seen", "test_set", "note", "", message, ""))
    if unknown:
        message = (
            f"it was not checked whether these test rows overlap those of {len(unknown)} earlier "
            f"look(s), the first at {unknown[0]['time']}: their row hashes are not on this machine."
        )
        fix = f"fetch {LOCAL_FOLDER}/test-sets/ from whoever made those looks"
        notes.append(Finding("looks-not-compared", "test_set", "note", "", message, fix))
    return notes


def remember(test_set: Fingerprint, path: Path) -> None:
    """Keep a test set's row hashes, so that a teammate's look at it can be compared here."""
    _store(path).add(test_set)


def enter_look(
    path: Path, test_set: Fingerprint, weights: str, reason: str | None, partial: bool = False
) -> tuple[bool, list[Entry]]:
    """Record a look, and return whether it was allowed and all the test set's looks so far.

    New weights need a `reason` if other weights were already scored on this test set. A `partial`
    look knows only the first rows of a stream. One lock covers the decision and the entry, so two
    jobs cannot both be first.
    """
    commit, store = _commit(path.parent) or _commit(Path.cwd()), _store(path)
    upgrade(path)
    with _lock(path):
        digest = store.add(test_set)
        looks = looks_at(test_set, path)
        others = [look for look in looks if look["weights"] != weights]
        own = [look for look in looks if look["weights"] == weights]
        again = any(not look["partial"] for look in own)
        if others and not again and not reason:
            return False, others
        if again and (partial or any(look["test_set"] == digest for look in own)):
            return True, looks
        entry = _append(
            path, "look", weights, commit=commit, reason=reason, partial=partial, test_set=digest
        )
    return True, [*others, entry]


def upgrade(path: Path) -> None:
    """Move the row hashes of any entries in format 1 out of the ledger, and say so."""
    if all(entry["format"] == FORMAT for entry in read(path)):
        return
    with _lock(path):
        entries, store = read(path), _store(path)
        for entry in entries:
            if entry["format"] == 1 and entry["event"] == "look":
                entry["test_set"] = store.add(entry["test_set"])
            entry["format"] = FORMAT
        replace_file(path.resolve(), "".join(json.dumps(entry) + "\n" for entry in entries))
    print(
        f"{path} held hashes of test rows, against which a guessed row can be checked. They have "
        f"been moved to {LOCAL_FOLDER}/, and every look still counts. Earlier commits still hold "
        "them.",
        file=sys.stderr,
    )


def enter_scores(path: Path, weights: str, scores: Mapping[str, float]) -> None:
    finite = {name: value if math.isfinite(value) else None for name, value in scores.items()}
    with _lock(path):
        if all((e["weights"], e.get("scores")) != (weights, finite) for e in read(path)):
            _append(path, "scores", weights, scores=finite)


def _looks(path: Path) -> list[Entry]:
    return [entry for entry in read(path) if entry["event"] == "look"]


def _store(path: Path) -> SketchStore:
    return SketchStore(path.resolve().parent)


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    marker = path.with_name(f".{path.name}.lock")
    try:
        with FileLock(marker, timeout=LOCK_SECONDS):
            yield
    except Timeout:
        # The system frees the lock when its holder dies, but not where there is no flock.
        raise LedgerError(
            f"{path} has been locked for {LOCK_SECONDS} seconds; "
            f"if no other job is using it, delete {marker}"
        ) from None


def _append(path: Path, event: str, weights: str, **details: Any) -> Entry:
    time = datetime.now(UTC).isoformat(timespec="seconds")
    entry = {"format": FORMAT, "event": event, "time": time, "weights": weights, **details}
    intact = _intact(path)
    separator = b"\n" if intact and not intact.endswith(b"\n") else b""
    with path.open("ab") as file:
        file.truncate(len(intact))
        file.write(separator + json.dumps(entry).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
    return entry


def _commit(folder: Path) -> str | None:
    try:
        git = subprocess.run(
            ["git", "rev-parse", "--verify", "HEAD"], cwd=folder, capture_output=True, text=True
        )
    except OSError:
        return None
    return git.stdout.strip() if git.returncode == 0 else None
