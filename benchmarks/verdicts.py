"""How often a study's verdicts are wrong, and how often they find an effect, by simulation.

    python -m benchmarks.verdicts [--studies 1000]

Every study draws new rows and new seeds. A run is its per-row loss at each epoch, which goes
through the same halving, jackknife and interval as a real run's. Arms are equal in the sense
that matters: their chosen epochs have the same expected loss on new rows.
"""

import argparse
from dataclasses import dataclass, replace

import numpy as np

from heldout.reports.terminal import table
from heldout.scoring import stats

EPOCHS = 8


@dataclass(frozen=True)
class World:
    """Standard deviations of what moves a loss. Each is drawn anew for every arm."""

    seeds: int = 5
    arms: int = 1  # besides the baseline
    rows: int = 400
    units: int = 400  # groups or blocks of time
    seed: float = 0.02  # a run's luck on all rows
    unit: float = 0.2  # an arm's luck on a unit, in all its runs
    run_row: float = 0.3  # a run's luck on a row
    epoch_row: float = 0.2  # an epoch's luck on a row
    shared_seed: float = 0.0  # a seed's luck in every arm alike
    noisier: float = 1.0  # the arms' seed and epoch luck, against the baseline's
    memory: float = 0.0  # the correlation of one unit's luck with the next one's
    uneven: bool = False  # units of very different sizes
    zero_one: bool = False  # a row is right or wrong, as for accuracy


WORLDS = {
    "seeds and rows both matter": World(),
    "seeds matter most": World(seed=0.1),
    "rows matter most": World(seed=0.0, unit=1.0),
    "seeds err on different rows": World(seed=0.0, unit=0.0),
    "a seed moves all arms alike": World(shared_seed=0.1),
    "right or wrong rows": World(zero_one=True),
    "an arm with 3 times the noise": World(noisier=3),
    "30 groups of uneven size": World(units=30, uneven=True),
    "20 blocks of time, correlated 0.2": World(units=20, memory=0.2),
    "20 blocks of time, correlated 0.6": World(units=20, memory=0.6),
    "3 arms and the baseline": World(arms=3),
    "8 arms and the baseline": World(arms=8),
    "2 seeds": World(seeds=2),
    "2 seeds, which matter most": World(seeds=2, seed=0.1),
    "2 seeds, which move all arms alike": World(seeds=2, shared_seed=0.1),
    "10 seeds": World(seeds=10),
}


def simulate(world: World, random: np.random.Generator, halved: bool = True) -> list[np.ndarray]:
    """One study of equal arms: each arm's pseudo-values, seeds by blocks, the baseline first."""
    sizes = random.lognormal(0, 0.8, world.units) if world.uneven else np.ones(world.units)
    units = np.searchsorted(
        sizes.cumsum(), (np.arange(world.rows) + 0.5) / world.rows * sizes.sum()
    )
    blocks = stats.blocks(units)
    second = stats.second_half(blocks)
    shared = random.normal(0, world.shared_seed, (world.seeds, 1, 1))
    shared = shared + random.normal(0, 1, world.rows)  # some rows are hard for every arm
    tables = []
    for arm in range(world.arms + 1):
        noise = world.noisier if arm else 1
        luck = random.normal(0, world.unit, world.units)
        for unit in range(1, world.units if world.memory else 0):
            luck[unit] = world.memory * luck[unit - 1] + luck[unit] * (1 - world.memory**2) ** 0.5
        losses = (
            shared
            + luck[units]
            + random.normal(0, world.seed * noise, (world.seeds, 1, 1))
            + random.normal(0, world.run_row, (world.seeds, 1, world.rows))
            + random.normal(0, world.epoch_row * noise, (world.seeds, EPOCHS, world.rows))
        )
        if world.zero_one:
            losses = (losses > 1).astype(float)
        runs = [_chosen(run, second if halved else None) for run in losses]
        tables.append(np.array([_pseudo_values(run, blocks) for run in runs]))
    return tables


def _chosen(losses: np.ndarray, second: np.ndarray | None) -> np.ndarray:
    if second is None:
        return losses[losses.mean(1).argmin()]
    by_first, by_second = (losses[losses[:, half].mean(1).argmin()] for half in (~second, second))
    return np.where(second, by_first, by_second)


def _pseudo_values(losses: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    return stats.jackknife(lambda weights: weights @ losses / weights.sum(1), blocks)


def rates(world: World, studies: int, halved: bool = True) -> tuple[float, float]:
    """The share of studies with any false verdict, and the share that find 3 standard errors."""
    random = np.random.default_rng(1)
    drawn = [simulate(world, random, halved) for _ in range(studies)]
    false = [
        any(_verdict(arm, baseline, world) != "unclear" for arm in arms)
        for baseline, *arms in drawn
    ]
    # The true standard error is known here: it is the spread of the estimate over the studies.
    effect = 3 * np.std([(arms[0] - baseline).mean() for baseline, *arms in drawn])
    found = [_verdict(arms[0] - effect, baseline, world) == "better" for baseline, *arms in drawn]
    return float(np.mean(false)), float(np.mean(found))


def _verdict(arm: np.ndarray, baseline: np.ndarray, world: World) -> str:
    bounds = stats.interval(arm, baseline, world.arms, in_time=world.memory > 0)
    return stats.verdict(bounds, higher_is_better=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--studies", type=int, default=1000)
    studies = parser.parse_args().studies
    measured = {name: rates(world, studies) for name, world in WORLDS.items()}
    noisy = replace(WORLDS["an arm with 3 times the noise"], seed=0.0)
    measured["noisy epochs, halved"] = rates(noisy, studies)
    measured["noisy epochs, not halved"] = rates(noisy, studies, halved=False)
    rows = [[name, *(f"{rate:.1%}" for rate in pair)] for name, pair in measured.items()]
    print(table([[f"{studies:,} studies each", "false verdict", "3 SE found"], *rows]))


if __name__ == "__main__":
    main()
