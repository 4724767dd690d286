"""Spare a run's steps the work that Lightning repeats for features which the run does not use.

It touches the run's own Trainer and module only, and no hook that a user has overridden.
"""

from contextlib import nullcontext
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.utilities.model_helpers import is_overridden

from heldout.data.datamodule import Data

STEP_HOOKS = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step", "on_train_batch_end"),
)
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def trim(trainer: Any, module: Any, data: LightningDataModule) -> None:
    loop, logs = trainer.fit_loop.epoch_loop, trainer._logger_connector
    # `SignalPoll` does this job, without waiting for the GPU at every step.
    loop._broadcast_sigterm_tensor = lambda: None
    if type(trainer.profiler) is not PassThroughProfiler:
        return  # a profile should show Lightning as it is
    nothing = nullcontext()
    vars(trainer.profiler)["profile"] = lambda _: nothing
    for hook in STEP_HOOKS:
        if not is_overridden(hook, module, LightningModule):
            setattr(module, hook, None)  # Lightning passes over these

    # It inspects the signature of training_step anew at each step.
    names = list(loop._build_kwargs({}, None, 0))
    loop._build_kwargs = lambda kwargs, *values: kwargs | dict(zip(names, values, strict=False))

    gather_logged = logs.on_batch_end
    logs.on_batch_end = lambda: gather_logged() if loop._results or not trainer.training else None

    if isinstance(data, Data) and not any(is_overridden(hook, module) for hook in TRANSFER_HOOKS):
        device = trainer.strategy.root_device
        module._on_before_batch_transfer = lambda batch, **_: batch
        trainer.strategy.batch_to_device = lambda batch, **_: data.transfer_batch_to_device(
            batch, device, 0
        )
