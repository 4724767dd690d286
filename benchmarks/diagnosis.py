"""How often is the first cause the planted one, and how often is a healthy run left alone?

    python -m benchmarks.diagnosis --seeds 1 2 [--only shift] [--cache DIR]

With --cache, evidence is kept, so that a change to the reading is scored with no training.
"""

import argparse
import contextlib
import json
import os
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks import planted
from heldout import recipe as recipes
from heldout.analysis.diagnose.gather import Gathering
from heldout.analysis.diagnose.reading import causes


def evidence_of(name, seed, cache):
    file = cache and cache / f"{name.replace('/', '-')}-{seed}.json"
    if file and file.exists():
        return json.loads(file.read_text())
    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project):
        Path("pyproject.toml").touch()
        task, keys = planted.build(name, seed, project)
        evidence = Gathering(recipes.load([task], keys), quiet=True).train(Path("runs"))
    if file:
        cache.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(evidence))
    return evidence


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of problems' names")
    parser.add_argument("--cache", type=lambda path: Path(path).absolute())
    arguments = parser.parse_args()
    os.environ["WANDB_MODE"] = "disabled"
    tried, right = Counter(), Counter()
    for seed in arguments.seeds:
        for name, (cause, *_) in planted.PROBLEMS.items():
            if not any(part in name for part in arguments.only):
                continue
            found = [each.cause for each in causes(evidence_of(name, seed, arguments.cache))]
            hit = next(iter(found), None) == cause
            for key in (cause or "healthy", *["all planted"] * bool(cause)):
                tried[key] += 1
                right[key] += hit
            print(f"{'ok  ' if hit else 'MISS'} {name}, seed {seed}: {found}", flush=True)
    for key, count in sorted(tried.items()):
        print(f"{key:<14}{right[key]:>4} of {count:<4}{right[key] / count:.0%}")


if __name__ == "__main__":
    main()
