"""Which rows a run's weights have seen: in training, through every `init_from`, and in `evaluate`.

A run folder's `rows/` holds two files for each run of its lineage, the earliest first: a snapshot
of that run's data, and the split in which the run used each row.
"""

import os
import shutil
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from heldout.config.schema import Recipe
from heldout.data.encode.modalities import encoder_class
from heldout.data.prepare import Prepared, prepare
from heldout.data.read.names import match, target_columns
from heldout.data.read.rows import Rows
from heldout.data.split import lineage
from heldout.data.split.edited_rows import edited_rows
from heldout.data.split.equal_rows import equal_rows
from heldout.data.split.hashing import hash_rows
from heldout.data.split.lineage import OwnRows, UsedRows
from heldout.data.split.record import TEST, digest
from heldout.data.split.snapshot import project_folder, read_snapshot, reading, storable
from heldout.errors import UserError
from heldout.files import write_parquet, writing
from heldout.migrations.splits_format_2 import CoarseSnapshot, coarse_rows
from heldout.runs.store import checkpoints
from heldout.runs.store.folder import Run
from heldout_callbacks import Finding
from heldout_callbacks.local_files import LOCAL_FOLDER, keep_out_of_git

FOLDER = "rows"
EVALUATED = "evaluated"  # in the project's local folder: the rows that `evaluate` has scored


def lineage_of(run: Run) -> list[UsedRows]:
    """The rows of this run and its `init_from` ancestors. A custom data module's are not known.

    Runs of earlier releases kept less, so their rows are read from their data again. Raises
    UserError if that is gone and the run kept nothing.
    """
    folder = run.path / FOLDER
    kept = coarse_rows(folder)
    for path in sorted(folder.glob("*-cells.parquet")):
        used = path.with_name(path.name.replace("cells", "splits"))
        with reading(used):
            splits = pq.ParquetFile(used).read()["split"].to_numpy()
        kept.append(UsedRows(read_snapshot(path), splits))
    if kept and kept[-1].snapshot.has_cells:
        return kept
    recipe = run.relocated({})
    if not folder.exists() and recipe.init_from:
        kept = lineage_of(Run.open(run.root / recipe.init_from))
    if recipe.datamodule is not None:
        return kept
    try:
        fitted = checkpoints.read(run.best)["heldout"]["fitted"]
        own = prepare(recipe.data, run.root, fitted=fitted, splits=run.splits).record
    except UserError:
        if folder.exists():
            return kept
        raise
    return [*kept[:-1], own] if folder.exists() else [*kept, own]


def store(run: Path, recipe: Recipe, prepared: Prepared | None) -> None:
    """Keep the rows in a new run's folder, so that they go wherever its weights go."""
    rows = []
    if recipe.init_from:
        with suppress(UserError):  # `check` has already reported it
            rows = lineage_of(Run.open(recipe.init_from))
    if prepared:
        rows.append(prepared.record)
    for number, used in enumerate(rows):
        snapshot, stem = used.snapshot, f"{FOLDER}/{number:03}"
        if isinstance(snapshot, CoarseSnapshot) and snapshot.path:
            link(snapshot.path, run / f"{stem}.parquet")
            continue
        write_parquet(run / f"{stem}-splits.parquet", pa.table({"split": used.splits}))
        if snapshot.path and snapshot.path.exists():
            link(snapshot.path, run / f"{stem}-cells.parquet")
        else:
            snapshot.write(run / f"{stem}-cells.parquet")
    if rows:
        keep_out_of_git(run / FOLDER)


def link(original: Path, path: Path) -> None:
    """A hard link, which takes no room, or else a copy. Neither file is ever changed in place."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        os.link(original, path)
    except OSError:
        with original.open("rb") as source, writing(path) as copy:
            shutil.copyfileobj(source, copy)


def check(recipe: Recipe, prepared: Prepared) -> list[Finding]:
    """Whether the weights of `init_from` were trained on rows or groups that are now held out."""
    if not recipe.init_from:
        return []
    earlier = Run.open(recipe.init_from)
    try:
        ancestors = lineage_of(earlier)
    except UserError as error:
        return _not_checked(earlier, prepared, str(error).splitlines()[0])
    findings = lineage.inherited_leaks(ancestors, prepared.record, str(earlier))
    if prepared.settings.group and not all(used.snapshot.has_cells for used in ancestors):
        message = (
            f"it was not checked whether {earlier} was trained on groups that are now held out: "
            "an earlier release made it, and its data has changed or gone."
        )
        fix = "restore that run's data, or start from another run"
        findings.append(Finding("init-from-leak", "leakage", "warning", "groups", message, fix))
    return findings


def _not_checked(earlier: Run, prepared: Prepared, cause: str) -> list[Finding]:
    # Without the earlier data, ids still prove there is no leak if it trained on no held-out row.
    trained = earlier.splits["split"].to_numpy() == "train"
    ids = earlier.splits["row_id"].to_numpy()
    held = np.concatenate([prepared.row_ids(split) for split in ("val", "test", "reserved")])
    if np.isin(held, ids[~trained]).all() and not earlier.recipe.init_from:
        return []
    message = f"it cannot be checked whether {earlier} was trained on rows now held out: {cause}"
    fix = "restore that run's data, or start from another run"
    return [Finding("init-from-leak", "leakage", "error", "", message, fix)]


def own_rows(run: Run, rows: Rows) -> OwnRows:
    """Which of these new rows are provably the run's own, and whose groups it trained on.

    Args:
        run: A run on the built-in data.
        rows: As `Predictor.read(source, all_columns=True)` gives them. Labels are not needed.
    """
    settings = run.recipe.data
    cells = encoder_class(settings.modality).contents(rows)
    return lineage.own_rows(lineage_of(run), cells, settings.group, [settings.split, "subfolder"])


def remember_scored(run: Run, rows: Rows, index: np.ndarray) -> None:
    """Keep the rows at `index`, whose labels `evaluate` has scored: they may become test rows."""
    cells = encoder_class(run.recipe.data.modality).contents(rows).take(index)
    name = digest(hash_rows(cells, cells.column_names))
    with suppress(UserError):  # a project that is read-only gets no new test rows
        path = project_folder(run.root, EVALUATED) / f"{name}.parquet"
        if not path.exists():
            facts = {"run": run.path.name, "date": datetime.now(UTC).date().isoformat()}
            table = pa.table(list(map(storable, cells.columns)), cells.column_names, metadata=facts)
            write_parquet(path, table, compression="lz4", write_statistics=False)


def scored_before(run: Run, prepared: Prepared) -> list[Finding]:
    """A warning if `evaluate` has scored some of the run's test rows, with any weights."""
    test, settings = prepared.loaded.contents.take(prepared.index("test")), prepared.settings
    targets, splits = target_columns(settings), np.full(len(test), TEST)
    roles = prepared.record.snapshot.record.scheme.roles_in(test.column_names)
    ignored = [settings.split, "subfolder"]
    seen, first = np.zeros(len(test), bool), None
    for path in sorted((run.root / LOCAL_FOLDER / EVALUATED).glob("*.parquet")):
        with reading(path):
            file = pq.ParquetFile(path)
            if len(match(targets, file.schema_arrow.names)) < len(targets):
                continue
            scored, facts = file.read(), file.schema_arrow.metadata
            when = facts[b"date"].decode(), facts[b"run"].decode()
        found = equal_rows(test, scored, splits, ignored)[0]
        edited, has_same_targets = edited_rows(test, scored, splits, roles, ignored)
        if has_same_targets:
            found = np.where(found >= 0, found, edited)
        if (found >= 0).any():
            seen[found[found >= 0]] = True
            first = min(first or when, when)
    if first is None:
        return []
    message = (
        f"`heldout evaluate` has scored {seen.sum():,} of these {len(test):,} test rows, first on "
        f"{first[0]} with the run {first[1]}. A choice that followed from that score has made this "
        "one optimistic."
    )
    fix = "say so where you report this score, and confirm it on later rows"
    return [Finding("test-rows-evaluated", "test_set", "warning", "", message, fix)]
