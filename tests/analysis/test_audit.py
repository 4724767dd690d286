import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import heldout
from heldout.data.checks.leakage import cheap_checks
from heldout.data.prepare import prepare
from heldout.recipe import load
from heldout_callbacks import GuardError

ROWS = 600


def table(rng, rows=ROWS):
    frame = pd.DataFrame(rng.normal(size=(rows, 6)), columns=list("abcdef"))
    frame["colour"] = rng.choice(["red", "green", "blue"], rows)
    frame["y"] = (frame.a + frame.b + frame.c + rng.normal(size=rows) > 0).astype(int)
    return frame


def patients(rng, count=100, visits=6, noise=0.3, name="person"):
    frame = table(rng, count).assign(**{name: [f"p{n}" for n in range(count)]})
    frame = frame.loc[frame.index.repeat(visits)].reset_index(drop=True)
    frame[list("abcdef")] += noise * rng.normal(size=(len(frame), 6))
    return frame


def sides(frame):
    return frame.assign(side=np.resize(["train"] * 3 + ["val", "test"], len(frame)))


def drifting(rng, column):
    frame, day = table(rng), np.arange(ROWS) // 4
    frame["y"] = frame.a + 3 * np.sin(day / 12) + 0.3 * rng.normal(size=ROWS)
    return frame.assign(**column(day))


def copied(rng, count, to="test"):
    frame = sides(table(rng))
    copies = frame[frame.side == "train"][:count].assign(side=to)
    return pd.concat([frame, copies])


def shifted(rng):
    frame = sides(table(rng))
    frame.loc[frame.side == "val", "e"] += 1.5
    return frame


def with_column(rng, **columns):
    return table(rng).assign(**columns)


def postcodes(rng, rows=2000):
    code = rng.integers(25, size=rows)
    frame = table(rng, rows).assign(postcode=[f"z{n}" for n in code])
    return frame.assign(y=frame.a + 3 * rng.normal(size=25)[code])


def answers(rng):
    frame = pd.DataFrame(rng.integers(2, size=(ROWS, 7)), columns=list("abcdefg"))
    return frame.assign(y=(frame.a + frame.b + rng.normal(size=ROWS) > 1).astype(int))


def blobs(rng):
    y = rng.integers(30, size=ROWS)
    x = 8 * rng.normal(size=(30, 6))[y] + rng.normal(size=(ROWS, 6))
    return pd.DataFrame(x, columns=list("abcdef")).assign(y=[f"kind {n}" for n in y])


def keys_of(frame, **keys):
    frame.to_csv("rows.csv", index=False)
    keys = {"source": "rows.csv", "target": "y", **keys}
    if "side" in frame:
        keys["split"] = "side"
    return {f"data.{key}": value for key, value in keys.items()}


def audited(frame, recipe="table", **keys):
    return heldout.audit(recipe, **keys_of(frame, **keys))


def grave(findings):
    return {f.waiver: f.severity for f in findings if f.severity != "note"}


def before_training(frame, project, **keys):
    return cheap_checks(prepare(load(["table"], keys_of(frame, **keys)).data, project))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


# Each case: the rows, the data keys, and what must be among the errors and warnings.
FAULTS = {
    "patients": (patients, {}, {"undeclared-group:person": "error"}),
    "patients, column dropped": (
        patients,
        {"drop": "person"},
        {"undeclared-group:person": "error"},
    ),
    "patients numbered by outcome": (
        lambda r: (p := patients(r).sort_values(["y", "person"])).assign(
            person=pd.factorize(p.person)[0]
        ),
        {},
        {"undeclared-group:person": "error"},
    ),
    "patients measured anew": (
        lambda r: (p := patients(r)).assign(
            y=3 * r.normal(size=100).repeat(6) + r.normal(size=len(p))
        ),
        {},
        {"undeclared-group:person": "warning"},
    ),
    "a dozen patients": (
        lambda r: patients(r, 12, 50).assign(y=np.arange(ROWS) // 50 % 2),
        {},
        {"undeclared-group:person": "error"},
    ),
    "patients with no column": (
        lambda r: patients(r, noise=0.05).drop(columns="person"),
        {},
        {"near-copies:val": "warning", "copies-within-split:train": "warning"},
    ),
    "dates": (
        lambda r: drifting(
            r, lambda day: {"sold": pd.Timestamp("2020") + pd.to_timedelta(day, "D")}
        ).sample(frac=1, random_state=0),
        {},
        {"undeclared-time:sold": "warning"},
    ),
    "numbered days": (
        lambda r: drifting(r, lambda day: {"dayOfTrial": day}),
        {},
        {"undeclared-time:dayOfTrial": "warning"},
    ),
    "copies in the test split": (
        lambda r: copied(r, 6),
        {},
        {"copies-across-splits:test-train": "error"},
    ),
    "copies in validation": (
        lambda r: copied(r, 30, "val"),
        {},
        {"copies-across-splits:val-train": "error"},
    ),
    "every row twice": (
        lambda r: pd.concat([table(r)] * 2),
        {},
        {"copies-within-split:train": "warning"},
    ),
    "conflicts": (
        lambda r: pd.concat([t := table(r), t[:60].assign(y=1 - t.y[:60])]),
        {},
        {"conflicting-labels": "warning"},
    ),
    "the target in words": (
        lambda r: with_column(r, outcome=lambda t: t.y.map({0: "kept", 1: "lost"})),
        {},
        {"target-in-inputs:outcome": "error"},
    ),
    "the target, blurred": (
        lambda r: with_column(r, score=lambda t: t.y + r.normal(0, 0.2, ROWS)),
        {},
        {"target-in-inputs:score": "warning"},
    ),
    "filled in afterwards": (
        lambda r: with_column(
            r, reason=lambda t: pd.Series(r.choice(["price", "moved"], ROWS)).where(t.y == 1)
        ),
        {},
        {"target-in-inputs:reason": "warning"},
    ),
    "the price with tax": (
        lambda r: with_column(
            r, y=lambda t: t.a + t.b + r.normal(size=ROWS), gross=lambda t: 1.2 * t.y
        ),
        {},
        {"target-in-inputs:gross": "error"},
    ),
    "shift": (shifted, {}, {"shift": "warning"}),
    "row numbers": (
        lambda r: with_column(r, number=np.arange(ROWS)),
        {},
        {"row-id-column:number": "warning"},
    ),
    "a class only in validation": (
        lambda r: (
            (t := sides(table(r)))
            .assign(y=t.colour.mask((t.side == "val") & (t.d > 1), "rare"))
            .drop(columns="colour")
        ),
        {},
        {"class-missing:train": "warning"},
    ),
    "a subgroup only in training": (
        lambda r: (t := sides(table(r))).assign(
            colour=t.colour.mask((t.side == "train") & (t.d > 2), "pink")
        ),
        {"subgroups": "colour"},
        {"subgroup-missing:colour.val": "warning"},
    ),
}
HEALTHY = {
    "plain": (table, {}),
    "small": (lambda r: table(r, 40), {}),
    "patients, declared": (patients, {"group": "person"}),
    "few patients with an age, declared": (
        lambda r: patients(r, 40, 15).assign(age=r.integers(20, 80, 40).repeat(15)),
        {"group": "person"},
    ),
    "postcodes": (postcodes, {}),
    "few answers, own split": (lambda r: sides(answers(r)), {}),
    "one copy in the test split": (lambda r: copied(r, 1), {}),
    "a cluster for each class": (blobs, {}),
    "one threshold": (lambda r: with_column(r, y=lambda t: (t.a > 0).astype(int)), {}),
    "a rounded cause": (
        lambda r: with_column(r, a=lambda t: t.a.round(1), y=lambda t: t.a + t.b / 3),
        {},
    ),
    "dates that do not matter": (
        lambda r: with_column(r, sold=pd.date_range("2020", periods=ROWS)),
        {},
    ),
    "sorted by a feature": (lambda r: table(r).sort_values("a"), {}),
    "gaps": (lambda r: with_column(r, a=lambda t: t.a.where(t.d > 0), f=np.nan), {}),
    "several labels": (
        lambda r: with_column(r, z=lambda t: (t.d + t.e > 0).astype(int)),
        {"target": ["y", "z"]},
    ),
    "no test set": (table, {"test_share": 0}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_and_stops_training_only_if_certain(name, rng, project):
    make, keys, expected = FAULTS[name]
    frame = make(rng)
    assert grave(audited(frame, **keys)).items() >= expected.items()
    stops = {f.waiver for f in before_training(frame, project, **keys) if f.severity == "error"}
    assert stops == {waiver for waiver, severity in expected.items() if severity == "error"}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_data_draws_notes_at_most(name, rng, project):
    make, keys = HEALTHY[name]
    frame = make(rng)
    assert grave(audited(frame, **keys)) == grave(before_training(frame, project, **keys)) == {}


def test_digits_draw_nothing_before_training(project):
    assert cheap_checks(prepare(load(["digits"]).data, project)) == []
    assert [finding.check for finding in heldout.audit("digits")] == ["constant-column"]


def test_training_stops_with_the_flag_and_the_waiver(rng):
    keys = keys_of(patients(rng, name="case no"))
    with pytest.raises(GuardError) as stop:
        heldout.train("table", **keys)
    assert "--data.group='case no'" in str(stop.value)
    assert stop.value.finding.waiver in str(stop.value)
    waived = heldout.audit("table", **keys, allow=[stop.value.finding.waiver])
    assert "undeclared-group" not in {finding.check for finding in waived}


def test_findings_give_their_numbers(rng):
    frame = shifted(rng)
    frame = pd.concat([frame, frame[frame.side == "train"][:40]])
    found = {finding.check: finding.message for finding in audited(frame)}
    assert found["shift"].endswith("most of all in 'e'.")
    assert "40 of 400 rows" in found["copies-within-split"]
    assert "effective number of rows is 360" in found["copies-within-split"]

    message = audited(patients(rng))[0].message
    mixed, apart = (
        float(word.strip(",")) for word in message.split() if word.startswith(("0.", "1."))
    )
    assert mixed > apart + 0.1


def test_near_copies_lower_the_effective_number_of_rows(rng):
    found = audited(patients(rng, 300, 4, noise=0.02), group="person")
    message = next(f.message for f in found if f.waiver == "copies-within-split:train")
    assert 180 < int(message.split()[-1].strip(".")) < 280  # 210 patients


@pytest.mark.parametrize("make", [patients, lambda r: copied(r, 30), answers])
def test_test_labels_make_no_difference(make, rng):
    frame = make(rng)
    frame = frame if "side" in frame else sides(frame)
    before = audited(frame)
    frame["y"] = np.where(frame.side == "test", rng.integers(2, size=len(frame)), frame.y)
    assert audited(frame) == before != []


def pictures(rng, project, change):
    for side, count in (("train", 120), ("val", 40)):
        for number in range(count):
            own = np.random.default_rng([number, side == "val"]).integers(40, 200, (6, 6))
            trained = np.random.default_rng([number, 0]).integers(40, 200, (6, 6))
            pixels = own if side == "train" else change(own, trained)
            folder = project / "images" / side / "ab"[number % 2]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).resize((24, 24)).save(folder / f"{number}.png")
    return heldout.audit("images", **{"data.source": "images", "data.test_share": 0})


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda own, trained: own, {}),
        (lambda own, trained: trained, {"copies-across-splits:val-train": "error"}),
        (lambda own, trained: trained + own // 30, {"near-copies:val": "warning"}),
        (lambda own, trained: own // 2, {"shift": "warning"}),
    ],
)
def test_images(change, expected, rng, project):
    assert grave(pictures(rng, project, change)) == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda own, trained: own, {}),
        (lambda own, trained: f" {trained.upper()}", {"copies-across-splits:val-train": "error"}),
        (
            lambda own, trained: f"{trained.rpartition(' ')[0]} {own.split()[0]}",
            {"near-copies:val": "warning"},
        ),
        (lambda own, trained: own[:20], {"shift": "warning"}),
    ],
)
def test_text(change, expected, rng):
    pytest.importorskip("tokenizers")
    texts = [
        " ".join(f"w{n}" for n in rng.integers(400, size=rng.integers(8, 20))) for _ in range(ROWS)
    ]
    frame = sides(pd.DataFrame({"text": texts, "y": rng.integers(2, size=ROWS)}))
    val = frame.index[frame.side == "val"]
    frame.loc[val, "y"] = frame.y[val - 1].to_numpy()
    frame.loc[val, "text"] = [change(texts[row], texts[row - 1]) for row in val]
    assert grave(audited(frame, "text", pretrained=None)) == expected


def test_the_cheap_checks_import_no_scikit_learn():
    code = "import sys, heldout.data.checks.leakage; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
