"""Checkpoints that are written whole, and that hold nothing which needs unpickling."""

from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from heldout.errors import UserError
from heldout.files import writing
from heldout.runs.store.checkpoints import read


class CheckpointIO(TorchCheckpointIO):
    """Adds `entry()` to each checkpoint, and writes it beside its place before moving it there.

    Lightning's own writes through the temp folder, and can leave an empty file.
    """

    def __init__(self, entry: Callable[[], dict[str, Any]]) -> None:
        super().__init__()
        self.entry = entry
        self.verified: set[Path] = set()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        path = Path(path)
        checkpoint["heldout"] = self.entry()
        # The recipe rebuilds the module, so arguments such as paths and networks can stay out.
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            if key in checkpoint:
                checkpoint[key] = {k: v for k, v in checkpoint[key].items() if _is_plain(v)}
        after_write = (storage_options or {}).get("after_write")
        with writing(path) as file:
            target: Any = _Watched(file, after_write) if after_write else file
            torch.save(checkpoint, target)
        if path not in self.verified:
            self.verified.add(path)
            # Better to hear of it after one epoch than when the run must be resumed.
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            if unsafe:
                raise UserError(
                    f"{path} holds {', '.join(sorted(unsafe))}, which loads only by unpickling.\n"
                    "  Keep to tensors and plain containers in state_dict and on_save_checkpoint."
                )

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read(Path(path))


class _Watched:
    """A file that calls a function after each write."""

    def __init__(self, file: IO[bytes], after_write: Callable[[], None]) -> None:
        self.file, self.after_write = file, after_write
        self.flush = file.flush

    def write(self, data: bytes) -> int:
        written = self.file.write(data)
        self.after_write()
        return written


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, (*value, *value.values())))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
