"""The task, its labels and each row's target and weight."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from heldout.data.read.targets import known_targets
from heldout.errors import UserError
from tests.data.tables import checks, loaded, prepared, visits

FRAME = visits(90)


def test_rows_without_a_target_are_counted_and_unused():
    result = prepared(FRAME.assign(y=["", "#N/A", *FRAME.y[2:]]))
    assert result.index("unused").tolist() == [0, 1]
    assert result.findings[-1].message.startswith("2 of 90 rows have no target")


@pytest.mark.parametrize(
    ("values", "kind", "labels"),
    [
        (["yes", "no"], "binary", ("no", "yes")),
        ([True, False], "binary", ("False", "True")),
        (["1.0", "0.0", "0", "NA"], "binary", ("0", "1")),
        ([10, 9, -1], "multiclass", ("-1", "9", "10")),
        (["1", "2", "None"], "multiclass", ("1", "2", "None")),
        (["9:00", "13:30"], "binary", ("9:00", "13:30")),
        (np.arange(30) * 7 % 30, "multiclass", tuple(map(str, range(30)))),
        (range(20, 50), "regression", ()),
        (["fraud", "legit", "legit"], "binary", ("legit", "fraud")),
        (["yes", "yes", "other"], "binary", ("other", "yes")),
        ([1, 1, 0], "binary", ("0", "1")),
        (
            ["(0, 5]", "(5, 9]", "(0, 9]", "(5, 5]"],
            "multiclass",
            ("(0, 5]", "(0, 9]", "(5, 5]", "(5, 9]"),
        ),
        ([0.5, 1.5, 2.5], "regression", ()),
        (["a|b", "b", "a", "a|c", "c|b"], "multilabel", ("a", "b", "c")),
    ],
)
def test_the_task_is_inferred_from_the_target(values, kind, labels):
    task = loaded(FRAME.assign(y=(list(values) * 90)[:90]).to_csv(index=False)).task
    assert (task.kind, task.labels) == (kind, labels)


def test_the_task_can_be_overridden():
    assert loaded(FRAME.assign(y=[1, 2, 3] * 30), task="regression").task.kind == "regression"


def test_labels_that_differ_only_in_case_are_reported():
    assert checks(loaded(FRAME.assign(y=["Yes", *FRAME.y[1:]]))) == ["lookalike-labels"]


def test_all_spellings_of_a_multilabel_target_agree():
    a, b = FRAME.dose > 0.5, FRAME.weight > 1500
    expected = np.stack([a, b], axis=1)
    lists = [list(np.array(["a", "b"])[row]) for row in expected]
    spellings = [list(map(str, row)) for row in lists], map(np.array, lists), map("|".join, lists)
    results = [loaded(FRAME.assign(y=[*map(str, y)]).to_csv(index=False)) for y in spellings]
    results += [loaded(FRAME.assign(y=y)) for y in (lists, expected.astype(int).tolist())]
    for first, second in ((a, b.astype(int)), (a.map({True: "x"}), b.map({True: 1}))):
        results.append(loaded(FRAME.assign(a=first, b=second).to_csv(index=False), target="a,b"))
    for result in results:
        assert result.usable.all()
        assert result.task.kind == "multilabel"
        assert np.array_equal(result.targets, expected)


@pytest.mark.parametrize("seed", range(3))
def test_whole_numbers_are_a_quantity_if_they_thin_out_or_are_many(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(1500, 4))
    score = x[:, 0] - x[:, 1] / 2 + random.normal(size=1500)
    classes = random.choice(30, 1500, p=(shares := 1 / np.arange(2, 32)) / shares.sum())
    for kind, features, y in [
        ("regression", x, random.poisson(np.exp(score / 3))),
        ("regression", x, (score / 1.5 + 3).round().clip(1, 5)),
        ("regression", x, score.argsort().argsort() // 15),
        ("multiclass", x, classes),
        ("regression", x, 1990 + np.arange(1500) % 12),
    ]:
        result = loaded(pd.DataFrame(features).assign(y=y))
        assert result.task.kind == kind
        assert "data.task" in result.findings[0].fix


def test_the_positive_class_can_be_named():
    result = loaded(FRAME, positive="No")
    assert (result.task.labels, result.targets.tolist()) == (("yes", "no"), list(FRAME.y == "no"))
    with pytest.raises(UserError, match=r"data\.positive"):
        loaded(FRAME, positive="fraud")


def test_weights_are_checked_and_are_no_feature():
    result = loaded(FRAME.assign(dose=[0, *FRAME.dose[1:]]), weight="dose")
    assert "dose" not in result.rows.features
    assert (result.weights[1:].tolist(), result.usable.sum()) == (FRAME.dose[1:].tolist(), 89)
    with pytest.raises(UserError, match="holds -1 in data row 2"):
        loaded(FRAME.assign(dose=[1, -1] * 45), weight="dose")


def test_a_code_for_missing_is_named_and_can_be_declared():
    frame = FRAME.assign(y=FRAME.dose.where(FRAME.index % 9 > 0, -200))
    assert "--data.missing=-200" in loaded(frame).findings[-1].fix
    assert loaded(frame, missing=["-200"]).usable.sum() == 80


def test_held_out_labels_must_be_those_of_training():
    frame = FRAME.assign(part=["train", "train", "test"] * 30)
    test = frame.part == "test"
    dotted = frame.assign(y=frame.y.mask(test, frame.y + "."))
    (error,) = [f for f in prepared(dotted, split="part").findings if f.severity == "error"]
    assert "'yes.' beside 'yes'" in error.message
    merged = prepared(dotted, split="part", merge_labels=True)
    assert (merged.task.labels, checks(merged)) == (("no", "yes"), [])
    recoded = frame.assign(y=frame.y.mask(test, frame.y.str[0]))
    assert checks(prepared(recoded, "b.csv", split="part")) == ["unknown-labels"]
    unlabelled = loaded(frame.assign(y=np.where(test, -1, frame.y == "yes")), split="part")
    assert (unlabelled.task.labels, unlabelled.usable.tolist()) == (("0", "1"), [*~test])


def test_spellings_within_lists_of_labels_are_merged():
    frame = FRAME.assign(y=["Cat|dog", "cat|bird", "cat"] * 30)
    merged = loaded(frame, task="multilabel", merge_labels=True)
    assert merged.task.labels == ("bird", "cat", "dog")
    assert merged.targets.sum(0).tolist() == [30, 90, 30]
    new_targets = known_targets(pa.table({"y": frame.y}), ["y"], merged.task)[0]
    assert new_targets.tolist() == merged.targets.tolist()
