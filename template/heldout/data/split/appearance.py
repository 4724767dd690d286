"""What images and texts look like, in numbers that outlast the way they were saved."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import PurePath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.split.hashing import hash_cells, mix

SIGNATURE = 48  # codes. Projects store signatures, so a change to them needs a new record format.
SIDE = 24  # of a thumbnail
WAVES = 10  # cosines along each side
UNCHANGED = (1, 0, 1, 0, 0)  # a view: mirrored if -1, angle, scale, and the centre's x and y


class Appearance(ABC):
    """A modality's part in recognizing rows and their near copies: see `Encoder.appearance`."""

    farthest: float  # the distance, from 0 to 1, beyond which rows are no near copies
    blank: np.ndarray  # the rows that show nothing
    views: Sequence[tuple[float, ...]] = ()  # transformations under which to compare, too

    @abstractmethod
    def signatures(self) -> np.ndarray:
        """For each row, `SIGNATURE` codes from 1 to 255, most of which outlast a small change."""

    @abstractmethod
    def vectors(self, index: np.ndarray, view: tuple[float, ...] | None = None) -> np.ndarray:
        """These rows as vectors, at a small angle for near copies."""

    def folders(self) -> list[np.ndarray]:
        """For each depth, the name of the folder that each row lies in."""
        return []

    def stems(self) -> list[np.ndarray]:
        """Beginnings of the rows' file names, which may say what each was made from."""
        return []


def _grid() -> list[tuple[float, ...]]:
    """Views: turns in steps of 10°, and crops down to two thirds."""
    turns = [(np.radians(angle), 1.0, 0.0, 0.0) for angle in range(0, 360, 10)]
    crops = [
        (0.0, scale, x, y)
        for scale, steps in [(1.0, 3), (0.88, 3), (0.77, 4), (0.67, 5)]
        for x, y in itertools.product((np.arange(steps) - (steps - 1) / 2) * 0.14, repeat=2)
    ]
    return list(dict.fromkeys((sign, *view) for sign in (1, -1) for view in turns + crops))[1:]


class Pictures(Appearance):
    """Images by their coarse pattern of light and dark.

    Args:
        batches: All the images, as arrays shaped (count, height, width, channels).
        paths: Each image's file, or None.
    """

    farthest = 0.6
    views = _grid()

    def __init__(self, batches: Iterable[np.ndarray], paths: Sequence[str | None]) -> None:
        self.paths = [PurePath(path or "") for path in paths] if any(paths) else []
        thumbnails = []
        for batch in batches:
            luma = [0.299, 0.587, 0.114] if batch.shape[3] == 3 else [1]
            grey = batch.astype(np.float32) @ np.array(luma, np.float32)
            small = _shrink(grey.shape[1]) @ grey @ _shrink(grey.shape[2]).T
            small = small.reshape(len(small), -1) - small.mean((1, 2))[:, None]
            contrast = np.abs(small).max(1, keepdims=True)
            blank = contrast <= 1e-5 * np.abs(grey).max((1, 2))[:, None]
            thumbnails.append((small / np.where(blank, np.inf, contrast)).astype(np.float16))
        self.thumbnails = np.concatenate(thumbnails)
        self.blank = np.asarray(~self.thumbnails.any(1))

    def signatures(self) -> np.ndarray:
        """A perceptual hash: the signs of the lowest cosine coefficients, and of sums of them.

        The first differ among pictures that share a strong pattern. The second hold in smooth ones.
        """
        waves, bits = _waves(UNCHANGED, tapered=False), 2 * SIGNATURE
        parts = np.array_split(self.thumbnails, 1 + len(self.thumbnails) // 4096)
        found = np.concatenate([part.astype(np.float32) @ waves for part in parts])[:, :bits]
        sums = (found / np.sqrt(np.abs(found) + 1e-9)) @ _signs(bits, bits)
        signs = np.hstack([found > 1e-4, sums > 0]).reshape(len(found), SIGNATURE, 4)
        return (signs @ np.array([1, 2, 4, 8], np.uint8) + 1).astype(np.uint8)

    def vectors(self, index: np.ndarray, view: tuple[float, ...] | None = None) -> np.ndarray:
        return self.thumbnails[index].astype(np.float32) @ _waves(view or UNCHANGED)

    def folders(self) -> list[np.ndarray]:
        parts = (path.parts[:-1] for path in self.paths)
        return [np.array(names) for names in itertools.zip_longest(*parts, fillvalue="")]

    def stems(self) -> list[np.ndarray]:
        words = [re.split(r"[\W_]+", path.stem) for path in self.paths]
        return [
            np.array([" ".join(each[:end]) for each in words]) for end in (1, 2, 3, -1) if words
        ]


def _shrink(size: int) -> np.ndarray:
    """The matrix that averages a line of pixels into `SIDE` of them."""
    covered = np.clip(np.linspace(0, size, SIDE + 1)[:, None] - np.arange(size), 0, 1)
    return (np.diff(covered, axis=0) * SIDE / size).astype(np.float32)


def _waves(view: tuple[float, ...], tapered: bool = True) -> np.ndarray:
    """The matrix from a thumbnail to the cosine coefficients of one view of it."""
    sign, angle, scale, left, top = view
    y, x = (np.indices((SIDE, SIDE)).reshape(2, -1) + 0.5) * 2 / SIDE - 1
    point = (x - left + 1j * (y - top)) / scale * np.exp(1j * angle)
    # Fading out towards a circle hides the corners that a rotation fills in.
    window = np.clip(1.05 - np.abs(point) ** 2, 0, 1) if tapered else np.ones(len(x))
    window = window.astype(np.float32)
    across, down = (
        np.cos(np.outer(np.pi * (axis + 1) / 2, np.arange(WAVES)).astype(np.float32))
        for axis in (sign * point.real, point.imag)
    )
    waves = (across[:, :, None] * down[:, None]).reshape(len(x), -1)
    waves = (waves - window @ waves / window.sum()) * window[:, None]
    # Slow waves are strong in all pictures, and tell them apart least.
    speed = np.hypot(*np.indices((WAVES, WAVES))).ravel()
    return (waves * np.minimum(speed, 6, dtype=np.float32))[:, 1:]


def _signs(rows: int, columns: int) -> np.ndarray:
    bits = np.unpackbits(mix(np.arange(rows * columns // 64 + 1)).astype("<u8").view(np.uint8))
    return bits[: rows * columns].reshape(rows, columns) * np.float32(2) - 1


class Texts(Appearance):
    """Texts by their words and pairs of words, whatever the case and punctuation.

    Args:
        column: The texts.
    """

    farthest = 0.45

    def __init__(self, column: pa.ChunkedArray) -> None:
        texts = column.cast(pa.large_string()).fill_null("").combine_chunks()
        texts = pc.utf8_lower(pc.utf8_slice_codeunits(texts, 0, 4000))
        texts = pc.replace_substring_regex(texts, r"[^\pL\pN\pM]+", " ")
        # These scripts put no spaces between words.
        texts = pc.replace_substring_regex(
            texts, r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]", r"\0 "
        )
        lists = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(texts))
        self.blank = pc.match_substring_regex(texts, "^ *$").to_numpy(zero_copy_only=False)
        self.words = mix(hash_cells(pa.chunked_array([lists.flatten()]), exact=True))
        self.starts = lists.offsets.to_numpy()  # even an empty text has one word, an empty one
        self.pairs = mix(self.words + np.roll(self.words, -1) * np.uint64(3))
        self.pairs[self.starts[1:] - 1] = mix(self.words[self.starts[1:] - 1])

    def signatures(self) -> np.ndarray:
        """MinHash: two texts agree in as large a share of the codes as of their words."""
        parts = [(hashes >> 32).astype(np.uint32) for hashes in (self.words, self.pairs)]
        factors = enumerate(mix(np.arange(SIGNATURE)).astype(np.uint32) | 1)
        least = [np.minimum.reduceat(parts[n % 3 == 2] * f, self.starts[:-1]) for n, f in factors]
        return (np.stack(least, 1) % 255 + 1).astype(np.uint8)

    def vectors(self, index: np.ndarray, view: tuple[float, ...] | None = None) -> np.ndarray:
        """TF-IDF, projected at random. A prefix that many texts have weighs next to nothing."""
        from scipy.sparse import csr_array

        buckets = (np.stack([self.words, self.pairs], 1).ravel() >> 48).astype(np.int32)
        ones = np.ones(len(buckets), np.float32)
        counts = csr_array((ones, buckets, self.starts * 2), (len(self.starts) - 1, 2**16))[index]
        counts.sum_duplicates()
        rarity = np.log((len(index) + 1) / (np.bincount(counts.indices, minlength=2**16) + 0.5))
        counts.data = rarity[counts.indices].astype(np.float32)
        return counts @ _signs(2**16, 96)
