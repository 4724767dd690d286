"""Decoding images to one size and mode, once, into an Arrow file that later runs reuse."""

import hashlib
import io
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from filelock import FileLock
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from heldout.data.io.image_files import image_hashes
from heldout.errors import UserError

DECODING = 1  # part of a cached file's name: raise it when `Form.decode` gives other pixels
CHUNK = 128  # images in a record batch
KEEP_SECONDS = 14 * 24 * 3600  # since a cached file was last used
DEFAULT_SIDE = 96
LARGEST_SIDE = 2048
# Pillow has more formats, some of which start other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")


@dataclass(frozen=True)
class Form:
    """What all images are brought to. Mode F is grey of more than 8 bits, kept as floats."""

    height: int
    width: int
    mode: str  # L, RGB or F

    @classmethod
    def typical(cls, column: pa.ChunkedArray, index: np.ndarray, side: int | None) -> Self:
        """The median size and richest mode of the rows at `index`, with `side` the longer side."""
        if side is not None and not 1 <= side <= LARGEST_SIDE:
            raise UserError(f"data.image_size is {side}. It must be from 1 to {LARGEST_SIDE}.")
        sizes, modes = [], set()
        for row in index[:: max(1, len(index) // 2000)]:
            try:
                with _open(column[row].as_py()) as image:
                    turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
                    sizes.append(image.size if turned else image.size[::-1])
                    modes.add(_mode(image))
            except Exception:
                continue  # decoding names all such images together
        size = np.median(sizes or [(1, 1)], axis=0)
        size *= (side or min(size.max(), DEFAULT_SIDE)) / size.max()
        height, width = (max(1, round(length)) for length in size)
        return cls(height, width, "RGB" if "RGB" in modes else "F" if "F" in modes else "L")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3 if self.mode == "RGB" else 1

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.mode == "F" else np.uint8)

    def decode(self, stored: dict[str, Any]) -> np.ndarray:
        image: Image.Image
        with _open(stored) as image:
            side = max(self.height, self.width)
            image.draft(None, (side, side))  # a JPEG decodes several times faster when scaled down
            ImageOps.exif_transpose(image, in_place=True)
            if _mode(image) == "F":  # Pillow would clip these at 255
                values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
                image = Image.fromarray(values if image.mode == "F" else values / 257)
            elif image.has_transparency_data:  # over grey, which hides neither black nor white
                grey = Image.new("RGBA", image.size, "grey")
                image = Image.alpha_composite(grey, image.convert("RGBA"))
            size = (self.width, self.height)
            image = image.convert(self.mode).resize(size, Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(self.shape)


def _open(stored: dict[str, Any]) -> Image.Image:
    file = stored["path"] if stored["bytes"] is None else io.BytesIO(stored["bytes"])
    return Image.open(file, formats=FORMATS)


def _mode(image: Image.Image) -> str:
    return "F" if image.mode[0] in "IF" else "L" if image.mode in ("1", "L", "LA") else "RGB"


class Pixels:
    """All the images of a column in one form, memory-mapped."""

    def __init__(self, column: pa.ChunkedArray, form: Form) -> None:
        self.form = form
        key = hashlib.sha256(f"{DECODING} {form}".encode() + image_hashes(column).tobytes())
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "heldout"
        path = cache / f"pixels-{key.hexdigest()[:32]}.arrow"
        try:
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    _forget_old(cache)
                    _write(column, form, path)
                path.touch()
        except OSError as error:
            raise UserError(
                f"cannot keep decoded images in {cache}: {error.strerror}.\n"
                "  Free some space, or set XDG_CACHE_HOME to another folder."
            ) from None
        with path.open("rb") as file:
            self.mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        reader = pa.ipc.open_file(pa.py_buffer(self.mapped))
        self.chunks = []
        for number in range(reader.num_record_batches):
            values = reader.get_batch(number)["pixels"].values.to_numpy()
            self.chunks.append(values.reshape(-1, *form.shape))
            self._release()

    def read(self, index: np.ndarray) -> np.ndarray:
        """A copy of these rows, shaped (n, height, width, channels)."""
        out = np.empty((len(index), *self.form.shape), self.form.dtype)
        for position, row in enumerate(index.tolist()):
            out[position] = self.chunks[row // CHUNK][row % CHUNK]
            if position % CHUNK == 0:
                self._release()
        return out

    def _release(self) -> None:
        # The pages stay in the system's cache, but no longer count against this job's memory.
        if hasattr(mmap, "MADV_DONTNEED"):
            self.mapped.madvise(mmap.MADV_DONTNEED)


def _forget_old(cache: Path) -> None:
    for old in cache.glob("pixels-*"):
        with suppress(OSError):  # another process may be clearing up as well
            if old.stat().st_mtime < time.time() - KEEP_SECONDS:
                old.unlink()


def _write(column: pa.ChunkedArray, form: Form, path: Path) -> None:
    broken: list[str] = []

    def decode(start: int) -> pa.RecordBatch:
        pixels = np.zeros((min(CHUNK, len(column) - start), *form.shape), form.dtype)
        for position, scalar in enumerate(column[start : start + CHUNK]):
            stored = scalar.as_py()
            try:
                pixels[position] = form.decode(stored)
            except Exception as error:  # Pillow raises many kinds on a damaged file
                reason = "not an image" if isinstance(error, UnidentifiedImageError) else error
                broken.append(f"{stored['path'] or f'row {start + position}'}: {reason}")
        rows = pa.FixedSizeListArray.from_arrays(pixels.reshape(-1), pixels[0].size)
        return pa.record_batch({"pixels": rows})

    kind = pa.list_(pa.from_numpy_dtype(form.dtype), int(np.prod(form.shape)))
    partial = path.with_suffix(".partial")
    try:
        with (
            pa.ipc.new_file(str(partial), pa.schema({"pixels": kind})) as writer,
            ThreadPoolExecutor(torch.get_num_threads()) as pool,
        ):
            for batch in pool.map(decode, range(0, len(column), CHUNK)):
                writer.write(batch)
        if broken:
            listed = "".join(f"\n  {line}" for line in sorted(broken)[:10])
            raise UserError(
                f"{len(broken)} of {len(column)} images cannot be read:{listed}\n"
                "  Replace or remove them."
            )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
