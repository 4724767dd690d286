"""Time the real `heldout` command beside the usual programs: `make bench`.

The two sides take turns, each in a process of its own, on the CPU with torch's default threads.
It needs Debian's dataset-fashion-mnist.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import datasets

from benchmarks import fashion_data
from benchmarks.made_up import write_table

ACCURACY, CNN_EPOCHS = 0.92, 3
FASHION = ["fashion", "--data.source=fashion", "--data.augment=false", "--trainer.accelerator=cpu"]
Sides = dict[str, Callable[[], list[float]]]
folders = (f"run-{number}" for number in itertools.count())


def python(*words: str) -> tuple[float, str]:
    """When the process was started, and what it printed."""
    started = time.time()
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return started, done.stdout


def whole(*words: str) -> list[float]:
    started, _ = python(*words)
    return [time.time() - started]


def usual(program: str, *arguments: object) -> tuple[float, list[dict]]:
    started, printed = python("-m", "benchmarks.speed_usual", program, json.dumps(arguments))
    return started, [json.loads(line) for line in printed.splitlines() if line.startswith("{")]


def ours(*words: str) -> tuple[float, list[dict]]:
    """As `usual`: when each epoch's save was seen, and the best accuracy by then."""
    summary, epochs = Path(next(folders), "summary.json"), {}
    command = [sys.executable, "-m", "heldout", "train", *words, "--out", str(summary.parent)]
    started, process = time.time(), subprocess.Popen(command, stdout=subprocess.DEVNULL)
    seen = 0.0
    while process.poll() is None:
        time.sleep(0.05)
        if summary.exists() and summary.stat().st_mtime != seen:
            with summary.open() as file:
                seen, read = os.fstat(file.fileno()).st_mtime, json.load(file)
            if read["epochs"] and read["status"] != "finished":
                epochs.setdefault(read["epochs"], {"time": seen, **read["val"]})
    if process.returncode or list(epochs) != list(range(1, len(epochs) + 1)):
        sys.exit(f"{' '.join(command)} failed, or one of its epochs was missed")
    if read["epochs"] > len(epochs):  # the last save was overwritten before it was seen
        epochs[0] = {"time": seen, **read["val"]}
    return started, list(epochs.values())


def steady(timed: tuple[float, list[dict]]) -> list[float]:
    return [b["time"] - a["time"] for a, b in itertools.pairwise(timed[1])]


def until_accurate(timed: tuple[float, list[dict]]) -> list[float]:
    started, epochs = timed
    print("  accuracy by epoch:", *(f"{epoch['accuracy']:.4f}" for epoch in epochs))
    reached = [epoch["time"] - started for epoch in epochs if epoch["accuracy"] >= ACCURACY]
    return reached[:1] or sys.exit(f"a CNN ended at {epochs[-1]['accuracy']:.4f}, below {ACCURACY}")


def dense(options: argparse.Namespace) -> Sides:
    net = ["--model=benchmarks.speed_nets.Dense", "--trainer.max_epochs=8"]
    return {
        "heldout": lambda: steady(ours(*FASHION, *net)),
        "Lightning, per-sample Dataset": lambda: steady(usual("per-sample", 3)),
        "Lightning, TensorDataset": lambda: steady(usual("tensors", 5)),
        "bare PyTorch loop": lambda: steady(usual("bare", 8)),
    }


def cnn(options: argparse.Namespace) -> Sides:
    return {
        "heldout": lambda: until_accurate(ours(*FASHION, f"--trainer.max_epochs={CNN_EPOCHS}")),
        "usual Lightning": lambda: until_accurate(usual("cnn", CNN_EPOCHS)),
    }


def study(options: argparse.Namespace) -> Sides:
    keys = {
        "data.source": options.table or write_table("table.csv", 32_561),
        "data.target": options.target,
    }
    key, values = "model.dropout", [0.0, 0.3, 0.5]
    flags = [f"--{name}={value}" for name, value in keys.items()]
    flags += ["--trainer.accelerator=cpu", "--vary", f"{key}={','.join(map(str, values))}"]
    arguments = json.dumps([keys, key, values, 5])
    return {
        "heldout": lambda: whole("-m", "heldout", "study", "table", *flags),
        "usual Lightning": lambda: whole("-m", "benchmarks.speed_usual", "study", arguments),
    }


def start(options: argparse.Namespace) -> Sides:
    def first_batch() -> list[float]:
        words = ["train", "digits", "--model=benchmarks.speed_nets.FirstBatch"]
        started, printed = python("-m", "heldout", *words)
        return [float(printed.split()[-1]) - started]

    return {"heldout": first_batch, "import lightning": lambda: whole("-c", "import lightning")}


def guards(net: str, rows: int, epochs: int, rounds: int) -> dict[str, list[float]]:
    lines = usual("guarded", net, rows, epochs, rounds)[1]
    pairs = [(a, b) for a, b in itertools.pairwise(lines) if b["epoch"] >= 2]
    return {
        "with Guards()": [b["time"] - a["time"] for a, b in pairs if b["guards"]],
        "of that, in their code": [b["inside"] - a["inside"] for a, b in pairs if b["guards"]],
        "without": [b["time"] - a["time"] for a, b in pairs if not b["guards"]],
    }


def interleaved(sides: Sides, rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, measure in sides.items():
            times[name] += measure()
    return times


WORK = {
    "dense": ("A steady epoch of a small dense net", lambda o: interleaved(dense(o), o.rounds)),
    "cnn": (f"A CNN, from start to {ACCURACY}", lambda o: interleaved(cnn(o), o.rounds)),
    "study": ("A study of 4 arms and 5 seeds", lambda o: interleaved(study(o), o.rounds)),
    "guards": ("Guards: a steady epoch, dense", lambda o: guards("dense", 54_000, 6, 2 * o.rounds)),
    "guards-cnn": ("Guards: a steady epoch, CNN", lambda o: guards("cnn", 4_608, 5, 2 * o.rounds)),
    "start": ("From start to the first batch", lambda o: interleaved(start(o), 2 * o.rounds)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"some of {', '.join(WORK)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--table", type=os.path.abspath, help="for the study; else a made-up one")
    parser.add_argument("--target", default="y", help="its column of two classes")
    options = parser.parse_args()
    if not fashion_data.DEBIAN.is_dir():
        sys.exit("The benchmark needs Fashion-MNIST: apt-get install dataset-fashion-mnist")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(PYTHONPATH=str(Path(__file__).parents[1]), WANDB_MODE="offline")
        os.environ.update(HELDOUT_LEDGER=f"{folder}/ledger.jsonl", XDG_CACHE_HOME=folder)
        os.chdir(folder)
        Path("pyproject.toml").touch()
        datasets.disable_progress_bars()
        fashion_data.save(Path("fashion"))
        if {"dense", "cnn"} & {*(options.work or WORK)}:
            # The other side reads raw pixels. heldout decodes its PNG files once, here.
            first_use = whole("-m", "heldout", "train", *FASHION, "--trainer.max_steps=1")[0]
            print(f"Decoding Fashion-MNIST, with one step and a validation: {first_use:.1f} s")
        for title, measure in (WORK[name] for name in options.work or WORK):
            times = measure(options)
            first = statistics.median(next(iter(times.values())))
            print(f"\n{title:38}{'median s':>9}{'least – most':>18}{'n':>4}{'× first':>9}")
            for name, values in times.items():
                median, span = statistics.median(values), f"{min(values):.3f} – {max(values):.3f}"
                print(
                    f"  {name:36}{median:9.3f}{span:>18}{len(values):4}{median / first:9.3f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
