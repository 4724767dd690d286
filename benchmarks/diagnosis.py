"""How often is the first cause the known one, and how often is a healthy run left alone?

    python -m benchmarks.diagnosis [set-aside] [public] [own] [planted] [--cache DIR]

No rule was set on the suite `set-aside`. With --cache the evidence is kept, so that other rules
can be scored with no training. The cost is in wall time, so run it alone on the machine.
"""

import argparse
import contextlib
import io
import os
import pickle
import re
import statistics
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import heldout
from benchmarks import own_modules, planted, public_tables, set_aside
from heldout import recipe as recipes
from heldout.analysis.diagnose.collect import EvidenceCollector
from heldout.analysis.diagnose.verdict import Verdict

CAUSES = {"column": "leakage", "group": "leakage", "time": "leakage", "none": None}


def public(seed, lines=public_tables.TABLES):
    """A suite yields: a name, the cause, columns for the evidence to name, and a recipe maker."""

    def build(source, keys):
        public_tables.read(source).to_csv("rows.csv", index=False)
        keys = {f"data.{key}": value for key, value in {"source": "rows.csv", **keys}.items()}
        return ["table"], {**keys, "seed": seed}

    for name, (source, kind, columns, keys) in public_tables.tables(lines).items():
        yield name, CAUSES.get(kind, kind), columns, partial(build, source, keys)


def own(seed):
    for cause, name, *problem in own_modules.PROBLEMS:
        keys = own_modules.keys(*problem, seed=seed)
        yield f"{cause or 'healthy'}/{name}", cause, [], lambda keys=keys: ([], keys)


def made_up(seed, problems=planted.PROBLEMS):
    def build(name, rows, keys):
        task, keys = planted.build(name, rows, keys, seed, Path.cwd())
        return [task], keys

    for name, (cause, rows, keys) in problems.items():
        yield name, cause, [], partial(build, name, rows, keys)


def unseen(seed):
    yield from public(seed, set_aside.NATURAL)
    problems = {f"{c or 'healthy'}/{name}": (c, *rest) for c, name, *rest in set_aside.PLANTED}
    yield from made_up(seed, problems)


def evidence_of(make, file, timed):
    """The evidence and, if `timed`, the diagnosis's wall time over that of one `train`."""
    if file and file.exists() and not timed:
        return pickle.loads(file.read_bytes()), None
    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project):
        Path("pyproject.toml").touch()
        names, keys = make()
        began = time.perf_counter()
        collector = EvidenceCollector(recipes.load(names, keys), None, quiet=True)
        with collector.runner:
            evidence = collector.collect()
        seconds, cost = time.perf_counter() - began, None
        if timed and not evidence.arms["baseline"].error:
            began = time.perf_counter()
            with contextlib.redirect_stdout(io.StringIO()):
                heldout.train(*names, **keys, allow=collector.allow)
            cost = seconds / (time.perf_counter() - began)
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(pickle.dumps(evidence))
    return evidence, cost


def main():
    suites = {"set-aside": unseen, "public": public, "own": own, "planted": made_up}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", default=[*suites])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of problems' names")
    parser.add_argument("--cache", type=lambda path: Path(path).absolute())
    parser.add_argument("--time", action="store_true", help="also time one train of each")
    arguments = parser.parse_args()
    os.environ["WANDB_MODE"] = "disabled"
    for suite in arguments.suites:
        tried, right, called_healthy, costs = Counter(), Counter(), 0, []
        for name, cause, columns, make in suites[suite](arguments.seed):
            if not any(part in name for part in arguments.only):
                continue
            file = f"{suite}-{re.sub(r'[^A-Za-z0-9]+', '-', name)}-{arguments.seed}.pickle"
            evidence, cost = evidence_of(
                make, arguments.cache and arguments.cache / file, arguments.time
            )
            found = Verdict(evidence).causes
            hit = next(iter(found), None) == cause
            said = " ".join(found[cause].evidence) if hit and cause else ""
            hit = hit and all(f"'{each}'" in said for each in columns if each)
            kind = "troubled" if cause else "healthy"
            tried[kind] += 1
            right[kind] += hit
            called_healthy += bool(cause and not found)
            costs += [cost] if cost else []
            named = [each if row.is_sure else f"{each}?" for each, row in found.items()]
            print("ok  " if hit else "MISS", name, named, f"{cost:.1f}" if cost else "", flush=True)
        print(suite, *(f"{kind}: {right[kind]} of {count}." for kind, count in tried.items()))
        print(f"Troubled runs with no cause: {called_healthy}.")
        if costs:
            print(f"Median wall time, in runs of the baseline: {statistics.median(costs):.1f}")


if __name__ == "__main__":
    main()
