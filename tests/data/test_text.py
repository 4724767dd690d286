import csv
import itertools
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import heldout
from heldout.config.data import DataSettings
from heldout.data.encode.text import TextEncoder
from heldout.data.encode.text_columns import text_column
from heldout.data.read.rows import Rows
from heldout.errors import UserError
from heldout.models.text import PretrainedText

transformers = pytest.importorskip("transformers")

THINGS = ["card", "app", "bank", "fee", "loan", "rate", "pin", "cash"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "and", *THINGS]


@pytest.fixture
def tiny():
    """A BERT with random weights, saved as a user's own would be."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        vocab_size=len(WORDS), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    transformers.BertModel(config).save_pretrained("tiny")
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocabulary, model_max_length=16).save_pretrained("tiny")
    return "tiny"


def rows_of(*texts):
    return Rows(pa.table({"text": pa.array(texts, pa.string())}), ["text"], pa.table({}))


def fit(rows, train=(0,), **settings):
    return TextEncoder.fit(rows, np.array(train), DataSettings(modality="text", **settings))


def test_each_batch_is_padded_to_its_own_longest_text(tiny):
    rows = rows_of("Good", "bad card and app", None, "fee " * 10_000)
    inputs = fit(rows, pretrained=tiny).inputs(rows, np.array([3, 2, 0, 1]))
    assert inputs.take(torch.tensor([2, 1])).tolist() == [[2, 5, 3], [2, 3, 0]]
    assert inputs.take(torch.tensor([3])).tolist() == [[2, 6, 8, 7, 9, 3]]
    assert inputs.take(torch.tensor([0])).tolist() == [[2, *[11] * 14, 3]]


@pytest.mark.parametrize("pretrained", ["tiny", None])
def test_text_that_spells_a_special_token_is_not_padding(tiny, pretrained):
    rows = rows_of("[PAD] good [PAD]")
    encoder = fit(rows, pretrained=pretrained)
    assert encoder.pad_id not in encoder.inputs(rows, np.array([0])).take(torch.tensor([0]))


def test_a_vocabulary_is_learned_from_training_rows_alone():
    rows = rows_of("good card", "Good app", "bad bad card card")
    encoder = fit(rows, train=[0, 1])
    assert encoder == fit(rows_of("good card", "Good app", "other other"), train=[0, 1])
    ids = encoder.inputs(rows, np.arange(3)).take(torch.arange(3))
    assert ids.tolist() == [[2, 1, 0, 0], [2, 1, 0, 0], [1, 1, 1, 1]]


@pytest.mark.parametrize(
    "text", ["my card is lost", "我的卡丢了怎么办", "บัตรของฉันหาย", "Карта утеряна!"]
)
def test_the_text_column_is_found_in_any_script(text):
    columns = {
        "sent": [f"2024-01-{day + 1:02} 10:30:00 AM" for day in range(30)],
        "user": [f"user_{number}" for number in range(30)],
        "shop": ["Home and Garden", "Toys"] * 15,
        "body": [f"{text} {number}" for number in range(30)],
    }
    assert text_column(pa.table(columns), list(columns)) == "body"


@pytest.mark.parametrize("short", [THINGS * 4, [a + b for a in THINGS for b in THINGS[:4]]])
def test_the_short_half_of_a_pair_is_not_dropped(short):
    table = pa.table({"about": short, "body": [f"my {thing} is lost" for thing in THINGS * 4]})
    with pytest.raises(UserError, match=r"--data\.input=about,body"):
        text_column(table, table.column_names)


def test_a_pair_keeps_its_short_half_however_long_the_other(tiny):
    Path("pairs.csv").write_text(f"body,about\n{'fee ' * 5000},card\ngood,\n")
    rows = TextEncoder.read(str(Path("pairs.csv").absolute()), DataSettings(input="body,about"))
    rows = replace(rows, features=["body,about"])
    ids = fit(rows, pretrained=tiny).inputs(rows, np.arange(2)).take(torch.arange(2))
    assert ids.tolist() == [[2, *[11] * 12, 3, 8, 3], [2, 5, 3, 3, *[0] * 12]]


@pytest.mark.parametrize(
    ("text", "check"),
    [("บัตรของฉันหาย", "unknown-language"), ("fee " * 20, "truncated-texts"), (" ", "empty-texts")],
)
def test_what_the_tokenizer_loses_is_reported(tiny, text, check):
    plain, mixed = rows_of("good card", "bad fee"), rows_of("good card", text)
    sound, lossy = (fit(rows, (0, 1), pretrained=tiny) for rows in (plain, mixed))
    assert [found.check for found in sound.findings(plain, [0, 1])] == ["text-column"]
    assert [found.check for found in lossy.findings(mixed, [0, 1])] == ["text-column", check]
    assert [(found.check, found.message[:3]) for found in sound.check_new(mixed)] == [
        (check, "50%")
    ]
    assert not lossy.check_new(mixed)


def test_an_output_does_not_depend_on_the_batch(tiny):
    rows = rows_of(*(" ".join(THINGS[:count]) for count in (5, 1, 8, 0, 3, 2, 7, 4, 6) * 9))
    inputs = fit(rows, pretrained=tiny).inputs(rows, np.arange(81))
    net = PretrainedText(3, tiny, pad_id=0).eval()
    alone = torch.cat([net(inputs.take(row)) for row in torch.arange(81).split(1)])
    torch.testing.assert_close(net(inputs.take(torch.arange(81))), alone)


def test_the_network_cuts_what_its_encoder_has_no_positions_for(tiny):
    net, ids = PretrainedText(3, tiny, pad_id=0).eval(), torch.randint(5, 16, (2, 40))
    torch.testing.assert_close(net(ids), net(ids[:, :16]))


def test_the_network_starts_in_train_mode_with_no_idle_parameter(tiny):
    net = PretrainedText(3, tiny, pad_id=0)
    assert all(module.training for module in net.modules())
    net(torch.tensor([[2, 5, 3]])).sum().backward()
    assert all(weight.grad is not None for weight in net.parameters() if weight.requires_grad)


def test_a_missing_model_or_extra_is_explained(monkeypatch):
    Path("empty").mkdir()
    with pytest.raises(UserError, match="cannot load the pretrained model 'empty'"):
        fit(rows_of("good"), pretrained="empty")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="pip install"):
        fit(rows_of("good"), pretrained="empty")


def test_the_recipe_learns_and_its_run_needs_the_encoder_no_more(tiny):
    cases = itertools.product(["good", "bad"], THINGS, THINGS)
    lines = [f"{mood} {first} and {second},{mood}" for mood, first, second in cases]
    Path("texts.csv").write_text("\n".join(["text,label", *lines]))
    data = {"source": "texts.csv", "pretrained": str(Path(tiny).absolute()), "batch_size": 8}
    run = heldout.train("text", data=data, optimizer={"lr": 0.01})
    assert [found for found in run.summary["findings"] if found["severity"] != "note"] == []

    shutil.rmtree(tiny)
    Path("new.csv").write_text('text\n"bad fee\nand pin"\ngood app and cash\n')
    heldout.predict(run, "new.csv", "out.csv")
    predicted = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert [line["prediction"] for line in predicted] == ["bad", "good"]
    assert heldout.final(run).summary["test"]["accuracy"] > 0.9


def test_a_pair_reaches_the_encoder_with_its_segment_ids(tiny):
    pairs = [("good card", "bad fee and app"), ("[SEP] pin", "loan"), ("cash", "rate")]
    Path("pairs.csv").write_text("\n".join(["a,b", *map(",".join, pairs)]))
    rows = TextEncoder.read(str(Path("pairs.csv").absolute()), DataSettings(input="a,b"))
    rows = replace(rows, features=["a,b"])
    encoder = fit(rows, pretrained=tiny)
    net = PretrainedText(3, tiny, 0, separator_id=encoder.arguments["separator_id"]).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny, split_special_tokens=True)
    expected = [
        net.encoder(**tokenizer(*pair, return_tensors="pt")).last_hidden_state.mean(1)
        for pair in pairs
    ]
    ids = encoder.inputs(rows, np.arange(3)).take(torch.arange(3))
    torch.testing.assert_close(net.features(ids), torch.cat(expected))
    assert fit(rows_of("good"), pretrained=tiny).separator_id is None
