"""Which rows of a new file a run knows as its own."""

import numpy as np
import pandas as pd
import pytest

from heldout.data.loading import load_new
from heldout.data.split import lineage
from tests.data.test_recognition import people, split


def own_rows(data, frame):
    rows = load_new(frame.reset_index(drop=True), "table", data.fitted["columns"], True)[0]
    return lineage.own_rows([data.record], rows.table, data.settings.group, [])


@pytest.mark.parametrize("old", [3, 100])
def test_a_run_knows_its_rows_among_new_ones_without_labels(old):
    data, rows = split(people())
    new = pd.concat([people()[:old], people(500, seed=1)]).drop(columns="y")
    new = new.sample(frac=1, random_state=0)
    own = own_rows(data, new)
    assert {name: set(new.index[own.split == name]) for name in rows} == {
        name: each & set(range(old)) for name, each in rows.items()
    }
    assert not own.undecided.any()


def test_a_lone_row_that_differs_in_one_cell_is_not_provably_the_runs_own():
    data, _ = split(people())
    new = pd.concat([people()[:100], people()[200:201].assign(job="pilot"), people(500, seed=1)])
    own = own_rows(data, new.sample(frac=1, random_state=0))
    assert (own.split != "").sum() == 100


def test_the_same_people_measured_again_are_new_rows_of_known_groups():
    data, rows = split(people(), kind="group", id="number")
    own = own_rows(data, people().assign(weight=people().weight + 1))
    assert (own.split == "").all()
    assert set(np.flatnonzero(own.trained_group)) == rows["train"]


def test_where_rows_repeat_a_run_counts_its_own_and_takes_no_new_row_for_one():
    values = np.random.default_rng(0).integers(0, 2, (2000, 6))
    frame = pd.DataFrame(values, columns=[*"abcdey"])
    data, rows = split(frame[:800])
    grown = own_rows(data, frame[:1000].sample(frac=1, random_state=0))
    assert [(grown.split == name).sum() for name in rows] == list(map(len, rows.values()))
    assert (own_rows(data, frame.loc[sorted(rows["test"])]).split == "test").all()
    fresh = own_rows(data, frame[1000:])
    assert (fresh.split == "").all()
    assert fresh.undecided.all()
