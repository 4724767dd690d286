"""`heldout check`: runs a script unchanged, with the guards in every Trainer that it builds."""

import argparse
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from heldout_callbacks import journal
from heldout_callbacks.findings import SEVERITIES, Finding, summary_line

_FACTORIES = {
    "lightning.pytorch": "for_trainer",
    "pytorch_lightning": "for_trainer",
    "lightning.fabric": "for_fabric",
    "lightning_fabric": "for_fabric",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a script under the guards, print what they found, and return the exit status.

    The status is the script's own if that failed, else 1 after any error, else 0.

    Args:
        argv: The command line after `heldout check`.

    Example:
        main(["--report", "findings.json", "train.py", "--epochs", "3"])
    """
    options, command = _parse(sys.argv[1:] if argv is None else argv)
    with tempfile.TemporaryDirectory(prefix="heldout-check-") as folder:
        status = _run(command, Path(folder), options.allow)
        entries = list(journal.read(Path(folder)))

    found = (Finding(**entry["finding"]) for entry in entries if "finding" in entry)
    distinct: dict[str, Finding] = {}  # ranks and fits repeat one another
    for finding in sorted(found, key=lambda f: SEVERITIES.index(f.severity)):
        if not finding.waived_by(options.allow):
            distinct.setdefault(finding.waiver, finding)
    findings = list(distinct.values())
    not_checked = {k: why for entry in entries for k, why in entry.get("not_checked", {}).items()}
    ran = {check for entry in entries for check in entry.get("ran", ())}
    if not ran and not not_checked:
        began = any("began" in entry for entry in entries)
        not_checked["fit"] = "no fit reached its end" if began else "the script ran no Trainer"

    print("\nheldout check", *command)
    for finding in findings:
        print(finding.describe(f"--allow {shlex.quote(finding.waiver)}"))
    print(summary_line(len(ran), findings, not_checked))
    if status:
        print(f"The script failed with exit status {status}.")
    if options.report:
        report = {"findings": list(map(asdict, findings)), "not_checked": not_checked}
        options.report.parent.mkdir(parents=True, exist_ok=True)
        options.report.write_text(json.dumps(report, indent=2) + "\n")
    return status or int(any(finding.severity == "error" for finding in findings))


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="heldout check",
        usage="%(prog)s [--report FILE.json] [--allow CHECK]... SCRIPT|-m MODULE [ARGS...]",
        description="Run a Lightning script unchanged, with the guards in each of its Trainers.",
        allow_abbrev=False,
    )
    parser.add_argument("--report", type=Path, metavar="FILE.json", help="also write JSON")
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="CHECK",
        help="waive a check, or CHECK:PLACE",
    )
    parser.add_argument("-m", action="store_true", help="run a module, as python -m does")
    parser.add_argument("target", metavar="SCRIPT|MODULE")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on as they are")
    options = parser.parse_args(argv)
    if not options.m and not Path(options.target).exists():
        parser.error(f"there is no script {options.target!r}; for a module, put -m before its name")
    if options.report and options.report.is_dir():
        parser.error(f"--report names a file, and {str(options.report)!r} is a folder")
    # Not `options.arguments`, from which argparse drops a leading "--".
    start = len(argv) - len(options.arguments)
    start -= argv[start - 1] == "--"
    return options, [*["-m"] * options.m, options.target, *argv[start:]]


def _run(command: list[str], folder: Path, allow: list[str]) -> int:
    # Lightning asks the `callbacks_factory` entry points for callbacks. These are declared on the
    # script's path and nowhere else, so its child processes see them and no other program does.
    metadata = folder / "heldout_check-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: heldout-check\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "".join(
            f"[{package}.callbacks_factory]\nguards = {__package__}.observe.factories:{name}\n"
            for package, name in _FACTORIES.items()
        )
    )
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))
    added = {"PYTHONPATH": path, journal.FOLDER: str(folder), journal.ALLOW: json.dumps(allow)}
    with subprocess.Popen([sys.executable, *command], env=os.environ | added) as script:
        previous = signal.signal(signal.SIGTERM, lambda *_: script.terminate())
        while script.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # the terminal interrupts the script too
                script.wait()
        signal.signal(signal.SIGTERM, previous)
    return script.returncode if script.returncode >= 0 else 128 - script.returncode


if __name__ == "__main__":
    sys.exit(main())
