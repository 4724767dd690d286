"""The slice scan, on arrays."""

import numpy as np
import pyarrow as pa
import pytest

from heldout.probes.bins import QUARTILES, bin_table, binned
from heldout.probes.slices import Scan

ROWS = 2000
IS_NEW, EACH_ALONE = np.arange(ROWS) >= ROWS // 2, np.arange(ROWS)


def columns(seed):
    random = np.random.default_rng(seed)
    return {
        "age": random.integers(18, 80, ROWS).astype(float),
        "pay": np.where(random.random(ROWS) < 0.1, np.nan, random.lognormal(size=ROWS)),
        "plan": random.choice(["basic", "plus", "gold"], ROWS),
        "town": random.integers(0, 20, ROWS).astype(str),
    }


def scan(cells, groups=EACH_ALONE):
    return Scan([binned(name, column) for name, column in cells.items()], groups)


def any_size(share, difference):
    return share > 0


def test_each_condition_describes_its_rows():
    age = np.array([1, 2, 2, 3, 5, 8, 13, 21, np.nan])
    column = binned("age", age, quantiles=QUARTILES)
    rows = {condition: column.rows(place) for place, condition in enumerate(column.conditions)}
    assert (rows["age ≤ 3"] == (age <= 3)).all()
    assert (rows["age > 3"] == (age > 3)).all()
    assert (rows["3 < age ≤ 8"] == ((age > 3) & (age <= 8))).all()
    assert (rows["age = 3"] == (age == 3)).all()
    assert (rows["age is empty"] == np.isnan(age)).all()


def test_dates_and_wholly_empty_columns_are_binned():
    days = pa.array(np.array(["2024-01-01", "2024-03-01"], "datetime64[us]"))
    empty = {"number": pa.nulls(2, pa.float64()), "text": pa.nulls(2, pa.string())}
    day, *others = bin_table(pa.table({"day": days, **empty}))
    assert day.labels[:2] == ["2024-01-01", "2024-03-01"]
    assert [column.shares(np.ones(2))[-1] for column in others] == [1, 1]


def test_drift_names_the_slice_that_grew_with_its_shares():
    cells = columns(0)
    cells["plan"][-400:] = "gold"
    first, *others = scan(cells).drift(IS_NEW)
    assert (first.condition, first.material) == ("plan = 'gold'", True)
    assert first.before == pytest.approx((cells["plan"][~IS_NEW] == "gold").mean())
    assert first.after == pytest.approx((cells["plan"][IS_NEW] == "gold").mean())
    assert not any(drift.significant for drift in others)


def test_a_weak_subgroup_is_found():
    cells, errors = columns(0), np.random.default_rng(1).exponential(size=ROWS)
    weak = cells["age"] > 55
    worst = scan(cells).weak(errors + 2 * weak)[0]
    assert (worst.columns, worst.significant) == (("age",), True)
    assert (worst.rows == weak).mean() > 0.97
    assert worst.baseline == pytest.approx((errors + 2 * weak)[~worst.rows].mean())


def test_a_changed_outcome_is_found_where_it_changed():
    cells, residuals = columns(0), np.random.default_rng(1).normal(size=ROWS)
    residuals += (cells["plan"] == "plus") & IS_NEW
    found = scan(cells).changed(residuals, IS_NEW, any_size)[0]
    assert (found.conditions[0], found.significant) == ("plan = 'plus'", True)
    assert found.difference.value == pytest.approx(1, abs=0.25)


def test_a_changed_slice_of_two_conditions_is_found():
    cells, residuals = columns(0), np.random.default_rng(1).normal(size=ROWS)
    changed = (cells["plan"] == "gold") & (cells["age"] > 55)
    found = scan(cells).changed(residuals + 3 * changed * IS_NEW, IS_NEW, any_size)[0]
    assert (set(found.columns), found.significant) == ({"plan", "age"}, True)
    assert (found.rows == changed).mean() > 0.97


@pytest.mark.parametrize("group_size", [1, 20])
def test_chance_is_seldom_significant(group_size):
    groups, alarms = EACH_ALONE // group_size, 0
    for seed in range(20):
        cells = {name: column[groups] for name, column in columns(seed).items()}
        errors = np.random.default_rng(seed + 99).exponential(size=ROWS)[groups]
        each = scan(cells, groups)
        found = each.drift(IS_NEW), each.weak(errors), each.changed(errors, IS_NEW, any_size)
        alarms += sum(any(result.significant for result in results) for results in found)
    assert alarms <= 3  # of 60 scans
