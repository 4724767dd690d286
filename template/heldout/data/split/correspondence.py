"""Which column of one table became which of another, whatever their names, units and order."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from heldout.data.read.names import plain
from heldout.data.split.hashing import mix
from heldout.data.split.linkage import Field, Scale, score
from heldout.data.split.sketch import Column, Sketch

CATEGORIES = 64  # at most, in a column that may have been recoded


def by_name(known: Sketch, asked: Sketch) -> list[Field]:
    """The guess that columns have kept their names and cells."""
    named = {plain(column.name): column for column in asked.columns}
    both = [(a, b) for a in known.columns if (b := named.get(plain(a.name)))]
    return [Field.by_equality(a, b, a.hashes, b.hashes) for a, b in both]


def is_recoded(a: Column, b: Column) -> bool | None:
    """Whether cells of `b` equal those of `a` far less often than those of `a` equal each other.

    None where cells are too seldom equal to tell.
    """
    first, second = (np.bincount(column.hashes, minlength=256)[1:] for column in (a, b))
    rows, others = int(first.sum()), int(second.sum())
    if min(rows, others) < 2:
        return None
    equal = float(first @ (first - 1.0)) / (rows * (rows - 1))
    own = max(0, equal - 1 / 255)  # beyond what a byte gives
    shared = (first / rows) @ (second / others) - 1 / 255
    noise = np.sqrt((own + 1 / rows) * (own + 1 / others) / 255)
    return bool(shared < own / 4) if own > 4 * noise else None


def by_cells(known: Sketch, asked: Sketch) -> list[Field]:
    """The guess that columns have kept their cells or else their places, under other names."""

    def filled(column: Column) -> np.ndarray:
        counts = np.bincount(column.hashes, minlength=256)[1:]
        return counts.clip(max=2 * np.median([1, *counts[counts > 0]]))  # else one value decides

    # Chance fills the 255 hash values unevenly, and alike in two columns that share cells.
    alike = _correlations(*(np.array([*map(filled, s.columns)]) for s in (known, asked)))
    places = [np.linspace(0, 1, len(sketch.columns)) for sketch in (known, asked)]
    fields = []
    for i, j in _pair_off(alike * (alike > 0.4) - np.abs(places[0][:, None] - places[1]) / 20):
        a, b = known.columns[i], asked.columns[j]
        if alike[i, j] > 0.4 or not (a.shape and b.shape):
            fields.append(Field.by_equality(a, b, a.hashes, b.hashes))
        else:
            fields.append(Field.by_order(a, b, b.ranks, None))
    return fields


def by_shape(known: Sketch, asked: Sketch) -> list[Field]:
    """The guess that columns have kept their names or their distributions, in other units."""
    old, new = ([column for column in s.columns if column.shape] for s in (known, asked))
    if not (old and new):
        return []
    first, second = (np.array([column.shape for column in each]) for each in (old, new))
    apart, mirrored = (np.abs(first[:, None] - b).mean(2) for b in (second, -second[:, ::-1]))
    falling = 3 * mirrored < apart
    apart = np.where(falling, mirrored, apart)
    named = _named_alike(old, new)
    noise = 1 / np.sqrt(min(len(known), len(asked)))
    moved = np.abs(np.linspace(0, 1, len(old))[:, None] - np.linspace(0, 1, len(new)))
    places = _pair_off(5 * named - np.log(apart + noise / 20) - moved / 4)
    close = 0.02 + 2 * noise
    chosen = [place for place in places if named[place] or apart[place] < close][:24]
    return [_guessed(old[i], new[j], falling[i, j]) for i, j in chosen]


def _guessed(a: Column, b: Column, falling: bool) -> Field:
    """A filter may have cut off one end of the column, which shows in its shape."""
    if falling:
        return Field.by_order(a, b, _reversed(b), None)
    middles = (np.arange(len(a.shape)) + 0.5) / len(a.shape)
    spans = np.array(
        [(0, 1), *((cut * low, 1 - cut) for cut in np.arange(2, 61) / 100 for low in (0, 1))]
    )
    shapes = np.interp(spans[:, :1] + spans[:, 1:] * middles, middles, a.shape)
    misfit = 1 - _correlations(shapes, np.array([b.shape]))[:, 0]
    start, share = spans[misfit.argmin() if misfit.min() < misfit[0] / 3 else 0].astype(np.float32)
    field = Field.by_order(a, b, b.ranks, None)
    asked = Scale(b.ranks, start + share * field.asked.middle, share * field.asked.half_width)
    return replace(field, asked=asked)


def by_order(field: Field, pairs: np.ndarray) -> Field | None:
    """The same two columns compared by their ranks, if these pairs agree in those."""
    ordered = Field.by_order(*field.columns, field.columns[1].ranks, pairs)
    return ordered if agreement([ordered], pairs) > 0.9 else None


def by_position(known: Sketch, asked: Sketch) -> Field:
    """The guess that the rows are still in order, though some may have gone."""
    return Field.by_order(known.position, asked.position, asked.position.ranks, None)


def learn(known: Sketch, asked: Sketch, pairs: np.ndarray) -> list[Field]:
    """The fields in which these pairs of rows agree."""
    old, new = ([column for column in s.columns if column.shape] for s in (known, asked))
    fields = [_fitted(known.position, asked.position, pairs)]
    if old and new:
        ranks = [c.ranks[pairs[0]] for c in old], [c.ranks[pairs[1]] for c in new]
        quantiles = [[Scale.of(r, r).middle[r] for r in each] for each in ranks]
        merit = np.abs(_correlations(*(np.nan_to_num(each, nan=0.5) for each in quantiles)))
        named = _named_alike(old, new)
        tried = [place for place in _pair_off(merit + named / 10) if (merit + named)[place] > 0.25]
        fields += [_fitted(old[i], new[j], pairs) for i, j in tried]
    used = {field.columns[1].name for field in fields if field}
    few = [[c for c in each if c.ranks.max() <= CATEGORIES] for each in (old, new)]
    for b in (column for column in few[1] if column.name not in used):
        fields.append(next(filter(None, (_recoded(a, b, pairs) for a in few[0][:32])), None))
    signature = [field for field in by_name(known, asked) if not field.columns[0].shape]
    return [*filter(None, fields), *signature * (agreement(signature, pairs) > 0.05)]


def corresponds(old: Column, new: Column, pairs: np.ndarray) -> bool:
    """Whether the new column is the old one in another form."""
    return bool(_fitted(old, new, pairs, 0.9, 0.02) or _recoded(old, new, pairs))


def agreement(fields: list[Field], pairs: np.ndarray, wrong: np.ndarray | None = None) -> float:
    """Cohen's kappa: 1 if the fields agree in all pairs, 0 if no more than in `wrong` ones."""
    least = 1.0 if wrong is None else max(1, len(fields) * pairs.shape[1] / 5)  # to tell by
    if wrong is None:
        wrong = np.stack([pairs[0], pairs[1][np.argsort(mix(pairs[1]))]])
    real, chance = (score(fields, each)[1].sum() for each in (pairs, wrong))
    return float((chance - real) / max(chance, least))


def _fitted(
    a: Column, b: Column, pairs: np.ndarray, least: float = 0.6, loosest: float = 1
) -> Field | None:
    falling = _correlations(a.ranks[None, pairs[0]], b.ranks[None, pairs[1]]).item() < 0
    fields = [Field.by_order(a, b, _reversed(b) if falling else b.ranks, pairs)]
    if len(a.hashes):
        fields.append(Field.by_equality(a, b, a.hashes, b.hashes))
    loosest += 2 / pairs.shape[1]
    agreeing = [f for f in fields if f.tolerance < loosest and agreement([f], pairs) > least]
    return max(agreeing, key=lambda field: field.compare(*pairs)[1].mean(), default=None)


def _recoded(a: Column, b: Column, pairs: np.ndarray) -> Field | None:
    """Categories that were renamed, merged or made into columns of 0 and 1, or the reverse."""
    sizes = int(a.ranks.max()) + 1, int(b.ranks.max()) + 1
    if max(sizes) > min(CATEGORIES + 1, pairs.shape[1] / 8):
        return None
    cells = np.ravel_multi_index((a.ranks[pairs[0]], b.ranks[pairs[1]]), sizes)
    counts = np.bincount(cells, minlength=sizes[0] * sizes[1]).reshape(sizes)
    for table in (counts, counts.T):
        guessed = table.sum(0).max()
        if table.max(1).sum() - guessed > 0.9 * (table.sum() - guessed):
            recode = (table + table.sum(0) / table.sum() / 2).argmax(1).astype(np.uint8)
            codes = (recode[a.ranks], b.ranks) if table is counts else (a.ranks, recode[b.ranks])
            return Field.by_equality(a, b, *codes)
    return None


def _named_alike(old: list[Column], new: list[Column]) -> np.ndarray:
    return np.equal.outer(*([plain(column.name) for column in each] for each in (old, new)))


def _reversed(column: Column) -> np.ndarray:
    return np.where(column.ranks > 0, column.ranks.max() - column.ranks + 1, 0)


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    centred = [rows - rows.mean(1, keepdims=True) for rows in (first, second)]
    a, b = (rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9) for rows in centred)
    return a @ b.T


def _pair_off(merit: np.ndarray) -> Iterator[tuple[int, int]]:
    """A column of the matrix for each row, the best first."""
    merit = merit.astype(float)
    for _ in range(min(merit.shape)):
        i, j = divmod(int(merit.argmax()), merit.shape[1])
        merit[i], merit[:, j] = -np.inf, -np.inf
        yield i, j
