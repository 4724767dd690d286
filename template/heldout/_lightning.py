"""All that heldout needs of Lightning's private names. tests/test_lightning.py pins each one."""

from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer


def validate_now(trainer: Trainer) -> None:
    """Run a fit's validation loop, with all its hooks, from a hook of the training loop."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def skip_sigterm_broadcast(trainer: Trainer) -> None:
    """Lightning asks the other processes about SIGTERM at each step, which waits for the GPU."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def attach_data(trainer: Trainer, module: LightningModule, data: LightningDataModule) -> None:
    """Connect the three as a Trainer's own methods do, without running a loop."""
    trainer.strategy.connect(module)
    trainer._data_connector.attach_data(module, datamodule=data)


def batch_as_stepped(module: LightningModule, batch: Any) -> Any:
    """A loader's batch as a step receives it: converted, on the device, through the data hooks."""
    trainer = module.trainer
    batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    return trainer.strategy.batch_to_device(batch)
