"""Which rows a run's weights have met, through every `init_from`."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from heldout.config.schema import Recipe
from heldout.data.prepare import Prepared, prepare
from heldout.data.split import lineage
from heldout.data.split.record import Record
from heldout.errors import UserError
from heldout.runs.store import checkpoints
from heldout.runs.store.folder import Run
from heldout_callbacks import Finding


def records_of(run: Run) -> list[Record]:
    """The rows of this run and of those before it. An own data module's rows are not known.

    Release 0.1.0 kept no such record, so its runs need their data, and raise without it.
    """
    if (run.path / lineage.FOLDER).exists():
        return lineage.read(run.path)
    recipe = run.relocated({})
    records = records_of(Run.open(run.root / recipe.init_from)) if recipe.init_from else []
    if recipe.datamodule is not None:
        return records
    fitted = checkpoints.read(run.best)["heldout"]["fitted"]
    return [*records, prepare(recipe.data, run.root, fitted=fitted, splits=run.splits).record]


def check(recipe: Recipe, prepared: Prepared) -> list[Finding]:
    """Whether the weights of `init_from` were trained on rows that are now held out."""
    if not recipe.init_from:
        return []
    earlier = Run.open(recipe.init_from)
    try:
        return lineage.inherited_leaks(records_of(earlier), prepared.record, str(earlier))
    except UserError as error:
        cause = str(error).splitlines()[0]
    message = f"it cannot be checked whether {earlier} was trained on rows now held out: {cause}"
    fix = "restore that run's data, or start from another run"
    # The same rows under the same ids need no data to be compared.
    trained = earlier.splits["split"].to_numpy() == "train"
    ids = earlier.splits["row_id"].to_numpy()
    held = np.concatenate([prepared.row_ids(split) for split in ("val", "test", "reserved")])
    if np.isin(held, ids[~trained]).all() and not earlier.recipe.init_from:
        return []
    return [Finding("init-from-leak", "leakage", "error", "", message, fix)]


def store(run: Path, recipe: Recipe, prepared: Prepared | None) -> None:
    """Keep the rows in a new run's folder, so that they go wherever its weights go."""
    records = []
    if recipe.init_from:
        with suppress(UserError):  # `check` has said so
            records = records_of(Run.open(recipe.init_from))
    lineage.write(run, [*records, prepared.record] if prepared else records)
