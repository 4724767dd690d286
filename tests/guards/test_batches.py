"""Batches as libraries make them: boxed, stacked by node, or whole series that the step cuts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from heldout_callbacks import GuardError, Guards, LeakageCheck
from tests.guards.feeds import Idle, feed, trainer
from tests.guards.programs import alarms


def graphs(count):
    """Rings and chords on nodes that are all alike, so that only the edges tell them apart."""
    for size in torch.randint(8, 14, (count,)).tolist():
        yield torch.ones(size, 2), torch.randint(size, (2, 2 * size)), torch.randint(2, ())


def stacked(items):
    nodes, edges, y = zip(*items, strict=True)
    sizes = torch.tensor(list(map(len, nodes)))
    edges = [part + start for part, start in zip(edges, sizes.cumsum(0) - sizes, strict=True)]
    owner = torch.arange(len(items)).repeat_interleave(sizes)
    return {"x": torch.cat(nodes), "edges": torch.cat(edges, 1), "of": owner, "y": torch.stack(y)}


class Boxed:
    def __init__(self, items):
        self._store = stacked(items)

    def to(self, *args, **kwargs):
        return self


def unmarked(items):
    """Nothing says which node is whose, so the dataset's own items have to be read."""
    return torch.cat([nodes for nodes, _, _ in items])


@pytest.mark.parametrize("collate", [stacked, Boxed, unmarked])
@pytest.mark.parametrize(("start", "found"), [(96, ["validation-in-training"]), (128, [])])
def test_copied_graphs(collate, start, found):
    def program(guards):
        rows = list(graphs(192))
        feed(guards, rows[:128], rows[start : start + 64], collate=collate, max_epochs=1)

    check = LeakageCheck()
    assert [finding.check for finding in alarms(program, check)] == found
    assert "leakage:train" not in check.not_checked


def test_positions_in_two_different_arrays_are_no_copies():
    check = LeakageCheck()
    assert alarms(lambda guards: feed(guards, range(128), range(64)), check) == []
    assert "row numbers" in check.not_checked["leakage:train"]


def test_a_boxed_test_set_is_known_again():
    rows = list(graphs(192))
    parts = rows[:96], rows[96:144], rows[144:]
    feed([Guards(unlock_test=True)], *parts, collate=Boxed, max_epochs=1)
    with pytest.raises(GuardError, match="test-set-reused"):
        feed([Guards(unlock_test=True)], *parts, batch=10, collate=Boxed, max_epochs=1)


class Forecaster(Idle):
    """Is given whole series, and takes from each the window that ends where its stage says."""

    def __init__(self, ends):
        super().__init__()
        self.net, self.ends = nn.Linear(12, 6), ends
        del self.weight

    def loss(self, batch, end):
        window = batch[0][:, end - 18 : end]
        return F.mse_loss(self.net(window[:, :12]), window[:, 12:])

    def training_step(self, batch):
        return self.loss(batch, self.ends[0])

    def validation_step(self, batch):
        self.loss(batch, self.ends[1])

    def test_step(self, batch):
        self.loss(batch, self.ends[2])


@pytest.mark.parametrize(
    ("ends", "found"),
    [
        ((48, 54, 60), []),
        ((54, 54, 60), ["validation-in-training"]),
    ],
)
def test_whole_series_that_the_steps_cut_by_time(ends, found):
    def program(guards):
        series, model = TensorDataset(torch.randn(40, 60).cumsum(1)), Forecaster(ends)
        run = trainer(guards)
        run.fit(model, DataLoader(series, 8, shuffle=True), DataLoader(series, 8))
        run.test(model, DataLoader(series, 8), verbose=False)

    check = LeakageCheck()
    assert [finding.check for finding in alarms(program, check)] == found
    assert found or "validation-in-training" in check.not_checked


def test_one_graph_with_a_mask_for_each_split_is_not_checked():
    class Model(Idle):
        def training_step(self, batch):
            x, y, mask = batch
            return F.cross_entropy((x @ self.weight)[mask], y[mask])

        validation_step = training_step

    def program(guards):
        x, y, node = torch.randn(100, 2), torch.randint(2, (100,)), torch.arange(100)
        masks = node < 70, node >= 70
        trainer(guards).fit(Model(), *(DataLoader([(x, y, mask)], None) for mask in masks))

    check = LeakageCheck()
    assert alarms(program, check) == [] and "leakage:train" in check.not_checked


def forecasts(series, late, lookback=0):
    """Windows of 30 values and 10 targets; training runs `late` moments into the last 10."""
    train, val = series[:, : 90 + late].unfold(1, 40, 1).flatten(0, 1), series[:, -40:]
    return [TensorDataset(rows[:, :30], rows[:, 30 - lookback :]) for rows in (train, val)]


SERIES = {
    "noise": lambda: torch.randn(24, 100),
    "walks": lambda: torch.randn(24, 100).cumsum(1),
    "counts": lambda: torch.poisson(torch.full((24, 100), 30.0)),
}


@pytest.mark.parametrize("lookback", [0, 15])
@pytest.mark.parametrize(("late", "found"), [(0, []), (8, ["windows-overlap"])])
@pytest.mark.parametrize("kind", SERIES)
def test_forecast_targets_that_overlap_training_targets(kind, late, found, lookback):
    def program(guards):
        feed(guards, *forecasts(SERIES[kind](), late, lookback), batch=256, max_epochs=1)

    assert [finding.check for finding in alarms(program, LeakageCheck())] == found
