"""python -m benchmarks.faults [--accelerator cuda]

Runs the test suite's faulty programs and their healthy look-alikes under `Guards`, on any device.
The guards were developed against these, so this shows that a device changes no verdict;
`benchmarks.libraries` shows how they do on other people's code.
"""

import argparse
import contextlib
import importlib
import logging
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.guards import programs


def cases():
    for path in sorted(Path(programs.__file__).parent.glob("test_*.py")):
        module = importlib.import_module(f"tests.guards.{path.stem}")
        for test in vars(module).values():
            if hasattr(test, "program") and (test.checks or not test.unchecked):
                yield test


def outcome(test):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["HELDOUT_LEDGER"] = f"{folder}/ledger.jsonl"
        try:
            found = {finding.check for finding in programs.alarms(test.program)}
        except Exception as error:
            return "crash", repr(error)[:200]
    if found - set(test.checks):
        return "false alarm", ", ".join(found)
    return "quiet" if not test.checks else "caught" if found else "missed", ""


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--accelerator", default="cpu")
    programs.DEVICE["accelerator"] = parser.parse_args().accelerator
    logging.disable(logging.INFO)
    counts, faults = Counter(), 0
    for test in cases():
        result, detail = outcome(test)
        counts[result] += 1
        faults += bool(test.checks)
        if result not in ("caught", "quiet"):
            print(result, test.program.__name__, detail, flush=True)
    print(
        f"caught {counts['caught']}/{faults}, false alarms {counts['false alarm']} "
        f"in {counts.total()} programs, crashes {counts['crash']}"
    )
    return int(counts["caught"] + counts["quiet"] < counts.total())


if __name__ == "__main__":
    sys.exit(main())
