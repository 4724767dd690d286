"""python -m benchmarks.libraries [--venv FOLDER] [--verbose] [PROGRAM...]

Installs the libraries of requirements.txt into an environment of their own, beside this one's
torch, and runs each program there: without the guards, with them, and with each planted fault.
"""

import argparse
import contextlib
import importlib.metadata
import io
import logging
import os
import random
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

HERE = Path(__file__).resolve().parent


def install(venv):
    """Torch is shared, since it is by far the largest, and may be a build that no index has."""
    import torch

    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    shared = venv / "shared"
    shared.mkdir(exist_ok=True)
    for pattern in ("torch", "torchgen", "functorch", "torch-*.dist-info", "nvidia*", "triton*"):
        for folder in Path(torch.__file__).parents[1].glob(pattern):
            with contextlib.suppress(FileExistsError):
                (shared / folder.name).symlink_to(folder)
    (next(venv.glob("lib/*/site-packages")) / "torch.pth").write_text(str(shared))
    pip = [venv / "bin/python", "-m", "pip", "install", "--quiet", "-r", HERE / "requirements.txt"]
    subprocess.run([*pip, f"torch=={torch.__version__}"], check=True)
    (venv / "installed").write_text((HERE / "requirements.txt").read_text())


def run(program, callbacks, fault=None):
    """The model's weights, or None if the guards refused the run."""
    import numpy as np
    import torch

    from heldout_callbacks import GuardError

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["HELDOUT_LEDGER"] = f"{folder}/ledger.jsonl"
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(GuardError):
            return list(program(callbacks, fault).state_dict().values())
    return None


def alarms(program, fault, verbose):
    from heldout_callbacks import Guards

    guards = Guards(unlock_test=True)
    weights = run(program, [guards], fault)
    if verbose:
        print(f"-- {program.__name__} {fault or 'healthy'}", *guards.findings, sep="\n")
        print(guards.not_checked)
    found = sorted({finding.check for finding in guards.findings if finding.severity != "note"})
    return weights, found, list(guards.not_checked)


def score(program, verbose):
    """Prints a row of the table, and returns whether all was as it should be."""
    plain = run(program, [])
    weights, usual, skipped = alarms(program, None, verbose)
    same = weights is not None and all(a.equal(b) for a, b in zip(plain, weights, strict=True))
    caught = {
        fault: check in alarms(program, fault, verbose)[1]
        for fault, check in program.faults.items()
    }
    cells = (
        f"{program.library} {importlib.metadata.version(program.library)}",
        program.__name__,
        "refused" if weights is None else ", ".join(usual) or "quiet",
        "yes" if same else "no",
        ", ".join(f"{fault}{'' if hit else ' (missed)'}" for fault, hit in caught.items()),
        ", ".join(skipped),
    )
    print("|", " | ".join(cells), "|", flush=True)
    return same and not usual, list(caught.values())


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("programs", nargs="*")
    parser.add_argument("--venv", type=Path, default=Path(".venv/libraries"))
    parser.add_argument("--verbose", action="store_true", help="print every finding")
    options = parser.parse_args()
    venv, root = options.venv.resolve(), HERE.parents[1]
    if Path(sys.prefix).resolve() != venv:
        stamp = venv / "installed"
        if not stamp.exists() or stamp.read_text() != (HERE / "requirements.txt").read_text():
            install(venv)
        path = {"PYTHONPATH": os.pathsep.join([str(root), str(root / "callbacks")])}
        command = [venv / "bin/python", "-m", __package__, *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | path).returncode

    from benchmarks.libraries import forecasting, graphs, language, later, tables  # noqa: F401
    from benchmarks.libraries.cases import PROGRAMS

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| Library | Program | Healthy run | Same weights | Planted faults | Not checked |")
    print("|---|---|---|---|---|---|")
    healthy, faults = [], []
    for name in options.programs or PROGRAMS:
        try:
            quiet, caught = score(PROGRAMS[name], options.verbose)
        except Exception:
            traceback.print_exc()
            quiet, caught = False, [False] * len(PROGRAMS[name].faults)
        healthy.append(quiet)
        faults += caught
    print(f"quiet and unchanged {sum(healthy)}/{len(healthy)}, caught {sum(faults)}/{len(faults)}")
    return int(not all(healthy) or sum(faults) < 0.9 * len(faults))


if __name__ == "__main__":
    sys.exit(main())
