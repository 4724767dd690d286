"""Test rows stay test rows, and the ledger's ids stay theirs, whatever is done to the file."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks.edits import EDITS
from heldout.config.data import DataSettings
from heldout.data.loading import load_new
from heldout.data.prepare import DataCache, prepare
from heldout.data.split import lineage
from heldout.data.split.hashing import mix
from heldout.errors import UserError
from heldout_callbacks.fingerprints import Sketch
from tests.data.tables import checks, prepared

KINDS = ["random", "group", "time", "split", "files"]


def people(rows=400, seed=0):
    """Fresh rows have the same row numbers, days and households as any others."""
    random, number = np.random.default_rng(seed), np.arange(rows)
    age = random.integers(18, 90, rows)
    frame = pd.DataFrame(
        {
            "number": number,
            "age": age,
            "income": np.where(random.random(rows) < 0.1, np.nan, random.lognormal(10, 1, rows)),
            "height": random.normal(1.7, 0.1, rows),
            "weight": random.normal(70, 9, rows) + age / 9,
            "score": random.random(rows),
            "job": random.choice(["clerk", "cook", "nurse", "none"], rows),
            "town": random.choice(["Oslo", "Lima", "Pune"], rows),
            "household": number // 4,
            "day": number // 2,
            "part": np.array(["train"] * 7 + ["val", "test", "test"])[number % 10],
            "y": np.where(age + random.normal(0, 20, rows) > 60, "yes", "no"),
        }
    )
    return frame.set_axis(number + 10**6 * seed)


def split(frame, name="data", kind="random", suffix="", **keys):
    """The prepared data, and for each split the frame's index of its rows."""
    roles = {"group": "household", "time": "day", "split": "part"}
    keys = {"target": f"y{suffix}"} | ({kind: roles[kind] + suffix} if kind in roles else {}) | keys
    is_test = frame.get(f"part{suffix}") == "test"
    frame = frame if kind == "split" else frame.drop(columns=f"part{suffix}", errors="ignore")
    parts = {"train": frame[~is_test], "test": frame[is_test]} if kind == "files" else {"": frame}
    for part, rows in parts.items():
        rows.to_csv(f"{name}{part}.csv", index=False)
    source = {part: f"{name}{part}.csv" for part in parts}
    data = prepare(DataSettings(source.get("", source), **keys), Path.cwd())
    index = pd.concat(parts.values()).index
    return data, {each: set(index[data.index(each)]) for each in ("train", "val", "test")}


def same_to_ledger(first, second):
    ours, theirs = (Sketch().add(mix(data.row_ids("test"))) for data in (first, second))
    return ours.is_same_set(theirs)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=4, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 2**32))
def test_any_sequence_of_edits_keeps_the_test_rows_and_their_ids(kind, seed):
    shutil.rmtree("splits", ignore_errors=True)
    frame, random = people(), np.random.default_rng(seed)
    first, before = split(frame, kind=kind)
    roles = frame[["household", "day", "part", "y"]]
    rest = frame.drop(columns=list(roles))
    for name in random.choice(["data", "clean"], 2):
        for edit in random.choice(EDITS, 3):
            rest = edit(rest, random)
        suffix = random.choice(["", "_2"])
        edited = rest.join(roles.assign(day=roles.day * random.choice([1, 24])).add_suffix(suffix))
        second, after = split(edited, name, kind, suffix)
        assert after["test"] == before["test"] & set(edited.index)
        assert after["train"] <= before["train"]
        assert set(second.row_ids("test")) <= set(first.row_ids("test"))
        assert "new-test-set" not in checks(second)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["data", "other"])
def test_other_rows_with_the_same_columns_are_a_new_test_set(kind, name):
    first, second = split(people(), kind=kind)[0], split(people(seed=1), name, kind)[0]
    assert not set(first.row_ids("test")) & set(second.row_ids("test"))
    assert "new-test-set" in checks(second)


def test_fresh_rows_sorted_by_class_are_not_taken_for_the_same():
    def blobs(seed):
        y = np.arange(400) // 20
        centres = np.random.default_rng(0).normal(size=(20, 6))[y]
        noise = np.random.default_rng(seed).normal(scale=0.05, size=centres.shape)
        return (
            pd.DataFrame(centres + noise)
            .add_prefix("x")
            .assign(y=y.astype(str).astype(object) + "th")
        )

    assert not same_to_ledger(split(blobs(1))[0], split(blobs(2), "other")[0])


def test_merged_and_edited_files_keep_the_test_rows_of_each():
    tests = split(people(), "a")[1]["test"] | split(people(seed=1), "b")[1]["test"]
    merged = pd.concat([people(), people(seed=1), people(100, seed=2)]).sample(
        frac=1, random_state=0
    )
    after = split(merged.drop(columns=["number", "score"]).round(2))[1]
    assert tests == after["test"] - set(people(100, seed=2).index)


def test_a_source_that_loses_its_own_split_keeps_its_test_rows():
    before = split(people(), kind="files")[1]
    assert split(people().round(3), "merged")[1]["test"] == before["test"]


def test_rows_that_an_edit_makes_equal_are_all_test_rows_if_one_was():
    frame = people()
    frame = pd.concat([frame, frame[:30].assign(score=frame.score + 1).set_axis(range(400, 430))])
    before = split(frame)[1]
    after = split(frame.drop(columns="score").sample(frac=1, random_state=0))[1]
    assert before["test"] <= after["test"]


def test_related_data_whose_rows_cannot_be_matched_is_refused():
    frame = people()
    split(frame)
    recorded = set(Path("splits").iterdir())
    mixed = frame[["age", "height", "weight", "score"]] @ np.random.default_rng(0).normal(
        size=(4, 4)
    )
    with pytest.raises(UserError, match="its rows cannot be matched"):
        split(mixed.add_prefix("pc").assign(y=frame.y).sample(frac=1, random_state=0), "components")
    assert set(Path("splits").iterdir()) == recorded


def patients(rows=900, seed=0):
    """So few columns and values that many rows have a near twin."""
    random = np.random.default_rng(seed)
    age, days = random.integers(20, 80, rows), random.exponential(900, rows).round()
    columns = {"age": age, "days": days, "sex": random.integers(1, 3, rows)}
    return pd.DataFrame(columns).assign(y=np.where(days > random.random(rows) * 2000, "yes", "no"))


@pytest.mark.parametrize("rule", ["age > 40", "days < 1000", "sex == 2"])
def test_a_narrow_table_is_known_after_a_filter_and_new_units_at_once(rule):
    frame = patients().drop_duplicates()
    before = split(frame)[1]
    kept = frame.query(rule).sample(frac=1, random_state=0)
    after = split(kept.assign(age=kept.age * 12, days=kept.days / 365.25), "years")[1]
    assert after == {name: rows & set(kept.index) for name, rows in before.items()}


def test_a_rewritten_table_too_narrow_to_match_is_refused_and_fresh_rows_are_not():
    frame = patients().drop(columns="days")
    split(frame)
    some = frame.sample(frac=0.6, random_state=0)
    with pytest.raises(UserError, match="its rows cannot be matched"):
        split(some.assign(age=some.age / 7.3), "rescaled")
    assert "new-test-set" in checks(split(patients(500, seed=1), "fresh")[0])


def test_an_id_carries_rows_through_a_change_of_every_feature():
    before = split(people(), id="number")[1]
    edited = people(seed=1).set_axis(range(400)).assign(y=people().y).sample(frac=1, random_state=0)
    assert split(edited, id="number")[1] == before


def test_a_record_holds_no_cell():
    frame = people()
    split(frame, kind="time")
    (path,) = Path("splits").iterdir()
    stored = pd.read_parquet(path)
    assert all(kind.kind in "iu" for kind in stored.dtypes)
    assert not any(set(stored[name]) == set(frame.age) for name in stored)
    assert not any(
        word.encode() in path.read_bytes() for word in {*frame.job, *frame.town} - {"none"}
    )


def test_a_new_test_set_is_announced_once_and_only_if_the_ledger_agrees():
    split(people())
    cache, keys = DataCache(), DataSettings("data.csv", target="y", group="household")
    news = [checks(prepare(keys, Path.cwd(), cache=each)) for each in (cache, cache, None)]
    assert ["new-test-set" in each for each in news] == [True, False, False]
    assert "new-test-set" not in checks(prepared(None, val_share=0.25, test_share=0.2))


def test_weights_are_refused_if_any_ancestor_trained_on_rows_now_held_out():
    frame = people()
    first = split(frame)[0].record
    unrelated = split(people(seed=1), "other")[0].record
    assert not lineage.inherited_leaks([first, unrelated], split(frame.round(2))[0].record, "run")
    second_target = split(frame.round(2), target="town")[0].record
    assert not lineage.inherited_leaks([unrelated], second_target, "run")
    (finding,) = lineage.inherited_leaks([first, unrelated], second_target, "run")
    count = ((first.splits == 0) & (second_target.splits > 0)).sum()
    assert f"trained on {count} rows" in finding.message


@pytest.mark.parametrize("old", [3, 100])
def test_a_run_knows_its_rows_among_new_ones_without_labels(old):
    data, rows = split(people())
    new = pd.concat([people()[:old], people(500, seed=1)]).drop(columns="y")
    new = new.assign(height=new.height * (100 if old > 3 else 1)).sample(frac=1, random_state=0)
    loaded, _ = load_new(new.reset_index(drop=True), "table", data.fitted["columns"])
    lineage.write(Path("run"), [data.record])
    seen = lineage.seen_by(lineage.read(Path("run")), loaded, "table")
    assert {name: set(new.index[seen == name]) for name in rows} == {
        name: each & set(range(old)) for name, each in rows.items()
    }
