"""Whether a column still goes with the rest of its row.

The measure is the pointwise mutual information between a cell and the other cells of its row, as
learned from half the known rows. However rows are selected, its mean stays above 0. Where one
column has been changed and the others have not, it falls below.
"""

from collections.abc import Iterable
from itertools import permutations

import numpy as np

from heldout.analysis.evaluate.shifts import Binned, Sample, Shift, critical, raked
from heldout.scoring import stats

MOST_COLUMNS = 48  # the cost is their number squared
LEAST_LOSS = 0.02  # nats a row


def relations(
    moved: list[Shift], label: Shift | None, known: Sample, new: Sample
) -> tuple[set[str], set[str]]:
    """The columns that contradict their rows, and those that have moved and clearly agree."""
    learn, features = stats.second_half(known.blocks), moved[:MOST_COLUMNS]
    every = [*features, label] if label else features
    columns, places = [shift.column for shift in every], range(len(features))
    pairs = (pair for pair in permutations(range(len(every)), 2) if pair[0] in places)
    tables = {(i, j): _information(columns[i], columns[j], learn) for i, j in pairs}

    def mean(i: int, partners: Iterable[int], sample: Sample) -> stats.Estimate:
        codes = [column.old if sample is known else column.new for column in columns]
        values, weights = np.zeros(len(sample.weights)), new.weights
        for j in partners:
            if (table := tables.get((i, j))) is not None:
                values += table[codes[i], codes[j]]
        if sample is known:  # the other half, with this column's new shares
            weights = raked([columns[i]], 1.0 * ~learn, new.weights)
        return stats.ratio(values * weights, weights, sample.blocks)

    agree = {i for i in places if every[i].size and mean(i, range(len(every)), new).positive()}
    still = {i for i, shift in enumerate(every) if not shift.material}
    limit = critical(20 * len(every), known, new)  # the measure is skewed

    def loss(i: int) -> float:
        # A column that looks as before but fits the label less is a changed rule, not a fault.
        partners = still.intersection(places) if i in still else still
        now = mean(i, partners, new)
        lost = mean(i, partners, known) - now
        return lost.value * (now.value < 0 and lost.value > max(limit * lost.error, LEAST_LOSS))

    losses = {i: loss(i) for i in places if i not in agree}
    misfit = set()
    for i in sorted((i for i in losses if losses[i]), key=lambda i: (i in still, -losses[i])):
        if loss(i):  # also without the columns that were found before it
            misfit.add(columns[i].name)
            still.discard(i)
    return misfit, {columns[i].name for i in agree}


def _information(column: Binned, other: Binned, rows: np.ndarray) -> np.ndarray | None:
    """log P(other | column) / P(other) for each pair of cells, or None if they are unrelated."""
    pairs = (column.old * other.cells + other.old)[rows]
    counts = np.bincount(pairs, minlength=column.cells * other.cells).reshape(column.cells, -1)
    shares, prior = (counts.sum(0) + 0.5) / (counts.sum() + other.cells / 2), 2 * other.cells
    if column.ordered and not counts[-2].any():  # values above the known range count as its top
        counts[-2] = counts[-3]
    table = np.log((counts + prior * shares) / (counts.sum(1, keepdims=True) + prior) / shares)
    dof = (counts.any(1).sum() - 1) * (counts.any(0).sum() - 1)
    # Half the G statistic, which chance puts near dof / 2.
    return table if (counts * table).sum() > 0.75 * dof + 5 else None
