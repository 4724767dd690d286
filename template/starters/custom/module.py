"""What is learned, and how it is judged: a plain LightningModule. Overwrite all of it.

heldout needs a `validation_step` that logs val/loss or returns each row's loss, and for `final` a
`test_step`. It adds the guards, checkpoints, intervals, and train/* scores that match val/*.
"""

import torch
import torch.nn.functional as F
from heldout_callbacks import decay_groups
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics.classification import MulticlassF1Score

Batch = dict[str, Tensor]


class ProjectModule(LightningModule):
    """Each argument is a key of the recipe, as in `--module.dropout=0.3`."""

    def __init__(
        self,
        channels: int = 2,
        classes: int = 3,
        width: int = 32,
        dropout: float = 0.1,
        lr: float = 0.01,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        self.lr, self.weight_decay = lr, weight_decay
        self.features = nn.Conv1d(channels, width, kernel_size=9, padding="same")
        self.head = nn.Sequential(
            nn.LayerNorm(width), nn.Dropout(dropout), nn.Linear(width, classes)
        )
        # A metric holds the rows that it has seen, so each split needs its own.
        self.val_f1 = MulticlassF1Score(classes)
        self.test_f1 = MulticlassF1Score(classes)

    def forward(self, signal: Tensor, mask: Tensor) -> Tensor:
        """From padded recordings, (batch, steps, channels), to logits, (batch, classes)."""
        features = self.features(signal.mT).relu()
        # Padding must count for nothing, or a row's score would depend on its batch.
        mean = (features * mask[:, None]).sum(dim=2) / mask.sum(dim=1, keepdim=True)
        return self.head(mean)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        logits = self(batch["signal"], batch["mask"])
        return F.cross_entropy(logits, batch["label"])

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.score(batch, "val", self.val_f1)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.score(batch, "test", self.test_f1)

    def score(self, batch: Batch, split: str, f1: MulticlassF1Score) -> None:
        logits, label = self(batch["signal"], batch["mask"]), batch["label"]
        # `batch_size` is the batch's weight in the mean. For a mean over tokens, count those.
        self.log(f"{split}/loss", F.cross_entropy(logits, label), batch_size=len(label))
        # F1 is no mean over batches. Logged as an object, it is computed over the whole split.
        f1.update(logits, label)
        self.log(f"{split}/f1", f1)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # Weights decay. Biases, norm gains and embeddings do not.
        optimizer = torch.optim.AdamW(decay_groups(self, self.weight_decay), self.lr)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
