"""A file gives the same rows however it was saved, or else a question or its fault."""

import gzip
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from heldout.config.data import DataSettings
from heldout.data.loading import load, load_new
from heldout.data.prepare import prepare
from heldout.data.read.sources import read_source
from heldout.errors import UserError
from tests.data.tables import SIDES, checks, loaded, prepared, visits

FRAME = visits(90)
CLEAN = FRAME.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)


def spelt(column, spell, **options):
    return FRAME.assign(**{column: FRAME[column].map(spell)}).to_csv(index=False, **options)


SAVED = {
    "semicolons": FRAME.to_csv(index=False, sep=";"),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "bars": FRAME.to_csv(index=False, sep="|"),
    "runs of spaces": FRAME.assign(site=FRAME.site.map('"{}"'.format)).to_string(index=False),
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "sep line": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": f"{HEADER}\n\n   \n,,,,,,\n{BODY},,,,,,\n\n",
    "title": "Visits in 2024\n\n" + CLEAN,
    "padded title": "Visits;;;;;;\n;;;;;;\n" + FRAME.to_csv(index=False, sep=";", decimal=","),
    "units": f"{HEADER}\n,,,g,mg,,\n{BODY}",
    "single quotes": FRAME.to_csv(index=False, quotechar="'", quoting=2),
    "escapes": FRAME.to_csv(index=False, quoting=3, escapechar="\\"),
    "comments": "".join(f"# note {n}, of 40\n" for n in range(40)) + CLEAN,
    "twin column": pd.concat([FRAME, FRAME.dose], axis=1).to_csv(index=False),
    "joined files": FRAME[:50].to_csv(index=False) + "\ufeff" + FRAME[50:].to_csv(index=False),
    "spare separators": HEADER + "\n" + BODY.replace("\n", ",,\n"),
    "total": CLEAN + "Total,,,123456.7,45.1,,\n",
    "names": ", ".join(HEADER.upper().split(",")) + " \n" + BODY,
    "last separator": CLEAN.replace("\n", ",\n"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "thousands": spelt("weight", "{:,}".format),
    "money": spelt("weight", lambda x: f"${x:,}" if x > 0 else f"(${-x:,})"),
    "day first": spelt("day", "{:%d/%m/%Y}".format),
    "month first": spelt("day", "{:%m/%d/%y}".format),
    "dots": spelt("day", "{:%d.%m.%Y}".format),
    "month names": spelt("day", "{:%B %d, %Y}".format),
    "short month names": spelt("day", "{:%d-%b-%y}".format),
    "time zones": spelt("day", "{:%Y-%m-%d}T02:00:00+02:00".format),
}


NOTES = {
    "units": ["units-row"],
    "total": ["total-row"],
    "twin column": ["twin-columns"],
    "joined files": ["repeated-header"],
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """The clean file's rows and splits."""
    folder = tmp_path_factory.mktemp("clean")
    (folder / "data.csv").write_text(CLEAN)
    return prepare(DataSettings(str(folder / "data.csv"), target="y"), folder)


def assert_same(result, expected, notes=()):
    assert result.rows.table.columns == expected.rows.table.columns
    assert all(np.array_equal(result.index(s), expected.index(s)) for s in SIDES)
    assert np.array_equal(result.row_ids("test"), expected.row_ids("test"))
    assert checks(result) == list(notes)


@pytest.mark.parametrize("way", SAVED)
def test_a_file_saved_another_way_gives_the_same_rows_and_split(way, clean):
    assert_same(prepared(SAVED[way]), clean, NOTES.get(way, []))


def zipped(**members):
    with zipfile.ZipFile("scratch.zip", "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return Path("scratch.zip").read_bytes()


TEXT = FRAME.assign(day=FRAME.day.map(str))
ARFF = """% Visits
@relation visits
@attribute dose real
@attribute 'ward' {1,2}
@attribute y {no,yes}
@data
"""
FORMATS = {
    "a.parquet": FRAME.to_parquet,
    "a.jsonl": lambda: TEXT.to_json(orient="records", lines=True),
    "records.json": lambda: TEXT.to_json(orient="records", indent=1),
    "columns.json": TEXT.to_json,
    "index.json": lambda: TEXT.to_json(orient="index"),
    "split.json": lambda: TEXT.to_json(orient="split"),
    "lists.json": lambda: json.dumps(TEXT.to_dict("list")),
    "wrapped.json": lambda: json.dumps({"n": 90, "result": {"rows": TEXT.to_dict("records")}}),
    "a.csv.gz": lambda: gzip.compress(CLEAN.encode()),
    "a.zip": lambda: zipped(**{"in/a.csv": CLEAN, "README.txt": "x", "__MACOSX/._a.csv": "x"}),
    "a [1].CSV": lambda: CLEAN,
    "a.dat": lambda: CLEAN,
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_rows_and_split(name, clean):
    contents = FORMATS[name]()
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    result = prepared(None, name)
    assert_same(result, clean, ["json-list"] if name == "wrapped.json" else [])
    new, _ = load_new(name, "table", result.loaded.reading)
    assert new.table == result.rows.table.select(result.rows.features)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.json", '{"train": [["a", 1]],\n"test": [["b", 0]]}', "one JSON object with the keys"),
        ("a.json", "[[1, 2], [3, 4]]", "no names for its columns"),
        ("a.json", '[{"y": 1},\n{"y": }]', "line 2 of .* is not valid JSON"),
        ("a.jsonl", '{"y": 1}\n\n{"y": 2}\n{"y": \n', "line 4 of .* is not valid JSON"),
        ("a.jsonl", '{"y": 1}\n[2]\n', "line 2 of .* is no object"),
        ("a.arff", f"{ARFF}{{0 1, 3 2}}\n", "(?s)ARFF file.*Save it as CSV"),
        ("a.zip", {"train.csv": CLEAN, "test.csv": CLEAN}, "(?s)train.csv, test.csv.*Unzip"),
        ("a.zip", "PK", "cannot be unpacked"),
        ("a.parquet", CLEAN, "cannot be read: .*Parquet"),
        ("a.csv", CLEAN.encode("utf-16"), "encoding=utf-16"),
    ],
    ids=range(10),
)
def test_a_file_that_holds_no_table_is_refused_with_the_real_cause(name, contents, message):
    contents = zipped(**contents) if isinstance(contents, dict) else contents
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    with pytest.raises(UserError, match=message):
        prepared(None, name)


def test_arff_keeps_its_names_and_its_nominal_attributes():
    Path("a.arff").write_text(ARFF + "0.5,1,no\n?,?,yes\n" * 20)
    table = load(DataSettings(str(Path("a.arff").absolute()), target="y")).rows.table
    assert table[:2].to_pydict() == {"dose": [0.5, None], "ward": ["1", None], "y": ["no", "yes"]}


def test_one_line_of_json_lines_is_one_row():
    row = {"prompt": [{"content": "a"}], "completion": [{"content": "b"}]}
    Path("a.jsonl").write_text(json.dumps(row))
    assert read_source(str(Path("a.jsonl").absolute()), DataSettings()).table.to_pylist() == [row]


def test_rows_may_leave_out_their_last_empty_fields():
    frame = FRAME.assign(note=["late", None, None] * 30, more=[None, None, "a\nb"] * 30)
    full = frame.to_csv(index=False)
    result = loaded(re.sub(r",+\n", "\n", full))
    assert result.rows.table == loaded(full).rows.table
    assert result.findings[0].message.startswith("60 rows have fewer fields")


def test_r_gives_its_row_names_no_heading():
    result = loaded(FRAME.to_csv(index_label=False))
    assert result.rows.table.drop_columns("Unnamed: 0") == loaded(CLEAN).rows.table


SURVEY = "Owns a bike?,Which?,,,,y\n{}\n" + "No,Bus,,Car,,Yes\nYes,,Tram,,Taxi,No\n" * 30


def test_a_surveys_second_header_is_left_out_unless_it_is_said_to_be_data():
    text = SURVEY.format("Response,Bus,Tram,Car,Taxi,Response")
    result = loaded(text)
    assert (result.task.kind, checks(result)) == ("binary", ["second-header"])
    assert result.rows.origin["row"].to_pylist() == list(range(60))
    assert len(loaded(text, header_rows=1).task.labels) == 3
    rows, _ = load_new("data.csv", "table", result.reading, all_columns=True)
    assert rows.table["y"][:2].to_pylist() == [None, "Yes"]
    joined = loaded(text + text.replace("Which?", "WHICH?"))
    assert (len(joined.targets), joined.task.kind) == (120, "binary")


def test_a_first_row_that_may_be_a_second_header_is_a_question():
    text = SURVEY.format(",,,,,Response")
    with pytest.raises(UserError, match=r"(?s)'Response'.*header_rows=2.*header_rows=1"):
        loaded(text)
    assert loaded(text, header_rows=2).task.kind == "binary"
    assert checks(loaded(SURVEY.format("No,Bus,,,,Maybe"))) == []


@pytest.mark.parametrize("title", ["", "Results\n"])
def test_decimal_commas_in_every_column_are_not_taken_for_separators(title):
    frame = FRAME[["weight", "dose"]].assign(y=FRAME.dose + 1.5)
    result = loaded(title + frame.to_csv(index=False, sep=";", decimal=","))
    assert result.rows.table["weight"].to_pylist() == frame.weight.tolist()


def test_export_details_above_a_narrow_table_are_passed_over():
    result = loaded("Exported:,2024-05-01\n" + FRAME[["dose", "y"]].to_csv(index=False))
    assert result.rows.table["dose"].to_pylist() == FRAME.dose.tolist()


@pytest.mark.parametrize(
    ("cell", "reported"),
    [("n/a", False), ("#DIV/0!", False), ("?", False), ("inf", False), ("about 7", True)],
)
@pytest.mark.parametrize("values", [FRAME.weight, FRAME.index % 2], ids=["many", "two"])
def test_one_bad_cell_leaves_a_column_numeric(cell, reported, values):
    result = loaded(FRAME.assign(weight=[cell, *values[1:]]).to_csv(index=False))
    assert result.rows.table["weight"].to_pylist() == [None, *values[1:]]
    assert checks(result) == ["unreadable-cells"] * reported


def test_times_of_day_are_numbers_and_amounts_with_units_are_reported():
    result = loaded(FRAME.assign(at=["8:30", "23:59:59"] * 45, dose=FRAME.dose.map("{} mg".format)))
    assert result.rows.table["at"][:2].to_pylist() == [30_600, 86_399]
    assert checks(result) == ["numbers-as-text"]


def test_a_json_key_may_mix_numbers_and_text():
    frame = FRAME[["dose", "y"]].assign(weight=[*FRAME.weight[:-1], "n/a"])
    result = prepared(frame.to_json(orient="records", lines=True), "a.jsonl")
    assert result.rows.table["weight"].to_pylist() == [*FRAME.weight[:-1], None]


def test_codes_and_labels_keep_their_meaning():
    frame = FRAME.assign(y=["NA", "None", "null"] * 30, kids=["0", "1", "3+"] * 30)
    result = prepared(
        frame.assign(serial=["007", "7", *FRAME.serial[2:]]), id="serial", columns={"y": "na-label"}
    )
    table = result.rows.table
    assert set(result.task.labels) == {"NA", "None", "null"}
    assert table["serial"][:2].to_pylist() == ["007", "7"]
    assert table["patient"][35].as_py() == "007"
    assert set(table["site"].to_pylist()) == set(FRAME.site)
    assert table["kids"][:3].to_pylist() == ["0", "1", "3+"]


def test_an_ambiguous_date_is_refused_until_its_order_is_given():
    frame = FRAME.assign(day=["01/02/2024", "03/04/2024", "05/06/2024"] * 30).to_csv(index=False)
    with pytest.raises(UserError, match=r"(?s)'01/02/2024' in column 'day'.*data\.dayfirst"):
        prepared(frame)
    assert loaded(frame, dayfirst=True).rows.table["day"][0].as_py().month == 2
    assert "day" not in loaded(frame, drop=["day"]).rows.features


def test_an_ambiguous_number_is_refused_until_its_mark_is_given():
    text = FRAME[["y"]].assign(x=[f"1,{n + 100}" for n in range(90)]).to_csv(index=False, sep="\t")
    with pytest.raises(UserError, match=r"(?s)'1,100' in column 'x'.*data\.decimal"):
        prepared(text)
    assert loaded(text, decimal="comma").rows.table["x"][0].as_py() == 1.1
    assert loaded(text, decimal="point").rows.table["x"][0].as_py() == 1100


def test_another_encoding_is_refused_until_it_is_named(clean):
    Path("old.csv").write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(UserError, match=r"data\.encoding"):
        prepared(None, "old.csv")
    assert_same(prepared(None, "old.csv", encoding="cp1252"), clean)


BROKEN = {
    "is empty": ",,\n\n",
    "has no rows": HEADER + "\n",
    "has 8 fields, and its header has 7": CLEAN + "a,b,c,d,e,f,g,h\n",
    "two columns named 'dose'": CLEAN.replace("weight", "dose"),
    "is not utf-8 text": "PK\0\0y\n",
    "the limit is 20,000": ",".join(f"c{n}" for n in range(20_001)) + "\n" + "1," * 20_000 + "1\n",
    "in every row": FRAME.assign(y="no").to_csv(index=False),
    "Classes must repeat": FRAME.assign(y=FRAME.serial).to_csv(index=False),
    "only row ids are left": FRAME[["y"]].to_csv(),
    "fit in memory": "x,y\n" + "".join(f"{n}.5,c{n // 3}\n" for n in range(39_000)),
    "only 2 distinct rows": "x,y\n1,a\n2,b\n",
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_is_refused_with_its_cause(message):
    with pytest.raises(UserError, match=re.escape(message)):
        prepared(BROKEN[message])
    assert not Path("splits").exists()


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(UserError, match="Did you mean 'weight'"):
        prepared(CLEAN, drop=["wieght"])
    with pytest.raises(UserError, match=r"Did you mean 'data\.csv'"):
        prepared(None, "dta.csv")


def test_vectors_and_records_become_columns():
    table = pa.table(
        {
            "v": np.stack([FRAME.dose, FRAME.weight], axis=1).tolist(),
            "r": [{"site": site} for site in FRAME.site],
            "grade": pd.Categorical(FRAME.index % 3),
            "y": FRAME.y,
        }
    )
    pq.write_table(table, "a.parquet")
    rows = prepared(None, "a.parquet").rows
    assert rows.features == ["v[0]", "v[1]", "r.site", "grade"]
    assert rows.table["v[1]"].to_pylist() == FRAME.weight.tolist()
    without = prepared(None, "a.parquet", drop=["v", "r"])
    assert (without.rows.features, without.findings) == (["grade"], [])


def test_a_file_without_a_header_is_refused_until_that_is_said():
    with pytest.raises(UserError, match=r"header=false --data\.target=column7"):
        loaded(BODY, target=FRAME.y[0])
    assert len(loaded(BODY, header=False, target="column7").rows.table) == 90
    years = FRAME[["weight", "dose", "y"]].set_axis([2023, 2024, "y"], axis=1)
    assert loaded(years.to_csv(index=False)).rows.features == ["2023", "2024"]


@pytest.mark.parametrize("row", ["{y},{text}", "{text},{y}", "{y}\t{text}"])
@pytest.mark.parametrize("closing", [{}, {11: 'red"'}, {70: 'red"'}, {70: 'a "red" one'}])
def test_stray_quotes_swallow_no_rows(row, closing):
    texts = {n: f"item {n} in blue" for n in range(90)} | {10: '"big shoe'} | closing
    lines = [row.format(y=y, text=text) for y, text in zip(FRAME.y, texts.values(), strict=True)]
    result = loaded("\n".join([row.format(y="y", text="text"), *lines, ""]))
    assert result.rows.table["y"].to_pylist() == FRAME.y.tolist()
    assert "line 12" in result.findings[0].message


def test_cells_may_span_lines_and_be_huge():
    texts = ["Dear all,\nWell, no.\n\nYours, me", "x" * 10**6, *FRAME.site[2:]]
    result = loaded(pd.DataFrame({"y": FRAME.y, "text": texts}).to_csv(index=False))
    assert (result.rows.table["text"].to_pylist(), result.findings) == (texts, [])


@pytest.mark.parametrize("cells", [["a", "", "b, c", "d"], ["a", '"b', "c", "d"]])
def test_each_line_of_a_single_column_is_a_row_to_predict(cells):
    reading = loaded(FRAME[["site", "y"]]).reading
    Path("new.csv").write_text("\n".join(["site", *cells, ""]))
    found = load_new("new.csv", "table", reading)[0].table["site"].to_pylist()
    assert found == [cell.strip('"') or None for cell in cells]


@pytest.mark.parametrize(
    ("name", "values", "kept"),
    [
        ("", np.arange(90), False),
        ("", np.arange(90) % 45, False),
        ("ticket", np.random.default_rng(0).permutation(90) + 500, False),
        ("customer", np.cumsum(FRAME.dose * 900 + 1).round() + 10**6, False),
        ("OrderID", (FRAME.dose * 10**8).round(), False),
        ("price", (FRAME.dose * 10**8).round(), True),
        ("population", np.sort(FRAME.dose**4 * 10**12).round(), True),
        ("hour", np.arange(90) % 24, True),
    ],
)
def test_counters_and_ids_are_no_features_but_measurements_are(name, values, kept):
    text = FRAME[["weight", "y"]].assign(**{name: values}).to_csv(index=False)
    result = loaded(text)
    assert (len(result.rows.features), checks(result)) == (1 + kept, ["row-id"] * (not kept))
    assert len(loaded(text, keep=result.rows.table.column_names[-1:]).rows.features) == 2


def test_text_that_only_looks_like_dates_or_holds_vectors_is_not_lost():
    times = [f"{n % 24:02}.00.00" for n in range(90)]
    vectors = [str(np.array([x, 1])) if x > 0.5 else f"[{x}, 1]" for x in FRAME.dose]
    result = loaded(FRAME.assign(at=times, v=vectors).to_csv(index=False))
    assert result.rows.table["at"].to_pylist() == times
    assert result.rows.table["v[0]"].to_pylist() == FRAME.dose.tolist()
    assert (
        load_new("data.csv", "table", result.reading)[0].table["v[0]"] == result.rows.table["v[0]"]
    )
