"""Constructor arguments for a LightningModule, from a recipe and the data. Imports no Lightning."""

import os
from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from heldout import recipe as recipes
from heldout.config import classes
from heldout.config.schema import Recipe
from heldout.errors import UserError
from heldout.task import Task

# What the data decides about a model: {"task": a Task's fields, "arguments": {"outputs": ...}}.
Shape = dict[str, Any]


def build_net(recipe: Recipe, shape: Shape) -> nn.Module:
    if recipe.model is None:
        raise UserError("the recipe has no network.\n  Name one: --model=package.Class")
    return classes.build("model", recipe.model, nn.Module, shape["arguments"])


def offered_arguments(recipe: Recipe, shape: Shape, wanted: Container[str]) -> dict[str, Any]:
    """The `wanted` arguments among those heldout can supply: `net`, `task`, `optimizer`, ..."""
    offered = {**shape["arguments"], "optimizer": replace(recipe.optimizer)}
    if shape["task"]:
        offered["task"] = Task(**shape["task"])
    if "net" in wanted:
        offered["net"] = build_net(recipe, shape)
    return {name: value for name, value in offered.items() if name in wanted}


def stored_arguments(cls: type, path: Any, given: Container[str]) -> dict[str, Any]:
    """The arguments that `cls` had in the run that wrote this checkpoint, except those `given`."""
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        return {}
    entry = torch.load(path, "cpu", weights_only=True).get("heldout")
    if not entry:
        return {}
    recipe = recipes.from_tree(entry["recipe"])
    classes.refuse_code_in(Path(path).parent, entry["recipe"])
    wanted = [name for name in classes.parameters(cls) if name not in given]
    own = {k: v for k, v in (recipe.module or {}).get("init_args", {}).items() if k in wanted}
    return offered_arguments(recipe, entry["shape"], wanted) | classes.checked("module", cls, own)
