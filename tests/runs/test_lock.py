"""The lock from end to end, in a project that release 0.1.0 began: see stored/make_version_1.py."""

import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import heldout
from heldout.errors import UserError
from heldout.runs.store.folder import Run
from heldout_callbacks import GuardError


@pytest.fixture(autouse=True)
def stored(project, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "stored/version_1.tar.xz") as archive:
        archive.extractall(project, filter="data")
    monkeypatch.chdir(project / "project")
    monkeypatch.delenv("HELDOUT_LEDGER")


def train(recipe, source, start=None, **keys):
    keys = {f"data.{key}": value for key, value in keys.items()} | {"data.source": source}
    start = {"init_from": str(start), "model.width": 12} if start else {}
    return heldout.train(recipe, trainer={"max_epochs": 1}, **keys, **start)


def test_a_cleaned_copy_keeps_its_test_rows_and_its_look():
    frame = pd.read_csv("customers.csv").drop(columns=["number", "price"])
    frame.assign(age=frame.age * 12).round(1).rename(columns=str.upper).to_csv("clean.csv")
    run = train("table", "clean.csv", target="churn")
    assert run.splits["split"].equals(Run.open("runs/churn").splits["split"])
    with pytest.raises(GuardError, match="test-set-reused"):
        heldout.final(run)


def test_a_file_that_was_edited_before_it_was_recorded_anew_is_refused():
    pd.read_csv("customers.csv").round(1).to_csv("customers.csv", index=False)
    with pytest.raises(UserError, match="an earlier release recorded them"):
        train("table", "customers.csv", target="churn", drop="price")


def test_enlarged_pictures_in_a_listing_keep_their_look():
    paths = sorted(Path("pictures").glob("*/*.png"))
    for path in paths:
        Image.open(path).resize((16, 16)).save(f"{path.stem}.jpg", quality=95)
    listed = {"file": [f"{p.stem}.jpg" for p in paths], "label": [p.parent.name for p in paths]}
    pd.DataFrame(listed)[::-1].to_csv("labels.csv", index=False)
    run = train("images", "labels.csv")
    assert run.splits["split"][::-1].equals(Run.open("runs/pictures").splits["split"])
    with pytest.raises(GuardError, match="test-set-reused"):
        heldout.final(run)


def test_weights_carry_their_rows_through_a_chain_of_runs():
    frame = pd.read_csv("customers.csv").round(2)
    frame.assign(other=frame.number % 2).to_csv("again.csv", index=False)
    between = train("table", "new.csv", target="churn", drop="price", start="runs/churn")
    shutil.rmtree("runs/churn")
    with pytest.raises(GuardError, match="init-from-leak"):
        train("table", "again.csv", target="other", drop="churn,price", start=between)
