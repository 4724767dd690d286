"""Saving a sharded checkpoint as one file, with one whole tensor in memory at a time."""

import mmap
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from heldout.errors import UserError

ALIGNMENT = 64  # bytes, as torch aligns its own tensors


@contextmanager
def gathered_on_disk(
    checkpoint: dict[str, Any], folder: Path | None
) -> Iterator[tuple[dict[str, Any], Callable[[], None]]]:
    """The checkpoint with whole tensors for its sharded ones, mapped from a temporary file.

    Every process must call this. The one that will save gives a `folder` for that file. It also
    gets a function that frees the memory of what has been read so far.
    """
    from torch.distributed.tensor import DTensor

    sharded: dict[int, Any] = {}
    apply_to_collection(checkpoint, DTensor, lambda tensor: sharded.setdefault(id(tensor), tensor))
    if folder is None or not sharded:
        for tensor in sharded.values():
            tensor.detach().full_tensor()
        yield checkpoint, lambda: None
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            offsets = {key: _append(file, tensor) for key, tensor in sharded.items()}
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0)
    except OSError as error:
        raise UserError(
            f"cannot write in {folder}: {error.strerror}.\n"
            "  What was saved before is whole. Free some space or fix the permissions."
        ) from error
    whole = {
        key: torch.frombuffer(
            mapped, dtype=tensor.dtype, count=tensor.numel(), offset=offsets[key]
        ).view(tensor.shape)
        for key, tensor in sharded.items()
    }
    gathered = apply_to_collection(checkpoint, DTensor, lambda tensor: whole[id(tensor)])
    yield gathered, lambda: mapped.madvise(mmap.MADV_DONTNEED)


def _append(file: IO[bytes], tensor: Any) -> int:
    """Gather a tensor and write it. Returns where it starts."""
    file.write(bytes(-file.tell() % ALIGNMENT))
    start = file.tell()
    whole: Tensor = tensor.detach().full_tensor().cpu()
    file.write(whole.flatten().view(torch.uint8).numpy().data)
    return start
