"""Time the real `heldout` command beside the usual programs: `make bench`.

The two sides take turns, each in a process of its own, on one device, with torch's default threads.
It needs Debian's dataset-fashion-mnist, and `text` needs --banking77 and the accelerate package.
On a busy machine, set OMP_NUM_THREADS=1 and add --cpu-seconds.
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
from typing import Any

import datasets
import numpy as np
import pyarrow.parquet as pq
from sklearn.datasets import load_breast_cancer

from benchmarks import fashion_data

FASHION = ["--data.source=fashion"]
FIRST_FASHION = str(Path(__file__).with_name("first_fashion.yaml"))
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
    return started, [
        json.loads(line) for line in printed.splitlines() if line.startswith('{"time"')
    ]


def command(run: Path, *words: str) -> list[str]:
    device = [f"--trainer.accelerator={os.environ['BENCH_ACCELERATOR']}", "--trainer.devices=1"]
    return ["-m", "heldout", "train", *words, *device, "--out", str(run)]


def ours(*words: str) -> tuple[float, list[dict]]:
    """As `usual`: when each epoch's save was seen, and the best accuracy by then."""
    summary, epochs = Path(next(folders), "summary.json"), {}
    line = [sys.executable, *command(summary.parent, *words)]
    started, process = time.time(), subprocess.Popen(line, stdout=subprocess.DEVNULL)
    seen = 0.0
    while process.poll() is None:
        time.sleep(0.05)
        if summary.exists() and summary.stat().st_mtime != seen:
            with summary.open() as file:
                seen, read = os.fstat(file.fileno()).st_mtime, json.load(file)
            if read["epochs"] and read["status"] != "finished":
                epochs.setdefault(read["epochs"], {"time": seen, **read["val"]})
    if process.returncode or list(epochs) != list(range(1, len(epochs) + 1)):
        sys.exit(f"{' '.join(line)} failed, or one of its epochs was missed")
    if read["epochs"] > len(epochs):  # the last save was overwritten before it was seen
        epochs[0] = {"time": seen, **read["val"]}
    return started, list(epochs.values())


def steady(timed: tuple[float, list[dict]]) -> list[float]:
    return [b["time"] - a["time"] for a, b in itertools.pairwise(timed[1])]


def whole_fit(options: argparse.Namespace, fit: Callable[[], float]) -> list[float]:
    """The seconds of a whole process. Its best validation accuracy is printed."""

    def clock() -> float:
        spent = os.times()
        return spent.children_user + spent.children_system if options.cpu_seconds else spent.elapsed

    started, accuracy = clock(), fit()
    seconds = clock() - started
    print(f"  validation accuracy {accuracy:.4f} after {seconds:.1f} s")
    return [seconds]


def our_fit(options: argparse.Namespace, *words: str) -> Callable[[], list[float]]:
    seeds = itertools.count()
    return lambda: whole_fit(options, lambda: train(*words, f"--seed={next(seeds)}")[1])


def usual_fit(options: argparse.Namespace, *arguments: Any) -> Callable[[], list[float]]:
    return lambda: whole_fit(options, lambda: max(e["accuracy"] for e in usual(*arguments)[1]))


def train(*words: str) -> tuple[Path, float]:
    run = Path(next(folders))
    python(*command(run, *words))
    return run, json.loads((run / "summary.json").read_text())["val"]["accuracy"]


def share_split(name: str, *words: str) -> None:
    """Leave heldout's split for the other side. This run also decodes the images, once."""
    splits = pq.read_table(train(*words, "--trainer.max_steps=1")[0] / "splits.parquet")
    for split in ("train", "val"):
        np.save(
            f"{name}-{split}.npy", splits["row"].to_numpy()[splits["split"].to_numpy() == split]
        )


def dense(options: argparse.Namespace) -> Sides:
    net = ["--model=benchmarks.speed_nets.Dense", "--data.augment=false", "--trainer.max_epochs=8"]
    return {
        "heldout": lambda: steady(ours(FIRST_FASHION, *FASHION, *net)),
        "Lightning, per-sample Dataset": lambda: steady(usual("per-sample", 3)),
        "Lightning, lean per-sample Dataset": lambda: steady(usual("lean", 4)),
        "Lightning, TensorDataset": lambda: steady(usual("tensors", 5)),
        "bare PyTorch loop": lambda: steady(usual("bare", 8)),
    }


def fashion(options: argparse.Namespace) -> Sides:
    return {
        "heldout, fashion_quick": our_fit(options, "fashion_quick", *FASHION),
        "heldout, fashion": our_fit(options, "fashion", *FASHION),
        "usual Lightning, three epochs": usual_fit(options, "cnn", 3),
    }


def text(options: argparse.Namespace) -> Sides:
    words = ["text", f"--data.source={options.banking77}", "--data.target=category"]
    words.append("--data.test_share=0")
    share_split("text", *words)
    return {
        "heldout, text": our_fit(options, *words),
        "transformers' Trainer, five epochs": usual_fit(options, "text", options.banking77, 5),
    }


def start(options: argparse.Namespace) -> Sides:
    rows = load_breast_cancer(as_frame=True).frame
    rows[:400].to_csv("old.csv", index=False)
    rows[400:].to_csv("new.csv", index=False)
    run = str(train("table", "--data.source=old.csv", "--data.target=target")[0])
    return {
        "import lightning": lambda: whole("-c", "import lightning"),
        "heldout train digits": lambda: whole("-m", "heldout", "train", "digits"),
        "heldout evaluate, 169 rows": lambda: whole("-m", "heldout", "evaluate", run, "new.csv"),
    }


def interleaved(sides: Sides, rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, measure in sides.items():
            times[name] += measure()
    return times


WORK = {
    "dense": ("A steady epoch of a small dense net", lambda o: interleaved(dense(o), o.rounds)),
    "fashion": ("Fashion-MNIST, whole", lambda o: interleaved(fashion(o), o.rounds)),
    "text": ("Fine-tuning on Banking77", lambda o: interleaved(text(o), o.rounds)),
    "start": ("Small commands, whole", lambda o: interleaved(start(o), o.rounds)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"some of {', '.join(WORK)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--cpu-seconds", action="store_true", help="for fashion and text")
    parser.add_argument("--banking77", type=os.path.abspath, help="its training file, as CSV")
    options = parser.parse_args()
    chosen = options.work or [name for name in WORK if name != "text" or options.banking77]
    if "text" in chosen and not options.banking77:
        sys.exit("text needs --banking77 FILE, with the columns text and category")
    needs_fashion = set(chosen) - {"text", "start"}
    if needs_fashion and not fashion_data.DEBIAN.is_dir():
        sys.exit("The benchmark needs Fashion-MNIST: apt-get install dataset-fashion-mnist")
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ.update(PYTHONPATH=os.pathsep.join(paths), WANDB_MODE="offline")
        os.environ.update(HELDOUT_LEDGER=f"{folder}/ledger.jsonl", XDG_CACHE_HOME=folder)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # pip has compiled the other side's code
        os.environ.update(BENCH_ACCELERATOR=options.accelerator)
        os.chdir(folder)
        Path("pyproject.toml").touch()
        if needs_fashion:
            datasets.disable_progress_bars()
            fashion_data.save(Path("fashion"))
            share_split("fashion", FIRST_FASHION, *FASHION)
        for title, measure in (WORK[name] for name in chosen):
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
