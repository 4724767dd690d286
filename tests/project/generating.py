"""A repository of this checkout's files, and environments that borrow the installed libraries."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILES = [
    "pyproject.toml",
    "README.md",
    "LICENSE",
    "Makefile",
    "constraints.txt",
    "cookiecutter.json",
]
FOLDERS = ["callbacks", "template", "recipes"]


def run(*command, cwd=None, check=True, **options):
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("MAKE")},
        "PYTHONPATH": "",
        "PIP_NO_INDEX": "1",
        "PIP_COMPILE": "0",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards: 0 turns isolation off
    }
    command = [str(part) for part in command]
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def commit(repository):
    """Commit everything, and return the commit's id."""
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=test")
    return run(*git, "rev-parse", "HEAD").stdout.strip()


def make_repository(path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in [*FILES, ".gitignore"]:
        shutil.copy(ROOT / file, path)
    run("git", "init", path)
    commit(path)
    return path


def cookiecutter(source, *arguments, **options):
    """The real command, which writes to ./out and keeps its clones in the current folder too."""
    folders = {key: str(Path(key).absolute()) for key in ("cookiecutters_dir", "replay_dir")}
    Path("config.yaml").write_text(json.dumps(folders))
    command = [sys.executable, "-m", "cookiecutter", "--config-file=config.yaml", "-o", "out"]
    return run(*command, source, *arguments, **options)


def generate(source, *arguments, **options):
    cookiecutter(source, *arguments, **options)
    (project,) = Path("out").iterdir()
    return project.absolute()


def dependency(project):
    pyproject = tomllib.loads((project / "pyproject.toml").read_text(encoding="utf-8"))
    (only,) = pyproject["project"]["dependencies"]
    return only


def borrowing_venv(path):
    """An environment with all that is installed here except heldout, so nothing is downloaded."""
    venv.create(path, symlinks=True)
    borrowed = path / "borrowed"
    borrowed.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "heldout" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    (site,) = path.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(str(borrowed))
    for tool in ("pip", "pytest", "mypy"):
        (path / "bin" / tool).write_text(f'#!/bin/sh\nexec "{path}/bin/python" -m {tool} "$@"\n')
        (path / "bin" / tool).chmod(0o755)
    (path / "bin/ruff").symlink_to(Path(sysconfig.get_path("scripts")) / "ruff")
    return path / "bin"
