"""How the processes of a script tell `heldout check` what they found: a file of lines for each."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FOLDER, ALLOW = "HELDOUT_CHECK", "HELDOUT_CHECK_ALLOW"  # environment variables


def is_open() -> bool:
    """Whether this process runs under `heldout check`."""
    return FOLDER in os.environ and Path(os.environ[FOLDER]).is_dir()


def write(**entry: Any) -> None:
    """Add a line, if this process runs under `heldout check`."""
    if is_open():
        with Path(os.environ[FOLDER], f"{os.getpid()}.jsonl").open("a") as file:
            print(json.dumps(entry), file=file)


def read(folder: Path) -> Iterator[dict[str, Any]]:
    for path in sorted(folder.glob("*.jsonl")):
        *lines, _ = path.read_text().split("\n")  # a killed process may leave half a line
        yield from map(json.loads, lines)
