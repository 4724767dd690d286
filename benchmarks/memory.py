"""Peak memory of `heldout train table` for one epoch on a CSV file, and on one ten times as long.

    python -m benchmarks.memory [--rows 100000] [--columns 100] [--memory-mb 32]

Linux only. It reports the process's own memory (RssAnon). Pages of memory-mapped files are left
out, since the kernel takes those back whenever it needs to.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

PIECE = 10_000


def write_table(path: Path, rows: int, columns: int) -> None:
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, PIECE):
            x = random.normal(size=(columns, min(PIECE, rows - start))).round(4)
            piece = {f"x{i}": column for i, column in enumerate(x)}
            piece["shop"] = np.char.add("s", random.integers(50, size=x.shape[1]).astype(str))
            piece["y"] = x[0] * x[1] + random.normal(size=x.shape[1]) > 0
            options = pyarrow.csv.WriteOptions(include_header=start == 0)
            pyarrow.csv.write_csv(pa.table(piece), file, options)


def peak_mb(command: list[str], folder: Path) -> float:
    environment = os.environ | {"WANDB_MODE": "offline", "HELDOUT_LEDGER": f"{folder}/ledger"}
    peak = 0
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{job.pid}/status").read_text())
            if found:
                peak = max(peak, int(found[1]))
            time.sleep(0.02)
    if job.returncode:
        sys.exit(f"failed: {' '.join(command)}")
    return peak / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--columns", type=int, default=100)
    parser.add_argument("--memory-mb", type=int, default=32, help="data.memory_mb")
    options = parser.parse_args()
    command = [sys.executable, "-m", "heldout", "train", "table", "--trainer.max_epochs=1"]
    command += [
        "--data.source=rows.csv",
        "--data.target=y",
        f"--data.memory_mb={options.memory_mb}",
    ]
    print("| Rows | File, MB | Peak memory, MB |\n|--:|--:|--:|")
    for rows in (options.rows, 10 * options.rows):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "pyproject.toml").touch()
            write_table(folder / "rows.csv", rows, options.columns)
            size = (folder / "rows.csv").stat().st_size / 2**20
            print(f"| {rows:,} | {size:,.0f} | {peak_mb(command, folder):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
