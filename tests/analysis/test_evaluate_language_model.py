"""`evaluate` on a run that gives only each row's loss."""

import numpy as np
import pandas as pd
import pytest

import heldout

WORDS = ["red", "green", "blue", "cat", "dog", "fish", "runs", "eats", "here", "often", "big"]


def pairs(rows, seed, answer="yes indeed"):
    random = np.random.default_rng(seed)
    prompts = [" ".join(random.choice(WORDS, 16)) for _ in range(rows)]
    return pd.DataFrame({"prompt": prompts, "completion": answer})


def test_the_pretrained_loss_and_overlapping_rows_are_shown_apart(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr("heldout.reports.run.plot", lambda draw: "")
    old = pairs(120, 0)
    keys = {"data.pretrained": "tiny-random", "optimizer.lr": 0.01, "trainer.max_epochs": 1}
    run = heldout.train("sft", out="run", data={"source": old}, **keys)
    trained = old[run.splits["split"].to_numpy() == "train"]
    repeated = trained[:5].assign(prompt="Please answer: " + trained.prompt)
    new = pd.concat([repeated, pairs(30, 1, "quite another reply")])

    found = heldout.evaluate(run, new)
    assert found.changes["loss"]["verdict"] == "worse"
    assert found.pretrained["scores"]["loss"] == pytest.approx(
        run.summary["trivial"]["loss"], rel=0.05
    )
    overlapping, clean = found.parts
    assert (overlapping["rows"], clean["rows"]) == (5, 30)
    assert overlapping["scores"]["loss"] == pytest.approx(found.val["loss"], rel=0.05)
    assert overlapping["scores"]["loss"] < found.scores["loss"] < clean["scores"]["loss"]

    blind = heldout.evaluate(run, new[["prompt"]])
    assert (blind.scores, blind.pretrained, blind.expected) == (None, None, found.expected)
