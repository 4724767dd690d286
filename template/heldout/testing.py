"""Assertions for a project's own tests. They work on any run, with built-in or own classes."""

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

COMPARED_ROWS = 10_000  # of each own loader: reading more takes too long for a test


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

    For a data module of your own, the rows are its datasets' items, and the groups are their
    `groups`. All groups are compared, and the first `COMPARED_ROWS` rows.
    """
    found = Run.open(run)
    recipe = found.relocated({})
    data = parts.set_up(recipe, parts.data_of(found, recipe))
    contents = _built_in(data) if isinstance(data, Data) else _own(data, recipe.seed)
    for first, second in itertools.combinations(contents, 2):
        for what in ("groups", "rows"):
            shared = contents[first][what] & contents[second][what]
            if shared:
                raise AssertionError(f"{first} and {second} share {len(shared):,} {what}.")


def _built_in(data: Data) -> dict[str, dict[str, set]]:
    prepared, contents = data.prepared, {}
    for split in ("train", "val", "test"):
        groups = set()
        if prepared.settings.group:
            column = prepared.rows.table[prepared.settings.group]
            groups = set(column.take(prepared.index(split)).drop_null().to_pylist())
        contents[split] = {"rows": set(prepared.row_ids(split).tolist()), "groups": groups}
    return contents


def _own(data: LightningDataModule, seed: int) -> dict[str, dict[str, set]]:
    contents = {"train": _of_loaders(data.train_dataloader(), "train")}
    contents["val"] = _of_loaders(data.val_dataloader(), "val")
    if type(data).test_dataloader is not LightningDataModule.test_dataloader:
        with randomness.kept():
            randomness.seed(seed, devices=False)  # as `final` does, for a split that setup draws
            data.setup("test")
        contents["test"] = _of_loaders(data.test_dataloader(), "test")
    return contents


def _of_loaders(loaders: Any, split: str) -> dict[str, set]:
    rows: set[str] = set()
    groups: set[Any] = set()
    for loader in each_loader(loaders):
        try:
            positions = LoaderRows.of(loader, split).items
        except NoSubsets:
            stream = getattr(loader, "dataset", loader)
            rows.update(map(digest, itertools.islice(stream, COMPARED_ROWS)))
            continue
        for position in positions[:COMPARED_ROWS].tolist():
            rows.add(digest(loader.collate_fn([loader.dataset[position]])))
        listed = listed_groups(loader.dataset)
        if listed is not None:
            groups.update(listed[positions].tolist())
    return {"rows": rows, "groups": groups}
