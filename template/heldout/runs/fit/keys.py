"""Which recipe keys affect a run. The others are "idle": refused if set, and never stored."""

import copy
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import yaml
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.optim import Optimizer

from heldout import recipe as recipes
from heldout.config import classes
from heldout.config.schema import OptimizerSettings, Recipe
from heldout.config.values import key_path
from heldout.data import subsets
from heldout.data.encode.modalities import ENCODERS, encoder_class
from heldout.data.prepare import Prepared
from heldout.errors import UserError
from heldout.migrations.networks import with_current_names
from heldout.models.building import Shape
from heldout.module import Module
from heldout.runs import parts
from heldout_callbacks import Finding

BASES = {"model": nn.Module, "module": LightningModule, "datamodule": LightningDataModule}
# Arguments that heldout fills in where a constructor asks for them.
FILLED_IN = {"model": {"sharded"}, "module": {"sharded", "net", "task"}, "datamodule": set()}


def refuse_idle(recipe: Recipe, prepared: Prepared | None = None) -> None:
    """Raise UserError for chosen keys that can have no effect.

    With `prepared`, also for those that the data itself leaves without one.
    """
    idle: dict[str, list[str]] = {}
    for key in _chosen(recipe):
        reason = _idle(key, recipe) or (prepared and _idle_on(key, prepared))
        if reason:
            idle.setdefault(reason, []).append(key.removesuffix(".class_path"))
    for reason, keys in idle.items():
        have, them = ("has", "it") if len(keys) == 1 else ("have", "them")
        raise UserError(f"{', '.join(keys)} {have} no effect: {reason}\n  Leave {them} out.")


def with_defaults(recipe: Recipe, shape: Shape) -> Recipe:
    """The recipe with the defaults of its classes written out, so that no later edit changes it."""
    full = copy.copy(recipe)
    for key, base in BASES.items():
        spec = getattr(recipe, key)
        if spec is None or "class_path" not in spec or _idle(key, recipe):
            continue
        cls: type = classes.resolve(key, spec, base)
        filled = set(FILLED_IN[key])
        if key != "datamodule":
            filled |= set(with_current_names(shape["arguments"], classes.parameters(cls)))
        if issubclass(cls, Module):
            filled.add("optimizer")
        defaults = {k: v for k, v in classes.defaults(cls).items() if k not in filled}
        setattr(full, key, spec | {"init_args": defaults | (spec.get("init_args") or {})})
    return full


def as_yaml(recipe: Recipe, unread: Collection[str] = ()) -> str:
    """recipe.yaml: the keys that act, less those that the module turned out not to read."""
    tree = acting_only(recipes.to_tree(recipe), recipe, unread)
    tree.setdefault("model", None)  # so that loading this file merges in no default recipe
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def acting_only(
    tree: dict[str, Any], recipe: Recipe, unread: Collection[str] = ()
) -> dict[str, Any]:
    """`tree`, which nests the recipe's keys, without those that cannot act on this run."""
    kept: dict[str, Any] = {}
    for group, value in tree.items():
        if group in ("data", "optimizer"):
            keys = {name: f"{group}.{name}" for name in value}
            acting = [name for name, key in keys.items() if not _idle(key, recipe)]
            kept[group] = {name: value[name] for name in acting if keys[name] not in unread}
        elif group == "search" and isinstance(value, list):
            kept[group] = [each for each in value if not _idle(each.partition("=")[0], recipe)]
        elif group != "cluster" and not _idle(group, recipe):
            kept[group] = value
    return kept


def unread(module: LightningModule, optimizers: Sequence[Optimizer]) -> list[str]:
    """The `optimizer.*` keys that a subclass's own `configure_optimizers` has passed over."""
    settings = getattr(module, "settings", None)
    if not isinstance(settings, parts.WatchedSettings):
        return []
    read = settings.read | {"lr_scale"}
    # `Module.__init__` always reads `lr`, so it counts as used only if an optimizer has that rate.
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    rates = [group.get(key) for group in groups for key in ("lr", "initial_lr", "max_lr")]
    if module.lr not in [*rates, *(each.defaults.get("lr") for each in optimizers)]:
        read.discard("lr")
    names = [field.name for field in dataclasses.fields(OptimizerSettings)]
    return [f"optimizer.{name}" for name in names if name not in read]


def unread_findings(recipe: Recipe, keys: Collection[str]) -> Iterator[Finding]:
    for key, value in _chosen(recipe).items():
        message = f"it is {value}, but the module's own configure_optimizers does not use it."
        fix = "read it there from self.settings, or leave it out"
        finding = Finding("unused-key", "training", "warning", key, message, fix)
        if key in keys and not finding.waived_by(recipe.allow):
            yield finding


def _chosen(recipe: Recipe) -> dict[str, Any]:
    """The keys given as flags, and those whose values come from no shipped recipe."""
    usual = [recipes.flat(other) for other in (Recipe(), *recipes.shipped(recipe.data.modality))]
    return {
        key: value
        for key, value in recipes.flat(recipe).items()
        if value is not None
        if key in recipe.flags or all(value != other.get(key) for other in usual)
    }


def _idle(key: str, recipe: Recipe) -> str | None:
    """Why this key cannot act on a run of this recipe, if it cannot."""
    group, name = [*key_path(key), ""][:2]
    if group == "data" and recipe.datamodule:
        own = "your data module chooses its rows and batches. It takes keys as datamodule.NAME."
        return None if name in subsets.KEYS else own
    if group == "data" and name != "augment":
        modalities = _modalities_with(name)
        if modalities and recipe.data.modality not in modalities:
            return f"that is for {' and '.join(modalities)}, not {recipe.data.modality}."
    if group not in ("optimizer", "model", "threshold") or key == "optimizer.lr_scale":
        return None
    module = parts.module_class(recipe)
    if group == "model" and "net" not in classes.parameters(module):
        return f"{module.__name__} has no argument `net`. It takes keys as module.NAME."
    if group == "optimizer" and not issubclass(module, Module):
        return (
            f"{module.__name__} builds its own optimizer. It takes keys as module.NAME, and "
            "optimizer.lr_scale multiplies its rates."
        )
    if group == "threshold" and not hasattr(module, "prediction"):
        return f"{module.__name__} makes its own decisions."
    return None


@functools.cache
def _modalities_with(name: str) -> list[str]:
    """The modalities that have the key `data.NAME`. Empty for a key that they all share."""
    return [modality for modality in ENCODERS if name in encoder_class(modality).keys]


def _idle_on(key: str, prepared: Prepared) -> str | None:
    task, given, settings = prepared.task, prepared.rows.given, prepared.settings
    if key == "data.positive" and task.kind != "binary":
        return f"the task is {task}, not binary."
    if key == "optimizer.label_smoothing" and not task.labels:
        return f"{'a regression' if task.kind == 'regression' else task} has no labels."
    split = key.removeprefix("data.").removesuffix("_share")
    divides_again = split == "val" and (settings.folds or settings.validation == "unused")
    if key.endswith("_share") and given is not None and split in given and not divides_again:
        return f"the source has its own {split} split."
    return None
