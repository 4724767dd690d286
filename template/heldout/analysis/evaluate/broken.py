"""Columns that arrive empty, in other units, recoded, swapped, or cut loose from their rows.

Other kinds of rows move a column too, but then the columns that go with it move along. A broken
column holds values that the run never saw, or no longer fits the rest of its row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import pandas as pd
from pandas.api.types import is_float_dtype

from heldout import stats
from heldout.analysis.evaluate.shifts import Binned, Sample, Shift, binned, critical, raked, shifts

NOVEL = 0.2  # the share of a column that must be unlike anything seen before
MOST_RELATED = 48  # columns whose relations are tested, which costs their number squared


@dataclass(frozen=True)
class Broken:
    column: str
    how: str
    like: pd.Series  # the validation rows' column, broken in the same way


def counts_up(known: pd.Series, new: pd.Series) -> bool:
    """Whether the column is an id or a date, for which new values are no change."""
    known, new = known.dropna(), new.dropna()
    if not (len(known) and len(new)):
        return False
    if not is_float_dtype(known):
        shares = known.value_counts(normalize=True)
        return len(shares) > 50 and shares.iloc[0] < 0.02 and new.isin(known).mean() < 0.5
    if (known % 1).any() or (new % 1).any():
        return False
    span, ahead = np.ptp(known), new.min() - known.max()
    if known.is_unique and new.is_unique:
        return ahead > 0 or span < 10 * len(known)
    return 0 <= ahead <= max(1, span / 2) and np.ptp(new) <= max(1, 1.5 * span)


def broken_columns(
    names: list[str], known: Sample, val: Sample, new: Sample, label: Binned | None
) -> list[Broken]:
    """`known` holds training and validation rows, and `label` is binned over it and `new`."""
    columns = [binned(name, known.columns[name], new.columns[name]) for name in names]
    moved = shifts(columns, known, new, known.weights)
    shifted = {shift.column.name for shift in moved if shift.material}
    label_moved = label is not None and shifts([label], known, new, known.weights)[0].material
    misfit, fitting = _relations(moved[:MOST_RELATED], label, label_moved, known, new)
    found = {}
    for name in names:
        before, after, own = known.columns[name], new.columns[name], val.columns[name]
        drawn = pd.Series(after.sample(len(own), replace=True, random_state=0).array, own.index)
        alone = not (shifted - {name})
        for how, odd, certain in _symptoms(before, after):
            # New values are other kinds of rows if the rest of the row has moved along with them.
            if (
                name in misfit
                or certain
                or (name not in fitting if is_float_dtype(before) else alone)
                or (alone and not label_moved)
            ):
                like = _rescaled(own, after) if odd is None else own.mask(odd(drawn, own), drawn)
                found[name] = Broken(name, how, like)
                break
        if name in misfit and name not in found:
            how = "no longer fits the other columns, as if recoded, rescaled or out of order"
            found[name] = Broken(name, how, drawn)
    suspects = [shift.column.name for shift in moved[:12] if shift.material]
    for first, second in permutations(suspects, 2):
        if first in found and _swapped(first, second, known.columns, new.columns):
            for name, other in ((first, second), (second, first)):
                found[name] = Broken(name, f"is swapped with {other}", val.columns[other])
    return list(found.values())


def _symptoms(before: pd.Series, after: pd.Series) -> Iterator[tuple]:
    """What is new in the column: in words, which cells show it, and whether it must be a fault."""
    was, now = before.isna().mean(), after.isna().mean()
    if now - was > NOVEL or (now > 0.05 + 10 * was and after.isna().sum() > 5):
        how = f"is empty in {now:.0%} of the rows, against {was:.0%} before"
        yield how, lambda drawn, _: drawn.isna(), was < 0.01 or now > 0.99
    before, after = before.dropna(), after.dropna()
    if len(before) < 20 or len(after) < 20:
        return
    old, shares = before.value_counts(normalize=True), after.value_counts(normalize=True)
    value = shares.index.tolist()[0]
    if is_float_dtype(before):
        # Zeros are the same in any unit.
        usual, values = (column[column != 0] for column in (before, after))
        if min(len(usual), len(values)) >= 10 and values.nunique() > 1:
            low, high = np.quantile(usual, [0.005, 0.995], method="nearest")
            if (
                1 - values.between(low, high).mean()
                > NOVEL + 2 / len(usual) ** 0.5 + 1 / len(values) ** 0.5
                and shares.iloc[0] < old.iloc[0] + NOVEL
            ):
                now, was = (
                    "{:.4g} to {:.4g}".format(*v.quantile([0.1, 0.9])) for v in (values, usual)
                )
                yield f"seems to be in other units: mostly {now}, against {was} before", None, False
    else:
        unseen = shares[~shares.index.isin(old.index)]
        gone = old[(~old.index.isin(shares.index)) & (old * len(after) > 5)]
        if unseen.sum() > (old * len(before) < 1.5).sum() / len(before) + 0.05 and len(gone):
            # Renamed categories keep their shares.
            size = min(len(unseen), len(gone))
            kept = np.minimum(unseen.to_numpy()[:size], gone.to_numpy()[:size]).sum()
            how = f"is recoded: {unseen.index[0]!r} is new and {gone.index[0]!r} is gone"
            yield (
                how,
                lambda _, own: own.isin(gone.index),
                kept > 0.7 * max(unseen.sum(), gone.sum()),
            )
    if (
        shares.iloc[0] > NOVEL + (was := old.get(value, 0))
        and was < 0.02
        and (is_float_dtype(before) or shares.iloc[0] > 0.9)
    ):
        how = f"holds {value!r} in {shares.iloc[0]:.0%} of the rows, against {was:.0%} before"
        yield how, lambda drawn, _: drawn == value, is_float_dtype(before) and len(old) > 50


def _relations(
    moved: list[Shift], label: Binned | None, label_moved: bool, known: Sample, new: Sample
) -> tuple[set[str], set[str]]:
    """The columns that contradict the rest of their rows, and those that clearly agree with it.

    The measure is the pointwise mutual information of a cell with the other cells of its row, as
    learned from half the known rows. However rows are selected, its mean stays above 0. Where a
    column has been changed and the others have not, it falls below.
    """
    learn = stats.second_half(known.blocks)
    columns = [shift.column for shift in moved] + [label] * (label is not None)
    still = [not shift.material for shift in moved] + [not label_moved] * (label is not None)
    limit = critical(20 * len(columns), known, new)  # the measure is skewed
    tables = {
        (i, j): table
        for i, j in permutations(range(len(columns)), 2)
        if i < len(moved) and (table := _information(columns[i], columns[j], learn)) is not None
    }

    def mean(i: int, partners: list[int], side: str) -> stats.Estimate:
        sample, codes = known if side == "old" else new, getattr(columns[i], side)
        values = np.zeros(len(codes))
        for j in partners:
            values += tables[i, j][codes, getattr(columns[j], side)] if (i, j) in tables else 0
        weights = raked([columns[i]], 1.0 * ~learn, new.weights) if side == "old" else new.weights
        return stats.ratio(values * weights, weights, sample.blocks)

    def loss(i: int) -> float:
        # A column that looks as before but fits the label less is a changed rule, not a fault.
        partners = [j for j, ok in enumerate(still) if ok and (j < len(moved) or moved[i].material)]
        now = mean(i, partners, "new")
        lost = mean(i, partners, "old") - now
        return lost.value if now.value < 0 and lost.value > max(limit * lost.error, 0.02) else 0

    misfit = set()
    losses = {i: lost for i in range(len(moved)) if (lost := loss(i))}
    for i in sorted(losses, key=lambda i: (still[i], -losses[i])):
        if loss(i):  # still, without the columns that were found before it
            misfit.add(columns[i].name)
            still[i] = False
    everything = list(range(len(columns)))
    agree = (
        i for i, shift in enumerate(moved) if shift.size and mean(i, everything, "new").positive()
    )
    return misfit, {columns[i].name for i in agree}


def _information(column: Binned, other: Binned, rows: np.ndarray) -> np.ndarray | None:
    """log P(other | column) / P(other) for each pair of cells, or None if they are unrelated."""
    pairs = (column.old * other.cells + other.old)[rows]
    counts = np.bincount(pairs, minlength=column.cells * other.cells).reshape(column.cells, -1)
    shares, prior = (counts.sum(0) + 0.5) / (counts.sum() + other.cells / 2), 2 * other.cells
    # Values beyond the known range count as the last cell that holds any.
    if not counts[-2].any() and "≤" in column.rules[0]:
        counts[-2] = counts[-3]
    table = np.log((counts + prior * shares) / (counts.sum(1, keepdims=True) + prior) / shares)
    dof = (counts.any(1).sum() - 1) * (counts.any(0).sum() - 1)
    return table if (counts * table).sum() > 0.75 * dof + 5 else None


def _rescaled(own: pd.Series, like: pd.Series) -> pd.Series:
    """The values of `like` in the order of `own`."""
    ranks = own.rank(pct=True) - 0.5 / len(own)
    return pd.Series(np.nanquantile(like, ranks.fillna(0)), own.index).mask(own.isna())


def _swapped(first: str, second: str, known: pd.DataFrame, new: pd.DataFrame) -> bool:
    def distance(now: str, before: str) -> float:
        column = binned("", known[before], new[now])
        old, met = (
            np.bincount(c, minlength=column.cells) / len(c) for c in (column.old, column.new)
        )
        return float(np.abs((old - met) @ column.holds).max())

    return is_float_dtype(known[first]) == is_float_dtype(known[second]) and all(
        distance(a, b) < distance(a, a) / 2 for a, b in ((first, second), (second, first))
    )
