"""What a study checks and loads before it trains, so that its workers inherit the data."""

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import nn
from torch.utils import _pytree as pytree

from heldout.analysis.study.arms import Plan, other_rows
from heldout.config import classes
from heldout.config.schema import Recipe
from heldout.data.datamodule import Data
from heldout.errors import UserError, unknown
from heldout.module import Module
from heldout.runs import parts
from heldout_callbacks.selection.metric_names import direction


@dataclass(frozen=True)
class Ground:
    """What all the arms of a study share."""

    plans: list[Plan]  # with their data settings resolved, so that equal arms look equal
    metric: str | None  # None: a user's own module names it when it has run
    higher_is_better: bool | None
    data: str | None  # a hash of the rows and their sides


def preflight(plans: Sequence[Plan], root: Path, metric: str | None) -> Ground:
    baseline = plans[0].recipe
    parts.import_from(Path.cwd(), root)
    for plan in plans:
        _check_keys(plan.recipe)
    if baseline.datamodule and baseline.data.folds:
        raise UserError(
            "--folds has to split the rows, and your data module does that itself.\n"
            "  Name the data with --data.source, or leave --folds out."
        )
    data = parts.new_data(baseline, root)
    resolved, scales, rows = [_resolved(plans[0], data)], {_scale(data)}, None
    for plan in plans[1:]:
        own = data
        if (plan.recipe.data, plan.recipe.datamodule) != (baseline.data, baseline.datamodule):
            if plan.recipe.datamodule and plan.recipe.data != baseline.data:
                raise UserError(
                    f"{plan.label} has no effect: your data module does not read data.* keys.\n"
                    "  Vary one of its own arguments, as datamodule.NAME."
                )
            rows = rows or _evaluation_rows(data)
            if _evaluation_rows(own := parts.new_data(plan.recipe, root)) != rows:
                raise other_rows(plan)
        resolved.append(_resolved(plan, own))
        scales.add(_scale(own))
    other_module = any(plan.recipe.module != baseline.module for plan in plans)
    if metric == "loss" and (other_module or len(scales) > 1):
        raise UserError(
            "the arms differ in their module or in the target's scaling, so their losses do not "
            "compare.\n  Choose another --metric."
        )
    return Ground(resolved, *_metric(baseline, data, metric), _fingerprint(data))


def _check_keys(recipe: Recipe) -> None:
    """A misspelt key is a mistake in the command, not a failed arm."""
    classes.checked("trainer", Trainer, {k: v for k, v in recipe.trainer.items() if v != "auto"})
    bases = {"model": nn.Module, "module": LightningModule, "datamodule": LightningDataModule}
    for key, base in bases.items():
        if (spec := getattr(recipe, key)) and "class_path" in spec:
            classes.checked(key, classes.resolve(key, spec, base), spec.get("init_args") or {})


def _resolved(plan: Plan, data: LightningDataModule) -> Plan:
    if not isinstance(data, Data):
        return plan
    settings = data.prepared.settings
    filled = dataclasses.replace(
        plan.recipe.data, source=settings.source, batch_size=settings.batch_size
    )
    return Plan(plan.change, dataclasses.replace(plan.recipe, data=filled))


def _scale(data: LightningDataModule) -> float:
    return data.prepared.task.scale if isinstance(data, Data) else 1.0


def _evaluation_rows(data: LightningDataModule) -> str:
    """Of a user's data module, only the targets are known: the last tensor of each batch."""
    digest = hashlib.sha256()
    if isinstance(data, Data):
        prepared = data.prepared
        for split in ("val", "reserved") if prepared.settings.folds else ("val",):
            digest.update(prepared.row_ids(split).tobytes())
            digest.update(prepared.targets[prepared.index(split)].tobytes())
        return digest.hexdigest()
    data.prepare_data()
    data.setup("fit")
    for batch in data.val_dataloader():
        if tensors := [leaf for leaf in pytree.tree_leaves(batch) if torch.is_tensor(leaf)]:
            digest.update(tensors[-1].double().numpy().tobytes())
    return digest.hexdigest()


def _fingerprint(data: LightningDataModule) -> str | None:
    if not isinstance(data, Data):
        return None
    prepared = data.prepared
    checksums = prepared.splits["checksum"].to_numpy()
    sides = (checksums[prepared.index(split)] for split in ("train", "val", "reserved"))
    return hashlib.sha256(b"|".join(side.tobytes() for side in sides)).hexdigest()[:16]


def _metric(
    recipe: Recipe, data: LightningDataModule, name: str | None
) -> tuple[str | None, bool | None]:
    shape = parts.shape_of(recipe, data)
    if not issubclass(parts.module_class(recipe), Module):
        return name, None
    # The metrics need no network, and the baseline's may be the one that cannot be built.
    bare = dataclasses.replace(recipe, model={"class_path": "torch.nn.Identity"})
    module: Any = parts.new_module(bare, shape)
    metrics = module.metrics()
    if name is None:
        name = module.task.metric if module.task.metric in metrics else next(iter(metrics), "loss")
    if name == "loss":
        return name, False
    if name not in metrics:
        raise unknown("metric", name, ["loss", *metrics])
    if (higher := metrics[name].higher_is_better) is None and (way := direction(name)):
        higher = way == "max"
    return name, higher
