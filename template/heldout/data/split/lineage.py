"""The rows behind a run's weights: its own, and those of every run that it started from.

A run folder's `rows/` holds a record for each of these runs, the earliest first.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from heldout.config.data import DataSettings, Modality
from heldout.data.encode import encoder_class
from heldout.data.read.rows import Rows
from heldout.data.split.hashing import count_distinct, look_up
from heldout.data.split.matching import match
from heldout.data.split.partition import LEFT_OUT
from heldout.data.split.record import SPLITS, TRAIN, Record
from heldout.data.split.resemblance import resembles
from heldout.data.split.sketch import Sketch
from heldout_callbacks import Finding
from heldout_callbacks.findings import Severity

FOLDER = "rows"


def read(run: Path) -> list[Record]:
    return [Record.read(path) for path in sorted((run / FOLDER).glob("*.parquet"))]


def write(run: Path, records: Sequence[Record]) -> None:
    for number, record in enumerate(records):
        record.write(run / FOLDER / f"{number:03}.parquet")


def seen_by(records: Sequence[Record], rows: Rows, modality: Modality) -> np.ndarray:
    """For each new row "train", "val" or "test" if a run had it there, else "".

    Args:
        records: The run's, from `heldout.runs.ancestry.records_of`.
        rows: The new rows, with as many of their columns as there are. Labels are not needed.
        modality: The run's `data.modality`.

    Example:
        fresh = seen_by(records_of(run), rows, "table") == ""
    """
    encoder = encoder_class(modality)
    appearance = encoder.appearance(rows, DataSettings(modality=modality))
    signatures = appearance.signatures() if appearance else None
    sketch = Sketch.of(encoder.contents(rows), rows.features[:16], signatures)
    return np.array([*SPLITS, ""])[_earliest_split(records, sketch)]


def inherited_leaks(ancestors: Sequence[Record], now: Record, name: str) -> list[Finding]:
    """Weights that were fitted to rows which are now held out would inflate the score."""
    held = (now.splits != TRAIN) & (now.splits != LEFT_OUT)
    earliest = _earliest_split(ancestors, now.sketch, lenient=True)
    count = int((held & (earliest == TRAIN)).sum())
    message = f"{name}, or a run before it, was trained on {count:,} rows that are now held out."
    if not count:
        unmatched = (earliest < len(SPLITS)).mean() < 0.05
        if not (unmatched and any(resembles(r.sketch, now.sketch, [], False) for r in ancestors)):
            return []
        message = f"{name} was trained on related data, whose rows cannot be matched with these."
    fix = "start from a run with the same split"
    # Real data has a few rows that are equal by chance.
    severity: Severity = "note" if 0 < count <= held.sum() / 100 else "error"
    return [Finding("init-from-leak", "leakage", severity, "", message, fix)]


def _earliest_split(records: Sequence[Record], sketch: Sketch, lenient: bool = False) -> np.ndarray:
    splits = np.full(len(sketch), len(SPLITS))
    for record in records:
        matched = match(record.sketch, sketch)
        used = np.where(record.splits == LEFT_OUT, len(SPLITS), record.splits)
        if lenient and matched.twins is not None:
            # Of rows that cannot be told apart, one that was held out then may be this one.
            used[np.isin(matched.twins, matched.twins[used != TRAIN])] = len(SPLITS)
        if matched.certain:
            splits = np.minimum(splits, np.append(used, len(SPLITS))[matched.found])
        if not lenient and count_distinct(record.sketch.checksums) > 0.8 * len(record.sketch):
            first = look_up(sketch.checksums, sketch.checksums)  # a row that is there twice
            np.minimum.at(splits, first, splits.copy())
            splits = splits[first]
    return splits
