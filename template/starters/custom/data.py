"""The rows, their split and their batches. Overwrite all of it with your own.

The sample is made up: recordings of different lengths from 60 people, each of a slow, a medium or
a fast movement. A person's recordings are alike, so the split is by person.
"""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

Row = dict[str, Any]


class Recordings(Dataset):
    def __init__(self, rows: list[Row], mean: Tensor, scale: Tensor) -> None:
        self.rows, self.mean, self.scale = rows, mean, scale
        # One id for each row. heldout keeps a group whole in its folds and its intervals.
        self.groups = [row["person"] for row in rows]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        row = self.rows[index]
        return (row["signal"] - self.mean) / self.scale, row["label"]


def collate(items: list[tuple[Tensor, int]]) -> dict[str, Tensor]:
    """Pad a batch to its longest recording. `mask` is true where a step is real."""
    signals = [signal for signal, _ in items]
    real = [torch.ones(len(signal), dtype=torch.bool) for signal in signals]
    return {
        "signal": pad_sequence(signals, batch_first=True),
        "mask": pad_sequence(real, batch_first=True),
        "label": torch.tensor([label for _, label in items]),
    }


class ProjectData(LightningDataModule):
    """Each argument is a key of the recipe, as in `--datamodule.batch_size=64`."""

    def __init__(self, batch_size: int = 32, held_out: float = 0.2) -> None:
        super().__init__()
        self.batch_size = batch_size  # on each device
        self.held_out = held_out  # the share of the people in validation, and in the test

    def setup(self, stage: str) -> None:
        rows = read_rows()

        # A generator of its own keeps the split the same whatever the run's seed.
        people = sorted({row["person"] for row in rows})
        order = torch.randperm(len(people), generator=torch.Generator().manual_seed(0)).tolist()
        count = round(self.held_out * len(people))
        test_people = {people[place] for place in order[:count]}
        val_people = {people[place] for place in order[count : 2 * count]}
        test = [row for row in rows if row["person"] in test_people]
        val = [row for row in rows if row["person"] in val_people]
        train = [row for row in rows if row["person"] not in test_people | val_people]

        # Preprocessing is learned too, so it sees the training rows alone.
        steps = torch.cat([row["signal"] for row in train])
        mean, scale = steps.mean(0), steps.std(0)
        self.train = Recordings(train, mean, scale)
        self.val = Recordings(val, mean, scale)
        self.test = Recordings(test, mean, scale)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.batch_size, shuffle=True, collate_fn=collate)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val, self.batch_size, collate_fn=collate)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test, self.batch_size, collate_fn=collate)


def read_rows() -> list[Row]:
    """Twelve noisy waves for each person, each shaped (steps, 2 channels)."""
    random = torch.Generator().manual_seed(0)
    rows = []
    for person in range(60):
        tempo = 1 + 0.1 * torch.randn((), generator=random)
        for number in range(12):
            label = number % 3
            steps = int(torch.randint(20, 60, (), generator=random))
            angle = torch.arange(steps) * tempo * (0.3 + 0.3 * label)
            wave = torch.stack([angle.sin(), angle.cos()], dim=1)
            noise = 2 * torch.randn(steps, 2, generator=random)
            rows.append({"person": person, "signal": wave + noise, "label": label})
    return rows
