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
from typing import IO, Any

from filelock import FileLock, Timeout

from heldout import recipe as recipes
from heldout.config.schema import Recipe
from heldout.errors import UserError

FORMAT = 1  # of summary.json and of the "heldout" entry in checkpoints
MOVABLE = (
    "data.source",
    "allow",
    *(f"trainer.{key}" for key in ("accelerator", "devices", "num_nodes", "strategy")),
)


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """A file that appears whole or not at all, whenever the process dies or the disk fills."""
    partial = path.with_name(f".{path.name}.partial")  # a move across file systems is not atomic
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it
        if not isinstance(cause, OSError):
            raise
        raise UserError(
            f"cannot write {path}: {cause.strerror}.\n"
            "  What was saved before is whole. Free some space or fix the permissions."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode())


def check_format(stored: dict[str, Any], path: Path) -> None:
    if stored.get("format", 0) > FORMAT:
        raise UserError(f"{path} was written by a newer heldout.\n  Upgrade heldout to open it.")


@dataclass(frozen=True)
class Run:
    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        run = cls(Path(path))
        if not os.fspath(path):
            raise UserError("no run was given.\n  Name its folder, as in RUN=runs/...")
        if not (run.path / "summary.json").is_file():
            raise UserError(
                f"{run} is not a run folder: it has no summary.json.\n"
                "  Name the folder that `heldout train` printed."
            )
        return run

    @classmethod
    def create(cls, out: Path | None, parent: Path, name: str) -> "Run":
        """`out` itself, else a new folder in `parent`."""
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
    def best(self) -> Path:
        return self.path / "best.ckpt"

    @property
    def last(self) -> Path:
        return self.path / "last.ckpt"

    @property
    def summary(self) -> dict[str, Any]:
        path = self.path / "summary.json"
        try:
            summary = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is damaged: {error}.\n  Restore it from a copy.") from None
        check_format(summary, path)
        return summary

    @property
    def root(self) -> Path:
        """The project that the run was trained in, or where that has moved, the present one."""
        from heldout_callbacks.ledger import project_root

        recorded = Path(self.summary["root"])
        return recorded if recorded.is_dir() else project_root()

    @property
    def recipe(self) -> Recipe:
        return recipes.from_tree(recipes.parse(self.path / "recipe.yaml"))

    def relocated(self, overrides: Mapping[str, Any]) -> Recipe:
        """The recipe, with other hardware or another place for the same data."""
        for key in overrides:
            if not key.startswith(MOVABLE):
                raise UserError(
                    f"{key} cannot change within a run; only {', '.join(MOVABLE)} can.\n"
                    f"  To go on from these weights, train a new run with --init_from={self}"
                )
        recipe, then = self.recipe, Path(self.summary["root"])

        def follow(part: str) -> str:  # data inside a project moves with it
            inside = Path(part).is_relative_to(then)
            return str(self.root / Path(part).relative_to(then)) if inside else part

        if isinstance(source := recipe.data.source, dict):
            recipe.data.source = {split: follow(part) for split, part in source.items()}
        elif source:
            recipe.data.source = follow(source)
        return recipes.changed(recipe, overrides)

    @property
    def splits(self) -> Any:
        """splits.parquet as an Arrow table."""
        import pyarrow.parquet as pq

        return pq.ParquetFile(self.path / "splits.parquet").read()

    @property
    def history(self) -> list[dict[str, float]]:
        """One row for each validation."""
        with (self.path / "metrics.csv").open(newline="", encoding="utf-8") as file:
            return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]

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
    def locked(self) -> Iterator[None]:
        """One writer at a time. The system frees the lock when its holder dies."""
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"another process is still writing {self}.\n  Wait for it, or stop it first."
            ) from None
        try:
            yield
        finally:
            lock.release()


def require_empty(out: Path) -> None:
    # Hidden files are what a run that was killed in its first moment leaves.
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
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
