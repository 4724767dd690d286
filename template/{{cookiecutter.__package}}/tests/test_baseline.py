"""What must hold before a score means anything.

These tests follow recipes/baseline.yaml, whatever data and classes it names.
"""

from pathlib import Path

import heldout
import pytest
from heldout import testing


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A few steps of real training, which leave nothing in runs/ or in W&B."""
    folder = tmp_path_factory.mktemp("training")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(Path(__file__).parents[1])
        patch.setenv("WANDB_MODE", "disabled")
        brief = {"max_epochs": 2, "limit_train_batches": 3}
        yield heldout.train("baseline", out=folder / "run", trainer=brief)


def test_the_model_memorizes_a_tiny_batch(run):
    """If it cannot, the fault is in the network or the loss, and more data will not help."""
    testing.assert_memorizes(run)


def test_the_guards_are_quiet(run):
    """Fix what they find, or waive it under `allow` in the recipe."""
    assert [found for found in run.summary["findings"] if found["severity"] != "note"] == []


def test_the_splits_are_disjoint(run):
    """The splits share no group, and no copied rows. The test rows are read, but not scored."""
    testing.assert_disjoint(run)
