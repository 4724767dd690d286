"""Kill a run with SIGKILL at random moments, resuming each time: `python -m benchmarks.kills`.

After each kill both checkpoints must load, and at the end the weights must be, bit for bit,
those of a run that was left alone.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline")  # one thread also makes fork safe

import torch

import heldout
from heldout import recipe
from heldout.runs.fit import fitting
from heldout.runs.store.folder import Run
from heldout.runs.train import resume, train

# Short epochs and a wide network, so that much of the time goes into writing checkpoints.
KEYS = {"model.width": 1024, "data.batch_size": 512, "stopping.patience": None}
KEYS |= {"trainer.max_epochs": 40}


def work(run: Run) -> None:
    fitting.QUIET_SAVE_SECONDS = 0  # after every epoch, as `heldout train` saves
    if run.path.exists():
        resume(run, quiet=True)
    else:
        train(recipe.load(["digits"], KEYS), run, quiet=True)


def launch(run: Run) -> multiprocessing.Process:
    process = multiprocessing.get_context("fork").Process(target=work, args=(run,))
    process.start()
    return process


def saved(run: Run) -> int:
    return run.last.stat().st_mtime_ns if run.last.exists() else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    wanted, kills, torn = parser.parse_args().kills, 0, 0
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("pyproject.toml").touch()
        unbroken = Run(Path("unbroken"))
        launch(unbroken).join()
        for run in (Run(Path(f"killed-{number}")) for number in itertools.count(1)):
            while kills < wanted:
                before, process = saved(run), launch(run)
                while process.is_alive() and saved(run) == before:
                    time.sleep(0.01)
                process.join(chance.uniform(0, 0.4))
                if process.exitcode is not None:
                    break
                process.kill()
                process.join()
                kills, torn = kills + 1, torn + any(run.path.glob(".*.partial"))
                heldout.load(run.last), heldout.load(run.best)
            launch(run).join()
            for name in ("last.ckpt", "best.ckpt"):
                ours, theirs = (heldout.load(r.path / name).state_dict() for r in (run, unbroken))
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
            assert run.summary["val"] == unbroken.summary["val"]
            if kills == wanted:
                break
    print(f"{kills} kills, {torn} of them in mid-write, over {run.path.name[7:]} runs: each time")
    print("both checkpoints loaded, and every run ended at the unbroken run's weights.")


if __name__ == "__main__":
    main()
