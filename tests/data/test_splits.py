import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.config.data import DataSettings
from heldout.data.prepare import DataCache, prepare
from heldout.data.split import partition
from heldout.data.split.hashing import hash_rows, mix
from heldout.errors import UserError
from tests.data.tables import SIDES, checks, prepared, sides, visits

FRACTIONS = [0.7, 0.15, 0.15]
SCHEMES = {
    "random": {},
    "id": {"id": "serial"},
    "group": {"group": "patient"},
    "time": {"time": "day"},
    "both": {"group": "patient", "time": "day"},
}
each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)


def forget_splits():
    shutil.rmtree("splits")
    shutil.rmtree(".heldout")


def disjoint(sets):
    return all(not a & b for a, b in itertools.combinations(sets.values(), 2))


def labelled_groups(most_groups):
    pairs = st.lists(st.tuples(st.integers(0, most_groups), st.integers(0, 4)), max_size=200)
    return pairs.map(lambda rows: np.array([(0, 0), (1, 0), (2, 1), *rows]).T)


@given(labelled_groups(40), st.randoms())
def test_groups_stay_whole_no_part_is_empty_and_order_does_not_matter(columns, random):
    groups, strata = mix(columns[0]), columns[1]
    parts = partition.at_random(groups, strata, FRACTIONS)
    assert set(parts) == {0, 1, 2}
    assert len(set(zip(groups, parts, strict=True))) == len(set(groups))
    order = random.sample(range(len(groups)), len(groups))
    assert np.array_equal(
        partition.at_random(groups[order], strata[order], FRACTIONS), parts[order]
    )


@given(st.lists(st.integers(7, 200), min_size=1, max_size=8))
def test_each_class_is_divided_in_the_fractions_to_within_a_row(sizes):
    strata = np.repeat(np.arange(len(sizes)), sizes)
    parts = partition.at_random(mix(np.arange(len(strata))), strata, FRACTIONS)
    assert np.abs(pd.crosstab(strata, parts).to_numpy() - np.outer(sizes, FRACTIONS)).max() <= 1


@given(labelled_groups(100), st.floats(0.01, 1), st.floats(0.01, 1))
def test_fractions_are_nested_and_keep_groups_whole(columns, a, b):
    groups, strata = mix(columns[0]), columns[1]
    small, large = (partition.nested(groups, strata, share, 0) for share in sorted([a, b]))
    assert small.any()
    assert large[small].all()
    assert not set(groups[small]) & set(groups[~small])


@given(st.lists(st.integers(0, 30), max_size=100), st.integers(0, 3))
def test_later_parts_lie_more_than_the_gap_later(times, gap):
    times = np.array([0, 10, 20, *times], float)
    cuts = partition.time_cuts(times, FRACTIONS)
    assert set(partition.by_time(times, cuts, 0)) == {0, 1, 2}
    parts = partition.by_time(times, cuts, gap)
    for earlier, later in [(0, 1), (1, 2), (0, 2)]:
        assert (times[parts == later, None] - times[parts == earlier] > gap).all()


def test_hashes_are_those_that_existing_records_hold():
    table = pa.table({"a": [0.1, None], "B": ["x", "7"], "c": pa.array([1, 2], "timestamp[us]")})
    assert hash_rows(table, ["a", "B", "c"]).tolist() == [11144268925541720329, 8193075442160293571]


@each_scheme
def test_the_first_split_ignores_row_order_column_order_and_dropped_columns(scheme):
    frame = visits()
    expected = sides(prepared(frame, **scheme))
    forget_splits()
    shuffled = frame.sample(frac=1, random_state=0).iloc[:, ::-1]
    assert sides(prepared(shuffled, drop=["dose"], subgroups=["site"], **scheme)) == expected
    assert disjoint(expected)


def test_rewritten_row_numbers_do_not_hide_a_row():
    expected = sides(prepared(visits().to_csv()))
    result = prepared(visits().sample(frac=1, random_state=0, ignore_index=True).to_csv())
    assert (sides(result), checks(result)) == (expected, ["row-id"])


@pytest.mark.parametrize("scheme", [{}, {"id": "serial"}, {"group": "patient"}])
def test_recorded_rows_keep_their_split_as_the_data_grows(scheme):
    before = sides(prepared(visits(), **scheme))
    grown = prepared(pd.concat([visits(40, start=300), visits()]), **scheme)
    after = sides(grown)
    assert all(before[side] <= after[side] for side in SIDES)
    assert len(after["test"]) > len(before["test"])
    assert "new-test-set" not in checks(grown)


@each_scheme
def test_a_renamed_and_shortened_copy_keeps_the_splits(scheme):
    before = sides(prepared(visits(), **scheme))
    after = sides(prepared(visits()[::2], "copy.csv", **scheme))
    assert all(after[side] <= before[side] for side in SIDES)


def test_rows_that_leave_and_come_back_keep_their_split():
    before = sides(prepared(visits()))
    prepared(visits()[:100])
    prepared(pd.concat([visits()[:100], visits(200, start=300)]))
    after = sides(prepared(pd.concat([visits(), visits(200, start=300)])))
    assert all(before[side] <= after[side] for side in SIDES)


def test_a_new_column_or_new_labels_change_neither_the_split_nor_the_row_ids():
    before = prepared(visits())
    after = prepared(visits().assign(extra=np.arange(300) / 7, y=visits(seed=1).y))
    assert (sides(after), checks(after)) == (sides(before), [])
    assert np.array_equal(after.row_ids("test"), before.row_ids("test"))


def test_an_id_can_be_named_later_and_then_survives_edits():
    frame = visits()
    before = prepared(frame)
    prepared(frame, id="serial")
    after = prepared(frame.assign(dose=frame.dose * 2), id="serial")
    assert (sides(after), checks(after)) == (sides(before), [])
    assert np.array_equal(after.row_ids("test"), before.row_ids("test"))


def test_long_ids_are_told_apart_and_can_be_named_later():
    frame = visits().assign(number=np.arange(300) + 2**62)
    before = prepared(frame)
    after = prepared(frame, id="number")
    assert (sides(after), checks(after)) == (sides(before), [])
    assert len(set(after.group_ids("train"))) == len(after.index("train"))


def test_a_new_group_or_time_column_starts_a_new_test_set_and_says_so():
    first = prepared(visits())
    assert "data.group changed" in prepared(None, group="patient").findings[-1].message
    assert "data.time changed" in prepared(None, time="day").findings[-1].message
    assert sides(prepared(None)) == sides(first)


@pytest.mark.parametrize("scheme", [{"time": "day"}, {"time": "day", "group": "patient"}])
@pytest.mark.parametrize("added", [30, 300])
def test_the_cuts_in_time_move_forward_with_later_rows_and_never_back(scheme, added):
    before = sides(prepared(visits(), **scheme))
    frame = pd.concat([visits(), visits(added, start=300)])
    grown = prepared(frame, **scheme)
    after = sides(grown)
    assert len(after["train"]) == pytest.approx(0.7 * len(frame), abs=10)
    assert not before["train"] & (after["val"] | after["test"])
    assert not before["val"] & after["test"]
    (moved,) = [each for each in grown.findings if each.check == "time-split-moved"]
    assert f"{len(before['test'] & after['train'])} are now trained on" in moved.message
    # Earlier rows that arrive late would put the cuts back, if the shares alone decided.
    backfilled = pd.concat([visits(200, start=1000).assign(day=frame.day.min()), frame])
    assert sides(prepared(backfilled, **scheme))["test"] == after["test"]


def test_a_group_keeps_its_split_in_a_later_file_with_no_row_in_common():
    before = sides(prepared(visits(), group="patient"), "patient")
    later = pd.concat([visits(seed=1), visits(100, start=300)]).drop(columns="serial")
    renamed = later.rename(columns={"patient": "person"})
    after = sides(prepared(renamed, "later.csv", group="person"), "person")
    assert all(before[side] < after[side] for side in SIDES)


def test_groups_that_are_numbered_anew_are_known_by_their_rows():
    before = sides(prepared(visits(), group="patient"))
    renumbered = visits().assign(patient=visits().patient[::-1].to_numpy())
    assert sides(prepared(renumbered, group="patient")) == before


def test_a_blank_group_stops_the_run_unless_such_rows_stand_alone():
    frame = visits()
    frame.loc[7:40, "patient"] = None
    with pytest.raises(UserError, match=r"blank in 34 of 300 rows, the first being row 7 "):
        prepared(frame, group="patient")
    alone = prepared(None, group="patient", blank_groups="alone")
    assert all(None in patients for patients in sides(alone, "patient").values())


@pytest.mark.parametrize("share", [0.1, 0])
def test_a_smaller_test_share_warns_in_every_run(share):
    prepared(visits())
    for _ in range(2):
        (finding,) = [f for f in prepared(None, test_share=share).findings if f.severity != "note"]
        assert finding.check == "test-rows-changed"


def test_a_larger_test_share_keeps_the_test_rows():
    before = sides(prepared(visits()))
    raised = prepared(None, val_share=0.25, test_share=0.2)
    assert before["test"] < sides(raised)["test"]
    assert checks(raised) == ["test-rows-changed"]


def test_several_files_are_split_as_one_and_the_earlier_keeps_its_splits():
    before = sides(prepared(visits(), "may.csv", id="serial"))
    pd.concat([visits(100, seed=1), visits(100, start=300)]).to_csv("june.csv", index=False)
    both = prepare(DataSettings(["may.csv", "june.csv"], target="y", id="serial"), Path.cwd())
    assert disjoint(sides(both))
    assert all(before[side] <= sides(both)[side] for side in SIDES)


def test_groups_are_apart_balanced_by_label_and_never_features():
    frame = visits(1000)
    frame["y"] = np.where(frame.patient.astype(int) % 10 == 0, "yes", "no")
    result = prepared(frame, group="patient", id="serial")
    assert disjoint(sides(result, "patient"))
    assert [result.targets[result.index(side)].mean() for side in SIDES] == pytest.approx([0.1] * 3)
    assert result.rows.features == ["day", "weight", "dose", "site"]
    assert len(set(result.group_ids("val"))) == 30


def test_a_gap_in_days_is_left_before_each_cut():
    days = sides(prepared(visits(), time="day", gap="1w"), "day")
    assert (min(days["val"]) - max(days["train"])).days == 8
    assert (min(days["test"]) - max(days["val"])).days == 8
    with pytest.raises(UserError, match=r"Shorten data\.gap"):
        prepared(None, time="day", gap=90)


def test_by_both_parts_groups_and_times_even_if_every_group_spans_all_time():
    frame = visits(800).assign(patient=np.arange(800) % 20, day=np.arange(800) // 20)
    result = prepared(frame, group="patient", time="day")
    days = sides(result, "day")
    assert disjoint(sides(result, "patient"))
    assert max(days["train"]) < min(days["val"]) <= max(days["val"]) < min(days["test"])
    assert checks(result) == ["rows-left-out"]


@pytest.mark.parametrize("scheme", [{}, {"id": "serial"}, {"group": "patient"}])
def test_copies_stay_on_one_split_even_under_new_ids(scheme):
    frame = visits()
    copies = frame.assign(serial="copy of " + frame.serial)
    if "group" in scheme:
        copies["patient"] += "b"
    both = pd.concat([frame, copies])
    assert disjoint(sides(prepared(both, **scheme), "weight"))
    prepared(frame, "grown.csv", **scheme)
    assert disjoint(sides(prepared(both, "grown.csv", **scheme), "weight"))


def test_natural_repeats_are_split_like_any_rows():
    values = np.random.default_rng(0).integers(0, 2, (700, 4))
    frame = pd.DataFrame(values, columns=[*"abcy"])
    before = prepared(frame[:600])
    assert [len(before.index(side)) for side in SIDES] == pytest.approx([420, 90, 90], abs=2)
    after = prepared(frame)
    assert all(set(before.index(side)) <= set(after.index(side)) for side in SIDES)


def test_a_split_column_is_obeyed_and_is_no_feature():
    frame = visits().assign(part=["Train", "train", "valid", "test", ""] * 60)
    result = prepared(frame, split="part")
    assert result.splits["split"].to_pylist() == ["train", "train", "val", "test", "unused"] * 60
    assert "part" not in result.rows.features
    with pytest.raises(UserError, match="holds 'tset'"):
        prepared(frame.replace("test", "tset"), split="part")


@pytest.fixture(scope="module", params=SCHEMES.values(), ids=SCHEMES)
def held_back(request, tmp_path_factory):
    """A scheme, and a function that prepares one file under it with further keys."""
    root, cache = tmp_path_factory.mktemp("project"), DataCache()
    visits(600).to_csv(root / "data.csv", index=False)

    def prepared_with(**keys):
        settings = DataSettings(str(root / "data.csv"), target="y", **request.param, **keys)
        return prepare(settings, root, cache=cache)

    return request.param, prepared_with


def test_folds_leave_the_test_rows_alone_and_respect_the_scheme(held_back):
    scheme, prepared_with = held_back
    first = sides(prepared_with())
    scored = []
    for fold in range(3):
        result = prepared_with(folds=3, fold=fold)
        parts = (*SIDES, "reserved")
        rows = sides(result, "serial", parts)
        assert rows["test"] == first["test"]
        assert disjoint(sides(result, scheme.get("group", "serial"), parts))
        if "time" in scheme:
            days = sides(result, "day", parts)
            assert max(days["train"]) < min(days["val"]) <= max(days["val"]) < min(days["reserved"])
        scored += rows["reserved"]
    assert len(scored) == len(set(scored))
    assert "time" in scheme or set(scored) == first["train"] | first["val"]


def test_validation_rows_can_be_trained_on_or_left_unused(held_back):
    prepared_with = held_back[1]
    first, joined = sides(prepared_with()), sides(prepared_with(validation="train"))
    assert joined == {"train": first["train"] | first["val"], "val": set(), "test": first["test"]}
    for folds in (None, 3):
        inner = prepared_with(validation="unused", folds=folds)
        rows = sides(inner, "serial", (*SIDES, "reserved"))
        assert rows["val"]
        assert rows["train"] | rows["val"] | rows["reserved"] <= first["train"]
        assert rows["test"] == first["test"]


def test_fraction_and_reserve_take_from_training_alone(held_back):
    scheme, prepared_with = held_back
    full = sides(prepared_with())
    half, fifth = (prepared_with(fraction=share, batch_size=0) for share in (0.5, 0.2))
    assert sides(fifth)["train"] < sides(half)["train"] < full["train"]
    assert len(half.index("train")) == pytest.approx(len(full["train"]) / 2, abs=10)
    assert half.full_train_rows == len(full["train"])
    assert half.settings.batch_size == fifth.settings.batch_size > 0
    held = sides(prepared_with(reserve=0.2), "serial", (*SIDES, "reserved"))
    assert held["train"] | held["reserved"] == full["train"]
    assert all(sides(half)[side] == held[side] == full[side] for side in ("val", "test"))
    column = scheme.get("group", "serial")
    assert not sides(half, column)["train"] & set(
        visits(600).set_index("serial", drop=False)[column][
            list(full["train"] - sides(half)["train"])
        ]
    )


@each_scheme
def test_a_run_finds_its_rows_again_or_refuses(scheme, project):
    frame = visits()
    run = prepared(frame, reserve=0.1, fraction=0.5, **scheme)
    forget_splits()
    grown = pd.concat([frame, visits(50, start=300).assign(y="maybe")]).sample(
        frac=1, random_state=0
    )
    grown.to_csv("data.csv", index=False)
    again = prepare(run.settings, project, fitted=run.fitted, splits=run.splits)
    for split in (*SIDES, "reserved"):
        assert again.rows.table.take(again.index(split)) == run.rows.table.take(run.index(split))
        assert again.tensors(split)[1].equal(run.tensors(split)[1])
        assert np.array_equal(again.row_ids(split), run.row_ids(split))
        assert np.array_equal(again.group_ids(split), run.group_ids(split))
    assert not Path("splits").exists()
    row = run.index("test")[0]
    frame.loc[row, "y"] = "yes" if frame.y[row] == "no" else "no"
    frame.to_csv("data.csv", index=False)
    with pytest.raises(UserError, match=f"the first being row {row} "):
        prepare(run.settings, project, fitted=run.fitted, splits=run.splits)


def test_a_newer_or_damaged_record_is_refused():
    prepared(visits())
    (path,) = Path("splits").iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 4}))
    with pytest.raises(UserError, match="Upgrade heldout"):
        prepared(visits(301))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UserError, match="is damaged"):
        prepared(visits(301))
