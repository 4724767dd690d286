"""What a column's own values show: the changes that `predict` warns of and `evaluate` builds on."""

import numpy as np
import pyarrow as pa
import pytest

from heldout.data.encode import unfamiliar

RANDOM = np.random.default_rng(0)
WEIGHT, PAY = RANDOM.normal(70, 12, 1000).round(2), RANDOM.lognormal(10, 0.6, 1000).round()
YEAR = RANDOM.integers(1974, 1995, 1000).astype(float)
PLAN = RANDOM.choice(["basic", "plus", "gold"], 1000, p=[0.6, 0.3, 0.1])
STORE, HALF = RANDOM.choice(["s1", "s2", "s3"], 1000), RANDOM.random(1000) < 0.5


def change(before, after):
    old, new = (pa.table({"x": pa.array(cells, from_pandas=True)}) for cells in (before, after))
    return next(unfamiliar.changes(unfamiliar.profiles(old, np.arange(len(old))), new), None)


def renamed(cells, **names):
    return np.array([names.get(cell, cell) for cell in cells])


CASES = {
    "emptied": (WEIGHT, WEIGHT * np.nan, "empty-column", "certain"),
    "half emptied": (WEIGHT, np.where(HALF, np.nan, WEIGHT), "empty-column", "certain"),
    "zeros": (WEIGHT, WEIGHT * 0, "constant-column", "certain"),
    "a code": (WEIGHT, np.where(HALF, -999, WEIGHT), "constant-column", "certain"),
    "cents": (PAY, PAY * 100, "out-of-range", "certain"),
    "thousands": (PAY, PAY / 1000, "out-of-range", "certain"),
    "cents, mostly 0": (PAY * (YEAR < 1975), PAY * (YEAR < 1975) * 100, "out-of-range", "certain"),
    "years for months": (YEAR - 1973, (YEAR - 1973) / 12, "out-of-range", "certain"),
    "pounds": (WEIGHT, WEIGHT * 2.2, "out-of-range", "suspect"),
    "a suffix": (PLAN, np.char.add(PLAN, " plan"), "unseen-categories", "certain"),
    "initials": (PLAN, PLAN.astype("U1"), "unseen-categories", "certain"),
    "codes": (PLAN, renamed(PLAN, basic="1", plus="2", gold="3"), "unseen-categories", "suspect"),
    "later years": (YEAR, YEAR + 30, "out-of-range", "none"),
    "one later year": (YEAR, YEAR * 0 + 2006, "out-of-range", "none"),
    "an offset": (WEIGHT, WEIGHT + 60, "out-of-range", "none"),
    "the dearer half": (PAY[PAY < 22_000], PAY[PAY > 22_000], "out-of-range", "none"),
    "a new plan": (PLAN, np.where(HALF, "trial", PLAN), "unseen-categories", "none"),
    "other stores": (STORE, np.char.add(STORE, "0"), "unseen-categories", "none"),
    "one new country": (PLAN, np.full(100, "trial"), "unseen-categories", "none"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_column_is_damaged_only_where_no_choice_of_rows_explains_it(name):
    before, after, check, damage = CASES[name]
    found = change(before, after)
    assert (found.check, found.damage) == (check, damage)


@pytest.mark.parametrize("column", [WEIGHT, PAY, YEAR, PLAN, STORE], ids=range(5))
def test_a_choice_of_the_known_rows_is_no_change(column):
    ordered = np.sort(column)
    for rows in (column[:1], column[:30], ordered[:200], ordered[-200:]):
        assert change(column, rows) is None


def test_another_case_is_no_change_since_the_model_reads_it():
    assert change(PLAN, np.char.upper(PLAN)) is None


def test_one_wild_cell_is_quoted_as_it_is():
    assert "1 of 3 rows, such as 1e+300" in change(WEIGHT, np.array([60, 1e300, 80])).fact
