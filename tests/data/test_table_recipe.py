"""The MLP, and what the `table` recipe learns with it."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import heldout
from heldout.config import classes
from heldout.models.mlp import MLP, FastDropout
from tests.data.tables import prepared, trained

BRIEF = {"trainer.max_epochs": 7}


@pytest.mark.parametrize("depth", [0, 2])
def test_the_mlp_takes_any_shape(depth):
    assert MLP((3, 4, 4), 5, depth=depth)(torch.zeros(2, 3, 4, 4)).shape == (2, 5)


def test_the_mlp_is_built_from_the_names_that_an_earlier_release_stored():
    spec = {"class_path": "heldout.models.mlp.MLP", "init_args": {"pace": 0.5}}
    net = classes.build("model", spec, MLP, {"input_shape": (5,), "outputs": 1, "ramps": (1, 4)})
    assert (net.shortcut.in_features, net.layers[-1].lr_multiplier) == (2, 0.5)


def test_the_mlps_dropout_keeps_the_mean_and_is_off_in_eval_mode():
    torch.manual_seed(0)
    dropout, h = FastDropout(0.25), torch.full((40_000,), 3.0)
    assert dropout(h).unique().tolist() == [0, 4]
    assert dropout(h).mean() == pytest.approx(3, abs=0.05)
    assert torch.equal(dropout.eval()(h), h)


def test_the_table_recipe_matches_boosted_trees_among_useless_columns():
    x, y = make_friedman1(800, 25, noise=1, random_state=0)
    data = prepared(pd.DataFrame(x).add_prefix("x").assign(y=y))
    train, val = data.index("train"), data.index("val")
    trees = HistGradientBoostingRegressor().fit(x[train], y[train]).score(x[val], y[val])
    run = trained("table", {"data.source": "data.csv", "data.target": "y"})
    assert run.summary["val"]["r2"] > trees - 0.01


def predicted(frame, new, keys):
    """The summary of a run on `frame`, and its predictions for `new`."""
    frame.to_csv("data.csv", index=False)
    run = trained("table", {"data.source": "data.csv", "data.target": "y", **keys})
    return run.summary, heldout.predict(run, new)


@pytest.mark.filterwarnings("ignore::heldout_callbacks.GuardWarning")
@pytest.mark.parametrize(("depth", "tolerance"), [(0, 0.03), (2, 0.15)])
def test_a_trend_goes_on_and_wild_cells_do_no_harm(depth, tolerance):
    random = np.random.default_rng(0)
    area = random.uniform(40, 160, 400)
    frame = pd.DataFrame({"area": area, "y": 50 + 3 * area + random.normal(0, 10, 400)})
    frame.loc[:2, "area"] = [99_999, 12_000, -5000]
    new = {"area": [100, 200, 250, 400, 1e7]}
    _, result = predicted(frame, new, BRIEF | {"model.depth": depth})
    *found, wild = result["prediction"].to_pylist()
    assert found == pytest.approx([350, 650, 800, 1250], rel=tolerance)
    assert 200 < wild < 500


def test_a_trend_over_time_is_forecast():
    day = np.arange(830)
    sales = 100 + 0.3 * day + np.random.default_rng(0).normal(0, 4, 830)
    frame = pd.DataFrame({"day": pd.Timestamp("2022") + pd.to_timedelta(day, "D"), "y": sales})
    summary, result = predicted(
        frame[:730], frame[730:], {"data.time": "day", "trainer.max_epochs": 15}
    )
    assert summary["val"]["r2"] > 0.75
    assert np.mean(result["prediction"]) == pytest.approx(sales[730:].mean(), rel=0.02)


@pytest.mark.parametrize("depth", [0, 2])
def test_rare_positives_are_learnt_as_well_as_by_logistic_regression(depth):
    random = np.random.default_rng(0)
    x = random.normal(size=(25_000, 8))
    y = random.random(25_000) < 1 / (1 + np.exp(4.5 - 0.6 * x[:, 0] + 0.5 * x[:, 1]))
    frame = pd.DataFrame(x).add_prefix("x").assign(y=y * 1)
    found = predicted(frame[:5000], frame[5000:], {"model.depth": depth})[1]["p(1)"].to_numpy()
    reference = LogisticRegression().fit(x[:3500], y[:3500]).decision_function(x[5000:])
    assert found.mean() == pytest.approx(y.mean(), rel=0.3)
    assert roc_auc_score(y[5000:], found) > roc_auc_score(y[5000:], reference) - 0.01


def test_the_words_of_sentences_are_used():
    random = np.random.default_rng(0)
    words = random.choice([f"w{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"], (400, 6))
    frame = pd.DataFrame({"note": map(" ".join, words), "y": (words == "wa").any(1)})
    _, result = predicted(frame, {"note": ["wb WA wc, new wd", "wb wc wd we"]}, BRIEF)
    assert result["prediction"].to_pylist() == ["True", "False"]
