"""Every use of Lightning's private API in heldout. tests/test_lightning.py pins each one."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

_COUNTERS = ("ready", "started", "processed", "completed")


def validate_now(trainer: Trainer) -> None:
    """Run a fit's validation loop, with all its hooks, from outside a training step."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def skip_sigterm_broadcast(trainer: Any) -> None:
    """Stop Lightning from asking the other processes about SIGTERM, which stalls each GPU step."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def sync_batchnorm(strategy: Any, module: LightningModule) -> None:
    """Apply the Trainer's `sync_batchnorm`, which Lightning does under DDP only."""
    if strategy._layer_sync:
        strategy._layer_sync.apply(module)


def attach_data(trainer: Trainer, module: LightningModule, data: LightningDataModule) -> None:
    """Attach the module and the data to the Trainer, as `fit` does, without running a loop."""
    trainer.strategy.connect(module)
    trainer._data_connector.attach_data(module, datamodule=data)


def batch_as_stepped(module: LightningModule, batch: Any) -> Any:
    """A loader's batch as a step receives it: converted, on the device, through the data hooks."""
    trainer = module.trainer
    batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    return trainer.strategy.batch_to_device(batch)


# No hook of a callback comes after everything that belongs to a batch or an epoch: the module's own
# hook, a validation and a ReduceLROnPlateau all follow it. A checkpoint saved from a hook therefore
# loses one of their updates. These four functions reach the real boundaries.


def after_each_batch(trainer: Trainer, function: Callable[[], None]) -> None:
    """Call `function` once a training batch, and any validation that follows it, is done."""
    _call_after(trainer.fit_loop.epoch_loop, "on_advance_end", function)


def after_each_epoch(trainer: Trainer, function: Callable[[], None]) -> None:
    """Call `function` once an epoch is done. `trainer.current_epoch` is then the next one's."""
    _call_after(trainer.fit_loop, "on_advance_end", function)


def after_training(trainer: Trainer, function: Callable[[], None]) -> None:
    """Call `function` after every `on_train_end`, while the fit can still validate and save."""
    _call_after(trainer.fit_loop, "on_run_end", function)


def around_epoch_iterator(
    trainer: Any, before: Callable[[], None], after: Callable[["EpochBatches"], None]
) -> None:
    """Call `before` and `after` around the creation of each epoch's iterator over its loaders."""
    loop = trainer.fit_loop.epoch_loop
    start = loop.on_run_start

    def wrapped(fetcher: Any) -> None:
        before()
        start(fetcher)
        after(EpochBatches(loop, fetcher))

    loop.on_run_start = wrapped


def start_epoch_afresh(trainer: Any, epoch: int) -> None:
    """In `on_train_start` of a resumed fit: begin this epoch as if none had been restored.

    Lightning's own restart guesses the hook that saved, and skips or repeats hooks, validations
    and scheduler steps by that guess. The totals of batches and steps are kept.
    """
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    _count(fit_loop.epoch_progress.total, epoch)
    _count(fit_loop.epoch_progress.current, epoch)
    _count(epoch_loop.batch_progress.total, epoch_loop.batch_progress.total.ready)
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()


class EpochBatches:
    """The batches of the epoch that is about to begin."""

    def __init__(self, loop: Any, fetcher: Any) -> None:
        self._loop, self._fetcher = loop, fetcher

    def __iter__(self) -> Iterator[Any]:
        """Take batches, which the epoch then does not train on."""
        try:
            while True:
                yield next(self._fetcher)[0]
        except StopIteration:
            return

    def restart(self) -> None:
        """Make the iterator again, after a loader's state has changed."""
        iter(self._fetcher)

    def count_as_done(self, batches: int) -> None:
        """Count this many batches as trained on, so that the next one has the index `batches`."""
        self._fetcher.fetched = batches
        _count(self._loop.batch_progress.current, batches)


def _call_after(loop: Any, method: str, function: Callable[[], None]) -> None:
    original = getattr(loop, method)

    def wrapped(*arguments: Any) -> None:
        original(*arguments)
        function()

    setattr(loop, method, wrapped)


def _count(tracker: Any, value: int) -> None:
    for name in _COUNTERS:
        setattr(tracker, name, value)
