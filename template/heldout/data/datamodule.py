"""Prepared rows as a LightningDataModule that holds the test rows back."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from heldout.callbacks.matched import sample
from heldout.data.batches import Batches, Shard, TrainingBatches
from heldout.data.encoders.base import Inputs
from heldout.data.prepare import Prepared
from heldout.errors import UserError


class Data(LightningDataModule):
    audited = True  # the raw rows were checked for leaks, so the guards need not check tensors
    unlock_hint = "run `heldout final` on the run folder"

    def __init__(self, prepared: Prepared, seed: int = 0, unlock_test: bool = False) -> None:
        super().__init__()
        self.prepared, self.seed, self.unlock_test = prepared, seed, unlock_test
        self.resume_at = (0, 0)
        self.shard_scoring = True  # needs a module that gathers the shards and drops the padding
        self._tensors: dict[str, tuple[Inputs, torch.Tensor]] = {}

    def train_dataloader(self) -> TrainingBatches:
        prepared, trainer = self.prepared, self.trainer
        fixed = getattr(trainer, "overfit_batches", 0)  # the same first batches in every epoch
        return TrainingBatches(
            *self._resident("train"),
            size=prepared.settings.batch_size,
            epoch_rows=prepared.full_train_rows,
            seed=self.seed,
            epoch=lambda: trainer.current_epoch if trainer and not fixed else 0,
            augment=prepared.encoder.augment if prepared.settings.augment else None,
            rank=trainer.global_rank if trainer else 0,
            world=trainer.world_size if trainer else 1,
            resume_at=self.resume_at,
        )

    def val_dataloader(self) -> Batches:
        return self.batches("val")

    def matched_dataloader(self) -> Batches:
        return self.batches("train", sample(len(self.prepared.index("train"))))

    def test_dataloader(self) -> Batches:
        return self.batches("test")

    def test_row_ids(self) -> np.ndarray:
        return self.prepared.row_ids("test")

    def batches(self, split: str, positions: torch.Tensor | None = None) -> Batches:
        """The rows of a split in order, as they are scored."""
        if split == "test" and not self.unlock_test:
            raise UserError(
                f"the test rows are held back.\n  To score them once, {self.unlock_hint}."
            )
        inputs, targets = self._resident(split)
        trainer = self.trainer if self.shard_scoring else None
        place = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        shard = Shard(torch.arange(len(inputs)) if positions is None else positions, *place)
        return Batches(inputs, targets, self.prepared.encoder.scoring_batch, shard)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        # Lightning's general version costs more than taking the batch did.
        return batch[0].to(device, non_blocking=True), batch[1].to(device, non_blocking=True)

    def _resident(self, split: str) -> tuple[Inputs, torch.Tensor]:
        if split not in self._tensors:
            inputs, targets = self.prepared.tensors(split)
            device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
            self._tensors[split] = inputs.to(device), targets.to(device)
        return self._tensors[split]
