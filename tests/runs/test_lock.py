"""The lock from end to end, in the projects that earlier releases began: see tests/stored."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from lightning.pytorch import Callback
from PIL import Image

import heldout
from heldout.config.data import DataSettings
from heldout.data.prepare import prepare
from heldout.errors import UserError
from heldout.runs import refit
from heldout.runs.store.folder import Run
from heldout_callbacks import GuardError
from tests.stored.projects import enter


def train(recipe, source, start=None, **keys):
    keys = {f"data.{key}": value for key, value in keys.items()} | {"data.source": source}
    start = {"init_from": str(start)} if start else {}
    return heldout.train(recipe, trainer={"max_epochs": 1}, model={"width": 12}, **keys, **start)


def split(source, **keys):
    return prepare(DataSettings(source, **keys), Path.cwd())


@pytest.mark.parametrize("version", [1, 2])
def test_a_cleaned_copy_keeps_its_test_rows_and_its_look(version, monkeypatch):
    enter(version, monkeypatch, "churn")
    frame = pd.read_csv("customers.csv").drop(columns=["number", "price"])
    frame.assign(age=frame.age * 12).round(1).rename(columns=str.upper).to_csv("clean.csv")
    run = train("table", "clean.csv", target="churn")
    assert run.splits["split"].equals(Run.open("runs/churn").splits["split"])
    with pytest.raises(GuardError, match="test-set-reused"):
        heldout.final(run)


def test_a_file_that_was_edited_before_it_was_recorded_anew_is_refused(monkeypatch):
    enter(1, monkeypatch)
    pd.read_csv("customers.csv").round(1).to_csv("customers.csv", index=False)
    with pytest.raises(UserError, match="an earlier release recorded them"):
        train("table", "customers.csv", target="churn", drop="price")


def test_enlarged_pictures_in_a_listing_keep_their_look(monkeypatch):
    enter(1, monkeypatch, "pictures")
    paths = sorted(Path("pictures").glob("*/*.png"))
    for path in paths:
        Image.open(path).resize((16, 16)).save(f"{path.stem}.jpg", quality=95)
    listed = {"file": [f"{p.stem}.jpg" for p in paths], "label": [p.parent.name for p in paths]}
    pd.DataFrame(listed)[::-1].to_csv("labels.csv", index=False)
    run = train("images", "labels.csv")
    assert run.splits["split"][::-1].equals(Run.open("runs/pictures").splits["split"])
    with pytest.raises(GuardError, match="test-set-reused"):
        heldout.final(run)


def test_weights_carry_their_rows_through_a_chain_of_runs(monkeypatch):
    enter(1, monkeypatch, "churn")
    frame = pd.read_csv("customers.csv").round(2)
    frame.assign(other=frame.number % 2).to_csv("again.csv", index=False)
    # Its numbers spread three times as wide, as rescaled ones would, but its other cells are new.
    between = train("table", "new.csv", target="churn", drop="price", start="runs/churn")
    shutil.rmtree("runs/churn")
    with pytest.raises(GuardError, match="init-from-leak"):
        train("table", "again.csv", target="other", drop="churn,price", start=between)


def test_old_records_and_row_hashes_leave_what_is_committed_and_that_is_said_once(monkeypatch):
    enter(2, monkeypatch)
    first, second = (split("customers.csv", target="churn", drop=["price"]) for _ in range(2))
    (note,) = [each for each in first.findings if each not in second.findings]
    assert "Earlier commits still hold the old records" in note.message
    records = [json.loads(path.read_text()) for path in Path("splits").iterdir()]
    assert [record["format"] for record in records] == [3] * 7
    assert "smallest" not in Path("test-ledger.jsonl").read_text()


def test_a_file_that_changed_before_the_upgrade_is_matched_or_gets_a_question(monkeypatch):
    enter(2, monkeypatch, "churn")
    frame = pd.read_csv("customers.csv", dtype={"plan": str}).assign(
        then=Run.open("runs/churn").splits["split"].to_pylist()
    )
    shuffled = frame.sample(250, random_state=0)
    rescaled = shuffled[["age", "spend", "price"]] * 1.37
    rescaled.assign(churn=shuffled.churn).to_csv("customers.csv", index=False)
    with pytest.raises(UserError, match="cannot be matched"):
        split("customers.csv", target="churn")
    shuffled.drop(columns=["then", "day"]).to_csv("customers.csv", index=False)
    assert split("customers.csv", target="churn").splits["split"].to_pylist() == list(shuffled.then)


def test_a_stored_run_knows_its_rows_after_its_data_has_gone(monkeypatch):
    enter(2, monkeypatch, "churn")
    own, new = (pd.read_csv(file, dtype=str) for file in ("customers.csv", "new.csv"))
    pd.concat([own, new]).to_csv("grown.csv", index=False)
    Path("customers.csv").unlink()
    assert heldout.evaluate("runs/churn", "grown.csv").rows == len(new)


def test_final_mentions_test_rows_that_evaluate_has_scored(monkeypatch):
    enter(2, monkeypatch, "sales")
    old = pd.read_csv("sales.csv", dtype=str)
    days = pd.date_range("2025-01-01", periods=60).strftime("%Y-%m-%d")
    pd.concat([old, old[:60].assign(day=days)]).to_csv("grown.csv", index=False)
    assert heldout.evaluate("runs/sales", "grown.csv").rows == 60
    run = train("table", "grown.csv", target="price", drop="churn", time="day")
    findings = {each["check"]: each["message"] for each in heldout.final(run).summary["findings"]}
    assert "has scored 54 of these 54 test rows" in findings["test-rows-evaluated"]


def test_a_refit_ignores_added_rows_refuses_changed_ones_and_is_evaluated_after_a_stop(monkeypatch):
    enter(2, monkeypatch, "churn")
    frame, new = (pd.read_csv(file, dtype=str) for file in ("customers.csv", "new.csv"))
    pd.concat([frame, new]).to_csv("customers.csv", index=False)

    def stop_at_once(*arguments, **options):
        return train_run(*arguments, **options, callbacks=[Stop()])

    train_run = refit.train
    with monkeypatch.context() as patch, pytest.raises(OSError, match="stopped"):
        patch.setattr(refit, "train", stop_at_once)
        heldout.refit("runs/churn", "runs/again")
    rows = heldout.resume("runs/again").summary["rows"]
    assert rows == {"train": 255, "val": 0, "test": 45, "unused": len(new)}
    assert heldout.evaluate("runs/again", "new.csv").rows == len(new)

    frame.assign(churn=frame.churn[::-1].to_numpy()).to_csv("customers.csv", index=False)
    with pytest.raises(UserError, match="the data has changed since this run"):
        heldout.refit("runs/churn")


class Stop(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch:
            raise OSError("stopped")


def test_digits_can_be_a_table_and_then_images():
    split("digits")
    findings = split("digits", modality="images").findings
    assert [each.severity for each in findings if "test" in each.check] == ["note"]
