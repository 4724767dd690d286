"""From a recipe to its data module and LightningModule, new or as a checkpoint left them."""

import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn

from heldout import recipe as recipes
from heldout.config import classes
from heldout.config.data import TaskKind
from heldout.config.schema import Recipe
from heldout.data.datamodule import Data
from heldout.data.prepare import prepare
from heldout.errors import UserError
from heldout.module import Module
from heldout.runs import checkpoints, randomness
from heldout.runs.folder import Run
from heldout.task import Task

# What the data decides about a model: {"task": a Task's fields, "arguments": {"outputs": ...}}.
Shape = dict[str, Any]


def import_from(*folders: Path) -> None:
    """Let class paths name modules in the user's project, as `python -m` would."""
    sys.path.extend(str(folder) for folder in folders if str(folder) not in sys.path)


def new_data(
    recipe: Recipe, root: Path, fitted: dict[str, Any] | None = None
) -> LightningDataModule:
    import_from(Path.cwd(), root)
    if recipe.datamodule is None:
        return Data(prepare(recipe.data, root, fitted=fitted), recipe.seed)
    randomness.seed(recipe.seed)
    return classes.build("datamodule", recipe.datamodule, LightningDataModule)


def data_of(run: Run, recipe: Recipe, unlock_test: bool = False) -> LightningDataModule:
    """The rows of an earlier run, on the same sides and with the same preprocessing."""
    if recipe.datamodule is not None:
        return new_data(recipe, run.root)
    fitted = checkpoints.read(run.best if run.best.exists() else run.last)["heldout"]["fitted"]
    prepared = prepare(recipe.data, run.root, fitted=fitted, splits=run.splits)
    return Data(prepared, recipe.seed, unlock_test)


def shape_of(recipe: Recipe, data: LightningDataModule) -> Shape:
    if isinstance(data, Data):
        task, arguments = data.prepared.task, data.prepared.encoder.arguments
    elif issubclass(module_class(recipe), Module):
        task, arguments = _inspect(data, recipe.data.task)
    else:
        return {"task": None, "arguments": {}}
    return {"task": dataclasses.asdict(task), "arguments": {**arguments, "outputs": task.outputs}}


def new_module(recipe: Recipe, shape: Shape) -> LightningModule:
    cls = module_class(recipe)
    offered = dict(shape["arguments"])
    randomness.seed(recipe.seed)
    if "net" in classes.parameters(cls) and (recipe.model or issubclass(cls, Module)):
        if recipe.model is None:
            raise UserError("the recipe has no network.\n  Name one: --model=package.Class")
        offered["net"] = classes.build("model", recipe.model, nn.Module, offered)
    if shape["task"]:
        offered["task"] = Task(**shape["task"])
    if issubclass(cls, Module):
        offered["optimizer"] = recipe.optimizer
    return classes.build("module", _module_spec(recipe), LightningModule, offered)


def load(path: str | os.PathLike[str]) -> LightningModule:
    """A run's best weights, or those of one of its checkpoints, on the CPU and in eval mode."""
    path = Path(path)
    return restored(checkpoints.read(path if path.suffix == ".ckpt" else Run.open(path).best))


def restored(checkpoint: dict[str, Any]) -> LightningModule:
    entry, weights = checkpoint["heldout"], checkpoint["state_dict"]
    import_from(Path.cwd(), Path(entry["root"]))
    with randomness.kept():
        module = new_module(recipes.from_tree(entry["recipe"]), entry["shape"])
    if all(w.dtype == torch.float64 for w in weights.values() if w.is_floating_point()):
        module.double()
    module.on_load_checkpoint(checkpoint)
    load_weights(module, weights, "the checkpoint")
    return module.eval()


def load_weights(module: LightningModule, weights: dict[str, torch.Tensor], origin: str) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()[:300]
        raise UserError(
            f"{origin} does not fit this network: {reason}\n  Use the same model as that run."
        ) from None


def _module_spec(recipe: Recipe) -> dict[str, Any]:
    return {"class_path": "heldout.module.Module", **(recipe.module or {})}


def module_class(recipe: Recipe) -> type[LightningModule]:
    return classes.resolve("module", _module_spec(recipe), LightningModule)


def _inspect(data: LightningDataModule, kind: TaskKind | None) -> tuple[Task, dict[str, Any]]:
    """The task and input shape of a user's data module: its attributes, else its training rows."""
    if isinstance(task := getattr(data, "task", None), Task) and hasattr(data, "input_shape"):
        return task, {"input_shape": tuple(data.input_shape)}
    data.prepare_data()
    data.setup("fit")
    targets = []
    for batch in data.train_dataloader():
        if not (isinstance(batch, tuple | list) and len(batch) == 2):
            raise UserError(
                f"{type(data).__name__} does not yield (inputs, target) batches.\n"
                "  Name your own LightningModule for them: --module=package.Class"
            )
        targets.append(batch[1])
    arguments = {"input_shape": tuple(batch[0].shape[1:])} if torch.is_tensor(batch[0]) else {}
    target = torch.cat(targets)
    if kind is None and target[0].numel() > 1:
        kind = "multilabel"
    elif kind is None and ((target == 0) | (target == 1)).all():
        kind = "binary"
    elif kind is None:
        kind = "regression" if target.is_floating_point() else "multiclass"
    count = {"multilabel": target[0].numel(), "binary": 2, "regression": 0}
    labels = tuple(map(str, range(count.get(kind, int(target.max()) + 1))))
    return task if isinstance(task, Task) else Task(kind, labels), arguments
