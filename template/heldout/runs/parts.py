"""Build a recipe's data module and LightningModule, either new or from a checkpoint."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule

from heldout.config import classes
from heldout.config.data import TaskKind
from heldout.config.schema import OptimizerSettings, Recipe
from heldout.data.datamodule import Data
from heldout.data.prepare import DataCache, prepare
from heldout.data.subsets import subsets_of
from heldout.errors import UserError
from heldout.files import Place
from heldout.models.building import Shape, offered_arguments
from heldout.module import Module
from heldout.runs.fit import randomness
from heldout.runs.store import checkpoints
from heldout.runs.store.folder import Run
from heldout.task import Task


class WatchedSettings(OptimizerSettings):
    """Notes in `read` which of its keys a module with its own `configure_optimizers` looks at."""

    read: set[str]

    def __post_init__(self) -> None:
        self.read = set()

    def __getattribute__(self, name: str) -> Any:
        values = super().__getattribute__("__dict__")
        # `vars(settings)` counts as reading every key. Reads by heldout_callbacks do not count.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if "read" in values and not caller.startswith("heldout_callbacks."):
            values["read"].update(values if name == "__dict__" else [name])
        return super().__getattribute__(name)


def new_data(
    recipe: Recipe, root: Path, fitted: dict[str, Any] | None = None, cache: DataCache | None = None
) -> LightningDataModule:
    """The recipe's data module. With `fitted`, built-in data takes that preprocessing."""
    if recipe.datamodule is None:
        return Data(prepare(recipe.data, root, fitted=fitted, cache=cache), recipe.seed)
    randomness.seed(recipe.seed)
    data = classes.build("datamodule", recipe.datamodule, LightningDataModule)
    subsets_of(data, recipe.data)
    return data


def data_of(run: Run, recipe: Recipe, unlock_test: bool = False) -> LightningDataModule:
    """The rows of an earlier run, in the same splits and with the same preprocessing."""
    if recipe.datamodule is not None:
        return new_data(recipe, run.root)
    fitted = checkpoints.read(run.best if run.best.exists() else run.last)["heldout"]["fitted"]
    prepared = prepare(recipe.data, run.root, fitted=fitted, splits=run.splits)
    return Data(prepared, recipe.seed, unlock_test)


def set_up(recipe: Recipe, data: LightningDataModule) -> LightningDataModule:
    """Set the data module up as a fit would, so that a split which `setup` draws is the same."""
    with randomness.kept():
        randomness.seed(recipe.seed, devices=False)
        data.prepare_data()
        data.setup("fit")
    return data


def shape_of(recipe: Recipe, data: LightningDataModule) -> Shape:
    """What the data decides about the model: its task, and the arguments that are filled in."""
    if isinstance(data, Data):
        task, arguments = data.prepared.task, data.prepared.encoder.arguments
    elif issubclass(module_class(recipe), Module):
        task, arguments = _inspect(recipe, data)
    else:
        return {"task": None, "arguments": {}}
    arguments = {**arguments, "outputs": task.outputs}
    if isinstance(data, Data) and not task.generative:
        arguments["initial_bias"] = task.trivial(*data.training_targets()).tolist()
    return {"task": dataclasses.asdict(task), "arguments": arguments}


def new_module(recipe: Recipe, shape: Shape) -> LightningModule:
    """The recipe's module, at the weights that its seed gives."""
    cls = module_class(recipe)
    wanted = set(classes.parameters(cls)) - set(_module_spec(recipe).get("init_args", ()))
    if not issubclass(cls, Module):  # it may use `optimizer` and `net` for something else
        wanted -= {"optimizer"} if recipe.model else {"optimizer", "net"}
    randomness.seed(recipe.seed, devices=False)
    offered = offered_arguments(recipe, shape, wanted)
    is_subclass = issubclass(cls, Module) and "optimizer" in offered
    if is_subclass and cls.configure_optimizers is not Module.configure_optimizers:
        offered["optimizer"] = WatchedSettings(**vars(recipe.optimizer))
    return classes.build("module", _module_spec(recipe), LightningModule, offered)


def validates_start(module: LightningModule) -> bool:
    """Whether the module, or a network in it, asks for its starting weights to be validated."""
    return any(getattr(part, "validate_start", False) for part in (module, *module.children()))


def load(path: Place) -> LightningModule:
    """A run's best weights, or those of one of its checkpoints, on the CPU and in eval mode."""
    path = Path(path)
    file = path if path.suffix == ".ckpt" else Run.open(path).best
    return restored(checkpoints.read(file), Run(file.parent))


def restored(checkpoint: dict[str, Any], run: Run, untrained: bool = False) -> LightningModule:
    """A checkpoint's module, in eval mode. With `untrained`, at the run's starting weights."""
    entry, weights = checkpoint["heldout"], checkpoint["state_dict"]
    recipe = run.admit(entry["recipe"], entry["root"])
    shape = entry["shape"]
    if untrained:  # a pretrained network then loads its own weights again
        fresh = {k: v for k, v in shape["arguments"].items() if k not in shape.get("fitted", ())}
        shape, weights = shape | {"arguments": fresh}, starting_point(recipe)[0]
    with randomness.kept():
        module = new_module(recipe, shape)
        if not any(True for _ in module.parameters()):
            module.configure_model()  # where a large model is built, in place of the constructor
    if weights:
        if all(w.dtype == torch.float64 for w in weights.values() if w.is_floating_point()):
            module.double()
        if not untrained:
            module.on_load_checkpoint(checkpoint)
        _load_weights(module, weights, "the checkpoint")
    return module.eval()


def starting_point(recipe: Recipe) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """The weights of `init_from`, and the preprocessing that they need."""
    if not recipe.init_from:
        return None, None
    checkpoint = checkpoints.read(Run.open(recipe.init_from).best)
    return checkpoint["state_dict"], checkpoint["heldout"]["fitted"]


def load_start(module: LightningModule, recipe: Recipe, weights: dict[str, Any] | None) -> None:
    """Give a new module the weights of its `starting_point`, if it has one."""
    if weights:
        _load_weights(module, weights, f"init_from={recipe.init_from}")


def _load_weights(module: LightningModule, weights: dict[str, torch.Tensor], origin: str) -> None:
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


def _inspect(recipe: Recipe, data: LightningDataModule) -> tuple[Task, dict[str, Any]]:
    """The task and input shape of a user's data module: its attributes, else its training rows."""
    task = getattr(data, "task", None)
    if isinstance(task, Task) and hasattr(data, "input_shape"):
        return task, {"input_shape": tuple(data.input_shape)}
    targets = []
    # The instance's method may be wrapped to hold rows back. The class's method gives them all.
    for batch in type(data).train_dataloader(set_up(recipe, data)):
        if not (isinstance(batch, tuple | list) and len(batch) == 2):
            raise UserError(
                f"{type(data).__name__} does not yield (inputs, target) batches.\n"
                "  Name your own LightningModule for them: --module=package.Class"
            )
        targets.append(batch[1])
    arguments = {"input_shape": tuple(batch[0].shape[1:])} if torch.is_tensor(batch[0]) else {}
    target = torch.cat(targets)
    return task if isinstance(task, Task) else _task_of(target, recipe.data.task), arguments


def _task_of(target: torch.Tensor, kind: TaskKind | None) -> Task:
    """Build a Task for these targets, guessing `kind` if it is None. Labels are "0", "1", ..."""
    if kind is None:
        if target[0].numel() > 1:
            if target.min() < 0 or target.max() > 1:
                raise UserError(
                    f"each row has {target[0].numel()} targets, and they are not labels of 0 and 1."
                    "\n  Name your own LightningModule for them: --module=package.Class"
                )
            kind = "multilabel"
        elif ((target == 0) | (target == 1)).all():
            kind = "binary"
        else:
            kind = "regression" if target.is_floating_point() else "multiclass"
    if kind == "multiclass":
        count = int(target.max()) + 1
    else:
        count = {"multilabel": target[0].numel(), "binary": 2}.get(kind, 0)
    return Task(kind, tuple(map(str, range(count))))
