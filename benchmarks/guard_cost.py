"""python -m benchmarks.guard_cost

What `Guards` adds to a steady epoch and to a whole fit, in CPU time on one thread. The network is
small and its batches are ready, so that nothing hides the cost.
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

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(decay_groups(self, 0.01), fused=True)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)]


def loader(batches):
    rows = TensorDataset(torch.randn(batches, 128, 784), torch.randint(10, (batches, 128)))
    return DataLoader(rows, batch_size=None)


def main():
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    model = Model()
    trainer = pl.Trainer(max_epochs=EPOCHS, callbacks=[Guards()], accelerator="cpu", **quiet)
    trainer.fit(model, loader(100), loader(10))
    epochs = torch.tensor(model.starts, dtype=torch.float64).diff().tolist()
    on, off = epochs[SETTLED::2], epochs[SETTLED + 1 :: 2]
    plain, ratios = statistics.median(off), [a / b for a, b in zip(on, off, strict=False)]
    print(f"a steady epoch of 100 steps: {plain:.3f} s, {statistics.median(ratios) - 1:+.1%}")
    print(f"the first {SETTLED} epochs: {sum(epochs[:SETTLED]) - SETTLED * plain:+.2f} s in all")


if __name__ == "__main__":
    main()
