"""A column of sentences as TF-IDF weights of the words that training rows have."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.data.schema.kinds import UNSPACED

ROW_WORDS = 64  # the rarest words of a cell that are kept
FIT_ROWS, CHARACTERS = 50_000, 4000  # that the words are learnt from, and that are read of a cell
_WORD = rf"[{UNSPACED}]|[^\W{UNSPACED}]+"


def fit_words(cells: pa.ChunkedArray, limit: int) -> dict[str, float]:
    """The inverse document frequency of the commonest words that recur, rarest first."""
    words = vectorizer(min_df=2, max_features=limit)
    try:
        counts = words.fit_transform(_openings(cells[:: 1 + len(cells) // FIT_ROWS]))
    except ValueError:  # no word recurs
        return {}
    weights = 1 + np.log((1 + counts.shape[0]) / (1 + counts.getnnz(0)))
    found = zip(words.get_feature_names_out().tolist(), weights.tolist(), strict=True)
    return dict(sorted(found, key=lambda item: -item[1]))


def vectorizer(**options: Any) -> Any:
    """scikit-learn's CountVectorizer, which is slow to import."""
    from sklearn.feature_extraction.text import CountVectorizer

    return CountVectorizer(binary=True, token_pattern=_WORD, **options)


def word_ids(cells: pa.ChunkedArray, words: Any) -> np.ndarray:
    """For each cell, the places of its words in the vocabulary, counted from 1, and then 0s."""
    counts = words.transform(_openings(cells))
    rows = np.repeat(np.arange(len(cells)), np.diff(counts.indptr))
    places = np.arange(len(rows)) - counts.indptr[rows]
    ids, kept = np.zeros((len(cells), ROW_WORDS), np.float32), places < ROW_WORDS
    ids[rows[kept], places[kept]] = counts.indices[kept] + 1
    return ids


def _openings(cells: pa.ChunkedArray) -> list[str]:
    return pc.utf8_slice_codeunits(cells.fill_null(""), 0, CHARACTERS).to_pylist()
