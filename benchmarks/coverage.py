"""How often the 95% interval of a held-out score holds the true score, by simulation.

    python -m benchmarks.coverage [--draws 1000]

The model is fixed, the rows are drawn anew, and the truth is the score on a very large draw.
"""

import argparse
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.signal import lfilter

from heldout.module import Module
from heldout.scoring.intervals import intervals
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


def coverage(world: World, draws: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    truth = draw(world, 400_000, random).scores
    found = [intervals(draw(world, world.rows, random)) for _ in range(draws)]
    return {
        name: np.mean([each[name][0] <= value <= each[name][1] for each in found if name in each])
        for name, value in truth.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=1000)
    draws = parser.parse_args().draws
    table = pd.DataFrame({name: coverage(world, draws) for name, world in WORLDS.items()}).T
    print(table.to_string(float_format="{:.1%}".format, na_rep=""))
