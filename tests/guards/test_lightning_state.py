"""If these fail, Lightning has changed its private state: mend lightning_state.py."""

import lightning.pytorch as pl

from heldout_callbacks.observe.lightning_state import logged, passed_test_loaders, running_hook
from tests.guards.programs import Accumulating, TwoLoaders, fit, keep_best, splits


class Model(Accumulating):
    def training_step(self, batch, batch_idx):
        loss = self(batch[0]).mean()
        self.log("forked", loss, on_step=True, on_epoch=True)
        self.hook = running_hook(self)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("total", 1.0, reduce_fx="sum")
        self.metric.update(batch[1], batch[1])

    def on_validation_epoch_end(self):
        self.log("object", self.metric)

    def test_step(self, batch, batch_idx):
        self.log("tested", 1.0)


class Reader(pl.Callback):
    def on_validation_end(self, trainer, pl_module):
        self.entries, self.available = logged(trainer), set(trainer.callback_metrics)

    on_test_end = on_train_end = on_validation_end

    def table(self):
        return {tuple(sorted(e.keys)): (e.name, e.loop, e.hook, e.per_batch) for e in self.entries}


def test_lightning_still_records_where_each_key_was_logged():
    reader, model, data = Reader(), Model(), TwoLoaders(*splits())
    trainer = fit([reader], model, data, [keep_best(None)], max_epochs=1)
    validation = {
        ("total/dataloader_idx_0",): ("total", "validation", "validation_step", True),
        ("total/dataloader_idx_1",): ("total", "validation", "validation_step", True),
        ("object",): ("object", "validation", "on_validation_epoch_end", False),
    }
    forked = ("forked", "forked_epoch", "forked_step")
    assert reader.table() == {forked: ("forked", "training", "training_step", True)} | validation
    assert {key for entry in reader.entries for key in entry.keys} == reader.available
    assert [entry.metric is model.metric for entry in reader.entries] == [False] * 3 + [True]
    assert model.hook == "training_step"

    trainer.validate(model, data, verbose=False)
    assert reader.table() == validation
    trainer.test(model, data, verbose=False)
    assert reader.table() == {("tested",): ("tested", "test", "test_step", True)}
    assert passed_test_loaders(trainer) is None
    trainer.test(model, loader := data.test_dataloader(), verbose=False)
    assert passed_test_loaders(trainer) is loader
