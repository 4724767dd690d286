"""What the encoders of text share: how a probe model sees their rows."""

import numpy as np
import pyarrow as pa

from heldout.data.encode.base import Encoder
from heldout.data.read.rows import Rows

# A probe must be quick, so it reads only the start of a text, and only common words.
PROBE_CHARACTERS, PROBE_WORDS = 2000, 300
EMBEDDED_TERMS, EMBEDDING_SIZE = 50_000, 128
WORDS = r"\w+|[^\w\s]|^\s*$"  # every text has one, so a vocabulary is never empty


class ProseEncoder(Encoder):
    """An encoder whose one feature is text."""

    @classmethod
    def texts(cls, rows: Rows) -> pa.ChunkedArray:
        return rows.table[rows.features[0]]

    def describe(self, rows: Rows, index: np.ndarray) -> tuple[np.ndarray, list[str]]:
        from sklearn.feature_extraction.text import CountVectorizer

        texts = self._starts(rows, index)
        words = CountVectorizer(max_features=PROBE_WORDS, binary=True, token_pattern=WORDS)
        counts = words.fit_transform(texts).toarray()
        names = ["length", *(f"the word {word}" for word in words.get_feature_names_out())]
        return np.column_stack([list(map(len, texts)), counts]).astype(np.float32), names

    def describe_as(self, rows: Rows, index: np.ndarray, names: list[str]) -> np.ndarray:
        from sklearn.feature_extraction.text import CountVectorizer

        texts = self._starts(rows, index)
        known = [name.removeprefix("the word ") for name in names[1:]]
        words = CountVectorizer(vocabulary=known, binary=True, token_pattern=WORDS)
        counts = words.transform(texts).toarray()
        return np.column_stack([list(map(len, texts)), counts]).astype(np.float32)

    def embed(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.random_projection import GaussianRandomProjection

        words = TfidfVectorizer(
            ngram_range=(1, 2), max_features=EMBEDDED_TERMS, token_pattern=WORDS, dtype=np.float32
        )
        counts = words.fit_transform(self._starts(rows, index))
        size = min(EMBEDDING_SIZE, counts.shape[1])
        return GaussianRandomProjection(size, random_state=0).fit_transform(counts)

    def _starts(self, rows: Rows, index: np.ndarray) -> list[str]:
        column = self.texts(rows)
        return [str(column[row].as_py() or "")[:PROBE_CHARACTERS] for row in index.tolist()]
