"""What is learnt about a table's columns of strings: their categories, and their words."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy import ndarray

from heldout.data.encode.words import fit_words
from heldout.data.read.names import Spellings
from heldout.data.read.rows import Rows
from heldout.data.schema.kinds import MAX_CATEGORIES

ALL_CATEGORIES, ALL_WORDS = 4096, 4096  # that the columns share, which bounds the first layer
FEWEST_CATEGORIES = 16  # that a column gets, however many columns there are


def fit_categories(rows: Rows, train: ndarray) -> dict[str, Any]:
    """The fields of a `TableEncoder` that concern strings. `train` marks the training rows.

    Values seen once get no place, and so show the network what unseen ones are like.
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
            words[name] = fit_words(cells, ALL_WORDS // len(texts))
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
