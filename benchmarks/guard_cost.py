"""python -m benchmarks.guard_cost

What `Guards` adds to a steady epoch and to a whole fit, and what `heldout check` adds to a plain
loop, in CPU time on one thread. The network is small and its batches are ready, so that nothing
hides the cost.
"""

import logging
import statistics
import time
import warnings

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from heldout_callbacks import Guards, decay_groups
from heldout_callbacks.checks import checks_of_any_loop
from heldout_callbacks.findings import Reporter
from heldout_callbacks.observe import patches
from heldout_callbacks.observe.loop import LoopObserver

EPOCHS, SETTLED = 80, 14


class Model(pl.LightningModule):
    """From epoch SETTLED on it takes the guards off for every other epoch, and times each."""

    def __init__(self):
        super().__init__()
        layers = nn.Linear(784, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.1)
        self.net, self.starts = nn.Sequential(*layers, nn.Linear(128, 10)), []

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def on_train_epoch_start(self):
        self.starts.append(time.process_time())
        if self.current_epoch == 0:
            self.callbacks = self.trainer.callbacks
        off = self.current_epoch >= SETTLED and self.current_epoch % 2
        self.trainer.callbacks = [] if off else self.callbacks

    def on_train_end(self):
        self.trainer.callbacks = self.callbacks  # until their teardown, no other loop is watched

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(decay_groups(self, 0.01), fused=True)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)]


def loader(batches):
    rows = TensorDataset(torch.randn(batches, 128, 784), torch.randint(10, (batches, 128)))
    return DataLoader(rows, batch_size=None)


def plain_loop():
    """Each epoch's time. From epoch SETTLED on, the observer is muted for every other one."""
    model, train, val, epochs = Model().net, loader(100), loader(10), []
    reporter = Reporter()
    observer = LoopObserver(checks_of_any_loop, reporter)
    with patches.install(observer):
        optimizer = torch.optim.AdamW(decay_groups(model, 0.01), fused=True)
        for epoch in range(EPOCHS):
            began = time.process_time()
            observer.muted = epoch >= SETTLED and epoch % 2 == 1
            model.train()
            for x, y in train:
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
            with torch.no_grad():
                model.eval()
                sum(F.cross_entropy(model(x), y) for x, y in val)
            observer.muted = False
            epochs.append(time.process_time() - began)
    assert "selection" in reporter.not_checked, "the loop was not watched"
    return epochs


def report(name, epochs):
    on, off = epochs[SETTLED::2], epochs[SETTLED + 1 :: 2]
    plain, ratios = statistics.median(off), [a / b for a, b in zip(on, off, strict=False)]
    print(f"{name}: a steady epoch of {plain:.3f} s, {statistics.median(ratios) - 1:+.1%}")
    print(f"  the first {SETTLED} epochs: {sum(epochs[:SETTLED]) - SETTLED * plain:+.2f} s in all")


def main():
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    # Any other callback would be taken off with the guards, and be counted as their cost.
    extras = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    quiet = dict.fromkeys(extras, False)
    model = Model()
    trainer = pl.Trainer(max_epochs=EPOCHS, callbacks=[Guards()], accelerator="cpu", **quiet)
    trainer.fit(model, loader(100), loader(10))
    report("Lightning", torch.tensor(model.starts, dtype=torch.float64).diff().tolist())
    report("a plain loop", plain_loop())


if __name__ == "__main__":
    main()
