"""What a study checks and loads before it trains, so that its workers inherit the data."""

import dataclasses
import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import nn

from heldout import recipe as recipes
from heldout.analysis.study import arms
from heldout.analysis.study.scorer import Scorer, targets_hash
from heldout.config import classes
from heldout.config.schema import Recipe
from heldout.data.datamodule import Data
from heldout.data.prepare import DataCache
from heldout.data.subsets import subsets_of
from heldout.errors import UserError, unknown
from heldout.module import Module
from heldout.probes.checks import cheap_checks
from heldout.runs import parts
from heldout.runs.fit import keys
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.store import ancestry
from heldout.runs.store.folder import Run
from heldout_callbacks import Finding
from heldout_callbacks.ledger import project_root

USED_SPLITS = ("train", "val", "reserved")


class StudySetup:
    """What all the arms share: the `baseline`, with its data settings resolved, and its rows."""

    def __init__(self, recipe: Recipe, cache: DataCache) -> None:
        self.root, self.cache = project_root(), cache
        recipe = recipes.changed(recipe, {})  # typed as its runs are, to share their cache
        _check_keys(recipe)
        self.data = self._data(recipe)
        self.baseline = _resolved(recipe, self.data)
        self._scales = {_scale(self.data)}  # of the targets, in all the arms planned so far
        if recipe.data.folds or recipe.data.fraction < 1:
            subsets_of(self.data).size("train")  # a loader without rows to choose from is refused

    @property
    def training_rows(self) -> int:
        return subsets_of(self.data).size("train")

    @property
    def fingerprint(self) -> str | None:
        """A hash of the rows in each split. Those of a user's data module are not known."""
        if not isinstance(self.data, Data):
            return None
        prepared = self.data.prepared
        checksums = prepared.splits["checksum"].to_numpy()
        splits = (checksums[prepared.index(split)] for split in USED_SPLITS)
        return hashlib.sha256(b"|".join(rows.tobytes() for rows in splits)).hexdigest()[:16]

    def filled_cache(self) -> DataCache:
        """The cache with the baseline's data and checks, which forked workers need not repeat."""
        if isinstance(self.data, Data):
            data: Any = self._data(self.baseline)  # an arm may have read other data since
            if self.cache.checks is None:
                self.cache.checks = cheap_checks(data.prepared)
        return self.cache

    def has_the_rows_of(self, run: Run) -> bool:
        """Whether that run's rows are unchanged, and are in the same splits as the baseline's."""
        try:
            then: Any = parts.data_of(run, run.relocated({}))
        except (UserError, OSError):
            return False
        now: Any = self.data
        return not any(
            np.setxor1d(now.prepared.index(s), then.prepared.index(s)).size for s in USED_SPLITS
        )

    def inherited_leaks(self, recipe: Recipe) -> list[Finding]:
        """The findings on held-out rows of this recipe that its `init_from` was trained on."""
        data = self._data(recipe)
        return ancestry.check(recipe, data.prepared) if isinstance(data, Data) else []

    def plan(self, change: arms.Change, label: str | None = None) -> arms.Plan:
        """The arm that makes this change.

        A misspelt key or a change of the evaluation rows is raised here, before anything trains.
        """
        plan, baseline = arms.plan(self.baseline, change, label), self.baseline
        _check_keys(plan.recipe)
        if (plan.recipe.data, plan.recipe.datamodule) == (baseline.data, baseline.datamodule):
            return plan
        data = self._data(plan.recipe)
        if _evaluation_rows(data) != self._rows:
            raise arms.other_rows(plan)
        self._scales.add(_scale(data))
        return dataclasses.replace(plan, recipe=_resolved(plan.recipe, data))

    def scorer(self, metric: str | None, plans: Sequence[arms.Plan]) -> Scorer:
        """The scorer for `metric`, else for the task's own score. Raises if it cannot compare."""
        recipe = self.baseline
        other_module = any(plan.recipe.module != recipe.module for plan in plans)
        if metric == "loss" and (other_module or len(self._scales) > 1):
            raise UserError(
                "the arms differ in their module or in the target's scaling, so their losses do "
                "not compare.\n  Choose another --metric."
            )
        if not issubclass(parts.module_class(recipe), Module):
            return Scorer(metric, None, recipe.stopping)
        # The metrics need no network, and the baseline's may be the one that cannot be built.
        bare = dataclasses.replace(recipe, model={"class_path": "torch.nn.Identity"})
        module: Any = parts.new_module(bare, parts.shape_of(recipe, self.data))
        known = {name: each.higher_is_better for name, each in module.metrics().items()}
        known["loss"] = False
        metric = metric or (
            module.task.metric if module.task.metric in known else next(iter(known))
        )
        if metric not in known:
            raise unknown("metric", metric, known)
        return Scorer(metric, known[metric], recipe.stopping)

    @cached_property
    def _rows(self) -> str | None:
        return _evaluation_rows(self.data)

    def _data(self, recipe: Recipe) -> LightningDataModule:
        with no_chatter():
            return parts.set_up(recipe, parts.new_data(recipe, self.root, cache=self.cache))


def _check_keys(recipe: Recipe) -> None:
    keys.refuse_idle(recipe)
    classes.checked("trainer", Trainer, {k: v for k, v in recipe.trainer.items() if v != "auto"})
    bases = {"model": nn.Module, "module": LightningModule, "datamodule": LightningDataModule}
    for key, base in bases.items():
        spec = getattr(recipe, key)
        if spec and "class_path" in spec:
            classes.checked(key, classes.resolve(key, spec, base), spec.get("init_args") or {})


def _resolved(recipe: Recipe, data: LightningDataModule) -> Recipe:
    """The recipe with its source and batch size filled in, so that equal arms compare equal."""
    if not isinstance(data, Data):
        return recipe
    settings = data.prepared.settings
    filled = dataclasses.replace(
        recipe.data, source=settings.source, batch_size=settings.batch_size
    )
    return dataclasses.replace(recipe, data=filled)


def _scale(data: LightningDataModule) -> float:
    return data.prepared.task.scale if isinstance(data, Data) else 1.0


def _evaluation_rows(data: LightningDataModule) -> str | None:
    """A hash of the rows and targets on which a run of this data is scored."""
    if not isinstance(data, Data):
        return targets_hash(subsets_of(data))
    prepared, digest = data.prepared, hashlib.sha256()
    for split in ("val", "reserved") if prepared.settings.folds else ("val",):
        digest.update(prepared.row_ids(split).tobytes())
        digest.update(prepared.targets[prepared.index(split)].tobytes())
    return digest.hexdigest()
