"""Decoding images to one size and mode, once, into a file that later runs reuse."""

import hashlib
import io
import mmap
import os
import time
from collections import Counter
from collections.abc import Iterator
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

from heldout.data.read.image_files import image_hashes
from heldout.errors import UserError
from heldout.files import writing

DECODING = 1  # part of a cached file's name: raise it when `ImageForm.decode` gives other pixels
CHUNK = 128  # images that are decoded or copied at a time
KEEP_SECONDS = 14 * 24 * 3600  # a cached file is deleted when unused for this long
RANGE_IMAGES = 256  # images sampled to find the range of 16-bit and floating-point values
DEFAULT_SIDE = 96  # the longest side, unless data.image_size is set; a small CNN stays quick
LARGEST_SIDE = 2048
# Pillow has more formats, some of which start other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")


Range = tuple[float, float]  # the values that stand for black and white


@dataclass(frozen=True)
class ImageHeader:
    """How an image is stored. Its `mode` is L or RGB at 8 bits, else I (integers) or F (floats)."""

    row: int
    height: int
    width: int
    mode: str


def headers(column: pa.ChunkedArray, index: np.ndarray) -> Iterator[ImageHeader]:
    """The header of each image at `index`. Unreadable ones are skipped; decoding reports them."""
    for row in index.tolist():
        with suppress(Exception), _open(column[row].as_py()) as image:
            # Pillow would decode a whole PNG to look for a tag that its header lacks.
            tags = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
            turned = tags.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            height, width = image.size if turned else image.size[::-1]
            yield ImageHeader(row, height, width, _mode(image))


@dataclass(frozen=True)
class ImageForm:
    """What all images are brought to, on a scale of 0 to 255. Mode F is grey, kept as floats."""

    height: int
    width: int
    mode: str  # L, RGB or F
    # Black and white for images of over 8 bits. With None, each image's own values decide.
    integers: Range | None = (0, 65535)
    floats: Range | None = (0, 255)

    @classmethod
    def typical(cls, column: pa.ChunkedArray, seen: list[ImageHeader], side: int | None) -> Self:
        """The median size, the usual mode and the ranges of `seen`, with `side` the longer side."""
        if side is not None and not 1 <= side <= LARGEST_SIDE:
            raise UserError(f"data.image_size is {side}. It must be from 1 to {LARGEST_SIDE}.")
        size = np.median([(each.height, each.width) for each in seen] or [(1, 1)], axis=0)
        size *= (side or min(size.max(), DEFAULT_SIDE)) / size.max()
        height, width = (max(1, round(length)) for length in size)
        counts = Counter(each.mode for each in seen)
        deep = counts["I"] + counts["F"]
        mode = "RGB" if counts["RGB"] > deep else "F" if deep else "L"
        rows = ([each.row for each in seen if each.mode == kind] for kind in "IF")
        return cls(height, width, mode, *(_shared_range(column, part) for part in rows))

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
            mode = _mode(image)
            if mode in ("I", "F"):  # Pillow would clip these at 255
                values = _values(image)
                known = self.integers if mode == "I" else self.floats
                black, white = known or _full_range(values.min(), values.max(), mode)
                image = Image.fromarray((values - black) / ((white - black) / 255))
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
    mode = image.mode
    return mode[0] if mode[0] in "IF" else "L" if mode in ("1", "L", "LA") else "RGB"


def _values(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)


def _full_range(low: float, high: float, mode: str) -> Range:
    """Black and white for values from `low` to `high`. No file says that it uses 12 of 16 bits."""
    if low >= 0 and mode == "I":
        bits = max(8, int(high).bit_length())
        return 0, 2 ** (bits + bits % 2) - 1
    if low >= 0 and 0.25 < high <= 1:
        return 0, 1
    return float(low), float(high if high > low else low + 1)


def _shared_range(column: pa.ChunkedArray, rows: list[int]) -> Range | None:
    """One range for all these images, so that a dark one stays darker than the others."""
    ends = []
    for row in rows[:: 1 + len(rows) // RANGE_IMAGES]:
        with suppress(Exception), _open(column[row].as_py()) as image:
            values, mode = _values(image), _mode(image)
            ends += [values.min(), values.max()]
    return _full_range(min(ends), max(ends), mode) if ends else None


class Pixels:
    """All the images of a column in one form, memory-mapped."""

    def __init__(self, column: pa.ChunkedArray, form: ImageForm) -> None:
        self.form = form
        key = hashlib.sha256(f"{DECODING} {form}".encode() + image_hashes(column).tobytes())
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "heldout"
        path = cache / f"pixels-{key.hexdigest()[:32]}.bin"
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
        self.values = np.frombuffer(self.mapped, form.dtype).reshape(-1, *form.shape)

    def read(self, index: np.ndarray) -> np.ndarray:
        """A copy of these rows, shaped (n, height, width, channels)."""
        out = np.empty((len(index), *self.form.shape), self.form.dtype)
        for start in range(0, len(index), CHUNK):
            out[start : start + CHUNK] = self.values[index[start : start + CHUNK]]
            # The pages stay in the system's cache, but no longer count against this job's memory.
            if hasattr(mmap, "MADV_DONTNEED"):
                self.mapped.madvise(mmap.MADV_DONTNEED)
        return out


def _forget_old(cache: Path) -> None:
    for old in cache.glob("*pixels-*"):
        with suppress(OSError):  # another process may be clearing up as well
            if old.stat().st_mtime < time.time() - KEEP_SECONDS:
                old.unlink()


def _write(column: pa.ChunkedArray, form: ImageForm, path: Path) -> None:
    broken: list[str] = []

    def decode(start: int) -> np.ndarray:
        pixels = np.zeros((min(CHUNK, len(column) - start), *form.shape), form.dtype)
        for position, scalar in enumerate(column[start : start + CHUNK]):
            stored = scalar.as_py()
            try:
                pixels[position] = form.decode(stored)
            except Exception as error:  # Pillow raises many kinds on a damaged file
                reason = "not an image" if isinstance(error, UnidentifiedImageError) else error
                broken.append(f"{stored['path'] or f'row {start + position}'}: {reason}")
        return pixels

    with writing(path) as file, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for pixels in pool.map(decode, range(0, len(column), CHUNK)):
            file.write(pixels.data)
        if broken:
            listed = "".join(f"\n  {line}" for line in sorted(broken)[:10])
            raise UserError(
                f"{len(broken)} of {len(column)} images cannot be read:{listed}\n"
                "  Replace or remove them."
            )
