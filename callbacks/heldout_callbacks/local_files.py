"""A project's folder for what must stay out of version control, such as data and row hashes."""

import os
from pathlib import Path

LOCAL_FOLDER = ".heldout"


def local_folder(root: Path, name: str) -> Path:
    """The folder `name` inside the project's local folder, created if need be."""
    keep_out_of_git(root / LOCAL_FOLDER)
    folder = root / LOCAL_FOLDER / name
    folder.mkdir(exist_ok=True)
    return folder


def keep_out_of_git(folder: Path) -> None:
    """Create a folder that git ignores, whatever the project's own .gitignore says."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / ".gitignore").exists():
        replace_file(folder / ".gitignore", "# This folder holds data. Do not commit it.\n*\n")


def replace_file(path: Path, text: str) -> None:
    """Write a file that appears whole or not at all."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
