"""Reading records of format 1, which knew a row only by one hash of all its cells."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from heldout.config.data import DataSettings
from heldout.data.loading import Loaded
from heldout.data.read.names import match
from heldout.data.split.hashing import hash_rows, look_up
from heldout.data.split.identity import own_columns, told_apart
from heldout.data.split.matching import FEW
from heldout.data.split.partition import LEFT_OUT
from heldout.data.split.recall import UNRECOGNIZED, Recall, unmatched
from heldout.data.split.record import FOLDER, TEST, TRAIN, VAL, read_arrays, read_header

_KEYS = ("target", "group", "time", "split", "val_share", "test_share")


def sources(root: Path) -> list[DataSettings]:
    """The data of such records and of their runs, to be recorded anew while it is still unedited.

    There is none once the project has a record in the present format.
    """
    headers = [read_header(path) for path in sorted((root / FOLDER).glob("*.split"))]
    if any(fields["format"] > 1 for fields in headers):
        return []
    found = []
    for path in sorted(root.glob("runs/*/recipe.yaml")):
        with suppress(OSError, yaml.YAMLError, LookupError, TypeError, ValueError):
            if not path.with_name("rows").exists():
                found.append(DataSettings(**yaml.safe_load(path.read_bytes())["data"]))
    for fields in headers:
        scheme = fields["scheme"]
        keys = {key: scheme[key] for key in _KEYS if scheme[key]}
        found.append(
            DataSettings(fields["source"], "images" if scheme["modality"] else "table", **keys)
        )
    return list({repr(settings): settings for settings in found}.values())


def consult(
    recall: Recall, loaded: Loaded, path: Path, fields: dict[str, Any], recorded: list[str]
) -> None:
    """As `Recall.consult`. `recorded` are the sources that have a record in the present format."""
    now, then, old = recall.header.scheme, fields["scheme"], read_arrays(path)
    if any("".join(now[key]) != "".join(then[key]) for key in ("target", "group", "time")):
        return
    columns = match(fields["columns"], own_columns(loaded))
    ids = hash_rows(loaded.contents, list(columns.values()))
    found = look_up(old["contents"], told_apart(loaded, ids) if fields["numbered"] else ids)
    own = fields["source"] == recall.header.source
    if own and [fields["key"]] == (now["id"] or now["group"]):
        found = np.where(found >= 0, found, look_up(old["key"], recall.keys))
        if now["id"] and not fields["numbered"]:
            ids = np.where(found >= 0, old["contents"][found], ids)
    rows, present = found >= 0, ~old["gone"]
    if rows.sum() <= (1 - UNRECOGNIZED) * min(len(rows), present.sum()):
        alike = own or len(columns) > len(fields["columns"]) / 2 or len(rows) == present.sum()
        if alike and fields["source"] not in recorded and recall.known.mean() < 0.5:
            raise unmatched(
                path, "an earlier release recorded them, and the file has since changed"
            )
        if not own and rows.sum() <= min(len(rows), present.sum()) / 2:
            return
    # Rows that the source put into a split of its own were not recorded.
    fresh = ~recall.named & (rows | (loaded.rows.given is not None and rows.mean() > FEW))
    recall.ids[fresh] = ids[fresh]
    recall.named |= fresh
    recall.known |= rows
    if all(then[key] in (0, now[key]) for key in ("val_share", "test_share")):
        places = np.array([TRAIN, *[VAL] * (then["val_share"] > 0), TEST])
        rows &= recall.assigned == LEFT_OUT
        recall.assigned[rows] = recall.splits[rows] = places[old["side"][found[rows]]]
