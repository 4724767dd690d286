"""Overlaps between a benchmark and training texts."""

import random

import pyarrow as pa
import pytest

import heldout
from heldout.probes import overlap
from heldout.probes.overlap import find_overlaps
from tests.sft.samples import write_lines

INSTRUCTION = "Read the question below with care, and answer it step by step. " * 3


def questions(count, seed, words=14):
    draw = random.Random(seed)
    return [" ".join(f"w{draw.randrange(300)}" for _ in range(words)) + "?" for _ in range(count)]


def found(benchmark, training):
    columns = (pa.chunked_array([texts], pa.string()) for texts in (benchmark, training))
    return {each.row: each.training_row for each in find_overlaps(*columns)}


@pytest.mark.parametrize(
    "changed",
    [
        str,
        lambda text: "Please solve this one for me: " + text,
        lambda text: f"Q: {text} Be brief. A:",
        lambda text: text.upper().replace(" ", " \n ").replace("?", " ?"),
        lambda text: text.rsplit(maxsplit=1)[0] + " other",
    ],
)
@pytest.mark.parametrize("instruction", ["", INSTRUCTION])
def test_planted_rows_are_found_with_their_match_and_no_others(changed, instruction, monkeypatch):
    monkeypatch.setattr(overlap, "CHUNK", 64)
    benchmark = questions(50, seed=0)
    training = [*questions(200, seed=1), *map(changed, benchmark[10:20])]
    benchmark, training = ([instruction + text for text in side] for side in (benchmark, training))
    assert found(benchmark, training) == {row: row + 190 for row in range(10, 20)}


def test_a_benchmark_of_one_row_is_not_fooled_by_an_instruction():
    training = [INSTRUCTION + text for text in questions(50, seed=1, words=5)]
    assert found([INSTRUCTION + "what is new here"], training) == {}
    assert found([training[7]], training) == {0: 7}


def test_a_row_that_training_repeats_often_is_no_template():
    (question,) = questions(1, seed=0)
    training = [*questions(20, seed=1), *(f"Try {n}: {question}" for n in range(20))]
    assert found([question], training) == {0: 20}


def test_short_texts_overlap_only_whole():
    training = ["thank you", "Question: who wrote Hamlet first", "who wrote Emma first", None, ""]
    benchmark = [
        "Thank  you!",
        "who wrote hamlet first?",
        "who wrote Ulysses first",
        "you",
        "",
        None,
    ]
    assert found(benchmark, training) == {0: 0, 1: 1}
    assert found(["Task 1: who wrote Emma first"], training) == {0: 2}
    assert found(["a"], ["b"]) == found(["a"], [""]) == found([""], ["a"]) == {}


def test_text_without_spaces():
    question = "小明有五个苹果他吃了两个还剩下几个苹果"
    assert found([question, "今天天气很好我们去公园散步吧"], [f"问题:{question}请回答"]) == {0: 0}


@pytest.mark.parametrize(
    ("recipe", "column"), [("sft", "prompt"), ("sft", "question"), ("text", "prompt")]
)
def test_audit_numbers_the_rows_as_the_files_do(tiny, recipe, column):
    prompts = questions(60, seed=0)
    rows = [{"prompt": text, "completion": "ab"[row % 2]} for row, text in enumerate(prompts)]
    benchmark = [*questions(5, seed=1), *("Solve: " + text for text in prompts[30:50])]
    write_lines("benchmark.jsonl", [{column: text, "answer": "reworded"} for text in benchmark])
    data = {"source": write_lines("rows.jsonl", rows), "input": "prompt", "target": "completion"}
    data["pretrained"] = tiny
    audit = heldout.audit(recipe, data=data, against="benchmark.jsonl").to_json()
    pairs = [(each["row"], each["training_row"], each["share"]) for each in audit["overlaps"]]
    assert [pair[:2] for pair in pairs] == [(row, row + 25) for row in range(5, 25)]
    assert all(share > 0.9 for *_, share in pairs)
    assert "contamination" in [finding["check"] for finding in audit["findings"]]


def test_a_given_split_is_checked_against_its_training_rows(tiny):
    train, val = questions(40, seed=0), questions(10, seed=1)
    val[:3] = ["Answer this: " + text for text in train[:3]]
    source = {
        name: write_lines(f"{name}.jsonl", [{"prompt": text, "completion": "a"} for text in texts])
        for name, texts in (("train", train), ("val", val), ("test", questions(10, seed=2)))
    }
    audit = heldout.audit("sft", data={"source": source, "pretrained": tiny}).to_json()
    (finding,) = [each for each in audit["findings"] if each["check"] == "overlapping-rows"]
    assert (finding["where"], finding["severity"]) == ("val", "warning")
    assert finding["message"].startswith("3 of 10 val rows")
