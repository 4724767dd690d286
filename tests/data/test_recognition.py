"""Test rows stay test rows, and the ledger's ids stay theirs, whatever is done to the file."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks.edits import EDITS
from heldout.config.data import DataSettings
from heldout.data.prepare import DataCache, prepare
from heldout.data.split import lineage
from heldout.data.split.hashing import mix
from heldout.errors import UserError
from heldout_callbacks.fingerprints import Sketch
from tests.data.tables import checks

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


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS * 2)))
def test_any_sequence_of_edits_keeps_the_test_rows_and_their_ids_or_asks(seed, kind):
    frame, random = people(), np.random.default_rng(seed)
    first, before = split(frame, kind=kind)
    roles = frame[["household", "day", "part", "y"]]
    rest = frame.drop(columns=list(roles))
    for name in random.choice(["data", "clean"], 2):
        for edit in random.choice(EDITS, 3):
            rest = edit(rest, random)
        suffix = random.choice(["", "_2"])
        edited = rest.join(roles.assign(day=roles.day * random.choice([1, 24])).add_suffix(suffix))
        try:
            second, after = split(edited, name, kind, suffix)
        except UserError as error:
            assert "cannot be matched" in str(error)
            return
        assert after["test"] == before["test"] & set(edited.index)
        assert after["train"] <= before["train"]
        assert set(second.row_ids("test")) <= set(first.row_ids("test"))
        assert "new-test-set" not in checks(second)


EVERYDAY = {
    "renamed": lambda f: f.rename(columns=lambda name: name if name == "y" else f"new {name}"),
    "added": lambda f: f.assign(bmi=f.weight / f.height**2),
    "dropped": lambda f: f.drop(columns=["number", "score", "income"]),
    "rounded": lambda f: f.round(2),
    "rescaled": lambda f: f.assign(height=f.height * 100, age=f.age * 12),
    "relabelled": lambda f: f.assign(y=f.y.where(f.number % 7 > 0, "no")),
    "corrected": lambda f: f.assign(age=f.age.where(f.number % 40 > 0, 99)),
    "numbered anew": lambda f: f.assign(number=np.arange(len(f))),
}


@pytest.mark.parametrize("edit", EVERYDAY.values(), ids=EVERYDAY)
def test_an_everyday_edit_needs_no_question_though_rows_come_and_go_and_are_shuffled(edit):
    before = split(people())[1]
    frame = pd.concat([people().query("age > 30"), people(150, seed=1)])
    data, after = split(edit(frame.sample(frac=1, random_state=0)))
    assert all(before[name] & set(frame.index) <= after[name] for name in before)
    assert set(checks(data)) <= {"row-id"}


def test_every_column_in_other_units_and_shuffled_needs_no_question():
    frame = people()[["height", "weight", "score", "y"]]
    before, numbers = split(frame)[1], frame.drop(columns="y")
    standardized = ((numbers - numbers.mean()) / numbers.std()).assign(y=frame.y)
    assert split(standardized.sample(frac=1, random_state=0))[1] == before


def test_rows_in_their_old_order_are_known_by_their_target_alone():
    frame = people()
    before = split(frame)[1]
    components = frame[["age", "height", "weight"]] @ np.random.default_rng(0).normal(size=(3, 2))
    assert split(components.add_prefix("pc").assign(y=frame.y), "components")[1] == before


def test_a_few_columns_of_a_wide_table_keep_its_test_rows():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 150)).round(4)).add_prefix("g")
    frame["y"] = np.where(frame.g0 > 0, "yes", "no")
    before = split(frame)[1]
    kept = frame.loc[frame.g0.abs() < 2, ["g71", "g149", "y"]]
    assert split(kept, "selected")[1]["test"] == before["test"] & set(kept.index)


@pytest.mark.parametrize("keys", [{}, {"id": "customer"}])
def test_a_rolling_export_and_another_sample_keep_the_rows_that_they_share(keys):
    everyone = people(1200).drop(columns=["number", "household", "day"])
    everyone["customer"] = [f"C{number:05}" for number in everyone.index]
    before = split(everyone[:400], **keys)[1]
    for frame in (everyone[100:520], everyone.sample(300, random_state=0)):
        data, after = split(frame, **keys)
        assert all(before[name] & set(frame.index) <= after[name] for name in before)
        assert all(finding.severity == "note" for finding in data.findings)


@pytest.mark.parametrize("kind", KINDS)
def test_other_rows_with_the_same_columns_are_a_new_test_set(kind):
    first = split(people(), kind=kind)[0]
    for seed, name in enumerate(["data", "other"], 1):
        later = split(people(seed=seed), name, kind)[0]
        assert not set(first.row_ids("test")) & set(later.row_ids("test"))
        assert "new-test-set" in checks(later)


def test_another_target_has_a_look_of_its_own_and_a_recoded_one_has_not():
    frame = people().drop(columns="town")
    first, before = split(frame)
    other = split(frame.drop(columns="y").assign(town=people().town), "towns", target="town")[0]
    assert not set(first.row_ids("test")) & set(other.row_ids("test"))
    part = frame.drop(columns="y").assign(old_yes=(frame.y == "yes") & (frame.age > 70))
    assert not same_to_ledger(first, split(part, "part", target="old_yes")[0])
    recoded = frame.drop(columns="y").assign(label=(frame.y == "no").astype(int))
    again, after = split(recoded, "recoded", target="label")
    assert after == before
    assert same_to_ledger(first, again)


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


def test_rows_that_cannot_be_matched_get_a_question_whose_answers_work():
    frame = people()
    first, before = split(frame)
    recorded = set(Path("splits").iterdir())
    mixing = np.random.default_rng(0).normal(size=(4, 4))

    def components(rows, *kept):
        mixed = (rows[["age", "height", "weight", "score"]] @ mixing).add_prefix("pc")
        return mixed.join(rows[["y", *kept]]).sample(frac=1, random_state=0)

    with pytest.raises(UserError, match="its rows cannot be matched") as asked:
        split(components(frame), "components")
    assert set(Path("splits").iterdir()) == recorded
    assert "delete" not in str(asked.value)

    exported = pd.read_parquet(re.search(r"\S+\.parquet", str(asked.value))[0])
    edited = components(exported, "snapshot_split", "snapshot_row")
    again, after = split(edited, "again", split="snapshot_split", id="snapshot_row")
    assert after == before
    assert set(again.row_ids("test")) == set(first.row_ids("test"))
    assert "new-test-set" in checks(split(components(frame), "components", test_set="second")[0])


def patients(rows=900, seed=0):
    """So few columns and values that many rows have a near twin."""
    random = np.random.default_rng(seed)
    age, days = random.integers(20, 80, rows), random.exponential(900, rows).round()
    columns = {"age": age, "days": days, "sex": random.integers(1, 3, rows)}
    return pd.DataFrame(columns).assign(y=np.where(days > random.random(rows) * 2000, "yes", "no"))


@pytest.mark.parametrize("rule", ["age > 40", "days < 1000", "sex == 2"])
def test_a_narrow_table_is_known_after_a_filter_and_one_new_unit_at_once(rule):
    frame = patients().drop_duplicates()
    before = split(frame)[1]
    kept = frame.query(rule).sample(frac=1, random_state=0)
    after = split(kept.assign(sex=kept.sex.map({1: "F", 2: "M"})), "spelt")[1]
    assert before["test"] & set(kept.index) <= after["test"]
    assert len(after["train"] - before["train"]) == 0


def test_a_rewritten_table_too_narrow_to_match_is_refused_and_fresh_rows_are_not():
    frame = patients().drop(columns="days")
    split(frame)
    some = frame.sample(frac=0.6, random_state=0)
    with pytest.raises(UserError, match="its rows cannot be matched"):
        split(some.assign(age=some.age / 7.3), "rescaled")
    assert "new-test-set" in checks(split(patients(500, seed=1), "fresh")[0])


def test_rows_that_match_only_where_a_rescaled_column_is_empty_settle_nothing():
    frame = patients().drop(columns="days")
    frame["age"] = frame.age.where(frame.index % 4 > 0)
    split(frame)
    some = frame.sample(frac=0.8, random_state=0)
    with pytest.raises(UserError, match="its rows cannot be matched"):
        split(some.assign(age=some.age * 2.54), "rescaled")


def test_a_later_file_that_only_shares_its_ids_does_not_take_rows_from_their_own():
    def shuffled(frame, seed):
        return frame.drop(columns=["household", "day"]).sample(frac=1, random_state=seed)

    before = split(shuffled(people(), 0), "first", test_share=0.2)[1]
    split(shuffled(people(seed=1), 1), "second", test_share=0.2)
    assert split(shuffled(people(), 2).round(3), "third", test_share=0.2)[1] == before


def test_a_clipped_column_that_alone_told_rows_apart_is_not_passed_over_in_silence():
    frame = patients().drop(columns="age")
    split(frame)
    some = frame.sample(frac=0.8, random_state=0)
    data = split(some.assign(days=some.days.clip(upper=3000.5)), "clipped")[0]
    assert [each.check for each in data.findings if each.severity == "warning"] == [
        "test-rows-changed"
    ]


def warnings_of(data):
    return [each.message for each in data.findings if each.severity == "warning"]


def test_a_test_row_with_several_edited_cells_is_not_trained_on_in_silence():
    frame = people().drop(columns=["number", "household", "day", "income"])
    before = split(frame)[1]
    edited = frame.sample(frac=0.8, random_state=0)
    others = edited.index.difference(before["test"])
    edited.loc[others[:20], "height"] = 2.5
    edited.loc[others[20:40], "weight"] = 200.5
    row = edited.index.intersection(before["test"])[0]
    edited.loc[row, ["height", "weight", "score"]] = [2.5, 200.5, 1.5]
    (warning,) = warnings_of(split(edited, "several cells")[0])
    assert "1 rows look new" in warning


def test_a_test_row_that_an_edit_turns_into_a_removed_training_row_gets_a_warning():
    frame = people()[["age", "height", "weight", "score", "y"]]
    twins = frame[:60].assign(age=frame.age + 1).set_axis(range(400, 460))
    frame = pd.concat([frame, twins])
    before = split(frame)[1]
    row = next(row for row in range(60) if row in before["test"] and row + 400 in before["train"])
    edited = frame.drop(index=row + 400).sample(frac=1, random_state=0)
    edited.loc[[row, *range(100, 140)], "age"] += 1
    (warning,) = warnings_of(split(edited, "corrected")[0])
    assert "1 of its test rows are not found, and edited rows could be those" in warning


def test_a_filled_in_column_does_not_prove_rescaled_rows_to_be_others():
    frame = people()[["height", "weight", "score", "job", "town", "y"]]
    visits = np.random.default_rng(1).integers(0, 9, len(frame))
    frame = frame.assign(visits=np.where(frame.index % 20 < 9, np.nan, visits), ward=visits[::-1])
    split(frame)
    edited = frame.sample(frac=0.8, random_state=0).fillna({"visits": 4.5})
    edited[["height", "weight", "score"]] += 100
    with pytest.raises(UserError, match="its rows cannot be matched"):
        split(edited.assign(ward=edited.ward.clip(upper=6.5)), "rescaled")


def test_gaps_that_are_filled_with_a_common_value_do_not_prove_rescaled_rows_to_be_others():
    frame = people()[["height", "weight", "job", "y"]]
    frame["visits"] = np.where(frame.index % 4, frame.index % 7 == 0, np.nan)
    split(frame)
    edited = frame.sample(frac=0.7, random_state=0).fillna({"visits": 0})
    edited[["height", "weight"]] += 100
    with pytest.raises(UserError, match="its rows cannot be matched"):
        split(edited, "rescaled")


def test_fresh_rows_that_spread_wider_are_told_from_rescaled_ones_by_their_other_columns():
    columns = ["height", "weight", "score", "age", "job", "town", "y"]
    first = split(people()[columns])[0]
    wider = people(100, seed=1)[columns]
    wider[["height", "weight", "score"]] *= 3
    data = split(wider, "wider")[0]
    assert not warnings_of(data)
    assert not lineage.inherited_leaks([first.record], data.record, "run")


def test_weights_get_a_warning_and_no_error_where_rows_may_or_may_not_be_their_own():
    columns = ["height", "weight", "score"]
    first = split(people()[[*columns, "y"]])[0].record
    wider = (3 * people(100, seed=1)[columns]).assign(y=people(100, seed=1).y)
    now = split(wider, "wider", test_set="new")[0].record
    (finding,) = lineage.inherited_leaks([first], now, "run")
    assert finding.severity == "warning"
    assert "could not be checked" in finding.message


def answers(seed):
    """Rows that repeat by nature."""
    return pd.DataFrame(np.random.default_rng(seed).integers(0, 3, (900, 4)), columns=[*"abcy"])


def test_where_rows_repeat_an_edited_file_gets_a_warning_and_a_fresh_one_a_note():
    def doubts(frame, name):
        shutil.rmtree("splits", ignore_errors=True)
        shutil.rmtree(".heldout", ignore_errors=True)
        split(answers(0))
        findings = split(frame, name)[0].findings
        return [each.severity for each in findings if "could not be checked" in each.message]

    edited = answers(0).sample(frac=0.95, random_state=0)
    edited.iloc[:40, 0] = (edited.iloc[:40, 0] + 1) % 3
    assert doubts(edited, "edited") == ["warning"]
    assert doubts(answers(1), "fresh") == ["note"]


def test_rows_that_are_cut_short_in_their_old_order_need_no_warning():
    frame = people()[["height", "weight", "job", "y"]]
    split(frame)
    assert not warnings_of(split(frame[:300].assign(height=frame.height**2, weight=0), "head")[0])


def test_an_id_carries_rows_through_a_change_of_every_feature():
    before = split(people(), id="number")[1]
    edited = people(seed=1).set_axis(range(400)).assign(y=people().y).sample(frac=1, random_state=0)
    assert split(edited, id="number")[1] == before


def test_a_new_test_set_of_other_rows_is_announced_once():
    split(people())
    people(seed=1).drop(columns="part").to_csv("data.csv", index=False)
    cache, keys = DataCache(), DataSettings("data.csv", target="y")
    news = [checks(prepare(keys, Path.cwd(), cache=each)) for each in (cache, cache, None)]
    assert ["new-test-set" in each for each in news] == [True, False, False]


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


def test_weights_are_refused_if_they_were_trained_on_groups_now_held_out():
    by_group, at_random = (split(people(), kind=kind)[0].record for kind in ("group", "random"))
    next_month = split(people(seed=1), "later", "group")[0].record
    assert not lineage.inherited_leaks([by_group], next_month, "run")
    (finding,) = lineage.inherited_leaks([at_random], next_month, "run")
    assert finding.severity == "error"
    assert "groups of 'household'" in finding.message


def test_a_new_group_that_shares_a_row_with_two_old_ones_moves_neither():
    frame = people()
    _, before = split(frame, kind="group")
    links = frame.loc[[min(before["train"]), min(before["test"])]]
    links = links.assign(household=1000, number=[400, 401]).set_axis([400, 401])
    _, after = split(pd.concat([frame, links]), kind="group")
    assert after == before | {"test": before["test"] | {400, 401}}


def test_a_larger_test_share_says_which_rows_it_took():
    _, before = split(people())
    data, after = split(people(), test_share=0.3)
    (message,) = [each.message for each in data.findings if each.check == "test-rows-changed"]
    trained, validated = (len(after["test"] & before[name]) for name in ("train", "val"))
    assert f"{trained} rows that earlier runs were trained on and {validated} that" in message
