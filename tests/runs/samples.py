"""Small tables, and a quick way to train on them."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from heldout import recipe
from heldout.runs.train import train
from tests.forks import Forked

REPOSITORY = Path(__file__).parents[2]
IMPORT_PATH = os.pathsep.join(str(REPOSITORY / part) for part in ("", "template", "callbacks"))
OWN = "tests.runs.own"


def write_table(path="rows.csv", rows=400, labels=("no", "yes"), seed=0):
    """Three numbers and a colour. Without labels, the target is a price."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 3)).round(5)
    signal = x @ [1.0, -1.0, 0.5] + random.normal(scale=0.5, size=rows)
    if labels:
        cuts = np.quantile(signal, np.linspace(0, 1, len(labels) + 1)[1:-1])
        target = np.array(labels)[np.digitize(signal, cuts)]
    else:
        target = (5000 + 1000 * signal).round(2)
    colours = random.choice(["red", "green", "blue"], rows)
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows(
            [["a", "b", "c", "colour", "y"], *zip(*x.T, colours, target, strict=True)]
        )
    return str(path)


KEYS = {
    "data.source": "rows.csv",
    "data.target": "y",
    "data.batch_size": 32,
    "model.width": 16,
    "optimizer.lr": 0.02,
    "trainer.max_epochs": 4,
}
FLAGS = [f"--{key}={value}" for key, value in KEYS.items()]


def fit(out, keys=None, overlays=(), **options):
    if not Path("rows.csv").exists():
        write_table()
    return train(recipe.load(["table", *overlays], KEYS | (keys or {})), out, quiet=True, **options)


def fit_own(out, keys=None, overlays=(), **options):
    own = {"module": f"{OWN}.Autoencoder", "datamodule": f"{OWN}.Clouds", "trainer.max_epochs": 4}
    return train(recipe.load(overlays, own | (keys or {})), out, quiet=True, **options)


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def assert_same_run(run, other, tolerance=0.0):
    for name in ("last.ckpt", "best.ckpt"):
        ours, theirs = weights(run.path / name), weights(other.path / name)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
    for key in ("status", "epochs", "best_epoch"):
        assert run.summary[key] == other.summary[key]
    for split in ("train", "val"):
        torch.testing.assert_close(
            run.summary[split], other.summary[split], rtol=0, atol=tolerance and 1e-6
        )
    assert [row["step"] for row in run.history] == [row["step"] for row in other.history]


def start(*words, cold=False, **environment):
    """Run `python WORDS...`. Only a `cold` one starts without torch and Lightning loaded."""
    inherited = {key: value for key, value in os.environ.items() if key != "WANDB_SERVICE"}
    environment = inherited | {"PYTHONPATH": IMPORT_PATH} | environment
    words = list(map(str, words))
    if not cold:
        return Forked(words, environment)
    outputs = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, *words], env=environment, text=True, **outputs)


def finish(process, seconds=300):
    """The exit code and the output, which ends only once every child process has."""
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        process.kill()
    return process.returncode, output
