"""The Trainer of a run: the recipe's own callbacks, loggers and plugins, added to ours."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch import callbacks as shipped
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from heldout.callbacks import Evaluation
from heldout.callbacks.rates import ScaledLearningRate
from heldout.config.schema import Recipe
from heldout.errors import UserError
from heldout.module import Module
from heldout.runs.fit import hardware
from heldout.runs.fit.strategies import FSDP
from heldout.runs.store.checkpoint_io import CheckpointIO
from heldout_callbacks import Guards, ValidationEarlyStopping

EPOCHS = 30  # unless the recipe gives a number of epochs or steps
AVERAGING = (shipped.WeightAveraging, shipped.StochasticWeightAveraging)
TRIAL_FITS = "it runs trial fits within the run, which would enter its history and its checkpoints"


def new_trainer(
    recipe: Recipe,
    module: LightningModule,
    first: Sequence[Callback],
    extra: Sequence[Callback],
    last: Sequence[Callback],
    io: CheckpointIO,
) -> Trainer:
    """Build the Trainer. Callbacks run in the order `first`, the recipe's, `extra`, `last`."""
    given = hardware.trainer_arguments(recipe, module)
    callbacks, loggers, plugins = (
        _listed(given.pop(key, None)) for key in ("callbacks", "logger", "plugins")
    )
    callbacks += extra
    if recipe.optimizer.lr_scale != 1:
        callbacks.append(ScaledLearningRate(recipe.optimizer.lr_scale))
    _refuse_unsupported(recipe, callbacks, given)

    def listed(kind: type) -> bool:
        return any(isinstance(callback, kind) for callback in callbacks)

    defaults: dict[str, Any] = {
        "max_epochs": EPOCHS if given.get("max_steps", -1) == -1 else -1,
        "num_sanity_val_steps": 0,
        "enable_autolog_hparams": False,
        "enable_checkpointing": listed(shipped.Checkpoint),
        "enable_progress_bar": listed(shipped.ProgressBar),
        "enable_model_summary": listed(shipped.ModelSummary),
    }
    if recipe.data.validation == "train":
        given["limit_val_batches"] = 0
    # A run has one Guards and one W&B run. `Fit` replaces the DummyLogger once W&B has started.
    callbacks = [each for each in callbacks if not isinstance(each, Guards | Evaluation)]
    loggers = [logger for logger in loggers if not isinstance(logger, WandbLogger)]
    try:
        trainer = Trainer(
            **(defaults | given),
            callbacks=[*first, *callbacks, *last],
            logger=[*loggers, DummyLogger()],
            plugins=[*plugins, io],
        )
    except (MisconfigurationException, ValueError) as error:
        raise UserError(f"trainer: {str(error).splitlines()[0][:300]}") from None
    # Lightning converts only after it has loaded a checkpoint, which rounds float64 weights.
    trainer.precision_plugin.convert_module(module)
    if recipe.compile:
        for part in module.children():
            if any(True for _ in part.parameters()):
                part.compile(mode=None if recipe.compile is True else recipe.compile)
    return trainer


def without_own_guards(module: Any) -> None:
    """Drop any `Guards` or `Evaluation` that the module configures, which would replace ours."""
    if type(module).configure_callbacks in (
        LightningModule.configure_callbacks,
        Module.configure_callbacks,
    ):
        return
    own = module.configure_callbacks

    def others() -> list[Callback]:
        given = own()
        listed = given if isinstance(given, Sequence) else [given]
        return [each for each in listed if each and not isinstance(each, Guards | Evaluation)]

    module.configure_callbacks = others


def arrange_callbacks(trainer: Any, recipe: Recipe, ours: Sequence[Callback], run: Path) -> None:
    """Check the callbacks and place their checkpoints, once the module has added its own.

    A ModelCheckpoint with no `dirpath` writes to `checkpoints/` in the `run` folder, and a
    relative path starts in that folder.
    """
    _refuse_unsupported(recipe, [each for each in trainer.callbacks if each not in ours], {})
    folders = {}
    for spec in _listed(recipe.trainer.get("callbacks")):
        typed = (spec.get("init_args") or {}).get("dirpath") if isinstance(spec, dict) else None
        if typed and "://" not in str(typed):
            folders[Path(typed).expanduser().resolve()] = run / Path(typed).expanduser()
    for callback in trainer.callbacks:
        if isinstance(callback, shipped.ModelCheckpoint):
            if callback.dirpath is None:
                callback.dirpath = str((run / "checkpoints").resolve())
            elif Path(callback.dirpath) in folders:
                callback.dirpath = str(folders[Path(callback.dirpath)].resolve())
            if Path(callback.dirpath) == run.resolve():  # its last.ckpt would replace the run's
                callback.dirpath = str((run / "checkpoints").resolve())


def _refuse_unsupported(recipe: Recipe, callbacks: list[Any], given: dict[str, Any]) -> None:
    is_sharded = isinstance(given.get("strategy"), FSDP)
    for callback in callbacks:
        reason = _why_not(callback, is_sharded)
        if reason:
            raise UserError(f"{type(callback).__name__} cannot be used in a run: {reason}")
    if recipe.compile == "reduce-overhead" and given.get("accumulate_grad_batches", 1) > 1:
        raise UserError(
            "compile=reduce-overhead cannot accumulate gradients: its CUDA graphs write over them."
            "\n  Use compile=true, or leave trainer.accumulate_grad_batches out."
        )


def _why_not(callback: Callback, is_sharded: bool) -> str | None:
    if isinstance(callback, ValidationEarlyStopping):
        return "early stopping is always on.\n  Take it out of the callbacks, and set stopping.*"
    if isinstance(callback, shipped.LearningRateFinder):
        return f"{TRIAL_FITS}.\n  Search for the rate with `heldout tune`."
    if isinstance(callback, shipped.BatchSizeFinder):
        return f"{TRIAL_FITS}.\n  Find the size in a Trainer of your own, and set it in the recipe."
    if is_sharded and isinstance(callback, (*AVERAGING, shipped.ModelPruning)):
        return "it needs whole weights, and fsdp shards them.\n  Use ddp."
    return None


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list):
        return list(value)
    return [] if value in (None, True, False) else [value]
