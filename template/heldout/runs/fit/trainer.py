"""The Trainer of a run: the recipe's own callbacks, loggers and plugins, added to ours."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from heldout.callbacks import Evaluation
from heldout.callbacks.rates import ScaledLearningRate
from heldout.config.schema import Recipe
from heldout.errors import UserError
from heldout.runs import tracking
from heldout.runs.fit import hardware
from heldout.runs.store.checkpoint_io import CheckpointIO
from heldout_callbacks import Guards, ValidationEarlyStopping

EPOCHS = 30


class RunLogger(WandbLogger):
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with tracking.harmless():
            super().log_metrics(metrics, step)


def new_trainer(
    recipe: Recipe,
    module: LightningModule,
    first: Sequence[Callback],
    extra: Sequence[Callback],
    last: Sequence[Callback],
    io: CheckpointIO,
) -> Trainer:
    """The recipe's callbacks and the `extra` ones run between our `first` and `last`."""
    given = hardware.trainer_arguments(recipe, module)
    callbacks, loggers, plugins = (
        _listed(given.pop(key, None)) for key in ("callbacks", "logger", "plugins")
    )
    callbacks += extra
    if recipe.optimizer.lr_scale != 1:
        callbacks.append(ScaledLearningRate(recipe.optimizer.lr_scale))

    def listed(kind: type) -> bool:
        return any(isinstance(callback, kind) for callback in callbacks)

    defaults: dict[str, Any] = {
        "max_epochs": EPOCHS if given.get("max_steps", -1) == -1 else -1,
        "num_sanity_val_steps": 0,
        "enable_autolog_hparams": False,
        "enable_checkpointing": listed(Checkpoint),
        "enable_progress_bar": listed(ProgressBar),
        "enable_model_summary": listed(ModelSummary),
    }
    if recipe.data.validation == "train":
        given["limit_val_batches"] = 0
    if listed(ValidationEarlyStopping):
        raise UserError(
            "early stopping is always on.\n  Take it out of trainer.callbacks, and set stopping.*"
        )
    # A run has one Guards and one W&B run. The stand-in holds W&B's place until that has begun.
    callbacks = [
        callback for callback in callbacks if not isinstance(callback, Guards | Evaluation)
    ]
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
    for part in module.children() if recipe.compile else ():
        if any(True for _ in part.parameters()):
            part.compile(mode=None if recipe.compile is True else recipe.compile)
    return trainer


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, True, False) else [value]
