"""Each column's kind, format and role: the rules, the questions, and the user's corrections."""

import re
import shlex
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import heldout
from heldout import recipe
from heldout.config.data import DataSettings
from heldout.data.encode.table import TableEncoder
from heldout.data.loading import load, load_new
from heldout.data.read.dates import parse_dates
from heldout.data.read.durations import parse_durations
from heldout.data.read.questions import UnclearData
from heldout.data.read.targets import known_targets
from heldout.data.schema import Schema, describe
from heldout.errors import UserError
from tests.data.tables import checks, loaded, trained, visits, whole

FRAME = visits(90)[["dose", "y"]]
BIRTHS = [date(1940 + n % 59, 1 + n % 12, 1 + n % 28) for n in range(90)]


def csv(sep=",", **columns):
    filled = {name: (list(cells) * 90)[:90] for name, cells in columns.items()}
    return FRAME.assign(**filled).to_csv(index=False, sep=sep)


def cells(result, name="x"):
    return result.rows.table[name].to_pylist()


def offered(text, **settings):
    """The flags in the questions about a file, and the file as each of them reads it."""
    with pytest.raises(UnclearData) as asked:
        loaded(text, **settings)
    return re.findall(r"^    (--\S.*?)  ", str(asked.value), re.MULTILINE)


def answered(text, *flags, **settings):
    """The file as it is read once these flags have been through a shell and a recipe."""
    keys = dict(word[2:].split("=", 1) for flag in flags for word in shlex.split(flag))
    given = vars(recipe.load(["table"], keys).data)
    changed = {key: value for key, value in given.items() if f"data.{key}" in keys}
    return loaded(text, **settings, **changed, columns=given["columns"])


def fitted(result):
    return TableEncoder.fit(result.rows, np.arange(len(result.targets)), result.settings)


def encoded(result, encoder, data):
    rows, _ = load_new(data, "table", result.reading)
    return whole(encoder.inputs(rows, np.arange(len(rows.table))))


@pytest.mark.parametrize("na", ["NA", "N/A", "nan", "NULL", "?"])
def test_na_among_labels_is_a_question(na):
    text = csv(y=["kept", "gone", "kept", "gone", na])
    missing, label = (answered(text, flag) for flag in offered(text))
    assert (missing.task.kind, missing.usable.sum()) == ("binary", 72)
    assert (set(label.task.labels), label.usable.sum()) == ({"kept", "gone", na}, 90)
    assert loaded(text, missing=[na]).task.kind == "binary"


def test_na_among_a_files_numbers_shows_that_it_means_missing():
    text = csv(y=["kept", "gone", "NA"], x=[1.5, 2.5, 3.5, "NA"])
    result = loaded(text)
    assert (result.task.kind, checks(result)) == ("binary", ["na-target", "missing-target"])
    assert len(answered(text, result.findings[0].fix.split()[-1]).task.labels) == 3


@pytest.mark.parametrize("between", [" ", ",", ", "])
def test_commas_or_spaces_within_labels_are_a_question(between):
    tags = [["rust"], ["moss"], ["ice"], ["rust", "moss"], ["moss", "ice"], ["rust", "moss", "ice"]]
    text = csv(y=map(between.join, tags))
    one, several = (answered(text, flag) for flag in offered(text))
    assert (one.task.kind, len(one.task.labels)) == ("multiclass", 6)
    assert (several.task.kind, several.task.labels) == ("multilabel", ("ice", "moss", "rust"))
    new, _ = load_new({"dose": [1], "y": [f"ice{between}rust"]}, "table", several.reading, True)
    assert known_targets(new.table, ["y"], several.task)[0].tolist() == [[1, 0, 1]]


def test_a_survey_scale_is_never_taken_apart_in_silence():
    text = csv(y=["Agree", "Agree, strongly", "Disagree", "Disagree, strongly"])
    assert len(answered(text, offered(text)[0]).task.labels) == 4


@pytest.mark.parametrize(
    "labels",
    [
        ["very good", "good", "bad", "very bad"],
        ["Lyon, France", "Nice, France", "Bern, Switzerland"],
        ["New York", "York", "New Delhi"],
        ["none", "mild", "severe"],
    ],
)
def test_ordinary_labels_draw_no_question(labels):
    assert set(loaded(csv(y=labels)).task.labels) == set(labels)


@pytest.mark.parametrize(("sep", "mark"), [("\t", "."), (",", "."), (";", ",")])
def test_a_mark_that_always_has_three_digits_after_it_is_a_question(sep, mark):
    frame = pd.DataFrame({"x": ["950", f"740{mark}311", f"12{mark}400"] * 30, "y": FRAME.y})
    text = frame.to_csv(index=False, sep=sep)
    readings = {tuple(cells(answered(text, flag))[:2]) for flag in offered(text)}
    assert readings == {(950, 740.311), (950, 740_311)}


def test_another_columns_decimals_do_not_settle_bare_numbers_beside_three_digits():
    assert offered(csv("\t", x=["950", "740.311"]))[0] == "--data.decimal=point"


@pytest.mark.parametrize(
    ("written", "values"),
    [
        (["950", "740,311"], [950, 740_311]),
        (["950", "740.311", "0.5"], [950, 740.311, 0.5]),
        (["12.500", "740.311"], [12.5, 740.311]),
        (["1950", "950", "740.311"], [1950, 950, 740.311]),
    ],
)
def test_a_mark_that_the_file_explains_is_no_question(written, values):
    assert cells(loaded(csv(x=written)))[: len(values)] == values


@pytest.mark.parametrize("spelling", ["%d/%m/%y", "%m/%d/%y", "%d-%b-%y", "%b %d, %y", "%d%b%y"])
def test_two_digit_years_that_may_lie_in_the_future_are_a_question(spelling):
    text = csv(**{"born on": [day.strftime(spelling) for day in BIRTHS]})
    past = answered(text, offered(text)[0])
    assert [day.date() for day in cells(past, "born on")] == BIRTHS
    new = {"dose": [1], "born on": [date(1945, 3, 20).strftime(spelling)]}
    assert load_new(new, "table", past.reading)[0].table["born on"][0].as_py().year == 1945


def test_without_a_first_year_two_digits_are_read_as_earlier_releases_read_them():
    dates = parse_dates(pa.array(["1/31/69", "1/31/70"]), "month").to_pylist()
    assert [day.year for day in dates] == [2069, 1970]


def test_race_times_with_and_without_hours_are_a_question():
    text = csv(x=["59:30", "1:02:10", "48:00"])
    assert cells(answered(text, offered(text)[0]))[:3] == [3570, 3730, 2880]


def test_all_of_a_files_questions_come_in_one_message():
    text = csv(
        "\t",
        x=["950", "740.311"],
        born=[f"{day:%d/%m/%y}" for day in BIRTHS],
        y=["a", "b", "NA"],
    )
    flags = offered(text)
    assert len(flags) == 6
    result = answered(text, *flags[::2])
    assert (result.task.labels, cells(result, "born")[0].year) == (("a", "b"), 1940)


def test_a_column_that_is_left_out_draws_no_question():
    text = csv("\t", x=["950", "740.311"], born=[f"{day:%d/%m/%y}" for day in BIRTHS])
    assert loaded(text, drop=["x", "born"]).rows.features == ["dose"]


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        ("2h 50m", 10_200),
        ("2 hrs, 5 mins", 7500),
        ("45m", 2700),
        ("1.5 hours", 5400),
        ("2h50", 10_200),
        ("1 day, 7:12:00", 112_320),
        ("0 days 02:50:00", 10_200),
        ("-1 days +23:00:00", -3600),
        ("131:00:05", 471_605),
        ("1:23.5", 83.5),
        ("PT1H30M", 5400),
        ("P1DT2H", 93_600),
        ("0", 0),
        ("12", np.nan),
        ("2H23", np.nan),
        ("P5M", np.nan),
        ("soon", np.nan),
        ("", np.nan),
    ],
)
def test_a_duration_is_read_in_seconds(written, seconds):
    np.testing.assert_equal(parse_durations(pa.array([written, None])), [seconds, np.nan])


def test_a_duration_is_the_same_in_every_format():
    spans = pd.to_timedelta(np.arange(90) * 47, "min")
    result = loaded(FRAME.assign(x=spans))
    assert (result.schema["x"].kind, cells(result)) == ("duration", spans.total_seconds().tolist())
    for written in (map(str, spans), (f"{n // 60}h {n % 60}m" for n in np.arange(90) * 47)):
        assert cells(loaded(csv(x=written))) == cells(result)


@pytest.mark.parametrize("spelling", ["{} Lakh", "{}kg", "USD {}", "{} ft 3 in"])
def test_amounts_that_became_categories_are_named_however_few_cells_are_filled(spelling):
    frame = visits(2500)[["dose", "y"]]
    filled = [spelling.format(n / 4) if n % 17 == 0 else None for n in range(2500)]
    assert checks(loaded(frame.assign(x=filled).to_csv(index=False))) == ["numbers-as-text"]


def test_amounts_and_durations_that_never_repeat_are_not_passed_off_as_ids():
    result = loaded(csv(x=[f"{n}.5kg" for n in range(90)], took=[f"{n} min" for n in range(90)]))
    assert (result.rows.features, checks(result)) == (
        ["dose", "took"],
        ["row-id", "numbers-as-text"],
    )


def test_the_fixes_for_numbers_that_a_leading_zero_made_categories_work():
    text = csv(x=["07", *range(90, 120)])
    as_numbers, as_categories = re.findall(r"--data[^;]+", loaded(text).findings[0].fix)
    assert cells(answered(text, as_numbers))[:3] == [7, 90, 91]
    assert answered(text, as_categories).findings == []


@pytest.mark.parametrize("spelling", ["E{}.9", "{}A", "{:05}", "Store {}", "{} {} St"])
def test_codes_are_not_taken_for_amounts(spelling):
    result = loaded(csv(x=[spelling.format(n * 997, chr(65 + n % 26)) for n in range(30)]))
    assert (result.schema["x"].kind, result.findings) == ("category", [])


def test_values_that_differ_in_training_stay_apart():
    codes = ["E11", "E11.0", "0123", "123", "AB-1", "ab1", "Oslo", "OSLO"]
    result = loaded(csv(x=[*codes * 11, "E11", "oslo"]))
    x = encoded(result, fitted(result), {"x": [*codes, "oslo"], "dose": [0.5] * 9})
    assert len(x.unique(dim=0)) == 9


def test_an_unseen_spelling_takes_the_nearest_category():
    result = loaded(csv(x=["E11", "E11", "E11.0"], member=["yes", "no"], flag=[1, 0]))
    known = {"dose": [1, 1], "x": ["E11.0", "E11"], "member": ["yes", "no"], "flag": [1, 0]}
    encoder = fitted(result)
    for truths in (["True", "FALSE"], [True, False], [1, 0], ["Yes", "No"]):
        respelt = known | {"x": ["e11.0", "e-11"], "member": truths, "flag": truths}
        assert torch.equal(encoded(result, encoder, respelt), encoded(result, encoder, known))


@pytest.mark.parametrize("trained", [[0, 1], ["no", "yes"], [False, True]])
@pytest.mark.parametrize("given", [[1, 0], ["yes", "no"], ["True", "False"], [True, False]])
def test_new_labels_may_say_yes_in_another_way(trained, given):
    result = loaded(csv(y=trained))
    rows, _ = load_new({"dose": [1, 2], "y": given}, "table", result.reading, all_columns=True)
    assert known_targets(rows.table, ["y"], result.task)[0].tolist() == [1, 0]


@pytest.mark.parametrize("per_second", [1, 10**3, 10**9])
@pytest.mark.parametrize("days", [BIRTHS, [day.replace(2023) for day in BIRTHS]])
def test_new_dates_may_be_counted_from_1970(per_second, days):
    result = loaded(csv(x=days))
    counts = [(day - date(1970, 1, 1)).days * 86_400 * per_second for day in days[:20]]
    rows, _ = load_new({"dose": [1] * 20, "x": counts}, "table", result.reading)
    assert (rows.table["x"].to_pylist(), rows.findings) == (cells(result)[:20], [])


def test_a_csv_files_milliseconds_are_dates_when_it_is_said():
    frame = pd.DataFrame({"ms": [1701731136370, None, 1685232000000], "y": [1.5, 2, 3]})
    text = frame.astype({"ms": "Int64"}).to_csv(index=False)
    read = loaded(text, columns={"ms": "epoch-ms"}).rows.table["ms"].to_pandas()
    assert read.astype(str).tolist() == pd.to_datetime(frame.ms, unit="ms").astype(str).tolist()


def test_pandas_milliseconds_are_dates_in_training_too():
    counts = [(day - date(1970, 1, 1)).days * 86_400_000 for day in BIRTHS]
    assert [day.date() for day in cells(loaded(FRAME.assign(x=counts)))] == BIRTHS


def test_lists_of_tags_are_read_as_words_in_one_row_as_in_many():
    result = loaded(FRAME.assign(x=[["rail", "farm"], ["farm"], []] * 30))
    encoder = fitted(result)
    assert set(encoder.words["x"]) == {"rail", "farm"}
    x = encoded(result, encoder, {"dose": [1, 1], "x": [["rail", "farm"], []]})
    assert torch.equal(encoded(result, encoder, {"dose": 1, "x": ["rail", "farm"]}), x[:1])
    assert torch.equal(encoded(result, encoder, {"dose": 1, "x": []}), x[1:])


def test_nested_lists_are_refused_with_a_fix_that_works():
    frame = FRAME.assign(x=[[{"a": 1}], [{"a": 1}, {"a": 2}]] * 45)
    with pytest.raises(UserError, match=r"(?s)lists of different lengths.*--data\.drop=x,"):
        loaded(frame)
    assert loaded(frame, drop=["x"]).rows.features == ["dose"]


def test_a_column_can_be_corrected():
    text = csv(**{"zip.code": [75_001, 69_002], "n": ["007", "12"], "row": range(90), "k": "ab"})
    columns = {"ZIP.code": "category", "n": "number", "row": "feature", "k": "drop"}
    result = loaded(text, columns=columns)
    assert result.rows.features == ["dose", "zip.code", "n", "row"]
    assert (cells(result, "zip.code")[0], cells(result, "n")[0]) == ("75001", 7)
    assert loaded(text, columns={"row": "id"}).settings.id == "row"


@pytest.mark.parametrize(("kind", "task"), [("number", "regression"), ("category", "multiclass")])
def test_a_targets_kind_settles_its_task(kind, task):
    result = loaded(csv(y=[1, 2, 3]), columns={"y": kind})
    assert (result.task.kind, result.findings) == (task, [])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"dos": "number"}, "Did you mean 'dose'"),
        ({"dose": "colour"}, "Kinds: number"),
        ({"dose": "years-from-"}, "years-from-1930"),
        ({"dose": "number,day-first"}, "contradicts itself"),
        ({"dose": "group"}, "--data.group=dose"),
        ({"dose": "labels"}, "only a target can"),
        ({"y": "drop"}, "is the target"),
    ],
)
def test_a_wrong_correction_is_refused(columns, message):
    with pytest.raises(UserError, match=message):
        loaded(FRAME, columns=columns)


def test_the_schema_is_shown_with_cells_of_training_rows_only():
    days = [f"{n % 28 + 1}/02/2024" for n in range(90)]
    result = loaded(csv(id=range(90), day=days, price=[f"${n},250.5" for n in range(1, 91)]))
    assert describe.summary(result) == [
        "Features: 2 numbers (dose, price), 1 date (day). Left out: id (row id).",
        "Formats: day-first (day).",
    ]
    rows = describe.table(result, np.arange(4, 90))
    assert [list(row.values()) for row in rows[2:]] == [
        ["id", "row id", "number", "", "4", "4"],
        ["day", "feature", "date", "day-first", "5/02/2024", "2024-02-05"],
        ["price", "feature", "number", "", "$5,250.5", "5250.5"],
    ]
    assert re.search(r"price +feature +number +\$5,250.5 +5250.5", describe.table_text(rows))
    assert Schema.from_state(result.reading) == result.schema


def release_2(features, others):
    """How release 0.2.0 stored the columns of a file."""
    hints = {"decimal": {"x": "point"}, "dayfirst": {"born": True}, "sizes": {}}
    options = {"header": None, "multiline": None, "missing": [], "id": None}
    return {"features": features, "others": others, "hints": hints, **options}


def test_an_earlier_releases_run_reads_its_source_as_it_did():
    text = csv(
        "\t",
        x=["950", "740.311"],
        born=[f"{day:%d/%m/%y}" for day in BIRTHS],
        took=["2h 50m", "1h 5m"],
        y=["a b", "a", "b", "NA"],
    )
    Path("data.csv").write_text(text + text)
    reading = release_2({"x": "number", "born": "date", "took": "text"}, {"y": "text"})
    settings = DataSettings(str(Path("data.csv").absolute()), target="y", task="multilabel")
    result = load(settings, reading, again=True)
    assert len(result.targets) == 181
    assert result.rows.table.select(["x", "born", "took", "y"])[1:2].to_pylist() == [
        {"x": 740.311, "born": datetime(2041, 2, 2), "took": "1h 5m", "y": "a"}
    ]
    assert set(result.task.labels) == {"a b", "a", "b", "NA", "y"}
    assert Schema.from_state(result.reading).keeps_all_rows


def test_an_earlier_releases_run_keeps_the_single_quotes_that_it_took_as_text():
    Path("data.csv").write_text("'first name',x,y\n" + "'Ann Lee',0.5,a\nBo,1.5,b\n" * 10)
    reading = release_2({"'first name'": "text", "x": "number"}, {"y": "text"})
    settings = DataSettings(str(Path("data.csv").absolute()), target="y")
    for rows in (
        load(settings, reading, again=True).rows,
        load_new("data.csv", "table", reading)[0],
    ):
        assert rows.table["'first name'"][:2].to_pylist() == ["'Ann Lee'", "Bo"]
    assert load(settings).rows.table["first name"][0].as_py() == "Ann Lee"


def test_an_earlier_releases_encoder_matches_categories_as_it_did():
    result = loaded(csv(x=["yes", "no"]))
    encoder = TableEncoder.from_state(fitted(result).state() | {"version": 2})
    again = TableEncoder.from_state(encoder.state())
    x = encoded(result, again, {"dose": [1] * 4, "x": ["yes", "YES", "True", "other"]})
    assert [torch.equal(x[0], row) for row in x] == [True, True, False, False]


def test_predictions_carry_the_columns_that_were_left_out_as_ids():
    frame = visits(90)[["serial", "dose", "y"]]
    frame.to_csv("data.csv")
    run = trained("table", {"data.source": "data.csv", "data.target": "y", "trainer.max_epochs": 1})
    for _ in range(2):  # the second replaces the first
        heldout.predict(run, "data.csv", "p.csv")
    assert list(pd.read_csv("p.csv"))[:3] == ["Unnamed: 0", "serial", "prediction"]
    assert heldout.predict(run, {"dose": 0.5}).column_names[0] == "prediction"

    for kind in (pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())):
        heldout.predict(run, pa.table({"serial": pa.array(["=1+1"], kind), "dose": [1]}), "q.csv")
        assert pd.read_csv("q.csv")["serial"].tolist() == ["'=1+1"]
