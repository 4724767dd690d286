"""How often is the first cause the known one, and how often is a healthy run left alone?

    python -m benchmarks.diagnosis [public] [own] [planted] [--set-aside] [--cache DIR]

A third of the public tables and own modules is set aside: the rules were not set on it, and only
--set-aside runs it. With --cache, evidence is kept, so that new rules are scored with no training.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import tempfile
import zlib
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks import own_modules, planted, public_tables
from heldout import recipe as recipes
from heldout.analysis.diagnose.gather import Gathering
from heldout.analysis.diagnose.reading import causes

CAUSES = {"column": "leakage", "group": "leakage", "time": "leakage", "none": None}


def public(seed):
    """A suite yields: name, cause, columns for the evidence to name, recipe maker, set aside."""

    def build(source, keys):
        public_tables.read(source).to_csv("rows.csv", index=False)
        keys = {f"data.{key}": value for key, value in {"source": "rows.csv", **keys}.items()}
        return ["table"], {**keys, "seed": seed}

    for name, (source, kind, columns, keys) in public_tables.tables().items():
        make = partial(build, source, keys)
        yield name, CAUSES.get(kind, kind), columns, make, public_tables.set_aside(source)


def own(seed):
    for cause, name, *problem in own_modules.PROBLEMS:
        keys, aside = own_modules.keys(*problem, seed=seed), zlib.crc32(name.encode()) % 3 == 0
        yield f"{cause or 'healthy'}/{name}", cause, [], lambda keys=keys: ([], keys), aside


def made_up(seed):
    def build(name):
        task, keys = planted.build(name, seed, Path.cwd())
        return [task], keys

    for name, (cause, *_) in planted.PROBLEMS.items():
        yield name, cause, [], partial(build, name), False


def evidence_of(make, file):
    if file and file.exists():
        return json.loads(file.read_text())
    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project):
        Path("pyproject.toml").touch()
        recipe, began = recipes.load(*make()), sum(os.times()[:4])
        gathering = Gathering(recipe, None, quiet=True)
        with gathering.runner:
            evidence = gathering.gather()
        evidence["cpu_seconds"] = sum(os.times()[:4]) - began  # with the workers', now ended
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(evidence))
    return evidence


def cost(evidence):
    """In baseline runs: of the training alone, and of everything."""
    seconds = [[fit["cpu_seconds"] for fit in arm["fits"]] for arm in evidence["arms"].values()]
    trained = [arm["change"] is not None for arm in evidence["arms"].values()]
    training = sum(sum(each) for each, is_run in zip(seconds, trained, strict=True) if is_run)
    return [each / seconds[0][0] for each in (training, evidence["cpu_seconds"]) if seconds[0]]


def main():
    suites = {"public": public, "own": own, "planted": made_up}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", default=[*suites])
    parser.add_argument("--set-aside", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of problems' names")
    parser.add_argument("--cache", type=lambda path: Path(path).absolute())
    arguments = parser.parse_args()
    os.environ["WANDB_MODE"] = "disabled"
    for suite in arguments.suites:
        tried, right, costs = Counter(), Counter(), []
        for name, cause, columns, make, aside in suites[suite](arguments.seed):
            if aside != arguments.set_aside or not any(part in name for part in arguments.only):
                continue
            file = f"{suite}-{re.sub(r'[^A-Za-z0-9]+', '-', name)}-{arguments.seed}.json"
            evidence = evidence_of(make, arguments.cache and arguments.cache / file)
            found = causes(evidence)
            hit = (found[0].cause if found else None) == cause
            hit = hit and all(
                re.search(rf"['=]{each}\b", " ".join(found[0].evidence)) for each in columns if each
            )
            kind = "troubled" if cause else "healthy"
            tried[kind], right[kind] = tried[kind] + 1, right[kind] + hit
            costs += filter(None, [spent := cost(evidence)])
            named = [(each.cause, each.change) for each in found]
            print("ok  " if hit else "MISS", name, named, *(f"{n:.1f}" for n in spent), flush=True)
        print(suite, *(f"{kind}: {right[kind]} of {count}." for kind, count in tried.items()))
        medians = [statistics.median(each) for each in zip(*costs, strict=True)]
        print("Median cost in baseline runs: {:.1f} for training, {:.1f} in all".format(*medians))


if __name__ == "__main__":
    main()
