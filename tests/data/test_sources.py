"""Sources other than one file: several files, folders, data sets and frames."""

import socket
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from heldout.config.data import DataSettings
from heldout.data.loading import load
from heldout.data.prepare import prepare
from heldout.errors import UserError
from tests.data.tables import checks, loaded, prepared, sides, visits

FRAME = visits(90)
CLEAN = FRAME.to_csv(index=False)


def test_several_sources_are_read_as_one(project):
    FRAME[:50].to_csv("train.csv", index=False)
    FRAME[50:].to_parquet("test.parquet")
    sources = [str(project / "train.csv"), str(project / "test.parquet")]
    rows = load(DataSettings(sources, target="y")).rows
    assert (rows.table.columns, rows.given) == (loaded(CLEAN).rows.table.columns, None)


@pytest.mark.parametrize(
    "source", ["parts", {"test": "parts/test.csv", "train": "parts/train.csv"}]
)
def test_a_file_for_each_split_keeps_its_test_rows(source, project):
    Path("parts").mkdir()
    FRAME[:70].to_csv("parts/train.csv", index=False)
    FRAME[70:].rename(columns=str.upper).iloc[:, ::-1].to_csv("parts/test.csv", index=False)
    result = prepare(DataSettings(source, target="y"), project)
    assert sides(result)["test"] == set(FRAME.serial[70:])
    assert len(result.index("val")) in (10, 11)
    assert result.splits["row"].to_pylist() == [*range(70), *range(20)]
    FRAME[70:].drop(columns="dose").to_csv("parts/test.csv", index=False)
    with pytest.raises(UserError, match="lacks the column 'dose'"):
        prepare(DataSettings(source, target="y"), project)


@pytest.fixture
def hub_splits():
    import datasets

    frame = FRAME[["serial", "dose"]].assign(y=(FRAME.y == "yes") * 1)
    whole = datasets.Dataset.from_pandas(frame).cast_column(
        "y", datasets.ClassLabel(names=["4", "9"])
    )
    return datasets.DatasetDict(train=whole.select(range(70)), test=whole.select(range(89, 69, -1)))


def test_a_saved_data_set_is_read_with_its_label_names_and_no_network(hub_splits, monkeypatch):
    hub_splits.save_to_disk("saved")
    calls = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *call: calls.append(call))
    monkeypatch.setattr(socket.socket, "connect", lambda *call: calls.append(call))
    result = prepared(None, "saved")
    assert result.task.labels == ("4", "9")
    assert sides(result)["test"] == set(FRAME.serial[70:])
    assert calls == []


def test_a_hub_id_is_passed_to_datasets_with_its_configuration(hub_splits, monkeypatch):
    revisions = []

    def load_dataset(name, configuration, revision=None):
        if (name, configuration) != ("o/visits", "v2"):
            raise RuntimeError("An error occurred") from ValueError("line 3 is ragged")
        revisions.append(revision)
        return hub_splits

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    assert sides(prepared(None, "o/visits@1a2b:v2"))["test"] == set(FRAME.serial[70:])
    assert revisions == ["1a2b"]
    assert sides(prepared(None, "o/visits:v2"))["test"] == set(FRAME.serial[70:])
    with pytest.raises(UserError, match="Hub id: An error occurred: line 3 is ragged"):
        prepared(None, "o/other")


def test_the_embedded_digits_need_no_target(project):
    result = prepare(DataSettings("digits"), project)
    assert (len(result.rows.table), len(result.rows.features)) == (1797, 64)
    assert result.task.labels == tuple("0123456789")


def test_a_frame_gives_the_rows_that_its_file_does():
    expected = loaded(CLEAN).rows.table
    for data in (FRAME, pa.table(FRAME), FRAME.to_dict("records"), FRAME.to_dict("list")):
        assert loaded(data).rows.table == expected
    assert loaded(FRAME.set_index("serial")).rows.table == expected
    assert checks(loaded(pd.concat([FRAME, FRAME.dose], axis=1))) == ["twin-columns"]


def test_no_file_of_a_folder_is_passed_over_in_silence():
    Path("parts").mkdir()
    FRAME[:40].to_csv("parts/train_station.csv", index=False)
    FRAME[40:70].to_csv("parts/bus_station.csv", index=False)
    assert len(prepared(None, "parts").rows.table) == 70
    FRAME[70:].to_csv("parts/test.csv", index=False)
    assert "Not read: bus_station.csv" in prepared(None, "parts").findings[0].message


@pytest.mark.parametrize("name", ["holdout.csv", "testset.csv", "eval.csv"])
def test_tables_know_the_names_for_splits_that_images_do(name):
    Path("parts").mkdir()
    FRAME[:70].to_csv("parts/train.csv", index=False)
    FRAME[70:].to_csv(f"parts/{name}", index=False)
    assert sides(prepared(None, "parts"))["test"] == set(FRAME.serial[70:])


def test_a_fixed_or_missing_list_of_classes_keeps_its_names():
    import datasets

    from heldout.data.read.hub import name_classes

    kind = datasets.List(datasets.ClassLabel(names=["a", "b"]), length=2)
    table = pa.table({"y": pa.array([[1, 0], None, [0, 0]], pa.list_(pa.int64(), 2))})
    assert name_classes(table, {"y": kind})["y"].to_pylist() == [["b", "a"], None, ["a", "a"]]


def test_sources_with_splits_of_their_own_keep_them(project):
    for folder, rows in (("a", FRAME[:45]), ("b", FRAME[45:])):
        Path(folder).mkdir()
        rows[:30].to_csv(f"{folder}/train.csv", index=False)
        rows[30:].to_csv(f"{folder}/test.csv", index=False)
    both = prepare(DataSettings(["a", "b"], target="y"), project)
    assert sides(both)["test"] == {*FRAME.serial[30:45], *FRAME.serial[75:]}
    with pytest.raises(UserError, match="has splits of its own"):
        prepare(DataSettings({"train": "a", "test": "b/test.csv"}, target="y"), project)


def test_copies_stay_together_beside_a_serial_number_with_a_blank():
    frame = pd.concat([FRAME, FRAME]).assign(serial=[None, *(f"r{n}" for n in range(179))])
    doses = sides(prepared(frame), "dose")
    assert not doses["train"] & (doses["val"] | doses["test"])


def test_a_vector_may_be_declared_known(project):
    FRAME.assign(vector=[[dose, -dose] for dose in FRAME.dose]).to_parquet("rows.parquet")
    assert prepared(None, "rows.parquet", known=["vector"]).settings.known == [
        "vector[0]",
        "vector[1]",
    ]
