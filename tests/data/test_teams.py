"""What git holds of a project's splits, and what a teammate can do with that."""

import json
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from heldout.errors import UserError
from tests.data.tables import checks, prepared, sides, visits


@pytest.fixture
def work_in(project, monkeypatch):
    """Enter a teammate's project, which has pulled the records of any others that are named."""

    def enter(name, *pulled):
        (project / name).mkdir(exist_ok=True)
        for other in pulled:
            shutil.copytree(
                project / other / "splits", project / name / "splits", dirs_exist_ok=True
            )
        monkeypatch.chdir(project / name)

    return enter


def test_git_sees_only_small_records_that_hold_no_cell_and_no_hash_of_a_row(project):
    small = prepared(visits(), "a.csv", id="serial", group="patient", time="day")
    prepared(visits(3000, seed=1, start=5000), "b.csv", id="serial", group="patient", time="day")
    subprocess.run(["git", "init", "-q"], check=True)
    listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], text=True)
    records = sorted(Path("splits").iterdir())
    assert set(listed.split()) == {"a.csv", "b.csv", "pyproject.toml", *map(str, records)}
    first, second = (path.read_text() for path in records)
    assert abs(len(second) - len(first)) < 40
    record = json.loads(first)
    assert record.keys() == {
        *("format", "source", "scheme", "rows", "columns"),
        *("data_digest", "split_digest", "id_salt", "compared"),
    }
    assert record["rows"] == len(small.rows.table)
    assert not any(word in first for word in ("Zürich", "2024", "yes", "weight"))


@pytest.mark.parametrize("pulled", [[], ["alice"]])
def test_a_teammate_with_the_same_file_gets_the_same_split_and_ids(work_in, pulled):
    work_in("alice")
    hers = prepared(visits(), group="patient")
    prepared(visits(330), group="patient")
    work_in("bob", *pulled)
    his = prepared(visits().sample(frac=1, random_state=0), "copy.csv", group="patient")
    assert (sides(his), checks(his)) == (sides(hers), [])
    assert set(his.row_ids("test")) == set(hers.row_ids("test"))


@pytest.mark.parametrize("she_has_used_it", [True, False])
def test_a_teammate_with_an_edited_file_is_told_what_to_fetch(work_in, project, she_has_used_it):
    edited = visits().drop(columns="dose")[::2]
    work_in("alice")
    hers = sides(prepared(visits()))
    if she_has_used_it:
        prepared(edited)
    work_in("bob", "alice")
    with pytest.raises(UserError, match=r"fetch \.heldout/snapshots/data-\w+\.parquet") as asked:
        prepared(edited)
    (named,) = [word for word in str(asked.value).split() if word.endswith(".parquet")]
    Path(named).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(project / "alice" / named, named)
    assert sides(prepared(edited))["test"] == hers["test"] & set(edited.serial)


def test_the_same_file_gives_the_same_split_after_a_change_of_settings(work_in):
    work_in("alice")
    prepared(visits())
    hers = sides(prepared(None, id="serial", val_share=0.2))
    work_in("bob", "alice")
    assert sides(prepared(visits(), id="serial", val_share=0.2)) == hers


def test_the_earlier_file_does_as_well_as_its_snapshot(work_in):
    work_in("alice")
    prepared(visits())
    hers = sides(prepared(visits()[::2]))
    work_in("bob", "alice")
    prepared(visits())
    assert sides(prepared(visits()[::2])) == hers


def test_unrelated_data_needs_no_snapshot(work_in):
    work_in("alice")
    prepared(visits())
    work_in("bob", "alice")
    other = visits(200, seed=1).rename(columns=lambda name: name if name == "y" else name[::-1])
    assert set(checks(prepared(other, "other.csv"))) <= {"row-id"}


def test_after_a_merge_the_test_rows_of_both_branches_are_held_out(work_in):
    wider = visits().assign(ratio=visits().weight / visits().dose)
    work_in("bob")
    his = prepared(wider, "wider.csv")
    work_in("alice")
    hers = prepared(visits())
    work_in("alice", "bob")
    assert checks(prepared(None)) == ["records-not-compared"]
    merged = prepared(wider, "wider.csv")
    assert checks(merged) == ["records-disagree"]
    assert sides(merged)["test"] == sides(hers)["test"] | sides(his)["test"]
    for each in (hers, his):
        assert pd.Series(each.row_ids("test")).isin(merged.row_ids("test")).mean() > 0.5
    assert sides(prepared(None, "wider.csv")) == sides(merged)


def test_a_record_that_a_change_of_branch_took_away_still_holds():
    before = sides(prepared(visits()))
    shutil.rmtree("splits")
    assert sides(prepared(visits().drop(columns="dose"))) == before
