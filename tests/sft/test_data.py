"""What is read from each layout, and which tokens of it are scored."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from heldout.config.data import DataSettings
from heldout.data.batches import TokenBatches
from heldout.data.encode import conversations
from heldout.data.encode.chat import ChatEncoder
from heldout.data.loading import load
from heldout.data.prepare import prepare
from heldout.errors import UserError
from heldout.models.random_lm import save_random_model
from tests.sft.samples import write_lines


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


def encoded(rows, model="tiny", **keys):
    source = Path(write_lines("rows.jsonl", rows)).absolute()
    loaded = load(DataSettings(str(source), "sft", pretrained=model, **keys))
    index = np.arange(len(rows))
    return ChatEncoder.fit(loaded.rows, index, loaded.settings), loaded.rows, index


def seen(row, model="tiny", **keys):
    """The text that the model is given, and the part of it that is scored."""
    encoder, rows, index = encoded([row, row], model, **keys)
    ids, labels = encoder.inputs(rows, index).take(torch.tensor([0]))[0]
    return encoder.tokenizer.decode(ids), encoder.tokenizer.decode(labels[labels >= 0])


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"prompt": "Add\n\n1 1", "completion": "2"}, {}),
        ({"messages": chat("u:Add\n\n1 1", "a:2")}, {}),
        ({"messages": json.dumps(chat("u:Add\n\n1 1", "a:2", "u:Thanks"))}, {}),
        ({"prompt": chat("u:Add\n\n1 1"), "completion": chat("a:2")}, {}),
        ({"instruction": "Add", "input": "1 1", "output": "2"}, {}),
        ({"instruction": "Add\n\n1 1", "input": "", "output": "2"}, {}),
        ({"q": "Add\n\n1 1", "a": 2}, {"input": "q", "target": "a"}),
        ({"talk": chat("u:Add\n\n1 1", "a:2")}, {"input": "talk"}),
    ],
)
def test_every_layout_gives_the_same_row(tiny, row, keys):
    text = "<|start|>user\nAdd\n\n1 1<|end|>\n<|start|>assistant\n2<|end|>"
    assert seen(row, **keys) == (text, "2<|end|>")


def test_every_response_is_scored_with_its_end_token_which_is_also_the_padding(tiny):
    messages = chat("s:Be brief", "u:one", "a:one", "u:two", "a:two")
    assert seen({"messages": messages})[1] == "one<|end|>two<|end|>"


@pytest.mark.parametrize(
    ("prompt", "response", "text"),
    [("a", "b", "a\nb"), ("a:", " b", "a: b"), ("a\n", "b", "a\nb"), ("a", "b<|end|>", "a\nb")],
)
def test_without_a_template_the_two_are_joined_as_they_are(prompt, response, text):
    save_random_model("plain", chat=False)
    whole, scored = seen({"prompt": prompt, "completion": response}, "plain")
    assert (whole, scored) == (text + "<|end|>", response.removesuffix("<|end|>") + "<|end|>")


@pytest.mark.parametrize(
    ("turn", "scored"),
    [
        ("{{ m.content | trim }} <|end|>", "b <|end|>d <|end|>"),
        ("{{ m.content }}\n", " b  d <|end|>"),
        ("{% if loop.last %}hm{% endif %}{{ m.content }}<|end|>", " b <|end|>hm d <|end|>"),
    ],
)
def test_templates_that_trim_end_nothing_or_treat_the_last_turn_apart(tiny, turn, scored):
    Path("tiny/chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]{% else %}"
        + turn
        + "{% endif %}{% endfor %}"
    )
    assert seen({"messages": chat("u:a", "a: b ", "u:c", "a: d ")})[1] == scored


@pytest.mark.parametrize(("prompt", "response"), [("The ", "cat"), ("The", " cat"), ("The", "cat")])
def test_an_answer_follows_the_tokens_that_responses_followed_in_training(prompt, response):
    save_random_model("plain", ["The cat A A A A", "The cat"], chat=False)
    encoder, rows, index = encoded([{"prompt": prompt, "completion": response}], "plain")
    ids, labels = encoder.inputs(rows, index).take(torch.tensor([0]))[0]
    assert encoder.prompts(rows, index) == [ids[labels < 0].tolist()]


def test_one_row_is_shown_and_cut_responses_are_counted(tiny):
    rows = [{"prompt": "cat", "completion": "far"}]
    rows += [{"prompt": "cat", "completion": "cat " * 30}] * 2
    rows += [{"prompt": "cat " * 30, "completion": "cat"}] * 3
    encoder, rows, index = encoded(rows, max_tokens=24)
    example, cut = encoder.findings(rows, index)
    assert "cat<|end|>\\n<|start|>assistant\\n⟦far<|end|>⟧" in example.message
    assert "of 6 responses, 2 are cut short and 3 are cut away" in cut.message
    assert encoder.inputs(rows, index).scored[3:].tolist() == [0, 0, 0]
    with pytest.raises(UserError, match="every response is cut away"):
        encoded([{"prompt": "cat " * 30, "completion": "cat"}], max_tokens=24)


GOOD = {"messages": chat("u:a", "a:b")}


@pytest.mark.parametrize(
    ("good", "bad", "problem"),
    [
        ({"prompt": "a", "completion": "b"}, '{"prompt": "a"}', "no 'completion'"),
        ({"prompt": "a", "completion": "b"}, '{"prompt": " ", "completion": "b"}', "no 'prompt'"),
        ({"prompt": "a", "completion": "b"}, '{"prompt": "a", "comp', ""),
        (GOOD, '{"messages": [{"role": "user", "content": "a"}]}', "no message from the assist"),
        (GOOD, '{"messages": [{"role": "bot", "content": "a"}]}', "role"),
        (GOOD, '{"messages": [{"role": "user"}]}', "content"),
        (GOOD, '{"messages": "hello"}', "no list of messages"),
        (GOOD, '{"messages": [{"role": "assistant", "content": "a"}]}', "no message before"),
    ],
)
def test_a_malformed_row_is_named_by_its_line(project, good, bad, problem):
    Path("rows.jsonl").write_text(f"{json.dumps(good)}\n\n{json.dumps(good)}\n{bad}\n")
    with pytest.raises(UserError, match=rf"[Ll]ine 4\b.*{problem}"):
        load(DataSettings(str(project / "rows.jsonl"), "sft"))


def test_a_row_that_the_chat_template_refuses_is_named(tiny):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    template = Path("tiny/chat_template.jinja")
    template.write_text(refusal + template.read_text())
    with pytest.raises(UserError, match=r"line 2 of .*: no system"):
        encoded([GOOD, {"messages": chat("s:x", "u:a", "a:b")}])


def test_unknown_columns_are_asked_about(tiny):
    with pytest.raises(UserError, match=r"--data\.input=COLUMN --data\.target=COLUMN"):
        encoded([{"q": "a", "a": "b"}])


def test_responses_in_a_csv_stay_as_they_are_and_empty_ones_are_left_out(project):
    Path("rows.csv").write_text('prompt,completion\na,NA\nb,007\nc," "\nd," None"\n')
    loaded = load(DataSettings(str(project / "rows.csv"), "sft"))
    assert loaded.rows.table["completion"].to_pylist() == ["NA", "007", None, " None"]
    assert loaded.usable.tolist() == [True, True, False, True]
    assert "empty-responses" in [finding.check for finding in loaded.findings]


def test_rows_with_one_prompt_share_a_split_and_are_resampled_together(tiny, project):
    rows = [
        {"prompt": spelt(f"Say word {number}"), "completion": f"{number} {spelt.__name__}"}
        for spelt in (str, str.upper, lambda text: text.replace(" ", "  "))
        for number in range(40)
    ]
    settings = DataSettings(write_lines("rows.jsonl", rows), "sft", pretrained=tiny)
    prepared = prepare(settings, project)
    prompts = [set(prepared.index(split) % 40) for split in ("train", "val", "test")]
    assert sum(map(len, prompts)) == 40
    assert len(set(prepared.group_ids("val"))) == len(prompts[1])


def test_a_conversation_and_its_continuation_share_a_split(tiny, project):
    openings = [chat(f"u:topic {number}", "a:yes") for number in range(40)]
    rows = [{"messages": start + more} for more in ([], chat("u:on", "a:no")) for start in openings]
    settings = DataSettings(write_lines("rows.jsonl", rows), "sft", pretrained=tiny)
    prepared = prepare(settings, project)
    assert sum(len(set(prepared.index(split) % 40)) for split in ("train", "val", "test")) == 40


def test_conversations_are_grouped_by_their_opening_unless_it_is_a_greeting():
    chats = [chat("u:Hi", "a:Hello", f"u:topic {number}") for number in range(30)]
    chats += [chat("u:rare"), chat("u:rare", "a:yes", "u:more")]
    stored = [conversations.CONVERSATION + json.dumps(messages) for messages in chats]
    keys = conversations.openings(pa.chunked_array([stored])).to_pylist()
    assert len(set(keys)) == 31
    assert keys[-1] == keys[-2]


class Numbered:
    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def take(self, positions):
        return positions


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=40),
    st.integers(1, 7),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_each_token_of_an_update_has_the_same_weight(counts, size, accumulate, world):
    counts = torch.tensor(counts)
    rows = len(counts)
    shares = torch.zeros(rows, dtype=torch.float64)  # of each row in its update's gradient
    update_of = torch.zeros(rows, dtype=torch.long)
    for rank in range(world):
        place = {"rank": rank, "world": world, "accumulate": accumulate}
        batches = TokenBatches(Numbered(counts), counts, size, rows, seed=0, **place)
        for number, (positions, _, weights) in enumerate(batches):
            mean = weights / len(weights) * batches.weight(number)
            shares[positions] += mean / accumulate / world
            update_of[positions] = number // accumulate
    totals = update_of.bincount(counts.double())[update_of]
    torch.testing.assert_close(shares, counts / totals.clamp(min=1), rtol=0, atol=1e-12)
