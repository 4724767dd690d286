"""The reference model, and what refitting it finds before training, whatever columns are called."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import heldout
from heldout import UserError
from heldout.probes.numbering import could_be_ids
from heldout.probes.reference_model import THOROUGH_ROUNDS, ReferenceModel, cross_predict, folds
from tests.analysis.test_audit import ROWS, before_training, grave, keys_of, patients, table


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def r2(predicted, y):
    return 1 - np.square(predicted - y).mean() / y.var()


def found(frame, project, check, **keys):
    (finding,) = (f for f in before_training(frame, project, **keys) if f.check == check)
    return finding


def test_the_linear_model_finds_a_faint_signal_in_nearly_collinear_columns(rng):
    baseline, y = rng.normal(size=(2, 200))
    peak = np.exp(-(np.linspace(-3, 3, 100) ** 2))
    spectra = baseline[:, None] + 0.01 * y[:, None] * peak + rng.normal(0, 0.002, (200, 100))
    assert r2(cross_predict(spectra, y, np.arange(200)), y) > 0.95


def test_the_trees_learn_what_the_linear_model_cannot_and_leave_noise_alone(rng):
    x, noise = rng.normal(size=(1000, 4)), rng.normal(size=1000)
    y = x[:, 0] * x[:, 1]
    model = ReferenceModel(rounds=THOROUGH_ROUNDS).fit(x[:700], y[:700])
    assert (
        r2(model.predict(x[700:]), y[700:]) > 0.8 > 0.1 > r2(model.predict_linear(x[700:]), y[700:])
    )
    assert set(np.argsort(model.reliance(x))[-2:]) == {0, 1}
    assert abs(r2(cross_predict(x, noise, np.arange(1000)), noise)) < 0.07


def test_neither_choosing_among_many_columns_nor_encoding_many_values_sees_the_held_out_rows(rng):
    y, groups = rng.normal(size=120), np.arange(120)
    assert r2(cross_predict(rng.normal(size=(120, 3000)), y, groups), y) < 0.1
    codes = rng.integers(80, size=(120, 1)).astype(float)
    assert r2(cross_predict(codes, y, groups, np.ones(1, bool)), y) < 0.1


def test_missing_constant_and_huge_values_give_finite_predictions(rng):
    x = np.column_stack([rng.normal(size=90), np.full(90, np.nan), np.ones(90), rng.random(90)])
    y = np.eye(3)[np.digitize(x[:, 0], [-0.5, 0.5])]
    x[::9, 0], x[5, 3] = np.nan, 1e300
    predicted = cross_predict(x, y, np.arange(90))
    assert np.isfinite(predicted).all() and (predicted.argmax(1) == y.argmax(1)).mean() > 0.7
    assert np.allclose(ReferenceModel().fit(x[:, 1:3], y).predict(x[:1, 1:3]), y.mean(0))


@given(st.lists(st.integers(0, 12), min_size=1))
def test_folds_cover_each_row_once_and_keep_groups_whole(groups):
    groups = np.array(groups)
    masks = folds(groups)
    assert (np.sum(masks, axis=0) == 1).all()
    assert not any(np.intersect1d(groups[mask], groups[~mask]).size for mask in masks)


def test_every_table_is_told_what_its_score_rests_on(rng, project):
    frame = pd.DataFrame(rng.normal(size=(ROWS, 14))).add_prefix("x")
    frame["y"] = frame.sum(axis=1) + rng.normal(size=ROWS)
    finding = found(frame, project, "strongest-columns")
    assert re.search(
        r"R² 0\.9\d+ with all the inputs, and 0\.[56]\d+ without.*'\.$", finding.message
    )
    noise = found(frame.assign(y=rng.normal(size=ROWS)), project, "strongest-columns")
    assert "not clearly better than guessing" in noise.message


def test_columns_that_carry_the_score_are_asked_about_until_they_are_known(rng, project):
    frame = table(rng).assign(size=lambda t: t.a + rng.normal(0, 0.05, ROWS))
    frame["y"] = frame.a + frame.b / 3 + rng.normal(size=ROWS)
    question = found(frame, project, "target-in-inputs")
    assert question.severity == "note" and question.message.endswith("a prediction is made?")
    assert question.fix.split("--data.known=")[1] in ("a,size", "size,a")  # a twin is named too
    checks = [each.check for each in before_training(frame, project, known="A,size")]
    assert checks == ["strongest-columns"]
    with pytest.raises(UserError, match="sise"):
        before_training(frame, project, known="sise")


@pytest.mark.parametrize("wrong", [0.01, 0.04, 0.06])
def test_a_near_copy_of_the_target_is_a_warning(wrong, rng, project):
    frame = table(rng).assign(y=lambda t: (t.a + 2 * rng.normal(size=ROWS) > 0) * 1)
    frame["ever"] = frame.y ^ (rng.random(ROWS) < wrong)
    assert grave(before_training(frame, project)) == {"target-in-inputs:ever": "warning"}


def test_a_column_is_not_the_target_because_copies_of_a_row_share_both(rng, project):
    frame = table(rng, 100).eval("y = a + b / 2 + c / 2")
    assert "error" not in grave(before_training(pd.concat([frame] * 6), project)).values()


def test_a_warning_of_a_leak_is_not_followed_by_final(rng, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr("heldout.reports.run.plot", lambda draw: "")
    frame = table(rng, 300).assign(ever=lambda t: t.y + rng.normal(0, 0.2, 300))
    keys = {**keys_of(frame), "trainer.max_epochs": 2}
    heldout.train("table", **keys)
    assert "Next: heldout diagnose" in capsys.readouterr().out
    heldout.train("table", **keys, **{"data.known": "ever"})
    assert "Next: heldout final" in capsys.readouterr().out


def speakers(rng):
    """Each of 15 says each of 8 vowels five times, so no speaker says anything of the target."""
    speaker, vowel = np.repeat(np.indices((15, 8)).reshape(2, -1), 5, axis=1)
    x = rng.normal(size=(8, 6))[vowel] + rng.normal(size=(15, 8, 6))[speaker, vowel]
    frame = pd.DataFrame(x + rng.normal(0, 0.1, x.shape)).add_prefix("x")
    return frame.assign(v=[f"n{n}" for n in speaker], y=[f"v{n}" for n in vowel])


def pupils(rng, number):
    """Three tests of each of eight children in each of 30 schools."""
    school, child = np.repeat(np.indices((30, 8)).reshape(2, -1), 3, axis=1)
    frame = table(rng, len(school)).assign(u=school, v=number(school, child))
    return frame.assign(
        y=frame.a + rng.normal(size=(30, 8))[school, child] + rng.normal(size=30)[school]
    )


@pytest.mark.parametrize(
    ("make", "column"),
    [
        (lambda r: speakers(r).sample(frac=1, random_state=0), "v"),
        (lambda r: pupils(r, lambda s, c: [f"c{n}" for n in 8 * s + c]), "v"),
        (lambda r: pupils(r, lambda s, c: c + 1), "u"),
    ],
    ids=["speakers", "children", "children numbered within their school"],
)
def test_groups_are_found_by_splitting_on_them(make, column, rng, project):
    frame = make(rng)
    assert grave(before_training(frame, project)) == {f"groups-across-splits:{column}": "warning"}
    assert grave(before_training(frame, project, group="u" if "u" in frame else "v")) == {}


def test_groups_are_found_in_the_start_of_an_id(rng, project):
    frame = patients(rng, 40, 10).drop(columns="person")
    frame["sample"] = [f"{300 + n // 10}_{n % 10 + 1}" for n in range(len(frame))]
    finding = found(frame, project, "groups-across-splits")
    assert finding.severity == "warning" and "('300' in '300_1')" in finding.message


@pytest.mark.parametrize(
    "amounts",
    [
        lambda r: r.uniform(10, 900, 100).round(2),
        lambda r: r.lognormal(10, 0.5, 100).round(),
        lambda r: r.normal(50_000, 9_000, 100).round(),
        lambda r: 500.0 * r.integers(2, 400, 100),
    ],
    ids=["cents", "skewed", "bell-shaped", "rounded"],
)
def test_an_amount_is_never_advised_as_a_group(amounts, rng, project):
    frame = patients(rng).assign(paid=amounts(rng).repeat(6))
    assert not could_be_ids(frame.paid.to_numpy())
    assert grave(before_training(frame, project)) == {"groups-across-splits:person": "error"}


def test_numbers_that_were_given_out_as_ids_are_tried(rng):
    shuffled = rng.permutation(np.repeat(rng.choice(10**5, 100), 6))
    in_order, long = np.sort(rng.lognormal(8, 1, 100).round()), rng.normal(2.8e8, 1e7, 100).round()
    assert could_be_ids(shuffled) and could_be_ids(in_order.repeat(6)) and could_be_ids(long)


@pytest.mark.parametrize("shuffled", [False, True])
def test_time_is_found_by_splitting_on_it(shuffled, rng, project):
    frame = table(rng).assign(v=1 + np.arange(ROWS) // 15)
    frame["y"] = frame.a + 3 * np.sin(frame.v / 4) + rng.normal(0, 0.3, ROWS)
    frame = frame.sample(frac=1, random_state=0) if shuffled else frame
    assert grave(before_training(frame, project)) == {"undeclared-time:v": "warning"}
    assert grave(before_training(frame, project, time="v")) == {}


def test_too_few_rows_are_said_to_be_unchecked(rng, project):
    assert "not-probed" in [each.check for each in before_training(table(rng, 30), project)]
