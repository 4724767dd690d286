import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import heldout
from heldout.data.prepare import prepare
from heldout.probes.checks import cheap_checks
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
    "patients": (patients, {}, {"groups-across-splits:person": "error"}),
    "patients, column dropped": (
        patients,
        {"drop": "person"},
        {"groups-across-splits:person": "error"},
    ),
    "patients numbered by outcome": (
        lambda r: (p := patients(r).sort_values(["y", "person"])).assign(
            person=pd.factorize(p.person)[0]
        ),
        {},
        {"groups-across-splits:person": "error"},
    ),
    "patients measured anew": (
        lambda r: (p := patients(r)).assign(
            y=3 * r.normal(size=100).repeat(6) + r.normal(size=len(p))
        ),
        {},
        {"groups-across-splits:person": "warning"},
    ),
    "a dozen patients": (
        lambda r: patients(r, 12, 50).assign(y=np.arange(ROWS) // 50 % 2),
        {},
        {"groups-across-splits:person": "error"},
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
        {"test-in-training:test": "error"},
    ),
    "copies in validation": (
        lambda r: copied(r, 30, "val"),
        {},
        {"validation-in-training:val": "error"},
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
    "the sign of one column": (
        lambda r: with_column(r, y=lambda t: (t.a > 0).astype(int)),
        {},
        {"target-in-inputs:a": "warning"},
    ),
    "two columns that differ by the target": (
        lambda r: with_column(r, asked=r.normal(0, 9, ROWS), paid=lambda t: t.asked + t.y),
        {},
        {"target-in-inputs": "warning"},
    ),
    "numbered people with nothing else in common": (
        lambda r: with_column(r, nr=np.arange(ROWS) // 6 * 7, y=r.normal(size=100).repeat(6)).eval(
            "y = y + a / 2"
        ),
        {},
        {"groups-across-splits:nr": "warning"},
    ),
    "labels numbered differently": (
        lambda r: (t := sides(table(r))).assign(y=t.y.mask(t.side == "val", 1 - t.y)),
        {},
        {"labels-swapped:val": "warning"},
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
    "a duration": (
        lambda r: with_column(r, time=lambda t: np.exp(t.y + r.normal(size=ROWS)).round(1)),
        {},
    ),
    "the day of the month": (
        lambda r: with_column(r, day=np.arange(ROWS) % 30 + 1, y=lambda t: t.a + t.day**2 / 200),
        {},
    ),
    "patients with a new label at each visit": (
        lambda r: (p := patients(r, noise=0.05)).assign(y=r.integers(2, size=len(p))),
        {},
    ),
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
    found = audited(frame, **keys)
    for waiver, severity in expected.items():
        assert any(f.waived_by([waiver]) and f.severity == severity for f in found), found
    errors = {waiver for waiver, severity in expected.items() if severity == "error"}
    if errors:  # `train` runs a part of the audit, so it has no error that the audit lacks
        found = before_training(frame, project, **keys)
    assert {f.waiver for f in found if f.severity == "error"} == errors


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_data_draws_notes_at_most(name, rng):
    make, keys = HEALTHY[name]
    frame = make(rng)
    found = grave(audited(frame, **keys))
    assert found.keys() <= ({"copies-within-split:train"} if "each visit" in name else set())


def test_digits_draw_only_the_note_on_their_strongest_columns(project):
    (finding,) = cheap_checks(prepare(load(["digits"]).data, project))
    assert (finding.check, finding.severity) == ("strongest-columns", "note")
    assert {each.check for each in heldout.audit("digits")} == {finding.check, "constant-column"}


def test_training_stops_with_the_flag_and_the_waiver(rng):
    keys = keys_of(patients(rng, name="case no"))
    with pytest.raises(GuardError) as stop:
        heldout.train("table", **keys)
    assert "--data.group='case no'" in str(stop.value)
    assert stop.value.finding.waiver in str(stop.value)
    waived = heldout.audit("table", **keys, allow=[stop.value.finding.waiver])
    assert "groups-across-splits" not in {finding.check for finding in waived}


def test_the_audit_shows_how_each_column_was_read(rng):
    found = audited(table(rng, 100))
    kinds = {each["column"]: each["kind"] for each in found.to_json()["columns"]}
    assert (kinds["a"], kinds["colour"]) == ("number", "category")
    assert "colour" in str(found) and str(found).endswith("No errors or warnings.")


def test_findings_give_their_numbers(rng):
    frame = shifted(rng)
    frame = pd.concat([frame, frame[frame.side == "train"][:40]])
    found = {finding.check: finding.message for finding in audited(frame)}
    assert re.fullmatch(r"e > \S+ in \d+% of the validation rows, and in \d+% .*", found["shift"])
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


@pytest.mark.parametrize(("light", "expected"), [(1, {}), (0.5, {"shift": "warning"})])
def test_darker_validation_images_are_a_shift(light, expected, rng, project):
    for side, count, factor in (("train", 120, 1), ("val", 40, light)):
        for number in range(count):
            folder = project / "images" / side / "ab"[number % 2]
            folder.mkdir(parents=True, exist_ok=True)
            pixels = (factor * rng.integers(40, 200, (6, 6))).astype(np.uint8)
            Image.fromarray(pixels).resize((24, 24)).save(folder / f"{number}.png")
    found = heldout.audit("images", **{"data.source": "images", "data.test_share": 0})
    assert grave(found) == expected


@pytest.mark.parametrize(("length", "expected"), [(None, {}), (20, {"shift": "warning"})])
def test_shorter_validation_texts_are_a_shift(length, expected, rng):
    pytest.importorskip("tokenizers")
    texts = [" ".join(f"w{n}" for n in rng.integers(400, size=12)) for _ in range(ROWS)]
    frame = sides(pd.DataFrame({"text": texts, "y": rng.integers(2, size=ROWS)}))
    frame["text"] = frame.text.mask(frame.side == "val", frame.text.str[:length])
    assert grave(audited(frame, "text", pretrained=None)) == expected


def test_near_copies_of_texts_lower_the_effective_number_of_rows(rng):
    pytest.importorskip("tokenizers")
    texts = [" ".join(f"w{n}" for n in rng.integers(400, size=12)) for _ in range(60)]
    replies = [prefix + text for text in texts for prefix in ("", "RE: ", "Fwd: ")]
    frame = pd.DataFrame({"text": replies, "y": np.arange(180) // 3 % 2})
    (finding,) = [f for f in audited(frame, "text", pretrained=None) if f.severity != "note"]
    assert finding.message.endswith("The effective number of rows is about 42.")


def test_a_label_written_into_the_text_is_named(rng):
    pytest.importorskip("tokenizers")
    y = rng.choice(["refund", "login", "billing", "other"], ROWS)
    texts = [f"[{each}] " + " ".join(f"w{n}" for n in rng.integers(99, size=9)) for each in y]
    found = audited(pd.DataFrame({"text": texts, "y": y}), "text", pretrained=None)
    assert found[0].check == "target-in-inputs" and "the word refund" in found[0].message


def test_what_pictures_show_is_no_leak():
    found = heldout.audit("images", **{"data.source": "digits", "data.fraction": 0.3})
    assert "target-in-inputs" not in {finding.check for finding in found}


def test_a_class_that_the_resolution_gives_away(rng, project):
    for number in range(80):
        (folder := project / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(rng.integers(256, size=(6, 6), dtype=np.uint8))
        picture.resize((24 + 8 * (number % 2),) * 2).save(folder / f"{number}.png")
    found = heldout.audit("images", **{"data.source": "images"})
    assert grave(found) == {"target-in-inputs:resolution": "warning"}


def test_an_amount_that_is_mostly_zero_is_no_group_though_its_values_tell_the_target(project, rng):
    frame = table(rng, 6000)
    amounts = rng.integers(1, 120, len(frame)) * (rng.random(len(frame)) < 0.2)
    first, second = frame["y"].unique()[:2]
    told = np.where(rng.random(120)[amounts] < 0.5, first, second)
    frame = frame.assign(refund=25 * amounts, y=np.where(amounts > 0, told, frame["y"]))
    assert grave(before_training(frame, project)) == {}
