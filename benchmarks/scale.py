"""Time and peak memory of each command, at one size and at ten times that size.

    python -m benchmarks.scale [rows columns categories parameters images text analysis script]

Each figure is one whole process, its imports included. Training is for one epoch, but in
`analysis` and `script`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks import made_up

ROOT = Path(__file__).parents[1]
TABLE = ["table", "--data.source=data.csv", "--data.target=y"]
Steps = Iterator[tuple[str, list[str]]]


def write_table(*arguments: object, **keywords: int) -> None:
    # Not in this process, whose own peak would count as that of each command it starts.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(made_up.write_table, *arguments, **keywords).result()


def one_epoch(*recipe: str, new: str = "data.csv", audit: bool = True) -> Steps:
    if audit:
        yield "audit", ["audit", *recipe]
    yield "train", ["train", *recipe, "--trainer.max_epochs=1", "--out=run"]
    # As if it had been killed just before its end: this times all of resuming but the training.
    summary = Path("run/summary.json")
    summary.write_text(summary.read_text().replace('"finished"', '"interrupted"'))
    yield "resume", ["resume", "run"]
    yield "final", ["final", "run"]
    yield "predict", ["predict", "run", new, "--out=out.csv"]


def rows(size: int) -> Steps:
    write_table("data.csv", size)
    yield from one_epoch(*TABLE)
    shutil.copytree("run", "copy")
    yield "compare", ["compare", "run", "copy"]


def columns(size: int) -> Steps:
    write_table("data.csv", 10_000, numbers=size - 8)
    yield from one_epoch(*TABLE)


def categories(size: int) -> Steps:
    write_table("data.csv", 300_000, categories=size)
    yield from one_epoch(*TABLE)


def parameters(size: int) -> Steps:
    write_table("data.csv", 1_000)
    net = [f"--model.width={round((size / 4) ** 0.5)}", "--model.depth=5", "--data.batch_size=128"]
    yield from one_epoch(*TABLE, *net, audit=False)


def images(size: int) -> Steps:
    random = np.random.default_rng(0)
    for number in range(size):
        folder = Path("photos", f"class-{number % 4}")
        folder.mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8))
        blotches.resize((64, 64)).save(folder / f"{number}.jpg")
    yield from one_epoch("images", "--data.source=photos", new="photos")


def text(size: int) -> Steps:
    random = np.random.default_rng(0)
    words = "card payment late refund lost bank account new fee cash why how my the not is".split()  # noqa: SIM905
    lines = (
        f"{' '.join(random.choice(words, random.integers(6, 24)))},{n % 5}" for n in range(size)
    )
    Path("data.csv").write_text("\n".join(["text,y", *lines]))
    yield from one_epoch("text", *TABLE[1:])


def analysis(size: int) -> Steps:
    """The verbs that do more than one epoch's work. `audit` here recognizes edited rows."""
    write_table("all.csv", 2 * size)
    both = pd.read_csv("all.csv")
    both[:size].to_csv("data.csv", index=False)
    both[size:].to_csv("new.csv", index=False)
    edited = both[:size].iloc[:, 1:].round(2).sample(frac=1, random_state=0)
    edited.to_csv("edited.csv", index=False)
    yield "train", ["train", *TABLE, "--out=run"]
    yield "predict", ["predict", "run", "new.csv", "--out=out.csv"]
    yield "evaluate", ["evaluate", "run", "new.csv"]
    yield "refit", ["refit", "run"]
    yield "diagnose", ["diagnose", *TABLE]
    yield "tune", ["tune", *TABLE, "--trials=8", "--seeds=2"]
    yield "audit", ["audit", *TABLE, "--data.source=edited.csv"]


def script(size: int) -> Steps:
    """Three epochs of a usual Lightning program, as it is and under the guards."""
    words = [str(ROOT / "benchmarks/speed_usual.py"), "made-up", f"[{size}]"]
    yield "python", words
    yield "check", ["check", *words]


LARGE = {rows: 10**6, columns: 2000, categories: 10**5, parameters: 10**8}
LARGE |= {images: 5000, text: 5000, analysis: 20_000, script: 60_000}


def measure(words: list[str]) -> str:
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        program = [] if words[0].endswith(".py") else ["-m", "heldout"]
        process = subprocess.Popen([sys.executable, *program, *words], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"heldout {' '.join(words)} failed:\n{log.read()[-2000:]}")
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 2**20:.1f} GB"


def main() -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    for case, large in LARGE.items():
        if sys.argv[1:] and case.__name__ not in sys.argv:
            continue
        for size in (large // 10, large):
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                os.environ.update(WANDB_MODE="offline", HELDOUT_LEDGER="ledger.jsonl")
                os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
                os.environ["XDG_CACHE_HOME"] = folder  # so that images are decoded anew
                Path("pyproject.toml").touch()
                cells = [f"{name} {measure(words)}" for name, words in case(size)]
                print(f"{case.__name__} {size:,} | {' | '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
