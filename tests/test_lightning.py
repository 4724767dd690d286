"""A test for each use of Lightning's private names, so that an upgrade fails here first."""

import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.demos.boring_classes import BoringModel

from heldout import _lightning
from tests.test_module import plain_trainer

pytestmark = pytest.mark.filterwarnings("ignore")
BATCHES = [torch.full((2, 32), float(number)) for number in range(4)]


class Logged(BoringModel):
    def __init__(self):
        super().__init__()
        self.events = []

    def on_train_epoch_start(self):
        self.events.append(f"epoch {self.current_epoch}")

    def on_train_batch_end(self, outputs, batch, index):
        self.events.append(f"batch {index} holds {batch[0, 0]:.0f}")

    def on_validation_end(self):
        self.events.append(f"validated at {self.global_step}")

    def on_train_epoch_end(self):
        self.events.append("epoch end")

    def on_train_end(self):
        self.events.append("train end")


class Does(Callback):
    def __init__(self, function):
        self.function = function

    def on_train_start(self, trainer, module):
        self.function(trainer, module)


def events(function, checkpoint=None, batches=BATCHES, **options):
    module, options = Logged(), {"max_epochs": 1, "num_sanity_val_steps": 0} | options
    trainer = plain_trainer(callbacks=[Does(function)], **options)
    trainer.fit(
        module, torch.utils.data.DataLoader(batches, None), BATCHES[0][None], None, checkpoint
    )
    return module.events


def test_validate_now():
    seen = events(lambda trainer, _: _lightning.validate_now(trainer))
    assert seen[:3] == ["validated at 0", "epoch 0", "batch 0 holds 0"]


def test_the_boundaries_come_after_every_hook():
    def listen(trainer, module):
        for name in ("after_each_batch", "after_each_epoch", "after_training"):
            getattr(_lightning, name)(trainer, lambda name=name: module.events.append(name))

    assert events(listen, batches=BATCHES[:1]) == [
        *("epoch 0", "batch 0 holds 0", "validated at 1", "after_each_batch"),
        *("epoch end", "after_each_epoch", "train end", "after_training"),
    ]


def test_an_epoch_starts_afresh_and_skips_the_batches_that_are_done():
    def save(trainer, _):
        def at_step_6():
            if trainer.global_step == 6:
                trainer.save_checkpoint("saved.ckpt")

        _lightning.after_each_batch(trainer, at_step_6)

    def skip(batches):
        next(iter(batches))
        batches.restart()
        assert [next(iter(batches))[0, 0] for _ in range(2)] == [0, 1]
        batches.count_as_done(2)

    def resume(trainer, _):
        _lightning.start_epoch_afresh(trainer, 1)
        _lightning.around_epoch_iterator(trainer, lambda: None, skip)

    limits = {"max_epochs": 2, "max_steps": 8, "val_check_interval": 2}
    unbroken = events(save, **limits)
    assert events(resume, "saved.ckpt", **limits) == ["epoch 1", *unbroken[-5:]]


def test_the_sigterm_broadcast_is_still_there_to_skip():
    trainer = plain_trainer()
    loop = trainer.fit_loop.epoch_loop
    assert "_broadcast_sigterm_tensor" in type(loop).advance.__code__.co_names
    _lightning.skip_sigterm_broadcast(trainer)
    assert "_broadcast_sigterm_tensor" in vars(loop)


def test_a_batch_passes_the_data_modules_hooks_without_a_loop():
    class Shifts(LightningDataModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch + 1

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch * 10

    module, data = BoringModel(), Shifts()
    _lightning.attach_data(plain_trainer(precision="64-true"), module, data)
    batch = _lightning.batch_as_stepped(module, torch.ones(1))
    assert (batch.item(), batch.dtype, module.trainer.datamodule) == (20, torch.float64, data)


def test_batchnorm_is_synced_if_the_trainer_was_asked_to():
    module = BoringModel()
    module.layer = torch.nn.BatchNorm1d(2)
    _lightning.sync_batchnorm(plain_trainer(sync_batchnorm=True, strategy="ddp").strategy, module)
    assert isinstance(module.layer, torch.nn.SyncBatchNorm)
