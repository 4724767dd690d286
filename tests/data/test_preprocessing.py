"""A table's encoder: what is fitted, on which rows, and how new rows are encoded."""

import io
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from heldout.data.loading import load_new
from heldout.data.prepare import prepare, restore
from heldout.data.schema.kinds import MAX_CATEGORIES
from heldout.errors import UserError
from heldout.models.mlp import MLP
from heldout_callbacks import GuardWarning
from tests.data.tables import SIDES, checks, prepared, visits, whole


def saved(fitted):
    file = io.BytesIO()
    torch.save(fitted, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def encode(fitted, source):
    """What `predict` does before the network."""
    rows, names = load_new(source, fitted["modality"], fitted["columns"])
    encoder = restore(fitted)[1]
    for finding in (*rows.findings, *encoder.check_new(rows)):
        warnings.warn(GuardWarning(finding), stacklevel=2)
    return encoder.inputs(rows, np.arange(len(rows.table))), names


def encoded(result, frame, **options):
    frame.to_csv("new.csv", index=False, **options)
    inputs, names = encode(saved(result.fitted), "new.csv")
    return whole(inputs), names


def same(a, b):
    return a.keys() == b.keys() and all(
        torch.equal(a[key], b[key]) if torch.is_tensor(a[key]) else a[key] == b[key] for key in a
    )


@pytest.mark.parametrize(
    ("seed", "part"),
    list(enumerate([{}, {"fraction": 0.4}, {"folds": 3, "fold": 1, "time": "day"}])),
)
def test_only_training_rows_change_what_is_fitted(part, seed):
    frame = visits(seed=seed).assign(y=np.arange(300) ** 0.5, side=[*SIDES, "train", "train"] * 60)
    settings = {"split": "side", "id": "serial", **part}
    before = prepared(frame, **settings)
    others = ~frame.index.isin(before.index("train"))
    # A fraction is balanced by the targets of all the rows that it is drawn from, so those stay.
    frame.loc[others & (frame.side != "train"), "y"] += 1000
    frame.loc[others, ["weight", "dose", "site"]] = [1e9, np.nan, "elsewhere"]
    frame["weight"] += others * np.arange(300) / 7
    after = prepared(frame, **settings)
    assert same(after.encoder.state(), before.encoder.state())
    assert after.task == before.task
    frame.loc[before.index("train")[0], "weight"] += 1
    assert not same(prepared(frame, **settings).encoder.state(), before.encoder.state())


def test_training_values_0_and_2_have_mean_1_and_a_leaked_100_makes_it_34():
    text = "x,y,side\n0,0.5,train\n2,1.5,train\n100,2.5,{}\n7,3.5,val\n8,4.5,test\n"
    assert prepared(text.format("val"), split="side").encoder.mean.tolist() == [1]
    assert prepared(text.format("train"), split="side").encoder.mean.tolist() == [34]


def test_numbers_and_the_target_are_standardized_on_training_rows():
    frame = visits()[["weight"]].assign(y=np.arange(300) * 1e3 + 0.5)
    inputs, targets = prepared(frame).tensors("train")
    for values in (whole(inputs)[:, 0], targets):
        assert (values.mean(), values.std(correction=0)) == pytest.approx((0, 1), abs=1e-5)


def test_an_absurd_outlier_does_not_flatten_the_other_values():
    frame = visits()[["dose", "y"]].assign(side=[*SIDES, "train", "train"] * 60)
    frame.loc[0, "dose"] = 1e20
    x, _ = encoded(prepared(frame, split="side"), pd.DataFrame({"dose": [0.2, 0.8, -1e300]}))
    assert x.isfinite().all()
    assert (x[0] - x[1]).abs().max() > 0.5


def test_new_rows_are_matched_by_name_and_encoded_as_in_training():
    frame = visits()
    result = prepared(frame, id="patient", drop=["serial"])
    new = (
        frame.drop(columns=["y", "serial"]).assign(extra=1).iloc[:, ::-1].rename(columns=str.upper)
    )
    x, names = encoded(result, new, sep=";", decimal=",")
    assert torch.equal(x[result.index("val")], whole(result.tensors("val")[0]))
    assert names.to_pydict() == {"patient": frame.patient.tolist()}
    with pytest.raises(UserError, match=r"lacks 2 .*'weight', 'site'"):
        encoded(result, frame.drop(columns=["weight", "site"]))


def test_one_new_row_is_read_in_the_training_files_conventions():
    frame = visits().assign(day=lambda f: f.day.map("{:%d/%m/%Y}".format))
    result = prepared(frame)
    x, _ = encoded(result, frame)
    assert frame.day[3] == "02/01/2024"
    assert torch.equal(encoded(result, frame[3:4])[0], x[3:4])
    assert torch.equal(encoded(result, frame[3:4].assign(day=45293))[0], x[3:4])


def test_every_new_row_is_kept_however_empty_or_unfamiliar():
    result = prepared(visits()[["dose", "site", "y"]])
    new = pd.DataFrame({"dose": [0.5, None, "lots", 0.5], "site": ["Oslo", None, "NA", "Bern"]})
    with pytest.warns(GuardWarning) as warned:
        x, names = encoded(result, new)
    assert "'lots' in data row 3" in str(warned[0].message)
    assert (len(x), names.num_columns) == (4, 0)
    assert x.isfinite().all()
    assert torch.equal(x[0], x[3])


def test_a_wild_number_is_the_median_and_an_unseen_category_the_mix():
    frame = pd.DataFrame({"x": np.arange(100) / 3, "c": [*"aaab"] * 25, "y": [0, 1] * 50})
    result = prepared(frame.assign(side=["train"] * 80 + ["val", "test"] * 10), split="side")
    with pytest.warns(GuardWarning):
        x, _ = encoded(result, pd.DataFrame({"x": [39.5 / 3, 1e6], "c": ["b", "z"]}))
    assert torch.allclose(x[0, :-3], x[1, :-3], atol=1e-6)
    assert x[:, -3:].tolist() == [[0, 1, 0], [0.75, 0.25, 1]]


@pytest.mark.parametrize("cell", ["a;b", "a|b|c", "a, b", "a\tb"])
def test_a_single_column_is_not_cut_up(cell):
    result = prepared(pd.DataFrame({"x": [cell, cell + "!"] * 50, "y": ["p", "q"] * 50}))
    x, _ = encoded(result, pd.DataFrame({"x": [cell, cell + "!"] * 50}))
    assert torch.equal(x[result.index("val")], whole(result.tensors("val")[0]))


def test_many_categories_are_capped_and_reported():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.random(20_000), "y": random.random(20_000)})
    result = prepared(frame.assign(shop=[f"s{n % 2000}" for n in range(20_000)]))
    assert MAX_CATEGORIES < result.encoder.width < MAX_CATEGORIES + 100
    assert checks(result) == ["many-categories"]


@pytest.mark.parametrize("memory_mb", [1, 0.001])
def test_data_that_does_not_fit_gives_the_same_batches(memory_mb):
    frame = visits(3000).assign(dose=lambda f: f.dose.where(f.dose > 0.1))
    frame["note"] = [f"seen by w{n % 211} and w{n % 199}" for n in range(3000)]
    resident = prepared(frame).tensors("train")[0]
    streamed = prepared(None, memory_mb=memory_mb).tensors("train")[0]
    assert streamed.values.nbytes < resident.values.nbytes / 5
    assert streamed.resident == (memory_mb == 1)
    assert torch.equal(whole(streamed), whole(resident))


def test_a_run_started_from_another_keeps_its_preprocessing_and_labels(project):
    earlier = prepared(visits().assign(y=["a", "b", "c"] * 100))
    later = prepared(visits(seed=1).assign(y=["b", "c"] * 150), "later.csv")
    result = prepare(later.settings, Path.cwd(), fitted=saved(earlier.fitted))
    assert same(result.encoder.state(), earlier.encoder.state())
    assert set(result.tensors("train")[1].tolist()) == {1, 2}


def new_rows(result, data):
    rows, _ = load_new(data, "table", saved(result.fitted)["columns"])
    return rows, whole(result.encoder.inputs(rows, np.arange(len(rows.table))))


def test_a_category_is_known_in_another_spelling():
    frame = pd.DataFrame({"job": ["Private", "Self-emp", "a", "A"], "code": ["01", "02"] * 2})
    result = prepared(pd.concat([frame] * 30).assign(x=np.arange(120) / 7, y=[0, 1, 1] * 40))
    respelt = {"job": ["private", " SELF EMP", "a", "A"], "code": [1, 2.0] * 2, "x": [1] * 4}
    assert torch.equal(new_rows(result, respelt)[1], new_rows(result, frame.assign(x=1))[1])


@pytest.mark.parametrize(("size", "value"), [(10, 7.5), (10_000, 7500)])
@pytest.mark.parametrize("neighbour", ["7.25", "7,25", "1.234.567"])
def test_a_cell_is_read_as_training_read_whatever_its_neighbours(size, value, neighbour):
    frame = visits().assign(day=lambda f: f.day.map("{:%d/%m/%Y}".format))
    result = prepared(frame[["day", "y"]].assign(x=(frame.dose + 0.2) * size))
    rows, _ = new_rows(result, {"x": ["7.500", neighbour], "day": ["02/01/2024", "01/31/2024"]})
    assert rows.table["x"][0].as_py() == value
    assert [f"{day:%m-%d}" for day in rows.table["day"].to_pylist()] == ["01-02", "01-31"]
    assert "written-differently:day" in [finding.waiver for finding in rows.findings]


def test_new_columns_that_are_empty_rescaled_or_unknown_are_named():
    result = prepared(visits(), time="day")
    new = visits(200, seed=1, start=400)

    def found(frame):
        return {f.waiver: f.message for f in result.encoder.check_new(new_rows(result, frame)[0])}

    assert list(found(new.assign(patient="001"))) == []
    new = new.assign(patient="001", site=new.site.mask(new.index < 80, "Oslo"))
    changed = found(new.assign(weight=None, dose=new.dose / 1000))
    assert set(changed) == {"empty-column:weight", "out-of-range:dose", "unseen-categories:site"}
    assert "40% of the rows" in changed["unseen-categories:site"]
    assert "out-of-range:weight" in found(new.assign(weight=new.weight * 2.2))


@pytest.mark.parametrize("depth", [0, 2])
def test_only_the_linear_model_goes_past_the_end_of_a_long_tail(depth):
    frame = visits()[["y"]].assign(x=np.random.default_rng(0).lognormal(size=300))
    result = prepared(frame)
    net = MLP(outputs=1, depth=depth, **result.encoder.arguments).eval()
    torch.nn.init.ones_((net.shortcut or net.layers[0]).weight)
    near, far = net(new_rows(result, {"x": [frame.x.max(), 2 * frame.x.max()]})[1])
    assert (far == near) == bool(depth)


@pytest.mark.parametrize("seed", range(5))
def test_the_time_is_no_input_where_nothing_changes_with_it(seed):
    frame = visits(3000, seed)[["day", "dose", "y"]]
    result = prepared(frame, time="day")
    new = {"day": ["2024-01-08", "2024-07-08", "2030-04-08"], "dose": [0.5] * 3}  # all Mondays
    assert len(new_rows(result, new)[1].unique(dim=0)) == 1
