"""A useless model never ends with "No findings", and no key is accepted and ignored."""

import numpy as np
import pandas as pd
import pytest

import heldout
from heldout import UserError
from tests.runs.samples import KEYS, OWN, fit, fit_own, write_table


def checks(run, severity="warning"):
    found = run.summary["findings"]
    return {f["check"] for f in found if (f["kind"], f["severity"]) == ("training", severity)}


@pytest.mark.parametrize("labels", [("no", "yes"), ("a", "b", "c"), None])
def test_noise_is_no_better_than_trivial_and_a_signal_is(labels, capsys):
    table = pd.read_csv(write_table(labels=labels))
    assert checks(fit("signal")) == set()
    table.assign(y=np.random.default_rng(1).permutation(table["y"])).to_csv(
        "noise.csv", index=False
    )
    run = heldout.train("table", **KEYS | {"data.source": "noise.csv"})
    assert "no-better-than-trivial" in checks(run)
    assert run.summary["next"].startswith("heldout diagnose")
    assert "heldout final" not in capsys.readouterr().out


def test_labels_that_mean_the_opposite_in_validation_are_below_chance():
    table = pd.read_csv(write_table())
    table["part"] = np.resize(["train", "train", "val", "test"], len(table))
    table["y"] = (table["y"] == "yes") ^ (table["part"] == "val")
    table.to_csv("rows.csv", index=False)
    assert "below-chance" in checks(fit("run", {"data.split": "part"}))


def test_one_class_for_every_row_is_named():
    assert "one-class-predicted" in checks(fit("run", {"threshold": 0.999, "optimizer.lr": 1e-3}))


def test_training_that_harms_its_starting_weights_is_named():
    fit("first")
    harmful = {"optimizer.weight_decay": 30, "optimizer.schedule": "constant"}
    assert "worse-than-start" in checks(fit("second", {"init_from": "first", **harmful}))


def test_a_run_that_is_cut_short_is_still_improving():
    assert "still-improving" in checks(fit("short", {"trainer.max_epochs": 2}), "note")
    assert "still-improving" not in checks(fit("long", {"trainer.max_epochs": 30}), "note")


def test_an_own_module_is_set_against_its_untrained_self():
    own = {"module": "tests.runs.edits.Classifier", "datamodule": f"{OWN}.Labelled"}
    assert checks(fit_own("learns", own)) == set()
    assert "no-better-than-trivial" in checks(fit_own("stuck", own | {"module.lr": 0.0}))


@pytest.mark.parametrize(
    ("train", "key", "value"),
    [
        (fit, "data.pretrained", "bert"),
        (fit, "data.flip", True),
        (fit_own, "optimizer.lr", 0.1),
        (fit_own, "model.width", 4),
        (fit_own, "data.batch_size", 7),
    ],
)
def test_a_key_without_effect_is_refused_by_name(train, key, value):
    with pytest.raises(UserError, match=f"{key} has no effect"):
        train("run", {key: value})


def test_a_smoke_test_gets_a_note():
    run = fit("run", {"trainer.limit_train_batches": 1, "optimizer.lr": 1e-5})
    assert checks(run) == set()
    assert checks(run, "note") & {"no-better-than-trivial", "below-chance"}
