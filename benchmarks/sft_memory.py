"""The peak memory of each process of an `sft` run under fsdp, from loading to the last save.

    python benchmarks/sft_memory.py [--processes 1 2 4] [--KEY=VALUE...]

It trains for two steps on short rows, so that weights, gradients and optimizer states are nearly
all that there is. On a CPU the figure is the resident set, which includes the libraries and the
pages of any mapped file. On GPUs it is the most that torch allocated.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

KEYS = ["--data.source=pairs.jsonl", "--data.batch_size=4", "--trainer.max_steps=2", "--out=run"]


def train_and_report(words: list[str]) -> None:
    """The body of each process. Lightning starts the others with this same command."""
    import torch

    from heldout.cli import main

    try:
        main(words)
    finally:
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if torch.cuda.is_available():
            peak = torch.cuda.max_memory_allocated()
        Path(f"peak-{os.environ.get('LOCAL_RANK', 0)}").write_text(str(peak))


def main() -> None:
    if sys.argv[1:2] == ["train"]:
        train_and_report(sys.argv[1:])
        return
    parser = argparse.ArgumentParser()
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2, 4])
    arguments, keys = parser.parse_known_args()
    rows = [{"prompt": f"Double {number}.", "completion": str(2 * number)} for number in range(20)]
    for count in arguments.processes:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "pyproject.toml").touch()
            Path(folder, "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
            words = ["train", "sft", "fsdp", f"--trainer.devices={count}", *KEYS, *keys]
            subprocess.run(
                [sys.executable, __file__, *words],
                cwd=folder,
                env=os.environ | {"WANDB_MODE": "disabled"},
                stdout=subprocess.PIPE,  # which stays open until every process has ended
                check=True,
            )
            peaks = [int(file.read_text()) / 1e9 for file in sorted(Path(folder).glob("peak-*"))]
        print(f"{count} processes: " + ", ".join(f"{peak:.2f} GB" for peak in peaks), flush=True)


if __name__ == "__main__":
    main()
