"""The assertions that a project's own tests call."""

import numpy as np
import pandas as pd
import pytest
import torch

from heldout import testing
from tests.runs.own import Clouds
from tests.runs.samples import fit, fit_own, write_table

BRIEF = {"trainer.max_epochs": 1}


class Coarse(Clouds):
    """Only 64 different rows can occur."""

    def rows(self):
        points = torch.randint(2, (302, 6), generator=torch.Generator().manual_seed(1))
        return [{"point": point.float()} for point in points]


class Overlapping(Clouds):
    def setup(self, stage):
        super().setup(stage)
        self.test = [*self.test, *(self.train[row] for row in range(17))]


def test_rows_that_are_equal_by_chance_are_not_shared():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({name: random.choice(list("xyz"), 1000) for name in "abc"})
    frame["y"] = (frame.a == "x") ^ (random.random(1000) < 0.2)
    frame.to_csv("rows.csv", index=False)
    testing.assert_disjoint(fit("table", BRIEF))
    testing.assert_disjoint(fit_own("own", BRIEF | {"datamodule": f"{__name__}.Coarse"}))


def test_a_tables_test_rows_that_copy_training_rows_are_shared():
    frame = pd.read_csv(write_table()).assign(part=["train"] * 300 + ["val"] * 50 + ["test"] * 50)
    pd.concat([frame, frame[:50].assign(part="test")]).to_csv("rows.csv", index=False)
    run = fit("run", BRIEF | {"data.split": "part", "allow": ["test-in-training"]})
    with pytest.raises(AssertionError, match="50% of the test rows are also train rows"):
        testing.assert_disjoint(run)


def test_a_data_modules_test_rows_that_copy_training_rows_are_shared():
    run = fit_own("run", BRIEF | {"datamodule": f"{__name__}.Overlapping"})
    with pytest.raises(AssertionError, match="25% of the test rows are also train rows"):
        testing.assert_disjoint(run)
