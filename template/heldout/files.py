"""Files that appear whole or not at all, whenever the process dies or the disk fills."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from heldout.errors import UserError

Place = str | os.PathLike[str]


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that atomically replaces `path` on exit. Of several processes, the last wins."""
    # Beside its target, because a move across file systems is not atomic.
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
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
        with suppress(OSError):
            partial.unlink()


def write_parquet(path: Path, table: Any, **options: Any) -> None:
    import pyarrow.parquet as pq

    with writing(path) as file:
        pq.write_table(table, file, write_page_checksum=True, **options)


def write_text(path: Path, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode())
