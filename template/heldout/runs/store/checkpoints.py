"""Read a checkpoint and detect damage, without unpickling code or importing Lightning."""

import functools
import os
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from heldout.errors import UserError
from heldout.migrations.runs import upgrade_checkpoint
from heldout.runs.store.folder import check_format

_DAMAGE = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    zlib.error,
    RuntimeError,
    EOFError,
    OSError,
    LookupError,
    ValueError,
)


def read(path: Path) -> dict[str, Any]:
    """A checkpoint in today's format, on the CPU. Raises UserError if it is missing or damaged."""
    if not path.is_file():
        raise UserError(
            f"there is no {path}: the run stopped before its first validation.\n"
            f"  Continue it with: heldout resume {path.parent}"
        )
    try:
        status = path.stat()
        _verify(path.resolve(), (status.st_ino, status.st_size, status.st_ctime_ns))
        # Windows cannot replace a file that is mapped.
        checkpoint = torch.load(path, "cpu", weights_only=True, mmap=os.name != "nt")
        check_format(checkpoint["heldout"], path)
        upgrade_checkpoint(checkpoint)
    except _DAMAGE:
        raise UserError(
            f"{path} is damaged, or is not a heldout checkpoint.\n  Restore it from a copy."
        ) from None
    return checkpoint


@functools.lru_cache(maxsize=16)
def _verify(path: Path, version: tuple[int, ...]) -> None:
    """Raise if a zip checksum is wrong, which torch never checks. `version` only keys the cache."""
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():
            raise zipfile.BadZipFile
