"""Assertions for a project's own tests. Each takes a run or the path of its folder.

They work with heldout's built-in module and data module, and with classes that you wrote.
"""

import itertools
import warnings
from typing import Any

from lightning.pytorch import LightningDataModule

from heldout.analysis.diagnose.memorize import NoLeastLoss, memorize
from heldout.data.datamodule import Data
from heldout.data.loader_rows import LoaderRows, NoSubsets, listed_groups
from heldout.data.prepare import Prepared
from heldout.data.read.split_names import SPLITS
from heldout.files import Place
from heldout.probes.copies import Copies
from heldout.runs import parts
from heldout.runs.fit import randomness
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.store.folder import Run
from heldout_callbacks.leakage.duplicates import duplicate_fraction
from heldout_callbacks.leakage.splits import read_split
from heldout_callbacks.observe.loaders import each_loader


def assert_memorizes(run: Place) -> None:
    """Fail unless the run's module, built anew, can learn a few training rows by heart."""
    found = Run.open(run)
    recipe = found.relocated({})
    try:
        with no_chatter():
            result = memorize(recipe, parts.set_up(recipe, parts.data_of(found, recipe)))
    except NoLeastLoss as reason:
        warnings.warn(f"memorizing was not checked: {reason}.", stacklevel=2)
        return
    if not result.attempts[-1].memorized:
        raise AssertionError(f"{result} Run `heldout diagnose`.")


def assert_disjoint(run: Place) -> None:
    """Fail if two of the run's splits share a group, or share rows. No row is scored.

    Equal rows are judged as the guards judge them: they fail if they are more than 1% of a split,
    and more than chance explains. A custom data module's groups come from each dataset's `groups`
    attribute. A loader whose rows cannot be compared gives a warning.
    """
    found = Run.open(run)
    recipe = found.relocated({})
    data = parts.set_up(recipe, parts.data_of(found, recipe))
    if isinstance(data, Data):
        _compare_built_in(data.prepared)
    else:
        _compare_loaders(_loaders(data, recipe.seed))


def _compare_built_in(prepared: Prepared) -> None:
    if prepared.settings.group:
        column = prepared.rows.table[prepared.settings.group].combine_chunks()
        cells = {split: column.take(prepared.index(split)).drop_null() for split in SPLITS}
        _refuse_shared_groups({split: set(cells[split].to_pylist()) for split in SPLITS})
    for first, second in itertools.combinations(Copies(prepared).rows(*SPLITS), 2):
        _refuse_shared_rows(second.name, first.name, duplicate_fraction(second, first))


def _compare_loaders(loaders: dict[str, list[Any]]) -> None:
    _refuse_shared_groups({split: _groups(each, split) for split, each in loaders.items()})
    splits = []
    for name, each in loaders.items():
        for loader in each:
            split = read_split(name, loader)
            if isinstance(split, str):
                warnings.warn(f"a {name} loader's rows were not compared: {split}.", stacklevel=3)
            else:
                splits.append(split)
    for first, second in itertools.combinations(splits, 2):
        if first.name != second.name:
            _refuse_shared_rows(second.name, first.name, second.fraction_in(first))


def _loaders(data: LightningDataModule, seed: int) -> dict[str, list[Any]]:
    """Return the loaders of each split of a custom data module."""
    loaders = {"train": data.train_dataloader(), "val": data.val_dataloader()}
    if type(data).test_dataloader is not LightningDataModule.test_dataloader:
        with randomness.kept():
            # `setup` may split at random, so it is seeded as it is in `heldout final`.
            randomness.seed(seed, devices=False)
            data.setup("test")
        loaders["test"] = data.test_dataloader()
    return {split: each_loader(each) for split, each in loaders.items()}


def _groups(loaders: list[Any], split: str) -> set[Any]:
    """Return the groups of the rows that these loaders draw, as far as their datasets list them."""
    groups = set()
    for loader in loaders:
        try:
            positions = LoaderRows.of(loader, split).items
        except NoSubsets:  # a stream lists no groups
            continue
        listed = listed_groups(loader.dataset)
        if listed is not None:
            groups.update(listed[positions].tolist())
    return groups


def _refuse_shared_groups(groups: dict[str, set[Any]]) -> None:
    for first, second in itertools.combinations(groups, 2):
        shared = groups[first] & groups[second]
        if shared:
            raise AssertionError(f"{first} and {second} share {len(shared):,} groups.")


def _refuse_shared_rows(split: str, other: str, fraction: float) -> None:
    if fraction:
        raise AssertionError(f"{fraction:.0%} of the {split} rows are also {other} rows.")
