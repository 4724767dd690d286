"""What is learnt about a table's columns of strings: their categories, and their words."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from heldout.data.read.names import Spellings
from heldout.data.read.rows import Rows
from heldout.data.schema.kinds import MAX_CATEGORIES, UNSPACED

ALL_CATEGORIES, ALL_WORDS = 4096, 4096  # totals over all columns, which bound the first layer
FEWEST_CATEGORIES = 16  # a column's limit is at least this, however many columns there are
ROW_WORDS = 64  # the rarest words of a cell that are kept
FIT_ROWS, CHARACTERS = 50_000, 4000  # rows to learn words from; characters read per cell
_WORD = rf"[{UNSPACED}]|[^\W{UNSPACED}]+"


def fit_categories(rows: Rows, train: np.ndarray) -> dict[str, Any]:
    """The fields of a `TableEncoder` that concern strings. `train` marks the training rows.

    A value seen once is encoded as unknown, so that the network learns what unknown values mean.
    """
    names = [name for name in rows.features if pa.types.is_string(rows.table[name].type)]
    texts = [name for name in names if rows.kinds.get(name) == "text"]
    limit = min(MAX_CATEGORIES, max(FEWEST_CATEGORIES, ALL_CATEGORIES // max(1, len(names))))
    categories, rare, words, counts, crowded = {}, {}, {}, [], []
    for name in names:
        cells = rows.table[name].filter(train)
        ranked = pa.Table.from_struct_array(pc.value_counts(cells))
        recurs = pc.greater(ranked["counts"], 1)
        recurring = ranked.filter(recurs).sort_by(
            [("counts", "descending"), ("values", "ascending")]
        )
        categories[name] = recurring["values"][:limit].to_pylist()
        counts += [*recurring["counts"][:limit].to_pylist(), 0]
        rare[name] = _lookalikes(ranked["values"], categories[name])
        if name in texts:
            words[name] = _fit_words(cells, ALL_WORDS // len(texts))
        elif len(recurring) > limit:
            crowded.append(name)
    return {
        "categories": categories,
        "rare": {name: values for name, values in rare.items() if values},
        "shares": torch.tensor(counts) / int(train.sum()),
        "crowded": crowded,
        "words": {name: weights for name, weights in words.items() if weights},
    }


def _lookalikes(values: pa.ChunkedArray, categories: list[str | None]) -> list[str]:
    """The values that are no category, but would be taken for one, as `E11.0` would for `E11`."""
    if not any(categories):
        return []
    others = values.filter(pc.invert(pc.is_in(values, pa.array(categories, pa.string()))))
    find = Spellings(categories).find
    return sorted(value for value in others.drop_null().to_pylist() if find(value) is not None)


def _fit_words(cells: pa.ChunkedArray, limit: int) -> dict[str, float]:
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
    """A binary CountVectorizer. It is imported here because scikit-learn is slow to import."""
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
