"""Columns that arrive empty, in other units, recoded, swapped, or cut loose from their rows.

Other kinds of rows move a column too, but then the columns that go with it move along. A broken
column holds values that the run never saw, or no longer fits the rest of its row.
"""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
import pandas as pd
from pandas.api.types import is_float_dtype

from heldout.analysis.evaluate.relations import relations
from heldout.analysis.evaluate.shifts import Binned, Sample, binned, shifts

NOVEL = 0.2  # the share of a column that must be unlike anything seen before
FEWEST = 10  # values to judge a column by


@dataclass(frozen=True)
class Fault:
    how: str
    like: pd.Series  # the validation rows' column, broken in the same way
    certain: bool = False  # no selection of rows would look like this


def moves_on(known: pd.Series, new: pd.Series, is_date: bool) -> bool:
    """Whether the column is an id or a date, for which new values are no change."""
    if not known.count() or new.isna().mean() > known.isna().mean() + NOVEL or not new.count():
        return False
    known, new = known.dropna(), new.dropna()
    if is_date:
        return True
    if not is_float_dtype(known):
        shares = known.value_counts(normalize=True)
        return len(shares) > 50 and shares.iloc[0] < 0.02 and new.isin(known).mean() < 0.5
    if (known % 1).any() or (new % 1).any():
        return False
    span, ahead = np.ptp(known), new.min() - known.max()
    if known.is_unique and new.is_unique:
        return ahead > 0 or span < 10 * len(known)
    return 0 <= ahead <= max(1, span / 2) and np.ptp(new) <= max(1, 1.5 * span)


def faults(
    names: list[str], known: Sample, val: Sample, new: Sample, label: Binned | None
) -> dict[str, Fault]:
    """By column. `known` holds training and validation rows, and `label` is binned over it."""
    columns = [binned(name, known.columns[name], new.columns[name]) for name in names]
    moved = shifts(columns, known, new, known.weights)
    target = shifts([label], known, new, known.weights)[0] if label else None
    misfit, fitting = relations(moved, target, known, new)
    shifted = [shift.column.name for shift in (*moved, target) if shift and shift.material]
    found = {}
    for name in names:
        before, after, own = known.columns[name], new.columns[name], val.columns[name]
        symptoms = (_empty, _filled, _other_units if is_float_dtype(before) else _recoded)
        fault = next(filter(None, (symptom(before, after, own) for symptom in symptoms)), None)
        # New values are other kinds of rows if the rest of the row has moved along with them.
        selected = set(shifted) - {name} and (name in fitting or not is_float_dtype(before))
        if name in misfit:
            how = "no longer fits the other columns, as if recoded, rescaled or out of order"
            found[name] = fault or Fault(how, drawn(after, own))
        elif fault and (fault.certain or not selected):
            found[name] = fault
    for a, b in permutations([name for name in shifted if name in names][:12], 2):
        if a in found and _swapped(a, b, known.columns, new.columns):
            found |= {x: Fault(f"is swapped with {y}", val.columns[y]) for x, y in ((a, b), (b, a))}
    return found


def outside(before: pd.Series, after: pd.Series) -> bool:
    """Whether many of the new numbers lie beyond the known range, allowing for chance."""
    low, high = np.quantile(before, [0.005, 0.995], method="nearest")
    return 1 - after.between(low, high).mean() > NOVEL + 2 / len(before) ** 0.5 + len(after) ** -0.5


def _empty(before: pd.Series, after: pd.Series, own: pd.Series) -> Fault | None:
    was, now = before.isna().mean(), after.isna().mean()
    if now - was < NOVEL and (now < 0.05 + 10 * was or now * len(after) < FEWEST):
        return None
    how = f"is empty in {now:.0%} of the rows, against {was:.0%} before"
    return Fault(how, own.mask(drawn(after, own).isna()), was < 0.01 or now > 0.99)


def _filled(before: pd.Series, after: pd.Series, own: pd.Series) -> Fault | None:
    """With a default or a code for a missing value."""
    if after.count() < FEWEST:
        return None
    value = after.mode().tolist()[0]
    was, now, numbers = (before == value).mean(), (after == value).mean(), is_float_dtype(before)
    if was > 0.02 or now < (NOVEL + len(after) ** -0.5 if numbers else 0.9):
        return None
    how = f"holds {value!r} in {now:.0%} of the rows, against {was:.0%} before"
    return Fault(
        how, own.mask(drawn(after, own) == value, value), numbers and before.nunique() > 50
    )


def _other_units(before: pd.Series, after: pd.Series, own: pd.Series) -> Fault | None:
    usual, values = (column[column != 0].dropna() for column in (before, after))  # 0 has no unit
    if min(len(usual), len(values)) < FEWEST or not outside(usual, values):
        return None
    now, was = ("{:,.6g} to {:,.6g}".format(*v.quantile([0.1, 0.9])) for v in (values, usual))
    ranks = (own.rank(pct=True) - 0.5 / len(own)).fillna(0)
    like = pd.Series(np.nanquantile(after, ranks), own.index).mask(own.isna())
    return Fault(f"seems to be in other units: mostly {now}, against {was} before", like)


def _recoded(before: pd.Series, after: pd.Series, own: pd.Series) -> Fault | None:
    old, shares = before.value_counts(normalize=True), after.value_counts(normalize=True)
    unseen = shares[~shares.index.isin(old.index)]
    gone = old[~old.index.isin(shares.index) & (old * after.count() > 5)]
    usually_unseen = old[old * before.count() < 1.5].sum()  # Good and Turing's estimate
    if gone.empty or unseen.sum() < usually_unseen + 0.05:
        return None
    kept = sum(map(min, unseen, gone)) / max(unseen.sum(), gone.sum())  # renaming keeps the shares
    how = f"is recoded: {unseen.index[0]!r} is new and {gone.index[0]!r} is gone"
    return Fault(how, own.mask(own.isin(gone.index), unseen.index[0]), kept > 0.7)


def drawn(values: pd.Series, like: pd.Series) -> pd.Series:
    """Values drawn at random, one for each row of `like`."""
    return pd.Series(values.sample(len(like), replace=True, random_state=0).array, like.index)


def _swapped(first: str, second: str, known: pd.DataFrame, new: pd.DataFrame) -> bool:
    def distance(now: str, before: str) -> float:
        column = binned("", known[before], new[now])
        change = column.holds[column.old].mean(0) - column.holds[column.new].mean(0)
        return np.abs(change).max()

    return is_float_dtype(known[first]) == is_float_dtype(known[second]) and all(
        distance(a, b) < distance(a, a) / 2 for a, b in ((first, second), (second, first))
    )
