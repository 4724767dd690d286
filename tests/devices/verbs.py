"""Every verb on the simulated device. It prints a line of JSON: what failed, and the waits."""

import json
import traceback
from contextlib import suppress
from functools import partial

from tests.devices import simulated  # isort: skip

import pytest
from lightning.pytorch import Callback

import heldout
from heldout.runs import predict
from heldout.runs.fit.signals import Interrupted
from heldout.runs.store.folder import Run
from heldout_callbacks import GuardError
from tests.runs.own import At
from tests.runs.samples import KEYS, OWN, fit, fit_own, write_table
from tests.sft import samples as language

BRIEF = KEYS | {"trainer.max_epochs": 2, "data.batch_size": 140, "model.depth": 1}
IMAGES = {"data.source": "digits", "model.width": 2, "model.depth": 1, "data.batch_size": 256}


class Waits(Callback):
    """Between steps in one epoch: not the first or the last, which the guards watch."""

    def __init__(self):
        self.steady, self.steps = {}, 0

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        assert module.device == simulated.DEVICE
        if trainer.current_epoch == 2 and index > 2:
            self.steady |= simulated.waits
            self.steps += 1
        simulated.waits.clear()


def predicts():
    simulated.operations.clear()
    predict.scoring_device = lambda _: simulated.DEVICE
    assert len(heldout.predict("run", "rows.csv")) == 400
    assert simulated.operations


def resumes():
    with suppress(Interrupted):
        fit("stopped", BRIEF, callbacks=[At(3, "SIGTERM")])
    assert heldout.resume("stopped").summary["status"] == "finished"


def fine_tunes():
    language.write_project()
    keys = {"model.lora": 2, "data.batch_size": 32, "trainer.max_epochs": 1}
    run = language.fit("sft", keys, quiet=False)
    assert run.summary["val"]["loss"] < run.summary["trivial"]["loss"]


def guards_catch():
    with pytest.raises(GuardError, match="dropout"):
        fit("leaky", {"model": f"{OWN}.Leaky"})


def main():
    write_table()
    waits, failed = Waits(), {}
    one = {"workers": 1, "seeds": 1, **BRIEF}
    for name, verb in {
        # These fork, which they can only before this process has made a backward pass.
        "study": lambda: heldout.study("table", vary="model.dropout=0.3", **one).arms[1].mean + 0,
        "tune": partial(heldout.tune, "table", search="model.width=4,8", trials=2, folds=1, **one),
        "train": partial(
            fit, "run", {"optimizer.l1": 1e-4, "optimizer.l2": 1e-4}, callbacks=[waits]
        ),
        "loud": partial(heldout.train, "table", out="loud", **BRIEF),
        "final": partial(heldout.final, "loud"),
        "predict": predicts,
        "resume": resumes,
        "refit": partial(heldout.refit, "loud"),
        "evaluate": lambda: heldout.evaluate("loud", write_table("new.csv", seed=1)),
        "own": lambda: heldout.final(fit_own("own", {"trainer.max_epochs": 1})),
        "images": partial(
            heldout.train, "images", trainer={"max_steps": 2, "precision": 32}, **IMAGES
        ),
        "sft": fine_tunes,
        "guards": guards_catch,
        "diagnose": partial(heldout.diagnose, "table", **BRIEF),
    }.items():
        try:
            verb()
        except Exception:
            failed[name] = traceback.format_exc(-6)
    skipped = Run.open("run").summary["not_checked"]
    print(
        json.dumps(
            {"failed": failed, "waits": waits.steady, "steps": waits.steps, "skipped": skipped}
        )
    )


if __name__ == "__main__":
    main()
