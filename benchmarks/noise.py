"""What a search reports when there is nothing to find: `python -m benchmarks.noise`.

The labels are coin flips. A run is a ridge regression on random features, in place of a network,
so that hundreds of searches are affordable. The sampler, the folds' mean, the jackknife, the
interval and the verdict are those of `heldout tune`. No trial is pruned.
"""

import argparse
from functools import partial

import numpy as np
import optuna
from optuna.trial import create_trial

from heldout.analysis.study.nested import FOLDS
from heldout.analysis.tune import search, space
from heldout.scoring import metrics, stats

SPACE = {"width": "log:4:64", "scale": "log:0.1:3", "penalty": "log:0.01:100"}
BASELINE = {"width": 16, "scale": 1.0, "penalty": 1.0}
TRAIN, VAL, COLUMNS, SEEDS = 700, 150, 10, 5


def auroc(x, y, train, scored, seed, width, scale, penalty):
    """As a function of row weights."""
    directions = np.random.default_rng(seed).normal(size=(64, COLUMNS))[:width]
    features = np.tanh(scale * x @ directions.T)
    gram = features[train].T @ features[train] + penalty * np.eye(width)
    weights = np.linalg.solve(gram, features[train].T @ (y[train] - 0.5))
    return partial(metrics.auroc, 1 / (1 + np.exp(-features[scored] @ weights)), y[scored])


def one_world(world, trials):
    random = np.random.default_rng(world)
    x, y = random.normal(size=(TRAIN + VAL, COLUMNS)), random.integers(2, size=TRAIN + VAL)
    train, val = np.arange(TRAIN), TRAIN + np.arange(VAL)
    keys = {key: space.distribution(key, text, BASELINE[key]) for key, text in SPACE.items()}

    def score(train, scored, values):
        return auroc(x, y, train, scored, 1000, **values)(np.ones((1, len(scored))))[0]

    plain = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.TPESampler(seed=world)
    )
    for _ in range(trials):
        trial = plain.ask(keys)
        plain.tell(trial, score(train, val, trial.params))

    found, folds = [], [train[train % FOLDS == fold] for fold in range(FOLDS)]
    for wave in search.waves(trials):
        for values in search.propose(keys, found, len(wave), True, world):
            value = np.mean([score(np.setdiff1d(train, fold), fold, values) for fold in folds])
            found.append(create_trial(value=value, params=values, distributions=keys))
    best, blocks = max(found, key=lambda trial: trial.value), stats.blocks(val)
    winner, baseline = (
        np.array([stats.jackknife(auroc(x, y, train, val, n, **v), blocks) for n in range(SEEDS)])
        for v in (best.params, BASELINE)
    )
    verdict = stats.verdict(stats.interval(winner, baseline), higher_is_better=True)
    plain_wins = plain.best_value > score(train, val, BASELINE)
    return plain.best_value, plain_wins, best.value, winner.mean(), verdict == "better"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=200)
    parser.add_argument("--trials", type=int, default=50)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    results = np.array([one_world(n, options.trials) for n in range(options.searches)], float)
    names = ["Optuna: best AUROC", "Optuna: beats the baseline", "heldout: best trial's AUROC"]
    for name, column in zip([*names, "heldout: AUROC", "heldout: better"], results.T, strict=True):
        print(f"{name:30}{column.mean():.3f} ± {column.std(ddof=1) / len(column) ** 0.5:.3f}")
