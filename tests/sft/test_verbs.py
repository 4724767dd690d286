"""Every verb on a fine-tuned language model."""

import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import transformers

import heldout
from heldout.errors import UserError
from heldout.models.random_lm import save_random_model
from heldout.runs.fit.signals import Interrupted
from tests.runs.own import At
from tests.runs.samples import assert_same_run, weights
from tests.sft.samples import KEYS, fit, pairs, plain_loss, rows_in, write_lines

pytestmark = pytest.mark.xdist_group("sft")
BRIEF = KEYS | {"trainer.max_epochs": 1, "data.batch_size": 16}


@pytest.fixture(scope="module")
def run(sft_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(sft_folder)
        return fit(sft_folder / "run", {"trainer.max_epochs": 6}, quiet=False)


def test_the_scores_are_those_of_the_exported_model_in_plain_transformers(run, sft_folder):
    folder, summary = heldout.export(run, "model"), heldout.final(run).summary
    for split in ("train", "val", "test"):
        expected = plain_loss(folder, rows_in(run, split))
        assert summary[split]["loss"] == pytest.approx(expected, abs=1e-5)
    before = plain_loss(sft_folder / "tiny", rows_in(run, "test"))
    assert summary["test_trivial"]["loss"] == pytest.approx(before, abs=1e-5)
    low, high = summary["intervals"]["val"]["loss"]
    assert low < summary["val"]["loss"] < high < summary["trivial"]["loss"]
    with pytest.raises(UserError, match="not an empty folder"):
        heldout.export(run, "model")


def test_the_report_shows_answers_which_have_learned_to_end(run):
    answers, page = run.summary["answers"], (run.path / "report.html").read_text()
    assert len({answer["prompt"] for answer in answers}) == len(answers) > 2
    assert all(answer["after_ended"] and not answer["before_ended"] for answer in answers)
    assert all(answer["after"] in page and answer["reference"] in page for answer in answers)


def test_predict_answers_row_for_row_as_transformers_does(run):
    prompts = ["cat barn 3?", "A much longer one: owl wood 8? " * 3, "hen"]
    folder = heldout.export(run, "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, expected = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    for chat in chats:
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**given, max_new_tokens=40)[0, given["input_ids"].shape[1] :]
        expected.append(tokenizer.decode(answer, skip_special_tokens=True).strip())
    write_lines("chats.jsonl", [{"messages": chat} for chat in chats])
    for source in ({"prompt": prompts}, "chats.jsonl"):
        assert heldout.predict(run, source, "answers.csv")["prediction"].to_pylist() == expected


def test_evaluate_scores_other_text_beside_the_pretrained_model(run, sft_folder):
    other = [{"prompt": f"Count to {n}", "completion": " ".join("12345"[:n])} for n in range(1, 6)]
    other *= 4
    result = heldout.evaluate(run, write_lines("other.jsonl", other)).to_json()
    expected = plain_loss(heldout.export(run, "model"), other)
    assert result["scores"]["loss"] == pytest.approx(expected, abs=1e-5)
    before = plain_loss(sft_folder / "tiny", other)
    assert result["pretrained"]["scores"]["loss"] == pytest.approx(before, abs=1e-5)


def test_the_pretrained_model_is_kept_if_training_only_harms(tiny):
    summary = fit("run", BRIEF | {"optimizer.lr": 30.0}, guards=False).summary
    assert summary["best_step"] == 0
    assert summary["val"] == summary["trivial"]
    kept = plain_loss(heldout.export("run", "model"), pairs()[:2])
    assert kept == plain_loss(tiny, pairs()[:2])


def test_a_run_with_dropout_resumes_exactly_and_without_its_base(tiny):
    keys = BRIEF | {"model.dropout": 0.2}
    unbroken = fit("unbroken", keys, guards=False)
    with suppress(Interrupted):
        fit("stopped", keys, callbacks=[At(2, "SIGTERM")])
    assert_same_run(heldout.resume("stopped"), unbroken)
    shutil.rmtree(tiny)
    assert len(heldout.predict(unbroken, {"prompt": ["cat"]})) == 1


def test_adapters_are_stored_alone_and_merged_for_export(tiny):
    run = fit("run", BRIEF | {"model.lora": 2})
    assert all("lora_" in name for path in (run.best, run.last) for name in weights(path))
    loss = plain_loss(heldout.export(run, "model"), rows_in(run, "val"))
    assert run.summary["val"]["loss"] == pytest.approx(loss, abs=1e-5)
    assert loss < run.summary["trivial"]["loss"]
    assert not list(Path("model").glob("adapter*"))
    assert len(heldout.predict(run, {"prompt": ["cat"]})) == 1
    save_random_model(tiny, layers=1)
    with pytest.raises(UserError, match="no longer holds the weights"):
        heldout.load(run)


def test_a_study_compares_adapters_with_full_fine_tuning(tiny):
    study = heldout.study("sft", vary="model.lora=1", seeds=2, workers=1, **BRIEF).to_json()
    baseline, adapted = study["arms"]
    assert study["metric"] == "loss"
    assert adapted["mean"] > baseline["mean"]
    assert adapted["verdict"] == "worse"


def test_tiny_random_is_made_again_when_the_cache_is_lost(tiny, project):
    run = fit("run", BRIEF | {"data.pretrained": "tiny-random", "model.lora": 1}, guards=False)
    shutil.rmtree(project / ".cache")
    assert len(heldout.predict(run, {"prompt": ["cat"]})) == 1
