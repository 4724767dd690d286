"""Whether a target of whole numbers is a quantity, or numbers classes."""

from typing import Any

import numpy as np
import pyarrow as pa

from heldout.data.read.names import words

FEW_CLASSES = 20
_CLASS_WORDS = {"class", "label", "category", "type", "cluster", "digit", "id", "code", "species"}
_AMOUNT_WORDS = {"count", "counts", "num", "n", "rating", "score", "stars", "age", "total", "days"}


def is_quantity(name: str, values: np.ndarray, features: pa.Table) -> tuple[bool, bool]:
    """The answer, and whether it is a guess. `values` is NaN where a row has no target."""
    rows = np.flatnonzero(~np.isnan(values))
    distinct, ranks, counts = np.unique(values[rows], return_inverse=True, return_counts=True)
    size = len(distinct)
    if size == 2 or (distinct % 1).any() or size > len(rows) / 3 + 1:
        return size > 2, False
    named = set(words(name))
    if named & _CLASS_WORDS and not named & _AMOUNT_WORDS and size <= FEW_CLASSES:
        return False, False
    numbered = size <= FEW_CLASSES or bool(distinct[0] in (0, 1) and distinct[-1] < 1.1 * size)
    if not features.num_columns:  # images and texts, where classes are the rule
        return not numbered, numbered
    if named & _AMOUNT_WORDS:
        return True, numbered
    if size <= 4:  # too few for an order to show
        return False, True
    sample = slice(None, None, 1 + len(rows) // 50_000)
    smooth, rough = _dependence(ranks[sample], features, rows[sample])
    if rough > 0.03:
        return False, True
    # Counts and scores thin out towards an end, and each is about as common as the next.
    roots = np.sqrt(counts)
    tapers = np.diff(roots).var() < roots.var() and counts.min() < counts.mean() / 4
    if not (smooth or tapers) and (named & _CLASS_WORDS or (numbered and (rough or size <= 50))):
        return False, True
    return True, numbered


def _dependence(ranks: np.ndarray, features: pa.Table, rows: np.ndarray) -> tuple[bool, float]:
    """Whether the features' means follow the target smoothly; else, what share they jump by.

    The variance between the target's values is split into that along a low-order curve, and the
    rest. Class numbers are in no order, so with them the rest has its full share.
    """
    columns = []
    for column in features.columns[:: 1 + features.num_columns // 100]:
        if pa.types.is_string(column.type):
            codes = column.take(rows).combine_chunks().dictionary_encode(null_encoding="encode")
            found = codes.indices.to_numpy()
            columns += [found == code for code in np.argsort(-np.bincount(found))[:-1][:5]]
        else:
            cells = column.to_numpy()[rows]
            columns.append(np.searchsorted(np.sort(cells), cells))  # ranks, which have no outliers
    _, ranks, counts = np.unique(ranks, return_inverse=True, return_counts=True)
    degree, roots = min(3, 1 + len(counts) // 8), np.sqrt(counts)
    place = (np.cumsum(counts) - counts / 2) / len(ranks)
    curves = np.linalg.qr(np.vander(place, degree + 1) * roots[:, None])[0]
    between = smooth = used = 0.0
    for cells in (cells for cells in columns if cells.min() < cells.max()):
        means: Any = np.bincount(ranks, (cells - cells.mean()) / cells.std()) / roots
        between, smooth = between + means @ means, smooth + ((means @ curves) ** 2).sum()
        used += 1
    # Less what chance alone gives, which is 1 for each degree of freedom.
    dof, rough_dof = used * degree, used * (len(counts) - 1 - degree)
    smooth, rough = smooth - dof, between - smooth - rough_dof
    if rough > 5 * (2 * rough_dof) ** 0.5 and rough / rough_dof > smooth / dof / 8:
        return False, rough / (used * len(ranks))
    return smooth > 5 * (2 * dof) ** 0.5, 0.0
