"""No key is accepted and ignored: one that can have no effect on this run is refused by name."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer

from heldout import recipe as recipes
from heldout.config import classes
from heldout.config.schema import Recipe
from heldout.data import subsets
from heldout.data.encode import ENCODERS, encoder_class
from heldout.data.prepare import Prepared
from heldout.errors import UserError
from heldout.module import Module
from heldout.runs import parts
from heldout_callbacks import Finding


def refuse_idle(recipe: Recipe, prepared: Prepared | None = None) -> None:
    """With `prepared`, also the keys that the data itself leaves without effect."""
    idle: dict[str, list[str]] = {}
    for key in _chosen(recipe):
        if reason := _idle(key, recipe) or (prepared and _idle_on(key, prepared)):
            idle.setdefault(reason, []).append(key.removesuffix(".class_path"))
    for reason, keys in idle.items():
        have, them = ("has", "it") if len(keys) == 1 else ("have", "them")
        raise UserError(f"{', '.join(keys)} {have} no effect: {reason}\n  Leave {them} out.")


def unread(recipe: Recipe, optimizers: Sequence[Optimizer]) -> Iterator[Finding]:
    """What a subclass's own `configure_optimizers` has passed over."""
    if any(hasattr(optimizer, "penalty") for optimizer in optimizers):
        return
    used = [value for each in optimizers for group in each.param_groups for value in group.values()]
    for key, value in _chosen(recipe).items():
        checkable = key.removeprefix("optimizer.") in ("lr", "weight_decay", "l1", "l2")
        if checkable and not any(isinstance(other, float) and other == value for other in used):
            message = f"it is {value}, but the module's own configure_optimizers does not use it."
            fix = "read it there from self.settings, or leave it out"
            yield Finding("unused-key", "training", "warning", key, message, fix)


def _chosen(recipe: Recipe) -> dict[str, Any]:
    """The keys whose values are not merely those of a shipped recipe that lies beneath."""
    unchosen = [Recipe(), *recipes.shipped(recipe.data.modality)]
    flat, *usual = map(recipes.flat, (recipe, *unchosen))
    return {k: v for k, v in flat.items() if v is not None and all(v != u.get(k) for u in usual)}


def _idle(key: str, recipe: Recipe) -> str | None:
    group, _, name = key.partition(".")
    if group == "data" and recipe.datamodule:
        own = "your data module chooses its rows and batches. It takes keys as datamodule.NAME."
        return None if name.partition(".")[0] in subsets.KEYS else own
    if group == "data" and name not in ("augment", *encoder_class(recipe.data.modality).keys):
        others = [modality for modality in ENCODERS if name in encoder_class(modality).keys]
        return (
            f"that is for {' and '.join(others)}, not {recipe.data.modality}." if others else None
        )
    if group not in ("optimizer", "model") or key == "optimizer.lr_scale":
        return None
    module = parts.module_class(recipe)
    if group == "model" and "net" not in classes.parameters(module):
        return f"{module.__name__} has no argument `net`. It takes keys as module.NAME."
    if group == "optimizer" and not issubclass(module, Module):
        return (
            f"{module.__name__} builds its own optimizer. It takes keys as module.NAME, and "
            "optimizer.lr_scale multiplies its rates."
        )
    return None


def _idle_on(key: str, prepared: Prepared) -> str | None:
    task, given, settings = prepared.task, prepared.rows.given, prepared.settings
    if key == "data.positive" and task.kind != "binary":
        return f"the task is {task}, not binary."
    if key == "optimizer.label_smoothing" and not task.labels:
        return "a regression has no labels."
    split = key.removeprefix("data.").removesuffix("_share")
    divides_again = split == "val" and (settings.folds or settings.validation == "unused")
    if key.endswith("_share") and given is not None and split in given and not divides_again:
        return f"the source has its own {split} split."
    return None
