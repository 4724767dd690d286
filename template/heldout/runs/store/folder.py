"""A run folder: where it goes, how it is written, and how it is read back without torch."""

import csv
import io
import itertools
import json
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from heldout import recipe as recipes
from heldout.config import classes
from heldout.config.schema import Recipe
from heldout.config.values import flatten
from heldout.errors import UserError
from heldout.files import Place, write_text
from heldout_callbacks.ledger import project_root

FORMAT = 3  # of summary.json and of the "heldout" entry in checkpoints
LOCK = ".lock"
MOVABLE = (  # the keys that may change when a run is resumed or tested
    "data.source",
    "allow",
    *(f"trainer.{key}" for key in ("accelerator", "devices", "num_nodes", "strategy")),
)


def check_format(stored: dict[str, Any], path: Path) -> None:
    if stored.get("format", 0) > FORMAT:
        raise UserError(f"{path} was written by a newer heldout.\n  Upgrade heldout to open it.")


@dataclass(frozen=True)
class Run:
    """A run's folder. Each property reads its file anew, and raises UserError if it is damaged."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, path: Place, begun: bool = True) -> "Run":
        """Open an existing run. `begun=False` also accepts one that has no summary.json yet."""
        run = cls(Path(path))
        if not os.fspath(path):
            raise UserError("no run was given.\n  Name its folder, as in RUN=runs/...")
        if not run.has_begun and all((run.path / n).exists() for n in ("recipe.yaml", LOCK)):
            if not begun:
                return run
            raise UserError(f"{run} has no summary.json yet.\n  Continue it: heldout resume {run}")
        if not run.has_begun:
            raise UserError(
                f"{run} is not a run folder: it has no summary.json.\n"
                "  Name the folder that `heldout train` printed."
            )
        return run

    @classmethod
    def create(cls, out: Path | None, parent: Path, name: str) -> "Run":
        """Create the folder `out` or, if that is None, a timestamped one in `parent`."""
        try:
            if out is not None:
                out.mkdir(parents=True, exist_ok=True)
                return cls(out)
            stem = time.strftime("%Y%m%d-%H%M%S-") + re.sub(r"[^\w.-]+", "-", name)[:80]
            paths = (parent / (f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
            return cls(next(path for path in paths if _made(path)))
        except OSError as error:
            raise UserError(
                f"cannot create {out or parent}: {error.strerror}.\n  Name another with --out."
            ) from None

    @property
    def has_begun(self) -> bool:
        return (self.path / "summary.json").is_file()

    @property
    def best(self) -> Path:
        return self.path / "best.ckpt"

    @property
    def last(self) -> Path:
        return self.path / "last.ckpt"

    @property
    def summary(self) -> dict[str, Any]:
        with self._reading("summary.json") as path:
            summary = json.loads(path.read_bytes())
            check_format(summary, path)
            missing = {"status", "findings", "root"} - summary.keys()
            if missing:
                raise ValueError(f"it has no {min(missing)}")
        return summary

    @property
    def root(self) -> Path:
        """The run's project folder. The stored `root` is trusted only if it is the current one."""
        present = project_root()
        if self.has_begun and Path(self.summary["root"]) == present:
            return present
        return project_root(self.path.resolve().parent)

    @property
    def recipe(self) -> Recipe:
        with self._reading("recipe.yaml") as path:
            tree = recipes.parse(path)
            missing = {"data", "model", "trainer"} - tree.keys()
            if missing:
                raise ValueError(f"it has no {min(missing)}")
        return self.admit(tree, self.summary["root"] if self.has_begun else None)

    @property
    def keys(self) -> dict[str, Any]:
        """The keys that acted on the run, dotted as in flags. No class is imported for it."""
        with self._reading("recipe.yaml") as path:
            return flatten(recipes.parse(path))

    def admit(self, tree: dict[str, Any], trained_in: str | None) -> Recipe:
        """Make a Recipe of a stored `tree`. It may name code in the project, but not in the run."""
        if trained_in and Path(trained_in) == project_root(self.path.resolve().parent):
            classes.import_from(Path(trained_in))
        classes.refuse_code_in(self.path, tree)
        return recipes.from_tree(tree)

    def relocated(self, overrides: Mapping[str, Any]) -> Recipe:
        """The recipe, with other hardware or another place for the same data."""
        for key in overrides:
            if not key.startswith(MOVABLE):
                raise UserError(
                    f"{key} cannot change within a run; only {', '.join(MOVABLE)} can.\n"
                    f"  To go on from these weights, train a new run with --init_from={self}"
                )
        recipe, then = self.recipe, Path(self.summary["root"]) if self.has_begun else self.root

        def follow(part: str) -> str:  # data inside a project moves with it
            inside = Path(part).is_relative_to(then)
            return str(self.root / Path(part).relative_to(then)) if inside else part

        source = recipe.data.source
        if isinstance(source, dict):
            recipe.data.source = {split: follow(part) for split, part in source.items()}
        elif isinstance(source, list):
            recipe.data.source = [follow(part) for part in source]
        elif source:
            recipe.data.source = follow(source)
        if recipe.init_from and not Path(recipe.init_from).exists():  # given from the project
            recipe.init_from = follow(str(then / recipe.init_from))
        return recipes.changed(recipe, overrides)

    @property
    def splits(self) -> Any:
        """splits.parquet as an Arrow table."""
        import pyarrow.parquet as pq

        with self._reading("splits.parquet") as path:
            return pq.ParquetFile(path, page_checksum_verification=True).read()

    @property
    def history(self) -> list[dict[str, float]]:
        """One row for each validation."""
        with self._reading("metrics.csv") as path, path.open(newline="", encoding="utf-8") as file:
            reader = csv.DictReader(file)
            if "step" not in (reader.fieldnames or ()):
                raise ValueError("it has no column of steps")
            return [{k: float(v) for k, v in row.items() if v} for row in reader]

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except (OSError, ValueError, TypeError, AttributeError, csv.Error) as error:
            problem = "missing" if isinstance(error, FileNotFoundError) else f"damaged: {error}"
            raise UserError(
                f"{self.path / name} is {problem[:200].splitlines()[0]}.\n  Restore it from a copy."
            ) from None

    def write_summary(self, summary: dict[str, Any]) -> None:
        text = json.dumps(_finite({"format": FORMAT, **summary}), indent=2, ensure_ascii=False)
        write_text(self.path / "summary.json", text + "\n")

    def write_history(self, history: list[dict[str, float]]) -> None:
        text = io.StringIO()
        columns = dict.fromkeys(itertools.chain(("epoch", "step"), *history))
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        write_text(self.path / "metrics.csv", text.getvalue())

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Hold the folder's lock, for one writer at a time. It is freed if its holder dies."""
        lock = FileLock(self.path / LOCK, blocking=wait)
        try:
            lock.acquire()
        except Timeout:
            # A file system without locks, as some Lustre is, keeps the file after a kill.
            raise UserError(
                f"another process is still writing {self}.\n  Wait for it, or stop it first. "
                f"If there is none, delete {self.path / LOCK}."
            ) from None
        except OSError as error:
            raise UserError(
                f"cannot write in {self}: {error.strerror}.\n  Fix its permissions, or copy it."
            ) from None
        try:
            yield
        finally:
            lock.release()


def require_empty(out: Path) -> None:
    # Hidden files do not count: a run that was killed as it started leaves only those.
    if out.is_file() or any(not entry.name.startswith(".") for entry in out.glob("*")):
        raise UserError(
            f"{out} is not empty, and a run never overwrites another.\n"
            f"  Name a new folder with --out, or continue that run with: heldout resume {out}"
        )


def _made(path: Path) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True


def _finite(value: Any) -> Any:
    """The value with None in place of NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
