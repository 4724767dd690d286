"""A LightningModule and a data module that know nothing of heldout, in their common variations."""

import itertools
from pathlib import Path
from typing import ClassVar

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import Callback
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics.classification import BinaryAUROC

from heldout_callbacks import Guards

WIDTH, BATCH = 4, 8  # an epoch has 6 batches


def rows(count, seed):
    random = torch.Generator().manual_seed(seed)
    sequences = [torch.randn(2 + n % 3, WIDTH, generator=random) for n in range(count)]
    noise = torch.randn(count, generator=random)
    return [(x, x.mean(0).sum() + 0.3 * error) for x, error in zip(sequences, noise, strict=True)]


def padded(batch):
    sequences, targets = zip(*batch, strict=True)
    return pad_sequence(sequences, batch_first=True, padding_value=torch.nan), torch.stack(targets)


class Net(LightningModule):
    def __init__(self, lr: float = 0.05, norm: bool = False, plateau: str | None = None):
        super().__init__()
        self.lr, self.plateau, self.validated_rows = lr, plateau, 0
        middle = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.backbone = nn.Sequential(nn.Linear(WIDTH, 8), middle, nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(8, 1)

    def error(self, batch):
        return F.mse_loss(self.head(self.backbone(batch[0].nanmean(1))).flatten(), batch[1])

    def training_step(self, batch, batch_idx):
        return (
            sum(map(self.error, batch.values())) if isinstance(batch, dict) else self.error(batch)
        )

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        name = "val/other_loss" if dataloader_idx else "val/loss"
        self.log(name, self.error(batch), add_dataloader_idx=False)

    def test_step(self, batch, batch_idx):
        self.log("test/loss", self.error(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], self.lr)
        if self.plateau is None:
            return optimizer
        # With this threshold nothing counts as a gain, so a lost or repeated step shows.
        halving = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 0.99)
        schedule = {"scheduler": halving, "monitor": "val/loss", "interval": self.plateau}
        return {"optimizer": optimizer, "lr_scheduler": schedule | {"strict": False}}


class Manual(Net):
    """Two optimizers, a scheduler stepped by hand, and state that its own hooks keep."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def on_train_epoch_start(self):
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = self.error(batch)
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
        self.losses.append(loss.detach())

    def on_train_batch_end(self, *_):
        with torch.no_grad():
            self.head.weight.mul_(0.99)

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first = torch.optim.Adam(self.backbone.parameters(), self.lr)
        second = torch.optim.SGD(self.head.parameters(), self.lr, momentum=0.5)
        return [first, second], [torch.optim.lr_scheduler.StepLR(first, 1, 0.5)]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class ByLength:
    """Batches of rows of one length, in a new order in each epoch."""

    def __init__(self, items):
        lengths = torch.tensor([len(x) for x, _ in items])
        groups = [(lengths == length).nonzero().flatten() for length in lengths.unique()]
        self.batches = [batch.tolist() for group in groups for batch in group.split(BATCH)]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return (self.batches[number] for number in torch.randperm(len(self)))


class Sequences(LightningDataModule):
    def __init__(self, kind: str = "shuffled"):
        super().__init__()
        self.kind, self.train, self.val, self.test = kind, rows(48, 0), rows(36, 1), rows(36, 2)

    def loader(self, items, **options):
        if self.kind == "stream":
            return DataLoader(Stream(items), BATCH, collate_fn=padded)
        if self.kind == "buckets":  # rows of different lengths could not be stacked
            return DataLoader(items, batch_sampler=ByLength(items))
        return DataLoader(items, BATCH, collate_fn=padded, **options)

    def train_dataloader(self):
        if self.kind == "several":
            return {
                "long": self.loader(self.train, shuffle=True),
                "short": self.loader(rows(16, 3)),
            }
        generator = torch.Generator().manual_seed(5) if self.kind == "generator" else None
        return self.loader(self.train, shuffle=True, generator=generator)

    def val_dataloader(self):
        if self.kind == "several":
            return [self.loader(self.val), self.loader(rows(20, 4))]
        return self.loader(self.val)

    def test_dataloader(self):
        return self.loader(self.test)


class SwapsBackTooSoon(Callback):
    """Validates with halved weights, which no checkpoint gets."""

    def on_validation_start(self, trainer, module):
        module.head.weight.data /= 2

    def on_validation_end(self, trainer, module):
        module.head.weight.data *= 2


class PerToken(Net):
    """Returns each row's mean loss over its tokens, and how many those are."""

    def validation_step(self, batch, batch_idx):
        tokens, target = batch
        errors = self.head(self.backbone(tokens.nan_to_num()))[..., 0] - target[:, None]
        real = ~tokens[..., 0].isnan()
        counts = real.sum(1)
        return {
            "losses": (errors.square() * real).sum(1) / counts,
            "weights": counts,
            "scores": {"close": ((errors.abs() < 0.5) & real).sum(1) / counts},
        }

    test_step = validation_step


class Pretrained(Net):
    validate_start = True


class Scores(Net):
    """Logs in each of the usual ways, and counts the rows that its step is given."""

    given: ClassVar[list[int]] = []

    def __init__(self, sizes=(1, 2), notes=Path("notes")):
        super().__init__()
        assert (type(sizes), type(notes)) == (tuple, type(Path()))
        self.auroc, self.seen = BinaryAUROC(), []

    def scores(self, batch, split):
        guess = self.head(self.backbone(batch[0].nanmean(1))).flatten()
        self.auroc.update(guess.sigmoid(), batch[1] > 0)
        self.seen.append(guess - batch[1])
        self.log(f"{split}/loss", self.error(batch))
        self.log(f"{split}/exact_match", (guess == batch[1]).float().mean())
        self.log(f"{split}/auroc", self.auroc)

    def validation_step(self, batch, batch_idx):
        self.given.append(len(batch[1]))
        self.scores(batch, "val")

    def test_step(self, batch, batch_idx):
        self.scores(batch, "test")

    def on_validation_epoch_end(self, split="val"):
        self.log(f"{split}/rmse", torch.cat(self.seen).square().mean().sqrt())
        self.logger.log_metrics({"pictures": 1})
        self.seen.clear()

    def on_test_epoch_end(self):
        self.on_validation_epoch_end("test")


class Guarded(Net):
    def configure_callbacks(self):
        return Guards()


class Noisy(Net):
    def error(self, batch):
        return super().error((batch[0] + 0.1 * torch.randn_like(batch[0]), batch[1]))


class TestedOnTrainingRows(Sequences):
    def test_dataloader(self):
        return self.loader(self.train[5:41])


class Endless(IterableDataset):
    """Never gives a row twice, as a queue does."""

    seeds = itertools.count(100)

    def __iter__(self):
        while True:
            yield from rows(3, next(self.seeds))


class Queue(Sequences):
    def train_dataloader(self):
        return DataLoader(Endless(), BATCH, collate_fn=padded)
