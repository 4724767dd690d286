"""Assertions for a project's own tests. Each takes a run or the path of its folder.

They work with heldout's built-in module and data module, and with classes that you wrote.
"""

import itertools
from typing import Any

from lightning.pytorch import LightningDataModule

from heldout.analysis.diagnose.memorize import memorize
from heldout.data.contents import digest
from heldout.data.datamodule import Data
from heldout.data.subsets import LoaderRows, NoSubsets, listed_groups
from heldout.files import Place
from heldout.runs import parts
from heldout.runs.fit import randomness
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.store.folder import Run
from heldout_callbacks.observe.loaders import each_loader

# The most rows that are read from each loader of a custom data module. More would slow the test.
COMPARED_ROWS = 10_000


def assert_memorizes(run: Place) -> None:
    """Fail unless the run's module, built anew, can learn a few training rows by heart."""
    found = Run.open(run)
    recipe = found.relocated({})
    with no_chatter():
        result = memorize(recipe, parts.set_up(recipe, parts.data_of(found, recipe)))
    if not result.attempts[-1].memorized:
        raise AssertionError(f"{result} Run `heldout diagnose`.")


def assert_disjoint(run: Place) -> None:
    """Fail if two of the run's splits share a row or a group. No row is scored.

    Rows are compared by their contents, so equal rows count as shared. For a custom data module,
    the rows are its datasets' items, and the groups come from each dataset's `groups` attribute.
    All its groups are compared, but only the first `COMPARED_ROWS` rows of each loader.
    """
    found = Run.open(run)
    recipe = found.relocated({})
    data = parts.set_up(recipe, parts.data_of(found, recipe))
    if isinstance(data, Data):
        contents = _built_in_contents(data)
    else:
        contents = _custom_contents(data, recipe.seed)
    for first, second in itertools.combinations(contents, 2):
        for what in ("groups", "rows"):
            shared = contents[first][what] & contents[second][what]
            if shared:
                raise AssertionError(f"{first} and {second} share {len(shared):,} {what}.")


def _built_in_contents(data: Data) -> dict[str, dict[str, set]]:
    """Return the row hashes and the groups of each split of heldout's data module."""
    prepared, contents = data.prepared, {}
    for split in ("train", "val", "test"):
        groups = set()
        if prepared.settings.group:
            column = prepared.rows.table[prepared.settings.group]
            groups = set(column.take(prepared.index(split)).drop_null().to_pylist())
        contents[split] = {"rows": set(prepared.row_ids(split).tolist()), "groups": groups}
    return contents


def _custom_contents(data: LightningDataModule, seed: int) -> dict[str, dict[str, set]]:
    """Return the row hashes and the groups of each split of a custom data module."""
    contents = {"train": _loader_contents(data.train_dataloader(), "train")}
    contents["val"] = _loader_contents(data.val_dataloader(), "val")
    if type(data).test_dataloader is not LightningDataModule.test_dataloader:
        with randomness.kept():
            # `setup` may split at random, so it is seeded as it is in `heldout final`.
            randomness.seed(seed, devices=False)
            data.setup("test")
        contents["test"] = _loader_contents(data.test_dataloader(), "test")
    return contents


def _loader_contents(loaders: Any, split: str) -> dict[str, set]:
    rows: set[str] = set()
    groups: set[Any] = set()
    for loader in each_loader(loaders):
        try:
            positions = LoaderRows.of(loader, split).items
        except NoSubsets:  # the loader's rows cannot be indexed, only iterated over
            stream = getattr(loader, "dataset", loader)
            rows.update(map(digest, itertools.islice(stream, COMPARED_ROWS)))
            continue
        for position in positions[:COMPARED_ROWS].tolist():
            rows.add(digest(loader.collate_fn([loader.dataset[position]])))
        listed = listed_groups(loader.dataset)
        if listed is not None:
            groups.update(listed[positions].tolist())
    return {"rows": rows, "groups": groups}
