"""Prepared rows as a LightningDataModule that holds the test rows back."""

from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from heldout.data.batches import Batches, Shard, TokenBatches, TrainingBatches
from heldout.data.encode.base import Inputs
from heldout.data.prepare import Prepared
from heldout.data.subsets import Subsets
from heldout.data.transfer import send
from heldout.errors import UserError


class Data(LightningDataModule, Subsets):
    """Batches of the data that heldout reads itself, kept on the training device.

    Args:
        prepared: The rows, split and encoded.
        seed: Decides the order of the batches and their augmentation.
        unlock_test: Whether the test rows are given out. Only `heldout final` sets it.
    """

    audited = True  # the raw rows were checked for leaks, so the guards need not check tensors
    unlock_hint = "run `heldout final` on the run folder"

    def __init__(self, prepared: Prepared, seed: int = 0, unlock_test: bool = False) -> None:
        super().__init__()
        self.prepared, self.seed, self.unlock_test = prepared, seed, unlock_test
        self.resume_at = (0, 0)  # the epoch in which a run resumes, and the batches that it has had
        # Whether each process scores only its share, which the module must then gather and unpad.
        self.shard_scoring = True
        self._tensors: dict[str, tuple[Inputs, torch.Tensor]] = {}

    def train_dataloader(self) -> TrainingBatches:
        prepared, trainer = self.prepared, self.trainer
        fixed = getattr(trainer, "overfit_batches", 0)  # the same first batches in every epoch
        batches: Any = TrainingBatches
        if prepared.task.generative:
            accumulate = trainer.accumulate_grad_batches if trainer else 1
            batches = partial(TokenBatches, accumulate=accumulate)
        return batches(
            *self._resident("train"),
            size=prepared.settings.batch_size,
            epoch_rows=prepared.full_train_rows,
            seed=self.seed,
            epoch=lambda: trainer.current_epoch if trainer and not fixed else 0,
            augment=prepared.encoder.augment if prepared.settings.augment else None,
            rank=trainer.global_rank if trainer else 0,
            world=trainer.world_size if trainer else 1,
            resume_at=self.resume_at,
            weights=self._weights("train"),
        )

    def val_dataloader(self) -> Batches:
        return self.loader("val")

    def test_dataloader(self) -> Batches:
        return self.loader("test")

    def test_row_ids(self) -> np.ndarray:
        return self.prepared.row_ids("test")

    def size(self, split: str) -> int:
        return len(self.prepared.index(split))

    def groups(self, split: str) -> np.ndarray:
        return self.prepared.group_ids(split)

    def in_time(self, split: str) -> bool:
        settings = self.prepared.settings
        return bool(settings.time and not settings.group)

    def training_targets(self) -> tuple[torch.Tensor, torch.Tensor]:
        prepared, task = self.prepared, self.prepared.task
        target = torch.from_numpy(prepared.targets[prepared.index("train")])
        weights = self._weights("train")
        weights = torch.ones(len(target)) if weights is None else weights
        return (target - task.mean) / task.scale, weights

    def loader(self, split: str, positions: np.ndarray | None = None) -> Batches:
        if split == "test" and not self.unlock_test:
            raise UserError(
                f"the test rows are held back.\n  To score them once, {self.unlock_hint}."
            )
        inputs, targets = self._resident(split)
        trainer = self.trainer if self.shard_scoring else None
        place = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        rows = torch.arange(len(inputs)) if positions is None else torch.as_tensor(positions)
        size = self.prepared.encoder.scoring_batch
        return Batches(inputs, targets, size, Shard(rows, *place), self._weights(split))

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        # Lightning's general version costs more than taking the batch did.
        return tuple([send(part, device) for part in batch])

    def _weights(self, split: str) -> torch.Tensor | None:
        """The rows' weights, with a mean of 1 in training so that their unit changes no penalty."""
        prepared = self.prepared
        weights = prepared.loaded.weights
        if weights is None:
            return None
        scaled = weights[prepared.index(split)] / weights[prepared.index("train")].mean()
        return torch.from_numpy(scaled).float()

    def _resident(self, split: str) -> tuple[Inputs, torch.Tensor]:
        """A split's inputs and targets, encoded and moved to the device on first use."""
        if split not in self._tensors:
            inputs, targets = self.prepared.tensors(split)
            if self.prepared.task.generative:  # a row's target is its number of scored tokens
                targets = inputs.scored  # type: ignore[attr-defined]
            device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
            self._tensors[split] = inputs.to(device), targets.to(device)
        return self._tensors[split]
