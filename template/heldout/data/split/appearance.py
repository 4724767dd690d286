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

# Snapshots store signatures, so a change to these needs a new record format.
SIDE = 24  # a thumbnail's height and width, in pixels
WAVES = 10  # cosines along each side
TEXT_CHARACTERS = 4000  # only this much of a text is read, which is plenty to recognize it
TEXT_DIMENSIONS = 96
_BUCKETS = 2**16  # words and pairs of words are hashed into this many buckets


class Appearance(ABC):
    """A modality's part in recognizing rows and their near copies: see `Encoder.appearance`."""

    farthest: float  # the distance, from 0 to 1, beyond which rows are no near copies
    blank: np.ndarray  # a mask of the empty texts or single-colour images

    @abstractmethod
    def signatures(self) -> np.ndarray:
        """A vector for each row, at a small angle to those of its near copies."""

    def mirrored(self, signatures: np.ndarray) -> np.ndarray | None:
        """The signatures of these rows' mirror images, if the modality has such a thing."""
        return None

    def folders(self) -> list[np.ndarray]:
        """For each depth, the name of the folder that each row lies in."""
        return []

    def stems(self) -> list[np.ndarray]:
        """Beginnings of the rows' file names, which may say what each was made from."""
        return []


class Pictures(Appearance):
    """Images by their coarse pattern of light and dark.

    Args:
        batches: All the images, as arrays shaped (count, height, width, channels).
        paths: Each image's file, or None.
    """

    farthest = 0.6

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
        """The lowest cosine coefficients of each thumbnail."""
        waves = _waves()
        parts = np.array_split(self.thumbnails, 1 + len(self.thumbnails) // 4096)
        return np.concatenate([part.astype(np.float32) @ waves for part in parts])

    def mirrored(self, signatures: np.ndarray) -> np.ndarray:
        # Mirroring turns over the cosines that have an odd number of half waves across.
        is_odd = np.arange(1, WAVES**2) // WAVES % 2 == 1
        return np.where(is_odd, -signatures, signatures)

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


def _waves() -> np.ndarray:
    """The matrix from a thumbnail to its cosine coefficients, without the constant one."""
    y, x = (np.indices((SIDE, SIDE)).reshape(2, -1) + 0.5) * 2 / SIDE - 1
    # Fading out towards the corners makes a shift or a border matter less.
    window = np.clip(1.05 - x**2 - y**2, 0, 1).astype(np.float32)
    across, down = (
        np.cos(np.outer(np.pi * (axis + 1) / 2, np.arange(WAVES)).astype(np.float32))
        for axis in (x, y)
    )
    waves = (across[:, :, None] * down[:, None]).reshape(len(x), -1)
    waves = (waves - window @ waves / window.sum()) * window[:, None]
    # Low frequencies are strong in all pictures and tell them apart least, so they weigh less.
    speed = np.hypot(*np.indices((WAVES, WAVES))).ravel()
    return (waves * np.minimum(speed, 6, dtype=np.float32))[:, 1:]


def _signs(rows: int, columns: int) -> np.ndarray:
    """A matrix of 1 and -1 at random, the same in every release."""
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
        texts = pc.utf8_lower(pc.utf8_slice_codeunits(texts, 0, TEXT_CHARACTERS))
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
        """TF-IDF, projected at random. A prefix that many texts have weighs next to nothing."""
        from scipy.sparse import csr_array

        rows = len(self.starts) - 1
        buckets = (np.stack([self.words, self.pairs], 1).ravel() >> 48).astype(np.int32)
        ones = np.ones(len(buckets), np.float32)
        counts = csr_array((ones, buckets, self.starts * 2), (rows, _BUCKETS))
        counts.sum_duplicates()
        rarity = np.log((rows + 1) / (np.bincount(counts.indices, minlength=_BUCKETS) + 0.5))
        counts.data = rarity[counts.indices].astype(np.float32)
        return counts @ _signs(_BUCKETS, TEXT_DIMENSIONS)
