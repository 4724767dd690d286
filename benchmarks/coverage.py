"""How often the 95% interval of a held-out score holds the true score, by simulation.

    python -m benchmarks.coverage [--draws 1000] [--logged]

The model is fixed, the rows are drawn anew, and the truth is the score on a very large draw.
With --logged, the scores are those that a plain LightningModule logs, in the four usual ways.
"""

import argparse
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, LightningModule
from scipy.signal import lfilter
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAUROC

from heldout.config.schema import Recipe
from heldout.data.subsets import DatasetSubsets
from heldout.module import Module
from heldout.runs.reloaded import attach
from heldout.scoring.intervals import intervals
from heldout.scoring.loop import row_results
from heldout.scoring.results import RowResults
from heldout.task import Task


@dataclass(frozen=True)
class World:
    rows: int
    positives: float | None = 0.5  # their share; None for regression
    separation: float = 1.0  # between the classes, in standard deviations
    group: int = 1  # rows that share their label and half of their noise
    memory: float = 0.0  # the correlation of one group's noise with the next one's
    tails: float = 100.0  # the degrees of freedom of a regression's errors


WORLDS = {
    "100 rows, balanced": World(100),
    "100 rows, AUROC 0.99": World(100, separation=3.3),
    "50 positives in 2,500": World(2500, 0.02),
    "10 positives in 500": World(500, 0.02),
    "10 positives in 500, AUROC 0.96": World(500, 0.02, 2.5),
    "40 groups of 10": World(400, group=10),
    "regression, 200 rows": World(200, None),
    "regression, heavy tails": World(500, None, tails=5),
    "20 periods, correlated 0.4": World(1000, None, group=50, memory=0.4),
}
LOGGED_WORLDS = {
    "40 rows, balanced": World(40),
    "100 rows, AUROC 0.99": World(100, separation=3.3),
    "50 positives in 500": World(500, 0.1, 2.0),
    "40 groups of 10": World(400, group=10),
}


def draw(world: World, rows: int, random: np.random.Generator) -> RowResults:
    groups = np.arange(rows) // world.group
    luck = random.normal(size=groups[-1] + 21)
    shared = lfilter([(1 - world.memory**2) ** 0.5], [1, -world.memory], luck)[20:][groups]
    own = random.standard_t(world.tails, rows)
    noise = own if world.group == 1 else (own + shared) / 2**0.5
    if world.positives is None:
        task, outputs = Task("regression"), random.normal(size=rows)
        target = outputs + noise / 2
    else:
        task, gap = (
            Task("binary", ("no", "yes"), threshold=min(0.5, 4 * world.positives)),
            world.separation,
        )
        target = (random.random(groups[-1] + 1) < world.positives)[groups].astype(np.int64)
        prior = np.log(world.positives / (1 - world.positives))
        outputs = gap * (noise + gap * target - gap / 2) + prior
    parts = torch.tensor(outputs)[:, None], torch.tensor(target)
    return RowResults(groups, world.memory > 0, {}, Module(torch.nn.Identity(), task), *parts)


class Logger(LightningModule):
    """Logs two batch means, a torchmetrics object, and a score of its epoch hook."""

    def __init__(self) -> None:
        super().__init__()
        self.auroc = BinaryAUROC()
        self.decisions: list[torch.Tensor] = []

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        logits, target = batch
        self.auroc.update(logits.sigmoid(), target)
        self.decisions.append(torch.stack([logits > 0, target > 0], 1))
        self.log("val/loss", F.binary_cross_entropy_with_logits(logits, target.double()))
        self.log("val/accuracy", ((logits > 0) == target).double().mean())
        self.log("val/auroc", self.auroc)

    def on_validation_epoch_end(self) -> None:
        decisions = torch.cat(self.decisions)
        self.log("val/f1", 2 * decisions.all(1).sum() / decisions.sum().clamp(min=1))


def as_logged(results: RowResults, module: Logger) -> RowResults:
    dataset = TensorDataset(results.outputs.flatten(), results.target)
    dataset.groups = results.groups  # type: ignore[attr-defined]
    return row_results(module, DatasetSubsets({"val": lambda: DataLoader(dataset, 512)}), "val")


def coverage(world: World, draws: int, module: Logger | None) -> dict[str, float]:
    random = np.random.default_rng(0)

    def scored(rows: int) -> RowResults:
        results = draw(world, rows, random)
        return as_logged(results, module) if module else results

    truth = scored(100_000 if module else 400_000).scores
    found = [intervals(scored(world.rows)) for _ in range(draws)]
    return {
        name: np.mean([each[name][0] <= value <= each[name][1] for each in found if name in each])
        for name, value in truth.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--logged", action="store_true")
    options = parser.parse_args()
    module, worlds = None, WORLDS
    if options.logged:
        module, worlds = Logger().eval(), LOGGED_WORLDS
        attach(module, Recipe(trainer={"accelerator": "cpu"}), LightningDataModule())
    rows = {name: coverage(world, options.draws, module) for name, world in worlds.items()}
    print(pd.DataFrame(rows).T.to_string(float_format="{:.1%}".format, na_rep=""))


if __name__ == "__main__":
    main()
