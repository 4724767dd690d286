"""Which arms the diagnosis trains. Each changes one factor, far enough to show if it matters."""

import math
from typing import Any

from torch import nn

from heldout import recipe as recipes
from heldout.analysis.diagnose import evidence as arm
from heldout.analysis.diagnose.estimates import MATERIAL, Scores
from heldout.analysis.diagnose.evidence import BASELINE
from heldout.analysis.diagnose.faults import faults
from heldout.analysis.diagnose.reading import FITTING, RATES, closes, has_signal
from heldout.config import classes
from heldout.config.schema import Recipe

Changes = dict[str, dict[str, Any]]

UNREGULARIZED = {f"optimizer.{key}": 0 for key in ("weight_decay", "l1", "l2", "label_smoothing")}
LEAST_UPDATES = 600


def other_rates(recipe: Recipe) -> list[float]:
    """The usual rate for this kind of training or, if the recipe is near it, one on each side."""
    lr = recipe.optimizer.lr
    usual = 0.03 if recipe.optimizer.name == "sgd" else 1e-4 if recipe.data.pretrained else 3e-3
    near = usual / 5 < lr < usual * 5
    return [float(f"{rate:.2g}") for rate in ((lr * 10, lr / 10) if near else (usual,))]


def first_round(recipe: Recipe, scores: Scores, batches: int) -> Changes:
    """Once the baseline has run. `batches` is the number in an epoch."""
    rates = other_rates(recipe)
    changes = _rates(recipe, rates if len(rates) == 1 or not scores.trained else [])
    changes[arm.BUILT_IN] = _built_in(recipe)
    memorizes = scores.trained and scores.gap("last").value > MATERIAL
    if scores.trained:
        changes[arm.UPDATES] = _updates(recipe, scores, batches)
        changes[arm.CAPACITY] = _capacity(recipe)
        changes[arm.HALF_DATA] = {"data.fraction": recipe.data.fraction / 2}
        changes[arm.ALL_DATA] = {"data.fraction": 1.0} if recipe.data.fraction < 1 else {}
    if memorizes:
        changes[arm.TIGHTER] = _tighter(recipe)
    if scores.best() or not memorizes:
        changes[arm.LOOSER] = looser(recipe)
    return {name: change for name, change in changes.items() if change}


def second_round(recipe: Recipe, scores: Scores, batches: int) -> Changes:
    """What is left to try when the baseline falls short, and no single factor makes that up."""
    if not scores.trained or any(closes(scores, name) for name in (*FITTING, *RATES)):
        return {}
    if any(each.wiring for each in faults(scores.evidence["memorizing"])):
        return {}
    best = scores.best()
    if has_signal(scores) and not (
        best and scores.skill(best).value > scores.most_fitted(BASELINE)
    ):
        return {}
    together = _updates(recipe, scores, batches) | _capacity(recipe) | looser(recipe)
    changes = {arm.TOGETHER: together, **_rates(recipe, other_rates(recipe))}
    return {name: change for name, change in changes.items() if name not in scores.evidence["arms"]}


def _rates(recipe: Recipe, rates: list[float]) -> Changes:
    own = recipe.optimizer.lr
    return {arm.LOWER_RATE if lr < own else arm.HIGHER_RATE: {"optimizer.lr": lr} for lr in rates}


def _updates(recipe: Recipe, scores: Scores, batches: int) -> dict[str, Any]:
    epochs, steps = recipe.trainer.get("max_epochs"), recipe.trainer.get("max_steps", -1)
    change = {"trainer.max_steps": max(3 * steps, LEAST_UPDATES)} if steps > 0 else {}
    if epochs is None and steps < 0:
        epochs = scores.arms[BASELINE]["fits"][0]["cost"]["steps"] // batches
    if epochs and epochs > 0:
        change["trainer.max_epochs"] = max(3 * epochs, math.ceil(LEAST_UPDATES / batches))
    return change


def _capacity(recipe: Recipe) -> dict[str, Any]:
    """Back to the network's own defaults where the recipe is below them, else twice as wide."""
    change = {}
    for key in ("depth", "width"):
        now, default = _argument(recipe, key)
        if now is not None and now < (default or 0):
            change[f"model.{key}"] = default
    width, default = _argument(recipe, "width")
    if width and ("model.width" in change or not change):
        change["model.width"] = max(2 * width, default or 0)
    return change


def looser(recipe: Recipe) -> dict[str, Any]:
    flat = recipes.flatten(recipes.to_tree(recipe))
    change: dict[str, Any] = {key: 0 for key in UNREGULARIZED if flat[key]}
    if _argument(recipe, "dropout")[0]:
        change["model.dropout"] = 0.0
    if recipe.data.augment and recipe.data.modality == "images":
        change["data.augment"] = False
    return change


def _tighter(recipe: Recipe) -> dict[str, Any]:
    change: dict[str, Any] = {"optimizer.weight_decay": max(1, 3 * recipe.optimizer.weight_decay)}
    if (dropout := _argument(recipe, "dropout")[0]) is not None and dropout < 0.5:
        change["model.dropout"] = 0.5
    if not recipe.data.augment and recipe.data.modality == "images":
        change["data.augment"] = True
    return change


def _built_in(recipe: Recipe) -> dict[str, Any]:
    """In place of a user's own. For text it would need a download, and for init_from weights."""
    if recipe.data.modality == "text" or recipe.init_from:
        return {}
    ours = (recipes.load([recipe.data.modality]).model or {})["class_path"]
    return {} if ours == (recipe.model or {}).get("class_path", ours) else {"model": ours}


def _argument(recipe: Recipe, name: str) -> tuple[Any, Any]:
    """A number that the network's constructor takes, and its default. None where there is none."""
    if not recipe.model or (recipe.init_from and name != "dropout"):
        return None, None
    parameter = classes.parameters(classes.resolve("model", recipe.model, nn.Module)).get(name)
    default = parameter.default if parameter else None
    now = (recipe.model.get("init_args") or {}).get(name, default)
    return tuple(value if type(value) in (int, float) else None for value in (now, default))  # type: ignore[return-value]
