"""Which texts of a benchmark also stand among some training texts.

Texts are compared as words, without case, spacing or punctuation. Two overlap if they are equal
but for a prefix, or if the training text has half of the benchmark text's own n-grams. An n-gram is
a text's own unless it belongs to a template, such as an instruction, that many texts share.
"""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from heldout.data.split.hashing import look_up

N = 4  # words to an n-gram: few, so that a text with some words changed keeps most of its n-grams
LEAST_SHARE = 0.5
LEAST_NGRAMS = 5  # eight words in a row. Unrelated texts often have a shorter phrase in common.
# A benchmark's rows are different questions, so wording that more of them have is a template.
MOST_OWNERS = 2
# So is wording in more than this share of the training rows, which a tiny benchmark cannot show.
TEMPLATE_SHARE = 0.1
CHUNK = 50_000  # training texts at once
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, for polynomial hashes modulo 2**64

# Chinese, Japanese and Thai are written without spaces, so each character counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+|[+*=<>^]")


@dataclass(frozen=True)
class Overlap:
    """A benchmark row, the training row most like it, and the share of its text found there."""

    row: int
    training_row: int
    share: float


def find_overlaps(benchmark: pa.ChunkedArray, training: pa.ChunkedArray) -> list[Overlap]:
    """One `Overlap` for each benchmark text that has any. Of equal matches, the first is given."""
    if not len(benchmark) or not len(training):
        return []
    vocabulary: dict[str, int] = {}
    words = _Words.of(benchmark, lambda word: vocabulary.setdefault(word, len(vocabulary) + 1))
    endings, ngrams = _Endings(words), _NGrams(words)
    for start in range(0, len(training), CHUNK):
        chunk = _Words.of(training[start : start + CHUNK], lambda word: vocabulary.get(word, 0))
        endings.add(chunk, start)
        ngrams.add(chunk)
    found = ngrams.matches()
    for row, overlap in endings.matches(ngrams.benchmark.sum(axis=1)).items():
        if row not in found or overlap.share >= found[row].share:
            found[row] = overlap
    return [found[row] for row in sorted(found)]


def is_repeat(first: str, second: str) -> bool:
    """Whether one of two texts has all the words of the other, in a row."""
    first, second = (f" {' '.join(_words_of(text))} " for text in (first, second))
    return first in second or second in first


def _words_of(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


@dataclass(frozen=True)
class _Words:
    """The words of some texts as numbers, end to end."""

    ids: np.ndarray
    rows: np.ndarray  # the text that each word is in
    lengths: np.ndarray  # of each text

    @classmethod
    def of(cls, texts: pa.ChunkedArray, number: Callable[[str], int]) -> "_Words":
        # Arrow cuts at spaces, so that Python sees each distinct piece only once.
        pieces = pc.utf8_split_whitespace(texts.cast(pa.large_string()).combine_chunks())
        coded = pieces.flatten().dictionary_encode()
        numbers = [list(map(number, _words_of(piece))) for piece in coded.dictionary.to_pylist()]
        words = pa.array(numbers, pa.large_list(pa.uint64())).take(coded.indices)
        rows = pieces.value_parent_indices().to_numpy()[words.value_parent_indices().to_numpy()]
        # The offset keeps a word that the benchmark lacks from vanishing in a hash.
        return cls(words.flatten().to_numpy() + 1, rows, np.bincount(rows, minlength=len(texts)))

    @property
    def remaining(self) -> np.ndarray:
        """For each word, the number of words from it to the end of its text."""
        return self.lengths.cumsum()[self.rows] - np.arange(len(self.ids))

    def ngrams(self) -> tuple[np.ndarray, np.ndarray]:
        """Each n-gram's hash, and its text."""
        starts = np.flatnonzero(self.remaining >= N)
        hashes = np.zeros(len(starts), np.uint64)
        for step in range(N):
            hashes = hashes * MULTIPLIER + self.ids[starts + step]
        return hashes, self.rows[starts]

    def endings(self) -> np.ndarray:
        """For each word, the hash of its text from there on."""
        remaining = self.remaining
        powers = np.full(remaining.max(initial=0) + 1, MULTIPLIER).cumprod()
        totals = np.concatenate([np.zeros(1, np.uint64), (self.ids * powers[remaining]).cumsum()])
        return totals[np.arange(len(remaining)) + remaining] - totals[:-1]

    def wholes(self) -> np.ndarray:
        """The hash of each text, or 0 if it has no words."""
        hashes = np.zeros(len(self.lengths), np.uint64)
        filled = self.lengths > 0
        hashes[filled] = self.endings()[(self.lengths.cumsum() - self.lengths)[filled]]
        return hashes

    def owners(self, hashes: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        """Those of the hashes that few distinct texts have, and which texts have each."""
        distinct, column = np.unique(hashes, return_inverse=True)
        held = _marks(rows, column, (len(self.lengths), len(distinct)))
        first_copies = np.unique(self.wholes(), return_index=True)[1]
        is_own = held[first_copies].sum(axis=0) <= MOST_OWNERS
        return distinct[is_own], held[:, is_own]


class _NGrams:
    """Finds the training text that has the most of each benchmark text's own n-grams."""

    def __init__(self, benchmark: _Words) -> None:
        self.hashes, self.benchmark = benchmark.owners(*benchmark.ngrams())
        self.chunks: list[sparse.csr_array] = []

    def add(self, training: _Words) -> None:
        hashes, rows = training.ngrams()
        columns = look_up(self.hashes, hashes)
        shape = len(training.lengths), len(self.hashes)
        self.chunks.append(_marks(rows[columns >= 0], columns[columns >= 0], shape))

    def matches(self) -> dict[int, Overlap]:
        training = sparse.vstack(self.chunks, format="csc")
        is_own = training.sum(axis=0) <= max(MOST_OWNERS, TEMPLATE_SHARE * training.shape[0])
        benchmark = self.benchmark[:, is_own]
        shared = benchmark @ training[:, is_own].T
        shared.sort_indices()
        counts, best = shared.max(axis=1).toarray().ravel(), shared.argmax(axis=1).ravel()
        shares = counts / benchmark.sum(axis=1).clip(min=1)
        rows = np.flatnonzero((shares >= LEAST_SHARE) & (counts >= LEAST_NGRAMS)).tolist()
        return {row: Overlap(row, int(best[row]), float(shares[row])) for row in rows}


class _Endings:
    """Finds texts that are equal, or equal but for a prefix on one of them.

    This needs no n-grams of a text's own, so it also serves short and formulaic texts.
    """

    def __init__(self, benchmark: _Words) -> None:
        self.wholes, self.whole_of_row = np.unique(benchmark.wholes(), return_inverse=True)
        long = benchmark.remaining >= N
        self.endings, self.owners = benchmark.owners(
            benchmark.endings()[long], benchmark.rows[long]
        )
        # For each hash, the first training row that is equal to it, ends in it, or is its end.
        self.equal: dict[int, int] = {}
        self.prefixed: dict[int, int] = {}
        self.bare: dict[int, int] = {}
        self.training_lengths: list[int] = []

    def add(self, training: _Words, start: int) -> None:
        self.training_lengths += training.lengths.tolist()
        rows = np.flatnonzero(training.lengths)
        wholes, long = training.wholes()[rows], training.remaining >= N
        _note_first(self.equal, wholes, rows + start, self.wholes)
        _note_first(self.bare, wholes, rows + start, self.endings)
        endings = training.endings()[long]
        _note_first(self.prefixed, endings, training.rows[long] + start, self.wholes)

    def matches(self, own_words: np.ndarray) -> dict[int, Overlap]:
        """`own_words` counts each benchmark text's own n-grams: about its words, less templates."""
        found: dict[int, Overlap] = {}
        owners = self.owners.tocoo()
        for row, ending in zip(owners.row.tolist(), owners.col.tolist(), strict=True):
            if ending in self.bare:
                match = self.bare[ending]
                share = min(1.0, self.training_lengths[match] / max(1, int(own_words[row])))
                if share >= (found[row].share if row in found else LEAST_SHARE):
                    found[row] = Overlap(row, match, share)
        for row, whole in enumerate(self.whole_of_row.tolist()):
            if whole in self.equal or whole in self.prefixed:
                match = self.equal[whole] if whole in self.equal else self.prefixed[whole]
                found[row] = Overlap(row, match, 1.0)
        return found


def _note_first(
    first: dict[int, int], hashes: np.ndarray, rows: np.ndarray, known: np.ndarray
) -> None:
    """For each place in `known`, keep the first of the rows that has its hash."""
    places = look_up(known, hashes)
    found = places >= 0
    places, earliest = np.unique(places[found], return_index=True)
    for place, row in zip(places.tolist(), rows[found][earliest].tolist(), strict=True):
        first.setdefault(place, row)


def _marks(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """A matrix with 1 at these places, however often each is named."""
    return sparse.csr_array((np.ones(len(rows), np.int32), (rows, columns)), shape).sign()
