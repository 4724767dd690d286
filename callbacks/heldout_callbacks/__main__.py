"""`heldout check`: runs a script unchanged, under the guards."""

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

from heldout_callbacks import journal, startup
from heldout_callbacks.findings import SEVERITIES, Finding, summary_line

NOTHING_CHECKED = 3  # the exit status; argparse has taken 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run a script under the guards, print what they found, and return the exit status.

    The status is the script's own if that failed, else 1 after any error, else
    `NOTHING_CHECKED` if no training or evaluation was seen, else 0.

    Args:
        argv: The command line after `heldout check`.

    Example:
        main(["--report", "findings.json", "train.py", "--epochs", "3"])
    """
    options, command = _parse(sys.argv[1:] if argv is None else argv)
    with tempfile.TemporaryDirectory(prefix="heldout-check-") as folder:
        status = _run(command, Path(folder), options.allow)
        findings, not_checked, ran = read_journal(Path(folder), options.allow)

    print("\nheldout check", *command)
    for finding in findings:
        print(finding.describe(f"--allow {shlex.quote(finding.waiver)}"))
    print(summary_line(ran, findings, not_checked))
    if status:
        print(f"The script failed with exit status {status}.")
    if options.report:
        report = {"findings": list(map(asdict, findings)), "not_checked": not_checked}
        options.report.parent.mkdir(parents=True, exist_ok=True)
        options.report.write_text(json.dumps(report, indent=2) + "\n")
    if status:
        return status
    if any(finding.severity == "error" for finding in findings):
        return 1
    return 0 if ran else NOTHING_CHECKED


def read_journal(folder: Path, allow: list[str]) -> tuple[list[Finding], dict[str, str], int]:
    """The findings of all the script's processes, what was not checked, and how many checks ran."""
    entries = list(journal.read(folder))
    found = (Finding(**entry["finding"]) for entry in entries if "finding" in entry)
    distinct: dict[str, Finding] = {}  # several ranks or fits may report the same finding
    for finding in sorted(found, key=lambda f: SEVERITIES.index(f.severity)):
        if not finding.waived_by(allow):
            distinct.setdefault(finding.waiver, finding)
    not_checked = {k: why for entry in entries for k, why in entry.get("not_checked", {}).items()}
    ran = {check for entry in entries for check in entry.get("ran", ())}
    if not ran:
        began = any("began" in entry for entry in entries)
        reason = "no fit reached its end" if began else "no torch optimizer trained a model"
        not_checked["everything"] = reason
    return list(distinct.values()), not_checked, len(ran)


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="heldout check",
        usage="%(prog)s [--report FILE.json] [--allow CHECK]... SCRIPT|-m MODULE [ARGS...]",
        description="Run a PyTorch or Lightning script unchanged, under the guards.",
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
    if argv[start - 1] == "--":
        start -= 1
    target = ["-m", options.target] if options.m else [options.target]
    return options, [*target, *argv[start:]]


def _run(command: list[str], folder: Path, allow: list[str]) -> int:
    startup.write_folder(folder)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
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
